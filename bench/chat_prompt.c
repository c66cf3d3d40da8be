/* The time from a chat request's JSON to its token ids, with and without tracking which text is the
 * request's.
 *
 *     chat_prompt MODEL_DIRECTORY [TEMPLATE_FILE]
 *
 * Each figure is the best of several runs, in CPU time. */
#include "base/clock.h"
#include "base/json.h"
#include "text/template.h"
#include "text/tokenizer.h"

#include <math.h>
#include <stdio.h>

enum { RUN_COUNT = 40 };

static const char SENTENCE[] = "The 3 quick foxes didn't jump over the lazy dog, as everybody had expected. ";

static const struct workload {
    const char *name;
    int message_count, sentence_count, tool_count;
} WORKLOADS[] = {
    {"one short message", 1, 1, 0},
    {"201 short messages", 201, 1, 0},
    {"30 tools, 41 messages", 41, 20, 30},
    {"one long message", 1, 6000, 0},
};

static struct json *build_body(const struct workload *workload, struct error *error)
{
    struct buf body = {};
    buf_append(&body, STR("{\"messages\": ["));
    for (int i = 0; i < workload->message_count; i++) {
        json_write_comma(&body);
        buf_printf(&body, "{\"role\": \"%s\", \"content\": \"", i % 2 ? "assistant" : "user");
        for (int sentence = 0; sentence < workload->sentence_count; sentence++)
            buf_append(&body, str_from(SENTENCE));
        buf_append(&body, STR("\"}"));
    }
    buf_append(&body, STR("], \"tools\": ["));
    for (int i = 0; i < workload->tool_count; i++) {
        json_write_comma(&body);
        buf_printf(
            &body,
            "{\"function\": {\"name\": \"tool_%d\", \"description\": \"%s%s\", \"parameters\": {\"type\": "
            "\"object\", \"properties\": {\"path\": {\"type\": \"string\", \"description\": \"%s\"}}}}}",
            i, SENTENCE, SENTENCE, SENTENCE);
    }
    buf_append(&body, STR("]}"));
    struct json *json = json_parse(buf_str(&body), nullptr, error);
    buf_deinit(&body);
    return json;
}

/* Returns the seconds taken, or NaN after a failure. */
static double measure_prompt(const struct chat_template *chat, const struct tokenizer *tokenizer,
                             const struct json *body, bool is_masked, size_t *token_count,
                             struct error *error)
{
    struct template_request request = {.messages = json_get(body, "messages"),
                                       .tools = json_get(body, "tools"),
                                       .add_generation_prompt = true};
    struct buf prompt = {}, trust_mask = {};
    struct token_list tokens = {};
    double start = clock_get_thread_cpu_seconds();
    bool ok = template_render_masked(chat, &request, &prompt, is_masked ? &trust_mask : nullptr, error) &&
              tokenizer_encode_masked(tokenizer, buf_str(&prompt), trust_mask.data, false, &tokens, error);
    double seconds = clock_get_thread_cpu_seconds() - start;
    *token_count = tokens.count;
    token_list_deinit(&tokens);
    buf_deinit(&trust_mask);
    buf_deinit(&prompt);
    return ok ? seconds : NAN;
}

static bool print_workload(const struct chat_template *chat, const struct tokenizer *tokenizer,
                           const struct workload *workload, struct error *error)
{
    struct json *body = build_body(workload, error);
    double best_seconds[2] = {INFINITY, INFINITY};
    size_t token_count = 0;
    bool ok = body != nullptr;
    for (int run = 0; ok && run < 2 * RUN_COUNT; run++) {
        double seconds = measure_prompt(chat, tokenizer, body, run % 2, &token_count, error);
        best_seconds[run % 2] = fmin(best_seconds[run % 2], seconds);
        ok = !isnan(seconds);
    }
    if (ok)
        printf("%-24s %8zu %12.1f %12.1f\n", workload->name, token_count, 1e6 * best_seconds[0],
               1e6 * best_seconds[1]);
    json_free(body);
    return ok;
}

int main(int argc, char **argv)
{
    struct error error = {.message = "usage: chat_prompt MODEL_DIRECTORY [TEMPLATE_FILE]"};
    struct tokenizer *tokenizer = argc == 2 || argc == 3 ? tokenizer_load(argv[1], &error) : nullptr;
    struct chat_template *chat = tokenizer ? template_load(argv[1], argv[2], nullptr, &error) : nullptr;
    bool ok = chat != nullptr;
    if (ok)
        printf("%-24s %8s %12s %12s\n", "microseconds", "tokens", "untracked", "tracked");
    for (size_t i = 0; ok && i < sizeof WORKLOADS / sizeof *WORKLOADS; i++)
        ok = print_workload(chat, tokenizer, &WORKLOADS[i], &error);
    if (!ok)
        (void)fprintf(stderr, "%s\n", error.message);
    template_destroy(chat);
    tokenizer_destroy(tokenizer);
    return !ok;
}
