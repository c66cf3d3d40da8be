/* Runs grammars as a model would, over any tokenizer. The id after the tokenizer's last is the end token. */
#ifndef TOKAMAK_TESTS_SUPPORT_GRAMMAR_WALK_H
#define TOKAMAK_TESTS_SUPPORT_GRAMMAR_WALK_H

#include "text/grammar.h"
#include "text/tokenizer.h"

struct walker {
    const struct tokenizer *tokenizer;
    struct grammar_vocab *vocab;
    int32_t end_token;
    uint32_t vocab_size; /* somewhat more than the tokenizer's, as a model's is */
    uint32_t *mask;
    struct token_list byte_tokens, closing_tokens; /* single-byte tokens; those that end a construct */
};

void walker_init(struct walker *walker, const struct tokenizer *tokenizer);
void walker_deinit(struct walker *walker);

/* Whether the last mask written to `walker->mask` has the token. */
bool walker_is_token_allowed(const struct walker *walker, int32_t token);
/* Whether the masks allow the text's default tokenization and then the end token. */
bool walker_is_text_accepted(const struct walker *walker, struct grammar *grammar, struct str text);

enum walk_result {
    WALK_ENDED,
    WALK_TOO_LONG,
    WALK_INVALID_MASK, /* a mask was empty, or disagreed with grammar_matcher_accept_token */
};

/* Appends the text of random tokens that the masks allow, with an increasing bias towards closing tokens. */
enum walk_result walker_generate_text(const struct walker *walker, struct grammar *grammar, uint64_t seed,
                                      struct buf *text);

#endif
