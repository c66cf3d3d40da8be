/* Converts a literal that is almost JSON to JSON, incrementally: Python's (a='x', b=[True]) and {'a': None},
 * and Gemma's {a:<|"|>x<|"|>}. The result is valid only if the literal is. */
#ifndef TOKAMAK_TEXT_OUTPUT_LITERAL_H
#define TOKAMAK_TEXT_OUTPUT_LITERAL_H

#include "text/output/marker.h"

struct plan_tool;

/* All zeros is before the literal. */
struct literal_parser {
    struct str quote;      /* delimits strings that have no escapes; may be empty */
    bool is_call;          /* the outermost parentheses hold keyword arguments */
    struct buf closers;    /* '}' or ']' for each open container */
    struct buf word;       /* a bare key or scalar, until its delimiter */
    struct str string_end; /* empty outside a string */
    bool expects_key, has_comma;
    /* FunctionGemma puts values of any type between `quote`. Those of a parameter of `tool` that cannot be a
     * string are buffered in `word`. */
    const struct plan_tool *tool; /* may be nullptr */
    bool buffers_string;
};

enum literal_status { LITERAL_INCOMPLETE, LITERAL_CLOSED, LITERAL_BROKEN };

/* `scanner` starts at an opening bracket. Consumes what it can, and appends the JSON to `json`. */
enum literal_status literal_parse(struct literal_parser *parser, struct scanner *scanner, struct buf *json);
void literal_deinit(struct literal_parser *parser);

/* `text` without surrounding whitespace, and with Python's True, False and None as JSON's. */
struct str literal_normalize_scalar(struct str text);
/* Appends the inside of a JSON string. Works on parts of characters too. */
void literal_append_escaped(struct buf *json, struct str text);

#endif
