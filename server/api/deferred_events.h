/* Stream events whose arrays of log-probabilities are serialized a slice at a time.
 *
 * The last events of a Responses stream repeat every log-probability four times, which can be gigabytes.
 * Deferring the arrays bounds both the event loop's time per slice and the memory of a slow reader. */
#ifndef TOKAMAK_SERVER_API_DEFERRED_EVENTS_H
#define TOKAMAK_SERVER_API_DEFERRED_EVENTS_H

#include "server/api/token_aligner.h"

struct choice;

struct deferred_array {
    size_t offset;             /* in `text`: between its brackets */
    struct token_range tokens; /* that remain to be written */
    bool has_items;            /* some have been written */
};

/* All zeros is empty. */
struct deferred_events {
    struct buf text; /* complete events, with the deferred arrays empty */
    struct deferred_array *arrays;
    size_t array_count, array_capacity;
    size_t written_bytes, next_array_index;
};

void deferred_events_deinit(struct deferred_events *events);
/* Appends to events->text an array of the log-probabilities of `tokens`. */
void deferred_events_add_array(struct deferred_events *events, struct token_range tokens);
/* Moves a bounded amount to `out`. False if nothing was left. */
bool deferred_events_write_slice(struct deferred_events *events, const struct choice *choice,
                                 struct buf *out);
/* Moves the rest of the current event to `out`, without further array items, and discards later events. */
void deferred_events_finish_event(struct deferred_events *events, struct buf *out);

#endif
