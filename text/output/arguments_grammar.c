/* The grammar of one call's arguments, in each encoding. A schema that an encoding's members cannot express
 * is written as JSON in their place, which the parsers also read. */
#include "base/memory.h"
#include "text/output/plan_compiler.h"
#include "text/tools.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_MEMBERS = 1024,
    MAX_KEY_BYTES = 32, /* where a closing tag repeats the key, and so is a delimiter of limited size */
    MAX_LITERAL_DEPTH = 4,
    TYPE_SEARCH_BUDGET = 10000,
};

/* One tool's arguments. */
struct arguments_compiler {
    const struct plan_compiler *compiler;
    const struct plan_tool *tool;
    const struct json *root;
};

bool schema_has_name(const struct json *names, struct str name)
{
    for (size_t i = 0; json_get_item(names, i); i++)
        if (json_is(json_get_item(names, i), JSON_STRING) && str_equal(json_get_item(names, i)->string, name))
            return true;
    return false;
}

/* Whether each keyword of `schema` is an annotation or in `keywords`, which ends with nullptr. */
static bool has_only_keywords(const struct json *schema, const char *const *keywords)
{
    static const char *const annotations[] = {"type",    "$defs",       "title",   "definitions",
                                              "$schema", "description", "default", "examples"};
    size_t count = 0;
    for (size_t i = 0; i < sizeof annotations / sizeof *annotations; i++)
        count += json_find(schema, str_from(annotations[i])) != nullptr;
    for (; *keywords; keywords++)
        count += json_find(schema, str_from(*keywords)) != nullptr;
    return count == schema->count;
}

/* Whether the parser reads `key` back when it is written without escapes. */
static bool is_bare_key(const struct call_syntax *syntax, struct str key)
{
    bool is_tagged = syntax->encoding == ARGUMENTS_TAGGED;
    bool is_repeated = strchr(syntax->value_close, *MARKER_NAME);
    return key.size > 0 && key.size <= (is_repeated ? MAX_KEY_BYTES : TOOL_MAX_NAME_BYTES) &&
           str_trim(key).size == key.size &&
           strcspn(key.data, is_tagged ? "<>\n" : "<{}[](),:=\"'\\\n") == key.size &&
           (!is_tagged || str_find(key, marker_get_first_literal(syntax->key_close)) < 0);
}

/* Whether writing its properties one by one enforces every keyword of `schema`. */
static bool is_expressible_as_members(const struct call_syntax *syntax, const struct json *schema)
{
    const struct json *properties = json_get(schema, "properties");
    const struct json *required = json_get(schema, "required");
    if (!json_is(properties, JSON_OBJECT) || properties->count > MAX_MEMBERS ||
        !has_only_keywords(schema,
                           (const char *[]){"properties", "required", "additionalProperties", nullptr}) ||
        (required && (required->type != JSON_ARRAY || required->count > MAX_MEMBERS)))
        return false;
    size_t required_count = 0;
    for (const struct json_member *at = properties->members; at < properties->members + properties->count;
         at++) {
        if (!is_bare_key(syntax, at->key) || at->value.type != JSON_OBJECT)
            return false;
        required_count += schema_has_name(required, at->key);
    }
    return required_count == (required ? required->count : 0);
}

static bool allows_string(const struct arguments_compiler *arguments, const struct json *schema,
                          bool *allows_others)
{
    size_t budget = TYPE_SEARCH_BUDGET;
    unsigned types = schema_get_types(schema, arguments->root, &budget);
    *allows_others = types != TYPE_BIT(JSON_STRING);
    return types & TYPE_BIT(JSON_STRING);
}

/* The whitespace next to a value is exact, as the parser takes any other for part of the value. */
static struct grammar_part *add_key_close(const struct plan_compiler *compiler, const char *marker,
                                          struct str key)
{
    struct str padding = marker_get_trailing_space(marker);
    return SEQUENCE(
        plan_compiler_add_marker(compiler, (struct str){marker, (size_t)(padding.data - marker)}, key),
        grammar_add_literal(compiler->builder, padding));
}

/* From key_close to value_close. */
static struct grammar_part *add_tagged_value(const struct arguments_compiler *arguments,
                                             const struct json_member *property, size_t index)
{
    const struct plan_compiler *compiler = arguments->compiler;
    const struct call_syntax *syntax = compiler->syntax;
    const struct json *schema = &property->value;
    struct buf close = {}, json_close = {};
    marker_expand(syntax->value_close, property->key, &close);
    marker_expand(syntax->json_value_close, property->key, &json_close);
    bool marks_types = strcmp(syntax->key_close, syntax->json_key_close) != 0, allows_others = true;
    struct grammar_part *unquoted = nullptr, *json = nullptr;
    if (marks_types && allows_string(arguments, schema, &allows_others))
        unquoted = grammar_add_unquoted_string(compiler->builder, schema, arguments->root, buf_str(&close));
    if (!marks_types && !syntax->has_json_strings && !arguments->tool->parameters[index].quoted)
        unquoted = grammar_add_json_unquoted(compiler->builder, schema, arguments->root, buf_str(&close));
    if (!unquoted || (marks_types && allows_others))
        json = SEQUENCE(add_key_close(compiler, syntax->json_key_close, property->key),
                        grammar_add_json(compiler->builder, schema, arguments->root),
                        grammar_add_literal(compiler->builder, buf_str(&json_close)));
    if (unquoted)
        unquoted = SEQUENCE(add_key_close(compiler, syntax->key_close, property->key), unquoted);
    buf_deinit(&close);
    buf_deinit(&json_close);
    return unquoted && json ? CHOICE(unquoted, json) : unquoted ? unquoted : json;
}

static struct grammar_part *add_members(const struct arguments_compiler *arguments, const struct json *schema,
                                        int depth);

/* JSON, or where the schema is simple enough, the syntax's own strings and containers. */
static struct grammar_part *add_literal_value(const struct arguments_compiler *arguments,
                                              const struct json *schema, int depth)
{
    const struct plan_compiler *compiler = arguments->compiler;
    const struct call_syntax *syntax = compiler->syntax;
    const struct json *type = json_get(schema, "type"), *items = json_get(schema, "items");
    struct grammar_part *json = grammar_add_json(compiler->builder, schema, arguments->root);
    bool allows_others = true;
    if (!*syntax->quote || depth > MAX_LITERAL_DEPTH)
        return json;
    if (allows_string(arguments, schema, &allows_others)) {
        struct grammar_part *string = SEQUENCE(
            add_literal(compiler, syntax->quote),
            grammar_add_unquoted_string(compiler->builder, schema, arguments->root, str_from(syntax->quote)));
        return allows_others ? CHOICE(string, json) : string;
    }
    if (json_equals_string(type, "object") && is_expressible_as_members(syntax, schema))
        return SEQUENCE(add_literal(compiler, "{"), add_members(arguments, schema, depth + 1),
                        add_literal(compiler, "}"));
    if (!json_equals_string(type, "array") || !json_is(items, JSON_OBJECT) ||
        !has_only_keywords(schema, (const char *[]){"items", nullptr}))
        return json;
    struct grammar_part *item = add_literal_value(arguments, items, depth + 1);
    struct grammar_part *more_items = grammar_add_repeat(
        compiler->builder, SEQUENCE(add_marker(compiler, syntax->separator), item), 0, GRAMMAR_UNBOUNDED);
    return SEQUENCE(add_literal(compiler, "["), add_optional(compiler, SEQUENCE(item, more_items)),
                    add_literal(compiler, "]"));
}

static struct grammar_part *add_members(const struct arguments_compiler *arguments, const struct json *schema,
                                        int depth)
{
    const struct plan_compiler *compiler = arguments->compiler;
    const struct call_syntax *syntax = compiler->syntax;
    const struct json *properties = json_get(schema, "properties");
    if (!properties || properties->count == 0)
        return add_literal(compiler, "");
    struct grammar_part **members = memory_alloc(properties->count, sizeof(struct grammar_part *));
    bool *is_required = memory_alloc(properties->count, sizeof *is_required);
    struct grammar_part *key_open = add_marker(compiler, syntax->key_open);
    for (size_t i = 0; i < properties->count; i++) {
        const struct json_member *property = &properties->members[i];
        struct grammar_part *value = syntax->encoding == ARGUMENTS_TAGGED
                                         ? add_tagged_value(arguments, property, i)
                                         : SEQUENCE(add_marker(compiler, syntax->key_close),
                                                    add_literal_value(arguments, &property->value, depth));
        members[i] = SEQUENCE(key_open, grammar_add_literal(compiler->builder, property->key), value);
        is_required[i] = schema_has_name(json_get(schema, "required"), property->key);
    }
    struct grammar_part *all = grammar_add_members(compiler->builder, members, is_required, properties->count,
                                                   add_marker(compiler, syntax->separator));
    free(is_required);
    free((void *)members);
    return all;
}

static struct grammar_part *add_unscoped_arguments(const struct arguments_compiler *arguments)
{
    const struct plan_compiler *compiler = arguments->compiler;
    const struct call_syntax *syntax = compiler->syntax;
    const struct json *schema = arguments->root;
    bool is_empty = !schema || schema->count == 0;
    if (syntax->encoding == ARGUMENTS_JSON)
        return !arguments->tool->enforced ? grammar_add_json_object(compiler->builder)
               : is_empty                 ? add_literal(compiler, "{}")
                                          : grammar_add_json_arguments(compiler->builder, schema);
    bool has_members = is_empty || is_expressible_as_members(syntax, schema);
    struct grammar_part *body = has_members ? add_members(arguments, schema, 0)
                                            : grammar_add_json_arguments(compiler->builder, schema);
    if (syntax->encoding == ARGUMENTS_TAGGED)
        return has_members ? body : SEQUENCE(compiler->whitespace, body);
    if (!has_members && *syntax->brackets == '{')
        return body;
    return SEQUENCE(grammar_add_literal(compiler->builder, (struct str){syntax->brackets, 1}), body,
                    add_literal(compiler, syntax->brackets + 1));
}

/* Only a strict tool is promised every keyword of its schema. */
struct grammar_part *plan_compiler_add_arguments(const struct plan_compiler *compiler, size_t tool_index)
{
    const struct call_syntax *syntax = compiler->syntax;
    const struct plan_tool *tool = &compiler->plan->tools[tool_index];
    struct grammar_part *close =
        plan_compiler_add_marker(compiler, str_from(syntax->arguments_close), buf_str(&tool->name));
    if (syntax->encoding == ARGUMENTS_TAGGED && !tool->enforced) {
        struct grammar_part *text =
            grammar_add_text_without(compiler->builder, marker_get_first_literal(syntax->arguments_close));
        return SEQUENCE(add_optional(compiler, SEQUENCE(add_marker(compiler, syntax->key_open), text)),
                        close);
    }
    struct buf label = {};
    buf_append(&label, STR("tool "));
    json_write_string(&label, buf_str(&tool->name));
    struct arguments_compiler arguments = {
        compiler, tool, json_get(tools_get_function(compiler->tools, tool_index), "parameters")};
    struct grammar_scope scope = {.is_lenient = !tool->strict, .label = buf_str(&label), .field = "tools"};
    struct grammar_part *scoped =
        grammar_add_scope(compiler->builder, add_unscoped_arguments(&arguments), scope);
    buf_deinit(&label);
    return SEQUENCE(scoped, close);
}
