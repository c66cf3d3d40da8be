#include "tests/support/transcript.h"

#include "base/utf8.h"

struct listener {
    struct buf *transcript;
    int kind; /* of the latest event, or -1 */
    uint32_t call_count;
};

static void on_event(void *context, const struct output_event *event)
{
    static const char *const names[] = {"reasoning", "content", "call", "arguments"};
    struct listener *listener = context;
    bool starts = event->kind == OUTPUT_CALL_START;
    listener->call_count += starts;
    bool out_of_order =
        (starts || event->kind == OUTPUT_CALL_ARGUMENTS) && event->call_index + 1 != listener->call_count;
    if (event->kind == OUTPUT_CALL_ARGUMENTS && listener->kind < OUTPUT_CALL_START)
        out_of_order = true;
    if (out_of_order || event->text.size == 0 || !utf8_is_valid(event->text))
        buf_append(listener->transcript, STR("|BROKEN"));
    if (starts || (int)event->kind != listener->kind)
        buf_printf(listener->transcript, "|%s:", names[event->kind]);
    listener->kind = (int)event->kind;
    buf_append(listener->transcript, event->text);
}

struct str transcript_take_fragment(struct str *rest, struct rng *rng, uint32_t max_bytes)
{
    size_t size = rng_next_in_range(rng, 1, max_bytes);
    while (size < rest->size && (rest->data[size] & 0xC0) == 0x80)
        size++;
    struct str fragment = str_slice(*rest, 0, size < rest->size ? size : rest->size);
    *rest = str_slice(*rest, fragment.size, rest->size);
    return fragment;
}

void transcript_record(struct transcript_options options, struct str text, struct rng *rng,
                       struct buf *transcript)
{
    struct listener listener = {.transcript = transcript, .kind = -1};
    struct output_parser *parser = output_parser_create(options.plan, options.stops, on_event, &listener);
    uint32_t max_bytes = rng ? 1U << rng_next_in_range(rng, 0, 4) : 0;
    while (rng && text.size > 0)
        output_parser_feed(parser, transcript_take_fragment(&text, rng, max_bytes));
    output_parser_feed(parser, text);
    output_parser_finish(parser, options.is_truncated);
    if (output_parser_has_unclosed_call(parser))
        buf_append(transcript, STR("|unclosed:"));
    if (output_parser_get_stop_index(parser) >= 0)
        buf_printf(transcript, "|stop:%d", output_parser_get_stop_index(parser));
    if (output_parser_get_call_count(parser) != listener.call_count)
        buf_append(transcript, STR("|BROKEN"));
    output_parser_destroy(parser);
}
