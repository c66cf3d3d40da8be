/* A list in LRU order, each entry of which holds a reference. A grammar that is in use is never evicted: that
 * would free nothing, and the next request would compile a second copy. References are only handed out under
 * the lock, so a count of 1 seen under it cannot rise. */
#include "text/grammar/cache.h"

#include "text/grammar/compiled.h"
#include "text/grammar/key.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <xxhash.h>

enum { MAX_IDLE_ENTRIES = 1024 }; /* keeps the linear search short */

struct cache_entry {
    TAILQ_ENTRY(cache_entry) link;
    uint64_t hash;
    struct str key;
    struct grammar *grammar;
    size_t size_bytes;
};

struct grammar_cache {
    pthread_mutex_t lock;
    struct grammar_cache_limits limits;
    TAILQ_HEAD(, cache_entry) entries; /* the most recently used first */
};

struct grammar_cache *grammar_cache_create(struct grammar_cache_limits limits)
{
    struct grammar_cache *cache = memory_alloc(1, sizeof *cache);
    *cache = (struct grammar_cache){.lock = PTHREAD_MUTEX_INITIALIZER, .limits = limits};
    TAILQ_INIT(&cache->entries);
    return cache;
}

static void remove_entry(struct grammar_cache *cache, struct cache_entry *entry)
{
    TAILQ_REMOVE(&cache->entries, entry, link);
    grammar_release(entry->grammar);
    free((void *)entry->key.data);
    free(entry);
}

void grammar_cache_destroy(struct grammar_cache *cache)
{
    if (!cache)
        return;
    for (struct cache_entry *entry = TAILQ_FIRST(&cache->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        remove_entry(cache, entry);
    }
    free(cache);
}

/* Many parts share one root, so each address is serialized once. */
static void append_schema(struct buf *key, struct intern_table *addresses, const struct json *schema)
{
    size_t previous_count = addresses->count;
    uint32_t id = intern_add(addresses, &(uintptr_t){(uintptr_t)schema}, sizeof(uintptr_t));
    key_append_integer(key, id);
    if (id == previous_count)
        key_append_json(key, schema);
}

void grammar_cache_write_key(const struct grammar_builder *builder, const struct grammar_part *root,
                             struct buf *key)
{
    struct intern_table addresses = {};
    key_append_integer(key, root->index);
    key_append_text(key, str_from(builder->token_budget.open));
    key_append_text(key, str_from(builder->token_budget.close));
    key_append_integer(key, builder->token_budget.starts_open);
    key_append_integer(key, builder->token_budget.max_tokens);
    for (size_t i = 0; i < builder->part_count; i++) {
        const struct grammar_part *part = builder->parts[i];
        uint64_t integers[] = {part->kind,       part->min_count,      part->max_count,
                               part->is_lenient, part->is_string_only, part->child_count};
        for (size_t j = 0; j < sizeof integers / sizeof *integers; j++)
            key_append_integer(key, integers[j]);
        for (size_t j = 0; j < part->child_count; j++)
            key_append_integer(key, part->children[j]->index);
        key_append_text(key, part->text);
        append_schema(key, &addresses, part->schema);
        append_schema(key, &addresses, part->root);
    }
    intern_deinit(&addresses);
}

static struct grammar *find_locked(struct grammar_cache *cache, struct str key, uint64_t hash)
{
    struct cache_entry *entry;
    TAILQ_FOREACH(entry, &cache->entries, link)
    {
        if (entry->hash == hash && str_equal(entry->key, key)) {
            TAILQ_REMOVE(&cache->entries, entry, link);
            TAILQ_INSERT_HEAD(&cache->entries, entry, link);
            return grammar_retain(entry->grammar);
        }
    }
    return nullptr;
}

struct grammar *grammar_cache_find(struct grammar_cache *cache, struct str key)
{
    uint64_t hash = XXH3_64bits(key.data, key.size);
    pthread_mutex_lock(&cache->lock);
    struct grammar *grammar = find_locked(cache, key, hash);
    pthread_mutex_unlock(&cache->lock);
    return grammar;
}

/* Evicts the idle entries beyond the limits, and returns the size of those in use. */
static size_t evict_idle_entries(struct grammar_cache *cache)
{
    size_t used_bytes = 0, idle_bytes = 0, idle_count = 0;
    for (struct cache_entry *entry = TAILQ_FIRST(&cache->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (atomic_load(&entry->grammar->ref_count) > 1) {
            used_bytes += entry->size_bytes;
        } else if (idle_count < MAX_IDLE_ENTRIES &&
                   idle_bytes + entry->size_bytes <= cache->limits.idle_bytes) {
            idle_bytes += entry->size_bytes;
            idle_count++;
        } else {
            remove_entry(cache, entry);
        }
    }
    return used_bytes;
}

static void insert_locked(struct grammar_cache *cache, struct str key, uint64_t hash, struct grammar *grammar)
{
    size_t size_bytes =
        sizeof(struct cache_entry) + sizeof *grammar + key.size + pda_get_size_bytes(&grammar->pda);
    size_t used_bytes = evict_idle_entries(cache);
    grammar->is_over_budget =
        size_bytes > cache->limits.small_grammar_bytes && used_bytes + size_bytes > cache->limits.used_bytes;
    if (grammar->is_over_budget)
        return;
    struct cache_entry *entry = memory_alloc(1, sizeof *entry);
    *entry = (struct cache_entry){.hash = hash,
                                  .key = {str_copy(key), key.size},
                                  .grammar = grammar_retain(grammar),
                                  .size_bytes = size_bytes};
    TAILQ_INSERT_HEAD(&cache->entries, entry, link);
}

struct grammar *grammar_cache_insert(struct grammar_cache *cache, struct str key, struct grammar *grammar)
{
    uint64_t hash = XXH3_64bits(key.data, key.size);
    pthread_mutex_lock(&cache->lock);
    struct grammar *existing = find_locked(cache, key, hash);
    if (!existing)
        insert_locked(cache, key, hash, grammar);
    pthread_mutex_unlock(&cache->lock);
    if (!existing)
        return grammar;
    grammar_release(grammar);
    return existing;
}
