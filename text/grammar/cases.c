/* A case keeps its schemas in visiting order, which is the order in which their properties are generated.
 * oneOf is enforced as anyOf, once its branches are proven disjoint. */
#include "text/grammar/cases.h"

#include <stdlib.h>

enum {
    MAX_CASES = 1024,
    MAX_CHAIN_DEPTH = 100,       /* of $ref, allOf, anyOf and oneOf with no object or array between */
    MAX_DISCRIMINATOR_DEPTH = 2, /* of nested objects searched for a discriminating member */
    MAX_COUNT = 1 << 30,         /* longer than any output */
};

/* Takes ownership of `ids`. */
static void add_case(struct cases *cases, struct u32_list ids)
{
    MEMORY_RESERVE(cases->items, cases->capacity, cases->count + 1);
    cases->items[cases->count++] = ids;
}

void cases_deinit(struct cases *cases)
{
    for (size_t i = 0; i < cases->count; i++)
        u32_list_deinit(&cases->items[i]);
    free(cases->items);
    *cases = (struct cases){};
}

static void move_cases(struct cases *destination, struct cases *source)
{
    for (size_t i = 0; i < source->count; i++)
        add_case(destination, source->items[i]);
    free(source->items);
}

static struct cases copy_cases(struct schemas *schemas, const struct u32_list *items, size_t count)
{
    struct cases copy = {};
    for (size_t i = 0; i < count && workspace_charge(schemas->workspace, 8 + 2 * items[i].count); i++) {
        struct u32_list ids = {};
        u32_list_append(&ids, items[i].items, items[i].count);
        add_case(&copy, ids);
    }
    return copy;
}

/* Adds one schema's own keywords to each case, and drops the cases left with no type. */
static void add_schema(struct schemas *schemas, struct cases *cases, uint32_t id)
{
    size_t kept = 0;
    for (size_t i = 0; i < cases->count; i++) {
        struct u32_list ids = cases->items[i];
        u32_list_push_unique(&ids, id);
        if (workspace_charge(schemas->workspace, 2 + ids.count) && case_get_types(schemas, &ids))
            cases->items[kept++] = ids;
        else
            u32_list_deinit(&ids);
    }
    cases->count = kept;
}

struct expansion {
    struct schemas *schemas;
    bool checks_one_of; /* the check itself treats oneOf as anyOf, which only adds values, and ignores
                           nullable */
};

static void expand_schema(struct expansion expansion, struct cases *cases, uint32_t id, uint32_t depth);

static struct cases expand_all(struct expansion expansion, const struct u32_list *constraints)
{
    struct cases cases = {};
    add_case(&cases, (struct u32_list){});
    for (size_t i = 0; i < constraints->count; i++)
        expand_schema(expansion, &cases, constraints->items[i], 0);
    return cases;
}

struct cases cases_expand(struct schemas *schemas, const struct u32_list *constraints)
{
    return expand_all((struct expansion){schemas, true}, constraints);
}

static bool cases_are_disjoint(struct schemas *schemas, const struct cases *a, const struct cases *b,
                               int depth);

static bool is_discriminating_member(struct schemas *schemas, const struct u32_list *a,
                                     const struct u32_list *b, struct str name, int depth)
{
    struct cases values[2];
    for (size_t i = 0; i < 2; i++) {
        struct u32_list constraints = {};
        case_add_member_constraints(schemas, i ? b : a, name, &constraints);
        values[i] = expand_all((struct expansion){schemas, false}, &constraints);
        u32_list_deinit(&constraints);
    }
    bool disjoint = cases_are_disjoint(schemas, &values[0], &values[1], depth + 1);
    cases_deinit(&values[0]);
    cases_deinit(&values[1]);
    return disjoint;
}

static bool case_is_disjoint(struct schemas *schemas, const struct u32_list *a, const struct u32_list *b,
                             int depth)
{
    struct u32_list both = {};
    u32_list_append(&both, a->items, a->count);
    u32_list_append(&both, b->items, b->count);
    unsigned types = case_get_types(schemas, &both);
    struct enum_values enumerated = case_get_enum_values(schemas, &both, types);
    bool disjoint = !types || (enumerated.is_restricted && !enumerated.count);
    struct intern_table names = {};
    if (types == TYPE_OBJECT && depth < MAX_DISCRIMINATOR_DEPTH)
        case_add_required_names(schemas, &both, &names);
    for (uint32_t i = 0; i < names.count && !disjoint; i++)
        disjoint = is_discriminating_member(schemas, a, b, intern_get_text(&names, i), depth);
    workspace_charge(schemas->workspace, 16 + both.count);
    intern_deinit(&names);
    free(enumerated.values);
    u32_list_deinit(&both);
    return disjoint;
}

static bool cases_are_disjoint(struct schemas *schemas, const struct cases *a, const struct cases *b,
                               int depth)
{
    for (size_t i = 0; i < a->count && !schemas->workspace->failed; i++)
        for (size_t j = 0; j < b->count; j++)
            if (!case_is_disjoint(schemas, &a->items[i], &b->items[j], depth))
                return false;
    return true;
}

static void check_one_of(struct schemas *schemas, uint32_t id)
{
    struct schema *schema = schemas->items[id];
    const struct json *branches = schema->keywords[KEY_ONE_OF];
    struct cases *expanded = workspace_alloc(schemas->workspace, branches->count, sizeof *expanded);
    uint32_t count = 0;
    for (; count < branches->count && workspace_charge(schemas->workspace, count); count++) {
        expanded[count] = copy_cases(schemas, &(struct u32_list){.items = &id, .count = 1}, 1);
        expand_schema((struct expansion){schemas, false}, &expanded[count],
                      schemas_parse(schemas, &branches->items[count], &schema->document), 0);
        for (uint32_t earlier = 0; earlier < count; earlier++)
            if (!cases_are_disjoint(schemas, &expanded[earlier], &expanded[count], 0))
                schemas_set_error(
                    schemas, schema, KEY_ONE_OF,
                    "can be enforced only if its branches differ in type or in the constant of a "
                    "required property; use anyOf");
    }
    while (count)
        cases_deinit(&expanded[--count]);
    schema->one_of_checked = true;
}

static void split_cases(struct expansion expansion, struct cases *cases, const struct schema *schema,
                        enum keyword keyword, uint32_t depth)
{
    struct schemas *schemas = expansion.schemas;
    struct cases all = {};
    for (size_t i = 0; json_get_item(schema->keywords[keyword], i) && !schemas->workspace->failed; i++) {
        struct cases branch = copy_cases(schemas, cases->items, cases->count);
        expand_schema(expansion, &branch,
                      schemas_parse(schemas, json_get_item(schema->keywords[keyword], i), &schema->document),
                      depth);
        move_cases(&all, &branch);
        if (all.count > MAX_CASES) {
            schemas_set_error(schemas, schema, keyword, "expands to more than 1024 alternatives");
            cases_deinit(&all);
            return;
        }
    }
    cases_deinit(cases);
    *cases = all;
}

static void expand_keywords(struct expansion expansion, struct cases *cases, uint32_t id, uint32_t depth)
{
    struct schemas *schemas = expansion.schemas;
    const struct schema *schema = schemas->items[id];
    if (depth++ > MAX_CHAIN_DEPTH) {
        schemas_set_error(schemas, schema, KEY_REF, "references are cyclic or nested more than 100 deep");
        return;
    }
    add_schema(schemas, cases, id);
    if (!cases->count)
        return;
    if (schema->keywords[KEY_REF])
        expand_schema(expansion, cases, schemas_resolve_ref(schemas, schema), depth);
    for (size_t i = 0; json_get_item(schema->keywords[KEY_ALL_OF], i) && cases->count; i++)
        expand_schema(
            expansion, cases,
            schemas_parse(schemas, json_get_item(schema->keywords[KEY_ALL_OF], i), &schema->document), depth);
    if (schema->keywords[KEY_ONE_OF] && expansion.checks_one_of && !schema->one_of_checked &&
        !schema_is_lenient(schema))
        check_one_of(schemas, id);
    for (enum keyword keyword = KEY_ANY_OF; keyword <= KEY_ONE_OF; keyword++)
        if (schema->keywords[keyword])
            split_cases(expansion, cases, schema, keyword, depth);
}

/* OpenAPI's `nullable` adds null to whatever the schema's other keywords allow, as its generators intend. */
static void expand_schema(struct expansion expansion, struct cases *cases, uint32_t id, uint32_t depth)
{
    struct schemas *schemas = expansion.schemas;
    struct cases null_cases = {};
    if (schemas->items[id]->is_nullable && expansion.checks_one_of) {
        null_cases = copy_cases(schemas, cases->items, cases->count);
        add_schema(schemas, &null_cases, schemas_add_type_schema(schemas, TYPE_NULL));
    }
    expand_keywords(expansion, cases, id, depth);
    move_cases(cases, &null_cases);
}

unsigned case_get_types(const struct schemas *schemas, const struct u32_list *ids)
{
    unsigned types = TYPE_ANY;
    for (size_t i = 0; i < ids->count; i++)
        types &= case_get_schema(schemas, ids, i)->types;
    return types;
}

unsigned case_infer_types(const struct schemas *schemas, const struct u32_list *ids)
{
    unsigned types = case_get_types(schemas, ids), constrained_types = 0;
    for (size_t i = 0; i < ids->count; i++)
        constrained_types |= case_get_schema(schemas, ids, i)->constrained_types;
    return types == TYPE_ANY && constrained_types ? constrained_types : types;
}

const struct schema *case_find_keyword(const struct schemas *schemas, const struct u32_list *ids,
                                       enum keyword keyword)
{
    for (size_t i = 0; i < ids->count; i++)
        if (case_get_schema(schemas, ids, i)->keywords[keyword])
            return case_get_schema(schemas, ids, i);
    return nullptr;
}

void case_get_count_limits(const struct schemas *schemas, const struct u32_list *ids,
                           enum keyword min_keyword, uint32_t *min_count, uint32_t *max_count)
{
    *min_count = 0;
    *max_count = DFA_NONE;
    for (size_t i = 0; i < ids->count; i++) {
        const struct json *const *limits = &case_get_schema(schemas, ids, i)->keywords[min_keyword];
        if (limits[0] && limits[0]->number > *min_count)
            *min_count = limits[0]->number < MAX_COUNT ? (uint32_t)limits[0]->number : MAX_COUNT;
        if (limits[1] && limits[1]->number < *max_count && limits[1]->number < MAX_COUNT)
            *max_count = (uint32_t)limits[1]->number;
    }
}

static bool are_values_equal(struct schemas *schemas, const struct json *a, const struct json *b)
{
    if (!workspace_charge(schemas->workspace, 1 + json_get_string(a).size / 64) ||
        schema_get_value_type(a) != schema_get_value_type(b) || a->count != b->count)
        return false;
    if (a->type == JSON_INT && b->type == JSON_INT)
        return a->integer == b->integer;
    if (json_is_number(a))
        return a->number == b->number;
    for (uint32_t i = 0; i < a->count; i++) {
        const struct json *left = a->type == JSON_ARRAY ? &a->items[i] : &a->members[i].value;
        const struct json *right =
            a->type == JSON_ARRAY ? &b->items[i] : schemas_find_member(schemas, b, a->members[i].key);
        if (!right || !are_values_equal(schemas, left, right))
            return false;
    }
    return json_is_true(a) == json_is_true(b) && str_equal(json_get_string(a), json_get_string(b));
}

/* `value` is an item of `own_list`, if that is not nullptr. */
static bool is_in_every_enum(struct schemas *schemas, const struct u32_list *ids, const struct json *value,
                             const struct json *own_list)
{
    for (size_t i = 0; i < ids->count; i++) {
        const struct schema *schema = case_get_schema(schemas, ids, i);
        const struct json *list = schema->keywords[KEY_ENUM];
        if (schema->keywords[KEY_CONST] && !are_values_equal(schemas, schema->keywords[KEY_CONST], value))
            return false;
        bool found = !list || list == own_list;
        for (uint32_t j = 0; !found && j < list->count; j++)
            found = are_values_equal(schemas, &list->items[j], value);
        if (!found)
            return false;
    }
    return true;
}

struct enum_values case_get_enum_values(struct schemas *schemas, const struct u32_list *ids, unsigned types)
{
    const struct schema *constant = case_find_keyword(schemas, ids, KEY_CONST),
                        *choice = case_find_keyword(schemas, ids, KEY_ENUM);
    if (!constant && !choice)
        return (struct enum_values){};
    const struct json *list = constant ? nullptr : choice->keywords[KEY_ENUM];
    const struct json *values = constant ? constant->keywords[KEY_CONST] : list->items;
    size_t count = constant ? 1 : list->count;
    struct enum_values enumerated = {.is_restricted = true,
                                     .values = memory_alloc(count, sizeof(struct json *))};
    for (size_t i = 0; i < count && workspace_charge(schemas->workspace, 2 + ids->count); i++)
        if (schema_get_value_type(&values[i]) & types && is_in_every_enum(schemas, ids, &values[i], list))
            enumerated.values[enumerated.count++] = &values[i];
    return enumerated;
}

static void add_required_name(struct schemas *schemas, struct intern_table *names, const struct json *name)
{
    if (json_is(name, JSON_STRING) && workspace_charge(schemas->workspace, 16 + name->string.size))
        *intern_get_or_add_value(names, name->string.data, name->string.size) = 1;
}

void case_add_required_names(struct schemas *schemas, const struct u32_list *ids, struct intern_table *names)
{
    /* Pydantic leaves a tag with a default out of `required`, yet cannot read the value without it. */
    for (size_t i = 0; i < ids->count; i++)
        add_required_name(schemas, names,
                          schemas_find_member(schemas,
                                              case_get_schema(schemas, ids, i)->keywords[KEY_DISCRIMINATOR],
                                              STR("propertyName")));
    for (size_t i = 0; i < ids->count && !schemas->workspace->failed; i++) {
        const struct json *required = case_get_schema(schemas, ids, i)->keywords[KEY_REQUIRED];
        for (size_t j = 0; json_get_item(required, j); j++)
            add_required_name(schemas, names, json_get_item(required, j));
    }
}

void case_add_member_constraints(struct schemas *schemas, const struct u32_list *ids, struct str name,
                                 struct u32_list *constraints)
{
    for (size_t i = 0; i < ids->count && workspace_charge(schemas->workspace, 1); i++) {
        const struct schema *schema = case_get_schema(schemas, ids, i);
        const struct json *declared = schemas_find_member(schemas, schema->keywords[KEY_PROPERTIES], name);
        const struct json *patterns = schema->keywords[KEY_PATTERN_PROPERTIES];
        size_t count_before = constraints->count;
        if (declared)
            u32_list_push(constraints, schemas_parse(schemas, declared, &schema->document));
        for (uint32_t j = 0;
             patterns && j < patterns->count && workspace_charge(schemas->workspace, name.size); j++)
            if (dfa_is_match(schemas_compile_pattern(schemas, schema, KEY_PATTERN_PROPERTIES,
                                                     patterns->members[j].key),
                             name))
                u32_list_push(constraints,
                              schemas_parse(schemas, &patterns->members[j].value, &schema->document));
        if (constraints->count == count_before && schema->keywords[KEY_ADDITIONAL_PROPERTIES])
            u32_list_push(constraints, schemas_parse(schemas, schema->keywords[KEY_ADDITIONAL_PROPERTIES],
                                                     &schema->document));
    }
}

static bool has_legacy_tuple(const struct schema *schema)
{
    return json_is(schema->keywords[KEY_ITEMS], JSON_ARRAY);
}

static const struct json *get_tuple(const struct schema *schema)
{
    return schema->keywords[has_legacy_tuple(schema) ? KEY_ITEMS : KEY_PREFIX_ITEMS];
}

void case_add_item_constraints(struct schemas *schemas, const struct u32_list *ids, uint32_t index,
                               struct u32_list *constraints)
{
    for (size_t i = 0; i < ids->count && workspace_charge(schemas->workspace, 1); i++) {
        const struct schema *schema = case_get_schema(schemas, ids, i);
        const struct json *item = json_get_item(get_tuple(schema), index);
        if (item || (item = schema->keywords[has_legacy_tuple(schema) ? KEY_ADDITIONAL_ITEMS : KEY_ITEMS]))
            u32_list_push(constraints, schemas_parse(schemas, item, &schema->document));
    }
}

uint32_t case_get_tuple_size(const struct schemas *schemas, const struct u32_list *ids)
{
    uint32_t size = 0;
    for (size_t i = 0; i < ids->count; i++) {
        const struct json *tuple = get_tuple(case_get_schema(schemas, ids, i));
        size = tuple && tuple->count > size ? tuple->count : size;
    }
    return size;
}
