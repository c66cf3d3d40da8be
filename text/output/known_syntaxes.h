/* The syntaxes that vLLM's parser names stand for. They also supply what a template cannot show: variants
 * that models write, and the syntax of a model whose template prints no past calls. */
#ifndef TOKAMAK_TEXT_OUTPUT_KNOWN_SYNTAXES_H
#define TOKAMAK_TEXT_OUTPUT_KNOWN_SYNTAXES_H

#include "text/output/syntax.h"

enum { MAX_KNOWN_VARIANTS = 4 };

struct known_calls {
    const char *names; /* of --tool-call-parser, separated by spaces */
    /* Up to the first whose `open` is nullptr. With none, the names stand for the template's syntax. */
    struct call_syntax variants[MAX_KNOWN_VARIANTS];
    enum call_id_style id_style;
    bool is_harmony;
    bool extends_template; /* used in place of an inferred syntax that is one of the variants */
    const char *content_open;
};

struct known_reasoning {
    const char *names;              /* of --reasoning-parser, separated by spaces */
    struct reasoning_syntax syntax; /* nullptr markers: the names stand for the template's */
    const char *content_close;
};

/* Each ends with a row whose `names` is nullptr. */
extern const struct known_calls KNOWN_CALLS[];
extern const struct known_reasoning KNOWN_REASONING[];

/* nullptr, with an error that lists the names, if `name` is not one. */
const struct known_calls *known_calls_find(const char *name, struct error *error);
const struct known_reasoning *known_reasoning_find(const char *name, struct error *error);

#endif
