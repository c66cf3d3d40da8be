/* Recursive descent to a syntax tree, which is then emitted backwards with counted repeats unrolled. */
#include "text/grammar/regex_parse.h"

#include "base/utf8.h"
#include "text/grammar/charset.h"
#include "text/grammar/dfa.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NESTING = 64, MAX_REPEAT = 1000000 };

enum term_kind {
    TERM_SET,
    TERM_SEQUENCE,
    TERM_CHOICE,
    TERM_REPEAT,
    TERM_START,
    TERM_LOOKAHEAD,
    TERM_NEGATIVE_LOOKAHEAD
};

struct term {
    enum term_kind kind;
    uint32_t set, min_count, max_count;
    struct term *child;    /* the last, where there are several */
    struct term *previous; /* among its parent's children */
};

struct regex_parser {
    struct workspace *workspace;
    struct regex_program *program;
    struct str rest;
    enum regex_mode mode;
    uint32_t depth;
    bool use_superset; /* under a negative lookahead, matching more allows less */
};

static bool has_input(const struct regex_parser *parser)
{
    return parser->rest.size && !parser->workspace->failed;
}

static bool has_prefix(const struct regex_parser *parser, const char *text)
{
    return str_starts_with(parser->rest, str_from(text));
}

static void skip_bytes(struct regex_parser *parser, size_t size)
{
    parser->rest = str_slice(parser->rest, size, parser->rest.size);
}

static bool consume_prefix(struct regex_parser *parser, const char *text)
{
    bool found = has_prefix(parser, text);
    if (found)
        skip_bytes(parser, strlen(text));
    return found;
}

static uint32_t consume_character(struct regex_parser *parser)
{
    if (!parser->rest.size) {
        workspace_fail(parser->workspace, "the pattern ends inside an escape or a character class");
        return 0;
    }
    struct utf8_char character = utf8_decode(parser->rest, 0);
    skip_bytes(parser, character.size);
    return character.code;
}

static struct str consume_through(struct regex_parser *parser, const char *terminator)
{
    ptrdiff_t size = str_find(parser->rest, str_from(terminator));
    if (size < 0) {
        workspace_fail(parser->workspace, "a '%s' is missing", terminator);
        return STR("");
    }
    struct str taken = str_slice(parser->rest, 0, size);
    skip_bytes(parser, size + 1);
    return taken;
}

static uint32_t parse_hex(struct regex_parser *parser, size_t min_digits, size_t max_digits)
{
    uint32_t code = 0;
    size_t digits = 0;
    for (; digits < max_digits && has_input(parser) && isxdigit((unsigned char)parser->rest.data[0]);
         digits++) {
        uint32_t digit = consume_character(parser);
        code = 16 * code + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (digits < min_digits || code > CODE_MAX)
        workspace_fail(parser->workspace, "a hexadecimal escape is malformed");
    return code;
}

static uint32_t parse_unicode_escape(struct regex_parser *parser)
{
    if (consume_prefix(parser, "{")) {
        uint32_t code = parse_hex(parser, 1, 6);
        if (!consume_prefix(parser, "}"))
            workspace_fail(parser->workspace, "a '}' is missing");
        return code;
    }
    uint32_t code = parse_hex(parser, 4, 4);
    struct str before = parser->rest;
    if (code >> 10 == SURROGATE_FIRST >> 10 && !has_prefix(parser, "\\u{") && consume_prefix(parser, "\\u")) {
        uint32_t low = parse_hex(parser, 4, 4);
        if (low >> 10 == SURROGATE_LAST >> 10)
            return 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF);
        parser->rest = before;
    }
    return code;
}

static void add_named_class(struct regex_parser *parser, char letter, struct u32_list *set, bool use_superset)
{
    struct u32_list named = {};
    bool inverted = letter < 'a';
    if (letter != 'p' && letter != 'P') {
        charset_add_class(&named, (char)(letter | 0x20), use_superset != inverted);
    } else {
        struct str name = consume_prefix(parser, "{") ? consume_through(parser, "}") : STR("");
        workspace_charge(parser->workspace, 4000);
        if (!charset_add_category(&named, name))
            workspace_fail(parser->workspace, "\\p{%.*s} is not a general category such as L or Lu",
                           STR_ARG(utf8_truncate(name, 40)));
    }
    if (inverted)
        charset_invert(&named);
    workspace_charge(parser->workspace, 16 * named.count);
    u32_list_append(set, named.items, named.count);
    u32_list_deinit(&named);
}

/* One character, or DFA_NONE for an escape such as \d, whose characters it adds to `set`. */
static uint32_t parse_class_member(struct regex_parser *parser, struct u32_list *set, bool use_superset)
{
    if (!consume_prefix(parser, "\\"))
        return consume_character(parser);
    uint32_t code = consume_character(parser);
    if (code > 0x7F || !isalnum((int)code))
        return code;
    static const char letters[] = "tnvfrb0", escaped_bytes[] = "\t\n\v\f\r\b\0";
    if (strchr(letters, (int)code) &&
        !(code == '0' && has_input(parser) && isdigit((uint8_t)parser->rest.data[0])))
        return (uint8_t)escaped_bytes[strchr(letters, (int)code) - letters];
    if (code == 'x')
        return parse_hex(parser, 2, 2);
    if (code == 'u')
        return parse_unicode_escape(parser);
    if (code == 'c' && has_input(parser) && isalpha((uint8_t)parser->rest.data[0]))
        return consume_character(parser) % 32;
    if (strchr("dDwWsSpP", (int)code))
        add_named_class(parser, (char)code, set, use_superset);
    else
        workspace_fail(parser->workspace, "the %s \\%c cannot be enforced",
                       code == 'k' || (code > '0' && code <= '9') ? "backreference" : "escape", (int)code);
    return DFA_NONE;
}

static void parse_class(struct regex_parser *parser, struct u32_list *set)
{
    bool inverted = consume_prefix(parser, "^");
    while (workspace_charge(parser->workspace, 16) && !consume_prefix(parser, "]")) {
        if (has_prefix(parser, "[:"))
            workspace_fail(parser->workspace, "POSIX classes such as [:alpha:] cannot be enforced");
        uint32_t first = parse_class_member(parser, set, parser->use_superset != inverted), last = first;
        if (first != DFA_NONE && !has_prefix(parser, "-]") && consume_prefix(parser, "-"))
            last = parse_class_member(parser, set, parser->use_superset != inverted);
        if (last < first)
            workspace_fail(parser->workspace, "the range U+%04X-U+%04X is out of order", first, last);
        if (first != DFA_NONE)
            charset_add(set, first, last == DFA_NONE ? first : last);
        if (first != DFA_NONE && last == DFA_NONE)
            charset_add(set, '-', '-');
    }
    if (inverted)
        charset_invert(set);
}

static struct term *make_term(struct regex_parser *parser, enum term_kind kind, struct term *child)
{
    struct term *term = workspace_alloc(parser->workspace, 1, sizeof *term);
    *term = (struct term){.kind = kind, .child = child};
    return term;
}

/* Consumes `set`. */
static struct term *make_set(struct regex_parser *parser, struct u32_list *set)
{
    struct term *term = make_term(parser, TERM_SET, nullptr);
    charset_normalize(set);
    term->set = intern_add_list(&parser->program->sets, set);
    u32_list_deinit(set);
    return term;
}

static struct term *make_any_character(struct regex_parser *parser)
{
    struct u32_list set = {};
    charset_add(&set, 0, CODE_MAX);
    return make_set(parser, &set);
}

static struct term *make_end_anchor(struct regex_parser *parser)
{
    return make_term(parser, TERM_NEGATIVE_LOOKAHEAD, make_any_character(parser));
}

/* Replaces an assertion that cannot be enforced with a constant that only adds texts. */
static struct term *relax_assertion(struct regex_parser *parser, const char *name)
{
    if (parser->mode != REGEX_RELAXED_SEARCH)
        workspace_fail(parser->workspace, "%s cannot be enforced", name);
    struct term *empty = make_term(parser, TERM_SEQUENCE, nullptr);
    return parser->use_superset ? make_term(parser, TERM_NEGATIVE_LOOKAHEAD, empty) : empty;
}

static struct term *parse_choice(struct regex_parser *parser);

static struct term *parse_group(struct regex_parser *parser)
{
    enum term_kind kind = consume_prefix(parser, "?=")   ? TERM_LOOKAHEAD
                          : consume_prefix(parser, "?!") ? TERM_NEGATIVE_LOOKAHEAD
                                                         : TERM_SEQUENCE;
    struct term *lookbehind = nullptr;
    if (kind == TERM_SEQUENCE) {
        if (consume_prefix(parser, "?<=") || consume_prefix(parser, "?<!"))
            lookbehind = relax_assertion(parser, "lookbehind");
        else if (consume_prefix(parser, "?<") || consume_prefix(parser, "?P<"))
            consume_through(parser, ">");
        else if (!consume_prefix(parser, "?:") && has_prefix(parser, "?"))
            workspace_fail(parser->workspace, "flags and special groups cannot be enforced");
    }
    if (++parser->depth > MAX_NESTING)
        workspace_fail(parser->workspace, "groups nest more than %d deep", MAX_NESTING);
    parser->use_superset ^= kind == TERM_NEGATIVE_LOOKAHEAD;
    struct term *group = make_term(parser, kind, parse_choice(parser));
    parser->use_superset ^= kind == TERM_NEGATIVE_LOOKAHEAD;
    parser->depth--;
    if (!consume_prefix(parser, ")"))
        workspace_fail(parser->workspace, "a ')' is missing");
    return lookbehind ? lookbehind : group;
}

static struct term *parse_atom(struct regex_parser *parser)
{
    if (consume_prefix(parser, "("))
        return parse_group(parser);
    if (consume_prefix(parser, "^") || consume_prefix(parser, "\\A"))
        return make_term(parser, TERM_START, nullptr);
    if (consume_prefix(parser, "$") || consume_prefix(parser, "\\z") || consume_prefix(parser, "\\Z"))
        return make_end_anchor(parser);
    if (consume_prefix(parser, "\\b") || consume_prefix(parser, "\\B"))
        return relax_assertion(parser, "word boundaries");
    if (has_prefix(parser, "*") || has_prefix(parser, "+") || has_prefix(parser, "?"))
        workspace_fail(parser->workspace, "a '%c' has nothing to repeat", parser->rest.data[0]);
    struct u32_list set = {};
    uint32_t code;
    if (consume_prefix(parser, "."))
        charset_add_class(&set, '.', parser->use_superset);
    else if (consume_prefix(parser, "["))
        parse_class(parser, &set);
    else if ((code = parse_class_member(parser, &set, parser->use_superset)) != DFA_NONE)
        charset_add(&set, code, code);
    return make_set(parser, &set);
}

/* DFA_NONE if there is no digit. */
static uint32_t parse_count(struct regex_parser *parser)
{
    uint32_t count = DFA_NONE;
    while (has_input(parser) && isdigit((uint8_t)parser->rest.data[0])) {
        count = (count == DFA_NONE ? 0 : 10 * count) + consume_character(parser) - '0';
        if (count > MAX_REPEAT)
            workspace_fail(parser->workspace, "a repeat count is above %d", MAX_REPEAT);
    }
    return count;
}

/* A brace that starts no count is an ordinary character. */
static bool parse_braces(struct regex_parser *parser, uint32_t *min_count, uint32_t *max_count)
{
    struct str before = parser->rest;
    if (!consume_prefix(parser, "{"))
        return false;
    *min_count = parse_count(parser);
    *max_count = consume_prefix(parser, ",") ? parse_count(parser) : *min_count;
    if (!consume_prefix(parser, "}") || (*min_count == DFA_NONE && *max_count == DFA_NONE)) {
        parser->rest = before;
        return false;
    }
    if (*min_count > *max_count)
        workspace_fail(parser->workspace, "a repeat's minimum count is missing or above its maximum of %u",
                       *max_count);
    return true;
}

static struct term *parse_repeat(struct regex_parser *parser)
{
    struct term *atom = parse_atom(parser);
    uint32_t min_count = 0, max_count = DFA_NONE;
    if (consume_prefix(parser, "+"))
        min_count = 1;
    else if (consume_prefix(parser, "?"))
        max_count = 1;
    else if (!consume_prefix(parser, "*") && !parse_braces(parser, &min_count, &max_count))
        return atom;
    consume_prefix(parser, "?"); /* laziness changes where a match ends, not whether there is one */
    struct term *repeat = make_term(parser, TERM_REPEAT, atom);
    repeat->min_count = min_count;
    repeat->max_count = max_count;
    return repeat;
}

static void append_child(struct term *parent, struct term *child)
{
    child->previous = parent->child;
    parent->child = child;
}

static struct term *parse_choice(struct regex_parser *parser)
{
    struct term *choice = make_term(parser, TERM_CHOICE, nullptr);
    do {
        struct term *sequence = make_term(parser, TERM_SEQUENCE, nullptr);
        while (has_input(parser) && !has_prefix(parser, "|") && !has_prefix(parser, ")"))
            append_child(sequence, parse_repeat(parser));
        append_child(choice, sequence);
    } while (has_input(parser) && consume_prefix(parser, "|"));
    return choice;
}

static uint32_t add_step(struct regex_parser *parser, enum regex_op op, uint32_t argument, uint32_t next)
{
    struct regex_program *program = parser->program;
    MEMORY_RESERVE(program->steps, program->capacity, program->count + 1);
    program->steps[program->count] = (struct regex_step){op, argument, next};
    workspace_charge(parser->workspace, 16);
    return program->count++;
}

static uint32_t emit_term(struct regex_parser *parser, const struct term *term, uint32_t next);

static uint32_t emit_repeat(struct regex_parser *parser, const struct term *term, uint32_t next)
{
    uint32_t start = next;
    if (term->max_count == DFA_NONE) {
        start = add_step(parser, REGEX_FORK, next, 0);
        uint32_t body = emit_term(parser, term->child, start);
        parser->program->steps[start].next = body;
    } else {
        for (uint32_t i = term->min_count; i < term->max_count && !parser->workspace->failed; i++)
            start = add_step(parser, REGEX_FORK, next, emit_term(parser, term->child, start));
    }
    for (uint32_t i = 0; i < term->min_count && !parser->workspace->failed; i++)
        start = emit_term(parser, term->child, start);
    return start;
}

static uint32_t emit_term(struct regex_parser *parser, const struct term *term, uint32_t next)
{
    if (!workspace_charge(parser->workspace, 1))
        return 0;
    switch (term->kind) {
    case TERM_SET:
        return add_step(parser, REGEX_CHARACTER, term->set, next);
    case TERM_SEQUENCE:
        for (const struct term *child = term->child; child; child = child->previous)
            next = emit_term(parser, child, next);
        return next;
    case TERM_CHOICE: {
        uint32_t start = emit_term(parser, term->child, next);
        for (const struct term *child = term->child->previous; child; child = child->previous)
            start = add_step(parser, REGEX_FORK, start, emit_term(parser, child, next));
        return start;
    }
    case TERM_REPEAT:
        return emit_repeat(parser, term, next);
    case TERM_START:
        return add_step(parser, REGEX_AT_START, 0, next);
    default:
        return add_step(parser, term->kind == TERM_LOOKAHEAD ? REGEX_LOOKAHEAD : REGEX_NEGATIVE_LOOKAHEAD,
                        emit_term(parser, term->child, 0), next);
    }
}

bool regex_parse(struct workspace *workspace, struct str pattern, enum regex_mode mode,
                 struct regex_program *program)
{
    struct regex_parser parser = {.workspace = workspace, .program = program, .rest = pattern, .mode = mode};
    struct term *root = parse_choice(&parser);
    if (parser.rest.size)
        workspace_fail(workspace, "a ')' closes no group");
    struct term unanchored_prefix = {
        .kind = TERM_REPEAT, .max_count = DFA_NONE, .child = make_any_character(&parser)};
    uint32_t matched = add_step(&parser, REGEX_MATCHED, 0, 0);
    if (mode == REGEX_FULL_MATCH)
        program->start = emit_term(&parser, root, emit_term(&parser, make_end_anchor(&parser), matched));
    else
        program->start = emit_term(&parser, &unanchored_prefix, emit_term(&parser, root, matched));
    return !workspace->failed;
}

void regex_program_deinit(struct regex_program *program)
{
    free(program->steps);
    intern_deinit(&program->sets);
}
