/* Reads tools, tool_choice and the end of the prompt into a plan. */
#include "text/output/plan.h"

#include "base/memory.h"
#include "text/output/harmony.h"
#include "text/tools.h"

#include <stdlib.h>
#include <string.h>

enum { TYPE_BUDGET = 20 * 1000 * 1000, MIN_TRIGGER_BYTES = 3 };

const struct plan_tool *plan_find_tool(const struct output_plan *plan, struct str name)
{
    for (size_t i = 0; i < plan->tool_count; i++)
        if (plan->tools[i].allowed && str_equal(buf_str(&plan->tools[i].name), name))
            return &plan->tools[i];
    return nullptr;
}

bool plan_has_tool_prefix(const struct output_plan *plan, struct str prefix)
{
    for (size_t i = 0; i < plan->tool_count; i++)
        if (plan->tools[i].allowed && str_starts_with(buf_str(&plan->tools[i].name), prefix))
            return true;
    return false;
}

/* Under a grammar its first literal commits the model to a call, so that cannot be as common as a bracket. */
const char *plan_get_open_in_text(const struct output_plan *plan, const struct call_syntax *syntax)
{
    size_t min_size = plan->constrained ? MIN_TRIGGER_BYTES : 1;
    return marker_get_first_literal(syntax->open_in_text).size >= min_size ? syntax->open_in_text : nullptr;
}

static void detect_reasoning_mode(struct output_plan *plan, struct str prompt)
{
    const struct output_format *format = plan->format;
    prompt = str_trim(prompt);
    /* In Harmony the end of reasoning is the start of a message, with which every prompt ends. */
    bool is_closed = !format->is_harmony && str_ends_with(prompt, str_from(format->reasoning.close));
    plan->reasoning = format->reasoning;
    plan->reasoning_mode = format->has_reasoning && !is_closed ? REASONING_POSSIBLE : REASONING_UNLIKELY;
    struct reasoning_syntax syntax;
    for (size_t i = 0; output_format_get_reasoning(format, i, &syntax); i++) {
        if (str_ends_with(prompt, str_trim(str_from(syntax.open)))) {
            plan->reasoning = syntax;
            plan->reasoning_mode = REASONING_OPEN;
            return;
        }
    }
}

const struct tool_parameter *plan_find_parameter(const struct plan_tool *tool, struct str key)
{
    for (size_t i = 0; tool && i < tool->parameter_count; i++)
        if (str_equal(buf_str(&tool->parameters[i].name), key))
            return &tool->parameters[i];
    return nullptr;
}

/* A syntax whose values take their type from the schema: a tagged one, or else one with a quote token. */
static const struct call_syntax *find_untyped_syntax(const struct output_format *format)
{
    for (size_t i = 0; i < format->call_syntax_count; i++)
        if (format->calls[i].encoding == ARGUMENTS_TAGGED)
            return &format->calls[i];
    return format->call_syntax_count > 0 && *format->calls[0].quote ? &format->calls[0] : nullptr;
}

static void read_parameters(struct plan_tool *tool, const struct json *schema,
                            const struct call_syntax *syntax, size_t *budget)
{
    /* A JSON string has no newline, but it may contain a value_close that lacks one. */
    unsigned ambiguous_types =
        strchr(syntax->value_close, '\n') ? 0 : TYPE_BIT(JSON_ARRAY) | TYPE_BIT(JSON_OBJECT);
    const struct json *properties = json_get(schema, "properties");
    tool->parameter_count = json_is(properties, JSON_OBJECT) ? properties->count : 0;
    tool->parameters = memory_alloc(tool->parameter_count, sizeof *tool->parameters);
    for (size_t i = 0; i < tool->parameter_count; i++) {
        buf_append(&tool->parameters[i].name, properties->members[i].key);
        unsigned types = schema_get_types(&properties->members[i].value, schema, budget);
        tool->parameters[i].types = types;
        tool->parameters[i].quoted =
            (types & ambiguous_types) || !schema_is_safe_unquoted(&properties->members[i].value, types);
    }
}

static bool read_tools(struct output_plan *plan, const struct json *tools, struct error *error)
{
    size_t budget = TYPE_BUDGET;
    const struct call_syntax *untyped_syntax = find_untyped_syntax(plan->format);
    if (tools_get_count(tools) > 0 && plan->format->call_syntax_count == 0)
        return error_set_field(error, "tools",
                               "the chat template does not show how the model writes tool calls; start the "
                               "server with a --tool-call-parser that names the syntax");
    plan->tools = memory_alloc(tools_get_count(tools), sizeof *plan->tools);
    for (size_t i = 0; i < tools_get_count(tools); i++) {
        const struct json *function = tools_get_function(tools, i);
        struct plan_tool *tool = &plan->tools[plan->tool_count++];
        buf_append(&tool->name, json_get_string(json_get(function, "name")));
        tool->strict = json_is_true(json_get(function, "strict"));
        if (untyped_syntax)
            read_parameters(tool, json_get(function, "parameters"), untyped_syntax, &budget);
        if (budget == 0)
            return error_set_field(error, FIELD_PATH("tools[%zu].function.parameters", i),
                                   "the schema is too large");
    }
    return true;
}

/* Of several tools with the same name, the first is used. */
static bool allow_named_tool(struct output_plan *plan, const struct json *choice, struct error *error)
{
    const struct json *name = json_get(json_get(choice, "function"), "name");
    if (!json_is(name, JSON_STRING))
        return error_set_field(error, "tool_choice",
                               "must be \"auto\", \"none\", \"required\" or an object with "
                               "the type \"function\" and a function.name");
    for (size_t i = 0; i < plan->tool_count; i++) {
        if (str_equal(buf_str(&plan->tools[i].name), name->string)) {
            plan->tools[i].allowed = true;
            return true;
        }
    }
    return error_set_field(error, "tool_choice", "names the function '%s', which is not in tools",
                           name->string.data);
}

static bool read_allowed_tools(struct output_plan *plan, const struct json *allowed, struct error *error)
{
    const struct json *mode = json_get(allowed, "mode");
    const struct json *tools = json_get(allowed, "tools");
    if ((!json_equals_string(mode, "auto") && !json_equals_string(mode, "required")) ||
        tools_get_count(tools) == 0 || tools_get_count(tools) > TOOLS_MAX_COUNT)
        return error_set_field(error, "tool_choice.allowed_tools",
                               "must have the mode \"auto\" or \"required\" and "
                               "a list of tools");
    plan->calls = json_equals_string(mode, "auto") ? CALLS_OPTIONAL : CALLS_REQUIRED;
    plan->constrained = true;
    for (size_t i = 0; i < tools->count; i++)
        if (!allow_named_tool(plan, &tools->items[i], error))
            return false;
    return true;
}

static bool read_tool_choice(struct output_plan *plan, const struct json *choice, struct error *error)
{
    if (json_equals_string(choice, "none"))
        return true;
    if (json_equals_string(json_get(choice, "type"), "allowed_tools"))
        return read_allowed_tools(plan, json_get(choice, "allowed_tools"), error);
    bool required = json_equals_string(choice, "required");
    if (!required && choice && choice->type != JSON_NULL && !json_equals_string(choice, "auto")) {
        const struct json *type = json_get(choice, "type");
        plan->calls = CALLS_REQUIRED;
        plan->single_call = true;
        return allow_named_tool(plan, !type || json_equals_string(type, "function") ? choice : nullptr,
                                error);
    }
    if (plan->tool_count == 0)
        return !required ||
               error_set_field(error, "tool_choice", "\"required\" needs at least one tool in tools");
    plan->calls = required ? CALLS_REQUIRED : CALLS_OPTIONAL;
    for (size_t i = 0; i < plan->tool_count; i++)
        plan->tools[i].allowed = !plan_find_tool(plan, buf_str(&plan->tools[i].name));
    return true;
}

struct output_plan *output_plan_create(const struct output_format *format,
                                       const struct output_request *request, struct error *error)
{
    struct output_plan *plan = memory_alloc(1, sizeof *plan);
    *plan = (struct output_plan){
        .format = format,
        .has_thinking_budget = request->has_thinking_budget,
        .single_call = !request->parallel_tool_calls,
        .json_response = output_request_has_format(request),
    };
    detect_reasoning_mode(plan, request->prompt);
    if (!tools_check(request->tools, error) || !read_tools(plan, request->tools, error) ||
        !read_tool_choice(plan, request->tool_choice, error)) {
        output_plan_destroy(plan);
        return nullptr;
    }
    for (struct plan_tool *tool = plan->tools; tool < plan->tools + plan->tool_count; tool++) {
        tool->enforced = tool->allowed && (tool->strict || plan->calls == CALLS_REQUIRED);
        plan->constrained |= tool->enforced || plan->json_response;
    }
    return plan;
}

void output_plan_destroy(struct output_plan *plan)
{
    if (!plan)
        return;
    for (struct plan_tool *tool = plan->tools; tool && tool < plan->tools + plan->tool_count; tool++) {
        for (size_t i = 0; i < tool->parameter_count; i++)
            buf_deinit(&tool->parameters[i].name);
        free(tool->parameters);
        buf_deinit(&tool->name);
    }
    free(plan->tools);
    free(plan);
}

bool output_plan_is_marker_token(const struct output_plan *plan, struct str token_text)
{
    const struct output_format *format = plan->format;
    if (format->is_harmony)
        return harmony_is_marker_token(token_text);
    return output_format_has_reasoning_token(format, token_text) ||
           str_find(str_from(format->content_open), token_text) >= 0 ||
           str_find(str_from(format->content_close), token_text) >= 0 ||
           (plan->calls != CALLS_NEVER && output_format_has_call_token(format, token_text));
}
