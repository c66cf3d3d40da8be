#include "tests/support/marker_model.h"

#include "text/template.h"

#include <assert.h>

/* The first few are special tokens, as in their models. */
static const char *const MARKERS[] = {"[TOOL_CALLS]",
                                      "[ARGS]",
                                      "<|python_tag|>",
                                      "<|\"|>",
                                      "</arg_value>",
                                      "<|message|>",
                                      "<think>",
                                      "</think>",
                                      "<tool_call>",
                                      "</tool_call>",
                                      "<function=",
                                      "</function>",
                                      "<parameter=",
                                      "\n</parameter>",
                                      "{\"name\":",
                                      "\"}}",
                                      "null",
                                      "true",
                                      "\n\n",
                                      "</parameter>",
                                      "</｜DSML｜parameter>",
                                      "<|end|><|start|>assistant",
                                      "<｜DSML｜invoke",
                                      "<｜DSML｜parameter name=\"",
                                      "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
                                      "<|tool_calls_section_begin|>",
                                      "<|tool_call>",
                                      "[simple("};
enum { SPECIAL_COUNT = 6, MARKER_COUNT = sizeof MARKERS / sizeof *MARKERS };

void marker_model_init(struct marker_model *model)
{
    struct buf json = {};
    buf_append(&json, STR("{\"decoder\":{\"type\":\"ByteFallback\"},\"added_tokens\":["));
    for (int i = 0; i < MARKER_COUNT; i++) {
        json_write_comma(&json);
        buf_printf(&json, "{\"id\":%d,\"special\":%s,\"content\":", 256 + i,
                   i < SPECIAL_COUNT ? "true" : "false");
        json_write_string(&json, str_from(MARKERS[i]));
        buf_push(&json, '}');
    }
    buf_append(&json, STR("],\"model\":{\"type\":\"BPE\",\"byte_fallback\":true,\"merges\":[],\"vocab\":{"));
    for (int byte = 0; byte < 256; byte++) {
        json_write_comma(&json);
        buf_printf(&json, "\"<0x%02X>\":%d", byte, byte);
    }
    buf_append(&json, STR("}}}"));
    struct error error;
    model->tokenizer = tokenizer_parse(buf_str(&json), &error);
    assert(model->tokenizer);
    buf_deinit(&json);

    walker_init(&model->walker, model->tokenizer);
    for (int i = 0; i < MARKER_COUNT; i++)
        token_list_push(&model->walker.closing_tokens, 256 + i);
}

void marker_model_deinit(struct marker_model *model)
{
    walker_deinit(&model->walker);
    tokenizer_destroy(model->tokenizer);
}

struct output_request marker_model_parse_request(const struct json *body)
{
    const struct json *parallel = json_get(body, "parallel_tool_calls");
    return (struct output_request){
        .tools = json_get(body, "tools"),
        .tool_choice = json_get(body, "tool_choice"),
        .parallel_tool_calls = !parallel || json_is_true(parallel),
        .schema = json_get(body, "schema"),
        .prompt = json_get_string(json_get(body, "prompt")),
    };
}

struct output_format *marker_model_create_format(const struct json *body, const struct tokenizer *tokenizer,
                                                 struct error *error)
{
    const struct json *source = json_get(body, "template");
    struct chat_template *chat =
        template_create(source ? json_get_string(source) : STR("{{ messages[0].content }}"),
                        json_get(body, "tokenizer_config"), error);
    struct output_format_sources sources = {chat, tokenizer,
                                            json_get_string(json_get(body, "tool_parser")).data,
                                            json_get_string(json_get(body, "reasoning_parser")).data};
    struct output_format *format = chat ? output_format_create(sources, error) : nullptr;
    template_destroy(chat);
    return format;
}
