/* The tags are those of Hermes, which is the syntax most common in training data. They are trusted, as a
 * template's own literals are, since a tokenizer may have special tokens for them. */
#include "text/template/tool_prompt.h"

#include "text/jinja/provenance.h"

static void append_trusted(struct jinja *run, struct text *out, struct str literal)
{
    text_append(run, out, provenance_mark_trusted(run, literal));
}

static void append_json(struct jinja *run, struct text *out, struct value value)
{
    value_append_json(run, out, value,
                      &(struct json_style){.item_separator = STR(", "), .key_separator = STR(": ")});
}

static struct str describe_tools(struct jinja *run, const struct template_capabilities *capabilities,
                                 struct jinja_list tools)
{
    struct text text = {};
    append_trusted(run, &text,
                   STR("# Tools\n\nYou can call the functions below. Each line between <tools> and </tools> "
                       "describes one:\n<tools>\n"));
    for (size_t i = 0; i < tools.count; i++) {
        append_json(run, &text, tools.items[i]);
        text_append(run, &text, STR("\n"));
    }
    append_trusted(run, &text, STR("</tools>"));
    struct str example = capabilities->lacks_tool_calls
                             ? STR("<tool_call>\n{\"name\": \"function_name\", \"arguments\": "
                                   "{\"parameter_name\": \"value\"}}\n"
                                   "</tool_call>")
                             : capabilities->call_example;
    if (example.size > 0) {
        text_append(run, &text, STR("\n\nTo call a function, write its name and arguments in this form:\n"));
        append_trusted(run, &text, example);
    }
    return text_to_str(&text);
}

static void move_calls_to_text(struct jinja *run, struct template_message *message)
{
    struct text text = {};
    text_append(run, &text, message->text);
    for (size_t i = 0; i < message->calls.count; i++) {
        text_append(run, &text, text.size > 0 ? STR("\n") : STR(""));
        append_trusted(run, &text, STR("<tool_call>\n"));
        append_json(run, &text, value_get_attribute(run, message->calls.items[i], STR("function")));
        append_trusted(run, &text, STR("\n</tool_call>"));
    }
    message->text = text_to_str(&text);
    message->calls = (struct jinja_list){};
}

static struct template_message convert_result(struct jinja *run, struct str result)
{
    struct text text = {};
    append_trusted(run, &text, STR("<tool_response>\n"));
    text_append(run, &text, result);
    append_trusted(run, &text, STR("\n</tool_response>"));
    return (struct template_message){.role = STR("user"), .text = text_to_str(&text)};
}

/* Results become user text. Adjacent results and user messages share a turn, as some templates require roles
 * to alternate. */
static void rewrite_history(struct jinja *run, struct message_list *messages)
{
    size_t kept_count = 0;
    bool follows_result = false;
    for (size_t i = 0; i < messages->count; i++) {
        struct template_message message = messages->items[i];
        bool is_result = str_is(message.role, "tool");
        if (is_result)
            message = convert_result(run, message.text);
        else if (message.calls.count > 0)
            move_calls_to_text(run, &message);
        if (follows_result && str_is(message.role, "user")) {
            messages_append_paragraph(run, &messages->items[kept_count - 1].text, message.text);
        } else {
            messages->items[kept_count++] = message;
            follows_result = is_result;
        }
    }
    messages->count = kept_count;
}

/* Moves the text of the `system_count` leading messages to the start of the user's first turn. */
static void move_system_to_user(struct jinja *run, struct message_list *messages, size_t system_count)
{
    bool has_user = system_count < messages->count && str_is(messages->items[system_count].role, "user");
    size_t last = system_count - !has_user;
    struct str text = STR("");
    for (size_t i = 0; i <= last; i++)
        messages_append_paragraph(run, &text, messages->items[i].text);
    messages->items[last].role = STR("user");
    messages->items[last].text = text;
    *messages = (struct message_list){messages->items + last, messages->count - last};
}

void tool_prompt_insert(struct jinja *run, const struct template_capabilities *capabilities,
                        struct jinja_list tools, struct message_list *messages)
{
    if (capabilities->lacks_tool_calls)
        rewrite_history(run, messages);
    if (messages_count_leading_system(*messages) == 0)
        messages_prepend_system(run, messages);
    size_t system_count = messages_count_leading_system(*messages);
    messages_append_paragraph(run, &messages->items[system_count - 1].text,
                              describe_tools(run, capabilities, tools));
    if (capabilities->lacks_system_role)
        move_system_to_user(run, messages, system_count);
}
