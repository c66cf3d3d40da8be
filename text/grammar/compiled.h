/* A compiled grammar, shared by its matchers. Immutable except for `ref_count`. */
#ifndef TOKAMAK_TEXT_GRAMMAR_COMPILED_H
#define TOKAMAK_TEXT_GRAMMAR_COMPILED_H

#include "text/grammar/pda.h"
#include "text/grammar/token_budget.h"

#include <stdatomic.h>

struct grammar {
    atomic_uint ref_count;
    const struct grammar_vocab *vocab;
    struct pda pda; /* pruned */
    uint32_t start;
    uint32_t *token_set; /* a mask that replaces those of the PDA, or nullptr */
    struct token_budget token_budget;
    bool is_over_budget;
};

#endif
