/* Filters of strings and numbers, and transformers' tojson. */
#include "text/jinja/builtin.h"
#include "text/jinja/unicode.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static struct value filter_default(const struct builtin_call *call)
{
    if (call->self.kind != VALUE_UNDEFINED && (!value_is_truthy(call->arg[1]) || value_is_truthy(call->self)))
        return call->self;
    return call->arg[0].kind == VALUE_ABSENT ? value_make_string(STR("")) : call->arg[0];
}

/* The variant marks the result as safe. */
static struct value filter_string(const struct builtin_call *call)
{
    struct value string = value_make_string(value_to_str(call->run, call->self));
    string.markup = call->variant || call->self.markup;
    return string;
}

/* The variant escapes markup too. */
static struct value filter_escape(const struct builtin_call *call)
{
    struct value value = call->self;
    value.markup &= !call->variant;
    return value_escape(call->run, value);
}

static struct value filter_trim(const struct builtin_call *call)
{
    return jinja_call_string_method(call, "strip");
}

static struct value filter_convert_case(const struct builtin_call *call)
{
    struct value string = value_make_string(
        pystr_convert_case(call->run, value_to_str(call->run, call->self), (enum letter_case)call->variant));
    string.markup = call->self.markup && call->variant != CASE_TITLE_WORDS;
    return string;
}

static struct value call_method(struct jinja *run, struct value self, const char *name,
                                struct jinja_list arguments)
{
    return jinja_call_string_method(
        &(struct builtin_call){.run = run, .self = self, .raw.positional = arguments}, name);
}

static struct value filter_center(const struct builtin_call *call)
{
    struct value width = value_make_int(value_get_int_or(call->run, call->arg[0], 80));
    return call_method(call->run, call->self, "center", (struct jinja_list){&width, 1});
}

static struct value filter_replace(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct value arguments[] = {value_make_string(value_to_str(run, call->arg[0])),
                                value_make_string(value_to_str(run, call->arg[1])), call->arg[2]};
    return call_method(run, value_make_string(value_to_str(run, call->self)), "replace",
                       (struct jinja_list){arguments, 3});
}

static struct value filter_format(const struct builtin_call *call)
{
    struct arguments raw = call->raw;
    if (raw.positional.count > 0 && raw.named.count > 0)
        jinja_fail(call->run, "'format' takes positional or keyword arguments, not both");
    struct value arguments = raw.named.count
                                 ? value_make_list(VALUE_DICT, raw.named.items, raw.named.count)
                                 : value_make_list(VALUE_TUPLE, raw.positional.items, raw.positional.count);
    return value_make_string(value_format_percent(call->run, value_to_str(call->run, call->self), arguments));
}

/* `width` is the indent itself if it is a string, else a count of spaces. */
static struct str make_indent(struct jinja *run, struct value width, int64_t fallback)
{
    if (width.kind == VALUE_STRING)
        return width.string;
    struct text spaces = {};
    text_repeat(run, &spaces, STR(" "), value_get_int_or(run, width, fallback));
    return text_to_str(&spaces);
}

static struct value filter_indent(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct str indent = make_indent(run, call->arg[0], 4);
    struct value terminated = value_apply_operator(run, OP_ADD, call->self, value_make_string(STR("\n")));
    struct jinja_list lines = jinja_split_lines(run, terminated.string, false);
    struct text out = {};
    for (size_t i = 0; i < lines.count; i++) {
        struct str line = lines.items[i].string;
        text_append(run, &out, i > 0 ? STR("\n") : STR(""));
        if (i == 0 ? value_is_truthy(call->arg[1]) : line.size > 0 || value_is_truthy(call->arg[2]))
            text_append(run, &out, indent);
        text_append(run, &out, line);
    }
    terminated.string = text_to_str(&out);
    return terminated;
}

static struct value filter_truncate(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    int64_t length = value_get_int_or(run, call->arg[0], 255);
    struct value end = call->arg[2].kind == VALUE_ABSENT ? value_make_string(STR("...")) : call->arg[2];
    int64_t end_length = (int64_t)value_get_length(run, end);
    int64_t leeway = value_get_int_or(run, call->arg[3], 5);
    if (length < end_length || leeway < 0)
        jinja_fail(run, "'truncate' needs length >= %d and leeway >= 0, got length=%lld and leeway=%lld",
                   (int)end_length, (long long)length, (long long)leeway);
    if ((int64_t)value_get_length(run, call->self) - length <= leeway)
        return call->self;
    struct value kept = value_slice(run, call->self, value_make_none(), value_make_int(length - end_length),
                                    value_make_none());
    ptrdiff_t space = pystr_find_last(run, value_expect_string(run, kept), STR(" "));
    if (space >= 0 && !value_is_truthy(call->arg[1]))
        kept.string.size = (size_t)space;
    return value_apply_operator(run, OP_ADD, kept, end);
}

static struct value filter_word_count(const struct builtin_call *call)
{
    struct str s = value_to_str(call->run, call->self);
    jinja_charge_steps(call->run, s.size);
    int64_t count = 0;
    bool in_word = false;
    for (size_t offset = 0; offset < s.size;) {
        int32_t code = pystr_decode_next(s, &offset);
        bool is_word = code == '_' || pychar_is_alnum(code);
        count += is_word && !in_word;
        in_word = is_word;
    }
    return value_make_int(count);
}

static void append_url_quoted(struct jinja *run, struct text *out, struct value value, bool in_query)
{
    struct str s = value_to_str(run, value);
    jinja_charge_steps(run, s.size);
    for (size_t offset = 0; offset < s.size; offset++) {
        unsigned char c = (unsigned char)s.data[offset];
        if (isalnum(c) || (c && strchr(in_query ? "_.-~" : "_.-~/", c)))
            text_append(run, out, pystr_slice_bytes(s, offset, offset + 1));
        else if (c == ' ' && in_query)
            text_append(run, out, STR("+"));
        else
            text_printf(run, out, "%%%02X", c);
    }
}

static struct value filter_url_encode(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct text out = {};
    if (call->self.kind == VALUE_STRING || !value_is_iterable(call->self)) {
        append_url_quoted(run, &out, call->self, false);
        return value_make_string(text_to_str(&out));
    }
    struct jinja_list pairs = value_iterate(run, call->self.kind == VALUE_DICT
                                                     ? jinja_get_dict_items(run, call->self.list, VALUE_LIST)
                                                     : call->self);
    for (size_t i = 0; i < pairs.count; i++) {
        struct jinja_list pair = value_iterate(run, pairs.items[i]);
        if (pair.count != 2)
            jinja_fail(run, "'urlencode' takes pairs, got an element of %zu items", pair.count);
        text_append(run, &out, i > 0 ? STR("&") : STR(""));
        append_url_quoted(run, &out, pair.items[0], true);
        text_append(run, &out, STR("="));
        append_url_quoted(run, &out, pair.items[1], true);
    }
    return value_make_string(text_to_str(&out));
}

static struct value filter_json(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    bool indented = value_is_given(call->arg[1]);
    struct json_style style = {
        .ensure_ascii = value_is_truthy(call->arg[0]),
        .sort_keys = value_is_truthy(call->arg[3]),
        .indented = indented,
        .indent = make_indent(run, call->arg[1], 0),
        .item_separator = indented ? STR(",") : STR(", "),
        .key_separator = STR(": "),
    };
    if (value_is_given(call->arg[2])) {
        struct jinja_list separators = value_iterate(run, call->arg[2]);
        if (separators.count != 2)
            jinja_fail(run, "'tojson' takes two separators, got %zu", separators.count);
        style.item_separator = value_expect_string(run, separators.items[0]);
        style.key_separator = value_expect_string(run, separators.items[1]);
    }
    struct text out = {};
    /* Python rejects a generator, but templates written for llama.cpp pipe `map` into `tojson`. */
    struct value value = call->self;
    if (value.kind == VALUE_GENERATOR) {
        struct jinja_list items = value_iterate(run, value);
        value = value_make_list(VALUE_LIST, items.items, items.count);
    }
    value_append_json(run, &out, value, &style);
    return value_make_string(text_to_str(&out));
}

/* NUL-terminated, with no spaces around it and no underscores between digits. */
static struct str normalize_number_text(struct jinja *run, struct str s)
{
    s = pystr_strip(run, s, nullptr, STRIP_BOTH);
    jinja_charge_steps(run, s.size);
    char *data = jinja_alloc(run, s.size + 1, 1);
    size_t size = 0;
    for (size_t offset = 0; offset < s.size; offset++)
        if (s.data[offset] != '_' || offset == 0 || offset + 1 == s.size ||
            !isxdigit((unsigned char)s.data[offset - 1]) || !isxdigit((unsigned char)s.data[offset + 1]))
            data[size++] = s.data[offset];
    return (struct str){data, size};
}

/* Python's float(); false where that raises. */
static bool convert_to_real(struct jinja *run, struct value value, double *real)
{
    if (value.kind == VALUE_UNDEFINED || value_is_number(value)) {
        *real = value_expect_number(run, value);
        return true;
    }
    if (value.kind != VALUE_STRING)
        return false;
    struct str text = normalize_number_text(run, value.string);
    char *end;
    *real = strtod(text.data, &end);
    return text.size > 0 && end == text.data + text.size && !strpbrk(text.data, "xX(");
}

static struct value filter_float(const struct builtin_call *call)
{
    double real;
    if (convert_to_real(call->run, call->self, &real))
        return value_make_float(real);
    return call->arg[0].kind == VALUE_ABSENT ? value_make_float(0) : call->arg[0];
}

static struct value filter_int(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    if (value_is_integer(call->self))
        return value_make_int(call->self.integer);
    if (call->self.kind == VALUE_FLOAT && call->self.digits)
        return call->self;
    int64_t base = value_get_int_or(run, call->arg[1], 10);
    if (call->self.kind == VALUE_STRING && (base == 0 || (base >= 2 && base <= 36))) {
        struct str text = normalize_number_text(run, call->self.string);
        bool prefixed = (base == 2 && str_starts_with(text, STR("0b"))) ||
                        (base == 8 && str_starts_with(text, STR("0o")));
        char *end;
        errno = 0;
        int64_t integer = strtoll(text.data + (prefixed ? 2 : 0), &end, (int)base);
        if (text.size > 0 && end == text.data + text.size && errno == 0)
            return value_make_int(integer);
    }
    double real;
    if (convert_to_real(run, call->self, &real) && isfinite(real))
        return value_make_int(value_truncate(run, real));
    return call->arg[0].kind == VALUE_ABSENT ? value_make_int(0) : call->arg[0];
}

static struct value filter_abs(const struct builtin_call *call)
{
    double real = value_expect_number(call->run, call->self);
    if (call->self.kind == VALUE_FLOAT)
        return value_make_float(fabs(real));
    return value_apply_operator(call->run, real < 0 ? OP_SUBTRACT : OP_ADD, value_make_int(0), call->self);
}

/* Python rounds the exact binary value, ties to even, and so does printf. */
static double round_to_even(struct jinja *run, double real, int64_t digits)
{
    if (digits > 330 || digits < -308 || !isfinite(real))
        return digits < 0 && isfinite(real) ? 0 * real : real;
    if (digits < 0)
        return nearbyint(real / pow(10, (double)-digits)) * pow(10, (double)-digits);
    struct text text = {};
    text_printf(run, &text, "%.*f", (int)digits, real);
    return strtod(text.data, nullptr);
}

static struct value filter_round(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    double real = value_expect_number(run, call->self);
    int64_t digits = value_get_int_or(run, call->arg[0], 0);
    struct str method = call->arg[1].kind == VALUE_ABSENT ? STR("common") : value_to_str(run, call->arg[1]);
    if (str_is(method, "ceil") || str_is(method, "floor")) {
        double scale = pow(10, (double)digits);
        return value_make_float(((str_is(method, "ceil") ? ceil : floor)(real * scale) + 0.0) / scale);
    }
    if (!str_is(method, "common"))
        jinja_fail(run, "the rounding method must be common, ceil or floor, got '%.*s'", EXCERPT(method));
    if (call->self.kind == VALUE_FLOAT)
        return value_make_float(round_to_even(run, real, digits));
    return value_make_int(digits >= 0 ? call->self.integer
                                      : value_truncate(run, round_to_even(run, real, digits)));
}

/* Like `value.name`, but a dict's keys do not count. */
static struct value filter_attribute(const struct builtin_call *call)
{
    struct value owner = call->self;
    struct str name = value_expect_string(call->run, call->arg[0]);
    if (owner.kind == VALUE_DICT && !jinja_find_method(owner.kind, name))
        return value_make_undefined(name);
    return value_get_attribute(call->run, owner, name);
}

const struct builtin jinja_scalar_filters[] = {
    {"default", filter_default, 0, 0, {"default_value", "boolean"}},
    {"d", filter_default, 0, 0, {"default_value", "boolean"}},
    {"string", filter_string, false, 0, {}},
    {"safe", filter_string, true, 0, {}},
    {"escape", filter_escape, false, 0, {}},
    {"e", filter_escape, false, 0, {}},
    {"forceescape", filter_escape, true, 0, {}},
    {"trim", filter_trim, 0, 0, {"chars"}},
    {"lower", filter_convert_case, CASE_LOWER, 0, {}},
    {"upper", filter_convert_case, CASE_UPPER, 0, {}},
    {"capitalize", filter_convert_case, CASE_CAPITALIZED, 0, {}},
    {"title", filter_convert_case, CASE_TITLE_WORDS, 0, {}},
    {"center", filter_center, 0, 0, {"width"}},
    {"replace", filter_replace, 0, 2, {"old", "new", "count"}},
    {"format", filter_format, 0, VARIADIC, {}},
    {"indent", filter_indent, 0, 0, {"width", "first", "blank"}},
    {"truncate", filter_truncate, 0, 0, {"length", "killwords", "end", "leeway"}},
    {"wordcount", filter_word_count, 0, 0, {}},
    {"wordwrap",
     jinja_filter_wordwrap,
     0,
     0,
     {"width", "break_long_words", "wrapstring", "break_on_hyphens"}},
    {"pprint", jinja_filter_pprint, 0, 0, {}},
    {"urlencode", filter_url_encode, 0, 0, {}},
    {"tojson", filter_json, 0, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"float", filter_float, 0, 0, {"default"}},
    {"int", filter_int, 0, 0, {"default", "base"}},
    {"abs", filter_abs, 0, 0, {}},
    {"round", filter_round, 0, 0, {"precision", "method"}},
    {"attr", filter_attribute, 0, 1, {"name"}},
    {},
};
