/* The methods of Python's str. Positions that a template sees count characters; those in here, bytes. */
#include "text/jinja/builtin.h"
#include "text/jinja/unicode.h"

enum { FROM_END = 1, MUST_FIND = 2 };

/* Text made from markup is markup. */
static struct value make_derived_string(const struct builtin_call *call, struct str text)
{
    struct value value = call->self;
    value.string = text;
    return value;
}

static struct value string_strip(const struct builtin_call *call)
{
    bool has_chars = value_is_given(call->arg[0]);
    struct str chars = has_chars ? value_expect_string(call->run, call->arg[0]) : STR("");
    return make_derived_string(call, pystr_strip(call->run, call->self.string, has_chars ? &chars : nullptr,
                                                 (enum strip_side)call->variant));
}

static struct value string_convert_case(const struct builtin_call *call)
{
    return make_derived_string(
        call, pystr_convert_case(call->run, call->self.string, (enum letter_case)call->variant));
}

/* The part that the optional start and end, the second and third arguments, select. False if it starts
 * after it ends, where not even the empty string is found. */
static bool select_window(const struct builtin_call *call, struct str *window, int64_t *start)
{
    *window = call->self.string;
    *start = value_get_int_or(call->run, call->arg[1], 0);
    if (*start == 0 && !value_is_given(call->arg[2]))
        return true;
    *window = value_slice(call->run, call->self, call->arg[1], call->arg[2], value_make_none()).string;
    int64_t length = (int64_t)value_get_length(call->run, call->self);
    if (*start < 0)
        *start = *start < -length ? 0 : *start + length;
    struct value head =
        value_slice(call->run, call->self, value_make_none(), call->arg[2], value_make_none());
    return *start <= (int64_t)value_get_length(call->run, head);
}

static bool has_affix(const struct builtin_call *call, struct str s, struct value affix)
{
    struct str text = value_expect_string(call->run, affix);
    jinja_charge_bytes(call->run, JINJA_BYTES_PER_STEP + text.size);
    return call->variant & FROM_END ? str_ends_with(s, text) : str_starts_with(s, text);
}

static struct value string_has_affix(const struct builtin_call *call)
{
    struct str window;
    int64_t start;
    bool exists = select_window(call, &window, &start);
    struct jinja_list affixes =
        call->arg[0].kind == VALUE_TUPLE ? call->arg[0].list : (struct jinja_list){call->arg, 1};
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(call, window, affixes.items[i]))
            return value_make_bool(exists);
    return value_make_bool(false);
}

static struct value string_remove_affix(const struct builtin_call *call)
{
    struct str s = call->self.string;
    size_t size = has_affix(call, s, call->arg[0]) ? call->arg[0].string.size : 0;
    return make_derived_string(call, call->variant ? pystr_slice_bytes(s, 0, s.size - size)
                                                   : pystr_slice_bytes(s, size, s.size));
}

static ptrdiff_t find_substring(const struct builtin_call *call, struct str s, struct str needle)
{
    return (call->variant & FROM_END ? pystr_find_last : pystr_find)(call->run, s, needle);
}

static struct value string_find(const struct builtin_call *call)
{
    struct str needle = value_expect_string(call->run, call->arg[0]);
    struct str window;
    int64_t start;
    ptrdiff_t offset = select_window(call, &window, &start) ? find_substring(call, window, needle) : -1;
    if (offset < 0 && (call->variant & MUST_FIND))
        jinja_fail(call->run, "the substring '%.*s' was not found", EXCERPT(needle));
    return value_make_int(offset < 0 ? -1
                                     : start + (int64_t)pystr_get_length(
                                                   call->run, pystr_slice_bytes(window, 0, (size_t)offset)));
}

static struct value string_count(const struct builtin_call *call)
{
    struct str needle = value_expect_string(call->run, call->arg[0]);
    struct str window;
    int64_t start;
    if (!select_window(call, &window, &start))
        return value_make_int(0);
    if (needle.size == 0)
        return value_make_int((int64_t)pystr_get_length(call->run, window) + 1);
    int64_t count = 0;
    for (ptrdiff_t offset; (offset = find_substring(call, window, needle)) >= 0; count++) {
        jinja_charge_steps(call->run, 1);
        window = pystr_slice_bytes(window, (size_t)offset + needle.size, window.size);
    }
    return value_make_int(count);
}

static struct value string_replace(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct str rest = call->self.string;
    struct str old = value_expect_string(run, call->arg[0]);
    struct str replacement = value_expect_string(run, call->arg[1]);
    uint64_t limit = (uint64_t)value_get_int_or(run, call->arg[2], -1);
    struct text out = {};
    uint64_t replaced_count = 0;
    for (; replaced_count < limit && (old.size > 0 || replaced_count == 0 || rest.size > 0);
         replaced_count++) {
        ptrdiff_t offset = old.size ? find_substring(call, rest, old)
                                    : (ptrdiff_t)pystr_get_byte_offset(run, rest, replaced_count > 0);
        if (offset < 0)
            break;
        jinja_charge_steps(run, 1);
        text_append(run, &out, pystr_slice_bytes(rest, 0, (size_t)offset));
        text_append(run, &out, replacement);
        rest = pystr_slice_bytes(rest, (size_t)offset + old.size, rest.size);
    }
    if (replaced_count == 0)
        return call->self;
    text_append(run, &out, rest);
    return make_derived_string(call, text_to_str(&out));
}

static struct str expect_separator(const struct builtin_call *call)
{
    struct str separator = value_expect_string(call->run, call->arg[0]);
    if (separator.size == 0)
        jinja_fail(call->run, "the separator is empty");
    return separator;
}

/* Splits the first piece, or the last, and its separator off *rest. False if there is no separator. */
static bool split_at_separator(const struct builtin_call *call, struct str *rest, struct str separator,
                               struct str *piece)
{
    ptrdiff_t offset = find_substring(call, *rest, separator);
    if (offset < 0)
        return false;
    struct str before = pystr_slice_bytes(*rest, 0, (size_t)offset);
    struct str after = pystr_slice_bytes(*rest, (size_t)offset + separator.size, rest->size);
    *piece = call->variant & FROM_END ? after : before;
    *rest = call->variant & FROM_END ? before : after;
    return true;
}

/* The same where any whitespace separates. */
static bool split_at_whitespace(const struct builtin_call *call, struct str *rest, struct str *piece)
{
    bool backwards = call->variant & FROM_END;
    for (size_t offset = backwards ? rest->size : 0; offset != (backwards ? 0 : rest->size);) {
        size_t edge = offset;
        jinja_charge_steps(call->run, offset % 2);
        if (!pychar_is_space((backwards ? pystr_decode_previous : pystr_decode_next)(*rest, &offset)))
            continue;
        *piece = backwards ? pystr_slice_bytes(*rest, edge, rest->size) : pystr_slice_bytes(*rest, 0, edge);
        *rest =
            backwards ? pystr_slice_bytes(*rest, 0, offset) : pystr_slice_bytes(*rest, offset, rest->size);
        return true;
    }
    return false;
}

static struct value string_split(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    bool by_words = !value_is_given(call->arg[0]);
    struct str separator = by_words ? STR("") : expect_separator(call);
    uint64_t limit = (uint64_t)value_get_int_or(run, call->arg[1], -1);
    struct str rest = call->self.string;
    struct values pieces = {};
    for (struct str piece;; values_push(run, &pieces, make_derived_string(call, piece))) {
        if (by_words)
            rest = pystr_strip(run, rest, nullptr, call->variant & FROM_END ? STRIP_RIGHT : STRIP_LEFT);
        if (pieces.count == limit || !(by_words ? split_at_whitespace(call, &rest, &piece)
                                                : split_at_separator(call, &rest, separator, &piece)))
            break;
    }
    if (!by_words || rest.size > 0)
        values_push(run, &pieces, make_derived_string(call, rest));
    struct value list = values_finish(run, &pieces, VALUE_LIST);
    return call->variant & FROM_END
               ? value_slice(run, list, value_make_none(), value_make_none(), value_make_int(-1))
               : list;
}

static struct value string_partition(const struct builtin_call *call)
{
    struct str rest = call->self.string;
    struct str piece = rest;
    bool found = split_at_separator(call, &rest, expect_separator(call), &piece);
    struct value parts[3];
    parts[call->variant ? 2 : 0] = make_derived_string(call, piece);
    /* The separator is a slice of the string, so that it keeps that provenance and not the argument's. */
    size_t before_size = call->variant ? rest.size : piece.size;
    parts[1] = make_derived_string(call, found ? pystr_slice_bytes(call->self.string, before_size,
                                                                   before_size + call->arg[0].string.size)
                                               : STR(""));
    parts[call->variant ? 0 : 2] = make_derived_string(call, found ? rest : STR(""));
    return jinja_copy_to_tuple(call->run, (struct jinja_list){parts, 3});
}

static bool is_line_break(int32_t code)
{
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

struct jinja_list jinja_split_lines(struct jinja *run, struct str text, bool keep_ends)
{
    struct values lines = {};
    size_t start = 0;
    jinja_charge_steps(run, text.size / 2);
    for (size_t offset = 0; offset < text.size;) {
        size_t end = offset;
        if (!is_line_break(pystr_decode_next(text, &offset)))
            continue;
        offset += str_starts_with(pystr_slice_bytes(text, end, text.size), STR("\r\n"));
        values_push(run, &lines, value_make_string(pystr_slice_bytes(text, start, keep_ends ? offset : end)));
        start = offset;
    }
    if (start < text.size)
        values_push(run, &lines, value_make_string(pystr_slice_bytes(text, start, text.size)));
    return values_to_list(&lines);
}

static struct value string_split_lines(const struct builtin_call *call)
{
    struct jinja_list lines = jinja_split_lines(call->run, call->self.string, value_is_truthy(call->arg[0]));
    struct values pieces = {};
    for (size_t i = 0; i < lines.count; i++)
        values_push(call->run, &pieces, make_derived_string(call, lines.items[i].string));
    return values_finish(call->run, &pieces, VALUE_LIST);
}

static struct value string_expand_tabs(const struct builtin_call *call)
{
    struct jinja_list characters = value_iterate(call->run, call->self);
    int64_t tab_width = value_get_int_or(call->run, call->arg[0], 8);
    int64_t column = 0;
    struct text out = {};
    for (size_t i = 0; i < characters.count; i++) {
        struct str character = characters.items[i].string;
        bool is_tab = str_is(character, "\t");
        int64_t width = !is_tab ? 1 : tab_width > 0 ? tab_width - column % tab_width : 0;
        text_repeat(call->run, &out, is_tab ? STR(" ") : character, width);
        column = str_is(character, "\n") || str_is(character, "\r") ? 0 : column + width;
    }
    return make_derived_string(call, text_to_str(&out));
}

static struct value string_join(const struct builtin_call *call)
{
    struct jinja_list items = value_iterate(call->run, call->arg[0]);
    struct text out = {};
    jinja_charge_steps(call->run, items.count);
    for (size_t i = 0; i < items.count; i++) {
        struct value item = call->self.markup ? value_escape(call->run, items.items[i]) : items.items[i];
        text_append(call->run, &out, i > 0 ? call->self.string : STR(""));
        text_append(call->run, &out, value_expect_string(call->run, item));
    }
    return make_derived_string(call, text_to_str(&out));
}

static struct value string_format(const struct builtin_call *call)
{
    return make_derived_string(
        call, value_format_braces(call->run, call->self.string, call->raw.positional, call->raw.named));
}

static struct value string_format_map(const struct builtin_call *call)
{
    if (call->arg[0].kind != VALUE_DICT)
        value_fail(call->run, call->arg[0], "'format_map' takes a mapping");
    return make_derived_string(
        call, value_format_braces(call->run, call->self.string, (struct jinja_list){}, call->arg[0].list));
}

/* The variant is the alignment, or '0' for zfill. */
static struct value string_pad(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct str s = call->self.string;
    int64_t width = value_expect_int(run, call->arg[0]);
    struct str fill = call->variant == '0' ? STR("0") : STR(" ");
    if (call->arg[1].kind != VALUE_ABSENT)
        fill = value_expect_string(run, call->arg[1]);
    if (pystr_get_length(run, fill) != 1)
        jinja_fail(run, "fillchar must be one character, got '%.*s'", EXCERPT(fill));
    int64_t length = (int64_t)pystr_get_length(run, s);
    int64_t padding = width < length ? 0 : width - length;
    int64_t before = call->variant == '<'   ? 0
                     : call->variant == '^' ? padding / 2 + (padding & width & 1)
                                            : padding;
    size_t sign_size = call->variant == '0' && (str_starts_with(s, STR("-")) || str_starts_with(s, STR("+")));
    struct text out = {};
    text_append(run, &out, pystr_slice_bytes(s, 0, sign_size));
    text_repeat(run, &out, fill, before);
    text_append(run, &out, pystr_slice_bytes(s, sign_size, s.size));
    text_repeat(run, &out, fill, padding - before);
    return make_derived_string(call, text_to_str(&out));
}

static bool is_ascii(int32_t code)
{
    return code < 0x80;
}

enum { IS_SPACE, IS_ALPHA, IS_DIGIT, IS_NUMERIC, IS_ALNUM, IS_ASCII, IS_PRINTABLE };

static struct value string_is_all(const struct builtin_call *call)
{
    static bool (*const classes[])(int32_t) = {
        pychar_is_space, pychar_is_alpha, pychar_is_digit,     pychar_is_numeric,
        pychar_is_alnum, is_ascii,        pychar_is_printable,
    };
    struct str s = call->self.string;
    for (size_t offset = 0; offset < s.size; jinja_charge_steps(call->run, 1))
        if (!classes[call->variant](pystr_decode_next(s, &offset)))
            return value_make_bool(false);
    return value_make_bool(s.size > 0 || call->variant >= IS_ASCII);
}

/* Whether it has cased letters, and is already in the case that the variant names. */
static struct value string_is_case(const struct builtin_call *call)
{
    struct str s = call->self.string;
    return value_make_bool(str_equal(s, string_convert_case(call).string) &&
                           !str_equal(s, pystr_convert_case(call->run, s, CASE_SWAPPED)));
}

const struct builtin jinja_string_methods[] = {
    {"strip", string_strip, STRIP_BOTH, 0, {"chars"}},
    {"lstrip", string_strip, STRIP_LEFT, 0, {"chars"}},
    {"rstrip", string_strip, STRIP_RIGHT, 0, {"chars"}},
    {"split", string_split, 0, 0, {"sep", "maxsplit"}},
    {"rsplit", string_split, FROM_END, 0, {"sep", "maxsplit"}},
    {"splitlines", string_split_lines, 0, 0, {"keepends"}},
    {"partition", string_partition, 0, 1, {"sep"}},
    {"rpartition", string_partition, FROM_END, 1, {"sep"}},
    {"startswith", string_has_affix, 0, 1, {"prefix", "start", "end"}},
    {"endswith", string_has_affix, FROM_END, 1, {"suffix", "start", "end"}},
    {"removeprefix", string_remove_affix, 0, 1, {"prefix"}},
    {"removesuffix", string_remove_affix, FROM_END, 1, {"suffix"}},
    {"find", string_find, 0, 1, {"sub", "start", "end"}},
    {"rfind", string_find, FROM_END, 1, {"sub", "start", "end"}},
    {"index", string_find, MUST_FIND, 1, {"sub", "start", "end"}},
    {"rindex", string_find, MUST_FIND | FROM_END, 1, {"sub", "start", "end"}},
    {"count", string_count, 0, 1, {"sub", "start", "end"}},
    {"replace", string_replace, 0, 2, {"old", "new", "count"}},
    {"join", string_join, 0, 1, {"iterable"}},
    {"format", string_format, 0, VARIADIC, {}},
    {"format_map", string_format_map, 0, 1, {"mapping"}},
    {"expandtabs", string_expand_tabs, 0, 0, {"tabsize"}},
    {"lower", string_convert_case, CASE_LOWER, 0, {}},
    {"upper", string_convert_case, CASE_UPPER, 0, {}},
    {"swapcase", string_convert_case, CASE_SWAPPED, 0, {}},
    {"capitalize", string_convert_case, CASE_CAPITALIZED, 0, {}},
    {"title", string_convert_case, CASE_TITLE, 0, {}},
    {"casefold", string_convert_case, CASE_FOLDED, 0, {}},
    {"ljust", string_pad, '<', 1, {"width", "fillchar"}},
    {"rjust", string_pad, '>', 1, {"width", "fillchar"}},
    {"center", string_pad, '^', 1, {"width", "fillchar"}},
    {"zfill", string_pad, '0', 1, {"width"}},
    {"isspace", string_is_all, IS_SPACE, 0, {}},
    {"isalpha", string_is_all, IS_ALPHA, 0, {}},
    {"isdigit", string_is_all, IS_DIGIT, 0, {}},
    {"isdecimal", string_is_all, IS_DIGIT, 0, {}},
    {"isnumeric", string_is_all, IS_NUMERIC, 0, {}},
    {"isalnum", string_is_all, IS_ALNUM, 0, {}},
    {"isascii", string_is_all, IS_ASCII, 0, {}},
    {"isprintable", string_is_all, IS_PRINTABLE, 0, {}},
    {"islower", string_is_case, CASE_LOWER, 0, {}},
    {"isupper", string_is_case, CASE_UPPER, 0, {}},
    {"istitle", string_is_case, CASE_TITLE, 0, {}},
    {},
};
