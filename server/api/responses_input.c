/* Parses the `input`, `tools` and `tool_choice` of a /v1/responses body into a conversation.
 *
 * Chat templates know only flat lists of functions. So a tool in a namespace is shown as NAMESPACE__NAME, and
 * a `custom` tool as a function with one string parameter; responses.c reverses both. */
#include "server/api/handler.h"
#include "text/tools.h"

/* Tools that only OpenAI's servers can run, or that only OpenAI's models are trained to call. Their types may
 * have a suffix, as in "web_search_preview" and "web_search_call". */
static const char *const HOSTED_TOOL_PREFIXES[] = {
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "computer",
    "mcp",
    "tool_search",
    "local_shell",
    "shell",
    "apply_patch",
    "programmatic_tool_calling",
};

static bool is_hosted_type(struct str type)
{
    for (size_t i = 0; i < sizeof HOSTED_TOOL_PREFIXES / sizeof *HOSTED_TOOL_PREFIXES; i++)
        if (str_starts_with(type, str_from(HOSTED_TOOL_PREFIXES[i])))
            return true;
    return false;
}

static void reject_type(const struct fields *fields, struct str type)
{
    fields_reject(fields, "type", "\"%.*s\" is not supported", STR_ARG(fields_make_excerpt(type)));
}

/* "functions" is the namespace of tools that have none. */
static struct str qualify_name(struct conversation *conversation, struct str namespace_name, struct str name)
{
    if (!namespace_name.size || str_is(namespace_name, "functions"))
        return name;
    struct buf joined = {};
    buf_append(&joined, namespace_name);
    buf_append(&joined, str_ends_with(namespace_name, STR("__")) ? STR("") : STR("__"));
    buf_append(&joined, name);
    struct str qualified = conversation_copy_text(conversation, buf_str(&joined));
    buf_deinit(&joined);
    return qualified;
}

/* The name by which the model knows the tool that a call or a tool choice refers to. */
static struct str read_qualified_name(struct conversation *conversation, const struct fields *fields)
{
    struct str name = fields_get_required_string(fields, "name");
    return qualify_name(conversation, fields_get_string(fields, "namespace", TOOL_MAX_NAME_BYTES), name);
}

/* The grammar of a custom tool is shown to the model, not enforced. */
static void describe_freeform_tool(struct conversation *conversation, struct conversation_tool *tool,
                                   const struct fields *fields)
{
    struct fields format = fields_get_object(fields, "format");
    struct str definition = fields_get_string(&format, "definition", SIZE_MAX);
    tool->is_freeform = true;
    tool->parameters = conversation_build_freeform_schema(conversation);
    if (!definition.size)
        return;
    struct buf description = {};
    buf_append(&description, tool->description.data ? tool->description : STR(""));
    buf_printf(&description, "%sThe input must match this %.*s grammar:\n", description.size ? "\n\n" : "",
               STR_ARG(fields_get_string(&format, "syntax", TOOL_MAX_NAME_BYTES)));
    buf_append(&description, definition);
    tool->description = conversation_copy_text(conversation, buf_str(&description));
    buf_deinit(&description);
}

static void read_tool(struct conversation *conversation, const struct fields *fields,
                      struct str namespace_name)
{
    struct str type = fields_get_required_string(fields, "type");
    if (is_hosted_type(type))
        return;
    if (!str_is(type, "function") && !str_is(type, "custom"))
        reject_type(fields, type);
    struct conversation_tool *tool = conversation_read_tool(conversation, fields);
    if (!tool)
        return;
    tool->namespace_name = namespace_name;
    tool->local_name = tool->name;
    tool->name = qualify_name(conversation, namespace_name, tool->name);
    if (str_is(type, "custom"))
        describe_freeform_tool(conversation, tool, fields);
    const struct conversation_tool *first = conversation_find_tool(conversation, tool->name);
    if (first && (!str_equal(first->local_name, tool->local_name) || first->is_freeform != tool->is_freeform))
        fields_reject(fields, "name", "the model would see the same name as for %sname", first->path.data);
}

static void read_tools(struct conversation *conversation, const struct fields *fields)
{
    FIELDS_FOR_EACH (tool, fields, "tools") {
        if (!json_equals_string(json_get(tool.object, "type"), "namespace")) {
            read_tool(conversation, &tool, STR(""));
            continue;
        }
        fields_get_required(&tool, "name", JSON_STRING);
        struct str namespace_name = fields_get_string(&tool, "name", TOOL_MAX_NAME_BYTES);
        fields_get_required(&tool, "tools", JSON_ARRAY);
        FIELDS_FOR_EACH (member, &tool, "tools")
            read_tool(conversation, &member, namespace_name);
    }
}

/* An assistant message is several items: reasoning, then text, then calls. A part starts a new message unless
 * it can follow the last one in that order. */
static void begin_assistant_part(struct conversation *conversation, enum message_part_kind kind)
{
    bool continues = conversation_ends_with_role(conversation, "assistant");
    if (continues && kind != MESSAGE_PART_CALL) {
        const struct message *message = &conversation->messages[conversation->message_count - 1];
        /* Text after a call stays in its message, because the call's result must come next. */
        continues = !message->part_count ||
                    conversation->parts[conversation->part_count - 1].kind != MESSAGE_PART_TEXT;
    }
    if (!continues)
        conversation_add_message(conversation, STR("assistant"));
}

static void read_message(struct conversation *conversation, const struct fields *item)
{
    struct str role = fields_get_required_string(item, "role");
    if (str_is(role, "assistant"))
        begin_assistant_part(conversation, MESSAGE_PART_TEXT);
    else if (str_is(role, "user") || str_is(role, "system") || str_is(role, "developer"))
        conversation_add_message(conversation, role);
    else
        fields_reject(item, "role", "must be \"user\", \"assistant\", \"system\" or \"developer\"");
    if (!item->api_error->kind)
        conversation_read_content(conversation, item, "content");
}

/* The summary stands in for reasoning that another server withheld. encrypted_content cannot be read. */
static void read_reasoning(struct conversation *conversation, const struct fields *item)
{
    const char *key = json_get_item(json_get(item->object, "content"), 0) ? "content" : "summary";
    FIELDS_FOR_EACH (part, item, key) {
        begin_assistant_part(conversation, MESSAGE_PART_REASONING);
        conversation_add_part(conversation,
                              (struct message_part){.kind = MESSAGE_PART_REASONING,
                                                    .text = fields_get_string(&part, "text", SIZE_MAX)});
    }
}

static void read_call(struct conversation *conversation, const struct fields *item, bool is_freeform)
{
    struct message_part call = {.kind = MESSAGE_PART_CALL, .name = read_qualified_name(conversation, item)};
    call.arguments =
        is_freeform
            ? conversation_build_freeform_arguments(conversation, fields_get_required_string(item, "input"))
            : fields_get_required(item, "arguments", JSON_STRING);
    call.call_id = fields_get_required_string(item, "call_id");
    begin_assistant_part(conversation, MESSAGE_PART_CALL);
    conversation_add_part(conversation, call);
}

static void read_item(struct conversation *conversation, const struct fields *item)
{
    struct str type = fields_get_optional_string(item, "type");
    if (!type.data || str_is(type, "message")) {
        read_message(conversation, item);
    } else if (str_is(type, "reasoning")) {
        read_reasoning(conversation, item);
    } else if (str_is(type, "function_call") || str_is(type, "custom_tool_call")) {
        read_call(conversation, item, str_is(type, "custom_tool_call"));
    } else if (str_is(type, "function_call_output") || str_is(type, "custom_tool_call_output")) {
        conversation_add_message(conversation, STR("tool"))->call_id =
            fields_get_required_string(item, "call_id");
        conversation_read_content(conversation, item, "output");
    } else if (str_is(type, "agent_message")) { /* from another agent of Codex */
        conversation_add_message(conversation, STR("user"));
        conversation_read_content(conversation, item, "content");
    } else if (str_is(type, "additional_tools") || str_is(type, "tool_search_output")) {
        read_tools(conversation, item);
    } else if (str_is(type, "configuration_update")) {
        struct fields reasoning = fields_get_object(item, "reasoning");
        conversation->reasoning_effort = fields_get_typed(&reasoning, "effort", JSON_STRING);
    } else if (!is_hosted_type(type)) {
        reject_type(item, type);
    }
}

static void read_input(struct conversation *conversation, const struct fields *fields)
{
    const struct json *input = json_get(fields->object, "input");
    struct str instructions = fields_get_string(fields, "instructions", SIZE_MAX);
    if (instructions.size) {
        conversation_add_message(conversation, STR("system"));
        conversation_add_text(conversation, instructions);
    }
    if (json_is(input, JSON_STRING)) {
        conversation_add_message(conversation, STR("user"));
        conversation_add_text(conversation, input->string);
        return;
    }
    if (!json_get_item(input, 0))
        fields_reject(fields, "input", "must be a string, or an array of at least one item");
    FIELDS_FOR_EACH (item, fields, "input")
        read_item(conversation, &item);
}

static void read_named_tool(struct conversation *conversation, const struct fields *tool)
{
    struct str type = fields_get_required_string(tool, "type");
    if (!str_is(type, "function") && !str_is(type, "custom"))
        reject_type(tool, type);
    conversation_allow_tool(conversation, read_qualified_name(conversation, tool));
}

static void read_tool_choice(struct conversation *conversation, const struct fields *fields)
{
    const struct json *value = json_get(fields->object, "tool_choice");
    conversation->tool_choice.is_single_call = !fields_get_bool(fields, "parallel_tool_calls", true);
    if (!value || conversation_read_choice_mode(conversation, value))
        return;
    if (value->type != JSON_OBJECT)
        fields_reject(fields, "tool_choice", "must be \"auto\", \"none\", \"required\" or an object");
    struct fields choice = fields_get_object(fields, "tool_choice");
    if (!json_equals_string(json_get(value, "type"), "allowed_tools")) {
        conversation->tool_choice.mode = TOOL_CHOICE_NAMED;
        read_named_tool(conversation, &choice);
        return;
    }
    if (!conversation_read_choice_mode(conversation, json_get(value, "mode")))
        fields_reject(&choice, "mode", "must be \"auto\" or \"required\"");
    FIELDS_FOR_EACH (tool, &choice, "tools")
        if (!is_hosted_type(json_get_string(json_get(tool.object, "type"))))
            read_named_tool(conversation, &tool);
    if (!conversation->tool_choice.name_count)
        fields_reject(&choice, "tools", "must list at least one function or custom tool");
}

void responses_read_conversation(struct conversation *conversation, const struct fields *fields)
{
    struct fields reasoning = fields_get_object(fields, "reasoning");
    conversation->messages_key = "input";
    conversation->parameters_key = "parameters";
    conversation->reasoning_effort = fields_get_typed(&reasoning, "effort", JSON_STRING);
    read_tools(conversation, fields);
    read_input(conversation, fields);
    read_tool_choice(conversation, fields);
}
