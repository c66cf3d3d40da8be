/* Rewrites for conversations that agents send and some templates reject. They apply only after a template has
 * failed, so any conversation that it accepts keeps its exact prompt. Each returns whether it changed
 * anything. */
#include <stdlib.h>

#include "server/api/conversation.h"

static bool add_tool_descriptions(struct conversation *conversation)
{
    bool has_changed = false;
    for (size_t i = 0; i < conversation->tool_count; i++) {
        struct conversation_tool *tool = &conversation->tools[i];
        if (tool->description.data)
            continue;
        tool->description = STR("");
        tool->source = nullptr;
        has_changed = true;
    }
    return has_changed;
}

/* Command R+ and Hermes 2 Pro print tools as Python signatures, and read optional keywords unconditionally.
 */
static bool complete_tool_parameters(struct conversation *conversation)
{
    for (size_t i = 0; i < conversation->tool_count; i++) {
        struct conversation_tool *tool = &conversation->tools[i];
        tool->parameters = conversation_complete_parameters(conversation, tool->parameters);
        tool->source = nullptr;
    }
    return conversation->tool_count > 0;
}

/* gpt-oss generates reasoning, text and a call in one turn, but its template takes only two of them. */
static bool merge_reasoning_into_text(struct conversation *conversation)
{
    bool has_changed = false;
    for (size_t i = 0; i < conversation->message_count; i++) {
        struct message *message = &conversation->messages[i];
        if (!conversation_count_parts(conversation, message, MESSAGE_PART_REASONING) ||
            !conversation_count_parts(conversation, message, MESSAGE_PART_TEXT) ||
            !conversation_count_parts(conversation, message, MESSAGE_PART_CALL))
            continue;
        struct message_part *parts = &conversation->parts[message->first_part_index];
        for (uint32_t part_index = 0; part_index < message->part_count; part_index++)
            if (parts[part_index].kind == MESSAGE_PART_REASONING)
                parts[part_index].kind = MESSAGE_PART_TEXT;
        message->source = nullptr;
        has_changed = true;
    }
    return has_changed;
}

static bool is_system_role(struct str role)
{
    return str_is(role, "system") || str_is(role, "developer");
}

/* Appends either all the system messages of `original` or all its other messages, merging adjacent turns. */
static void append_merged_messages(struct conversation *conversation, const struct conversation *original,
                                   bool selects_system)
{
    for (size_t i = 0; i < original->message_count; i++) {
        const struct message *message = &original->messages[i];
        if (is_system_role(message->role) != selects_system)
            continue;
        struct str role = selects_system ? STR("system") : message->role;
        bool continues_turn =
            (!str_is(role, "tool") && conversation_ends_with_role(conversation, role.data)) ||
            (str_is(role, "user") && conversation_ends_with_role(conversation, "tool"));
        if (!continues_turn)
            conversation_add_message(conversation, role)->call_id = message->call_id;
        for (uint32_t part_index = 0; part_index < message->part_count; part_index++)
            conversation_add_part(conversation, original->parts[message->first_part_index + part_index]);
    }
}

/* Agents send several user messages in a row, and user text directly after a tool result. */
static bool alternate_roles(struct conversation *conversation)
{
    if (conversation->has_template_format)
        return false;
    struct conversation original = *conversation;
    conversation->messages = nullptr;
    conversation->parts = nullptr;
    conversation->message_count = conversation->message_capacity = 0;
    conversation->part_count = conversation->part_capacity = 0;
    append_merged_messages(conversation, &original, true);
    append_merged_messages(conversation, &original, false);
    free(original.messages);
    free(original.parts);
    return conversation->message_count < original.message_count;
}

bool conversation_apply_fallback(struct conversation *conversation, size_t *next_index)
{
    static bool (*const rewrites[])(struct conversation *) = {
        add_tool_descriptions, merge_reasoning_into_text, alternate_roles, complete_tool_parameters};
    while (*next_index < sizeof rewrites / sizeof *rewrites)
        if (rewrites[(*next_index)++](conversation))
            return true;
    return false;
}
