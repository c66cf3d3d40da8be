/* Incremental parsers of one tool call, which emit its arguments as JSON.
 *
 * The call's start event is emitted, setting `started`, as soon as the call is unambiguous, so that arguments
 * can stream. That is irreversible: a syntax error before it leaves no call to report, and one after it ends
 * the call with its partial arguments. */
#ifndef TOKAMAK_TEXT_OUTPUT_CALL_H
#define TOKAMAK_TEXT_OUTPUT_CALL_H

#include "text/output/events.h"
#include "text/output/literal.h"
#include "text/output/plan.h"

enum call_status {
    CALL_INCOMPLETE,
    CALL_ENDED,        /* with the latest byte */
    CALL_ENDED_BEFORE, /* the latest byte is not part of it */
};

/* Finds the end of a JSON value, without checking it. All zeros is before the value. */
struct json_span {
    size_t depth;
    bool in_string, escaped;
};

/* A tag outside a string ends a value that lacks its closing brackets. */
enum call_status json_span_advance(struct json_span *span, char byte);

struct call_parser {
    const struct output_plan *plan;
    const struct call_syntax *syntax;
    struct event_buffer *events;
    bool requires_offered_tool; /* it is a call only if `name` is in the tools */
    bool started;
    bool is_closed; /* the arguments are complete */
    int state;      /* specific to the encoding's parser; initially 0 */
    struct buf name, key, value;
    const struct plan_tool *tool; /* nullptr if it was not offered */
    struct json_span span;

    /* JSON objects */
    bool has_arguments;
    struct buf early_arguments; /* which came before the name */

    /* ARGUMENTS_TAGGED */
    unsigned types;           /* that the current value may have; without string, it is JSON */
    struct buf value_close;   /* of the current value, as a literal */
    struct buf escaped;       /* scratch */
    struct str value_padding; /* whitespace that may precede the value */
    bool has_members, streaming;

    struct literal_parser literal;
};

/* Consumes what it can of `scanner`. CALL_INCOMPLETE: it needs more text. */
typedef enum call_status call_parse_function(struct call_parser *call, struct scanner *scanner);

/* {"name": ..., "arguments": ...}, from the brace. It starts the call itself. */
call_parse_function call_parse_object;
/* The arguments of a started call, in each encoding. Only the last also consumes arguments_close. */
call_parse_function call_parse_json, call_parse_literal, call_parse_tagged;

/* Whether `text`, which follows name_close, begins tagged arguments. */
enum match_status call_match_tagged_start(const struct call_syntax *syntax, struct str text, struct str name);

/* Emits the start event for call->name. False if that name is empty, or is unknown and must be offered. */
[[nodiscard]] bool call_start(struct call_parser *call);
void call_deinit(struct call_parser *call);

#endif
