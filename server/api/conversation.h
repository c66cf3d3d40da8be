/* The typed form of a chat request: messages, their parts, tools and the tool choice. Every chat API parses
 * and validates its body into this, and conversation_prompt.c turns it into a prompt and an output plan.
 *
 * Strings and JSON values are borrowed from the parsed body, or owned through conversation_allocate. */
#ifndef TOKAMAK_SERVER_API_CONVERSATION_H
#define TOKAMAK_SERVER_API_CONVERSATION_H

#include "server/api/fields.h"
#include "text/template.h"

/* The key of the one string argument through which the model calls a free-form tool. */
#define FREEFORM_INPUT_KEY "input"

enum message_part_kind { MESSAGE_PART_TEXT, MESSAGE_PART_REASONING, MESSAGE_PART_CALL };

/* `source` here and below is the client's object if it has the format that templates read, else nullptr.
 * Templates print whole objects, so its other members and its member order are preserved. */
struct message_part {
    enum message_part_kind kind;
    struct str text;
    /* MESSAGE_PART_CALL only. */
    struct str name, call_id;     /* call_id.data is nullptr if absent */
    const struct json *arguments; /* an object, a string that should hold one, or nullptr */
    const struct json *source;
};

struct message {
    struct str role; /* "system", "developer", "user", "assistant", "tool", or one that the template names */
    struct str call_id; /* of the call that a tool message answers; data is nullptr if absent */
    uint32_t first_part_index, part_count;
    const struct json *source;
};

struct conversation_tool {
    struct str name;                       /* as the model reads and writes it */
    struct str namespace_name, local_name; /* as the client does, if the tool is in a namespace */
    struct str description;                /* data is nullptr if absent */
    const struct json *parameters, *strict;
    bool is_freeform;
    struct str path; /* of the object that holds its name in the request, such as "tools[2].function." */
    const struct json *source;
};

enum tool_choice_mode { TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, TOOL_CHOICE_NAMED };

struct conversation_tool_choice {
    enum tool_choice_mode mode;
    struct str *names; /* the named tool, or the allowed ones; none means all */
    size_t name_count, name_capacity;
    bool is_single_call;
};

/* All zeros is an empty conversation. */
struct conversation {
    struct message *messages;
    struct message_part *parts; /* of all messages, in order */
    struct conversation_tool *tools;
    size_t message_count, part_count, tool_count;
    struct conversation_tool_choice tool_choice;
    const struct json *reasoning_effort; /* a string, or nullptr */
    enum thinking_mode thinking_mode;
    bool has_template_format;     /* the client wrote the messages one for one, as templates read them */
    bool continues_final_message; /* the default of the field continue_final_message */

    /* For the params of errors: the API's names of the message list and of a tool's schema. */
    const char *messages_key, *parameters_key;

    void **allocations;
    size_t allocation_count;
    size_t message_capacity, part_capacity, tool_capacity, allocation_capacity;
};

/* Leaves an empty conversation. */
void conversation_deinit(struct conversation *conversation);
/* Zeroed memory, and a terminated copy of `text`, which live as long as the conversation. */
void *conversation_allocate(struct conversation *conversation, size_t count, size_t item_bytes);
struct str conversation_copy_text(struct conversation *conversation, struct str text);
/* Takes ownership of a heap allocation, and returns it. */
void *conversation_adopt(struct conversation *conversation, void *allocation);
/* Frees what was allocated since allocation_count was `kept_count`. */
void conversation_free_allocations(struct conversation *conversation, size_t kept_count);

/* The result is valid until the next message is added. */
struct message *conversation_add_message(struct conversation *conversation, struct str role);
/* Whether the last message has `role`. */
bool conversation_ends_with_role(const struct conversation *conversation, const char *role);
uint32_t conversation_count_parts(const struct conversation *conversation, const struct message *message,
                                  enum message_part_kind kind);
/* These append to the last message. */
void conversation_add_part(struct conversation *conversation, struct message_part part);
void conversation_add_text(struct conversation *conversation, struct str text);
/* The same for the string content of the client's `object`. One with only a role and content has the format
 * that templates read, so it becomes the message's source and needs no copy. */
void conversation_add_string_content(struct conversation *conversation, const struct json *object,
                                     struct str content);
/* Appends the content at `key`: a string, or an array of OpenAI's text parts. */
void conversation_read_content(struct conversation *conversation, const struct fields *message,
                               const char *key);
/* For an image, audio or a file. In a tool result it appends a placeholder, since an agent cannot remove the
 * result from its history and would fail on every later turn. Elsewhere it returns false. */
bool conversation_omit_media(struct conversation *conversation);

/* Reads name, description, strict and the schema from `function`, and adds the tool. Returns it, valid until
 * the next tool is added, or nullptr after an error. */
struct conversation_tool *conversation_read_tool(struct conversation *conversation,
                                                 const struct fields *function);
/* The first tool that the model knows as `name`, or nullptr. */
const struct conversation_tool *conversation_find_tool(const struct conversation *conversation,
                                                       struct str name);
/* Removes the first tool with that name, if there is one. */
void conversation_remove_tool(struct conversation *conversation, struct str name);
/* Adds a name to the tool choice. */
void conversation_allow_tool(struct conversation *conversation, struct str name);
/* Sets the tool choice's mode from OpenAI's "auto", "none" or "required". False for any other value. */
bool conversation_read_choice_mode(struct conversation *conversation, const struct json *value);

/* In conversation_fallback.c. Applies the next rewrite that changes the conversation, after a template has
 * failed on it. `*next_index` is initially 0. Returns false if no rewrite is left. */
bool conversation_apply_fallback(struct conversation *conversation, size_t *next_index);

/* In conversation_json.c: the JSON that text/template.h and text/output.h take. It lives as long as the
 * conversation. nullptr means absent. */
const struct json *conversation_build_messages(struct conversation *conversation);
const struct json *conversation_build_tools(struct conversation *conversation);
const struct json *conversation_build_tool_choice(struct conversation *conversation);
/* A copy of a tool's schema, which may be nullptr, with the defaults of `properties` and of each property's
 * `description` and `additionalProperties` written out. */
const struct json *conversation_complete_parameters(struct conversation *conversation,
                                                    const struct json *parameters);
/* The arguments of a call of a free-form tool, and the schema of such arguments. */
const struct json *conversation_build_freeform_arguments(struct conversation *conversation, struct str input);
const struct json *conversation_build_freeform_schema(struct conversation *conversation);

/* Arguments that are not a JSON object, such as truncated ones, are represented as an object with their text
 * under this key. */
#define INVALID_ARGUMENTS_KEY "INVALID_JSON"
/* Whether `text` is a JSON object. */
bool conversation_is_arguments_object(struct str text);

#endif
