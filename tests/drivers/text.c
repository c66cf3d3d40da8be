/* text_driver DIRECTORY: writes one JSON line for each JSON line of input, using the tokenizer in DIRECTORY.
 *
 *   {"encode": TEXT, "special": BOOL}            -> [ID, ...]
 *   {"decode": [ID, ...], "skip": BOOL}          -> TEXT
 *   {"schema": S, "texts": [TEXT, ...]}          -> [BOOL, ...]  whether the grammar matches each
 *   {"schema": S, "walks": N, "seed": N}         -> [TEXT, ...]  random walks; null if unfinished
 *
 * With "lenient": true, the schema is compiled leniently. A failure is {"error": MESSAGE}. */
#include "base/json.h"
#include "tests/support/grammar_walk.h"
#include "text/detokenizer.h"

#include <stdio.h>
#include <stdlib.h>

static bool handle_encode(const struct tokenizer *tokenizer, const struct json *request, struct buf *out,
                          struct error *error)
{
    struct token_list ids = {};
    bool ok = tokenizer_encode(tokenizer, json_get_string(json_get(request, "encode")),
                               json_is_true(json_get(request, "special")), &ids, error);
    buf_push(out, '[');
    for (size_t i = 0; i < ids.count; i++) {
        json_write_comma(out);
        buf_printf(out, "%d", ids.ids[i]);
    }
    buf_push(out, ']');
    token_list_deinit(&ids);
    return ok;
}

static void handle_decode(const struct tokenizer *tokenizer, const struct json *request, struct buf *out)
{
    struct token_list ids = {};
    struct buf text = {};
    const struct json *id;
    for (size_t i = 0; (id = json_get_item(json_get(request, "decode"), i)); i++)
        token_list_push(&ids, (int32_t)id->integer);
    detokenize(tokenizer, ids.ids, ids.count, json_is_true(json_get(request, "skip")), &text);
    json_write_string(out, buf_str(&text));
    buf_deinit(&text);
    token_list_deinit(&ids);
}

static bool handle_schema(const struct walker *walker, const struct json *request, struct buf *out,
                          struct error *error)
{
    struct grammar_builder *builder = grammar_builder_create(walker->vocab);
    struct grammar_part *value = grammar_add_json(builder, json_get(request, "schema"), nullptr);
    struct grammar_scope scope = {.is_lenient = json_is_true(json_get(request, "lenient"))};
    struct grammar *grammar = grammar_compile(builder, grammar_add_scope(builder, value, scope), error);
    if (!grammar)
        return false;
    const struct json *texts = json_get(request, "texts"), *walks = json_get(request, "walks");
    buf_push(out, '[');
    for (size_t i = 0; json_get_item(texts, i); i++) {
        json_write_comma(out);
        buf_printf(out, walker_is_text_accepted(walker, grammar, json_get_string(json_get_item(texts, i)))
                            ? "true"
                            : "false");
    }
    bool ok = true;
    for (int64_t i = 0; ok && walks && i < walks->integer; i++) {
        struct buf text = {};
        enum walk_result end =
            walker_generate_text(walker, grammar, 1000 * json_get(request, "seed")->integer + i, &text);
        ok = end != WALK_INVALID_MASK ||
             error_set(error, "the mask was empty or inconsistent after: %s", buf_str(&text).data);
        json_write_comma(out);
        json_write(out, &(struct json){.type = end == WALK_ENDED ? JSON_STRING : JSON_NULL,
                                       .string = buf_str(&text)});
        buf_deinit(&text);
    }
    buf_push(out, ']');
    grammar_release(grammar);
    return ok;
}

static bool handle_request(const struct walker *walker, const struct json *request, struct buf *out,
                           struct error *error)
{
    if (json_get(request, "schema"))
        return handle_schema(walker, request, out, error);
    if (json_get(request, "encode"))
        return handle_encode(walker->tokenizer, request, out, error);
    handle_decode(walker->tokenizer, request, out);
    return true;
}

int main(int argc, char **argv)
{
    struct error error = {.message = "usage: text_driver DIRECTORY"};
    struct tokenizer *tokenizer = argc == 2 ? tokenizer_load(argv[1], &error) : nullptr;
    if (!tokenizer) {
        (void)fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    struct walker walker;
    walker_init(&walker, tokenizer);
    char *line = nullptr;
    size_t capacity = 0;
    struct buf out = {};
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0; buf_truncate(&out, 0)) {
        struct json *request = json_parse((struct str){line, (size_t)size}, nullptr, &error);
        if (!request || !handle_request(&walker, request, &out, &error)) {
            buf_truncate(&out, 0);
            buf_append(&out, STR("{\"error\":"));
            json_write_string(&out, str_from(error.message));
            buf_push(&out, '}');
        }
        json_free(request);
        (void)puts(out.data);
    }
    buf_deinit(&out);
    free(line);
    walker_deinit(&walker);
    tokenizer_destroy(tokenizer);
    return 0;
}
