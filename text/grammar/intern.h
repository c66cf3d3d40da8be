/* An intern table: assigns ids from 0 to distinct byte strings in insertion order, and stores a value for
 * each. */
#ifndef TOKAMAK_TEXT_GRAMMAR_INTERN_H
#define TOKAMAK_TEXT_GRAMMAR_INTERN_H

#include "base/str.h"
#include "text/grammar/u32_list.h"

struct intern_entry {
    uint32_t offset, size, hash;
    uint32_t value; /* the caller's; 0 at first */
};

/* All zeros is an empty table. */
struct intern_table {
    struct u32_list words; /* the keys, each starting at a word */
    struct intern_entry *entries;
    size_t count, capacity;
    uint32_t *slots; /* an entry's id + 1, or 0 */
    size_t slot_count;
};

/* The key's id, which is the table's former count if the key is new. `key` must not lie in the table. */
uint32_t intern_add(struct intern_table *table, const void *key, size_t size_bytes);
uint32_t intern_add_list(struct intern_table *table, const struct u32_list *list);
/* These three return pointers that are valid until the next insertion. */
uint32_t *intern_get_or_add_value(struct intern_table *table, const void *key, size_t size_bytes);
struct str intern_get_text(const struct intern_table *table, uint32_t id);
const uint32_t *intern_get_words(const struct intern_table *table, uint32_t id, size_t *count);
/* A copy of a key made of words, which the caller releases. */
struct u32_list intern_copy_words(const struct intern_table *table, uint32_t id);
void intern_deinit(struct intern_table *table);

#endif
