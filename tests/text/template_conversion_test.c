/* The conversions for what a template would drop or reject: system messages, tools, documents and levels of
 * reasoning. */
#include "base/file.h"
#include "tests/text/template_support.h"

#include <criterion/criterion.h>

#define DATA_DIRECTORY "../shared/data/"
#define MESSAGE(role, content) "{`role`: `" role "`, `content`: `" content "`}"
#define BODY(...) "{`messages`: [" __VA_ARGS__ "]}"
#define NAMES_DEVELOPER "{# 'developer' #}"
#define DROPS_LATE_SYSTEM                                                            \
    "{% for m in messages if m.role in ['user', 'assistant'] or m == messages[0] %}" \
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
#define REJECTS_LATE_SYSTEM \
    TURNS "{{ raise_exception('late') if messages[1:]|selectattr('role', '==', 'system')|list }}"
#define KEEPS_LAST_SYSTEM                                                          \
    "{{ (messages|selectattr('role', '==', 'system')|list|last or {}).content }}|" \
    "{{ messages|selectattr('role', '==', 'user')|map(attribute='content')|join }}"

Test(template_conversion, the_developer_role_becomes_system_unless_the_template_renders_it)
{
    const char *body = BODY(MESSAGE("system", "a") ", " MESSAGE("developer", "b"));
    check_source(TURNS, body, "<system>a<system>b");
    check_source(TURNS NAMES_DEVELOPER, body, "<system>a<developer>b");
    check_source("{% for m in messages if m.role != 'developer' %}<{{ m.role }}>{{ m.content }}{% endfor %}",
                 body, "<system>a<system>b");
}

Test(template_conversion, leading_system_messages_are_merged_for_a_template_that_takes_one)
{
    const char *systems = BODY(MESSAGE("system", "a") ", " MESSAGE("system", "b") ", " MESSAGE("user", "?"));
    const char *mixed = BODY(MESSAGE("developer", "a") ", " MESSAGE("system", "") ", " MESSAGE(
        "developer", "b") ", " MESSAGE("user", "?"));
    check_source(TURNS, systems, "<system>a<system>b<user>?");
    check_source(DROPS_LATE_SYSTEM, systems, "<system>a\n\nb<user>?");
    check_source(REJECTS_LATE_SYSTEM, systems, "<system>a\n\nb<user>?");
    check_source(KEEPS_LAST_SYSTEM, systems, "a\n\nb|?");
    check_source(REJECTS_LATE_SYSTEM, mixed, "<system>a\n\nb<user>?");
    check_source(DROPS_LATE_SYSTEM NAMES_DEVELOPER, mixed, "<developer>a\n\nb<user>?");
}

Test(template_conversion, a_late_developer_message_moves_only_if_the_template_cannot_render_it)
{
    const char *body = BODY(MESSAGE("user", "?") ", " MESSAGE("developer", "b") ", " MESSAGE("user", "!"));
    check_source(TURNS, body, "<user>?<system>b<user>!");
    check_source(DROPS_LATE_SYSTEM, body, "<system>b<user>?<user>!");
    check_source(REJECTS_LATE_SYSTEM, body, "<system>b<user>?<user>!");
    check_source(REJECTS_LATE_SYSTEM, BODY(MESSAGE("user", "?") ", " MESSAGE("system", "b")), "error: late");
}

#define TOOLS_BODY(...) "{`tools`: [{`function`: {`name`: `f`}}], `messages`: [" __VA_ARGS__ "]}"
#define CALL "{`function`: {`name`: `f`, `arguments`: `{\\`a\\`:1}`}}"
#define HISTORY                                                               \
    MESSAGE("user", "?")                                                      \
    ", {`role`: `assistant`, `content`: `Ok`, `tool_calls`: [" CALL ", " CALL \
    "]}, " MESSAGE("tool", "1") ", " MESSAGE("tool", "2") ", " MESSAGE("user", "!")
#define DESCRIPTION(example)                                                                               \
    "# Tools\n\nYou can call the functions below. Each line between <tools> and </tools> describes one:\n" \
    "<tools>\n{`function`: {`name`: `f`}, `type`: `function`}\n</tools>\n\n"                               \
    "To call a function, write its name and arguments in this form:\n" example
#define HERMES_DESCRIPTION \
    DESCRIPTION(           \
        "<tool_call>\n{`name`: `function_name`, `arguments`: {`parameter_name`: `value`}}\n</tool_call>")
#define HERMES_CALL "\n<tool_call>\n{`name`: `f`, `arguments`: {`a`: 1}}\n</tool_call>"

Test(template_conversion, tools_are_described_in_the_system_message_if_the_template_drops_them)
{
    check_source(TURNS, TOOLS_BODY(MESSAGE("system", "a") ", " MESSAGE("user", "?")),
                 "<system>a\n\n" HERMES_DESCRIPTION "<user>?");
    check_source(TURNS, TOOLS_BODY(HISTORY),
                 "<system>" HERMES_DESCRIPTION "<user>?<assistant>Ok" HERMES_CALL HERMES_CALL
                 "<user><tool_response>\n1\n</tool_response>\n\n<tool_response>\n2\n</tool_response>\n\n!");
    check_source(TURNS "{{ raise_exception('') if messages[0].role == 'system' }}",
                 TOOLS_BODY(MESSAGE("system", "a") ", " MESSAGE("user", "?")),
                 "<user>a\n\n" HERMES_DESCRIPTION "\n\n?");
    check_source("{{ tools[0].function.name if tools }}" TURNS, TOOLS_BODY(MESSAGE("user", "?")), "f<user>?");
}

Test(template_conversion, described_tools_are_called_in_the_syntax_of_the_template_if_it_has_one)
{
    check_source("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
                 "@{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %};{{ '<end>;' if "
                 "m.tool_calls }}{% endfor %}",
                 TOOLS_BODY(HISTORY),
                 "<system>" DESCRIPTION(
                     "@function_name{`parameter_name`: `value`}") ";<user>?;"
                                                                  "<assistant>Ok@f{`a`: 1}@f{`a`: "
                                                                  "1};<end>;<tool>1;<tool>2;<user>!;");
}

Test(template_conversion, documents_that_the_template_would_drop_are_rejected)
{
    const char *source = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" TURNS;
    check_source(source, "{" USER_MESSAGES ", `documents`: [{`text`: `a`}]}", "[a]<user>hi");
    check_source(source, "{" USER_MESSAGES ", `documents`: [{`body`: `a`}]}", "error: documents: ");
    check_source(TURNS, "{" USER_MESSAGES ", `documents`: [{`text`: `a`}]}", "error: documents: ");
    check_source(TURNS, "{" USER_MESSAGES ", `documents`: []}", "<user>hi");
}

static struct buf render_published(const char *name, const char *members, enum thinking_mode thinking_mode)
{
    struct error error;
    struct buf path = {}, source = {}, body = {}, prompt = {};
    buf_printf(&path, DATA_DIRECTORY "%s.jinja", name);
    cr_assert(file_read(path.data, 1 << 20, &source, &error), "%s", error.message);
    struct chat_template *chat = template_create(buf_str(&source), nullptr, &error);
    cr_assert(chat, "%s", error.message);
    buf_printf(&body, "{" USER_MESSAGES ", %s}", members);
    struct json *json = parse_requoted(body.data);
    struct template_request request = make_template_request(json);
    request.thinking_mode = thinking_mode;
    cr_assert(template_render(chat, &request, &prompt, &error), "%s, %s: %s", name, members, error.message);
    json_free(json);
    template_destroy(chat);
    buf_deinit(&path);
    buf_deinit(&source);
    buf_deinit(&body);
    return prompt;
}

#define EFFORT(level) "`reasoning_effort`: `" level "`"
#define KWARGS(members) "`kwargs`: {" members "}"
#define THINKING_ON "`enable_thinking`: true"
#define THINKING_OFF "`enable_thinking`: false"

Test(template_conversion, reasoning_effort_becomes_the_variables_of_each_published_template)
{
    /* `members` must give the prompt of the explicit `variables`, which differs from that of `other`. */
    static const struct {
        const char *name, *members, *variables, *other;
        enum thinking_mode thinking_mode;
    } cases[] = {
        {"chat-templates/qwen3", EFFORT("none"), THINKING_OFF, "", THINKING_DEFAULT},
        {"chat-templates/qwen3", EFFORT("none") ", " KWARGS(THINKING_ON), THINKING_ON, THINKING_OFF,
         THINKING_DEFAULT},
        {"chat-templates/qwen3", EFFORT("high") ", " KWARGS(THINKING_OFF), THINKING_OFF, "",
         THINKING_DEFAULT},
        {"chat-templates/qwen3", EFFORT("high"), THINKING_OFF, "", THINKING_DISABLED},
        {"more-templates/google-gemma-4-31B-it", EFFORT("low"), THINKING_ON, "", THINKING_DEFAULT},
        {"chat-templates/granite-3.3", EFFORT("high"), "`thinking`: true", "", THINKING_DEFAULT},
        {"chat-templates/granite-3.3", KWARGS(""), "`thinking`: true", "", THINKING_ENABLED},
        {"more-templates/deepseek-ai-DeepSeek-V3.1", EFFORT("none") ", " KWARGS(THINKING_ON), THINKING_ON, "",
         THINKING_DEFAULT},
        {"more-templates/ByteDance-Seed-OSS", EFFORT("none"), "`thinking_budget`: 0", "", THINKING_DEFAULT},
        {"more-templates/Cohere2MoE", EFFORT("none"), EFFORT("none"), "", THINKING_DEFAULT},
        {"more-templates/Cohere2MoE", EFFORT("minimal"), "", EFFORT("none"), THINKING_DEFAULT},
        {"chat-templates/gpt-oss", EFFORT("none"), EFFORT("low"), "", THINKING_DEFAULT},
        {"chat-templates/gpt-oss", EFFORT("minimal"), EFFORT("low"), "", THINKING_DEFAULT},
        {"chat-templates/gpt-oss", EFFORT("xhigh"), EFFORT("high"), "", THINKING_DEFAULT},
        {"chat-templates/gpt-oss", EFFORT("custom"), EFFORT("custom"), "", THINKING_DEFAULT},
        {"models/Qwen3.8-27B/chat_template", EFFORT("none"), THINKING_OFF, "", THINKING_DEFAULT},
        {"models/Qwen3.8-27B/chat_template", EFFORT("minimal"), EFFORT("low"), "", THINKING_DEFAULT},
        {"models/Qwen3.8-27B/chat_template", EFFORT("high"), EFFORT("xhigh"), EFFORT("medium"),
         THINKING_DEFAULT},
        {"models/Qwen3.8-27B/chat_template", EFFORT("none") ", " KWARGS(THINKING_ON), EFFORT("low"), "",
         THINKING_DEFAULT},
        {"more-templates/GLM-5.2", EFFORT("low"), EFFORT("high"), EFFORT("low"), THINKING_DEFAULT},
        {"more-templates/deepseek-ai-DeepSeek-V4", EFFORT("low"), THINKING_ON,
         THINKING_ON ", " EFFORT("high"), THINKING_DEFAULT},
        {"more-templates/deepseek-ai-DeepSeek-V4", EFFORT("xhigh"), THINKING_ON ", " EFFORT("max"),
         THINKING_ON, THINKING_DEFAULT},
        {"models/Muse-Glimmer-30B/chat_template", EFFORT("low"), "`reasoning_strength`: `low`", "",
         THINKING_DEFAULT},
    };
    if (!file_is_directory(DATA_DIRECTORY))
        cr_skip_test("there is no " DATA_DIRECTORY);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct buf variables = {}, other_variables = {};
        buf_printf(&variables, KWARGS("%s"), cases[i].variables);
        buf_printf(&other_variables, KWARGS("%s"), cases[i].other);
        struct buf actual = render_published(cases[i].name, cases[i].members, cases[i].thinking_mode);
        struct buf expected = render_published(cases[i].name, variables.data, THINKING_DEFAULT);
        struct buf other = render_published(cases[i].name, other_variables.data, THINKING_DEFAULT);
        cr_expect_str_eq(actual.data, expected.data, "case %zu: %s", i, actual.data);
        cr_expect_str_neq(actual.data, other.data, "case %zu", i);
        struct buf *buffers[] = {&variables, &other_variables, &actual, &expected, &other};
        for (size_t k = 0; k < COUNT_OF(buffers); k++)
            buf_deinit(buffers[k]);
    }
}
