/* The pprint filter: a repr with sorted keys, in which a container wider than 80 columns gets one line per
 * item, and a long string is split after spaces. */
#include "text/jinja/builtin.h"
#include "text/jinja/unicode.h"

enum { MAX_COLUMNS = 80 };

/* The columns taken before a value, and by the brackets or comma after it. */
struct margins {
    int64_t left, right;
};

static bool is_container(struct value value)
{
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_DICT;
}

static struct value sort_keys_recursively(struct jinja *run, struct value value)
{
    if (!is_container(value))
        return value;
    jinja_enter_recursion(run);
    struct jinja_list items = value_iterate(run, value);
    if (value.kind == VALUE_DICT)
        items = value_sort(run, items, items.items, false).list;
    struct values sorted = {};
    for (size_t i = 0; i < items.count; i++) {
        struct value item = items.items[i];
        if (value.kind == VALUE_DICT) {
            values_push(run, &sorted, item);
            item = value_get_item(run, value, item);
        }
        values_push(run, &sorted, sort_keys_recursively(run, item));
    }
    jinja_leave_recursion(run);
    return values_finish(run, &sorted, value.kind);
}

static int64_t get_repr_width(struct jinja *run, struct value value)
{
    struct text text = {};
    value_append_repr(run, &text, value);
    return (int64_t)pystr_get_length(run, text_to_str(&text));
}

static bool fits_on_line(struct jinja *run, struct value value, struct margins margins)
{
    return margins.left + get_repr_width(run, value) + margins.right <= MAX_COLUMNS;
}

static void break_line(struct jinja *run, struct text *out, int64_t indent)
{
    text_append(run, out, STR("\n"));
    text_repeat(run, out, STR(" "), indent);
}

/* The end of the word at `offset` and of the spaces after it. */
static size_t find_word_end(struct str line, size_t offset)
{
    bool after_space = false;
    for (size_t next = offset; offset < line.size; offset = next) {
        bool is_space = pychar_is_space(pystr_decode_next(line, &next));
        if (after_space && !is_space)
            break;
        after_space = is_space;
    }
    return offset;
}

static void split_line(struct jinja *run, struct values *parts, struct str line, struct margins margins)
{
    size_t start = 0;
    for (size_t offset = 0, end; offset < line.size; offset = end) {
        end = find_word_end(line, offset);
        struct margins word_margins = {margins.left, end == line.size ? margins.right : 0};
        if (offset > start &&
            !fits_on_line(run, value_make_string(pystr_slice_bytes(line, start, end)), word_margins)) {
            values_push(run, parts, value_make_string(pystr_slice_bytes(line, start, offset)));
            start = offset;
        }
    }
    values_push(run, parts, value_make_string(pystr_slice_bytes(line, start, line.size)));
}

/* A top-level string that is split needs parentheses around its parts. */
static void print_string(struct jinja *run, struct text *out, struct str text, struct margins margins)
{
    bool is_top_level = margins.left == 0;
    struct jinja_list lines = jinja_split_lines(run, text, true);
    struct values parts = {};
    for (size_t i = 0; i < lines.count; i++)
        split_line(run, &parts, lines.items[i].string,
                   (struct margins){margins.left + is_top_level,
                                    i + 1 == lines.count ? margins.right + is_top_level : 0});
    text_append(run, out, is_top_level && parts.count > 1 ? STR("(") : STR(""));
    for (size_t i = 0; i < parts.count; i++) {
        if (i > 0)
            break_line(run, out, margins.left + is_top_level);
        value_append_repr(run, out, parts.items[i]);
    }
    text_append(run, out, is_top_level && parts.count > 1 ? STR(")") : STR(""));
}

static void print_value(struct jinja *run, struct text *out, struct value value, struct margins margins);

static void print_items(struct jinja *run, struct text *out, struct value value, struct margins margins)
{
    const char *brackets = value.kind == VALUE_DICT   ? "{}"
                           : value.kind == VALUE_LIST ? "[]"
                           : value.list.count == 1    ? "(,)"
                                                      : "()";
    struct str closer = str_from(brackets + 1);
    text_append(run, out, (struct str){brackets, 1});
    for (size_t i = 0; i < value.list.count; i++) {
        struct margins inner = {margins.left + 1, 1};
        if (i > 0) {
            text_append(run, out, STR(","));
            break_line(run, out, inner.left);
        }
        if (value.kind == VALUE_DICT) {
            value_append_repr(run, out, value.list.items[i]);
            text_append(run, out, STR(": "));
            inner.left += get_repr_width(run, value.list.items[i++]) + 2;
        }
        if (i + 1 == value.list.count)
            inner.right = margins.right + (int64_t)closer.size;
        print_value(run, out, value.list.items[i], inner);
    }
    text_append(run, out, closer);
}

/* sort_keys_recursively has already bounded the recursion depth. */
static void print_value(struct jinja *run, struct text *out, struct value value, struct margins margins)
{
    bool is_text = value.kind == VALUE_STRING && !value.markup && value.string.size > 0;
    if ((!is_text && !is_container(value)) || fits_on_line(run, value, margins))
        value_append_repr(run, out, value);
    else if (is_text)
        print_string(run, out, value.string, margins);
    else
        print_items(run, out, value, margins);
}

struct value jinja_filter_pprint(const struct builtin_call *call)
{
    struct text out = {};
    print_value(call->run, &out, sort_keys_recursively(call->run, call->self), (struct margins){});
    return value_make_string(text_to_str(&out));
}
