#include "tests/text/template_support.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

char *requote(const char *text)
{
    char *copy = str_copy(str_from(text));
    for (char *cursor = copy; (cursor = strchr(cursor, '`'));)
        *cursor = '"';
    return copy;
}

struct json *parse_requoted(const char *text)
{
    struct error error;
    char *requoted = requote(text);
    struct json *json = json_parse(str_from(requoted), nullptr, &error);
    cr_assert(json, "%s: %s", requoted, error.message);
    free(requoted);
    return json;
}

struct template_request make_template_request(const struct json *body)
{
    const struct json *generates = json_get(body, "add_generation_prompt");
    return (struct template_request){
        .messages = json_get(body, "messages"),
        .tools = json_get(body, "tools"),
        .kwargs = json_get(body, "kwargs"),
        .documents = json_get(body, "documents"),
        .reasoning_effort = json_get(body, "reasoning_effort"),
        .add_generation_prompt = !generates || json_is_true(generates),
        .continue_final_message = json_is_true(json_get(body, "continue_final_message")),
        .now = mktime(&(struct tm){.tm_year = 126, .tm_mday = 15, .tm_hour = 12, .tm_isdst = -1}),
    };
}

void check_template(struct chat_template *chat, const char *body, const char *expected)
{
    struct error error;
    struct buf prompt = {};
    struct json *json = parse_requoted(body);
    struct template_request request = make_template_request(json);
    bool rendered = template_render(chat, &request, &prompt, &error);
    char *requoted = requote(expected);
    if (str_starts_with(str_from(requoted), STR("error: ")))
        cr_expect(!rendered && !prompt.size && strstr(error.message, requoted + 7), "%s gives %s", body,
                  rendered ? buf_str(&prompt).data : error.message);
    else
        cr_expect_str_eq(rendered ? buf_str(&prompt).data : error.message, requoted, "%s gives %s", body,
                         rendered ? buf_str(&prompt).data : error.message);
    free(requoted);
    json_free(json);
    buf_deinit(&prompt);
    template_destroy(chat);
}

void check_source(const char *source, const char *body, const char *expected)
{
    struct error error;
    struct chat_template *chat = template_create(str_from(source), nullptr, &error);
    cr_assert(chat, "%s: %s", source, error.message);
    check_template(chat, body, expected);
}
