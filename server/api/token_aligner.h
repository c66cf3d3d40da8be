/* Finds the tokens from which a piece of a choice's content was decoded.
 *
 * The output parser withholds text and drops markers, so content does not leave it with the token that
 * produced it. It never rewrites content, so it can be located in the decoded text. */
#ifndef TOKAMAK_SERVER_API_TOKEN_ALIGNER_H
#define TOKAMAK_SERVER_API_TOKEN_ALIGNER_H

#include <stdint.h>

#include "base/str.h"

struct token_range {
    uint32_t begin, end;
};

/* All zeros is the initial state. */
struct token_aligner {
    struct buf text;       /* all decoded text */
    uint32_t *end_offsets; /* in `text`, of each token */
    size_t token_count, token_capacity;
    size_t matched_bytes;   /* the end of the last match */
    uint32_t matched_token; /* the token that holds its last byte */
};

void token_aligner_deinit(struct token_aligner *aligner);
/* `decoded` is empty for a token that is invisible or ends inside a character. */
void token_aligner_push_token(struct token_aligner *aligner, struct str decoded);
/* The tokens of `content`, which is not empty and follows the last match. `is_contiguous` says that no other
 * output was emitted in between. */
struct token_range token_aligner_match_text(struct token_aligner *aligner, struct str content,
                                            bool is_contiguous);

#endif
