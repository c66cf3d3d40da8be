/* An over-approximation of the JSON types that a schema allows: enough to distinguish the string "42" from
 * the number. */
#include "text/output/plan.h"

enum { MAX_DEPTH = 32 };

struct search {
    const struct json *root;
    size_t budget;
};

static bool charge_budget(struct search *search, size_t cost)
{
    bool within_budget = cost < search->budget;
    search->budget = within_budget ? search->budget - cost : 0;
    return within_budget;
}

static unsigned parse_type_name(const struct json *name)
{
    static const char *const names[] = {
        [JSON_NULL] = "null",     [JSON_BOOL] = "boolean", [JSON_INT] = "integer",  [JSON_FLOAT] = "number",
        [JSON_STRING] = "string", [JSON_ARRAY] = "array",  [JSON_OBJECT] = "object"};
    for (unsigned type = JSON_NULL; type <= JSON_OBJECT; type++)
        if (json_equals_string(name, names[type]))
            return TYPE_BIT(type) | (type == JSON_FLOAT ? TYPE_BIT(JSON_INT) : 0);
    return ANY_TYPE;
}

/* One segment of a JSON pointer inside a URI fragment. */
static const struct json *resolve_pointer_segment(const struct json *node, struct str segment)
{
    struct buf key = {};
    size_t index = 0;
    for (size_t at = 0; at < segment.size; at++) {
        char byte = segment.data[at];
        if (byte == '~' && at + 1 < segment.size)
            byte = segment.data[++at] == '1' ? '/' : '~';
        buf_push(&key, byte);
        index = index * 10 + (size_t)(byte - '0');
    }
    node = node->type == JSON_ARRAY ? json_get_item(node, index) : json_find(node, buf_str(&key));
    buf_deinit(&key);
    return node;
}

static const struct json *resolve_reference(struct search *search, struct str reference)
{
    const struct json *node = str_starts_with(reference, STR("#")) ? search->root : nullptr;
    for (size_t at = 2; node && at <= reference.size;) {
        struct str segment = {reference.data + at, reference.size - at};
        ptrdiff_t slash = str_find(segment, STR("/"));
        segment.size = slash < 0 ? segment.size : (size_t)slash;
        node = charge_budget(search, node->count + segment.size) ? resolve_pointer_segment(node, segment)
                                                                 : nullptr;
        at += segment.size + 1;
    }
    return node;
}

static unsigned get_types(struct search *search, const struct json *schema, int depth);

/* The union over a keyword's list, whose items are type names, values or schemas. */
static unsigned get_type_union(struct search *search, const struct json *schema, const char *keyword,
                               int depth)
{
    const struct json *list = json_get(schema, keyword);
    if (!json_is(list, JSON_ARRAY) || !charge_budget(search, list->count))
        return ANY_TYPE;
    unsigned types = 0;
    for (const struct json *item = list->items; item < list->items + list->count; item++) {
        if (str_is(STR("type"), keyword))
            types |= parse_type_name(item);
        else
            types |= str_is(STR("enum"), keyword) ? TYPE_BIT(item->type) : get_types(search, item, depth + 1);
    }
    return types;
}

static unsigned get_types(struct search *search, const struct json *schema, int depth)
{
    if (!json_is(schema, JSON_OBJECT) || depth > MAX_DEPTH ||
        !charge_budget(search, 8 * (size_t)schema->count))
        return ANY_TYPE;
    unsigned types =
        parse_type_name(json_get(schema, "type")) & get_type_union(search, schema, "type", depth) &
        get_type_union(search, schema, "enum", depth) & get_type_union(search, schema, "anyOf", depth) &
        get_type_union(search, schema, "oneOf", depth);
    const struct json *constant = json_find(schema, STR("const"));
    if (constant)
        types &= TYPE_BIT(constant->type);
    if (json_get(schema, "$ref"))
        types &= get_types(search, resolve_reference(search, json_get_string(json_get(schema, "$ref"))),
                           depth + 1);
    const struct json *all = json_get(schema, "allOf");
    for (size_t i = 0; json_get_item(all, i) && charge_budget(search, 1); i++)
        types &= get_types(search, json_get_item(all, i), depth + 1);
    return types | (json_is_true(json_get(schema, "nullable")) ? TYPE_BIT(JSON_NULL) : 0);
}

unsigned schema_get_types(const struct json *schema, const struct json *root, size_t *budget)
{
    struct search search = {root, *budget};
    unsigned types = get_types(&search, schema, 0);
    *budget = search.budget;
    return types;
}

/* An under-approximation of the types, other than string, of which the schema allows every value. */
static unsigned get_unconstrained_types(const struct json *schema, int depth)
{
    static const char *const ignorable_keywords[] = {"type",    "anyOf",    "title",     "description",
                                                     "default", "examples", "minLength", "maxLength",
                                                     "pattern", "format"};
    if (!json_is(schema, JSON_OBJECT) || depth > MAX_DEPTH)
        return 0;
    size_t ignorable_count = 0;
    for (size_t i = 0; i < sizeof ignorable_keywords / sizeof *ignorable_keywords; i++)
        ignorable_count += json_find(schema, str_from(ignorable_keywords[i])) != nullptr;
    if (ignorable_count < schema->count)
        return 0;
    const struct json *type = json_get(schema, "type");
    const struct json *choices = json_get(schema, "anyOf");
    unsigned named = json_is(type, JSON_ARRAY) ? 0 : parse_type_name(type);
    for (size_t i = 0; json_get_item(type, i); i++)
        named |= parse_type_name(json_get_item(type, i));
    unsigned chosen = choices ? 0 : ANY_TYPE;
    for (size_t i = 0; json_get_item(choices, i); i++)
        chosen |= get_unconstrained_types(json_get_item(choices, i), depth + 1);
    return named & chosen;
}

bool schema_is_safe_unquoted(const struct json *schema, unsigned types)
{
    unsigned others = types & ~(TYPE_BIT(JSON_STRING) | TYPE_BIT(JSON_NULL));
    return !(types & TYPE_BIT(JSON_STRING)) || !(others & ~get_unconstrained_types(schema, 0));
}
