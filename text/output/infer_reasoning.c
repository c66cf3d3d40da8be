/* The evidence for reasoning markers, strongest first: the text around past reasoning, a tag that the
 * generation prompt opens or closes, and known markers that a prompt mentions or the template strips. */
#include "text/output/known_syntaxes.h"
#include "text/output/samples.h"

#include <string.h>

static bool is_closing_tag(struct str text)
{
    return str_starts_with(text, STR("</")) && tag_get_size(text) == text.size;
}

static bool set_markers(struct output_format *format, struct str open, struct str close)
{
    for (size_t i = 0; i < open.size + close.size; i++)
        if ((unsigned char)(i < open.size ? open.data[i] : close.data[i - open.size]) <= *MARKER_OPTIONAL_END)
            return false;
    if (open.size == 0 || close.size == 0 || open.size > MAX_TAG_BYTES || close.size > MAX_TAG_BYTES)
        return false;
    format->reasoning = (struct reasoning_syntax){output_format_copy_string(format, open),
                                                  output_format_copy_string(format, close)};
    return true;
}

/* From either of <name> and </name>. */
static bool set_tag_pair(struct output_format *format, struct str tag)
{
    struct str name = str_slice(tag, is_closing_tag(tag) ? 2 : 1, tag.size);
    struct buf open = {}, close = {};
    buf_printf(&open, "<%.*s", STR_ARG(name));
    buf_printf(&close, "</%.*s", STR_ARG(name));
    bool is_set = set_markers(format, buf_str(&open), buf_str(&close));
    buf_deinit(&open);
    buf_deinit(&close);
    return is_set;
}

/* `next_word` follows the reasoning in `turn`, and is also in `reference`, which has no reasoning. What
 * precedes it in both is not part of the closing marker. */
static bool infer_from_turn(const struct samples *samples, struct output_format *format, struct str turn,
                            struct str reference, const char *next_word)
{
    struct str gap = sample_get_before(sample_get_after(turn, SAMPLE_REASONING), next_word);
    if (!gap.data)
        return false;
    size_t common_size = sample_get_common_suffix(gap, sample_get_before(reference, next_word));
    struct str open = str_trim(sample_get_before(turn, SAMPLE_REASONING));
    struct str close = str_trim(str_slice(gap, 0, gap.size - common_size));
    close = close.size > 0 ? close : sample_get_first_tag(gap);
    if (open.size == 0 && is_closing_tag(close))
        return set_tag_pair(format, close);
    open = open.size > 0 ? open : str_trim(samples->turns[SAMPLE_PROMPT]);
    return set_markers(format, open.size > 0 ? open : sample_get_last_tag(samples->header), close);
}

static bool infer_from_prompt_end(const struct samples *samples, struct output_format *format)
{
    const struct str closed[] = {samples->turns[SAMPLE_PROMPT_NO_THINKING],
                                 sample_get_before(samples->turns[SAMPLE_PAST_CONTENT], SAMPLE_CONTENT)};
    for (size_t i = 0; i < sizeof closed / sizeof *closed; i++)
        if (closed[i].data && is_closing_tag(sample_get_last_tag(closed[i])))
            return set_tag_pair(format, sample_get_last_tag(closed[i]));
    struct str opened = str_trim(samples->turns[SAMPLE_PROMPT]);
    return opened.size > 0 && *opened.data == '<' && tag_get_size(opened) == opened.size &&
           !memchr(opened.data, '|', opened.size) && set_tag_pair(format, opened);
}

static bool infer_from_known_markers(const struct samples *samples, struct output_format *format)
{
    for (const struct known_reasoning *row = KNOWN_REASONING; row->syntax.open; row++)
        for (enum sample_kind kind = SAMPLE_PROMPT; kind <= SAMPLE_PROMPT_NO_TOOLS; kind++)
            if (sample_get_before(buf_str(&samples->prompts[kind]), row->syntax.close).data)
                return set_markers(format, str_from(row->syntax.open), str_from(row->syntax.close));
    struct str turn = samples->turns[SAMPLE_PAST_THINK_BLOCK];
    return sample_get_before(turn, SAMPLE_CONTENT).data && !sample_get_before(turn, SAMPLE_REASONING).data &&
           set_tag_pair(format, STR("<think>"));
}

static struct str skip_marker(struct str text, const char *marker)
{
    struct match match = marker_match(marker, text, STR(""));
    return match.status == MATCH_FULL ? str_slice(text, match.size, text.size) : text;
}

static void infer_content_markers(const struct samples *samples, struct output_format *format)
{
    struct str open = sample_get_before(samples->turns[SAMPLE_PAST_CONTENT], SAMPLE_CONTENT);
    if (open.size <= MAX_TAG_BYTES && str_trim(open).size > 0)
        format->content_open = sample_make_marker(format, open, nullptr);
    struct str end = sample_get_after(samples->turns[SAMPLE_LAST_CONTENT], SAMPLE_CONTENT);
    if (end.data)
        format->content_close = samples_make_closing_marker(
            samples, format, str_trim(str_slice(end, 0, end.size - samples_get_turn_end(samples).size)));
    for (const struct known_reasoning *row = KNOWN_REASONING; row->syntax.open; row++)
        if (row->content_close && strcmp(row->syntax.close, format->reasoning.close) == 0)
            format->content_close = row->content_close;
}

void samples_infer_reasoning(struct samples *samples, struct output_format *format)
{
    struct str *turns = samples->turns;
    format->has_reasoning = infer_from_turn(samples, format, turns[SAMPLE_REASONING_AND_CONTENT],
                                            turns[SAMPLE_PAST_CONTENT], SAMPLE_CONTENT) ||
                            infer_from_turn(samples, format, turns[SAMPLE_REASONING_AND_CALL],
                                            turns[SAMPLE_ONE_CALL], SAMPLE_FIRST_NAME) ||
                            infer_from_prompt_end(samples, format) ||
                            infer_from_known_markers(samples, format);
    for (enum sample_kind kind = SAMPLE_PAST_CONTENT; kind < SAMPLE_COUNT; kind++)
        turns[kind] = skip_marker(skip_marker(turns[kind], format->reasoning.open), format->reasoning.close);
    infer_content_markers(samples, format);
    for (enum sample_kind kind = SAMPLE_ONE_CALL; kind < SAMPLE_COUNT && *format->content_open; kind++) {
        struct str content = skip_marker(turns[kind], format->content_open),
                   rest = skip_marker(content, format->content_close);
        if (content.size < turns[kind].size && rest.size < content.size)
            turns[kind] = rest;
    }
}
