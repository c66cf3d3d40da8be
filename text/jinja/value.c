/* Building, iterating and comparing values. Work that grows with a value's size is charged as steps, and
 * recursion into one is bounded: a template can build `[x, x]` a thousand levels deep. */
#include "text/jinja/value.h"

#include "base/json.h"
#include "text/jinja/unicode.h"

#include <math.h>
#include <string.h>

void values_push(struct jinja *run, struct values *values, struct value value)
{
    jinja_charge_steps(run, 1);
    values->items = jinja_grow_array(run, values->items, values->count, &values->capacity, sizeof value);
    values->items[values->count++] = value;
}

void value_expect_hashable(struct jinja *run, struct value key)
{
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT || key.kind == VALUE_KEYS || key.kind == VALUE_ITEMS)
        value_fail(run, key, "a key must be hashable");
}

void values_set(struct jinja *run, struct values *dict, struct value key, struct value value)
{
    value_expect_hashable(run, key);
    const struct value *old = value_lookup(run, values_to_list(dict), key);
    if (old) {
        dict->items[old - dict->items] = value;
    } else {
        values_push(run, dict, key);
        values_push(run, dict, value);
    }
}

void values_set_named(struct jinja *run, struct values *dict, const char *name, struct value value)
{
    values_set(run, dict, value_make_string(str_from(name)), value);
}

struct value value_make_generator(struct jinja *run, struct jinja_list items)
{
    struct jinja_list *generator = jinja_alloc(run, 1, sizeof *generator);
    *generator = items;
    return (struct value){.kind = VALUE_GENERATOR, .generator = generator};
}

struct value values_finish(struct jinja *run, const struct values *values, enum value_kind kind)
{
    return kind == VALUE_GENERATOR ? value_make_generator(run, values_to_list(values))
                                   : value_make_list(kind, values->items, values->count);
}

struct value value_make_pair(struct jinja *run, struct value first, struct value second)
{
    struct value *items = jinja_alloc(run, 2, sizeof *items);
    items[0] = first;
    items[1] = second;
    return value_make_list(VALUE_TUPLE, items, 2);
}

/* The result is NUL-terminated, copied or not. */
static struct str borrow_or_copy_string(struct jinja *run, struct str s, bool copy)
{
    return copy ? (struct str){memcpy(jinja_alloc(run, s.size + 1, 1), s.data, s.size), s.size} : s;
}

/* The JSON parser has bounded the depth. */
static struct value convert_json(struct jinja *run, const struct json *json, bool copy)
{
    switch (json ? json->type : JSON_NULL) {
    case JSON_NULL:
        return value_make_none();
    case JSON_BOOL:
        return value_make_bool(json->boolean);
    case JSON_INT:
        return value_make_int(json->integer);
    case JSON_FLOAT: {
        struct value real = value_make_float(json->number);
        real.digits = json->digits.size > 0 ? borrow_or_copy_string(run, json->digits, copy).data : nullptr;
        return real;
    }
    case JSON_STRING:
        return value_make_string(borrow_or_copy_string(run, json->string, copy));
    case JSON_ARRAY: {
        struct value *items = jinja_alloc(run, json->count, sizeof *items);
        for (size_t i = 0; i < json->count; i++)
            items[i] = convert_json(run, &json->items[i], copy);
        return value_make_list(VALUE_LIST, items, json->count);
    }
    default: {
        struct value *items = jinja_alloc(run, json->count, 2 * sizeof *items);
        for (size_t i = 0; i < json->count; i++) {
            items[2 * i] = value_make_string(borrow_or_copy_string(run, json->members[i].key, copy));
            items[2 * i + 1] = convert_json(run, &json->members[i].value, copy);
        }
        return value_make_list(VALUE_DICT, items, 2 * (size_t)json->count);
    }
    }
}

struct value value_from_json(struct jinja *run, const struct json *json)
{
    return convert_json(run, json, false);
}

struct value value_copy_json(struct jinja *run, const struct json *json)
{
    return convert_json(run, json, true);
}

const char *value_get_type_name(struct value value)
{
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_UNDEFINED] = "undefined",
        [VALUE_NONE] = "none",
        [VALUE_BOOL] = "bool",
        [VALUE_INT] = "int",
        [VALUE_FLOAT] = "float",
        [VALUE_STRING] = "str",
        [VALUE_LIST] = "list",
        [VALUE_TUPLE] = "tuple",
        [VALUE_RANGE] = "range",
        [VALUE_KEYS] = "dict_keys",
        [VALUE_VALUES] = "dict_values",
        [VALUE_ITEMS] = "dict_items",
        [VALUE_DICT] = "dict",
        [VALUE_GENERATOR] = "generator",
        [VALUE_NAMESPACE] = "Namespace",
        [VALUE_CYCLER] = "Cycler",
        [VALUE_LOOP] = "LoopContext",
        [VALUE_MACRO] = "Macro",
        [VALUE_FUNCTION] = "function",
    };
    return names[value.kind];
}

void value_fail(struct jinja *run, struct value value, const char *expected)
{
    if (value.kind == VALUE_UNDEFINED)
        jinja_fail(run, "'%.*s' is undefined", EXCERPT(value.string));
    jinja_fail(run, "%s, not %s", expected, value_get_type_name(value));
}

struct str value_expect_string(struct jinja *run, struct value value)
{
    if (value.kind != VALUE_STRING)
        value_fail(run, value, "expected a string");
    return value.string;
}

int64_t value_expect_int(struct jinja *run, struct value value)
{
    if (!value_is_integer(value))
        value_fail(run, value, "expected an integer");
    return value.integer;
}

int64_t value_get_int_or(struct jinja *run, struct value argument, int64_t fallback)
{
    return value_is_given(argument) ? value_expect_int(run, argument) : fallback;
}

double value_expect_number(struct jinja *run, struct value value)
{
    if (!value_is_number(value))
        value_fail(run, value, "expected a number");
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

int64_t value_truncate(struct jinja *run, double real)
{
    if (!(fabs(real) < 0x1p63))
        jinja_fail(run, "%g does not fit in a 64-bit integer", real);
    return (int64_t)real;
}

static bool has_list(struct value value)
{
    return value.kind >= VALUE_LIST && value.kind <= VALUE_DICT;
}

bool value_is_truthy(struct value value)
{
    if (value_is_integer(value))
        return value.integer != 0;
    if (value.kind == VALUE_FLOAT)
        return value.real != 0;
    if (value.kind == VALUE_STRING)
        return value.string.size > 0;
    return has_list(value) ? value.list.count > 0 : value.kind > VALUE_NONE;
}

bool value_is_iterable(struct value value)
{
    return value.kind == VALUE_UNDEFINED || (value.kind >= VALUE_STRING && value.kind <= VALUE_GENERATOR);
}

struct jinja_list value_iterate(struct jinja *run, struct value value)
{
    if (!value_is_iterable(value))
        value_fail(run, value, "expected an iterable");
    if (value.kind == VALUE_UNDEFINED)
        return (struct jinja_list){};
    if (value.kind == VALUE_GENERATOR) {
        struct jinja_list left = *value.generator;
        value.generator->count = 0;
        return left;
    }
    if (value.kind != VALUE_STRING && value.kind != VALUE_DICT)
        return value.list;

    size_t count = value_get_length(run, value);
    struct value *items = jinja_alloc(run, count, sizeof *items);
    for (size_t i = 0, offset = 0; i < count; i++) {
        if (value.kind == VALUE_DICT) {
            items[i] = value.list.items[2 * i];
        } else {
            size_t start = offset;
            pystr_decode_next(value.string, &offset);
            items[i] = value_make_string(pystr_slice_bytes(value.string, start, offset));
        }
    }
    return (struct jinja_list){items, count};
}

size_t value_get_length(struct jinja *run, struct value value)
{
    if (value.kind == VALUE_UNDEFINED)
        return 0;
    if (value.kind == VALUE_STRING)
        return pystr_get_length(run, value.string);
    if (!has_list(value))
        value_fail(run, value, "expected a value with a length");
    return value.kind == VALUE_DICT ? value.list.count / 2 : value.list.count;
}

static bool are_strings_equal(struct jinja *run, struct str a, struct str b)
{
    if (a.size != b.size)
        return false;
    if (a.size == 0 || a.data == b.data)
        return true;
    jinja_charge_bytes(run, a.size / 8);
    return memcmp(a.data, b.data, a.size) == 0;
}

const struct value *value_lookup(struct jinja *run, struct jinja_list dict, struct value key)
{
    jinja_charge_steps(run, dict.count / 16);
    for (size_t i = 0; i < dict.count; i += 2) {
        const struct value *other = &dict.items[i];
        if (key.kind == VALUE_STRING
                ? other->kind == VALUE_STRING && are_strings_equal(run, key.string, other->string)
                : value_is_equal(run, key, *other))
            return other + 1;
    }
    return nullptr;
}

/* Exact for every int64_t. */
static long double to_long_double(struct value value)
{
    return value.kind == VALUE_FLOAT ? (long double)value.real : (long double)value.integer;
}

static bool are_lists_equal(struct jinja *run, struct value a, struct value b)
{
    if (a.list.count != b.list.count)
        return false;
    if (a.list.items == b.list.items)
        return true;
    bool equal = true;
    jinja_enter_recursion(run);
    for (size_t i = 0; equal && i < a.list.count; i++) {
        if (a.kind == VALUE_DICT) {
            const struct value *other = value_lookup(run, b.list, a.list.items[i++]);
            equal = other && value_is_equal(run, a.list.items[i], *other);
        } else if (a.kind == VALUE_KEYS || a.kind == VALUE_ITEMS) {
            equal = value_contains(run, b, a.list.items[i]);
        } else {
            equal = a.kind != VALUE_VALUES && value_is_equal(run, a.list.items[i], b.list.items[i]);
        }
    }
    jinja_leave_recursion(run);
    return equal;
}

bool value_is_equal(struct jinja *run, struct value a, struct value b)
{
    jinja_charge_steps(run, 1);
    if (value_is_number(a) && value_is_number(b))
        return to_long_double(a) == to_long_double(b);
    if (a.kind != b.kind)
        return false;
    if (a.kind == VALUE_STRING)
        return are_strings_equal(run, a.string, b.string);
    if (has_list(a))
        return are_lists_equal(run, a, b);
    return a.kind == VALUE_UNDEFINED || value_is_identical(a, b);
}

bool value_is_identical(struct value a, struct value b)
{
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case VALUE_ABSENT:
    case VALUE_NONE:
        return true;
    case VALUE_BOOL:
    case VALUE_INT:
    case VALUE_FLOAT:
        return to_long_double(a) == to_long_double(b);
    case VALUE_UNDEFINED:
    case VALUE_STRING:
        return a.string.data == b.string.data && a.string.size == b.string.size;
    case VALUE_FUNCTION:
        return a.builtin == b.builtin && a.self == b.self;
    default: /* the other kinds all start with a pointer */
        return a.list.items == b.list.items && (!has_list(a) || a.list.count == b.list.count);
    }
}

bool value_is_less(struct jinja *run, struct value a, struct value b)
{
    jinja_charge_steps(run, 1);
    if (value_is_number(a) && value_is_number(b))
        return to_long_double(a) < to_long_double(b);
    if (a.kind != b.kind || a.kind < VALUE_STRING || a.kind > VALUE_TUPLE) {
        if (a.kind == VALUE_UNDEFINED || b.kind == VALUE_UNDEFINED)
            value_fail(run, a.kind == VALUE_UNDEFINED ? a : b, "");
        jinja_fail(run, "%s and %s cannot be ordered", value_get_type_name(a), value_get_type_name(b));
    }
    if (a.kind == VALUE_STRING) { /* UTF-8 sorts as its code points do */
        size_t common = a.string.size < b.string.size ? a.string.size : b.string.size;
        jinja_charge_bytes(run, common);
        int order = common ? memcmp(a.string.data, b.string.data, common) : 0;
        return order ? order < 0 : a.string.size < b.string.size;
    }
    for (size_t i = 0; i < a.list.count && i < b.list.count; i++) {
        if (value_is_equal(run, a.list.items[i], b.list.items[i]))
            continue;
        jinja_enter_recursion(run);
        bool less = value_is_less(run, a.list.items[i], b.list.items[i]);
        jinja_leave_recursion(run);
        return less;
    }
    return a.list.count < b.list.count;
}

bool value_contains(struct jinja *run, struct value container, struct value item)
{
    if (container.kind == VALUE_STRING)
        return pystr_find(run, container.string, value_expect_string(run, item)) >= 0;
    if (container.kind == VALUE_DICT) {
        value_expect_hashable(run, item);
        return value_lookup(run, container.list, item) != nullptr;
    }
    struct jinja_list list = value_iterate(run, container);
    for (size_t i = 0; i < list.count; i++) {
        if (!value_is_equal(run, list.items[i], item))
            continue;
        if (container.kind == VALUE_GENERATOR)
            *container.generator = (struct jinja_list){list.items + i + 1, list.count - i - 1};
        return true;
    }
    return false;
}

struct sort_context {
    const struct value *keys;
    bool reverse;
    size_t *order, *scratch;
};

static void merge_sort(struct jinja *run, const struct sort_context *sort, size_t from, size_t to)
{
    if (to - from < 2)
        return;
    size_t middle = from + (to - from) / 2;
    merge_sort(run, sort, from, middle);
    merge_sort(run, sort, middle, to);
    const size_t *order = sort->order;
    for (size_t index = from, left = from, right = middle; index < to; index++) {
        bool take_right = left == middle;
        if (left < middle && right < to) {
            struct value a = sort->keys[order[left]];
            struct value b = sort->keys[order[right]];
            take_right = sort->reverse ? value_is_less(run, a, b) : value_is_less(run, b, a);
        }
        sort->scratch[index] = order[take_right ? right++ : left++];
    }
    memcpy(sort->order + from, sort->scratch + from, (to - from) * sizeof *order);
}

struct value value_sort(struct jinja *run, struct jinja_list items, const struct value *keys, bool reverse)
{
    size_t *order = jinja_alloc(run, items.count, 2 * sizeof *order);
    for (size_t i = 0; i < items.count; i++)
        order[i] = i;
    merge_sort(run, &(struct sort_context){keys, reverse, order, order + items.count}, 0, items.count);
    struct value *sorted = jinja_alloc(run, items.count, sizeof *sorted);
    for (size_t i = 0; i < items.count; i++)
        sorted[i] = items.items[order[i]];
    return value_make_list(VALUE_LIST, sorted, items.count);
}
