/* Infers a call syntax from the gaps between the probes' names, keys and values in the rendered turns. The
 * result counts only if the parser, given those turns, returns the probes' calls. */
#include "text/output/call.h"
#include "text/output/samples.h"

#include <ctype.h>
#include <string.h>

enum { MAX_TURN_BYTES = 16384 }; /* bounds the quadratic searches */

/* One call in a turn: from name_open to arguments_close. */
struct call_sample {
    struct output_format *format; /* owns the markers */
    struct str turn;
    const char *name;
    size_t name_start, name_end, first_key; /* offsets in `turn` */
    size_t start, end;
    struct call_syntax syntax;
};

static size_t get_offset(const struct call_sample *call, struct str part)
{
    return (size_t)(part.data - call->turn.data);
}

static struct str get_rest(const struct call_sample *call, size_t offset)
{
    return str_slice(call->turn, offset, call->turn.size);
}

static struct str get_gap(const struct call_sample *call, const char *first_word, const char *second_word)
{
    return sample_get_before(sample_get_after(get_rest(call, call->first_key), first_word), second_word);
}

static const char *make_marker(const struct call_sample *call, size_t start, size_t end)
{
    return sample_make_marker(call->format, str_slice(call->turn, start, end), call->name);
}

/* The offset of the last byte before `offset` that is not whitespace, if it is one of `bytes`; else -1. */
static ptrdiff_t find_preceding(struct str text, ptrdiff_t offset, const char *bytes)
{
    offset--;
    while (offset >= 0 && is_json_whitespace(text.data[offset]))
        offset--;
    return offset >= 0 && text.data[offset] && strchr(bytes, text.data[offset]) ? offset : -1;
}

/* The end of the JSON value at `start`, or 0. */
static size_t find_json_end(struct str text, size_t start)
{
    struct json_span span = {};
    for (size_t offset = start; offset < text.size; offset++) {
        enum call_status status = json_span_advance(&span, text.data[offset]);
        if (status != CALL_INCOMPLETE)
            return status == CALL_ENDED ? offset + 1 : 0;
    }
    return 0;
}

/* The key of the JSON member whose value starts at `offset`, or nullptr. */
static const char *find_member_key(const struct call_sample *call, ptrdiff_t offset)
{
    ptrdiff_t end = find_preceding(call->turn, find_preceding(call->turn, offset, ":"), "\""), start = end;
    while (start > 0 && call->turn.data[start - 1] != '"')
        start--;
    return start > 0 && start < end ? make_marker(call, (size_t)start, (size_t)end) : nullptr;
}

/* The opening brace of arguments in JSON, or -1. */
static ptrdiff_t find_json_arguments(const struct call_sample *call)
{
    return find_preceding(call->turn, find_preceding(call->turn, (ptrdiff_t)call->first_key, "\""), "{");
}

static bool infer_object(struct call_sample *call)
{
    struct call_syntax *syntax = &call->syntax;
    ptrdiff_t arguments = find_json_arguments(call);
    size_t arguments_end = arguments < 0 ? 0 : find_json_end(call->turn, (size_t)arguments);
    syntax->name_key = find_member_key(call, find_preceding(call->turn, (ptrdiff_t)call->name_start, "\""));
    syntax->arguments_key = find_member_key(call, arguments);
    call->end = 0;
    while (call->start > 0 && call->end <= call->name_start)
        call->end = call->turn.data[--call->start] == '{' ? find_json_end(call->turn, call->start) : 0;
    if (!syntax->name_key || !syntax->arguments_key || !arguments_end || call->end <= arguments_end ||
        call->end <= call->name_start)
        return false;
    if ((size_t)arguments < call->name_end) {
        syntax->name_open = output_format_print_marker(call->format, "{\"%s\": \"", syntax->name_key);
        syntax->name_close = output_format_print_marker(call->format, "\", \"%s\": ", syntax->arguments_key);
        syntax->arguments_close = "}";
        return true;
    }
    syntax->name_open = make_marker(call, call->start, call->name_start);
    syntax->name_close = make_marker(call, call->name_end, (size_t)arguments);
    syntax->arguments_close = make_marker(call, arguments_end, call->end);
    return true;
}

/* arguments_close starts at `start` and extends to call->end, or to the tag that repeats the name. */
static void set_arguments_close(struct call_sample *call, size_t start)
{
    struct str after_name = sample_get_after(get_rest(call, call->end), call->name);
    struct str to_tag_end = sample_get_before(after_name, ">");
    if (after_name.data)
        call->end = get_offset(call, after_name) + (to_tag_end.data ? to_tag_end.size + 1 : 0);
    call->syntax.arguments_close = make_marker(call, start, call->end);
}

static bool infer_json(struct call_sample *call)
{
    ptrdiff_t arguments = find_json_arguments(call);
    if (arguments < (ptrdiff_t)call->name_end || !(call->end = find_json_end(call->turn, (size_t)arguments)))
        return false;
    call->syntax.name_close = make_marker(call, call->name_end, (size_t)arguments);
    set_arguments_close(call, call->end);
    return true;
}

static bool infer_literal(struct call_sample *call)
{
    struct call_syntax *syntax = &call->syntax;
    size_t key_start = call->first_key - (find_preceding(call->turn, (ptrdiff_t)call->first_key, "'") >= 0);
    ptrdiff_t bracket = find_preceding(call->turn, (ptrdiff_t)key_start, "{(");
    struct str string_gap = get_gap(call, SAMPLE_STRING_KEY, SAMPLE_STRING);
    struct str key_close = get_gap(call, SAMPLE_NUMBER_KEY, SAMPLE_NUMBER);
    struct str separator = get_gap(call, SAMPLE_NUMBER, SAMPLE_LIST_KEY);
    if (bracket < (ptrdiff_t)call->name_end || !key_close.size || !separator.size || !string_gap.data ||
        !str_starts_with(string_gap, key_close) || string_gap.size > MAX_TAG_BYTES)
        return false;
    struct str quote = str_slice(string_gap, key_close.size, string_gap.size);
    separator.size -= call->first_key - key_start;
    syntax->encoding = ARGUMENTS_LITERAL;
    syntax->brackets = call->turn.data[bracket] == '{' ? "{}" : "()";
    syntax->quote = quote.size > 1 ? sample_make_marker(call->format, quote, nullptr) : "";
    syntax->name_close = make_marker(call, call->name_end, (size_t)bracket);
    syntax->key_open = make_marker(call, key_start, call->first_key);
    syntax->key_close = sample_make_marker(call->format, key_close, nullptr);
    syntax->separator = sample_make_marker(call->format, separator, nullptr);

    struct literal_parser literal = {.quote = str_from(syntax->quote), .is_call = true};
    struct scanner scanner = {get_rest(call, (size_t)bracket), true};
    struct buf json = {};
    bool is_closed = literal_parse(&literal, &scanner, &json) == LITERAL_CLOSED;
    buf_deinit(&json);
    literal_deinit(&literal);
    call->end = get_offset(call, scanner.text);
    set_arguments_close(call, call->end);
    return is_closed;
}

/* Where a tag names each value's type, that word becomes a placeholder. */
static const char *infer_json_key_close(const struct call_sample *call, struct str number_gap)
{
    struct str number = str_from(sample_make_marker(call->format, number_gap, SAMPLE_NUMBER_KEY));
    struct str list =
        str_from(sample_make_marker(call->format, get_gap(call, SAMPLE_LIST_KEY, "["), SAMPLE_LIST_KEY));
    size_t start = 0;
    while (start < number.size && start < list.size && number.data[start] == list.data[start])
        start++;
    size_t end = start;
    while (isalnum((unsigned char)number.data[end]))
        end++;
    return end == start ? number.data
                        : output_format_print_marker(call->format, "%.*s" MARKER_ID "%s", (int)start,
                                                     number.data, number.data + end);
}

static bool infer_tagged(struct call_sample *call)
{
    struct output_format *format = call->format;
    struct call_syntax *syntax = &call->syntax;
    struct str string_gap = get_gap(call, SAMPLE_STRING_KEY, SAMPLE_STRING);
    struct str number_gap = get_gap(call, SAMPLE_NUMBER_KEY, SAMPLE_NUMBER);
    struct str after_string = get_gap(call, SAMPLE_STRING, SAMPLE_NUMBER_KEY);
    struct str after_number = get_gap(call, SAMPLE_NUMBER, SAMPLE_LIST_KEY);
    struct str after_last = sample_get_after(get_rest(call, call->first_key), SAMPLE_LAST_STRING);
    if (call->first_key < call->name_end || !string_gap.size || !number_gap.size || !after_string.size ||
        !after_number.size || !after_last.size)
        return false;
    syntax->encoding = ARGUMENTS_TAGGED;
    syntax->has_json_strings = *after_string.data == '"' && *after_number.data != '"';
    after_string = str_slice(after_string, syntax->has_json_strings, after_string.size);
    after_last = str_slice(after_last, syntax->has_json_strings, after_last.size);

    size_t open_size =
        sample_get_common_suffix(after_string, str_slice(call->turn, call->name_end, call->first_key));
    after_string.size -= open_size;
    struct str between = str_from(sample_make_marker(format, after_string, SAMPLE_STRING_KEY));
    size_t close_size =
        sample_get_common_prefix(between, str_from(sample_make_marker(format, after_last, SAMPLE_LAST_KEY)));
    struct str separator = str_slice(between, close_size, between.size);
    if (after_number.size < open_size + separator.size)
        return false;
    after_number.size -= open_size + separator.size;

    syntax->name_close = make_marker(call, call->name_end, call->first_key - open_size);
    syntax->key_open = make_marker(call, call->first_key - open_size, call->first_key);
    if (separator.size > 0)
        syntax->key_open =
            output_format_print_marker(format, MARKER_OPTIONAL("%s") "%s", separator.data, syntax->key_open);
    syntax->json_key_close = infer_json_key_close(call, number_gap);
    syntax->json_value_close = sample_make_marker(format, after_number, SAMPLE_NUMBER_KEY);
    syntax->key_close = syntax->has_json_strings ? syntax->json_key_close
                                                 : sample_make_marker(format, string_gap, SAMPLE_STRING_KEY);
    syntax->value_close = output_format_copy_string(format, str_slice(between, 0, close_size));

    struct match value_close = marker_match(syntax->value_close, after_last, STR(SAMPLE_LAST_KEY));
    size_t start = get_offset(call, after_last) + value_close.size;
    struct str tag = sample_get_first_tag(get_rest(call, start));
    call->end = tag.size > 0 ? get_offset(call, tag) + tag.size : start;
    set_arguments_close(call, start);
    return !marker_is_blank(syntax->value_close) && close_size <= MAX_TAG_BYTES &&
           !marker_is_blank(syntax->arguments_close);
}

typedef bool infer_function(struct call_sample *call);

static bool infer_call(struct call_sample *call, struct output_format *format, struct str turn,
                       const char *name, infer_function *infer)
{
    struct str before_name = sample_get_before(turn, name),
               before_key = sample_get_before(turn, SAMPLE_STRING_KEY);
    *call = (struct call_sample){.format = format,
                                 .turn = turn,
                                 .name = name,
                                 .name_start = before_name.size,
                                 .name_end = before_name.size + strlen(name),
                                 .first_key = before_key.size,
                                 .start = before_name.size};
    return before_name.data && before_key.data && turn.size <= MAX_TURN_BYTES && infer(call);
}

/* `turn` without the first tag that also ends a turn of content, and all that follows it. */
static struct str remove_turn_end(const struct samples *samples, struct str turn)
{
    struct str turn_end = samples_get_turn_end(samples), rest = turn;
    /* Some templates end a turn of content only if another follows. */
    struct str past_turn_end = sample_get_after(samples->turns[SAMPLE_PAST_CONTENT], SAMPLE_CONTENT);
    if (str_trim(turn_end).size == 0 && past_turn_end.data)
        turn_end = sample_get_first_tag(past_turn_end);
    for (struct str next; (next = sample_get_after(rest, SAMPLE_LAST_STRING)).data;)
        rest = next;
    for (size_t i = 0; i < rest.size && i < MAX_TURN_BYTES; i++) {
        struct str tag = str_slice(rest, i, rest.size);
        tag.size = sample_get_tag_size(tag);
        if (tag.size > 0 && str_find(turn_end, tag) >= 0)
            return str_slice(turn, 0, (size_t)(tag.data - turn.data));
        i += tag.size > 0 ? tag.size - 1 : 0;
    }
    turn_end = str_trim(turn_end);
    struct str trimmed = str_trim(turn);
    return turn_end.size > 0 && str_ends_with(trimmed, turn_end)
               ? str_slice(trimmed, 0, trimmed.size - turn_end.size)
               : turn;
}

/* A turn with calls may end with a token of its own, which is an end token for some models and not for
 * others. */
static const char *infer_close(const struct samples *samples, const struct call_sample *last,
                               bool has_turn_end, const char *next)
{
    struct str text = get_rest(last, last->end);
    while (text.size > 0 && is_json_whitespace(text.data[text.size - 1]))
        text.size--;
    struct str tag = sample_get_last_tag(text);
    if (has_turn_end || tag.size == 0 || str_trim(samples_get_turn_end(samples)).size == 0 ||
        (next && str_find(str_from(next), tag) >= 0))
        return samples_make_closing_marker(samples, last->format, text);
    return output_format_print_marker(
        last->format, "%s" MARKER_OPTIONAL("%s"),
        sample_make_marker(last->format, str_slice(text, 0, text.size - tag.size), nullptr),
        sample_make_marker(last->format, tag, nullptr));
}

static bool infer_syntax(const struct samples *samples, struct output_format *format, infer_function *infer,
                         struct call_syntax *syntax)
{
    bool has_two_calls = sample_get_before(samples->turns[SAMPLE_TWO_CALLS], SAMPLE_SECOND_NAME).data;
    struct str full_turn = samples->turns[has_two_calls ? SAMPLE_TWO_CALLS : SAMPLE_ONE_CALL];
    struct str turn = remove_turn_end(samples, full_turn);
    struct call_sample first, last;
    if (!infer_call(&first, format, turn, SAMPLE_FIRST_NAME, infer))
        return false;
    last = first;
    if (has_two_calls && !infer_call(&last, format, get_rest(&first, first.end), SAMPLE_SECOND_NAME, infer))
        return false;
    *syntax = first.syntax;
    syntax->open = make_marker(&first, 0, first.start);
    syntax->next = has_two_calls ? make_marker(&last, 0, last.start) : nullptr;
    syntax->close = infer_close(samples, &last, turn.size < full_turn.size, syntax->next);
    struct str after_content = sample_get_after(samples->turns[SAMPLE_CONTENT_AND_CALL], SAMPLE_CONTENT);
    if (infer_call(&last, format, after_content, SAMPLE_FIRST_NAME, infer)) {
        const char *open_in_text = make_marker(&last, 0, last.start);
        syntax->open_in_text = marker_is_blank(open_in_text) ? "" : open_in_text;
    }
    return true;
}

/* Writes the content, and each call's name and arguments, without whitespace. */
static void record_event(void *context, const struct output_event *event)
{
    for (size_t i = 0; i < event->text.size; i++)
        if (!is_json_whitespace(event->text.data[i]))
            buf_push(context, event->text.data[i]);
}

static bool parses_to_calls(const struct output_plan *plan, struct str turn, size_t call_count)
{
    struct buf parsed = {}, expected = {};
    struct output_parser *parser = output_parser_create(plan, nullptr, record_event, &parsed);
    output_parser_feed(parser, turn);
    output_parser_finish(parser, false);
    record_event(&expected, &(struct output_event){.text = STR(SAMPLE_FIRST_NAME SAMPLE_ARGUMENTS)});
    if (call_count > 1)
        record_event(&expected, &(struct output_event){.text = STR(SAMPLE_SECOND_NAME SAMPLE_ARGUMENTS)});
    bool is_equal = str_equal(buf_str(&parsed), buf_str(&expected)) &&
                    output_parser_get_call_count(parser) == call_count &&
                    !output_parser_has_unclosed_call(parser);
    output_parser_destroy(parser);
    buf_deinit(&parsed);
    buf_deinit(&expected);
    return is_equal;
}

bool samples_match_syntax(const struct samples *samples, const struct output_format *format,
                          const struct call_syntax *syntax)
{
    struct error error;
    struct output_format *trial = output_format_create_empty();
    trial->content_open = format->content_open;
    trial->content_close = format->content_close;
    output_format_add_calls(trial, syntax);
    struct output_request request = {.tools = samples->tools, .parallel_tool_calls = true, .prompt = STR("")};
    struct output_plan *plan = output_plan_create(trial, &request, &error);
    struct str two_calls = samples->turns[SAMPLE_TWO_CALLS];
    bool is_match = plan &&
                    parses_to_calls(plan, remove_turn_end(samples, samples->turns[SAMPLE_ONE_CALL]), 1) &&
                    (!sample_get_before(two_calls, SAMPLE_SECOND_NAME).data ||
                     parses_to_calls(plan, remove_turn_end(samples, two_calls), 2));
    output_plan_destroy(plan);
    output_format_destroy(trial);
    return is_match;
}

bool samples_infer_calls(const struct samples *samples, struct output_format *format)
{
    static infer_function *const functions[] = {infer_object, infer_json, infer_literal, infer_tagged};
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        struct call_syntax syntax;
        if (infer_syntax(samples, format, functions[i], &syntax) &&
            samples_match_syntax(samples, format, &syntax)) {
            output_format_add_calls(format, &syntax);
            return true;
        }
    }
    return false;
}
