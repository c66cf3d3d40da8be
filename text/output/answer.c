#include "text/output/answer.h"

static bool has_stops_after_parser(const struct answer_parser *answer)
{
    return answer->stops.table && answer->content.plan->constrained;
}

static void forward_released(struct answer_parser *answer)
{
    struct output_event event = {.kind = OUTPUT_CONTENT, .text = buf_str(&answer->released)};
    if (!has_stops_after_parser(answer))
        content_parser_feed(&answer->content, event.text);
    else if (event.text.size > 0)
        answer->sink(answer->context, &event);
    buf_truncate(&answer->released, 0);
}

static void match_stops(struct answer_parser *answer, struct str text, bool is_hidden)
{
    int match = stop_matcher_feed(&answer->stops, text, is_hidden, &answer->released);
    forward_released(answer);
    answer->events.is_closed = match >= 0 && has_stops_after_parser(answer);
}

void answer_parser_flush_stops(struct answer_parser *answer)
{
    if (!answer->stops.table)
        return;
    stop_matcher_flush(&answer->stops, &answer->released);
    forward_released(answer);
}

static void filter_event(void *context, const struct output_event *event)
{
    struct answer_parser *answer = context;
    if (event->kind == OUTPUT_CONTENT) {
        match_stops(answer, event->text, false);
        return;
    }
    answer_parser_flush_stops(answer);
    answer->sink(answer->context, event);
}

void answer_parser_init(struct answer_parser *answer, const struct output_plan *plan,
                        const struct stop_table *stops, output_sink *sink, void *context)
{
    *answer = (struct answer_parser){
        .sink = sink,
        .context = context,
        .events = {.sink = sink, .context = context, .single_call = plan->single_call},
        .content = {.plan = plan, .events = &answer->events},
    };
    stop_matcher_init(&answer->stops, plan->json_response || plan->calls == CALLS_REQUIRED ? nullptr : stops);
    if (has_stops_after_parser(answer)) {
        answer->events.sink = filter_event;
        answer->events.context = answer;
    }
}

void answer_parser_deinit(struct answer_parser *answer)
{
    buf_deinit(&answer->events.pending);
    buf_deinit(&answer->released);
    content_parser_deinit(&answer->content);
    stop_matcher_deinit(&answer->stops);
}

void answer_parser_feed(struct answer_parser *answer, struct str text)
{
    if (answer->stops.table && !has_stops_after_parser(answer))
        match_stops(answer, text, false);
    else
        content_parser_feed(&answer->content, text);
}

void answer_parser_feed_hidden(struct answer_parser *answer, struct str text)
{
    if (has_stops_after_parser(answer)) {
        if (answer->content.state == CONTENT_CALL || answer->content.state == CONTENT_MALFORMED_CALL)
            return;
        content_parser_flush_space(&answer->content);
        event_buffer_flush(&answer->events);
    }
    match_stops(answer, text, true);
}

void answer_parser_finish(struct answer_parser *answer)
{
    if (!has_stops_after_parser(answer))
        answer_parser_flush_stops(answer);
    content_parser_finish(&answer->content);
    answer->content.has_unclosed_call &= !answer->events.is_closed;
    event_buffer_flush(&answer->events);
    if (has_stops_after_parser(answer))
        answer_parser_flush_stops(answer);
}
