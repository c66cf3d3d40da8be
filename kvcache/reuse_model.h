/* A survival model of the time until a conversation's next turn, fitted online.
 *
 * Finished requests are classified by how they ended and by their conversation's earlier inter-arrival times.
 * For each class and idle time the model gives a page's hit density: its expected hits per second of
 * residence, if it is evicted at the optimal time (the Gittins index). Agents rewrite their history when it
 * reaches their own length limit, so the model also learns at which lengths tool calls have no next turn. */
#ifndef TOKAMAK_KVCACHE_REUSE_MODEL_H
#define TOKAMAK_KVCACHE_REUSE_MODEL_H

#include <stdint.h>

enum reuse_kind : uint8_t { REUSE_FIRST_TURN, REUSE_REPEAT_TURN, REUSE_TOOL_CALL, REUSE_KINDS };

enum {
    REUSE_INTERVAL_BUCKETS =
        18,          /* inter-arrival buckets, in half octaves like ages; 0: no interval seen yet */
    REUSE_AGES = 28, /* up to three hours */
    REUSE_LENGTH_BUCKETS = 256, /* in 32nds of an octave, from 2,048 tokens on */
};

struct reuse_class {
    enum reuse_kind kind;
    uint8_t interval_bucket, length;
};

struct reuse_counts {
    float reuses[REUSE_AGES];   /* intervals that ended at this age */
    float observed[REUSE_AGES]; /* those, and open intervals that have this age now */
    float seconds[REUSE_AGES];  /* that the observed ones spent at this age */
};

struct reuse_sample {
    struct reuse_counts counts[REUSE_KINDS][REUSE_INTERVAL_BUCKETS];
    /* For tool calls: how many had a next turn, and how many the model expected by now. */
    float reuses_at_length[REUSE_LENGTH_BUCKETS], expected_at_length[REUSE_LENGTH_BUCKETS];
};

struct reuse_model {
    float hit_density[REUSE_KINDS][REUSE_INTERVAL_BUCKETS][REUSE_AGES];
    float tool_call_cdf[REUSE_INTERVAL_BUCKETS][REUSE_AGES]; /* fraction reused by the start of each age */
    float length_factor[REUSE_LENGTH_BUCKETS];
};

/* The bucket, at least 1, of a conversation with this typical inter-arrival time. */
uint8_t reuse_get_interval_bucket(float interval_seconds);
uint8_t reuse_get_length_bucket(uint32_t tokens);

/* Adds a request that ended `seconds` ago. `interval_seconds` is negative if its next turn has not come. A
 * sample starts as all zeros. */
void reuse_add_observation(struct reuse_sample *sample, const struct reuse_model *model,
                           struct reuse_class class, float seconds, float interval_seconds);
/* An empty sample gives the prior, which ranks tool calls above repeat turns, and those above first turns. */
void reuse_fit_model(struct reuse_model *model, const struct reuse_sample *sample);
/* In hits per second. */
float reuse_get_hit_density(const struct reuse_model *model, struct reuse_class class, float idle_seconds);

#endif
