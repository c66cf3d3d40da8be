/* Deterministic automata over code points: the languages of strings, keys and numbers.
 *
 * State 0 is the start, and an accepting state can be reached from every state; the empty language has no
 * state. Automata belong to their workspace. After a failure every result is the empty language. */
#ifndef TOKAMAK_TEXT_GRAMMAR_DFA_H
#define TOKAMAK_TEXT_GRAMMAR_DFA_H

#include "base/str.h"
#include "text/grammar/workspace.h"

#include <stdint.h>

constexpr uint32_t DFA_NONE = UINT32_MAX; /* no state; as a length, no limit */
enum { CODE_MAX = 0x10FFFF, SURROGATE_FIRST = 0xD800, SURROGATE_LAST = 0xDFFF };

struct dfa_edge {
    uint32_t first, last, target;
};

struct dfa_state {
    uint32_t first_edge, edge_count; /* in ascending order */
    uint32_t distance;               /* characters to the nearest accepting state */
};

struct dfa {
    struct dfa_state *states;
    struct dfa_edge *edges;
    size_t state_count, edge_count;
};

/* An automaton under construction: add each state in turn, followed by its edges. */
struct dfa_builder {
    struct workspace *workspace;
    struct dfa dfa;
    size_t state_capacity, edge_capacity;
};

/* False once the workspace has failed. */
bool dfa_add_state(struct dfa_builder *builder, bool accepts);
void dfa_add_edge(struct dfa_builder *builder, uint32_t first, uint32_t last, uint32_t target);
/* Consumes the builder, and drops the states that cannot reach an accepting state. */
const struct dfa *dfa_finish(struct dfa_builder *builder);

/* The state's first edge that ends at or after `code`, or nullptr. */
const struct dfa_edge *dfa_find_edge(const struct dfa *dfa, uint32_t state, uint32_t code);
uint32_t dfa_get_next_state(const struct dfa *dfa, uint32_t state, uint32_t code);
bool dfa_is_match(const struct dfa *dfa, struct str text);
bool dfa_is_universal(const struct dfa *dfa);

/* For qsort, on anything that begins with a struct str. Orders by bytes, which equals code point order. */
int compare_texts(const void *left, const void *right);

/* Accepts every text of `min_length` to `max_length` characters. */
const struct dfa *dfa_build_length_range(struct workspace *workspace, uint32_t min_length,
                                         uint32_t max_length);
/* Accepts exactly `words`, which it sorts. */
const struct dfa *dfa_build_word_set(struct workspace *workspace, struct str *words, size_t count);
/* Accepts the texts that end at the first occurrence of `codes`, which must not be empty. State n has matched
 * n of them. */
const struct dfa *dfa_build_until(struct workspace *workspace, const uint32_t *codes, size_t count);
/* Accepts each text for which the first occurrence of `delimiter` in text + delimiter is the appended one. */
const struct dfa *dfa_build_before(struct workspace *workspace, struct str delimiter);

enum dfa_operation { DFA_INTERSECTION, DFA_UNION, DFA_DIFFERENCE };

const struct dfa *dfa_combine(struct workspace *workspace, const struct dfa *a, const struct dfa *b,
                              enum dfa_operation operation);

#endif
