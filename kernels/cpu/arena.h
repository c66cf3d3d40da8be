/* One mapping of zeroed memory that the system commits as it is first touched.
 *
 * The caller makes the same arena_alloc calls twice: first on an empty arena, which only
 * adds up the sizes, and again after arena_map. So a size is known before anything is allocated. */
#ifndef TOKAMAK_KERNELS_CPU_ARENA_H
#define TOKAMAK_KERNELS_CPU_ARENA_H

#include <stddef.h>

#include "base/error.h"

struct arena {
    char *base;
    size_t used_bytes, mapped_bytes;
};

/* Aligned to a cache line. nullptr until the arena is mapped. */
void *arena_alloc(struct arena *arena, size_t count, size_t item_bytes);
/* Maps the total allocated so far and starts again from the beginning. Huge pages suit memory that is
 * used densely. */
[[nodiscard]] bool arena_map(struct arena *arena, bool huge_pages, struct error *error);
void arena_deinit(struct arena *arena);

#endif
