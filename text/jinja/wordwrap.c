/* The wordwrap filter, which fills lines as Python's textwrap does: a paragraph is split into chunks
 * (textwrap's term), each a run of spaces, a dash or a part of a word, and a line takes as many as fit. */
#include "text/jinja/builtin.h"
#include "text/jinja/unicode.h"

#include <string.h>

/* Positions count characters. */
struct paragraph {
    struct jinja *run;
    struct jinja_list characters;
    size_t width;
    bool break_long_words, break_on_hyphens;
};

/* 0 outside the paragraph. */
static int32_t get_code_point(const struct paragraph *paragraph, size_t index)
{
    size_t start = 0;
    jinja_charge_steps(paragraph->run, 1);
    return index < paragraph->characters.count
               ? pystr_decode_next(paragraph->characters.items[index].string, &start)
               : 0;
}

static bool is_one_of(const struct paragraph *paragraph, size_t index, const char *choices)
{
    int32_t code = get_code_point(paragraph, index);
    return code > 0 && code < 0x80 && strchr(choices, code);
}

static bool is_space(const struct paragraph *paragraph, size_t index)
{
    return is_one_of(paragraph, index, " \t\n\v\f\r");
}

static bool is_hyphen(const struct paragraph *paragraph, size_t index)
{
    return get_code_point(paragraph, index) == '-';
}

static bool is_word(const struct paragraph *paragraph, size_t index)
{
    return get_code_point(paragraph, index) == '_' || pychar_is_alnum(get_code_point(paragraph, index));
}

static bool is_letter(const struct paragraph *paragraph, size_t index)
{
    return is_word(paragraph, index) && !pychar_is_digit(get_code_point(paragraph, index));
}

/* The length of a dash, two hyphens or more between words, that starts here; else 0. */
static size_t get_dash_length(const struct paragraph *paragraph, size_t index)
{
    if (!is_word(paragraph, index - 1) && !is_one_of(paragraph, index - 1, "!\"'&.,?"))
        return 0;
    size_t end = index;
    while (is_hyphen(paragraph, end))
        end++;
    return end - index >= 2 && is_word(paragraph, end) ? end - index : 0;
}

/* Whether the character at `index` is a hyphen with two letters on each side, which may themselves be
 * separated by a hyphen. */
static bool is_compound_hyphen(const struct paragraph *paragraph, size_t index)
{
    return is_hyphen(paragraph, index) && is_letter(paragraph, index - 1) &&
           is_letter(paragraph, index + 1) &&
           is_letter(paragraph, index - 2 - is_hyphen(paragraph, index - 2)) &&
           is_letter(paragraph, index + 2 + is_hyphen(paragraph, index + 2));
}

static size_t find_chunk_end(const struct paragraph *paragraph, size_t start)
{
    bool spaces = is_space(paragraph, start);
    if (paragraph->break_on_hyphens && get_dash_length(paragraph, start) > 0)
        return start + get_dash_length(paragraph, start);
    size_t end = start + 1;
    for (; end < paragraph->characters.count && is_space(paragraph, end) == spaces; end++) {
        if (paragraph->break_on_hyphens && is_compound_hyphen(paragraph, end))
            return end + 1;
        if (paragraph->break_on_hyphens && get_dash_length(paragraph, end) > 0)
            break;
    }
    return end;
}

static struct str slice_text(const struct paragraph *paragraph, size_t from, size_t to)
{
    if (from == to)
        return STR("");
    struct str first = paragraph->characters.items[from].string;
    struct str last = paragraph->characters.items[to - 1].string;
    return (struct str){first.data, (size_t)(last.data - first.data) + last.size};
}

static bool is_blank(const struct paragraph *paragraph, size_t from, size_t to)
{
    return pystr_strip(paragraph->run, slice_text(paragraph, from, to), nullptr, STRIP_LEFT).size == 0;
}

/* Where to break a chunk that is longer than a line: after its last hyphen before `limit`, if that follows
 * text. */
static size_t find_break_index(const struct paragraph *paragraph, size_t start, size_t limit)
{
    while (start < limit && is_hyphen(paragraph, start))
        start++;
    for (size_t index = limit; paragraph->break_on_hyphens && index > start; index--)
        if (is_hyphen(paragraph, index - 1))
            return index;
    return limit;
}

static void wrap_paragraph(const struct paragraph *paragraph, struct str line_break, struct text *out)
{
    size_t count = paragraph->characters.count;
    /* The bounds of the next chunk, or of its remainder. */
    size_t index = 0, end = count > 0 ? find_chunk_end(paragraph, 0) : 0;
    for (bool first = true; index < count;) {
        size_t start = index, last = index; /* of the line, and of its last chunk */
        for (bool leading = !first; index < count; leading = false) {
            if (leading && is_blank(paragraph, index, end))
                start = last = end;
            else if (end - start <= paragraph->width || (index == start && !paragraph->break_long_words))
                last = index;
            else
                break;
            index = end;
            end = index < count ? find_chunk_end(paragraph, index) : index;
        }
        if (paragraph->break_long_words && end - index > paragraph->width) {
            last = index;
            index = find_break_index(paragraph, index, start + paragraph->width);
        }
        size_t stop = is_blank(paragraph, last, index) ? last : index;
        text_append(paragraph->run, out, stop > start && !first ? line_break : STR(""));
        text_append(paragraph->run, out, slice_text(paragraph, start, stop));
        first &= stop == start;
    }
}

struct value jinja_filter_wordwrap(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    int64_t width = value_get_int_or(run, call->arg[0], 79);
    struct str line_break = value_is_given(call->arg[2]) ? value_expect_string(run, call->arg[2]) : STR("\n");
    struct jinja_list lines = jinja_split_lines(run, value_expect_string(run, call->self), false);
    if (width <= 0 && lines.count > 0)
        jinja_fail(run, "'wordwrap' needs a positive width, got %lld", (long long)width);
    struct text out = {};
    for (size_t i = 0; i < lines.count; i++) {
        struct paragraph paragraph = {
            .run = run,
            .characters = value_iterate(run, lines.items[i]),
            .width = (size_t)width,
            .break_long_words = call->arg[1].kind == VALUE_ABSENT || value_is_truthy(call->arg[1]),
            .break_on_hyphens = call->arg[3].kind == VALUE_ABSENT || value_is_truthy(call->arg[3]),
        };
        text_append(run, &out, i > 0 ? line_break : STR(""));
        wrap_paragraph(&paragraph, line_break, &out);
    }
    return value_make_string(text_to_str(&out));
}
