/* Calls whose arguments are JSON. The generated text is passed through unmodified. */
#include "text/output/call.h"

void call_deinit(struct call_parser *call)
{
    buf_deinit(&call->name);
    buf_deinit(&call->key);
    buf_deinit(&call->value);
    buf_deinit(&call->early_arguments);
    buf_deinit(&call->value_close);
    buf_deinit(&call->escaped);
    literal_deinit(&call->literal);
}

bool call_start(struct call_parser *call)
{
    call->tool = plan_find_tool(call->plan, buf_str(&call->name));
    call->started = call->name.size > 0 && (!call->requires_offered_tool || call->tool);
    if (call->started)
        event_buffer_start_call(call->events, buf_str(&call->name));
    return call->started;
}

enum call_status json_span_advance(struct json_span *span, char byte)
{
    if (span->in_string) {
        span->in_string = span->escaped || byte != '"';
        span->escaped = !span->escaped && byte == '\\';
        return span->in_string || span->depth > 0 ? CALL_INCOMPLETE : CALL_ENDED;
    }
    bool closes = byte == '}' || byte == ']';
    if (byte == '<' || (span->depth == 0 && (closes || byte == ',' || is_json_whitespace(byte))))
        return CALL_ENDED_BEFORE;
    span->in_string = byte == '"';
    span->depth += byte == '{' || byte == '[';
    return closes && --span->depth == 0 ? CALL_ENDED : CALL_INCOMPLETE;
}

static enum call_status stream_byte(struct call_parser *call, char byte)
{
    enum call_status status = json_span_advance(&call->span, byte);
    if (status != CALL_ENDED_BEFORE)
        event_buffer_append_byte(call->events, OUTPUT_CALL_ARGUMENTS, byte);
    call->is_closed = status == CALL_ENDED;
    return status;
}

static enum call_status parse_bytes(struct call_parser *call, struct scanner *scanner,
                                    enum call_status (*parse_byte)(struct call_parser *, char))
{
    enum call_status status = CALL_INCOMPLETE;
    while (status == CALL_INCOMPLETE && scanner->text.size > 0) {
        status = parse_byte(call, *scanner->text.data);
        scanner_skip(scanner, status != CALL_ENDED_BEFORE);
    }
    return status;
}

enum call_status call_parse_json(struct call_parser *call, struct scanner *scanner)
{
    return parse_bytes(call, scanner, stream_byte);
}

/* Appends the text of a JSON string. False if `quoted` is not one. */
static bool unquote(struct str quoted, struct buf *text)
{
    struct error error;
    struct json *json = str_starts_with(quoted, STR("\"")) ? json_parse(quoted, nullptr, &error) : nullptr;
    bool is_string = json != nullptr;
    buf_append(text, json_get_string(json));
    json_free(json);
    return is_string;
}

static bool is_key(const struct call_parser *call, const char *key)
{
    return call->key.size >= 2 && str_is(str_slice(buf_str(&call->key), 1, call->key.size - 1), key);
}

static bool is_at_name(const struct call_parser *call)
{
    return is_key(call, call->syntax->name_key) || is_key(call, "name");
}

static bool is_at_arguments(const struct call_parser *call)
{
    return !call->has_arguments && (is_key(call, call->syntax->arguments_key) || is_key(call, "arguments") ||
                                    is_key(call, "parameters"));
}

/* For arguments that were not streamed: they came first, as a string, as null or not at all. */
static bool start_with_buffered_arguments(struct call_parser *call)
{
    if (!call_start(call))
        return false;
    struct str arguments = buf_str(&call->early_arguments);
    event_buffer_append(call->events, OUTPUT_CALL_ARGUMENTS, arguments.size > 0 ? arguments : STR("{}"));
    call->is_closed = true;
    return true;
}

/* False if the member shows that this is no call. */
static bool finish_member(struct call_parser *call)
{
    struct str value = buf_str(&call->value);
    if (call->started)
        return true;
    if (is_at_name(call)) {
        buf_truncate(&call->name, 0);
        if (!unquote(value, &call->name) ||
            (call->requires_offered_tool && !plan_find_tool(call->plan, buf_str(&call->name))))
            return false;
    } else if (is_at_arguments(call)) {
        call->has_arguments = true;
        if (!unquote(value, &call->early_arguments) && !str_is(value, "null"))
            buf_append(&call->early_arguments, value);
    }
    return !call->has_arguments || call->name.size == 0 || start_with_buffered_arguments(call);
}

enum {
    OBJECT_OPEN,
    OBJECT_BEFORE_KEY,
    OBJECT_KEY,
    OBJECT_COLON,
    OBJECT_BEFORE_VALUE,
    OBJECT_VALUE,
    OBJECT_STREAM,
    OBJECT_AFTER_VALUE
};

static enum call_status set_state(struct call_parser *call, int state)
{
    call->state = state;
    return CALL_INCOMPLETE;
}

static enum call_status parse_object_byte(struct call_parser *call, char byte);

static enum call_status parse_value(struct call_parser *call, char byte)
{
    bool streams = call->state == OBJECT_STREAM;
    enum call_status status = streams ? stream_byte(call, byte) : json_span_advance(&call->span, byte);
    if (!streams && status != CALL_ENDED_BEFORE)
        buf_push(&call->value, byte);
    if (status == CALL_INCOMPLETE)
        return status;
    if (call->span.depth > 0 || !finish_member(call))
        return CALL_ENDED_BEFORE;
    call->state = OBJECT_AFTER_VALUE;
    return status == CALL_ENDED ? CALL_INCOMPLETE : parse_object_byte(call, byte);
}

static enum call_status begin_value(struct call_parser *call, char byte)
{
    /* With no tag, content that is JSON must not be buffered for long. */
    if (marker_is_blank(call->syntax->open) && !call->started && !is_at_arguments(call) &&
        !is_at_name(call) && !is_key(call, "type") && !is_key(call, "id"))
        return CALL_ENDED_BEFORE;
    bool streams = byte == '{' && is_at_arguments(call) && call->name.size > 0;
    if (streams && !call_start(call))
        return CALL_ENDED_BEFORE;
    call->has_arguments |= streams;
    call->state = streams ? OBJECT_STREAM : OBJECT_VALUE;
    buf_truncate(&call->value, 0);
    return parse_value(call, byte);
}

static enum call_status parse_object_byte(struct call_parser *call, char byte)
{
    if (call->state == OBJECT_VALUE || call->state == OBJECT_STREAM)
        return parse_value(call, byte);
    if (call->state == OBJECT_BEFORE_KEY && byte == '"') {
        buf_truncate(&call->key, 0);
        call->state = OBJECT_KEY;
    }
    if (call->state == OBJECT_KEY) {
        buf_push(&call->key, byte);
        return json_span_advance(&call->span, byte) == CALL_ENDED ? set_state(call, OBJECT_COLON)
                                                                  : CALL_INCOMPLETE;
    }
    if (is_json_whitespace(byte))
        return CALL_INCOMPLETE;
    if (call->state == OBJECT_BEFORE_VALUE)
        return begin_value(call, byte);
    if (call->state == OBJECT_COLON)
        return byte == ':' ? set_state(call, OBJECT_BEFORE_VALUE) : CALL_ENDED_BEFORE;
    if (byte == (call->state == OBJECT_OPEN ? '{' : ','))
        return set_state(call, OBJECT_BEFORE_KEY);
    return byte == '}' && (call->started || start_with_buffered_arguments(call)) ? CALL_ENDED
                                                                                 : CALL_ENDED_BEFORE;
}

enum call_status call_parse_object(struct call_parser *call, struct scanner *scanner)
{
    return parse_bytes(call, scanner, parse_object_byte);
}
