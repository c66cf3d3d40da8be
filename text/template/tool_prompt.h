/* Tools for a chat template that has no place for them. */
#ifndef TOKAMAK_TEXT_TEMPLATE_TOOL_PROMPT_H
#define TOKAMAK_TEXT_TEMPLATE_TOOL_PROMPT_H

#include "text/template/capabilities.h"
#include "text/template/messages.h"

/* Describes `tools` in the system message. If the template has no call syntax either, also rewrites past
 * calls and their results as text. */
void tool_prompt_insert(struct jinja *run, const struct template_capabilities *capabilities,
                        struct jinja_list tools, struct message_list *messages);

#endif
