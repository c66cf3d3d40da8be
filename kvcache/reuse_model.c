/* Each class has a hazard rate for each age. With few observations it is shrunk towards the rate of its kind,
 * and that towards a prior, so the model is usable from the first request and follows the traffic after a few
 * dozen. */
#include "kvcache/reuse_model.h"

#include <math.h>

/* The prior's hazard is strength / (age + PRIOR_SECONDS). */
static const float PRIOR_STRENGTH[REUSE_KINDS] = {0.1F, 0.5F, 1.0F};
static const float PRIOR_SECONDS = 10;
/* Pseudo-counts, in intervals: the prior's weight in a kind's estimate, and a kind's weight in a bucket's. */
static const float PRIOR_WEIGHT = 8, KIND_WEIGHT = 16;
/* While less than this fraction of first turns is reused, they count as one-off requests and rank below every
 * conversation that has been idle for less than a minute (age GRACE_AGES), even if it is overdue. */
static const float ONE_OFF_FRACTION = 0.25F;
static const float ONE_OFF_WEIGHT = 32; /* one-offs assumed before any request is seen */
enum { GRACE_AGES = 12 };
/* How many reuses are assumed at each length before any is seen. */
static const float LENGTH_WEIGHT = 2;
enum { MIN_LENGTH_TOKENS = 2048 };

/* 2^(age / 2) - 1 seconds. */
static float get_age_start(int age)
{
    return (float)(1U << (age / 2)) * (age % 2 ? (float)M_SQRT2 : 1) - 1;
}

static float get_age_width(int age)
{
    return get_age_start(age + 1) - get_age_start(age);
}

/* The inverse of get_age_start, with a fraction. */
static float seconds_to_age(float seconds)
{
    float age = seconds > 0 ? 2 * log2f(1 + seconds) : 0;
    return age < REUSE_AGES - 1 ? age : REUSE_AGES - 1;
}

uint8_t reuse_get_interval_bucket(float interval_seconds)
{
    int bucket = 1 + (int)seconds_to_age(interval_seconds);
    return (uint8_t)(bucket < REUSE_INTERVAL_BUCKETS ? bucket : REUSE_INTERVAL_BUCKETS - 1);
}

uint8_t reuse_get_length_bucket(uint32_t tokens)
{
    float length = tokens > MIN_LENGTH_TOKENS ? 32 * log2f((float)tokens / MIN_LENGTH_TOKENS) : 0;
    return (uint8_t)fminf(length, REUSE_LENGTH_BUCKETS - 1);
}

void reuse_add_observation(struct reuse_sample *sample, const struct reuse_model *model,
                           struct reuse_class class, float seconds, float interval_seconds)
{
    struct reuse_counts *counts = &sample->counts[class.kind][class.interval_bucket];
    float reuses = interval_seconds >= 0 ? 1 : 0,
          observed_seconds = interval_seconds >= 0 ? interval_seconds : seconds;
    int age = (int)seconds_to_age(observed_seconds);
    counts->reuses[age] += reuses;
    counts->observed[age] += 1;
    counts->seconds[age] += observed_seconds - get_age_start(age);
    if (class.kind != REUSE_TOOL_CALL)
        return;
    sample->reuses_at_length[class.length] += reuses;
    sample->expected_at_length[class.length] +=
        model->tool_call_cdf[class.interval_bucket][(int)seconds_to_age(seconds)];
}

static void fit_hazards(const struct reuse_counts *counts, const float *expected, float weight,
                        float *hazards)
{
    float survivors = 0;
    for (int age = REUSE_AGES - 1; age >= 0; age--) {
        float width = get_age_width(age);
        hazards[age] = (counts->reuses[age] + weight * width * expected[age]) /
                       (counts->seconds[age] + (survivors + weight) * width);
        survivors += counts->observed[age];
    }
}

/* A chi-squared test, at three standard deviations. Where earlier intervals do not predict the next, as with
 * human users, ranking by them would only add noise. */
static bool has_bucket_effect(const struct reuse_counts *buckets, const float *pooled_hazards)
{
    float chi_squared = 0, degrees_of_freedom = 0;
    for (const struct reuse_counts *counts = buckets; counts < buckets + REUSE_INTERVAL_BUCKETS; counts++) {
        float survivors = 0;
        for (int age = REUSE_AGES - 1; age >= 0; age--) {
            float expected = pooled_hazards[age] * (counts->seconds[age] + survivors * get_age_width(age));
            survivors += counts->observed[age];
            if (expected < 1)
                continue;
            chi_squared += (counts->reuses[age] - expected) * (counts->reuses[age] - expected) / expected;
            degrees_of_freedom++;
        }
    }
    return chi_squared > degrees_of_freedom + 3 * sqrtf(2 * degrees_of_freedom);
}

static void fit_hit_density(const float *hazards, float *hit_density)
{
    float probability[REUSE_AGES], held_seconds[REUSE_AGES];
    for (int age = 0; age < REUSE_AGES; age++) {
        probability[age] = -expm1f(-hazards[age] * get_age_width(age));
        held_seconds[age] = probability[age] / hazards[age];
    }
    for (int from = 0; from < REUSE_AGES; from++) {
        float survival = 1, hits = 0, seconds = 0;
        hit_density[from] = 0;
        for (int age = from; age < REUSE_AGES; age++) {
            hits += survival * probability[age];
            seconds += survival * held_seconds[age];
            survival *= 1 - probability[age];
            if (hits > hit_density[from] * seconds)
                hit_density[from] = hits / seconds;
        }
    }
}

static void fit_reuse_cdf(const float *hazards, float *cdf)
{
    float exposure = 0;
    for (int age = 0; age < REUSE_AGES; age++) {
        cdf[age] = -expm1f(-exposure);
        exposure += hazards[age] * get_age_width(age);
    }
}

/* Squared, because a call that may have no next turn also holds its pages for longer. */
static void fit_lengths(struct reuse_model *model, const struct reuse_sample *sample)
{
    for (int length = 0; length < REUSE_LENGTH_BUCKETS; length++) {
        float ratio = (sample->reuses_at_length[length] + LENGTH_WEIGHT) /
                      (sample->expected_at_length[length] + LENGTH_WEIGHT);
        model->length_factor[length] = ratio < 1 ? ratio * ratio : 1;
    }
}

static struct reuse_counts merge_buckets(const struct reuse_counts *buckets)
{
    struct reuse_counts all = {};
    for (int bucket = 0; bucket < REUSE_INTERVAL_BUCKETS; bucket++) {
        for (int age = 0; age < REUSE_AGES; age++) {
            all.reuses[age] += buckets[bucket].reuses[age];
            all.observed[age] += buckets[bucket].observed[age];
            all.seconds[age] += buckets[bucket].seconds[age];
        }
    }
    return all;
}

static void boost_above_one_offs(struct reuse_model *model, const struct reuse_counts *first)
{
    float reuses = 0, observed = ONE_OFF_WEIGHT, max_density = 0;
    for (int age = 0; age < REUSE_AGES; age++) {
        reuses += first->reuses[age];
        observed += first->observed[age];
        max_density = fmaxf(max_density, model->hit_density[REUSE_FIRST_TURN][0][age]);
    }
    if (reuses >= ONE_OFF_FRACTION * observed)
        return;
    for (int kind = REUSE_REPEAT_TURN; kind < REUSE_KINDS; kind++)
        for (int bucket = 0; bucket < REUSE_INTERVAL_BUCKETS; bucket++)
            for (int age = 0; age <= GRACE_AGES; age++)
                model->hit_density[kind][bucket][age] += max_density;
}

void reuse_fit_model(struct reuse_model *model, const struct reuse_sample *sample)
{
    for (int kind = 0; kind < REUSE_KINDS; kind++) {
        float prior[REUSE_AGES], kind_hazards[REUSE_AGES], bucket_hazards[REUSE_AGES];
        for (int age = 0; age < REUSE_AGES; age++)
            prior[age] = PRIOR_STRENGTH[kind] / (get_age_start(age) + PRIOR_SECONDS);
        struct reuse_counts all = merge_buckets(sample->counts[kind]);
        fit_hazards(&all, prior, PRIOR_WEIGHT, kind_hazards);
        bool by_bucket = kind == REUSE_TOOL_CALL || has_bucket_effect(sample->counts[kind], kind_hazards);
        for (int bucket = 0; bucket < (kind == REUSE_FIRST_TURN ? 1 : REUSE_INTERVAL_BUCKETS); bucket++) {
            if (by_bucket)
                fit_hazards(&sample->counts[kind][bucket], kind_hazards, KIND_WEIGHT, bucket_hazards);
            fit_hit_density(by_bucket ? bucket_hazards : kind_hazards, model->hit_density[kind][bucket]);
            if (kind == REUSE_TOOL_CALL)
                fit_reuse_cdf(by_bucket ? bucket_hazards : kind_hazards, model->tool_call_cdf[bucket]);
        }
    }
    fit_lengths(model, sample);
    boost_above_one_offs(model, &sample->counts[REUSE_FIRST_TURN][0]);
}

float reuse_get_hit_density(const struct reuse_model *model, struct reuse_class class, float idle_seconds)
{
    const float *hit_density = model->hit_density[class.kind][class.interval_bucket];
    float factor = class.kind == REUSE_TOOL_CALL ? model->length_factor[class.length] : 1;
    float age = seconds_to_age(idle_seconds);
    int age_index = (int)age;
    if (age_index == REUSE_AGES - 1)
        return factor * hit_density[age_index] * get_age_start(age_index) / idle_seconds;
    return factor * (hit_density[age_index] +
                     (hit_density[age_index + 1] - hit_density[age_index]) * (age - (float)age_index));
}
