/* Character classes and case come from utf8proc; the exceptions are those that Python makes. */
#include "text/jinja/unicode.h"

#include "text/jinja/provenance.h"

#include <string.h>
#include <utf8proc.h>

enum {
    DOTTED_CAPITAL_I = 0x130,
    CAPITAL_SIGMA = 0x3A3,
    FINAL_SIGMA = 0x3C2,
};

static bool is_continuation_byte(char byte)
{
    return (byte & 0xC0) == 0x80;
}

struct str pystr_slice_bytes(struct str s, size_t from, size_t to)
{
    return from < to ? (struct str){s.data + from, to - from} : STR("");
}

int32_t pystr_decode_next(struct str s, size_t *offset)
{
    struct utf8_char character = utf8_decode(s, *offset);
    *offset += character.size;
    return (int32_t)character.code;
}

int32_t pystr_decode_previous(struct str s, size_t *offset)
{
    do
        --*offset;
    while (*offset > 0 && is_continuation_byte(s.data[*offset]));
    size_t start = *offset;
    return pystr_decode_next(s, &start);
}

size_t pystr_get_length(struct jinja *run, struct str s)
{
    jinja_charge_bytes(run, s.size);
    size_t length = 0;
    for (size_t offset = 0; offset < s.size; offset++)
        length += !is_continuation_byte(s.data[offset]);
    return length;
}

size_t pystr_get_byte_offset(struct jinja *run, struct str s, size_t index)
{
    size_t offset = 0;
    while (offset < s.size && (is_continuation_byte(s.data[offset]) || index-- > 0))
        offset++;
    jinja_charge_bytes(run, offset);
    return offset;
}

ptrdiff_t pystr_find(struct jinja *run, struct str s, struct str needle)
{
    ptrdiff_t offset = needle.size == 0 ? 0 : str_find(s, needle);
    jinja_charge_bytes(run, (offset < 0 ? s.size : (size_t)offset) + needle.size);
    return offset;
}

ptrdiff_t pystr_find_last(struct jinja *run, struct str s, struct str needle)
{
    if (needle.size == 0)
        return (ptrdiff_t)s.size;
    for (ptrdiff_t offset = (ptrdiff_t)s.size - (ptrdiff_t)needle.size; offset >= 0; offset--) {
        jinja_charge_steps(run, offset % JINJA_BYTES_PER_STEP == 0);
        if (s.data[offset] != needle.data[0])
            continue;
        jinja_charge_bytes(run, needle.size + JINJA_BYTES_PER_STEP);
        if (memcmp(s.data + offset, needle.data, needle.size) == 0)
            return offset;
    }
    return -1;
}

static bool should_strip(struct jinja *run, int32_t code, struct str character, const struct str *chars)
{
    jinja_charge_steps(run, 1);
    return chars ? pystr_find(run, *chars, character) >= 0 : pychar_is_space(code);
}

struct str pystr_strip(struct jinja *run, struct str s, const struct str *chars, enum strip_side side)
{
    size_t from = 0;
    size_t to = s.size;
    for (size_t offset = from; (side & STRIP_LEFT) && from < to; from = offset) {
        int32_t code = pystr_decode_next(s, &offset);
        if (!should_strip(run, code, pystr_slice_bytes(s, from, offset), chars))
            break;
    }
    for (size_t offset = to; (side & STRIP_RIGHT) && from < to; to = offset) {
        int32_t code = pystr_decode_previous(s, &offset);
        if (!should_strip(run, code, pystr_slice_bytes(s, offset, to), chars))
            break;
    }
    return pystr_slice_bytes(s, from, to);
}

void pystr_append_char(struct jinja *run, struct text *text, int32_t code)
{
    char bytes[UTF8_MAX_BYTES];
    text_append(run, text, (struct str){bytes, utf8_encode((uint32_t)code, bytes)});
}

static bool is_in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

bool pychar_is_space(int32_t code)
{
    if (code < 0x80)
        return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || is_in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool pychar_is_printable(int32_t code)
{
    return code == ' ' || is_in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool pychar_is_alpha(int32_t code)
{
    return is_in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool pychar_is_digit(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
}

bool pychar_is_numeric(int32_t code)
{
    return is_in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool pychar_is_alnum(int32_t code)
{
    return pychar_is_alpha(code) || pychar_is_numeric(code);
}

bool pychar_is_lower(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LL;
}

static bool is_cased(int32_t code)
{
    return is_in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

static void append_folded(struct jinja *run, struct text *text, int32_t code)
{
    int32_t parts[4];
    ptrdiff_t count = utf8proc_decompose_char(code, parts, 4, UTF8PROC_CASEFOLD, nullptr);
    for (ptrdiff_t i = 0; i < count && i < 4; i++)
        pystr_append_char(run, text, parts[i]);
}

/* A letter with no capital of its own, such as a sharp s or a ligature, is expanded by case folding. */
static void append_upper(struct jinja *run, struct text *text, int32_t code, bool title)
{
    int32_t parts[4];
    ptrdiff_t count =
        pychar_is_lower(code) ? utf8proc_decompose_char(code, parts, 4, UTF8PROC_CASEFOLD, nullptr) : 1;
    if (count < 2 || count > 4) {
        parts[0] = code;
        count = 1;
    }
    pystr_append_char(run, text, title ? utf8proc_totitle(parts[0]) : utf8proc_toupper(parts[0]));
    for (ptrdiff_t i = 1; i < count; i++)
        pystr_append_char(run, text, title ? parts[i] : utf8proc_toupper(parts[i]));
}

static void append_lower(struct jinja *run, struct text *text, int32_t code, int32_t previous,
                         struct str rest)
{
    size_t offset = 0;
    if (code == DOTTED_CAPITAL_I)
        text_append(run, text, STR("i\u0307"));
    else if (code == CAPITAL_SIGMA && is_cased(previous) &&
             !(rest.size && is_cased(pystr_decode_next(rest, &offset))))
        pystr_append_char(run, text, FINAL_SIGMA);
    else
        pystr_append_char(run, text, utf8proc_tolower(code));
}

static bool should_uppercase(enum letter_case letter_case, int32_t code, int32_t previous, bool first)
{
    switch (letter_case) {
    case CASE_LOWER:
        return false;
    case CASE_UPPER:
        return true;
    case CASE_SWAPPED:
        return pychar_is_lower(code);
    case CASE_CAPITALIZED:
        return first;
    case CASE_TITLE:
        return !is_cased(previous);
    default:
        return pychar_is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    }
}

struct str pystr_convert_case(struct jinja *run, struct str s, enum letter_case letter_case)
{
    jinja_charge_steps(run, s.size / 2);
    struct text text = {};
    int32_t previous = ' ';
    for (size_t offset = 0; offset < s.size;) {
        size_t start = offset, converted_start = text.size;
        bool first = offset == 0;
        int32_t code = pystr_decode_next(s, &offset);
        if (letter_case == CASE_FOLDED)
            append_folded(run, &text, code);
        else if (should_uppercase(letter_case, code, previous, first))
            append_upper(run, &text, code, letter_case == CASE_CAPITALIZED || letter_case == CASE_TITLE);
        else
            append_lower(run, &text, code, previous, pystr_slice_bytes(s, offset, s.size));
        if (provenance_is_trusted(run, s.data + start))
            provenance_mark_trusted(run, pystr_slice_bytes(text_to_str(&text), converted_start, text.size));
        previous = code;
    }
    return text_to_str(&text);
}
