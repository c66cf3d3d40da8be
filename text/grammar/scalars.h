/* The strings and numbers that a case allows, and its `enum` and `const` values. */
#ifndef TOKAMAK_TEXT_GRAMMAR_SCALARS_H
#define TOKAMAK_TEXT_GRAMMAR_SCALARS_H

#include "text/grammar/cases.h"
#include "text/grammar/encode.h"

struct language scalars_build_string_language(struct schemas *schemas, const struct u32_list *ids);
/* Every string that satisfies `constraints`, as one automaton. */
const struct dfa *scalars_build_name_dfa(struct schemas *schemas, const struct u32_list *constraints);
/* The case's number literals, ignoring `enum` and `const`. */
const struct dfa *scalars_build_number_dfa(struct schemas *schemas, const struct u32_list *ids, bool integer);
/* The literals of the nulls, booleans and numbers among `types` in the case's `enum` and `const`. */
const struct dfa *scalars_build_enum_dfa(struct schemas *schemas, const struct u32_list *ids, unsigned types);

#endif
