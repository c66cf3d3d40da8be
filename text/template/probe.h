/* Renders small fixed conversations, from which a template's behaviour is detected at load time. */
#ifndef TOKAMAK_TEXT_TEMPLATE_PROBE_H
#define TOKAMAK_TEXT_TEMPLATE_PROBE_H

#include "base/str.h"

#define PROBE_TOOL_NAME "probe_function"

struct probe {
    const char *messages; /* the JSON text of the array's items */
    const char *kwargs;   /* the JSON text of an object, or nullptr */
    bool has_tools;       /* offers PROBE_TOOL_NAME */
    bool omits_generation_prompt;
};

struct compiled_template;

/* Replaces the contents of `prompt`, which is empty after a failure. The clock is fixed, so that the prompts
 * of two probes can be compared. A template that requires tools always gets them. */
bool probe_render(const struct compiled_template *compiled, struct probe probe, struct buf *prompt);
/* Whether both probes render, and give different prompts. */
bool probe_are_distinct(const struct compiled_template *compiled, struct probe first, struct probe second);

/* The JSON text of a message, for probe.messages. */
#define PROBE_MESSAGE(role, content) "{\"role\": \"" role "\", \"content\": \"" content "\"}"

#endif
