#include "text/output/known_syntaxes.h"

#include "text/output/harmony.h"

#include <string.h>

#define OBJECT(name, arguments)                                                         \
    .name_key = (name), .arguments_key = (arguments), .name_open = "{\"" name "\": \"", \
    .name_close = "\", \"" arguments "\": "
#define TAGGED_OBJECT(open_tag, close_tag) \
    {OBJECT("name", "arguments"), .open = (open_tag), .arguments_close = "}", .close = (close_tag)}
#define OBJECT_LIST(open_tag, close_tag)                                                      \
    {OBJECT("name", "arguments"), .open = open_tag "[", .arguments_close = "}", .next = ", ", \
     .close = "]" close_tag}
/* For an opening that is no tag, and that starts calls after content too. */
#define INLINE_OBJECT_LIST(open_text, close_text)                                       \
    {OBJECT("name", "arguments"), .open = open_text "[", .open_in_text = open_text "[", \
     .arguments_close = "}",      .next = ", ",          .close = "]" close_text}
#define FUNCTION_TAGS(tag, padding)         \
    {.encoding = ARGUMENTS_TAGGED,          \
     .open = "<" tag ">\n<function=",       \
     .name_close = ">",                     \
     .key_open = "\n<parameter=",           \
     .key_close = ">" padding,              \
     .value_close = padding "</parameter>", \
     .arguments_close = "\n</function>",    \
     .close = "\n</" tag ">"}
#define INVOKE_TAGS(list_tag, prefix, quote_mark, string_attribute, json_attribute) \
    {.encoding = ARGUMENTS_TAGGED,                                                  \
     .open = "<" list_tag ">\n<" prefix "invoke name=" quote_mark,                  \
     .name_close = quote_mark ">",                                                  \
     .key_open = "\n<" prefix "parameter name=" quote_mark,                         \
     .key_close = quote_mark string_attribute ">",                                  \
     .json_key_close = quote_mark json_attribute ">",                               \
     .value_close = "</" prefix "parameter>",                                       \
     .arguments_close = "\n</" prefix "invoke>",                                    \
     .next = "\n<" prefix "invoke name=" quote_mark,                                \
     .close = "\n</" list_tag ">"}
#define DSML(list_tag) \
    INVOKE_TAGS("｜DSML｜" list_tag, "｜DSML｜", "\"", " string=\"true\"", " string=\"false\"")
#define MINIMAX_CALLS(quote_mark) INVOKE_TAGS("minimax:tool_call", "", quote_mark, "", "")
#define PYTHON_CALLS(open_marker, next_marker, close_marker) \
    {.encoding = ARGUMENTS_LITERAL,                          \
     .open = (open_marker),                                  \
     .brackets = "()",                                       \
     .key_close = "=",                                       \
     .separator = ", ",                                      \
     .next = (next_marker),                                  \
     .close = (close_marker)}
#define GEMMA_CALLS(open_tag, quote_tag, close_tag) \
    {.encoding = ARGUMENTS_LITERAL,                 \
     .open = open_tag "call:",                      \
     .key_close = ":",                              \
     .quote = (quote_tag),                          \
     .separator = ",",                              \
     .close = (close_tag)}
#define CALL_LIST(list_open, call_open, name_end, call_close, list_close) \
    {.open = list_open call_open,                                         \
     .name_close = (name_end),                                            \
     .next = call_close "\n" call_open,                                   \
     .close = call_close list_close}
#define DEEPSEEK_CALLS(prefix, name_end, suffix)                                  \
    CALL_LIST("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>" prefix, name_end, \
              suffix "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>")
#define HARMONY_CALLS(header, name_end)    \
    {.open = (header),                     \
     .name_close = name_end "<|message|>", \
     .next = HARMONY_NEXT_MESSAGE header,  \
     .close = MARKER_OPTIONAL("<|call|>")}

/* clang-format off */
const struct known_calls KNOWN_CALLS[] = {
    {"hermes granite4 ernie45 qwen3_json", .variants = {TAGGED_OBJECT("<tool_call>\n", "\n</tool_call>")}},
    {"qwen3_coder qwen3_xml step3p5", .variants = {FUNCTION_TAGS("tool_call", "\n")}},
    {"llama3_json llama4_json", .extends_template = true, .content_open = "<|python_tag|>",
     .variants = {{OBJECT("name", "parameters"), .open = MARKER_OPTIONAL("<|python_tag|>"),
                   .arguments_close = "}", .next = MARKER_OPTIONAL(";") MARKER_OPTIONAL(",") " "}}},
    {"mistral", .extends_template = true, .id_style = CALL_ID_SHORT,
     .variants = {{OBJECT("name", "arguments"), .open = "[TOOL_CALLS] [", .next = ", ", .close = "]",
                   .arguments_close = MARKER_OPTIONAL(", \"id\": \"" MARKER_ID "\"") "}"},
                  {.open = "[TOOL_CALLS]", .name_close = MARKER_OPTIONAL("[CALL_ID]" MARKER_ID) "[ARGS]"},
                  {.open = "[TOOL_CALLS]", .is_parsed_only = true}}},
    {"openai", .is_harmony = true,
     .variants = {HARMONY_CALLS("<|channel|>commentary to=functions.", MARKER_OPTIONAL(" <|constrain|>json")),
                  HARMONY_CALLS(" to=functions.",
                                "<|channel|>commentary " MARKER_OPTIONAL("<|constrain|>") "json")}},
    {"glm45 glm47",
     .variants = {{.encoding = ARGUMENTS_TAGGED, .open = "<tool_call>", .key_open = "\n<arg_key>",
                   .key_close = "</arg_key>\n<arg_value>", .value_close = "</arg_value>",
                   .arguments_close = "\n</tool_call>"}}},
    {"deepseek_v3", .variants = {DEEPSEEK_CALLS("function<｜tool▁sep｜>", "\n```json\n", "\n```")}},
    {"deepseek_v31", .variants = {DEEPSEEK_CALLS("", "<｜tool▁sep｜>", "")}},
    {"deepseek_v32", .variants = {DSML("function_calls")}},
    {"deepseek_v4", .variants = {DSML("tool_calls")}},
    {"kimi_k2", .id_style = CALL_ID_NAMED,
     .variants = {CALL_LIST("<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.",
                            ":" MARKER_INDEX "<|tool_call_argument_begin|>", "<|tool_call_end|>",
                            "<|tool_calls_section_end|>")}},
    {"seed_oss", .variants = {FUNCTION_TAGS("seed:tool_call", "")}},
    {"minimax_m2", .variants = {MINIMAX_CALLS("\""), MINIMAX_CALLS("'"), MINIMAX_CALLS("")}},
    {"gemma4", .variants = {GEMMA_CALLS("<|tool_call>", "<|\"|>", "<tool_call|>")}},
    {"functiongemma", .variants = {GEMMA_CALLS("<start_function_call>", "<escape>", "<end_function_call>")}},
    {"pythonic llama4_pythonic",
     .variants = {PYTHON_CALLS(MARKER_OPTIONAL("<|python_start|>") "[", ", ",
                               "]" MARKER_OPTIONAL("<|python_end|>"))}},
    {"lfm2", .variants = {PYTHON_CALLS("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")}},
    {"olmo3", .variants = {PYTHON_CALLS("<function_calls>", "\n", "</function_calls>"), PYTHON_CALLS("", "\n", "")}},
    {"granite", .variants = {OBJECT_LIST("<|tool_call|>", ""), OBJECT_LIST("<tool_call>", ""), OBJECT_LIST("", "")}},
    {"granite-20b-fc", .variants = {TAGGED_OBJECT("<function_call> ", "")}},
    {"internlm",
     .variants = {{OBJECT("name", "parameters"), .open = "<|action_start|><|plugin|>\n",
                   .arguments_close = "}", .close = "<|action_end|>"}}},
    {"jamba hunyuan_a13b", .variants = {OBJECT_LIST("<tool_calls>", "</tool_calls>")}},
    {"longcat", .variants = {TAGGED_OBJECT("<longcat_tool_call>\n", "\n</longcat_tool_call>")}},
    {"phi4_mini_json", .variants = {INLINE_OBJECT_LIST("functools", "")}},
    {"xlam", .variants = {OBJECT_LIST("", ""), INLINE_OBJECT_LIST("```" MARKER_OPTIONAL("json") "\n", "\n```"),
                          OBJECT_LIST("[TOOL_CALLS]", ""), OBJECT_LIST("<tool_call>", "</tool_call>")}},
    {.names = "apertus beam cohere_command3 cohere_command4 deepseek_v41 dots gigachat3 hf hy_v3 hy_v4 inkling "
              "k2_horizon kimi_k3 ling3 mimo minicpm5 minimax_m3 muse muse_glimmer musespark1x plamo3 "
              "poolside_v1 step3 step5"},
    {},
};

const struct known_reasoning KNOWN_REASONING[] = {
    {"qwen3 deepseek_r1 deepseek_v3 glm45", .syntax = {"<think>", "</think>"}},
    {"mistral", .syntax = {"[THINK]", "[/THINK]"}},
    {"seed_oss", .syntax = {"<seed:think>", "</seed:think>"}},
    {"gemma4", .syntax = {"<|channel>thought", "<channel|>"}},
    {"cohere_command3 cohere_command4", .syntax = {"<|START_THINKING|>", "<|END_THINKING|>"}},
    {"granite", .syntax = {"Here is my thought process:", "Here is my response:"}},
    {"", .syntax = {"Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"}, "[END FINAL RESPONSE]"},
    {"", .syntax = {"<thinking>", "</thinking>"}},
    {.names = "beam deepseek_v4 deepseek_v41 ernie45 glm47 granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 "
              "hy_v4 inkling k2_horizon kimi_k2 kimi_k3 ling3 mimo minicpmv minimax_m2 minimax_m2_append_think "
              "minimax_m3 muse muse_glimmer musespark1x nemotron_v3 none olmo3 openai_gptoss plamo3 poolside_v1 "
              "step3 step3p5 step5"},
    {},
};
/* clang-format on */

/* Also appends `names` to `all_names`. */
static bool has_name(const char *names, const char *name, struct buf *all_names)
{
    buf_printf(all_names, "%s%s", *names ? " " : "", names);
    for (struct str rest = str_from(names); rest.size > 0;)
        if (str_is(str_split(&rest, ' '), name))
            return true;
    return false;
}

static_assert(offsetof(struct known_calls, names) == 0 && offsetof(struct known_reasoning, names) == 0);

/* `table` is either table, with rows of `row_bytes`. */
static const void *find_row(const void *table, size_t row_bytes, const char *flag, const char *name,
                            struct error *error)
{
    struct buf all_names = {};
    const char *row = table, *names;
    for (;; row += row_bytes) {
        memcpy((void *)&names, row, sizeof names);
        if (!names || has_name(names, name, &all_names))
            break;
    }
    if (!names)
        error_set(error, "%s: '%.64s' is not one of:%s", flag, name, all_names.data);
    buf_deinit(&all_names);
    return names ? row : nullptr;
}

const struct known_calls *known_calls_find(const char *name, struct error *error)
{
    return find_row(KNOWN_CALLS, sizeof *KNOWN_CALLS, "--tool-call-parser", name, error);
}

const struct known_reasoning *known_reasoning_find(const char *name, struct error *error)
{
    return find_row(KNOWN_REASONING, sizeof *KNOWN_REASONING, "--reasoning-parser", name, error);
}
