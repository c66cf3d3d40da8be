/* Agents send several system and developer messages, and many templates take one, at index 0. */
#include "text/template/compiled_template.h"
#include "text/template/messages.h"

#include <string.h>

static bool is_system(const struct template_message *message)
{
    return message->is_developer || str_is(message->role, "system");
}

size_t messages_count_leading_system(struct message_list messages)
{
    size_t count = 0;
    while (count < messages.count && is_system(&messages.items[count]))
        count++;
    return count;
}

void messages_append_paragraph(struct jinja *run, struct str *text, struct str paragraph)
{
    if (text->size > 0 && paragraph.size > 0)
        *text = value_concat_strings(run, *text, STR("\n\n")).string;
    *text = value_concat_strings(run, *text, paragraph).string;
}

void messages_prepend_system(struct jinja *run, struct message_list *messages)
{
    struct template_message *items = jinja_alloc(run, messages->count + 1, sizeof *items);
    items[0] = (struct template_message){.role = STR("system"), .text = STR("")};
    memcpy(items + 1, messages->items, messages->count * sizeof *items);
    *messages = (struct message_list){items, messages->count + 1};
}

/* System messages at indices below the result are merged. */
static size_t find_merge_end(const struct template_capabilities *capabilities, struct message_list messages,
                             bool merges_late_system)
{
    size_t leading_count = messages_count_leading_system(messages);
    for (size_t i = leading_count; i < messages.count; i++) {
        const struct template_message *message = &messages.items[i];
        if (is_system(message) && (message->is_developer || merges_late_system) &&
            capabilities->lacks_late_message[message->is_developer])
            return messages.count;
    }
    for (size_t i = 1; i < leading_count; i++)
        if (capabilities
                ->lacks_leading_pair[messages.items[i - 1].is_developer][messages.items[i].is_developer])
            return leading_count;
    return 0;
}

void messages_merge_system(struct jinja *run, const struct compiled_template *compiled,
                           bool merges_late_system, struct message_list *messages)
{
    size_t merge_end = find_merge_end(&compiled->capabilities, *messages, merges_late_system);
    if (merge_end == 0)
        return;
    if (!is_system(&messages->items[0])) {
        messages_prepend_system(run, messages);
        merge_end++;
    }
    size_t kept_count = 1;
    for (size_t i = 1; i < messages->count; i++) {
        if (i < merge_end && is_system(&messages->items[i]))
            messages_append_paragraph(run, &messages->items[0].text, messages->items[i].text);
        else
            messages->items[kept_count++] = messages->items[i];
    }
    messages->count = kept_count;
}
