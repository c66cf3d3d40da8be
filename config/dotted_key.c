#include "config/dotted_key.h"

#include <math.h>
#include <string.h>

#include "config/row.h"

static void write_items(struct buf *out, const struct json *array)
{
    for (uint32_t i = 0; i < array->count; i++) {
        json_write_comma(out);
        json_write(out, &array->items[i]);
    }
}

static void write_merged_value(struct buf *out, const struct json *base, const struct json *update);

static void write_merged_member(struct buf *out, struct str key, const struct json *base,
                                const struct json *update)
{
    json_write_comma(out);
    json_write_string(out, key);
    buf_push(out, ':');
    write_merged_value(out, json_find(base, key), json_find(update, key));
}

/* Either value may be nullptr. */
static void write_merged_value(struct buf *out, const struct json *base, const struct json *update)
{
    if (json_is(base, JSON_ARRAY) && json_is(update, JSON_ARRAY)) {
        buf_push(out, '[');
        write_items(out, base);
        write_items(out, update);
        buf_push(out, ']');
    } else if (json_is(base, JSON_OBJECT) && json_is(update, JSON_OBJECT)) {
        buf_push(out, '{');
        for (uint32_t i = 0; i < base->count; i++)
            write_merged_member(out, base->members[i].key, base, update);
        for (uint32_t i = 0; i < update->count; i++)
            if (!json_find(base, update->members[i].key))
                write_merged_member(out, update->members[i].key, nullptr, update);
        buf_push(out, '}');
    } else {
        json_write(out, update ? update : base);
    }
}

bool dotted_key_merge(struct buf *object, struct str update, struct error *error)
{
    struct json *base_json = option_parse_json_object(object->size ? buf_str(object) : STR("{}"), error);
    struct json *update_json = base_json ? option_parse_json_object(update, error) : nullptr;
    bool ok = update_json != nullptr;
    if (ok) {
        buf_truncate(object, 0);
        write_merged_value(object, base_json, update_json);
    }
    json_free(update_json);
    json_free(base_json);
    return ok;
}

static void write_value(struct buf *out, struct str text)
{
    struct error error;
    struct json *json = json_parse(text, nullptr, &error);
    double number =
        text.size && text.data[0] >= '0' && text.data[0] <= '9' && strchr("kmgKMG", text.data[text.size - 1])
            ? option_parse_scaled_number(text)
            : NAN;
    if (json)
        json_write(out, json);
    else if (str_is(text, "True") || str_is(text, "False"))
        buf_append(out, str_is(text, "True") ? STR("true") : STR("false"));
    else if (isfinite(number))
        buf_printf(out, "%.0f", number);
    else
        json_write_string(out, text);
    json_free(json);
}

static void write_string_list(struct buf *out, struct str text)
{
    buf_push(out, '[');
    while (text.size) {
        json_write_comma(out);
        json_write_string(out, str_split(&text, ','));
    }
    buf_push(out, ']');
}

bool dotted_key_assign(struct buf *object, struct str key_path, struct str value, struct error *error)
{
    bool is_list = str_ends_with(key_path, STR("+"));
    struct buf update = {};
    size_t depth = 0;
    for (key_path.size -= is_list; key_path.size; depth++) {
        buf_push(&update, '{');
        json_write_string(&update, str_split(&key_path, '.'));
        buf_push(&update, ':');
    }
    (is_list ? write_string_list : write_value)(&update, value);
    while (depth--)
        buf_push(&update, '}');
    bool ok = dotted_key_merge(object, buf_str(&update), error);
    buf_deinit(&update);
    return ok;
}
