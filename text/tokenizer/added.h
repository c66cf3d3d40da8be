/* Added tokens: strings that are extracted from the text as single tokens, before the rest is split and
 * merged. */
#ifndef TOKAMAK_TEXT_TOKENIZER_ADDED_H
#define TOKAMAK_TEXT_TOKENIZER_ADDED_H

#include "text/tokenizer.h"

struct added_token {
    int32_t id;
    bool single_word;    /* matches only between characters that are not word characters */
    bool lstrip, rstrip; /* consumes the white space on that side */
};

/* A trie of the tokens' contents. All zeros is an empty set. */
struct added_set {
    struct added_node *nodes;
    size_t node_count, node_capacity;
    uint32_t first_nodes[256]; /* by first byte; 0: none */
};

/* `content` is not empty. A second token with the same content replaces the first. */
void added_set_put(struct added_set *set, struct str content, struct added_token token);
/* The id with exactly this content, or TOKEN_NONE. */
int32_t added_set_find(const struct added_set *set, struct str content);
void added_set_deinit(struct added_set *set);

/* Whether the bytes [start, end) of the scanned text may become the token `id`. */
typedef bool added_filter(const void *context, int32_t id, size_t start, size_t end);

/* A search through one text. Set the fields up to `filter_context` and zero the rest. */
struct added_scan {
    const struct added_set *set;
    struct str text;
    added_filter *filter; /* nullptr accepts every match */
    const void *filter_context;
    size_t search_from;
    size_t consumed_end; /* where the last token, with its white space, ended */
    size_t spaces_end;   /* of the white space skipped last */
};

/* The ordinary text [start, end), perhaps empty, and the token after it. */
struct added_match {
    size_t start, end;
    int32_t id;         /* TOKEN_NONE: end of the text */
    size_t token_start; /* after any white space that lstrip consumed */
};

/* Returns the leftmost-longest match. */
struct added_match added_scan_next(struct added_scan *scan);

#endif
