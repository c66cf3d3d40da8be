/* SplitMix64, and Marsaglia and Tsang's method for gamma variates. */
#include "client/bench/random.h"

#include <math.h>

static uint64_t draw_bits(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

uint64_t random_init_state(uint64_t seed, uint64_t index)
{
    uint64_t state = draw_bits(&seed) ^ index;
    return draw_bits(&state);
}

uint32_t random_draw_below(uint64_t *state, uint32_t bound)
{
    return (uint32_t)((draw_bits(state) >> 32) * bound >> 32);
}

double random_draw_uniform(uint64_t *state)
{
    return ((double)(draw_bits(state) >> 12) + 0.5) * 0x1p-52;
}

static double draw_normal(uint64_t *state)
{
    double radius = sqrt(-2 * log(random_draw_uniform(state)));
    return radius * cos(2 * M_PI * random_draw_uniform(state));
}

double random_draw_gamma(uint64_t *state, double shape)
{
    if (isinf(shape))
        return 1;
    /* The method needs a shape of at least 1; a smaller one is reached from shape + 1. */
    double correction = shape < 1 ? pow(random_draw_uniform(state), 1 / shape) : 1;
    double d = (shape < 1 ? shape + 1 : shape) - 1.0 / 3;
    for (;;) {
        double x = draw_normal(state), v = pow(1 + x / sqrt(9 * d), 3);
        if (v > 0 && log(random_draw_uniform(state)) < x * x / 2 + d - d * v + d * log(v))
            return d * v * correction / shape;
    }
}
