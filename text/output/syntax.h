/* How a model writes tool calls and reasoning, as data that both the parser and the grammar read.
 *
 * All strings are markers (see marker.h). Two calls are written as:
 *
 *     open  name_open NAME name_close ARGUMENTS arguments_close
 *     next  name_open NAME name_close ARGUMENTS arguments_close  close
 */
#ifndef TOKAMAK_TEXT_OUTPUT_SYNTAX_H
#define TOKAMAK_TEXT_OUTPUT_SYNTAX_H

#include "text/output.h"
#include "text/output/marker.h"

enum argument_encoding {
    ARGUMENTS_JSON,    /* {"a": "x", "b": 1} */
    ARGUMENTS_TAGGED,  /* for each: key_open KEY key_close VALUE value_close. Strings are not quoted */
    ARGUMENTS_LITERAL, /* like JSON with other punctuation: (a="x", b=True) or {a:<|"|>x<|"|>,b:true} */
};

enum { CALL_MARKER_COUNT = 17, MAX_CALL_SYNTAXES = 5 };

struct call_syntax {
    enum argument_encoding encoding;
    bool has_json_strings; /* ARGUMENTS_TAGGED: strings are JSON too */
    bool is_parsed_only;   /* a variant that the grammar does not offer */
    union {
        struct {
            const char *open, *name_open, *name_close, *arguments_close, *next, *close;
            const char *open_in_text; /* replaces `open` after content; empty: calls only start the answer */
            /* Unless empty, name_open to arguments_close is a JSON object with these keys, which the parser
             * reads in any order. */
            const char *name_key, *arguments_key;
            /* ARGUMENTS_TAGGED. The json_ markers are for values other than strings. */
            const char *key_open, *key_close, *value_close, *json_key_close, *json_value_close;
            /* ARGUMENTS_LITERAL, with key_close. An empty `quote` means strings with escapes. */
            const char *brackets, *quote, *separator;
        };
        const char *markers[CALL_MARKER_COUNT];
    };
};

/* `close` is a literal. */
struct reasoning_syntax {
    const char *open, *close;
};

enum call_id_style { CALL_ID_OPENAI, CALL_ID_SHORT, CALL_ID_NAMED };

/* No marker is nullptr. */
struct output_format {
    struct call_syntax calls[MAX_CALL_SYNTAXES];
    size_t call_syntax_count; /* 0: unknown, so requests with tools are rejected */
    enum call_id_style id_style;
    bool is_harmony; /* the markers serve the grammar, and harmony.c parses */

    struct reasoning_syntax reasoning;
    bool has_reasoning;   /* a reasoning model, so a grammar allows a leading reasoning block */
    bool keeps_reasoning; /* that block stays in the content; otherwise a leading one is always extracted */
    const char *content_open, *content_close; /* around the content, and not part of it */

    char **owned_strings;
    size_t owned_count, owned_capacity;
};

/* With no call syntax, and with <think> as the markers of a model that does not reason. */
struct output_format *output_format_create_empty(void);
/* Terminated strings that live as long as `format`. */
const char *output_format_copy_string(struct output_format *format, struct str text);
const char *output_format_print_marker(struct output_format *format, const char *pattern, ...)
    __attribute__((format(printf, 2, 3)));
/* Appends a copy of `syntax`, if there is capacity. Markers that are nullptr get their defaults. */
void output_format_add_calls(struct output_format *format, const struct call_syntax *syntax);
/* The reasoning markers that the parser recognises, the model's own first. False past the last. */
bool output_format_get_reasoning(const struct output_format *format, size_t index,
                                 struct reasoning_syntax *syntax);
/* Whether a marker of that kind contains `token_text`. */
bool output_format_has_call_token(const struct output_format *format, struct str token_text);
bool output_format_has_reasoning_token(const struct output_format *format, struct str token_text);

static inline bool call_syntax_is_object(const struct call_syntax *syntax)
{
    return *syntax->name_key;
}

/* Whether `open` has a tag, so that it does not occur in ordinary text. */
bool call_syntax_has_tag(const struct call_syntax *syntax);
/* The suffix of `open` that models also start a call with, as <function= without <tool_call>, or nullptr. */
const char *call_syntax_get_short_open(const struct call_syntax *syntax);

#endif
