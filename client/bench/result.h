/* What one run measured, and its two written forms: a summary and JSON with `vllm bench serve`'s keys. */
#ifndef TOKAMAK_CLIENT_BENCH_RESULT_H
#define TOKAMAK_CLIENT_BENCH_RESULT_H

#include "client/api.h"
#include "client/bench.h"

struct bench_load {
    uint32_t conversation_count;
    double rate;              /* arrivals per second; may be infinite */
    uint32_t max_concurrency; /* 0: no limit */
};

struct samples {
    double *values;
    size_t count, capacity;
};

void samples_add(struct samples *samples, double value);
void samples_sort(struct samples *samples);

enum { RESULT_MAX_CAUSES = 8 };

/* Latencies and tokens are those of completed requests only. */
struct bench_result {
    struct bench_load load;
    uint64_t completed, failed, good;
    uint64_t unfinished; /* in flight at Ctrl-C */
    uint64_t input_tokens, output_tokens, cached_tokens;
    uint64_t missing_usage;    /* completed without usage: events were counted as tokens */
    uint64_t single_event;     /* several tokens in one event: TPOT is unknown */
    uint64_t repeated_prompts; /* first turns that this command had already sent */
    uint64_t cached_prompts;   /* first turns that the server reports as mostly cached, beyond the prefix */
    uint32_t peak_concurrency;
    double seconds, client_cpu_seconds;
    bool interrupted;
    struct samples latencies_ms[BENCH_METRIC_COUNT];
    struct failure_cause {
        char *message;
        uint64_t count;
    } causes[RESULT_MAX_CAUSES]; /* the last aggregates all further causes */
};

/* Records a complete response to a request that was due at `due_seconds`. */
void result_add_response(struct bench_result *result, const struct bench_options *options,
                         const struct api_stream *stream, double due_seconds, const struct samples *gaps_ms);
/* For the response to a conversation's first turn. */
void result_count_cached_prompt(struct bench_result *result, const struct bench_options *options,
                                const struct api_stream *stream);
void result_add_failure(struct bench_result *result, const char *cause);
/* Once, after the last request and before any of the calls below. */
void result_sort_samples(struct bench_result *result);
void result_deinit(struct bench_result *result);

/* The fraction of requests, failed ones included, that met the --goodput limits. */
double result_get_attainment(const struct bench_result *result);
void result_print(const struct bench_result *result, const struct bench_options *options);
/* Appends the members of an object. */
void result_write_json(const struct bench_result *result, const struct bench_options *options,
                       struct buf *out);

#endif
