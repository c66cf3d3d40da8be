/* Anonymous shared memory (memfd). The kernel frees it however the processes exit, and commits pages only
 * when they are touched. */
#ifndef TOKAMAK_BASE_SHARED_MEMORY_H
#define TOKAMAK_BASE_SHARED_MEMORY_H

#include <stddef.h>

#include "base/error.h"

/* Returns the descriptor of an empty memfd that child processes inherit across exec, or -1. */
[[nodiscard]] int shared_memory_create(const char *label, struct error *error);
/* Grows the file with zeros if it is shorter, and maps it. Release with munmap. nullptr on failure. */
[[nodiscard]] void *shared_memory_map(int fd, size_t size_bytes, struct error *error);

#endif
