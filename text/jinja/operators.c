/* Arithmetic, subscripts and attributes with Python's meaning. Integers have 64 bits; beyond that is an
 * error, never a wrong number. */
#include "text/jinja/builtin.h"
#include "text/jinja/render.h"
#include "text/jinja/unicode.h"

#include <math.h>

[[noreturn]] static void fail_operands(struct jinja *run, enum operation operation, struct value a,
                                       struct value b)
{
    static const char *const symbols[] = {"+", "-", "*", "/", "//", "%", "**"};
    if (a.kind == VALUE_UNDEFINED || b.kind == VALUE_UNDEFINED)
        value_fail(run, a.kind == VALUE_UNDEFINED ? a : b, "");
    jinja_fail(run, "%s %s %s is not defined", value_get_type_name(a), symbols[operation],
               value_get_type_name(b));
}

static bool power_with_overflow(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent > 0; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static bool operate_integers_with_overflow(enum operation operation, int64_t a, int64_t b, int64_t *result)
{
    switch (operation) {
    case OP_ADD:
        return __builtin_add_overflow(a, b, result);
    case OP_SUBTRACT:
        return __builtin_sub_overflow(a, b, result);
    case OP_MULTIPLY:
        return __builtin_mul_overflow(a, b, result);
    case OP_POWER:
        return power_with_overflow(a, b, result);
    default:
        if (b == 0 || b == -1)
            return __builtin_sub_overflow(0, operation == OP_MODULO ? 0 : a, result);
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        *result = operation == OP_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
        return false;
    }
}

static double operate_reals(struct jinja *run, enum operation operation, double a, double b)
{
    switch (operation) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            jinja_fail(run, "%g ** %g is not a finite real number", a, b);
        return pow(a, b);
    default: {
        double remainder = fmod(a, b);
        bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
        if (operation == OP_MODULO)
            return copysign(remainder + (rounded_up ? b : 0), b);
        return copysign(round((a - remainder) / b) - rounded_up, a / b);
    }
    }
}

static struct value operate_numbers(struct jinja *run, enum operation operation, struct value a,
                                    struct value b)
{
    if (operation >= OP_DIVIDE && operation <= OP_MODULO && !value_is_truthy(b))
        jinja_fail(run, "division by zero");
    if (a.kind == VALUE_FLOAT || b.kind == VALUE_FLOAT || operation == OP_DIVIDE ||
        (operation == OP_POWER && b.integer < 0))
        return value_make_float(
            operate_reals(run, operation, value_expect_number(run, a), value_expect_number(run, b)));
    int64_t result;
    if (operate_integers_with_overflow(operation, a.integer, b.integer, &result))
        jinja_fail(run, "a result does not fit in a 64-bit integer");
    return value_make_int(result);
}

struct value value_concat_strings(struct jinja *run, struct str a, struct str b)
{
    return value_make_string((struct str){jinja_concat(run, a, b), a.size + b.size});
}

static struct str get_sequence_bytes(struct value sequence)
{
    if (sequence.kind == VALUE_STRING)
        return sequence.string;
    return (struct str){(const char *)sequence.list.items, sequence.list.count * sizeof(struct value)};
}

static struct value add_sequences(struct jinja *run, struct value a, struct value b)
{
    if (a.kind != VALUE_STRING)
        return value_make_list(a.kind, jinja_concat(run, get_sequence_bytes(a), get_sequence_bytes(b)),
                               a.list.count + b.list.count);
    if (!a.markup && !b.markup)
        return value_concat_strings(run, a.string, b.string);
    struct value sum = value_concat_strings(run, value_escape(run, a).string, value_escape(run, b).string);
    sum.markup = true;
    return sum;
}

static struct value repeat_sequence(struct jinja *run, struct value sequence, int64_t count)
{
    struct text text = {};
    text_repeat(run, &text, get_sequence_bytes(sequence), count);
    if (sequence.kind != VALUE_STRING)
        return value_make_list(sequence.kind, (const void *)text.data, text.size / sizeof(struct value));
    sequence.string = text_to_str(&text);
    return sequence;
}

static bool is_concatenable(struct value value)
{
    return value.kind >= VALUE_STRING && value.kind <= VALUE_TUPLE;
}

static struct value operate_arithmetic(struct jinja *run, enum operation operation, struct value a,
                                       struct value b)
{
    if (value_is_number(a) && value_is_number(b))
        return operate_numbers(run, operation, a, b);
    if (operation == OP_ADD && a.kind == b.kind && is_concatenable(a))
        return add_sequences(run, a, b);
    if (operation == OP_MULTIPLY && is_concatenable(a) && value_is_integer(b))
        return repeat_sequence(run, a, b.integer);
    if (operation == OP_MULTIPLY && is_concatenable(b) && value_is_integer(a))
        return repeat_sequence(run, b, a.integer);
    if (operation == OP_MODULO && a.kind == VALUE_STRING)
        return value_make_string(value_format_percent(run, a.string, b));
    fail_operands(run, operation, a, b);
}

struct value value_apply_operator(struct jinja *run, enum operation operation, struct value a, struct value b)
{
    switch (operation) {
    case OP_CONCAT:
        return value_concat_strings(run, value_to_str(run, a), value_to_str(run, b));
    case OP_EQUAL:
    case OP_NOT_EQUAL:
        return value_make_bool(value_is_equal(run, a, b) == (operation == OP_EQUAL));
    case OP_LESS:
    case OP_LESS_EQUAL:
        return value_make_bool(value_is_less(run, a, b) ||
                               (operation == OP_LESS_EQUAL && value_is_equal(run, a, b)));
    case OP_GREATER:
    case OP_GREATER_EQUAL:
        return value_make_bool(value_is_less(run, b, a) ||
                               (operation == OP_GREATER_EQUAL && value_is_equal(run, a, b)));
    case OP_IN:
    case OP_NOT_IN:
        return value_make_bool(value_contains(run, b, a) == (operation == OP_IN));
    default:
        return operate_arithmetic(run, operation, a, b);
    }
}

/* What Python's getattr finds; absent if nothing. */
static struct value find_attribute(struct jinja *run, struct value value, struct str name)
{
    bool is_class_method =
        value.kind == VALUE_FUNCTION && str_is(STR("dict"), value.builtin->name) && str_is(name, "fromkeys");
    const struct builtin *method = jinja_find_method(is_class_method ? VALUE_DICT : value.kind, name);
    if (method && !method->function)
        return value_make_undefined(name);
    if (method)
        return jinja_bind_method(run, method, value);

    const struct value *member = nullptr;
    if (value.kind == VALUE_NAMESPACE)
        member = value_lookup(run, values_to_list(value.members), value_make_string(name));
    else if (value.kind == VALUE_LOOP)
        return loop_get_attribute(run, value.loop, name);
    else if (value.kind == VALUE_CYCLER && str_is(name, "current"))
        member = &value.cycler->items.items[value.cycler->index];
    else if (value.grouped && (str_is(name, "grouper") || str_is(name, "list")))
        member = &value.list.items[str_is(name, "list")];
    return member ? *member : (struct value){};
}

static struct value make_substring(struct value value, size_t from, size_t to)
{
    value.string = pystr_slice_bytes(value.string, from, to);
    return value;
}

/* What Python's subscript finds; absent if nothing. */
static struct value find_item(struct jinja *run, struct value value, struct value key)
{
    if (value.kind == VALUE_UNDEFINED)
        value_fail(run, value, "");
    if (value.kind == VALUE_DICT) {
        const struct value *member = value_lookup(run, value.list, key);
        return member ? *member : (struct value){};
    }
    if (!value_is_integer(key) || (!value_is_array(value) && value.kind != VALUE_STRING))
        return (struct value){};
    int64_t index = key.integer < 0 ? key.integer + (int64_t)value_get_length(run, value) : key.integer;
    if (value.kind != VALUE_STRING)
        return (uint64_t)index < value.list.count ? value.list.items[index] : (struct value){};
    size_t from = pystr_get_byte_offset(run, value.string, (size_t)index);
    size_t to = from;
    if (from == value.string.size)
        return (struct value){};
    pystr_decode_next(value.string, &to);
    return make_substring(value, from, to);
}

struct value value_get_attribute(struct jinja *run, struct value value, struct str name)
{
    struct value found = find_attribute(run, value, name);
    if (found.kind == VALUE_ABSENT)
        found = find_item(run, value, value_make_string(name));
    return found.kind == VALUE_ABSENT ? value_make_undefined(name) : found;
}

struct value value_get_item(struct jinja *run, struct value value, struct value key)
{
    struct value found = find_item(run, value, key);
    if (found.kind == VALUE_ABSENT && key.kind == VALUE_STRING)
        found = find_attribute(run, value, key.string);
    if (found.kind != VALUE_ABSENT)
        return found;
    return value_make_undefined(key.kind == VALUE_STRING ? key.string : STR("an element"));
}

/* Clamps a bound to [0, length], or for a negative step to [-1, length - 1]. */
static int64_t clamp_slice_bound(struct jinja *run, struct value bound, int64_t length, bool backwards,
                                 bool defaults_to_end)
{
    int64_t index = value_get_int_or(run, bound, defaults_to_end ? INT64_MAX : -length - 1);
    if (index < 0)
        index += length;
    if (index < 0)
        return backwards ? -1 : 0;
    return index < length ? index : length - backwards;
}

struct value value_slice(struct jinja *run, struct value value, struct value start, struct value stop,
                         struct value step)
{
    if (!value_is_array(value) && value.kind != VALUE_STRING)
        value_fail(run, value, "expected a list or a string to slice");
    int64_t stride = value_get_int_or(run, step, 1);
    if (stride == 0)
        jinja_fail(run, "a slice's step cannot be zero");
    int64_t length = (int64_t)value_get_length(run, value);
    int64_t from = clamp_slice_bound(run, start, length, stride < 0, stride < 0);
    int64_t to = clamp_slice_bound(run, stop, length, stride < 0, stride >= 0);
    if (stride == 1 && value.kind == VALUE_STRING)
        return make_substring(value, pystr_get_byte_offset(run, value.string, (size_t)from),
                              pystr_get_byte_offset(run, value.string, (size_t)to));
    if (stride == 1 && from < to)
        return value_make_list(value.kind, value.list.items + from, (size_t)(to - from));

    struct jinja_list items = value_iterate(run, value);
    struct values selected = {};
    struct text text = {};
    for (int64_t index = from; stride > 0 ? index < to : index > to;) {
        if (value.kind == VALUE_STRING)
            text_append(run, &text, items.items[index].string);
        else
            values_push(run, &selected, items.items[index]);
        if (__builtin_add_overflow(index, stride, &index))
            break;
    }
    if (value.kind != VALUE_STRING)
        return values_finish(run, &selected, value.kind);
    value.string = text_to_str(&text);
    return value;
}
