#include "text/output/harmony.h"

#include "text/tools.h"

#include <string.h>

enum { MAX_HEADER_BYTES = 1024 };

/* The first four end a message. */
static const char *const TOKENS[] = {"<|end|>",     "<|call|>",    "<|return|>",   "<|start|>",
                                     "<|channel|>", "<|message|>", "<|constrain|>"};
enum { TERMINATOR_COUNT = 4, TOKEN_COUNT = sizeof TOKENS / sizeof *TOKENS };

bool harmony_is_marker_token(struct str token_text)
{
    for (size_t i = 0; i < TOKEN_COUNT; i++)
        if (str_is(token_text, TOKENS[i]))
            return true;
    return false;
}

static struct match match_token(struct str text, size_t count)
{
    struct match match = {};
    for (size_t i = 0; i < count && match.status == MATCH_NONE && *text.data == '<'; i++)
        match = marker_match_literal(str_from(TOKENS[i]), text);
    return match;
}

/* The text after `prefix` up to the next token, or a str with nullptr data if the header lacks `prefix`. */
static struct str get_header_field(struct str header, struct str prefix)
{
    ptrdiff_t offset = str_find(header, prefix);
    if (offset < 0)
        return (struct str){};
    struct str rest = str_slice(header, (size_t)offset + prefix.size, header.size);
    return str_trim(str_split(&rest, '<'));
}

/* A content type may follow the name after a space. */
static struct str get_function_name(const struct output_plan *plan, struct str recipient)
{
    if (str_starts_with(recipient, STR("functions.")))
        recipient = str_slice(recipient, strlen("functions."), recipient.size);
    return plan_find_tool(plan, recipient) ? recipient : str_split(&recipient, ' ');
}

static void begin_message(struct harmony_parser *parser, struct answer_parser *answer)
{
    const struct output_plan *plan = answer->content.plan;
    struct str header = buf_str(&parser->header), recipient = get_header_field(header, STR("to="));
    bool is_analysis = str_starts_with(get_header_field(header, STR("<|channel|>")), STR("analysis"));
    struct str name = recipient.size > 0 ? get_function_name(plan, recipient) : STR("");
    /* Other recipients are the model's built-in tools, which no client can run. */
    bool is_function = str_starts_with(recipient, STR("functions.")) || plan_find_tool(plan, name);
    parser->state = is_analysis && !plan->format->keeps_reasoning ? HARMONY_REASONING : HARMONY_CONTENT;
    if (plan->calls != CALLS_NEVER && name.size > 0 && (is_function || !is_analysis)) {
        event_buffer_start_call(&answer->events, name);
        parser->state = HARMONY_ARGUMENTS;
        parser->arguments = (struct json_span){};
        parser->has_arguments = false;
    }
    buf_truncate(&parser->header, 0);
}

static void end_message(struct harmony_parser *parser, struct answer_parser *answer)
{
    if (parser->state == HARMONY_ARGUMENTS && !answer->events.dropping)
        answer->content.has_unclosed_call |= !parser->has_arguments || parser->arguments.depth > 0;
    if (parser->state == HARMONY_CONTENT && !answer->content.plan->constrained)
        answer_parser_flush_stops(answer);
    parser->state = HARMONY_HEADER;
}

/* Each parse_ function returns false if it needs more text. Output that does not start with a header
 * continues a message of the prompt. */
static bool parse_start(struct harmony_parser *parser, const struct scanner *scanner)
{
    struct match token = marker_match("<|", scanner->text, STR(""));
    struct match header = token.status != MATCH_NONE ? token : marker_match("to=", scanner->text, STR(""));
    if (scanner_must_wait(scanner, header))
        return false;
    parser->state = header.status == MATCH_FULL ? HARMONY_HEADER : HARMONY_CONTENT;
    return true;
}

static bool parse_header(struct harmony_parser *parser, struct answer_parser *answer, struct scanner *scanner)
{
    struct match end = marker_match_literal(STR("<|message|>"), scanner->text);
    if (scanner_must_wait(scanner, end))
        return false;
    if (end.status == MATCH_FULL) {
        scanner_skip(scanner, end.size);
        begin_message(parser, answer);
    } else if (parser->header.size >= MAX_HEADER_BYTES && (*scanner->text.data & 0xC0) != 0x80) {
        answer_parser_feed(answer, buf_str(&parser->header));
        buf_truncate(&parser->header, 0);
        parser->state = HARMONY_CONTENT;
    } else {
        buf_push(&parser->header, *scanner->text.data);
        scanner_skip(scanner, 1);
    }
    return true;
}

static void parse_argument_byte(struct harmony_parser *parser, struct answer_parser *answer, char byte)
{
    if (!parser->has_arguments && is_json_whitespace(byte))
        return;
    bool is_json = parser->has_arguments ? parser->arguments.depth > 0 : byte == '{';
    parser->has_arguments = true;
    event_buffer_append_byte(&answer->events, OUTPUT_CALL_ARGUMENTS, byte);
    if (is_json && json_span_advance(&parser->arguments, byte) == CALL_ENDED)
        end_message(parser, answer);
}

/* Under a grammar, only what the grammar takes for the end of a message is one. */
static struct match match_message_end(const struct harmony_parser *parser, const struct output_plan *plan,
                                      struct str text)
{
    bool has_grammar = plan->constrained || plan->json_response;
    if (has_grammar && parser->state == HARMONY_REASONING)
        return marker_match_literal(STR(HARMONY_NEXT_MESSAGE), text);
    if (has_grammar && (parser->state == HARMONY_ARGUMENTS || plan->json_response))
        return (struct match){};
    return match_token(text, TERMINATOR_COUNT);
}

static bool parse_body(struct harmony_parser *parser, struct answer_parser *answer, struct scanner *scanner)
{
    struct match end = match_message_end(parser, answer->content.plan, scanner->text);
    if (scanner_must_wait(scanner, end))
        return false;
    struct str byte = str_slice(scanner->text, 0, 1);
    if (end.status == MATCH_FULL)
        end_message(parser, answer);
    else if (parser->state == HARMONY_ARGUMENTS)
        parse_argument_byte(parser, answer, *byte.data);
    else if (parser->state == HARMONY_REASONING)
        event_buffer_append(&answer->events, OUTPUT_REASONING, byte);
    else
        answer_parser_feed(answer, byte);
    scanner_skip(scanner, end.status == MATCH_FULL ? end.size : 1);
    return true;
}

void harmony_parse(struct harmony_parser *parser, struct answer_parser *answer, struct scanner *scanner)
{
    bool has_progress = true;
    while (has_progress && scanner->text.size > 0 && answer->stops.match < 0) {
        if (parser->state == HARMONY_START)
            has_progress = parse_start(parser, scanner);
        else if (parser->state == HARMONY_HEADER)
            has_progress = parse_header(parser, answer, scanner);
        else
            has_progress = parse_body(parser, answer, scanner);
    }
    if (!scanner->at_end)
        return;
    answer->content.has_unclosed_call |=
        get_header_field(buf_str(&parser->header), STR("to=")).data != nullptr &&
        !(answer->events.single_call && answer->events.call_count > 0);
    end_message(parser, answer);
}
