/* template_driver: reads one JSON request per line and writes one JSON response per line.
 *
 *   {"source": TEXT, "now": SECONDS, "variables": {...}}             renders raw Jinja
 *   {"source": TEXT, "now": SECONDS, "config": {...}, "chat": BODY}  renders a chat request
 *
 * With "hides_untrusted": true, each untrusted byte of a chat prompt becomes '?'.
 *
 * The response is {"output": TEXT} or {"error": MESSAGE}. */
#include "text/template.h"
#include "base/json.h"
#include "text/jinja/syntax.h"

#include <stdio.h>
#include <stdlib.h>

struct render_context {
    const struct json *request;
    struct buf *output;
};

static time_t get_request_time(const struct json *request)
{
    const struct json *now = json_get(request, "now");
    return now ? (time_t)now->number : 0;
}

static void render_raw(struct jinja *run, void *context)
{
    const struct render_context *render_context = context;
    const struct jinja_node *statements =
        jinja_parse(run, json_get_string(json_get(render_context->request, "source")));
    struct value variables = value_from_json(run, json_get(render_context->request, "variables"));
    buf_append(render_context->output, jinja_render(run, statements, variables.list));
}

static bool render_chat(const struct json *request, struct buf *output, struct error *error)
{
    const struct json *body = json_get(request, "chat");
    struct template_request conversation = {
        .messages = json_get(body, "messages"),
        .tools = json_get(body, "tools"),
        .kwargs = json_get(body, "chat_template_kwargs"),
        .documents = json_get(body, "documents"),
        .add_generation_prompt = json_is_true(json_get(body, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_get(body, "continue_final_message")),
        .now = get_request_time(request),
    };
    struct chat_template *chat =
        template_create(json_get_string(json_get(request, "source")), json_get(request, "config"), error);
    struct buf trust_mask = {};
    bool ok = chat && template_render_masked(chat, &conversation, output, &trust_mask, error);
    for (size_t i = 0; json_is_true(json_get(request, "hides_untrusted")) && i < output->size; i++)
        if (!((uint8_t)trust_mask.data[i / 8] >> i % 8 & 1))
            output->data[i] = '?';
    buf_deinit(&trust_mask);
    template_destroy(chat);
    return ok;
}

static bool render_request(const struct json *request, struct buf *output, struct error *error)
{
    if (json_get(request, "chat"))
        return render_chat(request, output, error);
    struct jinja run = {.now = get_request_time(request)};
    bool ok = jinja_try(&run, render_raw, &(struct render_context){request, output}, error);
    jinja_deinit(&run);
    return ok;
}

int main(void)
{
    char *line = nullptr;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        struct error error;
        struct buf output = {};
        struct buf quoted = {};
        struct json *request = json_parse((struct str){line, (size_t)size}, nullptr, &error);
        bool ok = request && render_request(request, &output, &error);
        json_write_string(&quoted, ok ? buf_str(&output) : str_from(error.message));
        (void)printf("{\"%s\":%s}\n", ok ? "output" : "error", quoted.data);
        buf_deinit(&quoted);
        buf_deinit(&output);
        json_free(request);
    }
    free(line);
    return 0;
}
