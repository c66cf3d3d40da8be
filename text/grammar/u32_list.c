/* Dynamic arrays of uint32_t, and predecessor lists. */
#include "text/grammar/u32_list.h"

#include <stdlib.h>
#include <string.h>

void u32_list_push_unique(struct u32_list *list, uint32_t item)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] == item)
            return;
    u32_list_push(list, item);
}

void u32_list_append(struct u32_list *list, const uint32_t *items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        u32_list_push(list, items[i]);
}

static int compare_singles(const void *left, const void *right)
{
    const uint32_t *a = left, *b = right;
    return (*a > *b) - (*a < *b);
}

static int compare_pairs(const void *left, const void *right)
{
    const uint32_t *a = left, *b = right;
    return *a != *b ? compare_singles(a, b) : compare_singles(a + 1, b + 1);
}

void u32_list_sort_unique(struct u32_list *list, size_t width)
{
    if (list->count <= width)
        return;
    size_t bytes = width * sizeof *list->items, kept = width;
    qsort(list->items, list->count / width, bytes, width == 1 ? compare_singles : compare_pairs);
    for (size_t i = width; i < list->count; i += width) {
        if (memcmp(list->items + i, list->items + kept - width, bytes) != 0) {
            memmove(list->items + kept, list->items + i, bytes);
            kept += width;
        }
    }
    list->count = kept;
}

void u32_list_deinit(struct u32_list *list)
{
    free(list->items);
    *list = (struct u32_list){};
}

void predecessors_init(struct predecessors *predecessors, size_t node_count)
{
    *predecessors = (struct predecessors){.latest = memory_alloc(node_count, sizeof *predecessors->latest)};
}

void predecessors_add(struct predecessors *predecessors, uint32_t source, uint32_t target)
{
    u32_list_push(&predecessors->links, source);
    u32_list_push(&predecessors->links, predecessors->latest[target]);
    predecessors->latest[target] = predecessors->links.count - 1;
}

bool predecessors_pop(struct predecessors *predecessors, uint32_t target, uint32_t *source)
{
    uint32_t link = predecessors->latest[target];
    if (!link)
        return false;
    *source = predecessors->links.items[link - 1];
    predecessors->latest[target] = predecessors->links.items[link];
    return true;
}

void predecessors_deinit(struct predecessors *predecessors)
{
    free(predecessors->latest);
    u32_list_deinit(&predecessors->links);
}
