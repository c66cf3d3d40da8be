/* Arguments between tags, converted to JSON. In Qwen3-Coder's syntax:
 *
 *     <function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>
 *
 * A string is unquoted, so unless the syntax marks types only the tool's schema distinguishes "42" from 42.
 * Text streams as it comes; any other value waits for its end. */
#include "base/utf8.h"
#include "text/output/call.h"
#include "text/tools.h"

#include <string.h>

enum { TAGGED_BODY, TAGGED_VALUE_START, TAGGED_VALUE, TAGGED_JSON, TAGGED_END };
enum { MAX_KEYWORD_BYTES = 16 }; /* more than null, true or false with spaces around it */

static void emit_arguments(const struct call_parser *call, struct str text)
{
    event_buffer_append(call->events, OUTPUT_CALL_ARGUMENTS, text);
}

static void emit_escaped(struct call_parser *call, struct str text)
{
    buf_truncate(&call->escaped, 0);
    literal_append_escaped(&call->escaped, text);
    emit_arguments(call, buf_str(&call->escaped));
}

static void start_string(struct call_parser *call)
{
    emit_arguments(call, STR("\""));
    emit_escaped(call, buf_str(&call->value));
    call->streaming = true;
}

static void add_to_value(struct call_parser *call, char byte)
{
    if (call->streaming) {
        emit_escaped(call, (struct str){&byte, 1});
        return;
    }
    buf_push(&call->value, byte);
    unsigned others = call->types & ~TYPE_BIT(JSON_STRING);
    unsigned words = TYPE_BIT(JSON_NULL) | TYPE_BIT(JSON_BOOL);
    if (others == call->types)
        (void)json_span_advance(&call->span, byte);
    else if (!others || (!(others & ~words) && call->value.size > MAX_KEYWORD_BYTES))
        start_string(call);
}

/* Emits `text` if it is JSON that the parameter's types do not make a string. */
static bool emit_json_value(const struct call_parser *call, struct str text)
{
    struct error error;
    struct json *json = utf8_strip_bom(text).size == text.size ? json_parse(text, nullptr, &error) : nullptr;
    bool is_value = json != nullptr;
    if (json && (call->types & TYPE_BIT(JSON_STRING))) {
        bool is_long_integer = json->type == JSON_FLOAT && json->digits.size > 0;
        is_value =
            json->type != JSON_STRING && (call->types & TYPE_BIT(is_long_integer ? JSON_INT : json->type));
    }
    json_free(json);
    emit_arguments(call, is_value ? text : STR(""));
    return is_value;
}

/* Some templates show the model lists and objects as Python prints them. */
static bool emit_python_value(const struct call_parser *call, struct str text)
{
    if ((call->types & TYPE_BIT(JSON_STRING)) || text.size == 0 || (*text.data != '[' && *text.data != '{'))
        return false;
    struct literal_parser literal = {};
    struct scanner scanner = {text, true};
    struct buf json = {};
    bool is_value = literal_parse(&literal, &scanner, &json) == LITERAL_CLOSED && scanner.text.size == 0 &&
                    emit_json_value(call, buf_str(&json));
    buf_deinit(&json);
    literal_deinit(&literal);
    return is_value;
}

static void finish_value(struct call_parser *call)
{
    struct str text = literal_normalize_scalar(buf_str(&call->value));
    if (!call->streaming && !emit_json_value(call, text) && !emit_python_value(call, text))
        start_string(call);
    emit_arguments(call, call->streaming ? STR("\"") : STR(""));
    call->state = TAGGED_BODY;
}

struct member_match {
    struct match match;
    struct str key;
    bool is_marked_json; /* json_key_close matched, and key_close did not */
};

/* key_open KEY key_close */
static struct member_match match_member(const struct call_syntax *syntax, struct str text)
{
    struct match open = marker_match(syntax->key_open, text, STR(""));
    if (open.status != MATCH_FULL)
        return (struct member_match){.match.status = open.status};
    for (size_t end = open.size; end < text.size; end++) {
        struct str key = str_slice(text, open.size, end), rest = str_slice(text, end, text.size);
        for (int is_json = 0; is_json < 2 && key.size > 0; is_json++) {
            struct match close =
                marker_match(is_json ? syntax->json_key_close : syntax->key_close, rest, key);
            if (close.status != MATCH_NONE)
                return (struct member_match){{close.status, end + close.size}, key, is_json};
        }
        if (strchr("<>\n", text.data[end]) || key.size >= TOOL_MAX_NAME_BYTES)
            return (struct member_match){};
    }
    return (struct member_match){.match.status = MATCH_PARTIAL};
}

/* Whether `text` continues the call as if value_close had come. A value may quote these markers, so the next
 * key must be declared or start a line, and arguments_close must be followed by what follows a call. */
static enum match_status match_implied_value_close(const struct call_parser *call,
                                                   const struct scanner *scanner)
{
    const struct call_syntax *syntax = call->syntax;
    struct str text = scanner->text;
    bool starts_line = *text.data == '\n';
    text = str_slice(text, starts_line, text.size);
    if (text.size == 0 || is_json_whitespace(*text.data))
        return text.size ? MATCH_NONE : MATCH_PARTIAL;
    struct member_match member = match_member(syntax, text);
    if (marker_get_first_literal(syntax->key_open).size > 2 && member.match.status != MATCH_NONE &&
        (member.match.status == MATCH_PARTIAL || starts_line || plan_find_parameter(call->tool, member.key)))
        return member.match.status;
    struct match close = marker_match(syntax->arguments_close, text, buf_str(&call->name));
    if (close.status != MATCH_FULL)
        return close.status;
    text = str_slice(text, close.size, text.size);
    if (scanner->at_end && str_trim(text).size == 0)
        return MATCH_FULL;
    enum match_status next = marker_match(syntax->next, text, STR("")).status;
    if (next != MATCH_NONE && marker_is_blank(syntax->close))
        return next;
    enum match_status last = marker_match(syntax->close, text, STR("")).status;
    return marker_is_blank(syntax->close) ? MATCH_NONE : last != MATCH_NONE ? last : next;
}

/* Under a grammar the whitespace is part of value_close, and a string may hold the rest of it. */
static struct match match_value_end(const struct call_parser *call, const struct scanner *scanner)
{
    struct str text = scanner->text;
    struct match close = marker_match_literal(buf_str(&call->value_close), text);
    if (call->tool && call->tool->enforced)
        return call->span.in_string ? (struct match){} : close;
    if (close.status == MATCH_NONE)
        close = marker_match_literal(str_trim(buf_str(&call->value_close)), text);
    if (close.status == MATCH_FULL || scanner_must_wait(scanner, close))
        return close;
    enum match_status implied = match_implied_value_close(call, scanner);
    return implied == MATCH_NONE ? close : (struct match){implied, 0};
}

/* Each parse_ function returns false if it needs more text. */
static bool parse_value(struct call_parser *call, struct scanner *scanner)
{
    struct match end = match_value_end(call, scanner);
    if (end.status == MATCH_FULL)
        finish_value(call);
    else if (end.status == MATCH_NONE)
        add_to_value(call, *scanner->text.data);
    else
        return false;
    scanner_skip(scanner, end.status == MATCH_FULL ? end.size : 1);
    return true;
}

static bool parse_value_start(struct call_parser *call, struct scanner *scanner)
{
    struct match padding = marker_match_literal(call->value_padding, scanner->text);
    if (padding.status == MATCH_PARTIAL)
        return false;
    scanner_skip(scanner, padding.size);
    call->state = TAGGED_VALUE;
    return true;
}

static unsigned get_value_types(const struct call_parser *call, struct member_match member)
{
    const struct call_syntax *syntax = call->syntax;
    if (member.is_marked_json || syntax->has_json_strings)
        return 0;
    if (strcmp(syntax->key_close, syntax->json_key_close) != 0)
        return TYPE_BIT(JSON_STRING);
    const struct tool_parameter *parameter = plan_find_parameter(call->tool, member.key);
    return !parameter ? ANY_TYPE : parameter->quoted && call->tool->enforced ? 0 : parameter->types;
}

static void start_member(struct call_parser *call, struct member_match member)
{
    const struct call_syntax *syntax = call->syntax;
    emit_arguments(call, call->has_members ? STR(", \"") : STR("{\""));
    emit_escaped(call, member.key);
    emit_arguments(call, STR("\": "));
    call->has_members = true;
    call->streaming = false;
    call->span = (struct json_span){};
    call->types = get_value_types(call, member);
    call->value_padding =
        marker_get_trailing_space(member.is_marked_json ? syntax->json_key_close : syntax->key_close);
    buf_truncate(&call->value_close, 0);
    marker_expand(member.is_marked_json ? syntax->json_value_close : syntax->value_close, member.key,
                  &call->value_close);
    buf_truncate(&call->value, 0);
    call->state = TAGGED_VALUE_START;
}

/* arguments_close, or with size 0 the `close` that follows it where the model leaves it out. */
static struct match match_arguments_end(const struct call_syntax *syntax, struct str text, struct str name)
{
    struct match end = marker_match(syntax->arguments_close, text, name);
    if (end.status != MATCH_NONE || marker_is_blank(syntax->close))
        return end;
    return (struct match){marker_match(syntax->close, text, name).status, 0};
}

enum match_status call_match_tagged_start(const struct call_syntax *syntax, struct str text, struct str name)
{
    enum match_status status = marker_match("{", text, name).status;
    status = status != MATCH_NONE ? status : match_arguments_end(syntax, text, name).status;
    return status != MATCH_NONE ? status : marker_match(syntax->key_open, text, name).status;
}

/* Text between the members is ignored. */
static bool parse_body(struct call_parser *call, struct scanner *scanner)
{
    if (*scanner->text.data == '{' && !call->has_members && !call->has_arguments) {
        call->state = TAGGED_JSON;
        call->has_arguments = true;
        return true;
    }
    if (is_json_whitespace(*scanner->text.data)) {
        scanner_skip(scanner, 1);
        return true;
    }
    struct match end = match_arguments_end(call->syntax, scanner->text, buf_str(&call->name));
    if (end.status == MATCH_FULL) {
        if (!call->has_arguments)
            emit_arguments(call, call->has_members ? STR("}") : STR("{}"));
        call->is_closed |= !call->has_arguments;
        call->state = TAGGED_END;
        scanner_skip(scanner, end.size);
        return true;
    }
    struct member_match member =
        call->has_arguments ? (struct member_match){} : match_member(call->syntax, scanner->text);
    if (end.status == MATCH_PARTIAL || member.match.status == MATCH_PARTIAL)
        return false;
    if (member.match.status == MATCH_FULL)
        start_member(call, member);
    scanner_skip(scanner, member.match.status == MATCH_FULL ? member.match.size : 1);
    return true;
}

static bool parse_json_body(struct call_parser *call, struct scanner *scanner)
{
    if (call_parse_json(call, scanner) != CALL_INCOMPLETE)
        call->state = TAGGED_BODY;
    return true;
}

enum call_status call_parse_tagged(struct call_parser *call, struct scanner *scanner)
{
    static bool (*const steps[])(struct call_parser *, struct scanner *) = {
        [TAGGED_BODY] = parse_body,
        [TAGGED_VALUE_START] = parse_value_start,
        [TAGGED_VALUE] = parse_value,
        [TAGGED_JSON] = parse_json_body,
    };
    while (call->state != TAGGED_END)
        if (scanner->text.size == 0 || !steps[call->state](call, scanner))
            return CALL_INCOMPLETE;
    return CALL_ENDED;
}
