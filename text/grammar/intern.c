/* Open addressing, at most half full. */
#include "text/grammar/intern.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static void grow_slots(struct intern_table *table)
{
    free(table->slots);
    table->slot_count = table->slot_count ? 2 * table->slot_count : 32;
    table->slots = memory_alloc(table->slot_count, sizeof *table->slots);
    for (size_t id = 0; id < table->count; id++) {
        size_t slot = table->entries[id].hash;
        while (table->slots[slot &= table->slot_count - 1])
            slot++;
        table->slots[slot] = id + 1;
    }
}

uint32_t intern_add(struct intern_table *table, const void *key, size_t size_bytes)
{
    if (2 * table->count >= table->slot_count)
        grow_slots(table);
    /* Clients choose the keys. An address differs from run to run, so they cannot choose the hashes. */
    uint32_t hash = (uint32_t)XXH3_64bits_withSeed(key, size_bytes, (uintptr_t)intern_add);
    size_t slot = hash;
    for (; table->slots[slot &= table->slot_count - 1]; slot++) {
        uint32_t id = table->slots[slot] - 1;
        if (table->entries[id].hash == hash &&
            str_equal(intern_get_text(table, id), (struct str){key, size_bytes}))
            return id;
    }
    struct u32_list *words = &table->words;
    size_t word_count = (size_bytes + 3) / 4;
    MEMORY_RESERVE(words->items, words->capacity, words->count + word_count + 1);
    if (size_bytes)
        memcpy(words->items + words->count, key, size_bytes);
    MEMORY_RESERVE(table->entries, table->capacity, table->count + 1);
    table->entries[table->count] = (struct intern_entry){words->count, size_bytes, hash, 0};
    words->count += word_count;
    table->slots[slot] = ++table->count;
    return table->count - 1;
}

uint32_t intern_add_list(struct intern_table *table, const struct u32_list *list)
{
    return intern_add(table, list->items, list->count * sizeof *list->items);
}

uint32_t *intern_get_or_add_value(struct intern_table *table, const void *key, size_t size_bytes)
{
    uint32_t id = intern_add(table, key, size_bytes);
    return &table->entries[id].value;
}

struct str intern_get_text(const struct intern_table *table, uint32_t id)
{
    const struct intern_entry *entry = &table->entries[id];
    return (struct str){(const char *)(table->words.items + entry->offset), entry->size};
}

const uint32_t *intern_get_words(const struct intern_table *table, uint32_t id, size_t *count)
{
    *count = table->entries[id].size / sizeof(uint32_t);
    return table->words.items + table->entries[id].offset;
}

struct u32_list intern_copy_words(const struct intern_table *table, uint32_t id)
{
    struct u32_list copy = {};
    size_t count;
    const uint32_t *words = intern_get_words(table, id, &count);
    u32_list_append(&copy, words, count);
    return copy;
}

void intern_deinit(struct intern_table *table)
{
    u32_list_deinit(&table->words);
    free(table->entries);
    free(table->slots);
    *table = (struct intern_table){};
}
