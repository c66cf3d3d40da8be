/* Allocation for sizes that the caller has already bounded: a failure exits with status 1 and a message. */
#ifndef TOKAMAK_BASE_MEMORY_H
#define TOKAMAK_BASE_MEMORY_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Zeroed; never nullptr. Release with free(). */
void *memory_alloc(size_t count, size_t item_bytes) __attribute__((returns_nonnull));
/* Like realloc: new bytes are not zeroed. */
void *memory_resize(void *old, size_t count, size_t item_bytes) __attribute__((returns_nonnull));

/* Grows the array `items`, of `capacity` items, to hold at least `count`. Arguments are evaluated repeatedly.
 */
#define MEMORY_RESERVE(items, capacity, count) \
    ((void)((count) > (capacity) &&            \
            ((capacity) = 2 * (count) + 8, (items) = memory_resize(items, capacity, sizeof *(items)))))

#ifdef __cplusplus
}
#endif

#endif
