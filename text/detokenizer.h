/* Token ids to text, one token at a time.
 *
 * Everything appended is complete UTF-8 characters. The bytes of an incomplete character are buffered until
 * the next token, and only bytes that can never be part of one become U+FFFD. */
#ifndef TOKAMAK_TEXT_DETOKENIZER_H
#define TOKAMAK_TEXT_DETOKENIZER_H

#include "text/tokenizer.h"

/* One sequence's state. It owns nothing, so it may be copied and needs no release. Fields are private. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool skip_special, strips_next_token;
    uint32_t spaces_to_strip;
    uint8_t pending_count;
    char pending[4];
};

/* Starts a text. SentencePiece-style tokenizers drop its first space. */
void detokenizer_init(struct detokenizer *detokenizer, const struct tokenizer *tokenizer, bool skip_special);
/* Call after init when the tokens continue a prompt, so that the first space is kept. */
void detokenizer_keep_leading_space(struct detokenizer *detokenizer);
/* Appends the characters that `id` completes: perhaps none. */
void detokenizer_push_token(struct detokenizer *detokenizer, int32_t id, struct buf *out);
/* Ends the text: an incomplete character becomes U+FFFD. */
void detokenizer_finish(struct detokenizer *detokenizer, struct buf *out);

/* Decodes all of `ids`: init, a push for each id, finish. */
void detokenize(const struct tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special,
                struct buf *out);

#endif
