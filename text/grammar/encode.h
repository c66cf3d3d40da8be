/* Encodes a DFA over code points as a PDA rule over UTF-8 bytes. */
#ifndef TOKAMAK_TEXT_GRAMMAR_ENCODE_H
#define TOKAMAK_TEXT_GRAMMAR_ENCODE_H

#include "text/grammar/dfa.h"
#include "text/grammar/pda.h"

/* The texts of an automaton that are of a certain length, in characters. */
struct language {
    const struct dfa *dfa;
    uint32_t min_length, max_length; /* DFA_NONE: no limit */
};

/* A JSON string, with its quotes and escapes. */
uint32_t encode_json_string(struct pda *pda, struct language language);
/* The text without quotes or escapes, then `suffix`. */
uint32_t encode_unquoted_text(struct pda *pda, struct language language, struct str suffix);

#endif
