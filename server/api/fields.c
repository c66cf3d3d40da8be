/* Type and range errors state the expected value, then the actual one. */
#include "server/api/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/utf8.h"

enum { EXCERPT_BYTES = 100 };

bool fields_reject(const struct fields *fields, const char *key, const char *format, ...)
{
    char message[512];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    return api_error_reject_param(fields->api_error, FIELD_PATH("%s%s", fields->path, key), "%s", message);
}

static const struct json *check_type(const struct fields *fields, const char *key, const struct json *value,
                                     enum json_type type)
{
    if (!value || value->type == type)
        return value;
    fields_reject(fields, key, "must be %s, not %s", json_get_type_name(type),
                  json_get_type_name(value->type));
    return nullptr;
}

const struct json *fields_get_typed(const struct fields *fields, const char *key, enum json_type type)
{
    return check_type(fields, key, json_get(fields->object, key), type);
}

const struct json *fields_get_required(const struct fields *fields, const char *key, enum json_type type)
{
    if (!json_get(fields->object, key))
        fields_reject(fields, key, "is required");
    return fields_get_typed(fields, key, type);
}

static struct fields make_nested_fields(const struct fields *fields, const char *key,
                                        const struct json *value)
{
    struct fields inner = {.object = check_type(fields, key, value, JSON_OBJECT),
                           .api_error = fields->api_error};
    snprintf(inner.path, sizeof inner.path, "%.54s%.40s.", fields->path, key);
    return inner;
}

struct fields fields_get_object(const struct fields *fields, const char *key)
{
    return make_nested_fields(fields, key, json_get(fields->object, key));
}

struct fields fields_get_item(const struct fields *fields, const char *key, uint32_t index)
{
    char name[48];
    snprintf(name, sizeof name, "%s[%u]", key, index);
    return make_nested_fields(fields, name, json_get_item(json_get(fields->object, key), index));
}

bool fields_get_next_item(const struct fields *fields, const char *key, struct fields *item)
{
    if (fields->api_error->kind)
        return false;
    const struct json *array = item->array ? item->array : fields_get_typed(fields, key, JSON_ARRAY);
    uint32_t index = item->array ? (uint32_t)(item->object - array->items) + 1 : 0;
    if (!array || index == array->count)
        return false;
    *item = make_nested_fields(fields, FIELD_PATH("%s[%u]", key, index), &array->items[index]);
    item->array = array;
    return item->object;
}

bool fields_get_bool(const struct fields *fields, const char *key, bool default_value)
{
    const struct json *value = fields_get_typed(fields, key, JSON_BOOL);
    return value ? value->boolean : default_value;
}

int64_t fields_get_integer(const struct fields *fields, const char *key, int64_t min, int64_t max,
                           int64_t default_value)
{
    const struct json *value = json_get(fields->object, key);
    bool is_integral = json_is(value, JSON_FLOAT) && value->number == floor(value->number);
    if (!is_integral && !check_type(fields, key, value, JSON_INT))
        return default_value;
    if (!is_integral || fabs(value->number) < 0x1p63) {
        int64_t integer = is_integral ? (int64_t)value->number : value->integer;
        if (integer >= min && integer <= max)
            return integer;
    }
    fields_reject(fields, key, "must be from %" PRId64 " to %" PRId64 ", not %.15g", min, max, value->number);
    return default_value;
}

double fields_get_number(const struct fields *fields, const char *key, double min, double max,
                         double default_value)
{
    const struct json *value = json_get(fields->object, key);
    if (!json_is_number(value) && !check_type(fields, key, value, JSON_FLOAT))
        return default_value;
    if (value->number >= min && value->number <= max)
        return value->number;
    fields_reject(fields, key, "must be from %g to %g, not %.15g", min, max, value->number);
    return default_value;
}

struct str fields_get_string(const struct fields *fields, const char *key, size_t max_bytes)
{
    struct str text = json_get_string(fields_get_typed(fields, key, JSON_STRING));
    if (text.size <= max_bytes)
        return text;
    fields_reject(fields, key, "is %zu bytes long; the limit is %zu", text.size, max_bytes);
    return STR("");
}

struct str fields_get_optional_string(const struct fields *fields, const char *key)
{
    const struct json *value = fields_get_typed(fields, key, JSON_STRING);
    return value ? value->string : (struct str){};
}

struct str fields_get_required_string(const struct fields *fields, const char *key)
{
    return json_get_string(fields_get_required(fields, key, JSON_STRING));
}

static bool is_enabled(const struct json *value)
{
    if (json_is(value, JSON_BOOL))
        return value->boolean;
    if (json_is(value, JSON_STRING))
        return value->string.size > 0;
    return json_is(value, JSON_ARRAY) ? value->count > 0 : value != nullptr;
}

void fields_reject_unsupported(const struct fields *fields, const struct unsupported_field *list)
{
    for (; list->key; list++)
        if (is_enabled(json_get(fields->object, list->key)))
            fields_reject(fields, list->key, "is not supported; %s", list->suggestion);
}

struct str fields_make_excerpt(struct str text)
{
    return utf8_truncate(text, EXCERPT_BYTES);
}
