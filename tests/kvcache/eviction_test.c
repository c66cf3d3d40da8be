/* The policy against LRU and the optimum, on traces that bench/eviction.c also replays. */
#include <criterion/criterion.h>

#include "tests/support/traffic.h"

static struct eviction_result replay_trace(enum traffic_kind kind, double pool_fraction)
{
    struct traffic traffic = traffic_generate(kind, 500, 3600);
    struct eviction_result result = traffic_replay(&traffic, pool_fraction);
    traffic_deinit(&traffic);
    cr_assert(result.optimum <= result.tokamak && result.optimum <= result.lru);
    return result;
}

Test(eviction, agents_cost_within_1_3_times_the_optimum)
{
    struct eviction_result result = replay_trace(TRAFFIC_AGENTS, 1.0 / 3);
    cr_assert_leq((double)result.tokamak, 1.3 * (double)result.optimum, "%lu against %lu", result.tokamak,
                  result.optimum);
    cr_assert_gt((double)result.lru, 2 * (double)result.optimum,
                 "LRU must recompute over twice the optimum for the trace to discriminate");
}

Test(eviction, chat_costs_no_more_than_under_lru)
{
    struct eviction_result result = replay_trace(TRAFFIC_CHAT, 1.0 / 3);
    cr_assert_leq(result.tokamak, result.lru);
}

/* No policy can be expected to beat LRU here, so only chance separates the two. */
Test(eviction, memoryless_chat_ties_with_lru)
{
    struct eviction_result result = replay_trace(TRAFFIC_MEMORYLESS_CHAT, 1.0 / 3);
    cr_assert_float_eq((double)result.tokamak / (double)result.lru, 1, 0.01);
}

Test(eviction, optimum_recomputes_nothing_when_the_pool_holds_the_working_set_and_one_request)
{
    cr_assert_eq(replay_trace(TRAFFIC_CHAT, 1.05).optimum, 0);
}
