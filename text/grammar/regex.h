/* JSON Schema's regular expressions (ECMA-262) as automata. Lookahead works; lookbehind, word boundaries,
 * backreferences and flags are errors. */
#ifndef TOKAMAK_TEXT_GRAMMAR_REGEX_H
#define TOKAMAK_TEXT_GRAMMAR_REGEX_H

#include "text/grammar/dfa.h"

enum regex_mode {
    REGEX_SEARCH,         /* the texts in which the pattern matches somewhere */
    REGEX_RELAXED_SEARCH, /* a superset of those: word boundaries and lookbehind are ignored */
    REGEX_FULL_MATCH,     /* the texts that it matches from start to end */
};

/* Compiles each pattern once for a workspace. */
const struct dfa *regex_compile(struct workspace *workspace, struct str pattern, enum regex_mode mode);

#endif
