/* Text is buffered in `pending` until its kind changes or the caller flushes. */
#include "text/output/events.h"

void event_buffer_append(struct event_buffer *events, enum output_event_kind kind, struct str text)
{
    if (text.size == 0 || (events->dropping && kind == OUTPUT_CALL_ARGUMENTS))
        return;
    if (kind != events->kind)
        event_buffer_flush(events);
    events->kind = kind;
    buf_append(&events->pending, text);
}

void event_buffer_append_byte(struct event_buffer *events, enum output_event_kind kind, char byte)
{
    event_buffer_append(events, kind, (struct str){&byte, 1});
}

void event_buffer_start_call(struct event_buffer *events, struct str name)
{
    event_buffer_flush(events);
    events->dropping = events->is_closed || (events->single_call && events->call_count > 0);
    if (events->dropping)
        return;
    events->call_count++;
    event_buffer_append(events, OUTPUT_CALL_START, name);
    event_buffer_flush(events);
}

void event_buffer_flush(struct event_buffer *events)
{
    if (events->pending.size == 0)
        return;
    struct output_event event = {.kind = events->kind,
                                 .call_index = events->call_count > 0 ? events->call_count - 1 : 0,
                                 .text = buf_str(&events->pending)};
    if (events->sink && !events->is_closed)
        events->sink(events->context, &event);
    buf_truncate(&events->pending, 0);
}
