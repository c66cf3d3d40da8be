/* Sets of code points, as lists of pairs (first, last).
 *
 * Validators disagree on \d, \w, \s and the dot: JavaScript's \w is ASCII, Python's and Rust's are not. So
 * each class has a subset, which all of them match, and a superset, outside which none does. */
#ifndef TOKAMAK_TEXT_GRAMMAR_CHARSET_H
#define TOKAMAK_TEXT_GRAMMAR_CHARSET_H

#include "base/str.h"
#include "text/grammar/u32_list.h"

void charset_add(struct u32_list *set, uint32_t first, uint32_t last);
/* `letter` is d, w, s or a dot. */
void charset_add_class(struct u32_list *set, char letter, bool use_superset);
/* A general category such as L or Lu. False if there is none of that name. */
[[nodiscard]] bool charset_add_category(struct u32_list *set, struct str name);
/* Sorts the ranges and merges those that overlap or are adjacent. */
void charset_normalize(struct u32_list *set);
/* Leaves the set normalized. */
void charset_invert(struct u32_list *set);
/* `set` is normalized and has `count` elements, two for each range. */
bool charset_has_code(const uint32_t *set, size_t count, uint32_t code);

#endif
