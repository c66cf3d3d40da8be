/* Values as text, byte for byte as Python's str, repr and json.dumps write them: all three reach prompts. */
#include "base/json.h"
#include "text/jinja/provenance.h"
#include "text/jinja/unicode.h"
#include "text/jinja/value.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { FLOAT_STEPS = 200 };

/* Trusted, for templates that number their tokens: `'<|image_' ~ loop.index ~ '|>'`. */
static void append_integer(struct jinja *run, struct text *out, int64_t integer)
{
    size_t start = out->size;
    text_printf(run, out, "%" PRId64, integer);
    provenance_mark_trusted(run, pystr_slice_bytes(text_to_str(out), start, out->size));
}

static void append_real(struct jinja *run, struct text *out, struct value value, bool as_json)
{
    if (value.digits) {
        text_append(run, out, str_from(value.digits));
    } else if (isnan(value.real)) {
        text_append(run, out, as_json ? STR("NaN") : STR("nan"));
    } else if (isinf(value.real)) {
        text_printf(run, out, "%s%s", value.real < 0 ? "-" : "", as_json ? "Infinity" : "inf");
    } else {
        /* The heap buffer must be freed before anything can fail the run. */
        char literal[32] = {};
        struct buf buf = {};
        json_write_float(&buf, value.real);
        memcpy(literal, buf.data, buf.size < sizeof literal ? buf.size : sizeof literal - 1);
        buf_deinit(&buf);
        jinja_charge_steps(run, FLOAT_STEPS);
        text_append(run, out, str_from(literal));
    }
}

/* Writes the escape of one character and returns true, or returns false if it needs no escape. */
typedef bool escaper(struct jinja *run, struct text *out, int32_t code);

static bool escape_short(struct jinja *run, struct text *out, int32_t code, const char *characters)
{
    static const char letters[] = {['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f', ['\r'] = 'r'};
    if (code == 0 || code >= 0x80 || !strchr(characters, code))
        return false;
    char escape[] = {'\\', (char)(code <= '\r' ? letters[code] : code)};
    text_append(run, out, (struct str){escape, 2});
    return true;
}

static bool escape_python(struct jinja *run, struct text *out, int32_t code)
{
    if (escape_short(run, out, code, "\\\t\n\r"))
        return true;
    if (pychar_is_printable(code))
        return false;
    text_printf(run, out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)code);
    return true;
}

static bool escape_python_apostrophe(struct jinja *run, struct text *out, int32_t code)
{
    return escape_short(run, out, code, "'") || escape_python(run, out, code);
}

static bool escape_json(struct jinja *run, struct text *out, int32_t code)
{
    if (escape_short(run, out, code, "\"\\\b\t\n\f\r"))
        return true;
    if (code < ' ')
        text_printf(run, out, "\\u%04x", (unsigned)code);
    return code < ' ';
}

static bool escape_json_ascii(struct jinja *run, struct text *out, int32_t code)
{
    if (code < 0x7F)
        return escape_json(run, out, code);
    if (code < 0x10000)
        text_printf(run, out, "\\u%04x", (unsigned)code);
    else
        text_printf(run, out, "\\u%04x\\u%04x", 0xD7C0 + ((unsigned)code >> 10), 0xDC00 + (code & 0x3FFU));
    return true;
}

static bool escape_html(struct jinja *run, struct text *out, int32_t code)
{
    static const char *const entities[] = {
        ['"'] = "&#34;", ['&'] = "&amp;", ['\''] = "&#39;", ['<'] = "&lt;", ['>'] = "&gt;"};
    if (code > '>' || !entities[code])
        return false;
    text_append(run, out, str_from(entities[code]));
    return true;
}

static void append_escaped(struct jinja *run, struct text *out, struct str s, struct str quote,
                           escaper *escape)
{
    jinja_charge_steps(run, s.size / 4);
    text_append(run, out, quote);
    for (size_t offset = 0; offset < s.size;) {
        size_t start = offset;
        while (offset < s.size && (s.data[offset] == ' ' || (s.data[offset] >= 'a' && s.data[offset] <= 'z')))
            offset++;
        if (offset > start || !escape(run, out, pystr_decode_next(s, &offset)))
            text_append(run, out, pystr_slice_bytes(s, start, offset));
    }
    text_append(run, out, quote);
}

struct value value_escape(struct jinja *run, struct value value)
{
    if (value.markup)
        return value;
    struct text text = {};
    append_escaped(run, &text, value_to_str(run, value), STR(""), escape_html);
    return (struct value){.kind = VALUE_STRING, .markup = true, .string = text_to_str(&text)};
}

static void repr_string(struct jinja *run, struct text *out, struct value value)
{
    text_append(run, out, value.markup ? STR("Markup(") : STR(""));
    if (str_find(value.string, STR("'")) >= 0 && str_find(value.string, STR("\"")) < 0)
        append_escaped(run, out, value.string, STR("\""), escape_python);
    else
        append_escaped(run, out, value.string, STR("'"), escape_python_apostrophe);
    text_append(run, out, value.markup ? STR(")") : STR(""));
}

static void repr_items(struct jinja *run, struct text *out, struct jinja_list list, const char *opener,
                       const char *closer)
{
    bool is_dict = *closer == '}';
    text_append(run, out, str_from(opener));
    for (size_t i = 0; i < list.count; i++) {
        if (i > 0)
            text_append(run, out, is_dict && i % 2 ? STR(": ") : STR(", "));
        value_append_repr(run, out, list.items[i]);
    }
    text_append(run, out, str_from(closer));
}

/* Only the items are kept, so the bounds are the tightest that give them. */
static void repr_range(struct jinja *run, struct text *out, struct jinja_list range)
{
    uint64_t start = range.count > 0 ? (uint64_t)range.items[0].integer : 0;
    uint64_t step = range.count > 1 ? (uint64_t)range.items[1].integer - start : 1;
    text_printf(run, out, "range(%" PRId64 ", %" PRId64, (int64_t)start,
                (int64_t)(start + range.count * step));
    if (step != 1)
        text_printf(run, out, ", %" PRId64, (int64_t)step);
    text_append(run, out, STR(")"));
}

void value_append_repr(struct jinja *run, struct text *out, struct value value)
{
    jinja_enter_recursion(run);
    switch (value.kind) {
    case VALUE_UNDEFINED:
        text_append(run, out, STR("Undefined"));
        break;
    case VALUE_NONE:
        text_append(run, out, STR("None"));
        break;
    case VALUE_BOOL:
        text_append(run, out, value.integer ? STR("True") : STR("False"));
        break;
    case VALUE_INT:
        append_integer(run, out, value.integer);
        break;
    case VALUE_FLOAT:
        append_real(run, out, value, false);
        break;
    case VALUE_STRING:
        repr_string(run, out, value);
        break;
    case VALUE_LIST:
        repr_items(run, out, value.list, "[", "]");
        break;
    case VALUE_TUPLE:
        repr_items(run, out, value.list, "(", value.list.count == 1 ? ",)" : ")");
        break;
    case VALUE_RANGE:
        repr_range(run, out, value.list);
        break;
    case VALUE_KEYS:
    case VALUE_VALUES:
    case VALUE_ITEMS:
        text_append(run, out, str_from(value_get_type_name(value)));
        repr_items(run, out, value.list, "([", "])");
        break;
    case VALUE_DICT:
        repr_items(run, out, value.list, "{", "}");
        break;
    case VALUE_NAMESPACE:
        repr_items(run, out, values_to_list(value.members), "<Namespace {", "}>");
        break;
    default: /* Python would print an address */
        text_printf(run, out, "<%s>", value_get_type_name(value));
    }
    jinja_leave_recursion(run);
}

struct str value_to_str(struct jinja *run, struct value value)
{
    if (value.kind == VALUE_STRING)
        return value.string;
    struct text text = {};
    if (value.kind != VALUE_UNDEFINED)
        value_append_repr(run, &text, value);
    return text_to_str(&text);
}

static void dump_value(struct jinja *run, struct text *out, struct value value,
                       const struct json_style *style, int64_t level);

static void dump_line_break(struct jinja *run, struct text *out, const struct json_style *style,
                            int64_t level)
{
    if (!style->indented)
        return;
    text_append(run, out, STR("\n"));
    text_repeat(run, out, style->indent, level);
}

static void dump_member(struct jinja *run, struct text *out, struct value key, struct value member,
                        const struct json_style *style, int64_t level)
{
    if (key.kind < VALUE_NONE || key.kind > VALUE_STRING)
        value_fail(run, key, "a JSON key must be a scalar");
    struct str quote = key.kind == VALUE_STRING ? STR("") : STR("\"");
    text_append(run, out, quote);
    dump_value(run, out, key, style, level);
    text_append(run, out, quote);
    text_append(run, out, style->key_separator);
    dump_value(run, out, member, style, level);
}

static void dump_container(struct jinja *run, struct text *out, struct value value,
                           const struct json_style *style, int64_t level)
{
    bool is_dict = value.kind == VALUE_DICT;
    size_t count = value_get_length(run, value);
    struct jinja_list keys = {};
    if (is_dict && style->sort_keys) {
        keys = value_iterate(run, value);
        keys = value_sort(run, keys, keys.items, false).list;
    }
    text_append(run, out, is_dict ? STR("{") : STR("["));
    for (size_t i = 0; i < count; i++) {
        text_append(run, out, i > 0 ? style->item_separator : STR(""));
        dump_line_break(run, out, style, level + 1);
        if (keys.items)
            dump_member(run, out, keys.items[i], value_get_item(run, value, keys.items[i]), style, level + 1);
        else if (is_dict)
            dump_member(run, out, value.list.items[2 * i], value.list.items[2 * i + 1], style, level + 1);
        else
            dump_value(run, out, value.list.items[i], style, level + 1);
    }
    if (count > 0)
        dump_line_break(run, out, style, level);
    text_append(run, out, is_dict ? STR("}") : STR("]"));
}

static void dump_value(struct jinja *run, struct text *out, struct value value,
                       const struct json_style *style, int64_t level)
{
    jinja_enter_recursion(run);
    if (value.kind == VALUE_NONE)
        text_append(run, out, STR("null"));
    else if (value.kind == VALUE_BOOL)
        text_append(run, out, value.integer ? STR("true") : STR("false"));
    else if (value.kind == VALUE_INT)
        value_append_repr(run, out, value);
    else if (value.kind == VALUE_FLOAT)
        append_real(run, out, value, true);
    else if (value.kind == VALUE_STRING)
        append_escaped(run, out, value.string, STR("\""),
                       style->ensure_ascii ? escape_json_ascii : escape_json);
    else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_DICT)
        dump_container(run, out, value, style, level);
    else
        value_fail(run, value, "tojson takes JSON values");
    jinja_leave_recursion(run);
}

void value_append_json(struct jinja *run, struct text *out, struct value value,
                       const struct json_style *style)
{
    dump_value(run, out, value, style, 0);
}
