/* From request->conversation to a prompt and an output plan, for every chat API. The fields read here are
 * vLLM's extensions, which have the same names on all routes. */
#include <stdlib.h>
#include <string.h>

#include "server/api/request.h"
#include "text/template.h"

static const struct unsupported_field UNSUPPORTED[] = {
    {"chat_template", "start the server with --chat-template"},
    {},
};

bool request_reject_conversation(struct request *request, struct error *cause)
{
    const struct conversation *conversation = &request->conversation;
    const char *member = strstr(cause->field, "].function.");
    if (member && str_starts_with(str_from(cause->field), STR("tools["))) {
        size_t tool_index = strtoul(cause->field + strlen("tools["), nullptr, 10);
        member += strlen("].function.");
        bool is_schema = str_starts_with(str_from(member), STR("parameters"));
        if (tool_index < conversation->tool_count)
            error_rename_field(cause, FIELD_PATH("%s%s%s", conversation->tools[tool_index].path.data,
                                                 is_schema ? conversation->parameters_key : "",
                                                 is_schema ? member + strlen("parameters") : member));
    } else if (str_starts_with(str_from(cause->field), STR("messages")) &&
               !conversation->has_template_format) {
        /* Only in chat completions does a message have the same index as in the request. */
        error_rename_field(cause, conversation->messages_key);
    }
    return api_error_reject_with_cause(&request->api_error, cause);
}

/* `input` lacks only the messages and the tools. */
static bool render_prompt(struct request *request, struct template_request input, struct buf *trust_mask,
                          struct error *error)
{
    struct conversation *conversation = &request->conversation;
    size_t allocation_count = conversation->allocation_count;
    input.messages = conversation_build_messages(conversation);
    input.tools = conversation_build_tools(conversation);
    bool ok =
        template_render_masked(request->served_model->chat, &input, &request->rendered, trust_mask, error);
    conversation_free_allocations(conversation, allocation_count);
    return ok;
}

bool request_render_conversation(struct request *request, const struct fields *fields,
                                 struct token_list *tokens)
{
    struct conversation *conversation = &request->conversation;
    bool continues = fields_get_bool(fields, "continue_final_message", conversation->continues_final_message);
    bool add_generation_prompt = fields_get_bool(fields, "add_generation_prompt", !continues);
    bool add_special = fields_get_bool(fields, "add_special_tokens", false);
    const struct json *kwargs = fields_get_typed(fields, "chat_template_kwargs", JSON_OBJECT);
    fields_reject_unsupported(fields, UNSUPPORTED);
    if (continues && add_generation_prompt)
        fields_reject(fields, "continue_final_message", "cannot be true together with add_generation_prompt");
    if (request->api_error.kind)
        return false;

    struct template_request input = {
        .kwargs = kwargs,
        .documents = json_get(fields->object, "documents"),
        .reasoning_effort = conversation->reasoning_effort,
        .thinking_mode = conversation->thinking_mode,
        .merges_late_system = !conversation->has_template_format,
        .add_generation_prompt = add_generation_prompt,
        .continue_final_message = continues,
    };
    struct error error;
    request->continues_text = continues;
    request->output.tools = conversation_build_tools(conversation); /* fallbacks change only the prompt */
    struct buf trust_mask = {};
    struct buf *mask = request->served_model->trusts_content ? nullptr : &trust_mask;
    bool ok = render_prompt(request, input, mask, &error);
    for (size_t index = 0; !ok && !error.field[0] && conversation_apply_fallback(conversation, &index);)
        ok = render_prompt(request, input, mask, &error);
    ok = ok ? request_tokenize(request, conversation->messages_key, buf_str(&request->rendered),
                               mask ? buf_str(mask).data : nullptr, add_special, tokens)
            : request_reject_conversation(request, &error);
    buf_deinit(&trust_mask);
    return ok;
}

bool request_prepare_conversation(struct request *request, const struct fields *fields)
{
    struct conversation *conversation = &request->conversation;
    request->hides_reasoning = !fields_get_bool(fields, "include_reasoning", true);
    int64_t thinking_budget = fields_get_integer(fields, "thinking_token_budget", -1, INT32_MAX, -1);
    if (thinking_budget >= 0) {
        request->output.has_thinking_budget = true;
        request->output.thinking_token_budget = (uint32_t)thinking_budget;
    }
    request_add_prompts(request, 1);
    if (!request_render_conversation(request, fields, &request->prompts[0].tokens) ||
        !request_check_lengths(request, conversation->messages_key))
        return false;

    struct error error;
    struct output_request *output = &request->output;
    if (output->thinking_token_budget >= request->prompts[0].max_tokens)
        output->has_thinking_budget = false; /* it cannot be reached, so no token masks are needed */
    output->tool_choice = conversation_build_tool_choice(conversation);
    output->parallel_tool_calls = !conversation->tool_choice.is_single_call;
    output->prompt = buf_str(&request->rendered);
    request->plan = output_plan_create(request->served_model->format, output, &error);
    if (!request->plan)
        return request_reject_conversation(request, &error);
    request->needs_grammar = output_plan_has_grammar(request->plan);
    return true;
}
