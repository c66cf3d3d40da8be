/* Seeded traffic for evaluating eviction, and its replay through the real cache, through LRU and through
 * Bélády's rule, which knows the future. Each request is served the moment it arrives, so all three see the
 * same trace. */
#ifndef TOKAMAK_TESTS_SUPPORT_TRAFFIC_H
#define TOKAMAK_TESTS_SUPPORT_TRAFFIC_H

#include <stddef.h>
#include <stdint.h>

enum { TRAFFIC_PAGE_TOKENS = 64 };

enum traffic_kind {
    /* Tool loops, among one-off prompts. An agent's inter-arrival times are log-normal about a median of its
     * own, with a sigma of 0.3, 0.5 or 0.8: nine in ten are within a factor of 1.6, 2.3 or 3.7 of it. */
    TRAFFIC_STEADY_AGENTS,
    TRAFFIC_AGENTS,
    TRAFFIC_ERRATIC_AGENTS,
    TRAFFIC_CHAT,            /* human users: log-normal intervals, and many leave after one turn */
    TRAFFIC_MEMORYLESS_CHAT, /* exponential intervals and a fixed probability of leaving: the best case for
                                LRU */
};

/* Pages are identified by content: one of a few system prompts, then a conversation's own. */
struct traffic_request {
    double arrived_at;
    uint32_t system_first, system_pages;
    uint32_t own_first;
    uint32_t prompt_tokens, total_tokens;
    bool ends_in_tool_call;
};

struct traffic {
    struct traffic_request *requests; /* in order of time */
    size_t count, capacity;
    uint32_t page_id_count;
};

struct eviction_result {
    uint32_t working_set_pages; /* the smallest cache that need never compute a page twice */
    uint32_t pool_pages;
    uint64_t new_tokens;            /* of prompts, that no cache could have had */
    uint64_t lru, tokamak, optimum; /* recomputed tokens */
};

struct traffic traffic_generate(enum traffic_kind kind, uint64_t seed, double seconds);
void traffic_deinit(struct traffic *traffic);
/* With a pool of `pool_fraction` of the working set. */
struct eviction_result traffic_replay(const struct traffic *traffic, double pool_fraction);

#endif
