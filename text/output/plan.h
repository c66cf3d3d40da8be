/* The decisions that a request's parser and its grammar must agree on. */
#ifndef TOKAMAK_TEXT_OUTPUT_PLAN_H
#define TOKAMAK_TEXT_OUTPUT_PLAN_H

#include "base/json.h"
#include "text/output/syntax.h"

/* A set of JSON types. */
#define TYPE_BIT(type) (1U << (type))
enum { ANY_TYPE = TYPE_BIT(JSON_OBJECT + 1) - 1 };

struct tool_parameter {
    struct buf name;
    unsigned types;
    bool quoted; /* under a grammar its strings are JSON, as unquoted ones would be ambiguous */
};

struct plan_tool {
    struct buf name;
    bool allowed;                      /* by tool_choice */
    bool strict;                       /* every keyword of its schema must be enforceable */
    bool enforced;                     /* its arguments follow its schema */
    struct tool_parameter *parameters; /* only for a syntax whose values may not show their type */
    size_t parameter_count;
};

enum call_mode { CALLS_NEVER, CALLS_OPTIONAL, CALLS_REQUIRED };
enum reasoning_mode { REASONING_UNLIKELY, REASONING_POSSIBLE, REASONING_OPEN };

struct output_plan {
    const struct output_format *format;
    enum call_mode calls;
    enum reasoning_mode reasoning_mode;
    struct reasoning_syntax reasoning; /* that the prompt opened, or else the format's */
    bool single_call, has_thinking_budget;
    bool json_response;      /* the response is calls or one JSON value, never both */
    bool constrained;        /* a grammar constrains the calls, so they are parsed strictly */
    struct plan_tool *tools; /* in the request's order */
    size_t tool_count;
};

/* nullptr unless it is offered and allowed. */
const struct plan_tool *plan_find_tool(const struct output_plan *plan, struct str name);
/* nullptr if `tool` is nullptr or has no such parameter. */
const struct tool_parameter *plan_find_parameter(const struct plan_tool *tool, struct str key);
/* Whether the name of such a tool starts with `prefix`. */
bool plan_has_tool_prefix(const struct output_plan *plan, struct str prefix);
/* What opens calls after content, or nullptr if they can only start the answer. */
const char *plan_get_open_in_text(const struct output_plan *plan, const struct call_syntax *syntax);

/* The types that `schema` may take. Each schema or definition looked at costs one of *budget. */
unsigned schema_get_types(const struct json *schema, const struct json *root, size_t *budget);
/* Whether an unquoted string that parses as one of the schema's other `types` is always valid as that
 * type. */
bool schema_is_safe_unquoted(const struct json *schema, unsigned types);

#endif
