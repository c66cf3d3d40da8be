/* Delivers the log's bytes to standard error. Until log_sink_start_writer, a write blocks its caller. After
 * it, a reader that stalls blocks no caller: lines wait in a bounded queue, and those that do not fit are
 * dropped and counted. Any thread. */
#ifndef TOKAMAK_BASE_LOG_SINK_H
#define TOKAMAK_BASE_LOG_SINK_H

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

/* Call once. exit() then flushes the queue; before _exit, call log_sink_flush. */
[[nodiscard]] bool log_sink_start_writer(struct error *error);
/* `line` is one whole line, or one redraw of a progress bar. Never allocates. */
void log_sink_write(struct str line);
/* Waits until the queue is empty, for at most 2 s. */
void log_sink_flush(void);
/* Lines that did not fit in the queue, or whose write failed, since the process started. */
uint64_t log_sink_get_dropped_count(void);

#endif
