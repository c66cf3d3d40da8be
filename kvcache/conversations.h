/* Recognises a request as the next turn of an earlier one, and scores evictable pages.
 *
 * Each request is a turn, with a non-zero id. Only the latest turns are tracked, even after their pages are
 * evicted; calls with older ids are harmless. Turns are matched by hash alone, which is safe because the
 * result only affects eviction order. Time is an argument, in seconds. */
#ifndef TOKAMAK_KVCACHE_CONVERSATIONS_H
#define TOKAMAK_KVCACHE_CONVERSATIONS_H

#include <stdint.h>

#include "kvcache/page_key.h"

struct conversations;

struct conversations *conversations_create(uint64_t seed);
void conversations_destroy(struct conversations *conversations);

/* Returns the new turn's id. It continues the latest turn whose prompt is a prefix of its own or, failing
 * that, that had the same `key`. */
uint64_t conversations_add_turn(struct conversations *conversations, const int32_t *prompt, uint32_t count,
                                const struct page_extra_keys *extra_keys, struct str key, double now);
/* The turn has matched its prefix. Any other pages of the previous turn are superseded. */
void conversations_start_turn(struct conversations *conversations, uint64_t turn_id);
/* The turn has ended with `tokens` tokens of prompt and output. Its conversation's inter-arrival time starts.
 */
void conversations_finish_turn(struct conversations *conversations, uint64_t turn_id, uint32_t tokens,
                               double now);
void conversations_expect_tool_result(struct conversations *conversations, uint64_t turn_id);

/* The eviction score, in expected hits per second, of a page that `turn_id` released `idle_seconds` ago.
 * `reused`: the page has been a cache hit before. */
float conversations_get_hit_density(const struct conversations *conversations, uint64_t turn_id, bool reused,
                                    float idle_seconds);

#endif
