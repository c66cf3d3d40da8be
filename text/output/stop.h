/* One choice's progress through its request's stop strings. */
#ifndef TOKAMAK_TEXT_OUTPUT_STOP_H
#define TOKAMAK_TEXT_OUTPUT_STOP_H

#include "text/output.h"

struct stop_matcher {
    const struct stop_table *table; /* nullptr: only init and deinit may be called */
    uint32_t *matched_sizes;        /* for each string */
    bool is_armed;                  /* otherwise strings that complete are ordinary text */
    int match;                      /* index of the string that completed, or -1 */
    struct buf pending, is_hidden;  /* withheld bytes, and a flag for each */
};

/* Whether one of the stop strings contains `text`. */
bool stop_table_has_substring(const struct stop_table *table, struct str text);

void stop_matcher_init(struct stop_matcher *matcher, const struct stop_table *table);
void stop_matcher_deinit(struct stop_matcher *matcher);
/* Appends to `released` the text that can no longer be part of a stop string, and returns `match`. Text that
 * `is_hidden` is released only as part of an included match. After a match all further text is dropped. */
int stop_matcher_feed(struct stop_matcher *matcher, struct str text, bool is_hidden, struct buf *released);
/* Appends the withheld text, and forgets all partial matches. */
void stop_matcher_flush(struct stop_matcher *matcher, struct buf *released);

#endif
