/* A trie is written in one pass over its tokens, sorted. */
#include "text/grammar/vocab.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "text/grammar/cache.h"
#include "text/grammar/dfa.h"
#include "text/grammar/unescaped.h"
#include "text/tokenizer.h"

#include <stdlib.h>

struct entry {
    struct str text; /* first, for compare_texts */
    uint32_t token;
};

bool vocab_is_end_token(const struct grammar_vocab *vocab, int32_t token)
{
    for (size_t i = 0; i < vocab->end_token_count; i++)
        if (vocab->end_tokens[i] == token)
            return true;
    return false;
}

struct str vocab_get_token_text(const struct grammar_vocab *vocab, int32_t token)
{
    struct str text = tokenizer_get_token_bytes(vocab->tokenizer, token);
    bool usable =
        (uint32_t)token < vocab->size && text.size <= TOKEN_MAX_BYTES && !vocab_is_end_token(vocab, token);
    return usable ? text : STR("");
}

/* The length in characters, or 0 if the token does not count as unescaped. */
static size_t get_unescaped_length(struct str text)
{
    size_t length = 0;
    for (size_t offset = 0; offset < text.size; length++) {
        struct utf8_char character = utf8_decode(text, offset);
        if (character.status != UTF8_OK || !is_unescaped_character(character.code) ||
            length == UNESCAPED_MAX_LENGTH)
            return 0;
        offset += character.size;
    }
    return length;
}

static struct trie build_trie(struct entry *entries, size_t count)
{
    qsort(entries, count, sizeof *entries, compare_texts);
    struct trie trie = {};
    size_t capacity = 0, depth = 0;
    uint32_t path[TOKEN_MAX_BYTES];
    for (size_t i = 0; i < count; i++) {
        struct str text = entries[i].text;
        size_t shared = 0;
        while (shared < depth && shared + 1 < text.size &&
               trie.nodes[path[shared]].byte == (uint8_t)text.data[shared])
            shared++;
        while (depth > shared)
            trie.nodes[path[--depth]].subtree_end = trie.count;
        MEMORY_RESERVE(trie.nodes, capacity, trie.count + text.size);
        for (; depth < text.size; depth++) {
            path[depth] = trie.count;
            trie.nodes[trie.count++] =
                (struct trie_node){0, entries[i].token, depth, text.data[depth], depth + 1 == text.size};
        }
    }
    while (depth)
        trie.nodes[path[--depth]].subtree_end = trie.count;
    return trie;
}

struct grammar_vocab *grammar_vocab_create(const struct tokenizer *tokenizer, uint32_t vocab_size,
                                           const int32_t *end_tokens, size_t end_token_count)
{
    struct grammar_vocab *vocab = memory_alloc(1, sizeof *vocab);
    size_t words = (vocab_size + 31) / 32, counts[TOKEN_CLASS_COUNT] = {};
    *vocab = (struct grammar_vocab){
        .tokenizer = tokenizer,
        .size = vocab_size,
        .mask_words = words,
        .unescaped_masks = memory_alloc((UNESCAPED_MAX_LENGTH + 1) * words, sizeof *vocab->unescaped_masks),
        .end_tokens = memory_alloc(end_token_count, sizeof *end_tokens),
    };
    for (size_t i = 0; i < end_token_count; i++)
        if ((uint32_t)end_tokens[i] < vocab_size)
            vocab->end_tokens[vocab->end_token_count++] = end_tokens[i];

    struct entry *entries = memory_alloc(TOKEN_CLASS_COUNT * (size_t)vocab_size, sizeof *entries);
    for (uint32_t token = 0; token < vocab_size; token++) {
        struct str text = vocab_get_token_text(vocab, (int32_t)token);
        size_t length = get_unescaped_length(text);
        enum token_class kind = tokenizer_is_special(tokenizer, (int32_t)token) ? TOKENS_SPECIAL
                                : length                                        ? TOKENS_UNESCAPED
                                                                                : TOKENS_OTHER;
        if (text.size)
            entries[kind * (size_t)vocab_size + counts[kind]++] = (struct entry){text, token};
        if (kind == TOKENS_UNESCAPED)
            vocab->unescaped_masks[length * words + token / 32] |= 1U << token % 32;
    }
    for (size_t i = 0; i < UNESCAPED_MAX_LENGTH * words; i++)
        vocab->unescaped_masks[words + i] |= vocab->unescaped_masks[i];
    for (size_t kind = 0; kind < TOKEN_CLASS_COUNT; kind++)
        vocab->tries[kind] = build_trie(entries + kind * vocab_size, counts[kind]);
    free(entries);
    return vocab;
}

void grammar_vocab_enable_cache(struct grammar_vocab *vocab, struct grammar_cache_limits limits)
{
    vocab->cache = grammar_cache_create(limits);
}

void grammar_vocab_destroy(struct grammar_vocab *vocab)
{
    grammar_cache_destroy(vocab->cache);
    for (size_t kind = 0; kind < TOKEN_CLASS_COUNT; kind++)
        free(vocab->tries[kind].nodes);
    free(vocab->unescaped_masks);
    free(vocab->end_tokens);
    free(vocab);
}
