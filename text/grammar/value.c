/* A rule's key holds only the schemas that restrict its type, so all unconstrained strings share one rule.
 * Scalars with equal keywords share one too, which keeps many similar tools cheap. */
#include "text/grammar/value.h"

#include "text/grammar/containers.h"
#include "text/grammar/regex.h"
#include "text/grammar/scalars.h"

#include <stdlib.h>
#include <string.h>

enum rule_kind { RULE_OF_TYPE, RULE_ENUM, RULE_UNQUOTED_STRING };

struct rule_header {
    uint32_t kind, types;
    uint32_t delimiter_id, other_types; /* of an unquoted string; the types that it must not parse as */
};

enum { KEY_HEADER_WORDS = sizeof(struct rule_header) / sizeof(uint32_t) };

void translator_init(struct translator *translator, struct pda *pda)
{
    *translator = (struct translator){.pda = pda, .schemas = {.workspace = pda->workspace}};
}

void translator_deinit(struct translator *translator)
{
    schemas_deinit(&translator->schemas);
    intern_deinit(&translator->rules);
    intern_deinit(&translator->delimiters);
}

static uint32_t declare_rule(struct translator *translator, struct rule_header header,
                             const struct u32_list *ids)
{
    struct schemas *schemas = &translator->schemas;
    unsigned types = header.types;
    if (!types || !workspace_charge(translator->pda->workspace, 16 + 2 * ids->count))
        return NODE_DEAD;
    struct u32_list key = {};
    u32_list_append(&key, (uint32_t[]){header.kind, types, header.delimiter_id, header.other_types},
                    KEY_HEADER_WORDS);
    for (size_t i = 0; i < ids->count; i++)
        if (case_get_schema(schemas, ids, i)->constrained_types & types)
            u32_list_push(&key, types & (TYPE_ARRAY | TYPE_OBJECT)
                                    ? ids->items[i]
                                    : schemas_find_scalar_equivalent(schemas, ids->items[i], types));
    uint32_t *rule = intern_get_or_add_value(&translator->rules, key.items, key.count * sizeof *key.items);
    u32_list_deinit(&key);
    if (!*rule)
        *rule = pda_add_node(translator->pda);
    return *rule;
}

uint32_t translator_emit_value(struct translator *translator, const struct u32_list *constraints,
                               unsigned types, uint32_t next)
{
    static const unsigned groups[] = {TYPE_NULL,   TYPE_BOOLEAN, TYPE_NUMBER,
                                      TYPE_STRING, TYPE_ARRAY,   TYPE_OBJECT};
    struct schemas *schemas = &translator->schemas;
    struct cases cases = cases_expand(schemas, constraints);
    struct u32_list rules = {};
    for (const struct u32_list *ids = cases.items; ids && ids < cases.items + cases.count; ids++) {
        unsigned requested = case_infer_types(schemas, ids) & types;
        if (case_find_keyword(schemas, ids, KEY_ENUM) || case_find_keyword(schemas, ids, KEY_CONST)) {
            u32_list_push(&rules, declare_rule(translator,
                                               (struct rule_header){.kind = RULE_ENUM,
                                                                    .types = requested & ~TYPE_STRING},
                                               ids));
            requested &= TYPE_STRING;
        }
        for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
            u32_list_push(&rules, declare_rule(translator,
                                               (struct rule_header){.kind = RULE_OF_TYPE,
                                                                    .types = requested & groups[i]},
                                               ids));
    }
    u32_list_sort_unique(&rules, 1);
    uint32_t start = NODE_DEAD;
    for (size_t i = 0; i < rules.count; i++)
        start = pda_add_branch(translator->pda, start, pda_add_call(translator->pda, rules.items[i], next));
    u32_list_deinit(&rules);
    cases_deinit(&cases);
    return start;
}

/* Where other types are allowed too, an unquoted string must not parse as one of those, whose limits it may
 * violate. */
static const struct dfa *build_unquoted_string_dfa(struct workspace *workspace, struct str delimiter,
                                                   unsigned types)
{
    const struct dfa *strings = dfa_build_before(workspace, delimiter);
    if (types & TYPE_NUMBER)
        strings = dfa_combine(workspace, strings,
                              regex_compile(workspace, STR("^\\s*-?\\d[\\d.eE+-]*\\s*$"), REGEX_SEARCH),
                              DFA_DIFFERENCE);
    if (types & (TYPE_ARRAY | TYPE_OBJECT))
        strings = dfa_combine(workspace, strings,
                              regex_compile(workspace, STR("^\\s*[[{][^]*[\\]}]\\s*$"), REGEX_SEARCH),
                              DFA_DIFFERENCE);
    return strings;
}

uint32_t translator_emit_unquoted_value(struct translator *translator, const struct u32_list *constraints,
                                        struct str delimiter, bool is_string_only, uint32_t next)
{
    struct pda *pda = translator->pda;
    struct schemas *schemas = &translator->schemas;
    uint32_t start = is_string_only ? NODE_DEAD
                                    : translator_emit_value(translator, constraints, TYPE_ANY & ~TYPE_STRING,
                                                            pda_add_marker(pda, delimiter, next));
    struct cases cases = cases_expand(schemas, constraints);
    unsigned types = 0;
    for (size_t i = 0; i < cases.count; i++)
        types |= case_get_types(schemas, &cases.items[i]);
    struct rule_header header = {
        .kind = RULE_UNQUOTED_STRING,
        .delimiter_id = intern_add(&translator->delimiters, delimiter.data, delimiter.size),
        .other_types = is_string_only ? 0 : types & ~TYPE_STRING,
    };
    for (size_t i = 0; i < cases.count; i++) {
        header.types = case_infer_types(schemas, &cases.items[i]) & TYPE_STRING;
        start = pda_add_branch(pda, start,
                               pda_add_call(pda, declare_rule(translator, header, &cases.items[i]), next));
    }
    cases_deinit(&cases);
    return start;
}

static uint32_t encode_literals(struct pda *pda, const struct dfa *dfa)
{
    return encode_unquoted_text(pda, (struct language){dfa, 0, DFA_NONE}, STR(""));
}

static uint32_t emit_enum_rule(struct translator *translator, unsigned types, const struct u32_list *ids)
{
    struct pda *pda = translator->pda;
    struct schemas *schemas = &translator->schemas;
    uint32_t start = encode_literals(pda, scalars_build_enum_dfa(schemas, ids, types));
    struct enum_values enumerated = case_get_enum_values(schemas, ids, types & (TYPE_ARRAY | TYPE_OBJECT));
    for (enum keyword keyword = KEY_ITEMS; keyword < KEY_COUNT && enumerated.count; keyword++) {
        const struct schema *schema = case_find_keyword(schemas, ids, keyword);
        if (schema && types & (keyword < KEY_PROPERTIES ? TYPE_ARRAY : TYPE_OBJECT))
            schemas_set_error(schemas, schema, keyword,
                              "cannot be enforced on the values of an enum or const");
    }
    for (size_t i = 0; i < enumerated.count; i++)
        start = pda_add_branch(pda, start, containers_emit_constant(pda, enumerated.values[i], NODE_RETURN));
    free(enumerated.values);
    return start;
}

static uint32_t emit_type_rule(struct translator *translator, unsigned types, const struct u32_list *ids)
{
    struct pda *pda = translator->pda;
    switch (types) {
    case TYPE_NULL:
        return pda_add_literal(pda, STR("null"), NODE_RETURN);
    case TYPE_BOOLEAN:
        return encode_literals(
            pda, dfa_build_word_set(pda->workspace, (struct str[]){STR("true"), STR("false")}, 2));
    case TYPE_STRING:
        return encode_json_string(pda, scalars_build_string_language(&translator->schemas, ids));
    case TYPE_ARRAY:
        return containers_emit_array(translator, ids);
    case TYPE_OBJECT:
        return containers_emit_object(translator, ids);
    default:
        return encode_literals(pda,
                               scalars_build_number_dfa(&translator->schemas, ids, types == TYPE_INTEGER));
    }
}

static uint32_t emit_unquoted_string_rule(struct translator *translator, struct rule_header header,
                                          const struct u32_list *ids)
{
    struct workspace *workspace = translator->pda->workspace;
    struct str delimiter = intern_get_text(&translator->delimiters, header.delimiter_id);
    struct language language = scalars_build_string_language(&translator->schemas, ids);
    language.dfa =
        dfa_combine(workspace, language.dfa,
                    build_unquoted_string_dfa(workspace, delimiter, header.other_types), DFA_INTERSECTION);
    return encode_unquoted_text(translator->pda, language, delimiter);
}

void translator_finish(struct translator *translator)
{
    while (translator->emitted_rule_count < translator->rules.count && !translator->pda->workspace->failed) {
        uint32_t id = translator->emitted_rule_count++;
        struct u32_list key = intern_copy_words(&translator->rules, id);
        struct u32_list ids = {.items = key.items + KEY_HEADER_WORDS, .count = key.count - KEY_HEADER_WORDS};
        struct rule_header header;
        memcpy(&header, key.items, sizeof header);
        uint32_t start = header.kind == RULE_ENUM      ? emit_enum_rule(translator, header.types, &ids)
                         : header.kind == RULE_OF_TYPE ? emit_type_rule(translator, header.types, &ids)
                                                       : emit_unquoted_string_rule(translator, header, &ids);
        pda_set_next(translator->pda, translator->rules.entries[id].value, start);
        u32_list_deinit(&key);
    }
}
