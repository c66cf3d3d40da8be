/* tools_driver: writes one JSON line for each JSON line of input. A line is a request in the shape that
 * tests/support/marker_model.h reads, with "texts" to try against its grammar and a count of "walks" to take.
 *
 * "outputs" are parsed whatever the grammar says. "tokenizer" is a tokenizer.json that the inference
 * consults.
 *
 * The response is {"error": MESSAGE}, or a list with the transcript of each text and walk. A text that the
 * grammar forbids, or a walk that does not end, gives null. */
#include "base/utf8.h"
#include "tests/support/marker_model.h"
#include "tests/support/transcript.h"

#include <stdio.h>
#include <stdlib.h>

static void write_transcript(const struct output_plan *plan, struct str text, bool allowed, struct buf *out)
{
    struct buf decoded = {}, transcript = {};
    utf8_append_repaired(&decoded, text);
    transcript_record((struct transcript_options){.plan = plan}, buf_str(&decoded), &(struct rng){text.size},
                      &transcript);
    json_write_comma(out);
    json_write(out,
               &(struct json){.type = allowed ? JSON_STRING : JSON_NULL, .string = buf_str(&transcript)});
    buf_deinit(&transcript);
    buf_deinit(&decoded);
}

static bool run_grammar(const struct walker *walker, const struct output_plan *plan, struct grammar *grammar,
                        const struct json *body, struct buf *out, struct error *error)
{
    const struct json *texts = json_get(body, "texts"), *walks = json_get(body, "walks");
    const struct json *outputs = json_get(body, "outputs");
    buf_push(out, '[');
    for (size_t i = 0; json_get_item(outputs, i); i++)
        write_transcript(plan, json_get_string(json_get_item(outputs, i)), true, out);
    for (size_t i = 0; json_get_item(texts, i); i++) {
        struct str text = json_get_string(json_get_item(texts, i));
        write_transcript(plan, text, walker_is_text_accepted(walker, grammar, text), out);
    }
    bool ok = true;
    for (int64_t seed = 0; ok && walks && seed < walks->integer; seed++) {
        struct buf text = {};
        enum walk_result end = walker_generate_text(walker, grammar, (uint64_t)seed, &text);
        ok = end != WALK_INVALID_MASK ||
             error_set(error, "the mask was empty or inconsistent after: %s", buf_str(&text).data);
        write_transcript(plan, buf_str(&text), end == WALK_ENDED, out);
        buf_deinit(&text);
    }
    buf_push(out, ']');
    return ok;
}

static bool handle_request(const struct walker *walker, const struct json *body, struct buf *out,
                           struct error *error)
{
    const struct json *tokenizer_json = json_get(body, "tokenizer");
    struct tokenizer *tokenizer =
        tokenizer_json ? tokenizer_parse(json_get_string(tokenizer_json), error) : nullptr;
    struct output_request request = marker_model_parse_request(body);
    struct output_format *format = marker_model_create_format(body, tokenizer, error);
    struct output_plan *plan = format ? output_plan_create(format, &request, error) : nullptr;
    struct grammar *grammar = nullptr;
    bool ok = plan && output_plan_compile_grammar(plan, &request, walker->vocab, &grammar, error) &&
              (grammar || json_get(body, "outputs") ? run_grammar(walker, plan, grammar, body, out, error)
                                                    : error_set(error, "no grammar"));
    grammar_release(grammar);
    output_plan_destroy(plan);
    output_format_destroy(format);
    if (tokenizer)
        tokenizer_destroy(tokenizer);
    return ok;
}

int main(void)
{
    struct marker_model model;
    marker_model_init(&model);
    char *line = nullptr;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        struct error error;
        struct buf out = {};
        struct json *body = json_parse((struct str){line, (size_t)size}, nullptr, &error);
        if (body && handle_request(&model.walker, body, &out, &error)) {
            (void)puts(out.data);
        } else {
            buf_truncate(&out, 0);
            json_write_string(&out, str_from(error.message));
            (void)printf("{\"error\":%s}\n", out.data);
        }
        buf_deinit(&out);
        json_free(body);
    }
    free(line);
    marker_model_deinit(&model);
    return 0;
}
