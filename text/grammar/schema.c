/* A keyword is enforced, rejected by name, or unknown. As the standard says, an unknown one is an
 * annotation. */
#include "text/grammar/schema.h"

#include "base/utf8.h"
#include "text/grammar/key.h"
#include "text/grammar/number.h"
#include "text/grammar/regex.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_QUOTED_BYTES = 200 };

static const struct json TRUE_SCHEMA = {.type = JSON_BOOL, .boolean = true};

enum shape { ANY_VALUE, TEXT, FLAG, COUNT, NUMBER, BOUND, SCHEMA, LIST, ITEMS, MAP };

static const struct {
    const char *name;
    enum shape shape;
    unsigned constrained_types;
} KEYWORDS[KEY_COUNT] = {
    [KEY_TYPE] = {"type", ANY_VALUE, 0},
    [KEY_ENUM] = {"enum", LIST, TYPE_ANY},
    [KEY_CONST] = {"const", ANY_VALUE, TYPE_ANY},
    [KEY_REF] = {"$ref", TEXT, 0},
    [KEY_ALL_OF] = {"allOf", LIST, 0},
    [KEY_ANY_OF] = {"anyOf", LIST, 0},
    [KEY_ONE_OF] = {"oneOf", LIST, 0},
    [KEY_NOT] = {"not", SCHEMA, 0},
    [KEY_DISCRIMINATOR] = {"discriminator", ANY_VALUE, TYPE_OBJECT},
    [KEY_MINIMUM] = {"minimum", NUMBER, TYPE_NUMBER},
    [KEY_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", BOUND, TYPE_NUMBER},
    [KEY_MAXIMUM] = {"maximum", NUMBER, TYPE_NUMBER},
    [KEY_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", BOUND, TYPE_NUMBER},
    [KEY_MULTIPLE_OF] = {"multipleOf", NUMBER, TYPE_NUMBER},
    [KEY_MIN_LENGTH] = {"minLength", COUNT, TYPE_STRING},
    [KEY_MAX_LENGTH] = {"maxLength", COUNT, TYPE_STRING},
    [KEY_PATTERN] = {"pattern", TEXT, TYPE_STRING},
    [KEY_FORMAT] = {"format", TEXT, TYPE_STRING},
    [KEY_ITEMS] = {"items", ITEMS, TYPE_ARRAY},
    [KEY_PREFIX_ITEMS] = {"prefixItems", LIST, TYPE_ARRAY},
    [KEY_ADDITIONAL_ITEMS] = {"additionalItems", SCHEMA, TYPE_ARRAY},
    [KEY_MIN_ITEMS] = {"minItems", COUNT, TYPE_ARRAY},
    [KEY_MAX_ITEMS] = {"maxItems", COUNT, TYPE_ARRAY},
    [KEY_UNIQUE_ITEMS] = {"uniqueItems", FLAG, TYPE_ARRAY},
    [KEY_PROPERTIES] = {"properties", MAP, TYPE_OBJECT},
    [KEY_REQUIRED] = {"required", LIST, TYPE_OBJECT},
    [KEY_ADDITIONAL_PROPERTIES] = {"additionalProperties", SCHEMA, TYPE_OBJECT},
    [KEY_PATTERN_PROPERTIES] = {"patternProperties", MAP, TYPE_OBJECT},
    [KEY_PROPERTY_NAMES] = {"propertyNames", SCHEMA, TYPE_OBJECT},
    [KEY_MIN_PROPERTIES] = {"minProperties", COUNT, TYPE_OBJECT},
    [KEY_MAX_PROPERTIES] = {"maxProperties", COUNT, TYPE_OBJECT},
};

/* `then`, `else`, `minContains` and `maxContains` mean nothing without one of these. */
static const char *const UNSUPPORTED_KEYWORDS[] = {"if",
                                                   "contains",
                                                   "dependencies",
                                                   "dependentRequired",
                                                   "dependentSchemas",
                                                   "unevaluatedItems",
                                                   "unevaluatedProperties",
                                                   "$dynamicRef",
                                                   "$recursiveRef"};

/* Appends the JSON pointer from `node` to `target`. */
static bool find_path(const struct json *node, const struct json *target, struct buf *path)
{
    if (node == target)
        return true;
    size_t size = path->size;
    for (uint32_t i = 0; i < node->count; i++) {
        if (node->type == JSON_ARRAY)
            buf_printf(path, "/%u", i);
        else
            buf_printf(path, "/%.*s", STR_ARG(utf8_truncate(node->members[i].key, MAX_QUOTED_BYTES)));
        if (find_path(node->type == JSON_ARRAY ? &node->items[i] : &node->members[i].value, target, path))
            return true;
        buf_truncate(path, size);
    }
    return false;
}

static void set_keyword_error(struct schemas *schemas, const struct schema *schema, const char *name,
                              const char *problem)
{
    struct workspace *workspace = schemas->workspace;
    if (problem && (workspace->failed || schema_is_lenient(schema)))
        return;
    if (problem)
        workspace_fail(workspace, "%s", problem);
    if (!workspace->failed || schemas->has_error_path)
        return;
    schemas->has_error_path = true;
    schemas->error_scope = schema->document.scope;
    struct buf path = {};
    find_path(schema->document.root, schema->source, &path);
    error_wrap(&workspace->error, "'%s' at #%.*s", name,
               STR_ARG(utf8_truncate(buf_str(&path), 2 * MAX_QUOTED_BYTES)));
    buf_deinit(&path);
}

void schemas_set_error(struct schemas *schemas, const struct schema *schema, enum keyword keyword,
                       const char *problem)
{
    set_keyword_error(schemas, schema, KEYWORDS[keyword].name, problem);
}

static bool is_schema(const struct json *value)
{
    return json_is(value, JSON_OBJECT) || json_is(value, JSON_BOOL);
}

unsigned schema_get_value_type(const struct json *value)
{
    static const unsigned types[] = {[JSON_NULL] = TYPE_NULL,
                                     [JSON_BOOL] = TYPE_BOOLEAN,
                                     [JSON_STRING] = TYPE_STRING,
                                     [JSON_ARRAY] = TYPE_ARRAY,
                                     [JSON_OBJECT] = TYPE_OBJECT};
    if (json_is_number(value))
        return !isfinite(value->number)                ? 0
               : value->number == floor(value->number) ? TYPE_INTEGER
                                                       : TYPE_FRACTION;
    return types[value->type];
}

static const char *validate_shape(enum shape shape, const struct json *value)
{
    unsigned type = schema_get_value_type(value);
    switch (shape) {
    case TEXT:
        return type == TYPE_STRING ? nullptr : "must be a string";
    case FLAG:
        return type == TYPE_BOOLEAN ? nullptr : "must be a boolean";
    case COUNT:
        return type == TYPE_INTEGER && value->number >= 0 ? nullptr : "must be an integer, 0 or more";
    case NUMBER:
    case BOUND: /* a boolean in draft 4 */
        return type & TYPE_NUMBER || (shape == BOUND && type == TYPE_BOOLEAN) ? nullptr
                                                                              : "must be a finite number";
    case SCHEMA:
    case ITEMS: /* an array before draft 2020 */
        return is_schema(value) || (shape == ITEMS && type == TYPE_ARRAY) ? nullptr : "must be a schema";
    case LIST:
        return type == TYPE_ARRAY ? nullptr : "must be an array";
    case MAP:
        return type == TYPE_OBJECT ? nullptr : "must be an object";
    default:
        return nullptr;
    }
}

static const char *validate_contents(const struct schema *schema, enum keyword keyword,
                                     const struct json *value)
{
    if (keyword == KEY_MULTIPLE_OF && value->number <= 0)
        return "must be above 0";
    if (keyword == KEY_NOT && value->count)
        return "this keyword cannot be enforced";
    if (schema_is_lenient(schema)) /* an item of the wrong type is ignored where it is used */
        return nullptr;
    enum shape shape = KEYWORDS[keyword].shape;
    bool holds_schemas = shape == MAP || (shape == ITEMS && value->type == JSON_ARRAY) ||
                         (shape == LIST && keyword != KEY_ENUM && keyword != KEY_REQUIRED);
    for (uint32_t i = 0; i < value->count; i++) {
        const struct json *item = value->type == JSON_ARRAY ? &value->items[i] : &value->members[i].value;
        if (holds_schemas && !is_schema(item))
            return "must hold only schemas, which are objects or booleans";
        if (keyword == KEY_REQUIRED && item->type != JSON_STRING)
            return "must hold only strings";
    }
    return nullptr;
}

static void read_member(struct schemas *schemas, struct schema *schema, const struct json_member *member)
{
    if (member->value.type == JSON_NULL && !str_is(member->key, "const"))
        return;
    if (str_is(member->key, "nullable"))
        schema->is_nullable = json_is_true(&member->value);
    for (size_t i = 0; i < sizeof UNSUPPORTED_KEYWORDS / sizeof *UNSUPPORTED_KEYWORDS; i++)
        if (str_is(member->key, UNSUPPORTED_KEYWORDS[i]))
            set_keyword_error(schemas, schema, UNSUPPORTED_KEYWORDS[i], "this keyword cannot be enforced");
    for (enum keyword keyword = 0; keyword < KEY_COUNT; keyword++) {
        if (!str_is(member->key, KEYWORDS[keyword].name) ||
            !workspace_charge(schemas->workspace, member->value.count))
            continue;
        const char *problem = validate_shape(KEYWORDS[keyword].shape, &member->value);
        if (problem || (problem = validate_contents(schema, keyword, &member->value))) {
            schemas_set_error(schemas, schema, keyword, problem);
        } else {
            schema->keywords[keyword] = &member->value;
            schema->constrained_types |= KEYWORDS[keyword].constrained_types;
        }
    }
}

static unsigned parse_type_name(struct schemas *schemas, const struct schema *schema, const struct json *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } TYPES[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (json_equals_string(name, TYPES[i].name))
            return TYPES[i].types;
    schemas_set_error(schemas, schema, KEY_TYPE,
                      "must name null, boolean, integer, number, string, array or object");
    return TYPE_ANY;
}

static unsigned compute_allowed_types(struct schemas *schemas, const struct schema *schema)
{
    const struct json *type = schema->keywords[KEY_TYPE], *values = schema->keywords[KEY_ENUM],
                      *negated = schema->keywords[KEY_NOT];
    if (negated && (negated->type == JSON_OBJECT || negated->boolean))
        return 0;
    unsigned named = !type ? TYPE_ANY : type->type == JSON_ARRAY ? 0 : parse_type_name(schemas, schema, type);
    unsigned enum_types = values ? 0 : TYPE_ANY;
    for (size_t i = 0; json_get_item(type, i); i++)
        named |= parse_type_name(schemas, schema, json_get_item(type, i));
    for (size_t i = 0; json_get_item(values, i); i++)
        enum_types |= schema_get_value_type(json_get_item(values, i));
    return named & enum_types &
           (schema->keywords[KEY_CONST] ? schema_get_value_type(schema->keywords[KEY_CONST]) : TYPE_ANY);
}

static enum regex_mode get_regex_mode(const struct schema *schema, enum keyword keyword)
{
    return keyword == KEY_PATTERN && schema_is_lenient(schema) ? REGEX_RELAXED_SEARCH : REGEX_SEARCH;
}

/* Whether the automata of a keyword that the schema has can be built. */
static bool is_compilable(struct workspace *workspace, const struct schema *schema, enum keyword keyword)
{
    const struct json *value = schema->keywords[keyword];
    if (!workspace_begin_trial(workspace))
        return false;
    if (keyword == KEY_PATTERN)
        regex_compile(workspace, value->string, get_regex_mode(schema, keyword));
    if (keyword == KEY_MULTIPLE_OF)
        number_build_dfa(workspace, true, &(struct number_limit){NUMBER_MULTIPLE_OF, value}, 1);
    for (uint32_t i = 0; i < value->count; i++)
        regex_compile(workspace, value->members[i].key, get_regex_mode(schema, keyword));
    return workspace_end_trial(workspace);
}

/* The members that only an ignored keyword declares must stay writable. */
static void allow_undeclared_members(struct schema *schema)
{
    schema->keywords[KEY_ADDITIONAL_PROPERTIES] = &TRUE_SCHEMA;
}

/* Removes from a lenient schema the keywords that its level of enforcement omits. */
static void relax_keywords(struct schemas *schemas, struct schema *schema)
{
    for (enum keyword keyword = KEY_MINIMUM; keyword < KEY_COUNT; keyword++) {
        bool needs_trial =
            keyword == KEY_PATTERN || keyword == KEY_PATTERN_PROPERTIES || keyword == KEY_MULTIPLE_OF;
        bool is_structural = (keyword >= KEY_ITEMS && keyword <= KEY_ADDITIONAL_ITEMS) ||
                             (keyword >= KEY_PROPERTIES && keyword <= KEY_ADDITIONAL_PROPERTIES);
        if (!schema->keywords[keyword] || is_structural ||
            (schema->document.enforcement == ENFORCE_SUPPORTED &&
             (!needs_trial || is_compilable(schemas->workspace, schema, keyword))))
            continue;
        schema->keywords[keyword] = nullptr;
        if (keyword == KEY_PATTERN_PROPERTIES)
            allow_undeclared_members(schema);
    }
    static const char *const declaring_keywords[] = {"then", "else", "dependencies", "dependentSchemas"};
    bool may_declare_members = json_is(json_get(schema->source, "unevaluatedProperties"), JSON_OBJECT) ||
                               json_is_true(json_get(schema->source, "unevaluatedProperties"));
    for (size_t i = 0; i < sizeof declaring_keywords / sizeof *declaring_keywords; i++)
        may_declare_members |= json_get(schema->source, declaring_keywords[i]) != nullptr;
    if (may_declare_members && !schema->keywords[KEY_ADDITIONAL_PROPERTIES])
        allow_undeclared_members(schema);
}

uint32_t schemas_parse(struct schemas *schemas, const struct json *source,
                       const struct schema_document *document)
{
    size_t previous_count = schemas->ids.count;
    uintptr_t key[] = {(uintptr_t)source, (uintptr_t)document->root, (uintptr_t)document->scope};
    uint32_t id = intern_add(&schemas->ids, key, sizeof key);
    workspace_charge(schemas->workspace, 4);
    if (id < previous_count)
        return id;
    MEMORY_RESERVE(schemas->items, schemas->capacity, previous_count + 1);
    struct schema *schema = schemas->items[id] = workspace_alloc(schemas->workspace, 1, sizeof *schema);
    *schema = (struct schema){.source = source, .document = *document};
    schema->types = json_is(source, JSON_BOOL) && !source->boolean ? 0 : TYPE_ANY;
    if (!is_schema(source) && !schema_is_lenient(schema))
        workspace_fail(schemas->workspace, "a schema must be an object or a boolean");
    if (!source || source->type != JSON_OBJECT)
        return id;
    for (uint32_t i = 0; i < source->count && workspace_charge(schemas->workspace, 24); i++)
        read_member(schemas, schema, &source->members[i]);
    if (schema_is_lenient(schema))
        relax_keywords(schemas, schema);
    schema->types = compute_allowed_types(schemas, schema);
    return id;
}

uint32_t schemas_add_type_schema(struct schemas *schemas, unsigned type)
{
    /* Only the addresses matter: they give each type an id of its own. */
    static const struct json sources[2] = {{.type = JSON_BOOL}, {.type = JSON_BOOL}};
    uint32_t id = schemas_parse(schemas, &sources[type == TYPE_OBJECT], &(struct schema_document){});
    schemas->items[id]->types = type;
    return id;
}

uint32_t schemas_resolve_ref(struct schemas *schemas, const struct schema *schema)
{
    struct str reference = schema->keywords[KEY_REF]->string;
    const struct json *target = workspace_charge(schemas->workspace, reference.size)
                                    ? schemas_find_reference(schemas, schema->document.root, reference)
                                    : nullptr;
    if (!is_schema(target) && !schema_is_lenient(schema)) {
        workspace_fail(schemas->workspace, "\"%.*s\" is not a JSON pointer to a schema in this document",
                       STR_ARG(utf8_truncate(reference, MAX_QUOTED_BYTES)));
        schemas_set_error(schemas, schema, KEY_REF, nullptr);
    }
    return schemas_parse(schemas, target ? target : &TRUE_SCHEMA, &schema->document);
}

const struct dfa *schemas_compile_pattern(struct schemas *schemas, const struct schema *schema,
                                          enum keyword keyword, struct str pattern)
{
    bool failed_before = schemas->workspace->failed;
    const struct dfa *dfa = regex_compile(schemas->workspace, pattern, get_regex_mode(schema, keyword));
    if (!failed_before)
        schemas_set_error(schemas, schema, keyword, nullptr);
    return dfa;
}

uint32_t schemas_find_scalar_equivalent(struct schemas *schemas, uint32_t id, unsigned types)
{
    struct schema *schema = schemas->items[id];
    if (!schema->scalar_content_id) {
        struct buf content = {};
        key_append_integer(&content, schema->document.enforcement);
        for (enum keyword keyword = KEY_ENUM; keyword <= KEY_FORMAT; keyword++)
            if (keyword <= KEY_CONST || keyword >= KEY_MINIMUM)
                key_append_json(&content, schema->keywords[keyword]);
        workspace_charge(schemas->workspace, 16 + content.size / 2);
        schema->scalar_content_id = 1 + intern_add(&schemas->scalar_contents, content.data, content.size);
        buf_deinit(&content);
    }
    uint32_t key[] = {schema->scalar_content_id, types};
    uint32_t *first = intern_get_or_add_value(&schemas->scalar_equivalents, key, sizeof key);
    if (!*first)
        *first = id + 1;
    return *first - 1;
}

void schemas_deinit(struct schemas *schemas)
{
    free(schemas->items);
    intern_deinit(&schemas->ids);
    intern_deinit(&schemas->members);
    intern_deinit(&schemas->scalar_contents);
    intern_deinit(&schemas->scalar_equivalents);
}
