#include "text/output/literal.h"

#include "text/output/call.h"

#include <string.h>
#include <strings.h>

/* In `closers`: an object in place of a key, as in f({"a": 1}), whose members are the arguments. */
enum { MERGED_OBJECT = ')' };

struct str literal_normalize_scalar(struct str text)
{
    static const char *const words[][2] = {
        {"true", "true"}, {"false", "false"}, {"null", "null"}, {"none", "null"}};
    while (text.size > 0 && is_json_whitespace(text.data[text.size - 1]))
        text.size--;
    while (text.size > 0 && is_json_whitespace(*text.data))
        text = str_slice(text, 1, text.size);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (text.size == strlen(words[i][0]) && strncasecmp(text.data, words[i][0], text.size) == 0 &&
            !str_is(text, "none"))
            return str_from(words[i][1]);
    return text;
}

void literal_append_escaped(struct buf *json, struct str text)
{
    for (size_t at = 0; at < text.size; at++) {
        char byte = text.data[at];
        if ((unsigned char)byte >= ' ' && byte != '"' && byte != '\\') {
            buf_push(json, byte);
            continue;
        }
        struct buf quoted = {};
        json_write_string(&quoted, (struct str){&byte, 1});
        buf_append(json, (struct str){quoted.data + 1, quoted.size - 2});
        buf_deinit(&quoted);
    }
}

/* A comma is written only before the next element, so that a trailing one is dropped. */
static void begin_element(struct literal_parser *parser, struct buf *json, struct str text)
{
    buf_append(json, parser->has_comma ? STR(", ") : STR(""));
    buf_append(json, text);
    parser->has_comma = false;
}

static void finish_word(struct literal_parser *parser, struct buf *json)
{
    if (parser->word.size == 0)
        return;
    struct error error;
    struct str word = str_trim(buf_str(&parser->word)), scalar = literal_normalize_scalar(word);
    const struct tool_parameter *parameter =
        parser->expects_key && parser->closers.size == 1 ? plan_find_parameter(parser->tool, word) : nullptr;
    parser->buffers_string = parameter && !(parameter->types & TYPE_BIT(JSON_STRING));
    bool may_be_scalar = !parser->expects_key && scalar.size > 0 && (unsigned char)*scalar.data < 0x80;
    struct json *value = may_be_scalar ? json_parse(scalar, nullptr, &error) : nullptr;
    begin_element(parser, json, value ? scalar : STR("\""));
    if (!value) {
        literal_append_escaped(json, word);
        buf_push(json, '"');
    }
    json_free(value);
    buf_truncate(&parser->word, 0);
}

/* False if it needs more text. */
static bool parse_string_byte(struct literal_parser *parser, struct scanner *scanner, struct buf *json)
{
    struct str text = scanner->text;
    struct match end = marker_match_literal(parser->string_end, text);
    bool is_escape = *text.data == '\\' && parser->string_end.data != parser->quote.data;
    if (end.status == MATCH_PARTIAL || (is_escape && text.size < 2))
        return false;
    size_t size = 1;
    if (end.status == MATCH_FULL) {
        if (parser->word.size > 0)
            finish_word(parser, json);
        else
            buf_append(json, parser->buffers_string ? STR("\"\"") : STR("\""));
        parser->string_end = (struct str){};
        size = end.size;
    } else if (parser->buffers_string) {
        buf_push(&parser->word, *text.data);
    } else if (is_escape && text.data[1] && strchr("\"\\/bfnrtu'x", text.data[1])) {
        size = 2;
        buf_append(json, text.data[1] == 'x' ? STR("\\u00") : str_slice(text, text.data[1] == '\'', 2));
    } else {
        literal_append_escaped(json, str_slice(text, 0, 1));
    }
    scanner_skip(scanner, size);
    return true;
}

static bool is_in_object(const struct literal_parser *parser)
{
    return parser->closers.size > 0 && !str_ends_with(buf_str(&parser->closers), STR("]"));
}

static void parse_punctuation(struct literal_parser *parser, char byte, struct buf *json)
{
    struct buf *closers = &parser->closers;
    finish_word(parser, json);
    if (byte == '{' && parser->is_call && parser->expects_key && closers->size == 1) {
        buf_push(closers, MERGED_OBJECT);
    } else if (strchr("{[(", byte)) {
        bool is_object = byte == '{' || (byte == '(' && parser->is_call && closers->size == 0);
        begin_element(parser, json, is_object ? STR("{") : STR("["));
        buf_push(closers, is_object ? '}' : ']');
    } else if (strchr("}])", byte) && closers->size > 0) {
        if (closers->data[closers->size - 1] != MERGED_OBJECT)
            buf_push(json, closers->data[closers->size - 1]);
        buf_truncate(closers, closers->size - 1);
    } else if (byte != ',') {
        buf_append(json, STR(": "));
    }
    parser->has_comma = byte == ',';
    parser->expects_key = strchr("{(,", byte) && is_in_object(parser);
}

enum literal_status literal_parse(struct literal_parser *parser, struct scanner *scanner, struct buf *json)
{
    while (scanner->text.size > 0) {
        if (parser->string_end.size > 0) {
            if (!parse_string_byte(parser, scanner, json))
                break;
            continue;
        }
        char byte = *scanner->text.data;
        struct match quote =
            parser->quote.size > 0 ? marker_match_literal(parser->quote, scanner->text) : (struct match){};
        if (quote.status == MATCH_PARTIAL)
            break;
        if (parser->word.size == 0 && (quote.status == MATCH_FULL || byte == '"' || byte == '\'')) {
            parser->string_end = quote.status == MATCH_FULL ? parser->quote
                                 : byte == '"'              ? STR("\"")
                                                            : STR("'");
            parser->buffers_string &=
                quote.status == MATCH_FULL && parser->closers.size == 1 && !parser->expects_key;
            begin_element(parser, json, parser->buffers_string ? STR("") : STR("\""));
            scanner_skip(scanner, parser->string_end.size);
            continue;
        }
        if (byte == '<')
            return LITERAL_BROKEN;
        scanner_skip(scanner, 1);
        if (byte && strchr(parser->expects_key ? "{[(}]),:=" : "{[(}]),", byte)) {
            parse_punctuation(parser, byte, json);
            if (parser->closers.size == 0)
                return LITERAL_CLOSED;
        } else if (parser->word.size > 0 || !is_json_whitespace(byte)) {
            buf_push(&parser->word, byte);
        }
    }
    return LITERAL_INCOMPLETE;
}

void literal_deinit(struct literal_parser *parser)
{
    buf_deinit(&parser->closers);
    buf_deinit(&parser->word);
}

enum call_status call_parse_literal(struct call_parser *call, struct scanner *scanner)
{
    call->literal.quote = str_from(call->syntax->quote);
    call->literal.is_call = true;
    call->literal.tool = call->tool;
    buf_truncate(&call->value, 0);
    enum literal_status status = literal_parse(&call->literal, scanner, &call->value);
    event_buffer_append(call->events, OUTPUT_CALL_ARGUMENTS, buf_str(&call->value));
    call->is_closed = status == LITERAL_CLOSED;
    return status == LITERAL_INCOMPLETE ? CALL_INCOMPLETE : CALL_ENDED;
}
