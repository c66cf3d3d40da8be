/* A progress bar on standard error. Without a terminal it logs a line every ten seconds instead. One thread.
 */
#ifndef TOKAMAK_BASE_PROGRESS_H
#define TOKAMAK_BASE_PROGRESS_H

#include <stdint.h>

/* Set the first two members and leave the rest zero. */
struct progress {
    const char *label; /* borrowed */
    bool counts_bytes;
    uint64_t initial_done; /* work from before the first update does not count toward the rate */
    double started_seconds, last_draw_seconds;
    bool is_drawn;
};

/* Cheap enough to call for every unit of work. A total of 0 is unknown. */
void progress_update(struct progress *progress, uint64_t done, uint64_t total);
/* Ends the bar's line, if there is one. Idempotent. */
void progress_finish(struct progress *progress);

#endif
