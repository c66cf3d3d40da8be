/* The load client's arithmetic, on a clock that the test sets. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

#include "client/bench/runner.h"

Test(bench, inter_arrival_times_have_the_requested_mean_and_variance)
{
    enum { COUNT = 100001 };
    const double shapes[] = {0.25, 1, 4, INFINITY};
    for (int i = 0; i < 4; i++) {
        double *arrivals = runner_schedule_arrivals((struct bench_load){COUNT, 50, 0}, shapes[i], 7),
               variance = 0;
        for (int k = 1; k < COUNT; k++)
            variance += pow((arrivals[k] - arrivals[k - 1]) * 50 - 1, 2) / (COUNT - 1);
        cr_expect_float_eq(arrivals[COUNT - 1], 2000, 1e-6);
        /* At the burstiest shape the sample variance has a standard error of 1.6%. */
        cr_expect_float_eq(variance, 1 / shapes[i], 0.05 / shapes[i] + 1e-9, "shape %g: %g", shapes[i],
                           variance);
        free(arrivals);
    }
}

Test(bench, statistics_match_numpy_and_failures_count_against_goodput)
{
    struct bench_options options = {.goodput.count = 1, .limits_ms = {250, INFINITY, INFINITY, INFINITY}};
    struct bench_result result = {.load = {5, INFINITY, 0}, .seconds = 2};
    const double ttft_seconds[] = {0.4, 0.1, 1.3, 0.2};
    for (int i = 0; i < 4; i++) {
        struct api_stream stream = {.first_seconds = 50 + ttft_seconds[i],
                                    .last_seconds = 51 + ttft_seconds[i],
                                    .output_tokens = 11,
                                    .has_usage = true};
        result_add_response(&result, &options, &stream, 50, &(struct samples){(double[]){10, 30}, 2, 2});
    }
    result_add_failure(&result, "rejected");
    result_sort_samples(&result);

    struct buf text = {};
    struct error error;
    buf_push(&text, '{');
    result_write_json(&result, &options, &text);
    buf_push(&text, '}');
    struct json *json = json_parse(buf_str(&text), nullptr, &error);
    const struct {
        const char *key;
        double value;
    } expected[] = {{"completed", 4},         {"failed", 1},           {"output_throughput", 22},
                    {"mean_ttft_ms", 500},    {"median_ttft_ms", 300}, {"p99_ttft_ms", 1273},
                    {"mean_tpot_ms", 100},    {"median_itl_ms", 20},   {"std_itl_ms", 10},
                    {"median_e2el_ms", 1300}, {"request_goodput", 1},  {"goodput_attainment", 0.4}};
    for (size_t i = 0; i < sizeof expected / sizeof *expected; i++)
        cr_expect_float_eq(json_get(json, expected[i].key)->number, expected[i].value, 1e-6, "%s",
                           expected[i].key);
    json_free(json);
    buf_deinit(&text);
    result_deinit(&result);
}
