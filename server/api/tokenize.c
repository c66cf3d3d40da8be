/* Uses the same parsing as generation, so that token counts match those of a completion. */
#include "server/api/tokenize.h"

#include "server/api/handler.h"
#include "server/api/wire.h"

enum { MAX_TOKEN_STRS = 1 << 20 };

static void write_tokens(struct request *request, const struct token_list *tokens, bool return_token_strs,
                         struct buf *out)
{
    buf_push(out, '{');
    wire_write_integer(out, "count", tokens->count);
    wire_write_integer(out, "max_model_len", request->served_model->engine->max_context);
    wire_write_token_ids(out, "tokens", tokens, wire_get_full_range(tokens));
    if (!return_token_strs) {
        buf_append(out, STR(",\"token_strs\":null}"));
        return;
    }
    buf_append(out, STR(",\"token_strs\":["));
    for (size_t i = 0; i < tokens->count; i++) {
        json_write_comma(out);
        json_write_string(out, tokenizer_get_piece(request->served_model->tokenizer, tokens->ids[i]));
    }
    buf_append(out, STR("]}"));
}

void tokenize_handle_request(struct request *request, struct buf *out)
{
    struct fields fields = request_get_fields(request);
    struct token_list tokens = {};
    bool return_token_strs = fields_get_bool(&fields, "return_token_strs", false);
    /* Errors are checked below, in request->api_error. */
    if (json_get(fields.object, "messages")) {
        chat_read_conversation(&request->conversation, &fields);
        (void)request_render_conversation(request, &fields, &tokens);
    } else {
        struct str prompt = fields_get_required_string(&fields, "prompt");
        (void)request_tokenize(request, "prompt", prompt, nullptr,
                               fields_get_bool(&fields, "add_special_tokens", true), &tokens);
    }
    if (return_token_strs && tokens.count > MAX_TOKEN_STRS)
        fields_reject(&fields, "return_token_strs", "supports at most %d tokens, got %zu", MAX_TOKEN_STRS,
                      tokens.count);
    if (!request->api_error.kind)
        write_tokens(request, &tokens, return_token_strs, out);
    token_list_deinit(&tokens);
}

void detokenize_handle_request(struct request *request, struct buf *out)
{
    const struct tokenizer *tokenizer = request->served_model->tokenizer;
    struct fields fields = request_get_fields(request);
    const struct json *ids = fields_get_required(&fields, "tokens", JSON_ARRAY);
    struct token_list tokens = {};
    if (ids) /* api_error is checked below */
        (void)request_read_token_ids(request, "tokens", ids, &tokens);
    size_t text_bytes = 0;
    for (size_t i = 0; i < tokens.count; i++)
        text_bytes += tokenizer_get_token_bytes(tokenizer, tokens.ids[i]).size;
    if (text_bytes > REQUEST_MAX_TEXT_BYTES)
        fields_reject(&fields, "tokens", "decode to %zu bytes; the limit is %d", text_bytes,
                      REQUEST_MAX_TEXT_BYTES);
    if (!request->api_error.kind) {
        detokenize(tokenizer, tokens.ids, tokens.count, false, &request->rendered);
        buf_push(out, '{');
        wire_write_string(out, "prompt", buf_str(&request->rendered));
        buf_push(out, '}');
    }
    token_list_deinit(&tokens);
}
