/* Stop strings, matched a byte at a time by the Knuth-Morris-Pratt automaton.
 *
 * Between calls, `pending` is exactly the longest suffix of the text that is a prefix of a stop string.
 * Matching at each byte, not each fragment, makes the result independent of how the text was split. */
#include "text/output/stop.h"

#include "base/memory.h"

#include <stdlib.h>

struct stop_string {
    char *text;
    size_t size;
    uint32_t *border; /* [i]: the longest proper prefix of text[0..i] that is also its suffix */
};

struct stop_table {
    struct stop_string *stops;
    size_t count;
    bool include_stop;
};

static uint32_t advance_match(const struct stop_string *stop, uint32_t matched, char byte)
{
    while (matched > 0 && stop->text[matched] != byte)
        matched = stop->border[matched - 1];
    return stop->text[matched] == byte ? matched + 1 : 0;
}

struct stop_table *stop_table_create(const struct str *stops, size_t count, bool include_stop)
{
    struct stop_table *table = memory_alloc(1, sizeof *table);
    *table = (struct stop_table){memory_alloc(count, sizeof *table->stops), count, include_stop};
    for (size_t i = 0; i < count; i++) {
        struct stop_string *stop = &table->stops[i];
        stop->text = str_copy(stops[i]);
        stop->size = stops[i].size;
        stop->border = memory_alloc(stop->size, sizeof *stop->border);
        for (size_t at = 1; at < stop->size; at++)
            stop->border[at] = advance_match(stop, stop->border[at - 1], stop->text[at]);
    }
    return table;
}

void stop_table_destroy(struct stop_table *table)
{
    if (!table)
        return;
    for (size_t i = 0; i < table->count; i++) {
        free(table->stops[i].text);
        free(table->stops[i].border);
    }
    free(table->stops);
    free(table);
}

bool stop_table_has_substring(const struct stop_table *table, struct str text)
{
    for (size_t i = 0; i < table->count; i++)
        if (str_find((struct str){table->stops[i].text, table->stops[i].size}, text) >= 0)
            return true;
    return false;
}

void stop_matcher_init(struct stop_matcher *matcher, const struct stop_table *table)
{
    *matcher = (struct stop_matcher){.table = table, .match = -1, .is_armed = true};
    matcher->matched_sizes = table ? memory_alloc(table->count, sizeof *matcher->matched_sizes) : nullptr;
}

void stop_matcher_deinit(struct stop_matcher *matcher)
{
    free(matcher->matched_sizes);
    buf_deinit(&matcher->pending);
    buf_deinit(&matcher->is_hidden);
}

/* The longest string that this byte completes, or -1. */
static int feed_byte(struct stop_matcher *matcher, char byte)
{
    const struct stop_table *table = matcher->table;
    int completed = -1;
    for (size_t i = 0; i < table->count; i++) {
        const struct stop_string *stop = &table->stops[i];
        if (stop->size == 0)
            continue;
        matcher->matched_sizes[i] = advance_match(stop, matcher->matched_sizes[i], byte);
        if (matcher->matched_sizes[i] < stop->size)
            continue;
        matcher->matched_sizes[i] = stop->border[stop->size - 1];
        if (completed < 0 || stop->size > table->stops[completed].size)
            completed = (int)i;
    }
    return completed;
}

/* Removes the first `size` pending bytes and appends those that are not hidden. */
static void release_prefix(struct stop_matcher *matcher, size_t size, struct buf *released)
{
    if (size == 0)
        return;
    for (size_t i = 0; i < size; i++)
        if (!matcher->is_hidden.data[i])
            buf_push(released, matcher->pending.data[i]);
    buf_consume(&matcher->pending, size);
    buf_consume(&matcher->is_hidden, size);
}

int stop_matcher_feed(struct stop_matcher *matcher, struct str text, bool is_hidden, struct buf *released)
{
    const struct stop_table *table = matcher->table;
    struct buf *pending = &matcher->pending;
    for (size_t at = 0; at < text.size && matcher->match < 0; at++) {
        buf_push(pending, text.data[at]);
        buf_push(&matcher->is_hidden, (char)is_hidden);
        int completed = feed_byte(matcher, text.data[at]);
        if (completed < 0 || !matcher->is_armed)
            continue;
        matcher->match = completed;
        release_prefix(matcher, pending->size - table->stops[completed].size, released);
        buf_append(released, table->include_stop ? buf_str(pending) : STR(""));
        buf_truncate(pending, 0);
    }
    size_t suffix_size = 0;
    for (size_t i = 0; i < table->count; i++)
        if (matcher->matched_sizes[i] > suffix_size)
            suffix_size = matcher->matched_sizes[i];
    if (matcher->match < 0)
        release_prefix(matcher, pending->size - suffix_size, released);
    return matcher->match;
}

void stop_matcher_flush(struct stop_matcher *matcher, struct buf *released)
{
    release_prefix(matcher, matcher->pending.size, released);
    for (size_t i = 0; i < matcher->table->count; i++)
        matcher->matched_sizes[i] = 0;
}
