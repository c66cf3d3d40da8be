/* The model: one word to its tokens, by merging the best-ranked pair of neighbours until none is left. */
#ifndef TOKAMAK_TEXT_TOKENIZER_BPE_H
#define TOKAMAK_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/vocab.h"

/* Covers the byte-level alphabet and the Latin scripts. */
enum { BPE_DIRECT_CHARACTERS = 0x250 };

struct bpe {
    const struct vocab *vocab;
    struct bpe_merge *merges; /* open-addressed, at most half full */
    uint32_t merge_mask;
    /* Bit [a][b]: some merge joins a piece that ends in byte a to one that starts with byte b. */
    uint8_t joins[256][32];
    int32_t character_ids[BPE_DIRECT_CHARACTERS];
    int32_t byte_ids[256]; /* TOKEN_NONE without byte fallback */
    int32_t unknown_id;
    bool fuse_unknown, ignore_merges;
};

/* One thread's working memory. All zeros to start. */
struct bpe_scratch {
    int32_t *symbols;
    size_t symbol_count, symbol_capacity;
    uint32_t *ranks;
    size_t rank_capacity;
};

/* Fills a zeroed `bpe` from the "model" object. `vocab` outlives it. Call bpe_deinit even after a failure. */
[[nodiscard]] bool bpe_load(struct bpe *bpe, const struct vocab *vocab, const struct json *model,
                            struct error *error);
void bpe_deinit(struct bpe *bpe);
/* Appends the tokens of `word`, which is UTF-8 and shorter than 2 GiB. */
void bpe_encode(const struct bpe *bpe, struct str word, struct bpe_scratch *scratch, struct token_list *out);
/* Replaces each protected token among out->ids[start...] with tokens of its characters. A vocabulary that
 * lists special tokens can reach them by merges, or as a whole word. */
void bpe_split_protected_tokens(const struct bpe *bpe, size_t start, struct token_list *out);
void bpe_scratch_deinit(struct bpe_scratch *scratch);

#endif
