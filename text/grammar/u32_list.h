/* Dynamic arrays of uint32_t, and the predecessor lists of a graph's nodes. */
#ifndef TOKAMAK_TEXT_GRAMMAR_U32_LIST_H
#define TOKAMAK_TEXT_GRAMMAR_U32_LIST_H

#include "base/memory.h"

#include <stdint.h>

/* All zeros is an empty list. */
struct u32_list {
    uint32_t *items;
    size_t count, capacity;
};

static inline void u32_list_push(struct u32_list *list, uint32_t item)
{
    MEMORY_RESERVE(list->items, list->capacity, list->count + 1);
    list->items[list->count++] = item;
}

/* Pushes `item` unless it is there already. */
void u32_list_push_unique(struct u32_list *list, uint32_t item);
void u32_list_append(struct u32_list *list, const uint32_t *items, size_t count);
/* Sorts the list as records of `width` (1 or 2) numbers, and drops duplicate records. */
void u32_list_sort_unique(struct u32_list *list, size_t width);
void u32_list_deinit(struct u32_list *list);

struct predecessors {
    uint32_t *latest;      /* for each node: its last link in `links`, or 0 */
    struct u32_list links; /* pairs: a source, and the link before it to the same node */
};

void predecessors_init(struct predecessors *predecessors, size_t node_count);
void predecessors_add(struct predecessors *predecessors, uint32_t source, uint32_t target);
/* Removes one of the links to `target`. False once there is none. */
[[nodiscard]] bool predecessors_pop(struct predecessors *predecessors, uint32_t target, uint32_t *source);
void predecessors_deinit(struct predecessors *predecessors);

#endif
