/* A binary heap of nodes that their owners embed, so that any one can be removed or moved. */
#ifndef TOKAMAK_SCHEDULER_HEAP_H
#define TOKAMAK_SCHEDULER_HEAP_H

#include <stdint.h>

struct heap_node {
    void *owner;
    uint32_t index;
};

/* Set `before`, which compares owners, and leave the rest zero. */
struct heap {
    bool (*before)(const void *a, const void *b);
    struct heap_node **nodes;
    uint32_t count, capacity;
};

void heap_deinit(struct heap *heap);
/* The first node's owner, or nullptr. */
void *heap_peek(const struct heap *heap);
void heap_insert(struct heap *heap, struct heap_node *node, void *owner);
void heap_remove(struct heap *heap, struct heap_node *node);
/* After the node's sort key has changed. */
void heap_update(struct heap *heap, struct heap_node *node);

#endif
