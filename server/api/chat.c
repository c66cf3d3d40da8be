/* Serializes the response of POST /v1/chat/completions: content, reasoning and tool calls. */
#include "server/api/handler.h"
#include "server/api/wire.h"

static void write_reasoning(struct buf *out, struct str text)
{
    wire_write_string(out, "reasoning", text);
    wire_write_string(out, "reasoning_content", text);
}

/* The members of a tool call, or of a delta that continues one. */
static void write_call(struct buf *out, const struct output_part *call, struct str arguments, bool is_new)
{
    if (is_new) {
        wire_write_string(out, "id", buf_str(&call->call_id));
        wire_write_string(out, "type", STR("function"));
    }
    buf_append(out, STR(",\"function\":{"));
    if (is_new)
        wire_write_string(out, "name", buf_str(&call->name));
    wire_write_string(out, "arguments", arguments);
    buf_push(out, '}');
}

static void write_message(struct buf *out, const struct choice *choice)
{
    struct buf text = {};
    buf_append(out, STR(",\"message\":{\"role\":\"assistant\",\"refusal\":null"));
    choice_join_parts(choice, PART_CONTENT, &text);
    if (text.size || choice->parts[0].kind == PART_CONTENT)
        wire_write_string(out, "content", buf_str(&text));
    else
        buf_append(out, STR(",\"content\":null"));

    buf_truncate(&text, 0);
    choice_join_parts(choice, PART_REASONING, &text);
    if (text.size)
        write_reasoning(out, buf_str(&text));
    else if (output_format_has_reasoning(choice->response->request->served_model->format))
        buf_append(out, STR(",\"reasoning\":null,\"reasoning_content\":null"));
    buf_deinit(&text);

    if (choice->call_count) {
        buf_append(out, STR(",\"tool_calls\":["));
        for (const struct output_part *part = choice->parts; part < choice->parts + choice->part_count;
             part++) {
            if (part->kind != PART_CALL)
                continue;
            json_write_comma(out);
            buf_push(out, '{');
            write_call(out, part, buf_str(&part->text), true);
            buf_push(out, '}');
        }
        buf_push(out, ']');
    }
    buf_push(out, '}');
}

/* logprobs lists the tokens of the content. token_ids lists every token, except for hidden reasoning. */
static void write_tokens(struct buf *out, const struct choice *choice)
{
    const struct request *request = choice->response->request;
    buf_append(out, choice->scores ? STR(",\"logprobs\":{\"refusal\":null,\"content\":[")
                                   : STR(",\"logprobs\":null"));
    for (uint32_t i = 0; choice->scores && i < choice->part_count; i++)
        if (choice->parts[i].kind == PART_CONTENT)
            wire_append_token_scores(out, choice, choice->parts[i].tokens);
    buf_append(out, choice->scores ? STR("]}") : STR(""));
    if (!request->return_token_ids)
        return;
    buf_append(out, STR(",\"token_ids\":["));
    for (uint32_t i = 0; request->hides_reasoning && i < choice->part_count; i++)
        wire_append_token_ids(out, &choice->tokens, choice->parts[i].tokens);
    if (!request->hides_reasoning)
        wire_append_token_ids(out, &choice->tokens, wire_get_full_range(&choice->tokens));
    buf_push(out, ']');
}

static void write_prompt_ids(struct buf *out, const struct request *request)
{
    const struct token_list *tokens = &request->prompts[0].tokens;
    if (request->return_token_ids)
        wire_write_token_ids(out, "prompt_token_ids", tokens, wire_get_full_range(tokens));
}

static void write_non_streaming(const struct response *response, struct buf *out)
{
    wire_write_prefix(out, response, "chat.completion");
    for (uint32_t i = 0; i < response->choice_count; i++) {
        const struct choice *choice = &response->choices[i];
        json_write_comma(out);
        buf_printf(out, "{\"index\":%u", i);
        write_message(out, choice);
        write_tokens(out, choice);
        wire_write_finish_reason(out, choice, true);
        buf_push(out, '}');
    }
    buf_push(out, ']');
    wire_write_usage(out, &response->usage);
    write_prompt_ids(out, response->request);
    wire_write_prompt_logprobs(out, response, 0);
    buf_push(out, '}');
}

static void write_stream_start(struct response *response, struct buf *out)
{
    (void)out;
    wire_write_prefix(&response->chunk_prefix, response, "chat.completion.chunk");
}

/* Sent with the first token; otherwise clients that time the first chunk would underestimate TTFT. */
static void write_role_chunk(struct buf *out, const struct choice *choice)
{
    wire_begin_chunk(out, choice);
    buf_append(out, STR(",\"delta\":{\"role\":\"assistant\",\"content\":\"\"},\"logprobs\":null"));
    wire_write_finish_reason(out, choice, false);
    wire_end_choice(out);
    write_prompt_ids(out, choice->response->request);
    wire_end_chunk(out, choice);
}

/* The tokens that one chunk lists, by the rules of write_tokens. */
struct chunk_tokens {
    struct token_range scores, ids;
};

/* `delta` may be nullptr. */
static void write_chunk(struct buf *out, const struct choice *choice, const struct part_delta *delta,
                        struct chunk_tokens tokens)
{
    wire_begin_chunk(out, choice);
    buf_append(out, STR(",\"delta\":{"));
    if (delta && delta->part->kind == PART_CALL) {
        buf_printf(out, "\"tool_calls\":[{\"index\":%u", delta->part->call_index);
        write_call(out, delta->part, delta->text, delta->is_new);
        buf_append(out, STR("}]"));
    } else if (delta && delta->part->kind == PART_REASONING) {
        write_reasoning(out, delta->text);
    } else if (delta) {
        wire_write_string(out, "content", delta->text);
    }
    buf_push(out, '}');
    if (tokens.scores.begin < tokens.scores.end) {
        buf_append(out, STR(",\"logprobs\":{\"refusal\":null,\"content\":["));
        wire_append_token_scores(out, choice, tokens.scores);
        buf_append(out, STR("]}"));
    } else {
        buf_append(out, STR(",\"logprobs\":null"));
    }
    if (tokens.ids.begin < tokens.ids.end)
        wire_write_token_ids(out, "token_ids", &choice->tokens, tokens.ids);
    wire_write_finish_reason(out, choice, choice->sent.ended);
    wire_end_choice(out);
    wire_end_chunk(out, choice);
}

/* False if the cursor did not advance. */
static bool take_chunk_tokens(struct choice *choice, struct chunk_tokens *tokens)
{
    const struct request *request = choice->response->request;
    if (!choice->scores && !request->return_token_ids)
        return false;
    struct token_range range = {};
    const struct output_part *part = choice_take_part_tokens(choice, WIRE_CHUNK_TOKENS, &range);
    if (choice->scores && part && part->kind == PART_CONTENT)
        tokens->scores = range;
    if (request->return_token_ids)
        tokens->ids =
            request->hides_reasoning ? range : wire_take_tokens(&choice->sent.tokens, choice->tokens.count);
    return part || tokens->ids.begin < tokens->ids.end;
}

static bool write_delta(struct choice *choice, struct buf *out)
{
    struct stream_cursor *sent = &choice->sent;
    if (sent->ended || !choice->tokens.count)
        return false;
    if (!sent->started)
        write_role_chunk(out, choice);
    sent->started = true;

    struct part_delta delta;
    struct chunk_tokens tokens = {};
    bool has_text = choice_take_delta(choice, &delta);
    bool has_tokens = take_chunk_tokens(choice, &tokens);
    if (has_text || tokens.scores.begin < tokens.scores.end || tokens.ids.begin < tokens.ids.end)
        write_chunk(out, choice, has_text ? &delta : nullptr, tokens);
    if (has_text || has_tokens)
        return true;
    if (choice->state) {
        sent->ended = true;
        write_chunk(out, choice, nullptr, tokens);
    }
    return false;
}

const struct api_handler API_HANDLER_CHAT = {
    .id_prefix = "chatcmpl-",
    .read_request = chat_read_request,
    .write_non_streaming = write_non_streaming,
    .write_stream_start = write_stream_start,
    .write_delta = write_delta,
    .write_stream_end = wire_write_stream_end,
    .write_stream_error = wire_write_stream_error,
};
