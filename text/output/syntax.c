#include "text/output/syntax.h"

#include "base/memory.h"
#include "text/tools.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static_assert(offsetof(struct call_syntax, separator) ==
              offsetof(struct call_syntax, markers[CALL_MARKER_COUNT - 1]));

struct output_format *output_format_create_empty(void)
{
    struct output_format *format = memory_alloc(1, sizeof *format);
    *format =
        (struct output_format){.reasoning = {"<think>", "</think>"}, .content_open = "", .content_close = ""};
    return format;
}

const char *output_format_copy_string(struct output_format *format, struct str text)
{
    MEMORY_RESERVE(format->owned_strings, format->owned_capacity, format->owned_count + 1);
    return format->owned_strings[format->owned_count++] = str_copy(text);
}

const char *output_format_print_marker(struct output_format *format, const char *pattern, ...)
{
    struct buf text = {};
    va_list arguments;
    va_start(arguments, pattern);
    buf_vprintf(&text, pattern, arguments);
    va_end(arguments);
    const char *marker = output_format_copy_string(format, buf_str(&text));
    buf_deinit(&text);
    return marker;
}

void output_format_destroy(struct output_format *format)
{
    if (!format)
        return;
    for (size_t i = 0; i < format->owned_count; i++)
        free(format->owned_strings[i]);
    free((void *)format->owned_strings);
    free(format);
}

void output_format_add_calls(struct output_format *format, const struct call_syntax *syntax)
{
    if (format->call_syntax_count == MAX_CALL_SYNTAXES)
        return;
    struct call_syntax *added = &format->calls[format->call_syntax_count++];
    *added = *syntax;
    added->json_key_close = syntax->json_key_close ? syntax->json_key_close : syntax->key_close;
    added->json_value_close = syntax->json_value_close ? syntax->json_value_close : syntax->value_close;
    added->brackets = syntax->brackets ? syntax->brackets : "{}";
    for (size_t i = 0; i < CALL_MARKER_COUNT; i++)
        added->markers[i] = added->markers[i] ? added->markers[i] : "";
    if (call_syntax_has_tag(added))
        added->open_in_text = added->open;
    if (!syntax->next)
        added->next = output_format_print_marker(format, "%s\n%s", added->close,
                                                 *added->open_in_text ? added->open_in_text : added->open);
}

bool call_syntax_has_tag(const struct call_syntax *syntax)
{
    struct str literal = marker_get_first_literal(syntax->open);
    return tag_get_size(literal) || (literal.size > 2 && *literal.data == '<');
}

const char *call_syntax_get_short_open(const struct call_syntax *syntax)
{
    const char *tag = strrchr(syntax->open, '<');
    bool is_unclosed = tag && !strchr(tag, '>') && marker_get_first_literal(tag).size > 2;
    return is_unclosed && *syntax->open_in_text ? tag : nullptr;
}

static bool has_token(const char *marker, struct str token_text)
{
    return str_find(str_from(marker), token_text) >= 0;
}

bool output_format_has_call_token(const struct output_format *format, struct str token_text)
{
    for (size_t i = 0; i < format->call_syntax_count; i++)
        for (size_t j = 0; j < CALL_MARKER_COUNT; j++)
            if (has_token(format->calls[i].markers[j], token_text))
                return true;
    return false;
}

bool output_format_has_reasoning_token(const struct output_format *format, struct str token_text)
{
    struct reasoning_syntax syntax;
    for (size_t i = 0; output_format_get_reasoning(format, i, &syntax); i++)
        if (has_token(syntax.open, token_text) || has_token(syntax.close, token_text))
            return true;
    return false;
}

bool output_format_get_reasoning(const struct output_format *format, size_t index,
                                 struct reasoning_syntax *syntax)
{
    /* Many fine-tunes reason although their template does not show it. */
    const struct reasoning_syntax syntaxes[] = {format->reasoning,
                                                {"<think>", "</think>"},
                                                {"[THINK]", "[/THINK]"},
                                                {"<|inner_prefix|>", "<|inner_suffix|>"}};
    if (format->keeps_reasoning || index >= sizeof syntaxes / sizeof *syntaxes)
        return false;
    *syntax = syntaxes[index];
    return true;
}

bool output_format_has_reasoning(const struct output_format *format)
{
    return format->has_reasoning;
}

/* On one line, with placeholders as they would be written. */
static void append_marker(struct buf *out, const char *marker)
{
    for (; *marker; marker++) {
        if (*marker == *MARKER_OPTIONAL_BEGIN)
            marker = strchr(marker, *MARKER_OPTIONAL_END);
        else if (*marker == *MARKER_NAME)
            buf_append(out, STR("NAME"));
        else if (*marker == *MARKER_ID || *marker == *MARKER_INDEX)
            buf_append(out, STR("ID"));
        else if ((unsigned char)*marker >= ' ')
            buf_push(out, *marker);
    }
}

void output_format_describe(const struct output_format *format, struct buf *out)
{
    const struct call_syntax *syntax = &format->calls[0];
    buf_append(out, STR("tool calls: "));
    if (format->call_syntax_count) {
        const char *arguments = syntax->encoding == ARGUMENTS_LITERAL ? syntax->brackets : "...";
        const char *const parts[] = {syntax->open, syntax->name_open,       MARKER_NAME,  syntax->name_close,
                                     arguments,    syntax->arguments_close, syntax->close};
        for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
            append_marker(out, parts[i]);
    } else {
        buf_append(out, STR("unknown (requests with tools need --tool-call-parser)"));
    }
    buf_append(out, STR("; reasoning: "));
    if (format->has_reasoning) {
        append_marker(out, format->reasoning.open);
        buf_printf(out, "...");
        append_marker(out, format->reasoning.close);
    } else {
        buf_append(out, STR("none"));
    }
}

void output_append_call_id(const struct output_format *format, struct str name, uint64_t random,
                           struct buf *id)
{
    char short_id[TOOL_SHORT_ID_BYTES];
    tool_encode_short_id(random, short_id);
    if (format->id_style == CALL_ID_SHORT)
        buf_append(id, (struct str){short_id, sizeof short_id});
    else if (format->id_style == CALL_ID_NAMED)
        buf_printf(id, "functions.%.*s:%" PRIu64, STR_ARG(name), random % 1000000000);
    else
        buf_printf(id, "call_%016" PRIx64, random);
}
