/* Extracts the leading reasoning from the text and passes the rest to answer.c.
 *
 * Newlines next to the reasoning markers are formatting, and are dropped. A model may write a call without
 * closing its reasoning, so a second content parser reads the reasoning, and from a call on the text is
 * withheld: it is reasoning if the block closes, and the answer if the model ends its turn first. */
#include "base/memory.h"
#include "text/output/harmony.h"

#include <stdlib.h>

enum stage { BEFORE_REASONING, IN_REASONING, AFTER_REASONING, IN_ANSWER };

struct output_parser {
    const struct output_plan *plan;
    enum stage stage;
    struct buf input;  /* not consumed yet */
    struct buf spaces; /* consumed whitespace that the next marker would drop */
    struct str reasoning_close;
    bool has_reasoning;

    struct content_parser draft; /* finds calls in the reasoning */
    struct event_buffer draft_events;
    struct buf withheld; /* reasoning that may be a call */

    struct harmony_parser harmony;
    struct answer_parser answer;
};

struct output_parser *output_parser_create(const struct output_plan *plan, const struct stop_table *stops,
                                           output_sink *sink, void *context)
{
    static const struct output_format raw_format = {
        .keeps_reasoning = true, .content_open = "", .content_close = ""};
    static const struct output_plan content_only_plan = {.format = &raw_format};
    struct output_parser *parser = memory_alloc(1, sizeof *parser);
    parser->plan = plan ? plan : &content_only_plan;
    parser->stage = parser->plan->format->keeps_reasoning && !*parser->plan->format->content_open
                        ? IN_ANSWER
                        : BEFORE_REASONING;
    answer_parser_init(&parser->answer, parser->plan, stops, sink, context);
    return parser;
}

void output_parser_destroy(struct output_parser *parser)
{
    if (!parser)
        return;
    buf_deinit(&parser->input);
    buf_deinit(&parser->spaces);
    buf_deinit(&parser->withheld);
    buf_deinit(&parser->draft_events.pending);
    buf_deinit(&parser->harmony.header);
    content_parser_deinit(&parser->draft);
    answer_parser_deinit(&parser->answer);
    free(parser);
}

static void release_reasoning(struct output_parser *parser, size_t size)
{
    if (size == 0)
        return;
    event_buffer_append(&parser->answer.events, OUTPUT_REASONING,
                        str_slice(buf_str(&parser->withheld), 0, size));
    buf_consume(&parser->withheld, size);
}

static void append_reasoning(struct output_parser *parser, struct str text)
{
    parser->has_reasoning |= text.size > 0;
    buf_append(&parser->withheld, text);
    content_parser_feed(&parser->draft, text);
    event_buffer_flush(&parser->draft_events);
    if (parser->draft_events.call_count == 0)
        release_reasoning(parser, parser->withheld.size - content_parser_get_withheld_size(&parser->draft));
}

static void begin_reasoning(struct output_parser *parser, const char *close)
{
    parser->stage = IN_REASONING;
    parser->reasoning_close = str_from(close);
    parser->has_reasoning = false;
    parser->draft_events.call_count = 0;
    content_parser_deinit(&parser->draft);
    parser->draft =
        (struct content_parser){.plan = parser->plan, .events = &parser->draft_events, .state = CONTENT_TEXT};
    buf_truncate(&parser->spaces, 0);
}

static void begin_answer(struct output_parser *parser)
{
    parser->stage = IN_ANSWER;
    answer_parser_feed(&parser->answer, buf_str(&parser->spaces));
    buf_truncate(&parser->spaces, 0);
}

static bool is_opened_by_prompt(const struct output_parser *parser)
{
    return parser->stage == BEFORE_REASONING && parser->plan->reasoning_mode == REASONING_OPEN;
}

static void continue_prompt_reasoning(struct output_parser *parser)
{
    struct buf spaces = parser->spaces;
    parser->spaces = (struct buf){};
    begin_reasoning(parser, parser->plan->reasoning.close);
    size_t start = 0;
    while (start < spaces.size && spaces.data[start] == '\n')
        start++;
    append_reasoning(parser, str_slice(buf_str(&spaces), start, spaces.size));
    buf_deinit(&spaces);
}

/* Each parse_ function returns false if it needs more text. A model may repeat the marker that its template
 * has already written. */
static bool parse_outside_reasoning(struct output_parser *parser, struct scanner *scanner)
{
    const struct output_format *format = parser->plan->format;
    char byte = *scanner->text.data;
    if (is_json_whitespace(byte)) {
        if (byte != '\n' || parser->stage == BEFORE_REASONING || parser->spaces.size > 0)
            buf_push(&parser->spaces, byte);
        scanner_skip(scanner, 1);
        return true;
    }
    struct reasoning_syntax syntax;
    for (size_t i = 0; output_format_get_reasoning(format, i, &syntax); i++) {
        struct match open = marker_match(syntax.open, scanner->text, STR(""));
        if (scanner_must_wait(scanner, open))
            return false;
        if (open.status == MATCH_FULL) {
            begin_reasoning(parser,
                            is_opened_by_prompt(parser) ? parser->plan->reasoning.close : syntax.close);
            scanner_skip(scanner, open.size);
            return true;
        }
    }
    if (is_opened_by_prompt(parser)) {
        continue_prompt_reasoning(parser);
        return true;
    }
    struct str content_open = str_from(format->content_open);
    content_open =
        str_slice(content_open, marker_get_leading_space(content_open.data).size, content_open.size);
    struct match open =
        content_open.size > 0 ? marker_match_literal(content_open, scanner->text) : (struct match){};
    if (scanner_must_wait(scanner, open))
        return false;
    if (open.status == MATCH_FULL) {
        scanner_skip(scanner, open.size);
        buf_truncate(&parser->spaces, 0);
        /* Llama's <|python_tag|> precedes calls as well as content. */
        if (format->call_syntax_count > 0 && !call_syntax_is_object(&format->calls[0]))
            parser->answer.content.state = CONTENT_TEXT;
    }
    begin_answer(parser);
    return true;
}

static bool parse_reasoning(struct output_parser *parser, struct scanner *scanner)
{
    struct match close = marker_match_literal(parser->reasoning_close, scanner->text);
    if (scanner_must_wait(scanner, close))
        return false;
    if (close.status == MATCH_FULL) {
        release_reasoning(parser, parser->withheld.size);
        buf_truncate(&parser->spaces, 0);
        parser->stage = AFTER_REASONING;
    } else if (*scanner->text.data != '\n') {
        buf_push(&parser->spaces, *scanner->text.data);
        append_reasoning(parser, buf_str(&parser->spaces));
        buf_truncate(&parser->spaces, 0);
    } else if (parser->has_reasoning) {
        buf_push(&parser->spaces, '\n');
    }
    scanner_skip(scanner, close.status == MATCH_FULL ? close.size : 1);
    return true;
}

static void parse_input(struct output_parser *parser, bool at_end)
{
    struct scanner scanner = {buf_str(&parser->input), at_end};
    if (parser->plan->format->is_harmony) {
        harmony_parse(&parser->harmony, &parser->answer, &scanner);
    } else {
        while (
            scanner.text.size > 0 && parser->stage != IN_ANSWER &&
            (parser->stage == IN_REASONING ? parse_reasoning : parse_outside_reasoning)(parser, &scanner)) {
        }
        if (parser->stage == IN_ANSWER) {
            answer_parser_feed(&parser->answer, scanner.text);
            scanner_skip(&scanner, scanner.text.size);
        }
    }
    if (scanner.text.size < parser->input.size)
        buf_consume(&parser->input, parser->input.size - scanner.text.size);
}

void output_parser_feed(struct output_parser *parser, struct str text)
{
    buf_append(&parser->input, text);
    parse_input(parser, false);
    event_buffer_flush(&parser->answer.events);
}

void output_parser_feed_skipped_token(struct output_parser *parser, struct str token_text)
{
    const struct stop_table *stops = parser->answer.stops.table;
    if (!stops || output_parser_is_in_reasoning(parser) || !stop_table_has_substring(stops, token_text))
        return;
    if (!parser->plan->format->is_harmony && parser->stage != IN_ANSWER) {
        parse_input(parser, true);
        begin_answer(parser);
    }
    answer_parser_feed_hidden(&parser->answer, token_text);
    event_buffer_flush(&parser->answer.events);
}

static void finish_reasoning(struct output_parser *parser, bool is_truncated)
{
    append_reasoning(parser, buf_str(&parser->spaces));
    size_t size = parser->withheld.size;
    content_parser_finish(&parser->draft);
    if (is_truncated || parser->draft_events.call_count == 0 || parser->draft.has_unclosed_call)
        release_reasoning(parser, size);
    else
        content_parser_feed(&parser->answer.content, buf_str(&parser->withheld));
}

void output_parser_finish(struct output_parser *parser, bool is_truncated)
{
    parse_input(parser, true);
    if (is_opened_by_prompt(parser) && !parser->plan->format->is_harmony)
        continue_prompt_reasoning(parser);
    if (parser->stage == IN_REASONING)
        finish_reasoning(parser, is_truncated);
    else
        begin_answer(parser);
    answer_parser_finish(&parser->answer);
}

void output_parser_arm_stops(struct output_parser *parser, bool is_armed)
{
    parser->answer.stops.is_armed = is_armed;
}

int output_parser_get_stop_index(const struct output_parser *parser)
{
    return parser->answer.stops.match;
}

bool output_parser_has_unclosed_call(const struct output_parser *parser)
{
    return parser->answer.content.has_unclosed_call || parser->answer.content.has_malformed_call;
}

uint32_t output_parser_get_call_count(const struct output_parser *parser)
{
    return parser->answer.events.call_count;
}

bool output_parser_is_in_reasoning(const struct output_parser *parser)
{
    if (parser->plan->format->is_harmony)
        return parser->harmony.state == HARMONY_REASONING;
    return parser->stage == IN_REASONING || is_opened_by_prompt(parser);
}
