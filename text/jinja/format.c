/* Python's two string formatters. Each parses its own syntax into a `struct format_spec`. */
#include "text/jinja/provenance.h"
#include "text/jinja/unicode.h"
#include "text/jinja/value.h"

#include <math.h>
#include <string.h>

enum { MAX_PRECISION = 1000 };

struct format_spec {
    struct str fill;
    char align; /* one of <>^=, or 0 for the type's own */
    char sign;  /* + or space, or 0 */
    char group; /* , or _, or 0 */
    char type;
    bool prefixed;
    int64_t width, precision; /* -1: not given */
};

struct cursor {
    struct str text;
    size_t offset;
};

/* The next byte if it is one of `choices`, else 0. */
static char accept_one_of(struct cursor *cursor, const char *choices)
{
    if (cursor->offset == cursor->text.size || !cursor->text.data[cursor->offset] ||
        !strchr(choices, cursor->text.data[cursor->offset]))
        return 0;
    return cursor->text.data[cursor->offset++];
}

static struct str read_until(struct cursor *cursor, const char *stops)
{
    size_t start = cursor->offset;
    while (cursor->offset < cursor->text.size &&
           (!cursor->text.data[cursor->offset] || !strchr(stops, cursor->text.data[cursor->offset])))
        cursor->offset++;
    return pystr_slice_bytes(cursor->text, start, cursor->offset);
}

/* -1 if there are no digits. */
static int64_t read_number(struct cursor *cursor)
{
    int64_t number = -1;
    for (char digit; (digit = accept_one_of(cursor, "0123456789"));)
        number = number > INT32_MAX ? number : (number < 0 ? 0 : number) * 10 + digit - '0';
    return number;
}

static void append_padded(struct jinja *run, struct text *out, const struct format_spec *spec, char align,
                          struct str sign, struct str body)
{
    int64_t padding = spec->width - (int64_t)(sign.size + pystr_get_length(run, body));
    int64_t before = align == '>' ? padding : align == '^' ? padding / 2 : 0;
    text_repeat(run, out, spec->fill, before);
    text_append(run, out, sign);
    text_repeat(run, out, spec->fill, align == '=' ? padding : 0);
    text_append(run, out, body);
    text_repeat(run, out, spec->fill, align == '=' ? 0 : padding - before);
}

static void append_magnitude(struct jinja *run, struct text *out, uint64_t magnitude,
                             const struct format_spec *spec)
{
    unsigned base = spec->type == 'b' ? 2 : spec->type == 'o' ? 8 : spec->type == 'd' ? 10 : 16;
    char digits[64];
    size_t start = sizeof digits;
    do {
        digits[--start] = (spec->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef")[magnitude % base];
        magnitude /= base;
    } while (magnitude > 0);
    text_repeat(run, out, STR("0"), spec->precision - (int64_t)(sizeof digits - start));
    text_append(run, out, (struct str){digits + start, sizeof digits - start});
}

static void append_real(struct jinja *run, struct text *out, double real, const struct format_spec *spec)
{
    if (spec->precision > MAX_PRECISION)
        jinja_fail(run, "a format's precision must be at most %d, got %lld", MAX_PRECISION,
                   (long long)spec->precision);
    int precision = spec->precision < 0 ? 6 : (int)spec->precision;
    if (spec->type == '%') {
        text_printf(run, out, "%.*f%%", precision, 100 * real);
    } else if (!spec->type && spec->precision < 0) {
        value_append_repr(run, out, value_make_float(real));
    } else {
        char format[] = {'%', '.', '*', (char)(spec->type ? spec->type : 'g'), 0};
        text_printf(run, out, format, precision, real);
        if (!spec->type && strspn(out->data, "0123456789") == out->size)
            text_append(run, out, STR(".0"));
    }
}

static struct str group_digits(struct jinja *run, struct str number, char separator)
{
    struct cursor cursor = {number, 0};
    read_number(&cursor);
    struct text grouped = {};
    for (size_t i = 0; i < number.size; i++) {
        if (i > 0 && i < cursor.offset && (cursor.offset - i) % 3 == 0)
            text_append(run, &grouped, (struct str){&separator, 1});
        text_append(run, &grouped, pystr_slice_bytes(number, i, i + 1));
    }
    return text_to_str(&grouped);
}

static void append_number(struct jinja *run, struct text *out, struct value value,
                          const struct format_spec *spec)
{
    double real = value_expect_number(run, value);
    bool is_integer = spec->type && strchr("bdoxX", spec->type);
    struct text sign = {};
    struct text body = {};
    bool negative = signbit(real) && !isnan(real);
    text_append(run, &sign, negative ? STR("-") : (struct str){&spec->sign, spec->sign != 0});
    if (is_integer) {
        uint64_t bits = (uint64_t)value_expect_int(run, value);
        append_magnitude(run, &body, negative ? -bits : bits, spec);
        provenance_mark_trusted(run, text_to_str(&body));
        if (spec->prefixed && spec->type != 'd')
            text_printf(run, &sign, "0%c", spec->type);
    } else {
        append_real(run, &body, fabs(real), spec);
    }
    append_padded(run, out, spec, (char)(spec->align ? spec->align : '>'), text_to_str(&sign),
                  spec->group ? group_digits(run, text_to_str(&body), spec->group) : text_to_str(&body));
}

static void append_formatted(struct jinja *run, struct text *out, struct value value,
                             const struct format_spec *spec)
{
    struct text character = {};
    if (spec->type == 'c' && value.kind != VALUE_STRING) {
        pystr_append_char(run, &character, (int32_t)value_expect_int(run, value));
        value = value_make_string(text_to_str(&character));
    } else if (spec->type != 's' && spec->type != 'c') {
        append_number(run, out, value, spec);
        return;
    }
    struct str text = value_expect_string(run, value);
    if (spec->precision >= 0)
        text.size = pystr_get_byte_offset(run, text, (size_t)spec->precision);
    append_padded(run, out, spec, spec->align, STR(""), text);
}

/* `conversion` is s or r. */
static struct value apply_conversion(struct jinja *run, struct value value, char conversion)
{
    if (conversion == 's')
        return value_make_string(value_to_str(run, value));
    struct text text = {};
    value_append_repr(run, &text, value);
    return value_make_string(text_to_str(&text));
}

static struct value get_positional_argument(struct jinja *run, struct jinja_list arguments, size_t index)
{
    if (index >= arguments.count)
        jinja_fail(run, "a format needs argument %zu, but has only %zu arguments", index, arguments.count);
    return arguments.items[index];
}

static struct value get_named_argument(struct jinja *run, struct jinja_list named, struct str name)
{
    const struct value *value = value_lookup(run, named, value_make_string(name));
    if (!value)
        jinja_fail(run, "a format has no argument named '%.*s'", EXCERPT(name));
    return *value;
}

static struct format_spec parse_percent_spec(struct jinja *run, struct cursor *cursor)
{
    struct format_spec spec = {.fill = STR(" "), .align = '>', .precision = -1};
    bool zeros = false;
    for (char flag; (flag = accept_one_of(cursor, "-+ #0"));) {
        zeros |= flag == '0';
        spec.prefixed |= flag == '#';
        if (flag == '-')
            spec.align = '<';
        if (flag == '+' || (flag == ' ' && !spec.sign))
            spec.sign = flag;
    }
    spec.width = read_number(cursor);
    if (accept_one_of(cursor, ".") && (spec.precision = read_number(cursor)) < 0)
        spec.precision = 0;
    spec.type = accept_one_of(cursor, "srcdiuoxXeEfFgG");
    if (!spec.type)
        jinja_fail(run, "a %% format is malformed or not supported");
    if (strchr("iu", spec.type))
        spec.type = 'd';
    if (zeros && spec.align == '>' && !strchr("src", spec.type)) {
        spec.fill = STR("0");
        spec.align = '=';
    }
    return spec;
}

struct str value_format_percent(struct jinja *run, struct str format, struct value arguments)
{
    struct jinja_list positional =
        arguments.kind == VALUE_TUPLE ? arguments.list : (struct jinja_list){&arguments, 1};
    struct cursor cursor = {format, 0};
    struct text out = {};
    size_t used = 0;
    jinja_charge_steps(run, format.size);
    for (;;) {
        text_append(run, &out, read_until(&cursor, "%"));
        if (!accept_one_of(&cursor, "%"))
            break;
        if (accept_one_of(&cursor, "%")) {
            text_append(run, &out, STR("%"));
            continue;
        }
        struct value value;
        if (accept_one_of(&cursor, "(")) {
            if (arguments.kind != VALUE_DICT)
                value_fail(run, arguments, "this format takes a dict");
            value = get_named_argument(run, arguments.list, read_until(&cursor, ")"));
            accept_one_of(&cursor, ")");
        } else {
            value = get_positional_argument(run, positional, used++);
        }
        struct format_spec spec = parse_percent_spec(run, &cursor);
        if (spec.type == 's' || spec.type == 'r') {
            value = apply_conversion(run, value, spec.type);
            spec.type = 's';
        } else if (spec.type == 'd' && value.kind == VALUE_FLOAT) {
            value = value_make_int(value_truncate(run, value.real));
        }
        append_formatted(run, &out, value, &spec);
    }
    /* Python treats any subscriptable value as a mapping, which may have unused items. */
    bool is_mapping = arguments.kind == VALUE_DICT || arguments.kind == VALUE_LIST ||
                      arguments.kind == VALUE_RANGE || arguments.kind == VALUE_UNDEFINED;
    if (used < positional.count && !is_mapping)
        jinja_fail(run, "a format takes %zu arguments, got %zu", used, positional.count);
    return text_to_str(&out);
}

static struct format_spec parse_brace_spec(struct jinja *run, struct str spec_text, struct value value)
{
    struct format_spec spec = {.fill = STR(" "), .precision = -1};
    struct cursor cursor = {spec_text, pystr_get_byte_offset(run, spec_text, 1)};
    spec.align = accept_one_of(&cursor, "<>^=");
    bool has_fill = spec.align != 0;
    if (has_fill) {
        spec.fill = pystr_slice_bytes(spec_text, 0, cursor.offset - 1);
    } else {
        cursor.offset = 0;
        spec.align = accept_one_of(&cursor, "<>^=");
    }
    spec.sign = accept_one_of(&cursor, "+ ");
    accept_one_of(&cursor, "-");
    spec.prefixed = accept_one_of(&cursor, "#");
    if (accept_one_of(&cursor, "0") && !has_fill) {
        spec.fill = STR("0");
        if (!spec.align && value_is_number(value))
            spec.align = '=';
    }
    spec.width = read_number(&cursor);
    spec.group = accept_one_of(&cursor, ",_");
    spec.precision = accept_one_of(&cursor, ".") ? read_number(&cursor) : -1;
    spec.type = accept_one_of(&cursor, "scbdoxXeEfFgG%");
    if (!spec.type && value.kind != VALUE_FLOAT)
        spec.type = value_is_integer(value) ? 'd' : 's';
    bool is_integer = spec.type && strchr("bcdoxX", spec.type);
    bool is_valid_for_type =
        spec.type == 's' ? !spec.group && !spec.sign && !spec.prefixed : !is_integer || spec.precision < 0;
    if (cursor.offset < spec_text.size || !is_valid_for_type)
        jinja_fail(run, "the format '%.*s' is malformed or not supported", EXCERPT(spec_text));
    return spec;
}

struct brace_arguments {
    struct jinja_list positional, named;
    size_t next;
};

static struct value parse_field_key(struct str text)
{
    struct cursor cursor = {text, 0};
    int64_t index = read_number(&cursor);
    return index >= 0 && cursor.offset == text.size ? value_make_int(index) : value_make_string(text);
}

static struct value read_field(struct jinja *run, struct cursor *cursor, struct brace_arguments *arguments)
{
    struct value key = parse_field_key(read_until(cursor, ".[!:}"));
    struct value value;
    if (key.kind == VALUE_STRING && key.string.size > 0)
        value = get_named_argument(run, arguments->named, key.string);
    else
        value = get_positional_argument(run, arguments->positional,
                                        key.kind == VALUE_INT ? (size_t)key.integer : arguments->next++);
    for (char step; (step = accept_one_of(cursor, ".["));) {
        if (step == '.') {
            value = value_get_attribute(run, value, read_until(cursor, ".[!:}"));
        } else {
            value = value_get_item(run, value, parse_field_key(read_until(cursor, "]")));
            accept_one_of(cursor, "]");
        }
    }
    return accept_one_of(cursor, "!") ? apply_conversion(run, value, accept_one_of(cursor, "sr")) : value;
}

static void expect_closing_brace(struct jinja *run, struct cursor *cursor)
{
    if (!accept_one_of(cursor, "}"))
        jinja_fail(run, "a format has an unmatched brace");
}

static void append_field(struct jinja *run, struct text *out, struct cursor *cursor,
                         struct brace_arguments *arguments)
{
    struct value value = read_field(run, cursor, arguments);
    struct text spec_text = {};
    if (accept_one_of(cursor, ":")) {
        text_append(run, &spec_text, read_until(cursor, "{}"));
        while (accept_one_of(cursor, "{")) {
            text_append(run, &spec_text, value_to_str(run, read_field(run, cursor, arguments)));
            expect_closing_brace(run, cursor);
            text_append(run, &spec_text, read_until(cursor, "{}"));
        }
    }
    expect_closing_brace(run, cursor);
    struct format_spec spec = parse_brace_spec(run, text_to_str(&spec_text), value);
    if (spec_text.size == 0)
        text_append(run, out, value_to_str(run, value));
    else
        append_formatted(run, out, value, &spec);
}

struct str value_format_braces(struct jinja *run, struct str format, struct jinja_list positional,
                               struct jinja_list named)
{
    struct brace_arguments arguments = {positional, named, 0};
    struct cursor cursor = {format, 0};
    struct text out = {};
    jinja_charge_steps(run, format.size);
    while (cursor.offset < format.size) {
        if (accept_one_of(&cursor, "}")) {
            expect_closing_brace(run, &cursor);
            text_append(run, &out, STR("}"));
        } else if (!accept_one_of(&cursor, "{")) {
            text_append(run, &out, read_until(&cursor, "{}"));
        } else if (accept_one_of(&cursor, "{")) {
            text_append(run, &out, STR("{"));
        } else {
            append_field(run, &out, &cursor, &arguments);
        }
    }
    return text_to_str(&out);
}
