/* jemalloc statistics and purging; no-ops in a build without jemalloc. Any thread. */
#ifndef TOKAMAK_SERVER_HEAP_H
#define TOKAMAK_SERVER_HEAP_H

#include <stddef.h>

/* False without jemalloc. */
[[nodiscard]] bool heap_read_sizes(size_t *allocated_bytes, size_t *resident_bytes);
/* Returns freed pages to the OS immediately. Otherwise they stay resident for seconds, or indefinitely if
 * their thread is idle. Takes milliseconds, so call it on the thread pool, after freeing megabytes. */
void heap_trim(void);

#endif
