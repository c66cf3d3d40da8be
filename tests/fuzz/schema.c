/* The input is a JSON schema. If it compiles, its masks lead to no dead end, and a finished walk is JSON.
 * A schema that does not compile strictly must compile leniently. */
#include "tests/fuzz/fuzz.h"
#include "tests/support/marker_model.h"

static struct marker_model model;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    marker_model_init(&model);
    return 0;
}

static struct grammar *compile_schema(const struct json *schema, bool is_lenient, struct error *error)
{
    struct grammar_builder *builder = grammar_builder_create(model.walker.vocab);
    struct grammar_part *value = grammar_add_json(builder, schema, nullptr);
    return grammar_compile(
        builder, grammar_add_scope(builder, value, (struct grammar_scope){.is_lenient = is_lenient}), error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error error = {};
    struct json *schema = json_parse((struct str){(const char *)data, size}, nullptr, &error);
    if (!schema)
        return 0;
    struct grammar *grammar = compile_schema(schema, false, &error);
    if (!grammar) {
        check_message(&error);
        grammar = compile_schema(schema, true, &error);
        assert(grammar);
    }
    json_free(schema);
    struct buf text = {};
    enum walk_result end = walker_generate_text(&model.walker, grammar, size, &text);
    assert(end != WALK_INVALID_MASK);
    if (end == WALK_ENDED)
        check_json(buf_str(&text));
    buf_deinit(&text);
    grammar_release(grammar);
    return 0;
}
