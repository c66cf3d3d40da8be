/* Scientific notation under bounds. Without it, a model that means 1e-5 is stopped after the 1, and the
 * document holds a valid but wrong number. */
#ifndef TOKAMAK_TEXT_GRAMMAR_SCIENTIFIC_H
#define TOKAMAK_TEXT_GRAMMAR_SCIENTIFIC_H

#include "text/grammar/number.h"

/* The literals within `limits` (none of which is a multiple) that have one nonzero digit before the point and
 * an exponent of one or two digits. The mantissa must be a prefix of a literal in `decimals`, so that the
 * notation never lets a model start a number that it could not start otherwise. */
const struct dfa *scientific_build_dfa(struct workspace *workspace, const struct dfa *decimals,
                                       const struct number_limit *limits, size_t count);

#endif
