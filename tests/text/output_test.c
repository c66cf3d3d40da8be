/* Parsing reasoning and tool calls from generated text. Every case is parsed unsplit and in random
 * fragments. */
#include "tests/support/transcript.h"
#include "tests/text/template_support.h"
#include "text/template.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char TOOLS[] =
    "[{`function`: {`name`: `f`, `parameters`: {`$defs`: {`a/b`: {`type`: `integer`}}, `properties`: {"
    "  `text`: {`type`: `string`}, `count`: {`$ref`: `#/$defs/a~1b`}, `flag`: {`type`: `boolean`},"
    "  `list`: {`type`: `array`}, `maybe`: {`anyOf`: [{`type`: `string`}, {`type`: `null`}]},"
    "  `either`: {`type`: [`string`, `integer`]}, `code`: {`enum`: [`1`, `2`]}}}}},"
    " {`type`: `function`, `function`: {`name`: `g`}}]";

static const char STRICT_TOOLS[] =
    "[{`function`: {`name`: `f`, `strict`: true}}, {`function`: {`name`: `g`}}]";

struct plan_options {
    const char *parser, *reasoning_parser; /* nullptr parser: hermes */
    const char *tools, *choice, *prompt;   /* nullptr tools: TOOLS */
    const char *stop;
    bool single_call, json_object, is_truncated;
};

struct example {
    const char *text, *transcript;
};

/* Formats live until the process ends, as in the daemon. */
static const struct output_format *get_format(struct plan_options options)
{
    static struct {
        const char *parser, *reasoning_parser;
        struct output_format *format;
    } formats[32];
    const char *parser = options.parser ? options.parser : "hermes";
    size_t index = 0;
    while (formats[index].format &&
           (formats[index].parser != parser || formats[index].reasoning_parser != options.reasoning_parser))
        index++;
    if (!formats[index].format) {
        struct error error;
        struct chat_template *chat =
            template_create(STR("{{ tools }}{{ messages[0].content }}"), nullptr, &error);
        formats[index] = (typeof(*formats)){
            parser, options.reasoning_parser,
            output_format_create(
                (struct output_format_sources){chat, nullptr, parser, options.reasoning_parser}, &error)};
        cr_assert(formats[index].format, "%s", error.message);
        template_destroy(chat);
    }
    return formats[index].format;
}

static struct output_plan *create_plan(struct plan_options options, struct error *error)
{
    struct json *tools = parse_requoted(options.tools ? options.tools : TOOLS);
    struct json *choice = parse_requoted(options.choice ? options.choice : "null");
    struct output_request request = {.tools = tools,
                                     .tool_choice = choice,
                                     .parallel_tool_calls = !options.single_call,
                                     .json_object = options.json_object,
                                     .prompt = str_from(options.prompt ? options.prompt : "")};
    struct output_plan *plan = output_plan_create(get_format(options), &request, error);
    json_free(tools);
    json_free(choice);
    return plan;
}

static void check_splits(struct transcript_options options, struct str text, struct str expected,
                         uint64_t seed, int split_count)
{
    struct rng rng = {seed};
    for (int split = 0; split <= split_count; split++) {
        struct buf transcript = {};
        transcript_record(options, text, split > 0 ? &rng : nullptr, &transcript);
        if (!str_equal(buf_str(&transcript), expected))
            cr_assert_fail("seed %" PRIu64 ", split %d of\n%.*s\ngot\n%s\nexpected\n%.*s", seed, split,
                           STR_ARG(text), buf_str(&transcript).data, STR_ARG(expected));
        buf_deinit(&transcript);
    }
}

static void check_examples(struct plan_options options, const struct example *examples, size_t count)
{
    struct error error;
    struct output_plan *plan = create_plan(options, &error);
    cr_assert(plan, "%s", error.message);
    struct str stop = str_from(options.stop ? options.stop : "");
    struct stop_table *stops = stop_table_create(&stop, 1, false);
    for (size_t i = 0; i < count; i++) {
        char *text = requote(examples[i].text);
        char *transcript = requote(examples[i].transcript);
        check_splits((struct transcript_options){plan, stops, options.is_truncated}, str_from(text),
                     str_from(transcript), i, 30);
        free(text);
        free(transcript);
    }
    stop_table_destroy(stops);
    output_plan_destroy(plan);
}

Test(output, hermes)
{
    static const struct example examples[] = {
        {"<tool_call>\n{`name`: `f`, `arguments`: {`count`: 1}}\n</tool_call>",
         "|call:f|arguments:{`count`: 1}"},
        {"On "
         "it.\n\n<tool_call>{`name`:`f`,`arguments`:{}}</tool_call>\n<tool_call>{`name`:`g`}</tool_call>\n",
         "|content:On it.|call:f|arguments:{}|call:g|arguments:{}"},
        {"<tool_call>{`name`:`f`,`arguments`:{`text`:`}}</tool_call>\\`é`}}</tool_call>\nDone.",
         "|call:f|arguments:{`text`:`}}</tool_call>\\`é`}|content:Done."},
        {"<tool_call>{`arguments`: {`a`: [1]}, `name`: `f`}</tool_call>", "|call:f|arguments:{`a`: [1]}"},
        {"<tool_call>{`name`: `f`, `arguments`: `{\\`a\\`: 1}`}</tool_call>", "|call:f|arguments:{`a`: 1}"},
        {"<tool_call>{`name`: `f`, `arguments`: null}</tool_call>", "|call:f|arguments:{}"},
        {"<tool_call>{`name`: `invented`, `arguments`: {}}", "|call:invented|arguments:{}"},
        {"<tool_call>{`name`: `f`, `arguments`: {`text`: `cut sh",
         "|call:f|arguments:{`text`: `cut sh|unclosed:"},
        {"a < b <tool_cal <tool_call> is a tag ", "|content:a < b <tool_cal <tool_call> is a tag "},
        {"<tool_call>{name: f}</tool_call>", "|unclosed:"},
        {"So:\n<tool_call>\n{'name': 'f'}\n</tool_call>\nDone.", "|content:So:\nDone.|unclosed:"},
        {"<tool_call>{`name`: 7}<tool_call>{`name`: `g`}</tool_call>", "|call:g|arguments:{}|unclosed:"},
        {"Not <tool_call>{name: f}</tool_call>", "|content:Not <tool_call>{name: f}</tool_call>"},
        {"<tool_call>\n{`name`: `f", "|unclosed:"},
        {"{`name`: `f`, `arguments`: {}}", "|content:{`name`: `f`, `arguments`: {}}"},
        {" \n", "|content: \n"},
        {"", ""},
    };
    check_examples((struct plan_options){}, examples, COUNT_OF(examples));
}

#define XML_CALL(name, body) "<tool_call>\n<function=" name ">\n" body "</function>\n</tool_call>"
#define XML_VALUE(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"

Test(output, xml_values_take_their_type_from_the_schema)
{
    static const struct example examples[] = {
        {XML_CALL("f", XML_VALUE("text", "42") XML_VALUE("count", "42") XML_VALUE("code", "1")),
         "|call:f|arguments:{`text`: `42`, `count`: 42, `code`: `1`}"},
        {XML_CALL("f", XML_VALUE("flag", "True") XML_VALUE("list", "[1, `é`]") XML_VALUE("maybe", "None")),
         "|call:f|arguments:{`flag`: true, `list`: [1, `é`], `maybe`: null}"},
        {XML_CALL("f", XML_VALUE("maybe", "None of these, really") XML_VALUE("count", "many")),
         "|call:f|arguments:{`maybe`: `None of these, really`, `count`: `many`}"},
        {XML_CALL("f", XML_VALUE("either", "123456789012345678901234") XML_VALUE("other", "1.5")),
         "|call:f|arguments:{`either`: 123456789012345678901234, `other`: 1.5}"},
        {XML_CALL("f", XML_VALUE("text", "\n  <b>`é`\\\t</function>\n")),
         "|call:f|arguments:{`text`: `\\n  <b>\\`é\\`\\\\\\t</function>\\n`}"},
        {XML_CALL("f", XML_VALUE("text", "")), "|call:f|arguments:{`text`: ``}"},
        {"Sure.\n\n" XML_CALL("g", "") "\n" XML_CALL("f", "<parameter=text>a</parameter>"),
         "|content:Sure.|call:g|arguments:{}|call:f|arguments:{`text`: `a`}"},
        {"<function=g>\n</function>", "|call:g|arguments:{}"},
        {XML_CALL("`f`", XML_VALUE("text", "a")), "|unclosed:"},
        {XML_CALL("g", "") "\n" XML_CALL("", "") "\nDone.", "|call:g|arguments:{}|content:Done.|unclosed:"},
        {"Write <function=name> for it", "|content:Write <function=name> for it"},
        {"<tool_call>\n<function=f>\n<parameter=text>\ncut sh",
         "|call:f|arguments:{`text`: `cut sh|unclosed:"},
    };
    check_examples((struct plan_options){.parser = "qwen3_coder"}, examples, COUNT_OF(examples));
}

Test(output, llama)
{
    static const struct example examples[] = {
        {"{`name`: `f`, `parameters`: {`count`: 1}}", "|call:f|arguments:{`count`: 1}"},
        {"<|python_tag|>{`type`: `function`, `name`: `f`, `parameters`: {}}; {`name`: `g`, `arguments`: {}}",
         "|call:f|arguments:{}|call:g|arguments:{}"},
        {"{`name`: `Ada`, `born`: 1815}", "|content:{`name`: `Ada`, `born`: 1815}"},
        {"{`answer`: 42}", "|content:{`answer`: 42}"},
        {"Use {`name`: `f`, `parameters`: {}}", "|content:Use {`name`: `f`, `parameters`: {}}"},
        {"<|python_tag|>print(1)", "|content:print(1)"},
    };
    check_examples((struct plan_options){.parser = "llama3_json"}, examples, COUNT_OF(examples));
}

Test(output, mistral)
{
    static const struct example examples[] = {
        {"[TOOL_CALLS] [{`name`: `f`, `arguments`: {`list`: [1]}, `id`: `abcDEF123`}, {`name`: `g`}]",
         "|call:f|arguments:{`list`: [1]}|call:g|arguments:{}"},
        {"See [1].[TOOL_CALLS]f[ARGS]{`count`: 1}[TOOL_CALLS]g[CALL_ID]abcDEF123[ARGS]{}",
         "|content:See [1].|call:f|arguments:{`count`: 1}|call:g|arguments:{}"},
        {"[TOOL_CALLS] [{name: f, arguments: {list: [1]}}]", "|unclosed:"},
        {"[TOOL_CALLS]g{}", "|call:g|arguments:{}"},
        {"[{`name`: `f`, `arguments`: {}}]", "|content:[{`name`: `f`, `arguments`: {}}]"},
    };
    check_examples((struct plan_options){.parser = "mistral"}, examples, COUNT_OF(examples));
}

#define CALL_G "<tool_call>{`name`: `g`, `arguments`: {}}</tool_call>"

Test(output, tool_choice_and_parallel_tool_calls_limit_the_calls)
{
    check_examples((struct plan_options){.choice = "`none`"}, &(struct example){CALL_G, "|content:" CALL_G},
                   1);
    check_examples((struct plan_options){.tools = "[]"}, &(struct example){CALL_G, "|content:" CALL_G}, 1);
    check_examples((struct plan_options){.single_call = true},
                   &(struct example){CALL_G "\n" CALL_G, "|call:g|arguments:{}"}, 1);
    check_examples((struct plan_options){.json_object = true},
                   &(struct example){"{`a`: `<tool_call>{}`}", "|content:{`a`: `<tool_call>{}`}"}, 1);
}

Test(output, reasoning_is_separated_from_content)
{
    static const struct example examples[] = {
        {"<think>\nA\n\nB\n</think>\n\nC\n", "|reasoning:A\n\nB|content:C\n"},
        {"\n<think></think>C", "|content:C"},
        {"<think>a </thin </ é<</think>" CALL_G, "|reasoning:a </thin </ é<|call:g|arguments:{}"},
        {"<think>A </thi", "|reasoning:A </thi"},
        {"[THINK]A[/THINK]B", "|reasoning:A|content:B"},
        {"Say <think>a</think>", "|content:Say <think>a</think>"},
        {" <thinker>", "|content: <thinker>"},
    };
    check_examples((struct plan_options){.reasoning_parser = "qwen3"}, examples, COUNT_OF(examples));
    check_examples((struct plan_options){.prompt = "<user>What is <think> for?<assistant>"}, examples,
                   COUNT_OF(examples));
    check_examples((struct plan_options){.reasoning_parser = "none", .prompt = "<think>"},
                   &(struct example){"<think>A</think>B", "|content:<think>A</think>B"}, 1);
}

Test(output, the_template_may_open_the_reasoning)
{
    static const struct example examples[] = {
        {"A\n</think>\n\nB", "|reasoning:A|content:B"},
        {"<think>\nA</think>B", "|reasoning:A|content:B"},
        {"<b>A", "|reasoning:<b>A"},
        {"</think>B</think>", "|content:B</think>"},
    };
    check_examples((struct plan_options){.prompt = "<assistant><think>\n"}, examples, COUNT_OF(examples));
}

#define PARSED_G "|call:g|arguments:{}"

Test(output, a_call_in_reasoning_counts_only_if_the_model_ends_its_turn_there)
{
    static const struct example examples[] = {
        {"<think>A\n" CALL_G "\n" CALL_G "\n", "|reasoning:A" PARSED_G PARSED_G},
        {"<think>A " CALL_G " B</think>C", "|reasoning:A " CALL_G " B|content:C"},
        {"<think>" CALL_G "</think>" CALL_G, "|reasoning:" CALL_G PARSED_G},
        {"<think>A <tool_call> B", "|reasoning:A <tool_call> B"},
        {"<think><tool_call>{`name`: `f`, `arguments`: {`a",
         "|reasoning:<tool_call>{`name`: `f`, `arguments`: {`a"},
    };
    check_examples((struct plan_options){}, examples, COUNT_OF(examples));
    check_examples((struct plan_options){.is_truncated = true},
                   &(struct example){"<think>" CALL_G, "|reasoning:" CALL_G}, 1);
    check_examples((struct plan_options){.choice = "`none`"},
                   &(struct example){"<think>" CALL_G, "|reasoning:" CALL_G}, 1);
    check_examples((struct plan_options){.parser = "qwen3_coder", .prompt = "<think>\n"},
                   &(struct example){"A\n\n" XML_CALL("g", ""), "|reasoning:A" PARSED_G}, 1);
}

Test(output, a_missing_value_close_is_implied)
{
    static const struct example examples[] = {
        {XML_CALL("f", "<parameter=text>\na\n" XML_VALUE("count", "1")),
         "|call:f|arguments:{`text`: `a`, `count`: 1}"},
        {XML_CALL("f", "<parameter=count>1<parameter=text>a\n") "\n" XML_CALL("g", ""),
         "|call:f|arguments:{`count`: 1, `text`: `a`}" PARSED_G},
        {"<function=f>\n<parameter=text>\na\n</function>", "|call:f|arguments:{`text`: `a`}"},
        {XML_CALL("f", XML_VALUE("text", "Write <parameter=x>\n</function> here")),
         "|call:f|arguments:{`text`: `Write <parameter=x>\\n</function> here`}"},
        {"<tool_call>\n<function=f>\n" XML_VALUE("count", "1") "</tool_call>",
         "|call:f|arguments:{`count`: 1}"},
        {"<tool_call>\n<function=f>\n" XML_VALUE("count", "1"), "|call:f|arguments:{`count`: 1|unclosed:"},
    };
    check_examples((struct plan_options){.parser = "qwen3_coder"}, examples, COUNT_OF(examples));
    check_examples(
        (struct plan_options){.parser = "glm45"},
        &(struct example){
            "<tool_call>f<arg_key>text</arg_key><arg_value>a<arg_key>count</arg_key><arg_value>1</tool_call>",
            "|call:f|arguments:{`text`: `a`, `count`: 1}"},
        1);
}

Test(output, a_quoted_call_of_a_tool_that_was_not_offered_is_content)
{
    static const char *const calls[][2] = {
        {"hermes", "<tool_call>\n{\"name\": \"h\", \"arguments\": {\"a\": 1}}\n</tool_call>"},
        {"hermes", "<tool_call>{\"arguments\": {}, \"name\": \"h\"}</tool_call>"},
        {"qwen3_coder", XML_CALL("h", XML_VALUE("a", "1"))},
        {"mistral", "[TOOL_CALLS][{\"name\": \"h\", \"arguments\": {}}]"},
        {"mistral", "[TOOL_CALLS]h[ARGS]{}"},
        {"gemma4", "<|tool_call>call:h{a:1}<tool_call|>"},
    };
    static const char *const quotes[][2] = {
        {"See:\n```xml\n", "\n```\nOK"}, {"~~~\n", "\n~~~"}, {"`", "`"}, {"Write ", "."}};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        struct error error;
        struct output_plan *plan = create_plan((struct plan_options){.parser = calls[i][0]}, &error);
        struct buf expected = {};
        for (size_t j = 0; j < COUNT_OF(quotes); j++) {
            buf_truncate(&expected, 0);
            buf_printf(&expected, "|content:%s%s%s", quotes[j][0], calls[i][1], quotes[j][1]);
            check_splits((struct transcript_options){.plan = plan},
                         str_from(expected.data + strlen("|content:")), buf_str(&expected), j, 10);
        }
        struct buf text = {};
        buf_printf(&text, "```\ncode\n```\n%s", calls[i][1]);
        transcript_record((struct transcript_options){.plan = plan}, buf_str(&text), nullptr, &expected);
        cr_assert(strstr(expected.data, "```|call:h|"), "%s", expected.data);
        buf_deinit(&text);
        buf_deinit(&expected);
        output_plan_destroy(plan);
    }
}

Test(output, python_and_gemma_literals_become_json)
{
    static const struct example python[] = {
        {"[f(text='it\\'s `é`\\n\\x41\\d', list=[1, (2.5, None), {'a': True},], count=-3), g()]",
         "|call:f|arguments:{`text`: `it's \\`é\\`\\n\\u0041\\\\d`, `list`: [1, [2.5, null], {`a`: true}], "
         "`count`: -3}" PARSED_G},
        {"[first(a=1)] is a list", "|content:[first(a=1)] is a list"},
        {"[f(list=[1", "|call:f|arguments:{`list`: [|unclosed:"},
    };
    static const struct example gemma[] = {
        {"<|tool_call>call:f{text:<|`|>a\\n`b`,}\n<|`|>,list:[{a b:null}],code:bare}<tool_call|>Done",
         "|call:f|arguments:{`text`: `a\\\\n\\`b\\`,}\\n`, `list`: [{`a b`: null}], `code`: "
         "`bare`}|content:Done"},
        {"<|tool_call>call:f{count:1<tool_call|>", "|call:f|arguments:{`count`: |unclosed:"},
    };
    check_examples((struct plan_options){.parser = "pythonic"}, python, COUNT_OF(python));
    check_examples((struct plan_options){.parser = "gemma4"}, gemma, COUNT_OF(gemma));
}

#define ANALYSIS "<|channel|>analysis<|message|>A<|end|><|start|>assistant"

Test(output, harmony)
{
    static const struct example examples[] = {
        {ANALYSIS "<|channel|>final<|message|>B<|return|>", "|reasoning:A|content:B"},
        {ANALYSIS "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{`count`: 1}<|call|>",
         "|reasoning:A|call:f|arguments:{`count`: 1}"},
        {" to=functions.g<|channel|>commentary json<|message|>{}", PARSED_G},
        {"<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>analysis to=functions.g "
         "code<|message|>{}",
         "|content:On it." PARSED_G},
        {"<|channel|>analysis to=python<|message|>1 + 1<|call|>", "|reasoning:1 + 1"},
        {"<|channel|>commentary to=functions.f<|message|>{`count`:", "|call:f|arguments:{`count`:|unclosed:"},
        {ANALYSIS "<|channel|>commentary to=func", "|reasoning:A|unclosed:"},
        {"to be continued", "|content:to be continued"},
    };
    check_examples((struct plan_options){.parser = "openai"}, examples, COUNT_OF(examples));
}

#define CALL_F "<tool_call>{`name`: `f`, `arguments`: {`text`: `END`}}</tool_call>"
#define PARSED_F "|call:f|arguments:{`text`: `END`}"

Test(output, stop_strings_match_neither_in_reasoning_nor_under_a_grammar)
{
    static const struct example unconstrained[] = {
        {"<think>A END B</think>C END D", "|reasoning:A END B|content:C |stop:0"},
        {CALL_F, "|call:f|arguments:{`text`: `|unclosed:|stop:0"},
        {CALL_G "END" CALL_G, PARSED_G "|stop:0"},
    };
    static const struct example strict[] = {
        {"EN" CALL_F "A END" CALL_G, "|content:EN" PARSED_F "|content:A |stop:0"},
        {"END<tool_call>{`name`: `f`, `arguments`: {", "|stop:0"},
    };
    check_examples((struct plan_options){.stop = "END"}, unconstrained, COUNT_OF(unconstrained));
    check_examples((struct plan_options){.stop = "END", .tools = STRICT_TOOLS}, strict, COUNT_OF(strict));
    check_examples((struct plan_options){.stop = "END", .choice = "`required`"},
                   &(struct example){CALL_F, PARSED_F}, 1);
    check_examples((struct plan_options){.stop = "END", .json_object = true, .tools = "[]"},
                   &(struct example){"{`a`: `END`}", "|content:{`a`: `END`}"}, 1);
    check_examples(
        (struct plan_options){.stop = "A", .parser = "openai"},
        &(struct example){ANALYSIS "<|channel|>final<|message|>BAC", "|reasoning:A|content:B|stop:0"}, 1);
}

static void append_arguments(void *context, const struct output_event *event)
{
    if (event->kind == OUTPUT_CALL_ARGUMENTS)
        buf_append(context, event->text);
}

Test(output, arguments_stream_before_their_call_ends)
{
    static const char *const cases[][2] = {
        {"hermes", "<tool_call>{\"name\": \"f\", \"arguments\": {\"text\": \"so far"},
        {"qwen3_coder", "<tool_call><function=f><parameter=text>\nso far"},
        {"llama3_json", "{\"name\": \"f\", \"parameters\": {\"text\": \"so far"},
        {"mistral", "[TOOL_CALLS][{\"name\": \"f\", \"arguments\": {\"text\": \"so far"},
        {"mistral", "[TOOL_CALLS]f[ARGS]{\"text\": \"so far"},
        {"gemma4", "<|tool_call>call:f{text:<|\"|>so far"},
        {"pythonic", "[f(text='so far"},
        {"openai", "<|channel|>commentary to=functions.f<|message|>{\"text\": \"so far"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct buf arguments = {};
        struct output_plan *plan = create_plan((struct plan_options){.parser = cases[i][0]}, &error);
        struct output_parser *parser = output_parser_create(plan, nullptr, append_arguments, &arguments);
        output_parser_feed(parser, str_from(cases[i][1]));
        cr_assert_str_eq(buf_str(&arguments).data, "{\"text\": \"so far");
        output_parser_destroy(parser);
        output_plan_destroy(plan);
        buf_deinit(&arguments);
    }
}

Test(output, any_split_of_any_text_parses_the_same)
{
    static const char *const fragments[] = {"<think>",
                                            "</think>",
                                            "<tool_call>",
                                            "</tool_call>",
                                            "<function=f>",
                                            "</function>",
                                            "<parameter=text>",
                                            "<parameter=maybe>",
                                            "<parameter=count>",
                                            "</parameter>",
                                            "[TOOL_CALLS]",
                                            "[ARGS]",
                                            "<|python_tag|>",
                                            "<|tool_call>call:f{",
                                            "<tool_call|>",
                                            "<|\"|>",
                                            "<tool_call>f<arg_key>text</arg_key><arg_value>",
                                            "</arg_value>",
                                            "[f(text=",
                                            ")",
                                            ":",
                                            "'",
                                            "```",
                                            "<|channel|>analysis<|message|>",
                                            " to=functions.f<|message|>",
                                            "<|end|>",
                                            "<function=f><parameter=list>",
                                            "[TOOL_CALLS]f[ARGS]{",
                                            "{\"name\": \"f\"",
                                            ", \"arguments\": {",
                                            "\"parameters\":",
                                            "<tool_call>{\"name\":\"g\",\"arguments\":{",
                                            "{",
                                            "}",
                                            "}}",
                                            "[",
                                            "]",
                                            "\"",
                                            "\\",
                                            ",",
                                            ";",
                                            "<",
                                            "</",
                                            "\n",
                                            "\n",
                                            " ",
                                            "f",
                                            "7",
                                            "null",
                                            "é",
                                            "🙂"};
    static const char *const parsers[] = {"hermes", "qwen3_coder", "llama3_json", "mistral",
                                          "gemma4", "glm45",       "pythonic",    "openai"};
    static const char *const choices[] = {"`auto`", "`auto`", "`required`", "`none`"};
    enum { SEED_COUNT = 6000 };
    int with_calls = 0;
    struct stop_table *stops = stop_table_create((struct str[]){STR("é\n"), STR("7}")}, 2, false);
    for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
        struct rng rng = {seed};
        struct error error;
        struct plan_options options = {.parser = parsers[rng_next_in_range(&rng, 0, COUNT_OF(parsers) - 1)]};
        options.tools = seed % 5 ? nullptr : STRICT_TOOLS;
        options.choice = choices[rng_next_in_range(&rng, 0, 3)];
        options.prompt = rng_next_bool(&rng, 0.2) ? "<think>" : "";
        options.single_call = rng_next_bool(&rng, 0.2);
        struct output_plan *plan = create_plan(options, &error);
        struct buf text = {}, unsplit = {};
        for (uint32_t remaining = rng_next_in_range(&rng, 1, 40); remaining > 0; remaining--)
            buf_append(&text, str_from(fragments[rng_next_in_range(&rng, 0, COUNT_OF(fragments) - 1)]));
        struct transcript_options parse = {plan, seed % 3 ? nullptr : stops, seed % 2};
        transcript_record(parse, buf_str(&text), nullptr, &unsplit);
        if (strstr(buf_str(&unsplit).data, "|BROKEN"))
            cr_assert_fail("seed %" PRIu64 ": %s", seed, unsplit.data);
        with_calls += strstr(buf_str(&unsplit).data, "|call:") != nullptr;
        check_splits(parse, buf_str(&text), buf_str(&unsplit), seed, 4);
        buf_deinit(&text);
        buf_deinit(&unsplit);
        output_plan_destroy(plan);
    }
    stop_table_destroy(stops);
    cr_assert_gt(with_calls, SEED_COUNT / 10);
}

Test(output, invalid_tools_and_tool_choice_errors_name_the_field)
{
    static const char *const cases[][3] = {
        {"{}", nullptr, "tools: must be an array"},
        {"[1]", nullptr, "tools[0]: "},
        {"[{`type`: `web_search`}]", nullptr, "tools[0].type: "},
        {"[{`type`: `function`}]", nullptr, "tools[0].function: "},
        {"[{`function`: {`name`: `a\\u0000`}}]", nullptr, "tools[0].function.name: "},
        {"[{`function`: {`name`: `a`}}, {`function`: {`name`: `<b>`}}]", nullptr, "tools[1].function.name: "},
        {"[{`function`: {`name`: `a`, `parameters`: []}}]", nullptr, "tools[0].function.parameters: "},
        {"[{`function`: {`name`: `a`, `strict`: 1}}]", nullptr, "tools[0].function.strict: "},
        {"null", "`required`", "tool_choice: "},
        {nullptr, "`any`", "tool_choice: "},
        {nullptr, "{`type`: `function`, `function`: {`name`: `h`}}", "tool_choice: names the function 'h'"},
        {nullptr, "{`type`: `allowed_tools`, `allowed_tools`: {`mode`: `auto`}}",
         "tool_choice.allowed_tools: "},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        cr_assert_null(
            create_plan((struct plan_options){.tools = cases[i][0], .choice = cases[i][1]}, &error), "%zu",
            i);
        cr_assert(str_starts_with(str_from(error.message), str_from(cases[i][2])), "%s", error.message);
    }
}

Test(output, special_tokens_that_mark_calls_reach_the_parser)
{
    struct error error;
    struct output_plan *plan = create_plan((struct plan_options){.parser = "mistral"}, &error);
    cr_assert(output_plan_is_marker_token(plan, STR("[TOOL_CALLS]")));
    cr_assert(output_plan_is_marker_token(plan, STR("</think>")));
    cr_assert_not(output_plan_is_marker_token(plan, STR("<|python_tag|>")));
    output_plan_destroy(plan);
    plan = create_plan((struct plan_options){.parser = "mistral", .choice = "`none`"}, &error);
    cr_assert_not(output_plan_is_marker_token(plan, STR("[TOOL_CALLS]")));
    output_plan_destroy(plan);
}
