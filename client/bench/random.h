/* A seeded RNG for workloads, identical on every machine. The state is any 64-bit value. */
#ifndef TOKAMAK_CLIENT_BENCH_RANDOM_H
#define TOKAMAK_CLIENT_BENCH_RANDOM_H

#include <stdint.h>

/* An independent state for each (seed, index). */
uint64_t random_init_state(uint64_t seed, uint64_t index);
/* From 0 to bound - 1. */
uint32_t random_draw_below(uint64_t *state, uint32_t bound);
/* Uniform on the open interval (0, 1). */
double random_draw_uniform(uint64_t *state);
/* From the gamma distribution with mean 1 and this shape: 1 is exponential, infinity is always 1. */
double random_draw_gamma(uint64_t *state, double shape);

#endif
