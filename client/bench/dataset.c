/* Either kind of file may be one JSON array of records, or a record on each line. */
#include "client/bench/dataset.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "client/bench/random.h"

enum { BYTES_PER_TOKEN = 4, MAX_FILE_BYTES = INT32_MAX, MAX_OUTPUT_TOKENS = 1 << 24 };
/* The lengths of the ShareGPT samples that vLLM's benchmark keeps. */
enum { MIN_TOKENS = 4, MAX_PROMPT_TOKENS = 1024, MAX_TOTAL_TOKENS = 2048 };

static void add_prompt(struct dataset *dataset, struct str text, size_t output_tokens)
{
    if (dataset->count == dataset->capacity) {
        dataset->capacity = dataset->capacity * 2 + 64;
        dataset->prompts = memory_resize(dataset->prompts, dataset->capacity, sizeof *dataset->prompts);
    }
    struct dataset_prompt *prompt = &dataset->prompts[dataset->count++];
    *prompt = (struct dataset_prompt){.output_tokens = (uint32_t)output_tokens};
    buf_append(&prompt->text, text);
}

static bool add_sharegpt(struct dataset *dataset, const struct bench_options *options,
                         const struct json *record, struct error *error)
{
    const struct json *turns = json_get(record, "conversations");
    if (!json_is(turns, JSON_ARRAY))
        return error_set(error, "expected an object with a list under \"conversations\"");
    size_t first = json_equals_string(json_get(json_get_item(turns, 0), "from"), "system");
    struct str prompt = json_get_string(json_get(json_get_item(turns, first), "value"));
    struct str response = json_get_string(json_get(json_get_item(turns, first + 1), "value"));
    size_t prompt_tokens = prompt.size / BYTES_PER_TOKEN, response_tokens = response.size / BYTES_PER_TOKEN;
    bool is_response_in_range =
        response_tokens >= MIN_TOKENS && prompt_tokens + response_tokens <= MAX_TOTAL_TOKENS;
    if (prompt_tokens >= MIN_TOKENS && prompt_tokens <= MAX_PROMPT_TOKENS &&
        (options->sharegpt_output_len || is_response_in_range))
        add_prompt(dataset, prompt,
                   options->sharegpt_output_len ? options->sharegpt_output_len : response_tokens);
    return true;
}

static bool add_custom(struct dataset *dataset, const struct bench_options *options,
                       const struct json *record, struct error *error)
{
    struct str prompt = json_get_string(json_get(record, "prompt"));
    const struct json *length = json_get(record, "output_tokens");
    if (!prompt.size)
        return error_set(error, "expected an object with some text under \"prompt\"");
    if (length && !(json_is_number(length) && length->number >= 1 && length->number <= MAX_OUTPUT_TOKENS &&
                    length->number == (uint32_t)length->number))
        return error_set(error, "\"output_tokens\" must be an integer from 1 to %d", MAX_OUTPUT_TOKENS);
    size_t output_tokens = length ? (size_t)length->number : options->custom_output_len;
    add_prompt(dataset, prompt, options->output_len ? options->output_len : output_tokens);
    return true;
}

/* `text` is one record or an array of them. */
static bool add_records(struct dataset *dataset, const struct bench_options *options, struct str text,
                        struct error *error)
{
    struct json *root = json_parse(text, &(struct json_limits){.max_values = INT32_MAX}, error);
    bool ok = root != nullptr, is_array = json_is(root, JSON_ARRAY);
    for (uint32_t i = 0; ok && i < (is_array ? root->count : 1); i++) {
        const struct json *record = is_array ? &root->items[i] : root;
        ok = options->dataset_name == BENCH_SHAREGPT ? add_sharegpt(dataset, options, record, error)
                                                     : add_custom(dataset, options, record, error);
        if (!ok && is_array)
            error_wrap(error, "record %u", i + 1);
    }
    json_free(root);
    return ok;
}

static bool add_file(struct dataset *dataset, const struct bench_options *options, struct str text,
                     struct error *error)
{
    if (str_starts_with(str_trim(text), STR("[")))
        return add_records(dataset, options, text, error) || error_wrap(error, "%s", options->dataset_path);
    for (size_t number = 1; text.size; number++) {
        struct str line = str_split(&text, '\n');
        if (str_trim(line).size && !add_records(dataset, options, line, error))
            return error_wrap(error, "%s, the record on line %zu", options->dataset_path, number);
    }
    return true;
}

bool dataset_load(struct dataset *dataset, const struct bench_options *options, struct error *error)
{
    struct buf text = {};
    bool ok = file_read_text(options->dataset_path, MAX_FILE_BYTES, &text, error) &&
              add_file(dataset, options, buf_str(&text), error);
    buf_deinit(&text);
    if (ok && !dataset->count)
        return error_set(error, "%s holds no usable prompt%s", options->dataset_path,
                         options->dataset_name == BENCH_SHAREGPT
                             ? ": one has 16 to 4,096 bytes, and a response of at least 16"
                             : "");
    uint64_t state = options->seed;
    for (uint32_t remaining = dataset->count; remaining > 1 && !options->disable_shuffle; remaining--) {
        struct dataset_prompt *chosen = &dataset->prompts[random_draw_below(&state, remaining)],
                              swapped = *chosen;
        *chosen = dataset->prompts[remaining - 1];
        dataset->prompts[remaining - 1] = swapped;
    }
    return ok;
}

void dataset_deinit(struct dataset *dataset)
{
    for (uint32_t i = 0; i < dataset->count; i++)
        buf_deinit(&dataset->prompts[i].text);
    free(dataset->prompts);
    *dataset = (struct dataset){};
}
