/* Translates a request's reasoning_effort into the variables that a chat template reads. */
#ifndef TOKAMAK_TEXT_TEMPLATE_REASONING_H
#define TOKAMAK_TEXT_TEMPLATE_REASONING_H

#include "text/jinja/value.h"

enum { REASONING_LEVEL_COUNT = 7, REASONING_SWITCH_COUNT = 3 };

/* All pointers are to static strings. */
struct reasoning_controls {
    const char *level_variable;
    const char
        *levels[REASONING_LEVEL_COUNT]; /* the template's name of each level; nullptr if it lacks one */
    bool has_switch[REASONING_SWITCH_COUNT];
};

struct compiled_template;
struct template_request;

/* Sets compiled->reasoning by probing. The capabilities must have been detected. */
void reasoning_detect(struct compiled_template *compiled);
/* Sets the variables for the request's reasoning_effort and thinking_mode in the dict `context`. No switch is
 * set if its kwargs set one. */
void reasoning_define_variables(struct jinja *run, const struct reasoning_controls *controls,
                                const struct template_request *request, struct values *context);

#endif
