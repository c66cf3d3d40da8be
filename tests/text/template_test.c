/* Loading templates from a model directory, and rendering OpenAI requests with them. */
#include "base/file.h"
#include "tests/text/template_support.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CALLS(body) "{% for m in messages %}{% for c in m.tool_calls %}" body "{% endfor %}{% endfor %}"
#define BODY_WITH_CALL(call) \
    "{`messages`: [{`role`: `assistant`, `content`: null, `tool_calls`: [" call "]}]}"
#define ARGUMENTS(value) BODY_WITH_CALL("{`id`: `call_1`, `function`: {`arguments`: " value ", `name`: `f`}}")

Test(template, parts_give_the_prompt_of_their_joined_text_in_every_role)
{
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        struct buf body = {}, expected = {};
        buf_printf(&body,
                   "{`messages`: [{`role`: `%s`, `content`: [{`type`: `text`, `text`: `a`}, "
                   "{`type`: `text`, `text`: `b`}]}]}",
                   roles[i]);
        buf_printf(&expected, "<%s>a\nb", roles[i]);
        check_source(TURNS, body.data, expected.data);
        buf_deinit(&body);
        buf_deinit(&expected);
    }
}

Test(template, a_template_that_reads_only_parts_gets_parts)
{
    check_source("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", "{" USER_MESSAGES "}",
                 "hi");
}

Test(template, a_nul_is_text)
{
    check_source("{{ (messages[0].content|trim ~ messages[1].content)|tojson }}",
                 "{`messages`: [{`role`: `user`, `content`: `a\\u0000b`}, {`role`: `user`, `content`: `c`}]}",
                 "`a\\u0000bc`");
}

Test(template, past_arguments_are_converted_to_an_object)
{
    const char *source = CALLS("{{ m.content }}{{ c.function|tojson }}");
    check_source(source, ARGUMENTS("`{\\`a\\`:1.0}`"), "{`name`: `f`, `arguments`: {`a`: 1.0}}");
    check_source(source, ARGUMENTS("{`a`: null}"), "{`name`: `f`, `arguments`: {`a`: null}}");
    check_source(source, ARGUMENTS("``"), "{`name`: `f`, `arguments`: {}}");
    check_source(source, ARGUMENTS("`{\\`a`"), "{`name`: `f`, `arguments`: {}}");
    check_source(source, ARGUMENTS("null"), "{`name`: `f`, `arguments`: {}}");
}

Test(template, a_template_that_joins_arguments_to_text_gets_their_text)
{
    const char *source = CALLS("{{ '>' + c.function.arguments }}");
    check_source(source, ARGUMENTS("`{\\`a\\`:1}`"), ">{`a`:1}");
    check_source(source, ARGUMENTS("{`a`:1}"), ">{`a`: 1}");
}

Test(template, call_ids_are_shortened_consistently_if_the_template_requires_it)
{
    check_source(
        CALLS("{{ raise_exception('') if c.id|length != 9 }}{{ c.function.arguments.a }}"
              "{{ c.id == messages[-1].tool_call_id }}"),
        "{`messages`: [{`role`: `assistant`, `tool_calls`: [{`id`: `call_1`, `function`: {`name`: `f`}},"
        " {`id`: `call_2`, `function`: {`name`: `f`}}]}, {`role`: `tool`, `tool_call_id`: `call_2`, "
        "`content`: ``}]}",
        "FalseTrue");
}

Test(template, nulls_and_empty_lists_of_calls_are_absent)
{
    check_source(
        "{{ messages[0]|list }} {{ tools }} {{ x is defined }}",
        "{`messages`: [{`role`: `assistant`, `content`: `a`, `name`: null, `tool_calls`: []}], `tools`: [],"
        " `kwargs`: {`x`: null}}",
        "['role', 'content'] None False");
}

Test(template, variables_come_from_the_request)
{
    check_source(
        "{{ add_generation_prompt }} {{ n + 1 }} {{ reasoning_effort }} {{ documents[0].text }} "
        "{{ strftime_now('%d %b %Y') }} {{ messages[0].reasoning_content }}",
        "{`messages`: [{`role`: `assistant`, `reasoning`: `hm`}], `kwargs`: {`n`: 1}, `reasoning_effort`: "
        "`low`,"
        " `documents`: [{`text`: `doc`}], `add_generation_prompt`: false}",
        "False 2 low doc 15 Jan 2026 hm");
}

Test(template, a_continued_message_ends_the_prompt)
{
    const char *body =
        "{`messages`: [{`role`: `assistant`, `content`: `Once `}], `continue_final_message`: true,"
        " `add_generation_prompt`: false}";
    check_source(TURNS "<end>", body, "<assistant>Once ");
    check_source("{{ messages[0].content|trim }}<end>", body, "Once");
    check_source("<end>", body, "error: continue_final_message: ");
    check_source(TURNS, "{" USER_MESSAGES ", `continue_final_message`: true}",
                 "error: add_generation_prompt");
}

Test(template, a_bad_request_names_its_field)
{
    static const char *const cases[][2] = {
        {"{}", "error: messages: "},
        {"{`messages`: []}", "error: messages: "},
        {"{`messages`: [1]}", "error: messages[0]: "},
        {"{`messages`: [{`role`: `robot`, `content`: ``}]}", "error: messages[0].role: "},
        {"{`messages`: [{`role`: `user`}]}", "error: messages[0].content: "},
        {"{`messages`: [{`role`: `user`, `content`: [{`type`: `image_url`}]}]}",
         "error: messages[0].content[0].type: 'image_url'"},
        {"{`messages`: [{`role`: `user`, `content`: [{`type`: `text`}]}]}", "error: content[0].text: "},
        {"{`messages`: [{`role`: `tool`, `content`: ``, `tool_call_id`: 1}]}",
         "error: messages[0].tool_call_id: "},
        {BODY_WITH_CALL("{}"), "error: messages[0].tool_calls[0].function.name: "},
        {ARGUMENTS("[]"),
         "error: messages[0].tool_calls[0].function.arguments: must be a string or an object"},
        {"{" USER_MESSAGES ", `tools`: [{}]}", "error: tools[0].function: "},
        {"{" USER_MESSAGES ", `kwargs`: []}", "error: chat_template_kwargs: "},
        {"{" USER_MESSAGES ", `kwargs`: {`messages`: []}}", "error: chat_template_kwargs.messages: "},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_source(TURNS, cases[i][0], cases[i][1]);
    check_source("a{{ raise_exception('No ' ~ messages[0].role) }}", "{" USER_MESSAGES "}",
                 "error: rejected the request: No user");
}

#define TEXT "{{ messages[-1].content }}"

/* Loads a directory that contains `files`: alternating names and contents, then nullptr. */
static struct chat_template *load_with_kwargs(const char *const *files, const char *override,
                                              const struct json *default_kwargs, struct error *error)
{
    char directory[] = "/tmp/tokamak-template-XXXXXX";
    cr_assert(mkdtemp(directory));
    cr_assert_eq(chdir(directory), 0);
    for (const char *const *file = files; *file; file += 2) {
        char *contents = requote(file[1]);
        cr_assert(file_write(file[0], str_from(contents), error), "%s", error->message);
        free(contents);
    }
    struct chat_template *chat = template_load(directory, override, default_kwargs, error);
    for (const char *const *file = files; *file; file += 2)
        cr_assert_eq(remove(*file), 0);
    cr_assert_eq(rmdir(directory), 0);
    return chat;
}

static struct chat_template *load_from_files(const char *const *files, const char *override,
                                             struct error *error)
{
    return load_with_kwargs(files, override, nullptr, error);
}

static void check_directory(const char *const *files, const char *override, const char *body,
                            const char *expected)
{
    struct error error;
    struct chat_template *chat = load_from_files(files, override, &error);
    cr_assert(chat, "%s", error.message);
    check_template(chat, body, expected);
}

Test(template, the_flag_overrides_the_file_and_the_file_overrides_the_config)
{
    const char *files[] = {"other",
                           "flag " TEXT,
                           "chat_template.jinja",
                           "file " TEXT "\n",
                           "tokenizer_config.json",
                           "{`chat_template`: `config " TEXT "`}",
                           nullptr};
    check_directory(files, "other", "{" USER_MESSAGES "}", "flag hi");
    check_directory(files, nullptr, "{" USER_MESSAGES "}", "file hi");
    check_directory(files + 4, nullptr, "{" USER_MESSAGES "}", "config hi");
    check_directory(files + 6, nullptr, "{" USER_MESSAGES "}", "error: --chat-template");
}

Test(template, special_tokens_are_strings_objects_or_null)
{
    const char *files[] = {"tokenizer_config.json",
                           "{`bos_token`: {`content`: `<s>`}, `eos_token`: `</s>`, `pad_token`: null,"
                           " `chat_template`: `{{ bos_token }}{{ eos_token }}{{ pad_token }}" TEXT "`}",
                           nullptr};
    check_directory(files, nullptr, "{" USER_MESSAGES "}", "<s></s>hi");
}

Test(template, a_request_with_tools_takes_the_template_named_tool_use)
{
    const char *files[] = {"tokenizer_config.json",
                           "{`chat_template`: [{`name`: `rag`, `template`: `r`},"
                           " {`name`: `tool_use`, `template`: `t{{ tools[0].function.name if tools }}" TEXT
                           "`}, {`name`: `default`, `template`: `d" TEXT "`}]}",
                           nullptr};
    check_directory(files, nullptr, "{" USER_MESSAGES "}", "dhi");
    check_directory(files, nullptr, "{" USER_MESSAGES ", `tools`: [{`function`: {`name`: `f`}}]}", "tfhi");
}

Test(template, a_template_error_names_its_file_and_line)
{
    struct error error;
    cr_assert_null(
        load_from_files((const char *[]){"chat_template.jinja", "a\n{% if %}", nullptr}, nullptr, &error));
    cr_assert(strstr(error.message, "chat_template.jinja") && strstr(error.message, "line 2"), "%s",
              error.message);
    cr_assert_null(load_from_files((const char *[]){"tokenizer_config.json", "{`chat_template`: 1}", nullptr},
                                   nullptr, &error));
    cr_assert(strstr(error.message, "tokenizer_config.json: chat_template"), "%s", error.message);
    cr_assert_null(load_from_files((const char *[]){nullptr}, "absent.jinja", &error));
    cr_assert(strstr(error.message, "absent.jinja"), "%s", error.message);
}

Test(template, a_byte_order_mark_is_not_part_of_the_template)
{
    const char *files[] = {"chat_template.jinja", "\xEF\xBB\xBF{% if true %}\r\n" TEXT "{% endif %}\r\n",
                           "tokenizer_config.json", "{`chat_template`: `\\ufeff" TEXT "`}", nullptr};
    check_directory(files, nullptr, "{" USER_MESSAGES "}", "hi");
    check_directory(files + 2, nullptr, "{" USER_MESSAGES "}", "hi");
}

Test(template, a_template_that_drops_the_messages_does_not_load)
{
    static const char *const sources[] = {"chatml", "", "{{ .Prompt }}", "{{ prompt }}",
                                          "{% for m in messages %}{{ m.role }}: {{ m.value }}{% endfor %}"};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        struct error error;
        cr_assert_null(load_from_files((const char *[]){"other", sources[i], nullptr}, "other", &error), "%s",
                       sources[i]);
        cr_expect(strstr(error.message, "other: "), "%s", error.message);
    }
    /* These render the messages, or may do so once a request supplies a variable. */
    check_directory((const char *[]){"other", "{{ messages[0].content|upper }}", nullptr}, "other",
                    "{" USER_MESSAGES "}", "HI");
    check_directory((const char *[]){"other", "{{ prefix + messages[0].content }}", nullptr}, "other",
                    "{" USER_MESSAGES ", `kwargs`: {`prefix`: `>`}}", ">hi");
    check_directory((const char *[]){"tokenizer_config.json", "{`chat_template`: ``}", nullptr}, nullptr,
                    "{" USER_MESSAGES "}", "error: no default chat template");
}

Test(template, a_request_overrides_the_default_kwargs)
{
    static const char *const cases[][2] = {
        {"{" USER_MESSAGES "}", "hi False [1]"},
        {"{" USER_MESSAGES ", `kwargs`: {`enable_thinking`: null, `x`: 2}}", "hi False 2"},
        {"{" USER_MESSAGES ", `reasoning_effort`: `high`}", "hi True [1]"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct json *kwargs = parse_requoted("{`enable_thinking`: false, `x`: [1]}");
        struct chat_template *chat =
            load_with_kwargs((const char *[]){"other", TEXT " {{ enable_thinking }} {{ x }}", nullptr},
                             "other", kwargs, &error);
        json_free(kwargs);
        cr_assert(chat, "%s", error.message);
        check_template(chat, cases[i][0], cases[i][1]);
    }
}
