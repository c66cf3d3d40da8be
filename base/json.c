/* Lookups in a parsed tree, and serialization. */
#include "base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

const struct json *json_find(const struct json *object, struct str key)
{
    if (!json_is(object, JSON_OBJECT))
        return nullptr;
    for (uint32_t i = 0; i < object->count; i++)
        if (str_equal(object->members[i].key, key))
            return &object->members[i].value;
    return nullptr;
}

const struct json *json_get(const struct json *object, const char *key)
{
    const struct json *value = json_find(object, str_from(key));
    return json_is(value, JSON_NULL) ? nullptr : value;
}

const struct json *json_get_item(const struct json *array, size_t index)
{
    return json_is(array, JSON_ARRAY) && index < array->count ? &array->items[index] : nullptr;
}

bool json_is(const struct json *value, enum json_type type)
{
    return value && value->type == type;
}

bool json_is_number(const struct json *value)
{
    return json_is(value, JSON_INT) || json_is(value, JSON_FLOAT);
}

bool json_is_true(const struct json *value)
{
    return json_is(value, JSON_BOOL) && value->boolean;
}

bool json_equals_string(const struct json *value, const char *text)
{
    return json_is(value, JSON_STRING) && str_is(value->string, text);
}

struct str json_get_string(const struct json *value)
{
    return json_is(value, JSON_STRING) ? value->string : STR("");
}

const char *json_get_type_name(enum json_type type)
{
    static const char *const names[] = {"null",     "a boolean", "an integer", "a number",
                                        "a string", "an array",  "an object"};
    return names[type];
}

static void write_escape(struct buf *out, char byte)
{
    static const char bytes[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *known = memchr(bytes, byte, sizeof bytes - 1);
    if (known)
        buf_append(out, (struct str){(const char[]){'\\', letters[known - bytes]}, 2});
    else
        buf_printf(out, "\\u%04x", (unsigned)byte);
}

void json_write_string(struct buf *out, struct str s)
{
    size_t written = 0;
    buf_push(out, '"');
    for (size_t i = 0; i < s.size; i++) {
        if ((unsigned char)s.data[i] >= 0x20 && s.data[i] != '"' && s.data[i] != '\\')
            continue;
        utf8_append_repaired(out, str_slice(s, written, i));
        write_escape(out, s.data[i]);
        written = i + 1;
    }
    utf8_append_repaired(out, str_slice(s, written, s.size));
    buf_push(out, '"');
}

/* digits * 10^exponent */
struct decimal {
    uint64_t digits;
    int exponent;
};

static bool is_round_trip_exact(struct decimal decimal, double number)
{
    char text[48];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", decimal.digits, decimal.exponent);
    return strtod(text, nullptr) == number;
}

static struct decimal round_to_digits(double magnitude, int digit_count)
{
    char text[32];
    snprintf(text, sizeof text, "%.*e", digit_count - 1, magnitude);
    struct decimal decimal = {};
    const char *next = text;
    for (; *next != 'e'; next++)
        if (*next != '.')
            decimal.digits = decimal.digits * 10 + (uint64_t)(*next - '0');
    decimal.exponent = (int)strtol(next + 1, nullptr, 10) - (digit_count - 1);
    return decimal;
}

/* If a normal double has a literal of up to 15 digits, rounding to 15 digits gives it, padded with zeros. 17
 * digits always round-trip. */
static struct decimal find_shortest_decimal(double magnitude)
{
    struct decimal decimal = {};
    for (int digit_count = isnormal(magnitude) ? 15 : 1; digit_count <= 17; digit_count++) {
        decimal = round_to_digits(magnitude, digit_count);
        if (digit_count == 17 || is_round_trip_exact(decimal, magnitude))
            break;
        /* Above a power of two the spacing of doubles is twice as large, so the next decimal up may
         * round-trip although the nearest does not. */
        decimal.digits++;
        if (is_round_trip_exact(decimal, magnitude))
            break;
    }
    for (; decimal.digits && decimal.digits % 10 == 0; decimal.digits /= 10)
        decimal.exponent++;
    return decimal;
}

void json_write_float(struct buf *out, double number)
{
    static const char zeros[] = "0000000000000000";
    if (!isfinite(number)) {
        buf_append(out, STR("null"));
        return;
    }
    if (signbit(number))
        buf_push(out, '-');
    struct decimal decimal = find_shortest_decimal(fabs(number));
    char digits[24];
    int count = snprintf(digits, sizeof digits, "%" PRIu64, decimal.digits);
    int point = count + decimal.exponent; /* digits before the decimal point */
    if (point < -3 || point > 16)
        buf_printf(out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        buf_printf(out, "0.%.*s%s", -point, zeros, digits);
    else if (point >= count)
        buf_printf(out, "%s%.*s.0", digits, point - count, zeros);
    else
        buf_printf(out, "%.*s.%s", point, digits, digits + point);
}

void json_write_comma(struct buf *out)
{
    if (out->size && out->data[out->size - 1] != '{' && out->data[out->size - 1] != '[')
        buf_push(out, ',');
}

static void write_key(struct buf *out, struct str key)
{
    json_write_comma(out);
    json_write_string(out, key);
    buf_push(out, ':');
}

void json_write_key(struct buf *out, const char *key)
{
    write_key(out, str_from(key));
}

void json_write(struct buf *out, const struct json *value)
{
    if (!value || value->type == JSON_NULL) {
        buf_append(out, STR("null"));
    } else if (value->type == JSON_BOOL) {
        buf_append(out, value->boolean ? STR("true") : STR("false"));
    } else if (value->type == JSON_INT) {
        buf_printf(out, "%" PRId64, value->integer);
    } else if (value->type == JSON_FLOAT && value->digits.size) {
        buf_append(out, value->digits);
    } else if (value->type == JSON_FLOAT) {
        json_write_float(out, value->number);
    } else if (value->type == JSON_STRING) {
        json_write_string(out, value->string);
    } else if (value->type == JSON_ARRAY) {
        buf_push(out, '[');
        for (uint32_t i = 0; i < value->count; i++) {
            json_write_comma(out);
            json_write(out, &value->items[i]);
        }
        buf_push(out, ']');
    } else {
        buf_push(out, '{');
        for (uint32_t i = 0; i < value->count; i++) {
            write_key(out, value->members[i].key);
            json_write(out, &value->members[i].value);
        }
        buf_push(out, '}');
    }
}
