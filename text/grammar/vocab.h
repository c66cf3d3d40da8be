/* A vocabulary as tries, which are traversed to compute a mask, and precomputed masks of its unescaped
 * tokens, which avoid most of that traversal. */
#ifndef TOKAMAK_TEXT_GRAMMAR_VOCAB_H
#define TOKAMAK_TEXT_GRAMMAR_VOCAB_H

#include "text/grammar.h"

enum { TOKEN_MAX_BYTES = 1024 }; /* a longer token is never allowed */

/* In depth-first order. Tokens with the same bytes get a node each. */
struct trie_node {
    uint32_t subtree_end;
    uint32_t token;
    uint16_t depth; /* bytes before this one */
    uint8_t byte;
    bool ends_token;
};

struct trie {
    struct trie_node *nodes;
    size_t count;
};

enum token_class { TOKENS_UNESCAPED, TOKENS_OTHER, TOKENS_SPECIAL, TOKEN_CLASS_COUNT };

struct grammar_vocab {
    const struct tokenizer *tokenizer;
    uint32_t size, mask_words;
    struct trie tries[TOKEN_CLASS_COUNT]; /* without the end tokens */
    uint32_t *unescaped_masks;            /* mask n has the unescaped tokens of up to n characters */
    int32_t *end_tokens;
    size_t end_token_count;
    struct grammar_cache *cache; /* or nullptr */
};

bool vocab_is_end_token(const struct grammar_vocab *vocab, int32_t token);
/* Empty for a token that no grammar allows as text. */
struct str vocab_get_token_text(const struct grammar_vocab *vocab, int32_t token);

#endif
