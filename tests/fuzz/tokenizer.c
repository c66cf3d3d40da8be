/* The first line is a tokenizer.json, and the rest is a text to encode and ids to decode. */
#include "tests/fuzz/fuzz.h"
#include "text/detokenizer.h"

static void check_decoding(const struct tokenizer *tokenizer, const struct token_list *tokens,
                           bool skip_special)
{
    struct detokenizer detokenizer;
    struct buf piece = {};
    detokenizer_init(&detokenizer, tokenizer, skip_special);
    for (size_t i = 0; i <= tokens->count; i++) {
        if (i < tokens->count)
            detokenizer_push_token(&detokenizer, tokens->ids[i], &piece);
        else
            detokenizer_finish(&detokenizer, &piece);
        assert(utf8_is_valid(buf_str(&piece)));
        buf_truncate(&piece, 0);
    }
    buf_deinit(&piece);
}

/* The text serves as its own mask, which is then arbitrary and long enough. */
static void check_masked_encoding(const struct tokenizer *tokenizer, struct str text)
{
    struct error error = {};
    struct token_list tokens = {};
    if (!tokenizer_encode_masked(tokenizer, text, text.data, false, &tokens, &error))
        check_message(&error);
    for (size_t i = 0; i < tokens.count; i++)
        assert(tokens.ids[i] >= 0 && (uint32_t)tokens.ids[i] < tokenizer_get_vocab_size(tokenizer));
    token_list_deinit(&tokens);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error error = {};
    struct str text = {(const char *)data, size};
    struct tokenizer *tokenizer = tokenizer_parse(str_split(&text, '\n'), &error);
    if (!tokenizer) {
        check_message(&error);
        return 0;
    }
    struct token_list tokens = {};
    if (!tokenizer_encode(tokenizer, text, size % 2, &tokens, &error)) {
        check_message(&error);
        assert(tokens.count == 0);
    }
    for (size_t i = 0; i < tokens.count; i++)
        assert(tokens.ids[i] >= 0 && (uint32_t)tokens.ids[i] < tokenizer_get_vocab_size(tokenizer));
    for (size_t i = 0; i < text.size; i++)
        token_list_push(&tokens, text.data[i] % 32);
    check_decoding(tokenizer, &tokens, size % 3 == 0);
    check_masked_encoding(tokenizer, text);
    token_list_deinit(&tokens);
    tokenizer_destroy(tokenizer);
    return 0;
}
