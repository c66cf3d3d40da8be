/* Prompt tokens recomputed under LRU, under the cache's own policy and under Bélády's optimum.
 *
 *     build/bench/eviction [FIRST_SEED [SEEDS [POOL_FRACTION]]]
 *
 * The policy's constants were chosen on seeds below 100. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/traffic.h"

static const double TRACE_SECONDS = 3600;

int main(int argc, char **argv)
{
    static const char *const NAMES[] = {"steady agents", "agents", "erratic agents", "chat",
                                        "memoryless chat"};
    uint64_t first = argc > 1 ? strtoull(argv[1], nullptr, 10) : 7000;
    uint64_t seeds = argc > 2 ? strtoull(argv[2], nullptr, 10) : 5;
    double pool_fraction = argc > 3 ? strtod(argv[3], nullptr) : 1.0 / 3;
    puts("Millions of tokens; 'new' ones no cache could have had.");
    printf("%-16s %5s %6s %7s | %7s %7s %7s | %7s %7s | %s\n", "traffic", "seed", "pages", "new", "LRU",
           "tokamak", "optimum", "/LRU", "/opt", "/opt with new");
    for (int kind = 0; kind <= TRAFFIC_MEMORYLESS_CHAT; kind++) {
        for (uint64_t seed = first; seed < first + seeds; seed++) {
            struct traffic traffic = traffic_generate(kind, seed, TRACE_SECONDS);
            struct eviction_result result = traffic_replay(&traffic, pool_fraction);
            double new_tokens = (double)result.new_tokens / 1e6, lru = (double)result.lru / 1e6;
            double tokamak = (double)result.tokamak / 1e6, optimum = (double)result.optimum / 1e6;
            printf("%-16s %5llu %6u %7.2f | %7.2f %7.2f %7.2f | %7.3f %7.3f | %.3f\n", NAMES[kind],
                   (unsigned long long)seed, result.pool_pages, new_tokens, lru, tokamak, optimum,
                   tokamak / lru, tokamak / optimum, (new_tokens + tokamak) / (new_tokens + optimum));
            traffic_deinit(&traffic);
        }
    }
    return 0;
}
