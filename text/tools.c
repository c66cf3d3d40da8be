/* A function's name is written into the model's call syntax unescaped, so it may hold nothing that ends a
 * name in any of the formats. */
#include "text/tools.h"

#include <string.h>

size_t tools_get_count(const struct json *tools)
{
    return tools && tools->type == JSON_ARRAY ? tools->count : 0;
}

const struct json *tools_get_function(const struct json *tools, size_t index)
{
    return json_get(json_get_item(tools, index), "function");
}

bool tool_is_name_byte(char byte)
{
    return (unsigned char)byte >= ' ' && !strchr("\"\\<>[]{}", byte);
}

static bool is_name(struct str name)
{
    for (size_t i = 0; i < name.size; i++)
        if (!tool_is_name_byte(name.data[i]))
            return false;
    return name.size > 0 && name.size <= TOOL_MAX_NAME_BYTES;
}

static bool check_member(const struct json *function, size_t index, const char *key, enum json_type type,
                         struct error *error)
{
    const struct json *member = json_get(function, key);
    return !member || member->type == type ||
           error_set_field(error, FIELD_PATH("tools[%zu].function.%s", index, key), "must be %s",
                           json_get_type_name(type));
}

static bool check_tool(const struct json *tools, size_t index, struct error *error)
{
    const struct json *type = json_get(json_get_item(tools, index), "type");
    const struct json *function = tools_get_function(tools, index);
    if (!json_is(json_get_item(tools, index), JSON_OBJECT))
        return error_set_field(error, FIELD_PATH("tools[%zu]", index), "must be an object");
    if (type && !json_equals_string(type, "function"))
        return error_set_field(error, FIELD_PATH("tools[%zu].type", index), "only \"function\" is supported");
    if (!json_is(function, JSON_OBJECT))
        return error_set_field(error, FIELD_PATH("tools[%zu].function", index), "must be an object");
    if (!is_name(json_get_string(json_get(function, "name"))))
        return error_set_field(error, FIELD_PATH("tools[%zu].function.name", index),
                               "must be a string of 1 to %d bytes with no quotes, "
                               "backslashes, brackets or control characters",
                               TOOL_MAX_NAME_BYTES);
    return check_member(function, index, "description", JSON_STRING, error) &&
           check_member(function, index, "parameters", JSON_OBJECT, error) &&
           check_member(function, index, "strict", JSON_BOOL, error);
}

bool tools_check(const struct json *tools, struct error *error)
{
    if (tools && tools->type != JSON_NULL && tools->type != JSON_ARRAY)
        return error_set_field(error, "tools", "must be an array");
    if (tools_get_count(tools) > TOOLS_MAX_COUNT)
        return error_set_field(error, "tools", "at most %d are allowed, got %zu", TOOLS_MAX_COUNT,
                               tools_get_count(tools));
    for (size_t i = 0; i < tools_get_count(tools); i++)
        if (!check_tool(tools, i, error))
            return false;
    return true;
}

void tool_encode_short_id(uint64_t bits, char id[TOOL_SHORT_ID_BYTES])
{
    static const char alphabet[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    for (size_t i = 0; i < TOOL_SHORT_ID_BYTES; i++, bits /= sizeof alphabet - 1)
        id[i] = alphabet[bits % (sizeof alphabet - 1)];
}
