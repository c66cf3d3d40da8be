/* A benchmark is one run, a run for each point of a curve, or the runs of a search for the highest passing
 * rate.
 */
#include "client/bench.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/file.h"
#include "client/bench/report.h"
#include "client/bench/runner.h"
#include "client/interrupt.h"

enum { DEFAULT_PROMPTS = 1000, CALIBRATION_PROMPTS = 64, MIN_SWEEP_PROMPTS = 20 };
/* A search that has doubled or halved its rate this often without crossing the limit stops. */
enum { MAX_DOUBLINGS = 8, MAX_HALVINGS = 5 };
constexpr double SWEEP_PRECISION = 1.05;

struct bench {
    const struct bench_options *options;
    struct bench_workload workload;
    struct bench_result runs[BENCH_MAX_RUNS];
    uint32_t run_count;
    const struct bench_result *summary_run; /* the last run, or the best of a search */
    double passed_rate,
        failed_rate; /* of a search: the highest that passed and the lowest that did not, or 0 */
};

static struct bench_load make_load(const struct bench *bench, double default_count, double rate,
                                   uint32_t max_concurrency)
{
    uint32_t count = bench->options->num_prompts;
    return (struct bench_load){count ? count : (uint32_t)fmin(default_count, BENCH_MAX_PROMPTS), rate,
                               max_concurrency};
}

static bool run_recorded(struct bench *bench, struct bench_load load, struct error *error)
{
    struct bench_result *result = &bench->runs[bench->run_count];
    if (!runner_run_load(&bench->workload, load, result, error))
        return false;
    bench->run_count++;
    bench->summary_run = result;
    result_print(result, bench->options);
    return true;
}

/* A run excluded from the results. Sets *rate to its requests, or conversations, per second. */
static bool run_unrecorded(struct bench *bench, struct bench_load load, double *rate, struct error *error)
{
    struct bench_result result;
    bool ok = runner_run_load(&bench->workload, load, &result, error) &&
              (result.completed || result.interrupted ||
               error_set(error, "every request failed: %s", result.causes[0].message));
    *rate = ok ? load.conversation_count / result.seconds : 0;
    result_deinit(&result);
    return ok;
}

static bool run_curve(struct bench *bench, struct error *error)
{
    const struct bench_options *options = bench->options;
    for (uint32_t i = 0; i < options->curve.count && !interrupt_is_requested(); i++) {
        uint32_t concurrency = options->curve_points[i];
        if (!run_recorded(bench,
                          make_load(bench, (double)concurrency * options->curve_rounds, options->request_rate,
                                    concurrency),
                          error))
            return false;
    }
    return true;
}

static void print_sweep_result(const struct bench *bench)
{
    double percent = 100 * bench->options->sweep_attainment;
    if (bench->passed_rate == 0)
        printf("\nAt no rate tried did %g%% of requests meet the limits.\n", percent);
    else
        printf("\nThe highest rate at which %g%% of requests met the limits: %.4g requests/s\n", percent,
               bench->passed_rate);
    if (bench->passed_rate > 0 && bench->failed_rate == 0)
        puts("No rate failed, so the server's limit was not reached: try more requests in a run.");
}

/* Doubles or halves the rate until the limit lies between two runs, then bisects. */
static bool run_sweep(struct bench *bench, struct error *error)
{
    const struct bench_options *options = bench->options;
    const struct bench_result *best = nullptr;
    double rate = options->request_rate;
    if (isinf(rate) &&
        !run_unrecorded(bench, make_load(bench, CALIBRATION_PROMPTS, rate, options->max_concurrency), &rate,
                        error))
        return false;
    while (bench->run_count < BENCH_MAX_RUNS && !interrupt_is_requested()) {
        double count = fmax(MIN_SWEEP_PROMPTS, rate * options->sweep_seconds);
        if (!run_recorded(bench, make_load(bench, count, rate, options->max_concurrency), error))
            return false;
        if (bench->summary_run->interrupted)
            break;
        if (result_get_attainment(bench->summary_run) >= options->sweep_attainment) {
            best = bench->summary_run;
            bench->passed_rate = rate;
        } else {
            bench->failed_rate = rate;
        }
        bool bracketed = bench->passed_rate > 0 && bench->failed_rate > 0;
        if (bracketed ? bench->failed_rate <= bench->passed_rate * SWEEP_PRECISION
                      : bench->run_count > (best ? MAX_DOUBLINGS : MAX_HALVINGS))
            break;
        rate = bracketed ? sqrt(bench->passed_rate * bench->failed_rate) : best ? rate * 2 : rate / 2;
    }
    if (best)
        bench->summary_run = best;
    print_sweep_result(bench);
    return true;
}

static bool run_all(struct bench *bench, struct error *error)
{
    const struct bench_options *options = bench->options;
    struct bench_load warmup = {options->num_warmups, INFINITY, options->max_concurrency};
    double rate;
    if (options->num_warmups && !run_unrecorded(bench, warmup, &rate, error))
        return false;
    if (options->sweep)
        return run_sweep(bench, error);
    if (options->curve.count)
        return run_curve(bench, error);
    return run_recorded(
        bench, make_load(bench, DEFAULT_PROMPTS, options->request_rate, options->max_concurrency), error);
}

static void write_string_member(struct buf *out, const char *key, const char *text)
{
    json_write_key(out, key);
    if (text)
        json_write_string(out, str_from(text));
    else
        buf_append(out, STR("null"));
}

static void write_json(const struct bench *bench, const char *date, struct buf *out)
{
    const struct bench_options *options = bench->options;
    buf_push(out, '{');
    for (uint32_t i = 0; i < options->metadata.count; i++) { /* first, so that the result's own keys win */
        struct str value = str_from(options->metadata.items[i]);
        json_write_comma(out);
        json_write_string(out, str_trim(str_split(&value, '=')));
        buf_push(out, ':');
        json_write_string(out, str_trim(value));
    }
    write_string_member(out, "date", date);
    write_string_member(out, "label", options->label);
    write_string_member(out, "model_id", bench->workload.api.model);
    write_string_member(out, "endpoint", options->endpoint);
    json_write_key(out, "burstiness");
    json_write_float(out, options->burstiness);
    result_write_json(bench->summary_run, options, out);
    if (options->sweep) {
        json_write_key(out, "max_goodput_rate");
        json_write_float(out, bench->passed_rate > 0 ? bench->passed_rate : NAN);
    }
    if (options->sweep || options->curve.count) {
        buf_append(out, STR(",\"runs\":["));
        for (uint32_t i = 0; i < bench->run_count; i++) {
            buf_printf(out, "%s%s{", i ? "," : "", options->append_result ? "" : "\n");
            result_write_json(&bench->runs[i], options, out);
            buf_push(out, '}');
        }
        buf_push(out, ']');
    }
    buf_append(out, STR("}\n"));
}

/* vLLM leaves out the last line's newline, so a file that it wrote needs one first. */
static bool append_line(const char *path, struct str line, struct error *error)
{
    FILE *file = fopen(path, "a+e");
    bool ok = file != nullptr;
    if (ok) {
        bool needs_newline = fseek(file, -1, SEEK_END) == 0 && fgetc(file) != '\n';
        (void)fseek(file, 0, SEEK_END); /* stdio requires a seek between reading and writing */
        ok = fprintf(file, "%s%.*s", needs_newline ? "\n" : "", STR_ARG(line)) >= 0;
        ok = fclose(file) == 0 && ok;
    }
    return ok || error_set(error, "cannot write %s: %s", path, strerror(errno));
}

static bool save_result(const struct bench_options *options, const char *date, struct str json,
                        struct error *error)
{
    struct buf path = {};
    if (options->result_dir && !str_starts_with(str_from(options->result_filename), STR("/")))
        buf_printf(&path, "%s/", options->result_dir);
    if (options->result_filename)
        buf_append(&path, str_from(options->result_filename));
    else
        buf_printf(&path, "bench-%s.json", date);
    bool ok =
        options->append_result ? append_line(path.data, json, error) : file_write(path.data, json, error);
    if (ok)
        printf("Saved %s\n", path.data);
    buf_deinit(&path);
    return ok;
}

static bool write_files(const struct bench *bench, struct error *error)
{
    const struct bench_options *options = bench->options;
    char date[32];
    struct tm parts;
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(nullptr)}, &parts));
    struct buf json = {};
    struct bench_report report = {};
    write_json(bench, date, &json);
    bool ok = !options->save_result || save_result(options, date, buf_str(&json), error);
    if (ok && options->report)
        ok = report_add_result(&report, buf_str(&json), bench->workload.api.model, error) &&
             report_write(&report, options->report, error);
    report_deinit(&report);
    buf_deinit(&json);
    return ok;
}

static bool report_saved_results(const struct bench_options *options, struct error *error)
{
    struct bench_report report = {};
    bool ok = true;
    for (uint32_t i = 0; ok && i < options->results.count; i++)
        ok = report_add_file(&report, options->results.items[i], error);
    ok = ok && report_write(&report, options->report, error);
    report_deinit(&report);
    return ok;
}

static bool check_any_completed(const struct bench *bench, struct error *error)
{
    for (uint32_t i = 0; i < bench->run_count; i++)
        if (bench->runs[i].completed)
            return true;
    return interrupt_is_requested() || error_set(error, "every request failed");
}

enum bench_status bench_run(const struct bench_options *options, struct error *error)
{
    if (options->results.count)
        return report_saved_results(options, error) ? BENCH_DONE : BENCH_FAILED;
    struct bench bench = {.options = options};
    bool ok = workload_init(&bench.workload, options, error) &&
              (!options->result_dir || file_create_directories(options->result_dir, error));
    if (ok) {
        interrupt_install_handler();
        ok = run_all(&bench, error) && (!bench.summary_run || write_files(&bench, error)) &&
             check_any_completed(&bench, error);
        interrupt_restore_default();
    }
    for (uint32_t i = 0; i < bench.run_count; i++)
        result_deinit(&bench.runs[i]);
    workload_deinit(&bench.workload);
    return !ok ? BENCH_FAILED : interrupt_is_requested() ? BENCH_INTERRUPTED : BENCH_DONE;
}
