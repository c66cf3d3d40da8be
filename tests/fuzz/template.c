/* The input is a chat template. It is rendered with a small budget of steps first, and if that suffices,
 * loaded and rendered as the server does it. */
#include "text/template.h"
#include "tests/fuzz/fuzz.h"
#include "text/jinja/syntax.h"

enum { MAX_STEPS = 100 * 1000, MAX_MEMORY_BYTES = 1 << 20 };

static const char VARIABLES[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \" Ça, c'est\\n\\u0000ΑΣ 🙂 \"},"
    "  {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"id\": \"a\", \"function\":"
    "   {\"name\": \"f\", \"arguments\": {\"a\": [1, -2.5, null, true, 123456789012345678901]}}}]}],"
    " \"tools\": [{\"function\": {\"name\": \"f\", \"parameters\": {\"type\": \"object\"}}}]}";

static struct json *variables;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    struct error error;
    variables = json_parse(str_from(VARIABLES), nullptr, &error);
    assert(variables);
    return 0;
}

static void render_raw(struct jinja *run, void *source)
{
    const struct jinja_node *statements = jinja_parse(run, *(struct str *)source);
    struct str output = jinja_render(run, statements, value_from_json(run, variables).list);
    assert(utf8_is_valid(output));
}

/* `text` comes from the request alone, so no operation may have made it trusted. */
static void check_untrusted(struct str prompt, struct str trust_mask, struct str text)
{
    assert(8 * trust_mask.size >= prompt.size);
    for (size_t offset = 0; offset < prompt.size; offset++)
        if (str_starts_with(str_slice(prompt, offset, prompt.size), text))
            assert(!((uint8_t)trust_mask.data[offset / 8] >> offset % 8 & 1));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error error = {};
    struct str source = {(const char *)data, size};
    if (!utf8_is_valid(source))
        return 0;
    struct jinja run = {.now = 1,
                        .steps = JINJA_MAX_STEPS - MAX_STEPS,
                        .used_bytes = JINJA_MAX_MEMORY_BYTES - MAX_MEMORY_BYTES};
    bool rendered = jinja_try(&run, render_raw, &source, &error);
    jinja_deinit(&run);
    if (!rendered) {
        check_message(&error);
        return 0;
    }

    struct chat_template *chat = template_create(source, nullptr, &error);
    assert(chat);
    struct template_request request = {.messages = json_get(variables, "messages"),
                                       .tools = json_get(variables, "tools"),
                                       .documents = size % 3 ? nullptr : json_get(variables, "messages"),
                                       .thinking_mode = size % 5 ? THINKING_DEFAULT : THINKING_DISABLED,
                                       .continue_final_message = size % 2,
                                       .now = 1};
    struct buf prompt = {}, trust_mask = {};
    if (!template_render_masked(chat, &request, &prompt, &trust_mask, &error))
        check_message(&error);
    assert(utf8_is_valid(buf_str(&prompt)));
    if (str_find(source, STR("\\")) < 0 && str_find(source, STR("🙂")) < 0)
        check_untrusted(buf_str(&prompt), buf_str(&trust_mask), STR("🙂"));
    buf_deinit(&trust_mask);
    buf_deinit(&prompt);
    template_destroy(chat);
    return 0;
}
