/* Compiles a plan into a grammar. Every text that it allows must parse to calls that match their schemas.
 *
 * When calls are required the output is a list of calls. Otherwise it is free text, in which the trigger, a
 * literal that the parser needs in order to see a call, commits the model to such a list. */
#include "base/memory.h"
#include "text/output/harmony.h"
#include "text/output/plan_compiler.h"
#include "text/tools.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* The size of the run of whitespace, or of other printable text, that `marker` starts with. */
static size_t get_run_size(struct str marker)
{
    size_t size = 1;
    while (size < marker.size && (unsigned char)marker.data[size] > *MARKER_OPTIONAL_END &&
           is_json_whitespace(marker.data[size]) == is_json_whitespace(*marker.data))
        size++;
    return size;
}

/* The part for the element of `marker` at *offset, which is advanced past it. */
static struct grammar_part *add_marker_element(const struct plan_compiler *compiler, struct str marker,
                                               size_t *offset, struct str name)
{
    struct str rest = str_slice(marker, *offset, marker.size);
    char first = *rest.data;
    if (first == *MARKER_OPTIONAL_BEGIN) {
        struct str group = str_split(&rest, *MARKER_OPTIONAL_END);
        *offset += group.size + 1;
        return add_optional(compiler,
                            plan_compiler_add_marker(compiler, str_slice(group, 1, group.size), name));
    }
    if ((unsigned char)first <= *MARKER_OPTIONAL_END) {
        ++*offset;
        return first == *MARKER_NAME ? grammar_add_literal(compiler->builder, name)
               : first == *MARKER_ID ? compiler->id
                                     : compiler->index;
    }
    struct str run = str_slice(rest, 0, get_run_size(rest));
    bool separates_words = *offset > 0 && run.size < rest.size &&
                           isalnum((unsigned char)marker.data[*offset - 1]) &&
                           isalnum((unsigned char)rest.data[run.size]);
    ptrdiff_t tag_boundary = str_find(run, STR("><"));
    run.size = tag_boundary < 0 ? run.size : (size_t)tag_boundary + 1;
    *offset += run.size;
    if (tag_boundary >= 0)
        return SEQUENCE(grammar_add_literal(compiler->builder, run), compiler->whitespace);
    if (!is_json_whitespace(first) || separates_words)
        return grammar_add_literal(compiler->builder, run);
    return str_is(run, " ") || str_is(run, "\n")
               ? compiler->whitespace
               : CHOICE(compiler->whitespace, grammar_add_literal(compiler->builder, run));
}

struct grammar_part *plan_compiler_add_marker(const struct plan_compiler *compiler, struct str marker,
                                              struct str name)
{
    struct grammar_part **parts = memory_alloc(marker.size, sizeof(struct grammar_part *));
    size_t count = 0;
    for (size_t offset = 0; offset < marker.size;)
        parts[count++] = add_marker_element(compiler, marker, &offset, name);
    struct grammar_part *sequence = grammar_add_sequence(compiler->builder, parts, count);
    free((void *)parts);
    return sequence;
}

/* A scope is compiled once, however often it is used. */
static struct grammar_part *add_shared_regex(const struct plan_compiler *compiler, struct str pattern)
{
    return grammar_add_scope(compiler->builder, grammar_add_regex(compiler->builder, pattern),
                             (struct grammar_scope){});
}

/* Any allowed call, from its name to arguments_close. */
static struct grammar_part *add_any_call(const struct plan_compiler *compiler)
{
    const struct output_plan *plan = compiler->plan;
    struct grammar_part **calls = memory_alloc(plan->tool_count, sizeof(struct grammar_part *));
    size_t count = 0;
    for (size_t i = 0; i < plan->tool_count; i++) {
        struct str name = buf_str(&plan->tools[i].name);
        if (plan->tools[i].allowed)
            calls[count++] =
                SEQUENCE(grammar_add_literal(compiler->builder, name),
                         plan_compiler_add_marker(compiler, str_from(compiler->syntax->name_close), name),
                         plan_compiler_add_arguments(compiler, i));
    }
    struct grammar_part *any = grammar_add_choice(compiler->builder, calls, count);
    free((void *)calls);
    return any;
}

/* A list of calls, from the first one's name to `close`. */
static struct grammar_part *add_calls_from_name(const struct plan_compiler *compiler)
{
    const struct call_syntax *syntax = compiler->syntax;
    struct grammar_part *call = add_any_call(compiler);
    struct grammar_part *next =
        SEQUENCE(add_marker(compiler, syntax->next), add_marker(compiler, syntax->name_open), call);
    return SEQUENCE(
        call,
        grammar_add_repeat(compiler->builder, next, 0, compiler->plan->single_call ? 0 : GRAMMAR_UNBOUNDED),
        add_marker(compiler, syntax->close));
}

/* A list of calls in any of the syntaxes that the grammar offers. */
static struct grammar_part *add_calls(const struct plan_compiler *outer)
{
    const struct output_format *format = outer->plan->format;
    struct plan_compiler variant = *outer;
    const struct plan_compiler *compiler = &variant;
    struct grammar_part *lists[MAX_CALL_SYNTAXES];
    size_t count = 0;
    for (variant.syntax = format->calls; variant.syntax < format->calls + format->call_syntax_count;
         variant.syntax++)
        if (!variant.syntax->is_parsed_only)
            lists[count++] =
                SEQUENCE(add_marker(compiler, variant.syntax->open),
                         add_marker(compiler, variant.syntax->name_open), add_calls_from_name(compiler));
    struct grammar_part *calls = grammar_add_choice(compiler->builder, lists, count);
    if (!*format->content_open || !*format->content_close || !*format->calls[0].open_in_text)
        return calls;
    struct grammar_part *empty_content =
        SEQUENCE(add_literal(compiler, format->content_open), add_marker(compiler, format->content_close));
    return SEQUENCE(add_optional(compiler, empty_content), calls);
}

/* Free text in which calls begin with `open`, which is not blank, and then `name_open`. */
static struct grammar_part *add_text_with_calls(const struct plan_compiler *compiler, const char *open,
                                                const char *name_open)
{
    struct str trigger = marker_get_first_literal(open);
    struct grammar_part *calls = SEQUENCE(add_marker(compiler, trigger.data + trigger.size),
                                          add_marker(compiler, name_open), add_calls_from_name(compiler));
    return grammar_add_triggered_text(compiler->builder, trigger, calls,
                                      compiler->plan->single_call ? 1 : GRAMMAR_UNBOUNDED);
}

/* The first byte of a text that the parser cannot take for a call. */
static struct grammar_part *add_content_start(const struct plan_compiler *compiler)
{
    struct str trigger = marker_get_first_literal(compiler->syntax->open);
    struct grammar_part *bytes[256];
    size_t count = 0;
    for (int value = '!'; value < 256; value++) {
        struct str byte = {&(char){(char)value}, 1};
        if (trigger.size > 0 ? *trigger.data != *byte.data : !plan_has_tool_prefix(compiler->plan, byte))
            bytes[count++] = grammar_add_literal(compiler->builder, byte);
    }
    return grammar_add_choice(compiler->builder, bytes, count);
}

static struct grammar_part *add_optional_harmony_calls(const struct plan_compiler *compiler)
{
    struct grammar_part *text = grammar_add_text_without(compiler->builder, STR("<|message|>"));
    struct grammar_part *preamble = SEQUENCE(add_literal(compiler, "<|channel|>commentary<|message|>"), text,
                                             add_literal(compiler, HARMONY_NEXT_MESSAGE));
    return SEQUENCE(add_optional(compiler, preamble),
                    CHOICE(add_calls(compiler),
                           SEQUENCE(add_marker(compiler, compiler->plan->format->content_open), text)));
}

static struct grammar_part *add_optional_calls(const struct plan_compiler *compiler)
{
    const struct output_format *format = compiler->plan->format;
    const struct call_syntax *syntax = compiler->syntax;
    const char *short_open = call_syntax_get_short_open(syntax);
    if (format->is_harmony)
        return add_optional_harmony_calls(compiler);
    if (call_syntax_is_object(syntax) && marker_is_blank(syntax->open))
        return add_text_with_calls(compiler, syntax->name_open, "");
    const char *open_in_text = plan_get_open_in_text(compiler->plan, syntax);
    struct grammar_part *text =
        open_in_text
            ? add_text_with_calls(compiler, short_open ? short_open : open_in_text, syntax->name_open)
            : grammar_add_text_without(compiler->builder, STR(""));
    struct str trigger = marker_get_first_literal(syntax->open);
    if (open_in_text && str_equal(trigger, marker_get_first_literal(open_in_text)) &&
        !str_starts_with(str_from(format->content_open), trigger))
        return text;
    /* The start of the answer shows whether it is calls or content. */
    struct grammar_part *start =
        *format->content_open ? add_literal(compiler, format->content_open) : add_content_start(compiler);
    return CHOICE(add_calls(compiler), SEQUENCE(start, text));
}

static struct grammar_part *add_formatted_content(const struct plan_compiler *compiler,
                                                  const struct output_request *request)
{
    const struct output_format *format = compiler->plan->format;
    struct grammar_part *open = add_literal(compiler, format->content_open);
    return SEQUENCE(format->is_harmony ? open : add_optional(compiler, open),
                    output_request_add_format(request, compiler->builder),
                    add_optional(compiler, add_marker(compiler, format->content_close)));
}

static struct grammar_part *add_content_and_calls(const struct plan_compiler *compiler,
                                                  const struct output_request *request)
{
    const struct output_plan *plan = compiler->plan;
    if (plan->calls == CALLS_REQUIRED)
        return add_calls(compiler);
    if (!plan->json_response)
        return add_optional_calls(compiler);
    struct grammar_part *content = add_formatted_content(compiler, request);
    return plan->calls == CALLS_NEVER ? content : CHOICE(content, add_calls(compiler));
}

static struct grammar_part *add_reasoning_prefix(const struct plan_compiler *compiler,
                                                 struct grammar_part *rest)
{
    const struct output_plan *plan = compiler->plan;
    if (plan->reasoning_mode == REASONING_UNLIKELY)
        return rest;
    struct grammar_part *reasoning =
        SEQUENCE(grammar_add_text_until(compiler->builder, str_from(plan->reasoning.close)),
                 grammar_add_repeat(compiler->builder, add_literal(compiler, "\n"), 0, 2));
    if (plan->reasoning_mode == REASONING_POSSIBLE)
        reasoning = add_optional(
            compiler, SEQUENCE(compiler->whitespace, add_literal(compiler, plan->reasoning.open), reasoning));
    return SEQUENCE(reasoning, rest);
}

/* Also reports whether any tool's schema will be compiled. */
static bool validate_parameter_types(const struct plan_compiler *compiler, bool *any_enforced,
                                     struct error *error)
{
    for (size_t i = 0; i < compiler->plan->tool_count; i++) {
        const struct json *type =
            json_get(json_get(tools_get_function(compiler->tools, i), "parameters"), "type");
        if (!compiler->plan->tools[i].enforced)
            continue;
        *any_enforced = true;
        if (type && !json_equals_string(type, "object") && !schema_has_name(type, STR("object")))
            return error_set_field(error, FIELD_PATH("tools[%zu].function.parameters.type", i),
                                   "must be \"object\"");
    }
    return true;
}

bool output_plan_has_grammar(const struct output_plan *plan)
{
    return plan->json_response || plan->constrained || plan->has_thinking_budget;
}

bool output_plan_compile_grammar(const struct output_plan *plan, const struct output_request *request,
                                 const struct grammar_vocab *vocab, struct grammar **grammar,
                                 struct error *error)
{
    struct plan_compiler compiler = {.plan = plan, .tools = request->tools, .syntax = plan->format->calls};
    bool any_enforced = false;
    *grammar = nullptr;
    if (!output_plan_has_grammar(plan))
        return true;
    if (!validate_parameter_types(&compiler, &any_enforced, error))
        return false;

    compiler.builder = grammar_builder_create(vocab);
    compiler.whitespace =
        add_optional(&compiler, GRAMMAR_CHOICE(compiler.builder, add_literal(&compiler, " "),
                                               add_literal(&compiler, "\n")));
    compiler.id = add_shared_regex(&compiler, STR("[0-9A-Za-z_-]{1,32}"));
    compiler.index = add_shared_regex(&compiler, STR("[0-9]{1,9}"));
    if (plan->has_thinking_budget)
        grammar_set_token_budget(compiler.builder,
                                 (struct grammar_token_budget){
                                     str_from(plan->reasoning.open), str_from(plan->reasoning.close),
                                     plan->reasoning_mode == REASONING_OPEN, request->thinking_token_budget});
    struct grammar_part *root =
        plan->json_response || plan->constrained
            ? add_reasoning_prefix(&compiler, add_content_and_calls(&compiler, request))
            : grammar_add_text_without(compiler.builder, STR(""));
    *grammar = grammar_compile(compiler.builder, root, error);
    if (*grammar || error->field[0])
        return *grammar != nullptr;
    if (!plan->json_response || plan->calls == CALLS_REQUIRED)
        return error_wrap_field(error, "tools");
    if (any_enforced)
        error_wrap(error, "in it or in a strict tool");
    return error_wrap_field(error, "response_format");
}
