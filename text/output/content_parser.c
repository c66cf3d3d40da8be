/* Each step consumes input only once more text cannot change its decision, so any split of the text gives the
 * same result. Whitespace next to a call belongs to the call. */
#include "text/output/content_parser.h"

#include "text/tools.h"

#include <string.h>

static void track_code(struct code_tracker *code, char byte)
{
    if (byte != code->previous && code->run_size > 0) {
        bool is_delimiter = code->previous == '`' || code->run_size >= 3;
        if (is_delimiter && code->run_size >= code->open_size)
            code->open_size = code->open_size ? 0 : code->run_size;
        code->run_size = 0;
    }
    if (byte == '\n' && code->open_size < 3)
        code->open_size = 0;
    code->run_size += byte == '`' || byte == '~';
    code->previous = byte;
}

/* Whether a marker here is in code or in the middle of a sentence. */
static bool is_quoting(const struct content_parser *parser)
{
    struct code_tracker code = parser->code;
    if (parser->state != CONTENT_TEXT)
        return false;
    for (size_t i = 0; i < parser->pending.size; i++)
        track_code(&code, parser->pending.data[i]);
    return code.open_size > 0 || (code.previous && strchr(" \t\"'`", code.previous));
}

static void emit_content(struct content_parser *parser, struct str text)
{
    while (!parser->has_content && parser->events->call_count > 0 && text.size > 0 &&
           is_json_whitespace(*text.data))
        text = str_slice(text, 1, text.size);
    event_buffer_append(parser->events, OUTPUT_CONTENT, text);
    for (size_t i = 0; i < text.size; i++)
        track_code(&parser->code, text.data[i]);
    parser->has_content |= text.size > 0;
}

static void discard_pending(struct content_parser *parser)
{
    buf_truncate(&parser->pending, 0);
    parser->has_content_close = false;
}

static void emit_pending_content(struct content_parser *parser)
{
    emit_content(parser, buf_str(&parser->pending));
    discard_pending(parser);
    parser->state = CONTENT_TEXT;
}

static void move_to_pending(struct content_parser *parser, struct scanner *scanner, size_t size)
{
    buf_append(&parser->pending, str_slice(scanner->text, 0, size));
    scanner_skip(scanner, size);
}

/* The start of a call: up to its arguments, or up to the brace of a call that is a JSON object. */
struct call_head {
    struct match match;
    bool is_certain;   /* if the match is partial: what has matched does not occur in ordinary text */
    bool is_malformed; /* if there is no match: the text opens a call, but no valid name follows */
    const struct call_syntax *syntax;
    bool requires_offered_tool;
    struct str name;
};

/* name_close, if the arguments follow it. */
static struct match match_name_end(const struct call_syntax *syntax, struct str text, struct str name)
{
    struct match close = marker_match(syntax->name_close, text, name);
    if (close.status != MATCH_FULL)
        return close;
    text = str_slice(text, close.size, text.size);
    if (syntax->encoding == ARGUMENTS_TAGGED)
        return (struct match){call_match_tagged_start(syntax, text, name), close.size};
    struct match bracket = marker_match((char[]){*syntax->brackets, 0}, text, name);
    return (struct match){bracket.status, close.size + (bracket.status == MATCH_FULL ? bracket.size - 1 : 0)};
}

/* The name is the shortest that name_close follows. */
static void match_name(const struct output_plan *plan, struct call_head *head, struct str text, size_t start)
{
    while (start < text.size && start - head->match.size < TOOL_MAX_NAME_BYTES &&
           is_json_whitespace(text.data[start]))
        start++;
    bool must_be_offered = head->requires_offered_tool;
    for (size_t end = start; end < text.size; end++) {
        head->name = str_slice(text, start, end);
        struct match close = {};
        if (end > start && (!must_be_offered || plan_find_tool(plan, head->name)))
            close = match_name_end(head->syntax, str_slice(text, end, text.size), head->name);
        if (close.status == MATCH_FULL) {
            head->match = (struct match){MATCH_FULL, end + close.size};
            return;
        }
        if (close.status == MATCH_PARTIAL) {
            head->is_certain |= close.size > 0;
            break;
        }
        must_be_offered |= text.data[end] == ' ';
        if (!tool_is_name_byte(text.data[end]) || head->name.size >= TOOL_MAX_NAME_BYTES ||
            (must_be_offered && !plan_has_tool_prefix(plan, str_slice(text, start, end + 1)))) {
            head->match = (struct match){};
            return;
        }
    }
    head->match.status = MATCH_PARTIAL;
}

/* Under a grammar, a JSON object with no tag is a call only where it starts with the grammar's trigger. */
static bool requires_trigger(const struct output_plan *plan, const struct call_syntax *syntax)
{
    return plan->constrained && call_syntax_is_object(syntax) && marker_is_blank(syntax->open);
}

static struct call_head match_head(const struct content_parser *parser, const struct call_syntax *syntax,
                                   const char *open, struct str text)
{
    struct call_head head = {.match = marker_match(open, text, STR("")), .syntax = syntax};
    if (head.match.status == MATCH_NONE)
        return head;
    head.requires_offered_tool =
        !call_syntax_has_tag(syntax) || (open != syntax->open && open != syntax->next) || is_quoting(parser);
    head.is_certain = head.match.size > 0 && !head.requires_offered_tool;
    if (head.match.status == MATCH_PARTIAL)
        return head;
    if (!call_syntax_is_object(syntax)) {
        match_name(parser->plan, &head, text, head.match.size);
        /* A tag alone may be the subject of a sentence. */
        head.is_malformed = head.is_certain && !head.requires_offered_tool &&
                            str_trim(str_from(open)).size > marker_get_first_literal(open).size;
        return head;
    }
    struct match brace = marker_match("{", str_slice(text, head.match.size, text.size), STR(""));
    head.match.status = brace.status;
    head.match.size += brace.status == MATCH_FULL ? brace.size - 1 : 0;
    if (brace.status == MATCH_FULL && requires_trigger(parser->plan, syntax))
        head.match.status = marker_match_literal(marker_get_first_literal(syntax->name_open),
                                                 str_slice(text, head.match.size, text.size))
                                .status;
    return head;
}

/* The first call of a list, in any of the format's syntaxes. */
static struct call_head match_first_head(const struct content_parser *parser, struct str text)
{
    const struct output_plan *plan = parser->plan;
    struct call_head malformed = {};
    for (size_t i = 0; i < plan->format->call_syntax_count; i++) {
        const struct call_syntax *syntax = &plan->format->calls[i];
        if (syntax->is_parsed_only && plan->constrained)
            continue;
        const char *opens[] = {parser->state == CONTENT_START || requires_trigger(plan, syntax) ? syntax->open
                                                                                                : nullptr,
                               plan_get_open_in_text(plan, syntax), call_syntax_get_short_open(syntax)};
        for (size_t j = 0; j < sizeof opens / sizeof *opens; j++) {
            struct call_head head =
                opens[j] ? match_head(parser, syntax, opens[j], text) : (struct call_head){};
            if (head.match.status != MATCH_NONE)
                return head;
            malformed = head.is_malformed ? head : malformed;
        }
    }
    return malformed;
}

static void begin_call(struct content_parser *parser, struct scanner *scanner, struct call_head head)
{
    call_deinit(&parser->call);
    parser->call = (struct call_parser){.plan = parser->plan,
                                        .syntax = head.syntax,
                                        .events = parser->events,
                                        .requires_offered_tool = head.requires_offered_tool};
    buf_append(&parser->call.name, head.name);
    move_to_pending(parser, scanner, head.match.size);
    parser->state = CONTENT_CALL;
    if (!call_syntax_is_object(head.syntax) && call_start(&parser->call))
        discard_pending(parser);
}

static bool is_next_call_reported(const struct content_parser *parser)
{
    return !(parser->events->single_call && parser->events->call_count > 0);
}

/* A call with no name cannot be reported, and is not content either. */
static void begin_malformed_call(struct content_parser *parser, const struct call_syntax *syntax)
{
    parser->has_malformed_call |= is_next_call_reported(parser);
    parser->call.syntax = syntax;
    discard_pending(parser);
    parser->state = CONTENT_MALFORMED_CALL;
}

/* The generation ended inside the markers of a call, which are not content. */
static void drop_unclosed_call(struct content_parser *parser, struct scanner *scanner)
{
    parser->has_unclosed_call |= is_next_call_reported(parser);
    scanner_skip(scanner, scanner->text.size);
    discard_pending(parser);
    parser->state = CONTENT_CLOSED;
}

static bool may_start_call(const struct content_parser *parser)
{
    const struct output_plan *plan = parser->plan;
    return plan->calls != CALLS_NEVER && !plan->format->is_harmony &&
           !(plan->json_response && parser->state == CONTENT_TEXT);
}

/* Each parse_ function returns false if it needs more text. */
static bool parse_text(struct content_parser *parser, struct scanner *scanner)
{
    if (is_json_whitespace(*scanner->text.data)) {
        move_to_pending(parser, scanner, 1);
        if (!may_start_call(parser) && !parser->has_content_close)
            emit_pending_content(parser);
        return true;
    }
    struct call_head head =
        may_start_call(parser) ? match_first_head(parser, scanner->text) : (struct call_head){};
    if (scanner_must_wait(scanner, head.match))
        return false;
    if (head.match.status == MATCH_FULL) {
        begin_call(parser, scanner, head);
        return true;
    }
    if (head.match.status == MATCH_NONE && head.is_malformed) {
        scanner_skip(scanner, 1);
        begin_malformed_call(parser, head.syntax);
        return true;
    }
    const char *content_close = parser->plan->format->content_close;
    struct match close =
        *content_close ? marker_match(content_close, scanner->text, STR("")) : (struct match){};
    if (scanner_must_wait(scanner, close))
        return false;
    if (close.status == MATCH_FULL || (close.status == MATCH_PARTIAL && close.size == scanner->text.size)) {
        move_to_pending(parser, scanner, close.size);
        parser->has_content_close = true;
    } else if (head.match.status == MATCH_PARTIAL &&
               (parser->plan->calls == CALLS_REQUIRED || head.is_certain)) {
        drop_unclosed_call(parser, scanner);
    } else {
        move_to_pending(parser, scanner, 1);
        emit_pending_content(parser);
    }
    return true;
}

static bool parse_call(struct content_parser *parser, struct scanner *scanner)
{
    static call_parse_function *const parsers[] = {[ARGUMENTS_JSON] = call_parse_json,
                                                   [ARGUMENTS_TAGGED] = call_parse_tagged,
                                                   [ARGUMENTS_LITERAL] = call_parse_literal};
    struct call_parser *call = &parser->call;
    bool is_object = call_syntax_is_object(call->syntax);
    struct str before = scanner->text;
    enum call_status status =
        (is_object ? call_parse_object : parsers[call->syntax->encoding])(call, scanner);
    if (call->started)
        discard_pending(parser);
    else
        buf_append(&parser->pending, str_slice(before, 0, before.size - scanner->text.size));
    if (status == CALL_INCOMPLETE)
        return false;
    if (!call->started) {
        if (call->requires_offered_tool)
            emit_pending_content(parser);
        else
            begin_malformed_call(parser, call->syntax);
        return true;
    }
    parser->has_unclosed_call |= !call->is_closed && !parser->events->dropping;
    parser->state =
        is_object || call->syntax->encoding == ARGUMENTS_TAGGED ? CONTENT_AFTER_CALL : CONTENT_ARGUMENTS_END;
    return true;
}

/* The last tag of a list of calls, or empty if it ends with none. */
static struct str get_closing_tag(const struct call_syntax *syntax)
{
    const char *start = strrchr(*syntax->close ? syntax->close : syntax->arguments_close, '<');
    return start ? (struct str){start, tag_get_size(str_from(start))} : STR("");
}

static bool skip_malformed_call(struct content_parser *parser, struct scanner *scanner)
{
    struct str tag = get_closing_tag(parser->call.syntax);
    struct match close = tag.size > 0 ? marker_match_literal(tag, scanner->text) : (struct match){};
    struct call_head head = is_json_whitespace(*scanner->text.data) ? (struct call_head){}
                                                                    : match_first_head(parser, scanner->text);
    if (scanner_must_wait(scanner, close) || scanner_must_wait(scanner, head.match))
        return false;
    if (close.status == MATCH_FULL) {
        scanner_skip(scanner, close.size);
        parser->state = CONTENT_CLOSED;
    } else if (head.match.status == MATCH_FULL && !head.requires_offered_tool) {
        begin_call(parser, scanner, head);
    } else {
        scanner_skip(scanner, 1);
    }
    return true;
}

/* Of a closing marker that the model writes only in part, the tags that match are dropped. */
static void skip_closing_marker(struct scanner *scanner, struct match close)
{
    scanner_skip(scanner, close.status == MATCH_PARTIAL ? scanner->text.size : close.size);
}

static bool parse_arguments_end(struct content_parser *parser, struct scanner *scanner)
{
    struct match close =
        marker_match(parser->call.syntax->arguments_close, scanner->text, buf_str(&parser->call.name));
    if (scanner_must_wait(scanner, close))
        return false;
    skip_closing_marker(scanner, close);
    parser->state = CONTENT_AFTER_CALL;
    return true;
}

static bool parse_after_call(struct content_parser *parser, struct scanner *scanner)
{
    const struct call_syntax *syntax = parser->call.syntax;
    struct call_head head = match_head(parser, syntax, syntax->next, scanner->text);
    if (head.match.status == MATCH_NONE && call_syntax_is_object(syntax) && !parser->plan->constrained)
        head = match_head(parser, syntax, "", scanner->text);
    struct match close = marker_match(syntax->close, scanner->text, STR(""));
    if (scanner_must_wait(scanner, head.match) ||
        (head.match.status != MATCH_FULL && scanner_must_wait(scanner, close)))
        return false;
    if (head.match.status == MATCH_FULL) {
        begin_call(parser, scanner, head);
        return true;
    }
    if (head.match.status == MATCH_NONE && head.is_malformed && close.status != MATCH_FULL) {
        begin_malformed_call(parser, syntax);
        return true;
    }
    skip_closing_marker(scanner, close);
    parser->state = CONTENT_CLOSED;
    if (head.match.status == MATCH_PARTIAL && str_trim(scanner->text).size > 0)
        drop_unclosed_call(parser, scanner);
    return true;
}

static void parse_input(struct content_parser *parser, bool at_end)
{
    static bool (*const steps[])(struct content_parser *, struct scanner *) = {
        [CONTENT_START] = parse_text,
        [CONTENT_TEXT] = parse_text,
        [CONTENT_CALL] = parse_call,
        [CONTENT_MALFORMED_CALL] = skip_malformed_call,
        [CONTENT_ARGUMENTS_END] = parse_arguments_end,
        [CONTENT_AFTER_CALL] = parse_after_call,
        [CONTENT_CLOSED] = parse_text,
    };
    struct scanner scanner = {buf_str(&parser->input), at_end};
    while (scanner.text.size > 0 && steps[parser->state](parser, &scanner)) {
    }
    if (scanner.text.size < parser->input.size)
        buf_consume(&parser->input, parser->input.size - scanner.text.size);
}

void content_parser_feed(struct content_parser *parser, struct str text)
{
    if (!may_start_call(parser) && !*parser->plan->format->content_close && parser->input.size == 0) {
        event_buffer_append(parser->events, OUTPUT_CONTENT, text);
        return;
    }
    buf_append(&parser->input, text);
    parse_input(parser, false);
}

void content_parser_flush_space(struct content_parser *parser)
{
    if (parser->state <= CONTENT_TEXT && parser->input.size == 0 && !parser->has_content_close)
        emit_pending_content(parser);
}

/* A truncated call keeps its partial arguments: closing them would make an incomplete call look valid. */
void content_parser_finish(struct content_parser *parser)
{
    parse_input(parser, true);
    const struct call_parser *call = &parser->call;
    bool is_required = parser->plan->calls == CALLS_REQUIRED;
    if (parser->state == CONTENT_CALL && call->started) {
        parser->has_unclosed_call |= !call->is_closed && !parser->events->dropping;
    } else if (parser->state == CONTENT_CALL) {
        if (is_required || !call->requires_offered_tool || plan_find_tool(parser->plan, buf_str(&call->name)))
            drop_unclosed_call(parser, &(struct scanner){STR(""), true});
        else
            emit_pending_content(parser);
    } else if (parser->state <= CONTENT_TEXT && !is_required && !parser->has_content_close) {
        emit_pending_content(parser);
    }
    discard_pending(parser);
    buf_truncate(&parser->input, 0);
    parser->state = CONTENT_CLOSED;
}

void content_parser_deinit(struct content_parser *parser)
{
    buf_deinit(&parser->input);
    buf_deinit(&parser->pending);
    call_deinit(&parser->call);
}
