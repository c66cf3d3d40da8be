/* Each sequence has a table from an n-gram's hash to its latest end position. A later n-gram overwrites the
 * entry, so the table's size is fixed and a token costs one write for each length. Matches are verified
 * against the tokens. */
#include "scheduler/ngram.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { ENTRIES_PER_NGRAM = 8, MIN_TABLE_BITS = 10, MAX_TABLE_BITS = 18 };
/* A long prompt is indexed over several calls, so that it delays no step by much. */
enum { MAX_INDEXED_PER_CALL = 8192 };

struct ngram_index {
    uint32_t min_length, max_length;
    uint32_t table_bits;
    uint32_t next_end; /* of the n-grams to index next */
    uint32_t ends[];   /* 0: none */
};

static void *open_index(const struct drafter *drafter, uint32_t max_count)
{
    const struct ngram_drafter *settings = (const struct ngram_drafter *)drafter;
    uint64_t entry_count =
        (uint64_t)ENTRIES_PER_NGRAM * max_count * (settings->max_length - settings->min_length + 1);
    uint32_t bits = MIN_TABLE_BITS;
    while (bits < MAX_TABLE_BITS && (1U << bits) < entry_count)
        bits++;
    struct ngram_index *index = memory_alloc(1, sizeof *index + (sizeof *index->ends << bits));
    index->min_length = settings->min_length;
    index->max_length = settings->max_length;
    index->table_bits = bits;
    return index;
}

/* Hashes run backwards from an n-gram's end, so that each length extends the one before. */
static uint64_t extend_hash(uint64_t hash, int32_t token)
{
    return ((hash ^ (hash >> 32)) + (uint32_t)token + 1) * 0x9e3779b97f4a7c15;
}

static uint32_t *get_entry(struct ngram_index *index, uint64_t hash)
{
    return &index->ends[hash >> (64 - index->table_bits)];
}

/* Indexes only n-grams that some token follows. */
static void index_new_tokens(struct ngram_index *index, const int32_t *tokens, uint32_t count)
{
    for (uint32_t done = 0; index->next_end < count && done < MAX_INDEXED_PER_CALL; done++) {
        uint32_t end = index->next_end++;
        uint64_t hash = 0;
        for (uint32_t length = 1; length <= index->max_length && length <= end; length++) {
            hash = extend_hash(hash, tokens[end - length]);
            if (length >= index->min_length)
                *get_entry(index, hash) = end;
        }
    }
}

/* The end position of an earlier occurrence of the sequence's suffix, or 0. */
static uint32_t find_suffix(struct ngram_index *index, const int32_t *tokens, uint32_t count)
{
    uint32_t found = 0;
    uint64_t hash = 0;
    for (uint32_t length = 1; length <= index->max_length && length <= count; length++) {
        hash = extend_hash(hash, tokens[count - length]);
        uint32_t end = length >= index->min_length ? *get_entry(index, hash) : 0;
        if (end >= length &&
            memcmp(tokens + end - length, tokens + count - length, length * sizeof *tokens) == 0)
            found = end;
    }
    return found;
}

static uint32_t propose_drafts(void *state, const int32_t *tokens, uint32_t count, int32_t *drafts,
                               uint32_t limit)
{
    index_new_tokens(state, tokens, count);
    uint32_t from = find_suffix(state, tokens, count);
    if (!from)
        return 0;
    /* A copy that reaches the sequence's end wraps around. */
    for (uint32_t i = 0; i < limit; i++)
        drafts[i] = tokens[from + i % (count - from)];
    return limit;
}

struct ngram_drafter ngram_make_drafter(uint32_t min_length, uint32_t max_length)
{
    return (struct ngram_drafter){{open_index, propose_drafts, free}, min_length, max_length};
}
