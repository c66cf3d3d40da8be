/* As in Jinja, line ends become "\n" and one at the very end is dropped before anything else happens. */
#include "text/jinja/lexer.h"

#include "text/jinja/unicode.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct lexer {
    struct jinja *run;
    struct str source;
    size_t offset;
    struct lexeme *lexemes;
    size_t count, capacity;
};

static struct str get_remaining_source(const struct lexer *lexer)
{
    return pystr_slice_bytes(lexer->source, lexer->offset, lexer->source.size);
}

/* NUL past the end. */
static unsigned char peek_byte(const struct lexer *lexer, size_t lookahead)
{
    return lexer->offset + lookahead < lexer->source.size
               ? (unsigned char)lexer->source.data[lexer->offset + lookahead]
               : 0;
}

static struct str consume_bytes(struct lexer *lexer, size_t size)
{
    struct str taken = pystr_slice_bytes(get_remaining_source(lexer), 0, size);
    for (size_t i = 0; i < size; i++)
        lexer->run->line += taken.data[i] == '\n';
    lexer->offset += size;
    return taken;
}

static bool accept_text(struct lexer *lexer, const char *text)
{
    if (!str_starts_with(get_remaining_source(lexer), str_from(text)))
        return false;
    consume_bytes(lexer, strlen(text));
    return true;
}

static void skip_spaces(struct lexer *lexer)
{
    consume_bytes(lexer, get_remaining_source(lexer).size -
                             pystr_strip(lexer->run, get_remaining_source(lexer), nullptr, STRIP_LEFT).size);
}

static struct lexeme *emit_lexeme(struct lexer *lexer, enum lexeme_kind kind, struct str text)
{
    lexer->lexemes =
        jinja_grow_array(lexer->run, lexer->lexemes, lexer->count, &lexer->capacity, sizeof *lexer->lexemes);
    lexer->lexemes[lexer->count] = (struct lexeme){.kind = kind, .line = lexer->run->line, .text = text};
    return &lexer->lexemes[lexer->count++];
}

/* Emits the next `size` bytes, which precede a tag, without the whitespace that the tag strips. */
static void lex_data(struct lexer *lexer, size_t size)
{
    bool starts_line = lexer->offset == 0 || lexer->source.data[lexer->offset - 1] == '\n';
    struct str data = consume_bytes(lexer, size);
    struct str stripped = pystr_strip(lexer->run, data, nullptr, STRIP_RIGHT);
    if (peek_byte(lexer, 2) == '-') {
        data = stripped;
    } else if (peek_byte(lexer, 2) != '+' && peek_byte(lexer, 1) != '{') {
        size_t line_start = data.size;
        while (line_start > stripped.size && data.data[line_start - 1] != '\n')
            line_start--;
        if (line_start > stripped.size || (line_start == 0 && starts_line))
            data.size = line_start;
    }
    if (data.size > 0)
        emit_lexeme(lexer, LEXEME_DATA, data);
}

static void skip_tag_begin(struct lexer *lexer)
{
    consume_bytes(lexer, peek_byte(lexer, 2) == '-' || peek_byte(lexer, 2) == '+' ? 3 : 2);
}

/* `closer` is '%', '#' or '}'. */
static bool skip_tag_end(struct lexer *lexer, unsigned char closer)
{
    char sign = (char)peek_byte(lexer, 0);
    size_t sign_size = sign == '-' || (sign == '+' && closer != '}');
    if (peek_byte(lexer, sign_size) != closer || peek_byte(lexer, sign_size + 1) != '}')
        return false;
    consume_bytes(lexer, sign_size + 2);
    if (sign == '-')
        skip_spaces(lexer);
    else if (sign != '+' && closer != '}')
        accept_text(lexer, "\n");
    return true;
}

static int get_digit_value(unsigned char c)
{
    if (isdigit(c))
        return c - '0';
    return isxdigit(c) ? tolower(c) - 'a' + 10 : 16;
}

static void lex_escape(struct lexer *lexer, struct text *text)
{
    static const char names[] = "\\'\"abfnrtv";
    static const char bytes[] = "\\'\"\a\b\f\n\r\t\v";
    unsigned char c = peek_byte(lexer, 0);
    const char *name = c ? strchr(names, c) : nullptr;
    uint32_t code = 0;
    if (name) {
        consume_bytes(lexer, 1);
        code = (uint32_t)bytes[name - names];
    } else if (accept_text(lexer, "\n")) {
        return;
    } else if (get_digit_value(c) < 8) {
        for (int i = 0; i < 3 && get_digit_value(peek_byte(lexer, 0)) < 8; i++)
            code = code * 8 + (uint32_t)get_digit_value((unsigned char)*consume_bytes(lexer, 1).data);
    } else if (c == 'x' || c == 'u' || c == 'U') {
        consume_bytes(lexer, 1);
        for (int left = c == 'x' ? 2 : c == 'u' ? 4 : 8; left > 0; left--) {
            if (!isxdigit(peek_byte(lexer, 0)) || code > 0x10FFF)
                jinja_fail(lexer->run, "a string has a bad \\%c escape", c);
            code = code * 16 + (uint32_t)get_digit_value((unsigned char)*consume_bytes(lexer, 1).data);
        }
    } else if (c == 'N') {
        jinja_fail(lexer->run, "\\N{name} escapes are not supported");
    } else {
        code = '\\';
    }
    pystr_append_char(lexer->run, text, (int32_t)code);
}

static void lex_string(struct lexer *lexer)
{
    uint32_t line = lexer->run->line;
    char quote = *consume_bytes(lexer, 1).data;
    struct text text = {};
    while (get_remaining_source(lexer).size > 0) {
        struct str byte = consume_bytes(lexer, 1);
        if (*byte.data == quote) {
            emit_lexeme(lexer, LEXEME_LITERAL, text_to_str(&text))->value =
                value_make_string(text_to_str(&text));
            return;
        }
        if (*byte.data == '\\')
            lex_escape(lexer, &text);
        else
            text_append(lexer->run, &text, byte);
    }
    lexer->run->line = line;
    jinja_fail(lexer->run, "a string is not closed");
}

static void lex_digits(struct lexer *lexer, struct text *text, int base)
{
    while (get_digit_value(peek_byte(lexer, peek_byte(lexer, 0) == '_')) < base) {
        accept_text(lexer, "_");
        text_append(lexer->run, text, consume_bytes(lexer, 1));
    }
}

/* The fraction and exponent, if there are any. */
static bool lex_real_part(struct lexer *lexer, struct text *text)
{
    size_t integer_part_size = text->size;
    if (peek_byte(lexer, 0) == '.' && isdigit(peek_byte(lexer, 1))) {
        text_append(lexer->run, text, consume_bytes(lexer, 1));
        lex_digits(lexer, text, 10);
    }
    size_t marker_size = peek_byte(lexer, 1) == '-' || peek_byte(lexer, 1) == '+' ? 2 : 1;
    if (tolower(peek_byte(lexer, 0)) == 'e' && isdigit(peek_byte(lexer, marker_size))) {
        text_append(lexer->run, text, consume_bytes(lexer, marker_size));
        lex_digits(lexer, text, 10);
    }
    return text->size > integer_part_size;
}

static void lex_number(struct lexer *lexer)
{
    bool is_index = lexer->source.data[lexer->offset - 1] == '.'; /* a.0.1 holds no float */
    int marker = peek_byte(lexer, 0) == '0' ? tolower(peek_byte(lexer, 1)) : 0;
    int base = marker == 'x' ? 16 : marker == 'o' ? 8 : marker == 'b' ? 2 : 10;
    if (base != 10)
        consume_bytes(lexer, 2);
    struct text text = {};
    lex_digits(lexer, &text, base);
    bool is_real = base == 10 && !is_index && lex_real_part(lexer, &text);
    struct str literal = text_to_str(&text);
    text_append(lexer->run, &text, STR("\0"));

    errno = 0;
    struct value value = value_make_int(strtoll(text.data, nullptr, base));
    if (literal.size == 0 || (errno && base != 10))
        jinja_fail(lexer->run, "a number is malformed or too large");
    if (is_real || errno) {
        value = value_make_float(strtod(text.data, nullptr));
        value.digits = is_real ? nullptr : text.data;
    }
    emit_lexeme(lexer, LEXEME_LITERAL, literal)->value = value;
}

static bool lex_name(struct lexer *lexer)
{
    struct str text = get_remaining_source(lexer);
    size_t size = 0;
    for (size_t offset = 0; offset < text.size; size = offset) {
        int32_t code = pystr_decode_next(text, &offset);
        if (code != '_' && !pychar_is_alnum(code))
            break;
    }
    if (size > 0)
        emit_lexeme(lexer, LEXEME_NAME, consume_bytes(lexer, size));
    return size > 0;
}

/* Returns the change in the depth of brackets. */
static int lex_symbol(struct lexer *lexer)
{
    unsigned char c = peek_byte(lexer, 0);
    bool is_pair = c && ((strchr("*/", c) && peek_byte(lexer, 1) == c) ||
                         (strchr("=!<>", c) && peek_byte(lexer, 1) == '='));
    if (!is_pair && (!c || !strchr("+-*/%~[](){}<>=.:|,;", c)))
        jinja_fail(lexer->run, "unexpected character at '%.*s'",
                   STR_ARG(utf8_truncate(get_remaining_source(lexer), 12)));
    emit_lexeme(lexer, LEXEME_SYMBOL, consume_bytes(lexer, is_pair ? 2 : 1));
    return (strchr("([{", c) != nullptr) - (strchr(")]}", c) != nullptr);
}

static void lex_tag(struct lexer *lexer, bool is_block)
{
    uint32_t line = lexer->run->line;
    emit_lexeme(lexer, is_block ? LEXEME_BLOCK_BEGIN : LEXEME_PRINT_BEGIN, is_block ? STR("{%") : STR("{{"));
    int depth = 0;
    for (skip_spaces(lexer); get_remaining_source(lexer).size > 0; skip_spaces(lexer)) {
        uint32_t end_line = lexer->run->line;
        unsigned char c = peek_byte(lexer, 0);
        if (depth <= 0 && skip_tag_end(lexer, is_block ? '%' : '}')) {
            emit_lexeme(lexer, is_block ? LEXEME_BLOCK_END : LEXEME_PRINT_END,
                        is_block ? STR("%}") : STR("}}"))
                ->line = end_line;
            return;
        }
        if (c == '\'' || c == '"')
            lex_string(lexer);
        else if (isdigit(c))
            lex_number(lexer);
        else if (!lex_name(lexer))
            depth += lex_symbol(lexer);
    }
    lexer->run->line = line;
    jinja_fail(lexer->run, "a tag or a bracket is not closed");
}

static void skip_comment(struct lexer *lexer)
{
    uint32_t line = lexer->run->line;
    while (!skip_tag_end(lexer, '#')) {
        if (get_remaining_source(lexer).size == 0) {
            lexer->run->line = line;
            jinja_fail(lexer->run, "a comment is not closed");
        }
        consume_bytes(lexer, 1);
    }
}

/* Moves past a block tag that holds only `word`, or not at all. {% raw %} alone keeps its newline. */
static bool skip_bare_tag(struct lexer *lexer, size_t lookahead, const char *word)
{
    size_t offset = lexer->offset;
    uint32_t line = lexer->run->line;
    lexer->offset += lookahead;
    if (peek_byte(lexer, 0) == '{' && peek_byte(lexer, 1) == '%') {
        skip_tag_begin(lexer);
        skip_spaces(lexer);
        if (accept_text(lexer, word)) {
            skip_spaces(lexer);
            if ((strcmp(word, "raw") == 0 && accept_text(lexer, "%}")) || skip_tag_end(lexer, '%'))
                return true;
        }
    }
    lexer->offset = offset;
    lexer->run->line = line;
    return false;
}

static void lex_raw(struct lexer *lexer)
{
    size_t offset = lexer->offset;
    uint32_t line = lexer->run->line;
    size_t size = 0;
    while (!skip_bare_tag(lexer, size, "endraw"))
        if (++size >= get_remaining_source(lexer).size)
            jinja_fail(lexer->run, "{%% raw %%} is not closed");
    lexer->offset = offset;
    lexer->run->line = line;
    lex_data(lexer, size);
    skip_bare_tag(lexer, 0, "endraw");
}

static struct str normalize_newlines(struct jinja *run, struct str source)
{
    char *data = jinja_alloc(run, source.size, 1);
    size_t size = 0;
    for (size_t offset = 0; offset < source.size; offset++) {
        if (source.data[offset] != '\r')
            data[size++] = source.data[offset];
        else if (offset + 1 == source.size || source.data[offset + 1] != '\n')
            data[size++] = '\n';
    }
    return (struct str){data, size > 0 && data[size - 1] == '\n' ? size - 1 : size};
}

static bool is_tag_start(const struct lexer *lexer, size_t lookahead)
{
    unsigned char c = peek_byte(lexer, lookahead + 1);
    return peek_byte(lexer, lookahead) == '{' && (c == '{' || c == '%' || c == '#');
}

const struct lexeme *jinja_lex(struct jinja *run, struct str source)
{
    struct lexer lexer = {.run = run, .source = normalize_newlines(run, source)};
    run->line = 1;
    while (get_remaining_source(&lexer).size > 0) {
        size_t size = 0;
        while (size < get_remaining_source(&lexer).size && !is_tag_start(&lexer, size))
            size++;
        if (size == get_remaining_source(&lexer).size) {
            emit_lexeme(&lexer, LEXEME_DATA, consume_bytes(&lexer, size));
            break;
        }
        lex_data(&lexer, size);
        if (skip_bare_tag(&lexer, 0, "raw")) {
            lex_raw(&lexer);
            continue;
        }
        unsigned char kind = peek_byte(&lexer, 1);
        skip_tag_begin(&lexer);
        if (kind == '#')
            skip_comment(&lexer);
        else
            lex_tag(&lexer, kind == '%');
    }
    emit_lexeme(&lexer, LEXEME_END, STR("the end of the template"));
    return lexer.lexemes;
}
