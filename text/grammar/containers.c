/* Required items are unrolled, so that pruning sees them. The counter enforces only maxItems, and is tested
 * before the comma that would commit to one more item. */
#include "text/grammar/containers.h"

#include "text/grammar/members.h"
#include "text/grammar/scalars.h"

#include <stdlib.h>

static uint32_t emit_with_whitespace_after(struct pda *pda, const char *punctuation, uint32_t next)
{
    return pda_add_literal(pda, str_from(punctuation), pda_add_whitespace(pda, next));
}

static uint32_t emit_with_whitespace_before(struct pda *pda, const char *punctuation, uint32_t next)
{
    return pda_add_whitespace(pda, pda_add_literal(pda, str_from(punctuation), next));
}

/* The contents after an opening bracket, or the closing one immediately. */
static uint32_t emit_brackets(struct pda *pda, const char *brackets, bool may_be_empty, uint32_t contents)
{
    uint32_t empty =
        may_be_empty ? pda_add_literal(pda, (struct str){brackets + 1, 1}, NODE_RETURN) : NODE_DEAD;
    return pda_add_literal(pda, (struct str){brackets, 1},
                           pda_add_whitespace(pda, pda_add_branch(pda, empty, contents)));
}

static uint32_t emit_json_literal(struct pda *pda, const struct json *scalar, uint32_t next)
{
    struct buf text = {};
    if (workspace_charge(pda->workspace, 16 + json_get_string(scalar).size))
        json_write(&text, scalar);
    uint32_t start = pda_add_literal(pda, buf_str(&text), next);
    buf_deinit(&text);
    return start;
}

static uint32_t emit_key(struct pda *pda, struct str name, uint32_t next)
{
    return emit_json_literal(pda, &(struct json){.type = JSON_STRING, .string = name},
                             emit_with_whitespace_after(pda, ":", next));
}

uint32_t containers_emit_constant(struct pda *pda, const struct json *value, uint32_t next)
{
    bool array = value->type == JSON_ARRAY;
    if (!value->count)
        return emit_json_literal(pda, value, next);
    next = emit_with_whitespace_before(pda, array ? "]" : "}", next);
    for (uint32_t i = value->count; i-- > 0 && next != NODE_DEAD;) {
        next = containers_emit_constant(pda, array ? &value->items[i] : &value->members[i].value, next);
        if (!array)
            next = emit_key(pda, value->members[i].key, next);
        next = emit_with_whitespace_after(pda, i ? "," : array ? "[" : "{", next);
    }
    return next;
}

static uint32_t emit_array_item(struct translator *translator, const struct u32_list *ids, uint32_t index,
                                uint32_t next)
{
    struct u32_list constraints = {};
    case_add_item_constraints(&translator->schemas, ids, index, &constraints);
    uint32_t start = translator_emit_value(translator, &constraints, TYPE_ANY, next);
    u32_list_deinit(&constraints);
    return start;
}

uint32_t containers_emit_array(struct translator *translator, const struct u32_list *ids)
{
    struct pda *pda = translator->pda;
    struct schemas *schemas = &translator->schemas;
    uint32_t min_count, max_count, unrolled_count = case_get_tuple_size(schemas, ids);
    case_get_count_limits(schemas, ids, KEY_MIN_ITEMS, &min_count, &max_count);
    for (size_t i = 0; i < ids->count && max_count > 1; i++)
        if (json_is_true(case_get_schema(schemas, ids, i)->keywords[KEY_UNIQUE_ITEMS]))
            schemas_set_error(schemas, case_get_schema(schemas, ids, i), KEY_UNIQUE_ITEMS,
                              "this keyword cannot be enforced");
    if (min_count > max_count || pda->workspace->failed)
        return NODE_DEAD;
    unrolled_count = unrolled_count > min_count ? unrolled_count : min_count ? min_count : 1;
    unrolled_count = unrolled_count < max_count ? unrolled_count : max_count;

    uint32_t close = emit_with_whitespace_before(pda, "]", NODE_RETURN), next = close, first = NODE_DEAD;
    if (unrolled_count < max_count) {
        next = pda_add_node(pda);
        uint32_t more =
            emit_with_whitespace_after(pda, ",", emit_array_item(translator, ids, unrolled_count, next));
        more = pda_add_count_limit(
            pda, true, max_count == DFA_NONE ? COUNT_UNLIMITED : max_count - unrolled_count, more);
        pda_set_next(pda, next, pda_add_branch(pda, close, more));
    }
    for (uint32_t index = unrolled_count; index-- > 0 && !pda->workspace->failed;) {
        first = emit_array_item(translator, ids, index, next);
        next = pda_add_branch(pda, index >= min_count ? close : NODE_DEAD,
                              emit_with_whitespace_after(pda, ",", first));
    }
    if (min_count > 1)
        schemas_set_error(schemas, case_find_keyword(schemas, ids, KEY_MIN_ITEMS), KEY_MIN_ITEMS, nullptr);
    return emit_brackets(pda, "[]", min_count == 0, first);
}

struct object {
    struct translator *translator;
    const struct u32_list *ids;
    struct intern_table names;       /* declared or required, in order; the value is 1 if required */
    const struct dfa *allowed_names; /* that propertyNames admits */
    bool is_open;                    /* a name that no keyword mentions may be written */
};

static void read_object(struct object *object)
{
    struct schemas *schemas = &object->translator->schemas;
    const struct u32_list *ids = object->ids;
    struct u32_list name_constraints = {};
    bool lists_names = false;
    for (size_t i = 0; i < ids->count; i++) {
        const struct schema *schema = case_get_schema(schemas, ids, i);
        const struct json *properties = schema->keywords[KEY_PROPERTIES];
        /* Empty `properties` are a function with no parameters at the root, and a free-form map below it. */
        lists_names |= schema->keywords[KEY_PATTERN_PROPERTIES] ||
                       (properties && (properties->count || schema->source == schema->document.root));
        for (uint32_t j = 0; properties && j < properties->count; j++) {
            struct str name = properties->members[j].key;
            if (!workspace_charge(schemas->workspace, 16 + name.size))
                break;
            intern_add(&object->names, name.data, name.size);
        }
        if (schema->keywords[KEY_PROPERTY_NAMES])
            u32_list_push(&name_constraints,
                          schemas_parse(schemas, schema->keywords[KEY_PROPERTY_NAMES], &schema->document));
    }
    case_add_required_names(schemas, ids, &object->names);
    object->allowed_names = scalars_build_name_dfa(schemas, &name_constraints);
    object->is_open = case_find_keyword(schemas, ids, KEY_ADDITIONAL_PROPERTIES) || !lists_names;
    u32_list_deinit(&name_constraints);
}

static uint32_t emit_named_member(void *context, size_t index, uint32_t next)
{
    const struct object *object = context;
    struct str name = intern_get_text(&object->names, index);
    if (!dfa_is_match(object->allowed_names, name))
        return NODE_DEAD;
    struct u32_list constraints = {};
    case_add_member_constraints(&object->translator->schemas, object->ids, name, &constraints);
    uint32_t value = translator_emit_value(object->translator, &constraints, TYPE_ANY, next);
    u32_list_deinit(&constraints);
    return emit_key(object->translator->pda, name, value);
}

/* Undeclared names that match the same patterns, and so have the same constraints. */
struct region {
    const struct dfa *names;
    struct u32_list constraints;
    size_t previous_constraint_count; /* count before the schema now being applied */
    bool matched;
};

struct regions {
    struct region *items;
    size_t count, capacity;
};

static void split_regions(struct workspace *workspace, struct regions *regions, const struct dfa *pattern,
                          uint32_t constraint)
{
    for (size_t i = regions->count; i-- > 0;) {
        if (!workspace_charge(workspace, 16 + regions->items[i].constraints.count))
            return;
        const struct dfa *inside = dfa_combine(workspace, regions->items[i].names, pattern, DFA_INTERSECTION);
        if (!inside->state_count)
            continue;
        MEMORY_RESERVE(regions->items, regions->capacity, regions->count + 1);
        struct region *old = &regions->items[i], *part = &regions->items[regions->count++];
        *part = (struct region){
            .names = inside, .previous_constraint_count = old->previous_constraint_count, .matched = true};
        u32_list_append(&part->constraints, old->constraints.items, old->constraints.count);
        u32_list_push(&part->constraints, constraint);
        old->names = dfa_combine(workspace, old->names, pattern, DFA_DIFFERENCE);
    }
}

static void apply_to_regions(struct schemas *schemas, const struct schema *schema, struct regions *regions)
{
    const struct json *patterns = schema->keywords[KEY_PATTERN_PROPERTIES],
                      *additional = schema->keywords[KEY_ADDITIONAL_PROPERTIES];
    for (uint32_t i = 0; patterns && i < patterns->count && !schemas->workspace->failed; i++)
        split_regions(
            schemas->workspace, regions,
            schemas_compile_pattern(schemas, schema, KEY_PATTERN_PROPERTIES, patterns->members[i].key),
            schemas_parse(schemas, &patterns->members[i].value, &schema->document));
    for (size_t i = 0; i < regions->count && workspace_charge(schemas->workspace, 1); i++) {
        struct region *region = &regions->items[i];
        if (additional && region->constraints.count == region->previous_constraint_count)
            u32_list_push(&region->constraints, schemas_parse(schemas, additional, &schema->document));
        region->previous_constraint_count = region->constraints.count;
    }
}

static const struct dfa *build_undeclared_names(const struct object *object)
{
    struct workspace *workspace = object->translator->pda->workspace;
    struct str *words = memory_alloc(object->names.count, sizeof *words);
    for (uint32_t i = 0; i < object->names.count; i++)
        words[i] = intern_get_text(&object->names, i);
    const struct dfa *declared = dfa_build_word_set(workspace, words, object->names.count);
    free(words);
    return dfa_combine(workspace, object->allowed_names, declared, DFA_DIFFERENCE);
}

static bool allows_undeclared_names(const struct object *object)
{
    const struct schemas *schemas = &object->translator->schemas;
    for (size_t i = 0; i < object->ids->count; i++) {
        const struct schema *schema = case_get_schema(schemas, object->ids, i);
        const struct json *additional = schema->keywords[KEY_ADDITIONAL_PROPERTIES];
        if (json_is(additional, JSON_BOOL) && !additional->boolean &&
            !schema->keywords[KEY_PATTERN_PROPERTIES])
            return false;
    }
    return object->is_open || case_find_keyword(schemas, object->ids, KEY_PATTERN_PROPERTIES);
}

static uint32_t emit_undeclared_member(void *context, uint32_t next)
{
    const struct object *object = context;
    struct pda *pda = object->translator->pda;
    struct schemas *schemas = &object->translator->schemas;
    if (!allows_undeclared_names(object))
        return NODE_DEAD;
    struct regions regions = {.items = memory_alloc(1, sizeof *regions.items), .count = 1, .capacity = 1};
    regions.items[0].names = build_undeclared_names(object);
    for (size_t i = 0; i < object->ids->count; i++)
        apply_to_regions(schemas, case_get_schema(schemas, object->ids, i), &regions);
    uint32_t start = NODE_DEAD;
    for (struct region *region = regions.items; region < regions.items + regions.count; region++) {
        if (region->matched || object->is_open) {
            uint32_t value = translator_emit_value(object->translator, &region->constraints, TYPE_ANY, next);
            uint32_t key = encode_json_string(pda, (struct language){region->names, 0, DFA_NONE});
            start = pda_add_branch(pda, start,
                                   pda_add_call(pda, key, emit_with_whitespace_after(pda, ":", value)));
        }
        u32_list_deinit(&region->constraints);
    }
    free(regions.items);
    return start;
}

static bool is_required_member(void *context, size_t index)
{
    return ((struct object *)context)->names.entries[index].value;
}

static uint32_t emit_comma(void *context, uint32_t next)
{
    return emit_with_whitespace_after(((struct object *)context)->translator->pda, ",", next);
}

static uint32_t emit_members(struct object *object, uint32_t max_extra_count)
{
    struct pda *pda = object->translator->pda;
    struct member_list list = {
        .context = object,
        .count = object->names.count,
        .max_extra_count = max_extra_count,
        .is_required = is_required_member,
        .emit_member = emit_named_member,
        .emit_undeclared_member = emit_undeclared_member,
        .emit_separator = emit_comma,
    };
    return members_emit(pda, &list, emit_with_whitespace_before(pda, "}", NODE_RETURN));
}

uint32_t containers_emit_object(struct translator *translator, const struct u32_list *ids)
{
    struct schemas *schemas = &translator->schemas;
    struct object object = {.translator = translator, .ids = ids};
    read_object(&object);
    uint32_t min_count, max_count, required_count = 0, start = NODE_DEAD;
    case_get_count_limits(schemas, ids, KEY_MIN_PROPERTIES, &min_count, &max_count);
    for (size_t i = 0; i < object.names.count; i++)
        required_count += object.names.entries[i].value;
    if (min_count > 1 && min_count > required_count)
        schemas_set_error(schemas, case_find_keyword(schemas, ids, KEY_MIN_PROPERTIES), KEY_MIN_PROPERTIES,
                          "can be enforced only up to 1, or to the number of required properties");
    if (required_count <= max_count)
        start = emit_brackets(
            translator->pda, "{}", !required_count && !min_count,
            emit_members(&object, max_count == DFA_NONE ? COUNT_UNLIMITED : max_count - required_count));
    intern_deinit(&object.names);
    return start;
}
