/* Compiles a builder's parts to a PDA. */
#ifndef TOKAMAK_TEXT_GRAMMAR_COMPILE_H
#define TOKAMAK_TEXT_GRAMMAR_COMPILE_H

#include "text/grammar/part.h"
#include "text/grammar/pda.h"

/* On success `pda` is pruned, and the caller releases it. */
[[nodiscard]] bool compile_parts(const struct grammar_builder *builder, const struct grammar_part *root,
                                 struct pda *pda, uint32_t *start, struct error *error);

#endif
