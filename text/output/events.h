/* Coalesces the bytes that the parsers emit, one at a time, into as few events as possible. */
#ifndef TOKAMAK_TEXT_OUTPUT_EVENTS_H
#define TOKAMAK_TEXT_OUTPUT_EVENTS_H

#include "text/output.h"

struct event_buffer {
    output_sink *sink; /* nullptr: events are only counted */
    void *context;
    bool single_call; /* later calls are dropped */
    bool dropping;
    bool is_closed; /* a stop string has matched: all further events are dropped */
    uint32_t call_count;
    enum output_event_kind kind; /* of `pending` */
    struct buf pending;
};

void event_buffer_append(struct event_buffer *events, enum output_event_kind kind, struct str text);
void event_buffer_append_byte(struct event_buffer *events, enum output_event_kind kind, char byte);
void event_buffer_start_call(struct event_buffer *events, struct str name);
void event_buffer_flush(struct event_buffer *events);

#endif
