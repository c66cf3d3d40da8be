#include "text/template/probe.h"

#include "base/json.h"
#include "text/template/compiled_template.h"

#include <assert.h>

/* The published templates take under 10,000 steps. The limit bounds the start-up time of one that loops. */
enum { MAX_PROBE_STEPS = 500 * 1000, PROBE_UNIX_SECONDS = 1700000000 };

static const char TOOLS[] =
    "[{\"function\": {\"name\": \"" PROBE_TOOL_NAME "\", \"description\": \"f\", \"parameters\": "
    "{\"type\": \"object\", \"properties\": {\"a\": {\"type\": \"string\", \"description\": \"a\"}}, "
    "\"required\": [\"a\"]}}}]";

bool probe_render(const struct compiled_template *compiled, struct probe probe, struct buf *prompt)
{
    struct error error;
    struct buf body = {};
    buf_printf(&body, "{\"messages\": [%s], \"kwargs\": %s, \"tools\": %s}", probe.messages,
               probe.kwargs ? probe.kwargs : "null",
               probe.has_tools || compiled->requires_tools ? TOOLS : "null");
    struct json *json = json_parse(buf_str(&body), nullptr, &error);
    assert(json);
    struct template_request request = {.messages = json_get(json, "messages"),
                                       .tools = json_get(json, "tools"),
                                       .kwargs = json_get(json, "kwargs"),
                                       .add_generation_prompt = !probe.omits_generation_prompt,
                                       .now = PROBE_UNIX_SECONDS};
    buf_truncate(prompt, 0);
    bool rendered = compiled_template_render(compiled, &request, MAX_PROBE_STEPS, prompt, nullptr, &error);
    json_free(json);
    buf_deinit(&body);
    return rendered;
}

bool probe_are_distinct(const struct compiled_template *compiled, struct probe first, struct probe second)
{
    struct buf first_prompt = {}, second_prompt = {};
    bool distinct = probe_render(compiled, first, &first_prompt) &&
                    probe_render(compiled, second, &second_prompt) &&
                    !str_equal(buf_str(&first_prompt), buf_str(&second_prompt));
    buf_deinit(&first_prompt);
    buf_deinit(&second_prompt);
    return distinct;
}
