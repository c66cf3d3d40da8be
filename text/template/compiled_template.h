/* One parsed Jinja chat template, with its default variables and what probing detected at load time. */
#ifndef TOKAMAK_TEXT_TEMPLATE_COMPILED_TEMPLATE_H
#define TOKAMAK_TEXT_TEMPLATE_COMPILED_TEMPLATE_H

#include "text/jinja/syntax.h"
#include "text/template.h"
#include "text/template/capabilities.h"
#include "text/template/reasoning.h"

/* All zeros means that no template is loaded. */
struct compiled_template {
    struct jinja arena; /* of the parser; owns the next three members */
    struct str source;
    const struct jinja_node *statements;
    struct jinja_list variables; /* a dict: the special tokens and the default kwargs */

    struct template_capabilities capabilities;
    struct reasoning_controls reasoning;
    struct buf call_example; /* owns capabilities.call_example */
    bool requires_tools;     /* fails without them, as a template named tool_use may */
};

/* The sources of a template's default variables, each overriding those before it. Any may be nullptr. */
struct template_defaults {
    const struct json *tokenizer_config, *token_map, *kwargs;
};

/* No argument is retained. Call compiled_template_deinit even after a failure. */
[[nodiscard]] bool compiled_template_init(struct compiled_template *compiled, struct str source,
                                          const struct template_defaults *defaults, struct error *error);
void compiled_template_deinit(struct compiled_template *compiled);
/* As template_render_masked, in at most `max_steps`, which is at most JINJA_MAX_STEPS. */
[[nodiscard]] bool compiled_template_render(const struct compiled_template *compiled,
                                            const struct template_request *request, uint64_t max_steps,
                                            struct buf *prompt, struct buf *trust_mask, struct error *error);
/* Whether the source has `word` between single or double quotes. */
bool compiled_template_quotes(const struct compiled_template *compiled, struct str word);

#endif
