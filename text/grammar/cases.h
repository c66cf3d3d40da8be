/* Conjunctions of schemas in disjunctive normal form. A value must satisfy each of a list of schema ids, its
 * constraints. Following $ref and allOf and splitting at anyOf and oneOf turns those into cases: lists of
 * schemas whose own keywords are all that is left to enforce. A value is valid if it satisfies any one
 * case. */
#ifndef TOKAMAK_TEXT_GRAMMAR_CASES_H
#define TOKAMAK_TEXT_GRAMMAR_CASES_H

#include "text/grammar/schema.h"

/* All zeros is an empty list. */
struct cases {
    struct u32_list *items;
    size_t count, capacity;
};

struct cases cases_expand(struct schemas *schemas, const struct u32_list *constraints);
void cases_deinit(struct cases *cases);

static inline const struct schema *case_get_schema(const struct schemas *schemas, const struct u32_list *ids,
                                                   size_t index)
{
    return schemas->items[ids->items[index]];
}

unsigned case_get_types(const struct schemas *schemas, const struct u32_list *ids);
/* The types to generate: with no `type`, a schema that has only object keywords is inferred to be an object,
 * and likewise for the other types. */
unsigned case_infer_types(const struct schemas *schemas, const struct u32_list *ids);
/* The first schema with this keyword, or nullptr. */
const struct schema *case_find_keyword(const struct schemas *schemas, const struct u32_list *ids,
                                       enum keyword keyword);
/* The strictest of a pair of keywords such as minItems and maxItems. DFA_NONE is no limit. */
void case_get_count_limits(const struct schemas *schemas, const struct u32_list *ids,
                           enum keyword min_keyword, uint32_t *min_count, uint32_t *max_count);

/* The values of these types that every `enum` and `const` admits. */
struct enum_values {
    bool is_restricted; /* false: there is neither keyword, and `values` is empty */
    const struct json **values;
    size_t count;
};

/* The caller frees `values`. */
struct enum_values case_get_enum_values(struct schemas *schemas, const struct u32_list *ids, unsigned types);

/* Adds the names of the required members, giving each the value 1. */
void case_add_required_names(struct schemas *schemas, const struct u32_list *ids, struct intern_table *names);
/* These add to `constraints` what a member's or an item's value must satisfy. */
void case_add_member_constraints(struct schemas *schemas, const struct u32_list *ids, struct str name,
                                 struct u32_list *constraints);
void case_add_item_constraints(struct schemas *schemas, const struct u32_list *ids, uint32_t index,
                               struct u32_list *constraints);
/* Items from this index on all have the same constraints. */
uint32_t case_get_tuple_size(const struct schemas *schemas, const struct u32_list *ids);

#endif
