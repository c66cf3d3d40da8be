/* A marker is a pattern for the fixed text around names, values and calls, such as `<tool_call>\n`.
 *
 * Whitespace in a marker is optional, and the text may have extra whitespace next to a tag or a bracket.
 * Trailing whitespace is never consumed. The control characters below are placeholders. */
#ifndef TOKAMAK_TEXT_OUTPUT_MARKER_H
#define TOKAMAK_TEXT_OUTPUT_MARKER_H

#include "base/str.h"

#define MARKER_ID "\001"    /* letters, digits, '_' and '-', which are ignored */
#define MARKER_INDEX "\002" /* digits, which are ignored */
#define MARKER_NAME "\003"  /* the name of the enclosing function or parameter */
#define MARKER_OPTIONAL_BEGIN "\004"
#define MARKER_OPTIONAL_END "\005"
#define MARKER_OPTIONAL(text) MARKER_OPTIONAL_BEGIN text MARKER_OPTIONAL_END /* does not nest */

enum { MAX_TAG_BYTES = 64 }; /* also the longest delimiter of a grammar */

enum match_status { MATCH_NONE, MATCH_PARTIAL, MATCH_FULL };

struct match {
    enum match_status status; /* MATCH_PARTIAL: the text ended first */
    size_t size;              /* of the match; unless it is full, up to the last tag that matched */
};

/* Matches a prefix of `text`. More text changes only a MATCH_PARTIAL result. */
struct match marker_match(const char *marker, struct str text, struct str name);
/* Exact comparison of a prefix of `text` with `literal`. */
struct match marker_match_literal(struct str literal, struct str text);
/* Appends a marker whose only placeholder is MARKER_NAME as a literal. */
void marker_expand(const char *marker, struct str name, struct buf *out);
/* Whether the marker has nothing but whitespace and optional groups. */
bool marker_is_blank(const char *marker);
/* The whitespace at the start and at the end of a marker. */
struct str marker_get_leading_space(const char *marker);
struct str marker_get_trailing_space(const char *marker);
/* The literal that every match contains first: a tag, or the text up to whitespace or a placeholder. */
struct str marker_get_first_literal(const char *marker);

/* The size of the tag that `text` starts with, such as <a b>, </a> or [A_B], or 0. */
size_t tag_get_size(struct str text);
/* The same, but a word between two special tokens, as in <|open|>think<|sep|>, makes one compound tag of
 * them. */
size_t tag_get_compound_size(struct str text);

static inline bool is_json_whitespace(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Generated text that a parser has not consumed yet. */
struct scanner {
    struct str text;
    bool at_end; /* no more will follow */
};

static inline void scanner_skip(struct scanner *scanner, size_t size)
{
    scanner->text = (struct str){scanner->text.data + size, scanner->text.size - size};
}

/* Whether the parser must wait for more text to decide on `match`. */
static inline bool scanner_must_wait(const struct scanner *scanner, struct match match)
{
    return match.status == MATCH_PARTIAL && !scanner->at_end;
}

#endif
