/* Node i comes no later than nodes 2i + 1 and 2i + 2, and knows its own index. */
#include "scheduler/heap.h"

#include <stdlib.h>

#include "base/memory.h"

void heap_deinit(struct heap *heap)
{
    free(heap->nodes);
}

void *heap_peek(const struct heap *heap)
{
    return heap->count ? heap->nodes[0]->owner : nullptr;
}

static void set_node(struct heap *heap, struct heap_node *node, uint32_t index)
{
    heap->nodes[index] = node;
    node->index = index;
}

void heap_update(struct heap *heap, struct heap_node *node)
{
    uint32_t index = node->index;
    for (; index && heap->before(node->owner, heap->nodes[(index - 1) / 2]->owner); index = (index - 1) / 2)
        set_node(heap, heap->nodes[(index - 1) / 2], index);
    for (uint32_t child = 2 * index + 1; child < heap->count; child = 2 * index + 1) {
        if (child + 1 < heap->count && heap->before(heap->nodes[child + 1]->owner, heap->nodes[child]->owner))
            child++;
        if (!heap->before(heap->nodes[child]->owner, node->owner))
            break;
        set_node(heap, heap->nodes[child], index);
        index = child;
    }
    set_node(heap, node, index);
}

void heap_insert(struct heap *heap, struct heap_node *node, void *owner)
{
    if (heap->count == heap->capacity) {
        heap->capacity = heap->capacity ? 2 * heap->capacity : 4;
        heap->nodes = memory_resize(heap->nodes, heap->capacity, sizeof(struct heap_node *));
    }
    node->owner = owner;
    set_node(heap, node, heap->count++);
    heap_update(heap, node);
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    struct heap_node *last = heap->nodes[--heap->count];
    if (last == node)
        return;
    set_node(heap, last, node->index);
    heap_update(heap, last);
}
