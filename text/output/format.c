/* Chooses a model's syntax from its template's samples, the known syntaxes and the parser flags. */
#include "text/output/harmony.h"
#include "text/output/known_syntaxes.h"
#include "text/output/samples.h"
#include "text/tokenizer.h"

#include <string.h>

static const struct known_calls *get_known_calls(const char *name)
{
    struct error error;
    return known_calls_find(name, &error);
}

/* Replaces the format's call syntaxes. The grammar writes variant `primary_index`. */
static void set_known_calls(struct output_format *format, const struct known_calls *known,
                            size_t primary_index)
{
    format->call_syntax_count = 0;
    format->id_style = known->id_style;
    format->is_harmony = known->is_harmony;
    format->content_open = known->content_open ? known->content_open : format->content_open;
    output_format_add_calls(format, &known->variants[primary_index]);
    for (size_t i = 0; i < MAX_KNOWN_VARIANTS && known->variants[i].open; i++) {
        struct call_syntax variant = known->variants[i];
        variant.is_parsed_only = !known->is_harmony;
        if (i != primary_index)
            output_format_add_calls(format, &variant);
    }
    if (!known->is_harmony)
        return;
    format->has_reasoning = true;
    format->reasoning = (struct reasoning_syntax){HARMONY_REASONING_OPEN, HARMONY_NEXT_MESSAGE};
    format->content_open = "<|channel|>final<|message|>";
    format->content_close = "";
}

/* The first variant that parses the samples and has the inferred key for arguments, or -1. */
static int find_matching_variant(const struct samples *samples, const struct output_format *format,
                                 const struct known_calls *known)
{
    for (int i = 0; format->call_syntax_count && i < MAX_KNOWN_VARIANTS && known->variants[i].open; i++) {
        const char *key = known->variants[i].arguments_key;
        if (strcmp(key ? key : "", format->calls[0].arguments_key) == 0 &&
            samples_match_syntax(samples, format, &known->variants[i]))
            return i;
    }
    return -1;
}

static bool has_shared_tag(const struct known_calls *known)
{
    struct str tag = marker_get_first_literal(known->variants[0].open);
    for (const struct known_calls *row = KNOWN_CALLS; row->variants[0].open; row++)
        if (row != known && str_equal(marker_get_first_literal(row->variants[0].open), tag))
            return true;
    return false;
}

/* Whether the prompt, as an instruction, or the vocabulary has the tag that opens these calls. A tag that
 * several syntaxes share counts only in the prompt, and with what follows it. */
static bool has_evidence_of(const struct known_calls *known, struct str prompt,
                            const struct tokenizer *tokenizer)
{
    const struct call_syntax *syntax = &known->variants[0];
    struct str tag = marker_get_first_literal(syntax->open);
    if (tag.size == 0 || tag_get_size(tag) == 0 || known->is_harmony)
        return false;
    if (!has_shared_tag(known))
        return str_find(prompt, tag) >= 0 ||
               (tokenizer && tokenizer_find_token(tokenizer, tag) != TOKEN_NONE);
    for (ptrdiff_t offset; (offset = str_find(prompt, tag)) >= 0;
         prompt = str_slice(prompt, 1, prompt.size)) {
        prompt = str_slice(prompt, (size_t)offset, prompt.size);
        struct match open = marker_match(syntax->open, prompt, STR(""));
        struct str rest = str_trim(str_slice(prompt, open.size, prompt.size));
        if (open.status == MATCH_FULL &&
            (syntax->name_key ? str_starts_with(rest, STR("{\"")) : open.size > tag.size))
            return true;
    }
    return false;
}

/* For a template that prints no past calls. */
static void infer_from_instructions(struct output_format *format, const struct samples *samples,
                                    const struct tokenizer *tokenizer)
{
    struct str prompt = buf_str(&samples->prompts[SAMPLE_PROMPT]);
    for (int uses_vocabulary = 0; uses_vocabulary < 2; uses_vocabulary++) {
        for (const struct known_calls *row = KNOWN_CALLS; row->variants[0].open; row++) {
            if (has_evidence_of(row, prompt, uses_vocabulary ? tokenizer : nullptr)) {
                set_known_calls(format, row, 0);
                return;
            }
        }
    }
}

static bool infer_from_named_ids(struct output_format *format, const struct chat_template *chat)
{
    struct samples samples;
    samples_init(&samples, chat, CALL_ID_NAMED);
    samples_infer_reasoning(&samples, format);
    bool is_inferred = samples_infer_calls(&samples, format);
    format->id_style = is_inferred ? CALL_ID_NAMED : format->id_style;
    samples_deinit(&samples);
    return is_inferred;
}

/* Adds what the model is known to write beside the syntax that its template prints. */
static void extend_inferred_calls(struct output_format *format, const struct samples *samples)
{
    for (const struct known_calls *row = KNOWN_CALLS; row->names; row++) {
        int index = row->extends_template ? find_matching_variant(samples, format, row) : -1;
        if (index >= 0)
            set_known_calls(format, row, (size_t)index);
    }
    /* Models that have other arguments inside Hermes's tag sometimes fall back to its JSON. */
    struct call_syntax hermes = get_known_calls("hermes")->variants[0];
    struct str tag = marker_get_first_literal(format->calls[0].open);
    hermes.is_parsed_only = true;
    if (!call_syntax_is_object(&format->calls[0]) && str_equal(tag, marker_get_first_literal(hermes.open)))
        output_format_add_calls(format, &hermes);
    /* Where calls are a turn of their own, content ends with the tag that also opens them. */
    if (tag.size > 0 && str_equal(tag, sample_get_first_tag(samples_get_turn_end(samples))))
        format->content_close = output_format_copy_string(format, tag);
}

static void infer_format(struct output_format *format, struct samples *samples,
                         struct output_format_sources sources)
{
    if (sample_get_before(samples->turns[SAMPLE_REASONING_AND_CONTENT], HARMONY_REASONING_OPEN).data) {
        set_known_calls(format, get_known_calls("openai"), 0);
        return;
    }
    samples_infer_reasoning(samples, format);
    if (!sample_get_before(samples->turns[SAMPLE_ONE_CALL], SAMPLE_STRING).data) {
        infer_from_instructions(format, samples, sources.tokenizer);
    } else if (samples_infer_calls(samples, format) || infer_from_named_ids(format, sources.chat)) {
        extend_inferred_calls(format, samples);
    }
}

/* A template that agrees with the name has the exact whitespace. One that disagrees still shows the model its
 * own syntax, so that is parsed as well. */
static void apply_tool_parser(struct output_format *format, const struct samples *samples,
                              const struct known_calls *known)
{
    if (!known->variants[0].open || (known->is_harmony && format->is_harmony) ||
        find_matching_variant(samples, format, known) >= 0)
        return;
    struct call_syntax inferred = format->calls[0];
    bool keeps_inferred = format->call_syntax_count > 0 && !format->is_harmony && !known->is_harmony;
    set_known_calls(format, known, 0);
    inferred.is_parsed_only = true;
    if (keeps_inferred)
        output_format_add_calls(format, &inferred);
}

/* Markers that the template shows take precedence over those of the name. */
static void apply_reasoning_parser(struct output_format *format, const struct known_reasoning *known,
                                   const char *name)
{
    if (known->syntax.open && !format->has_reasoning)
        format->reasoning = known->syntax;
    if (strcmp(name, "openai_gptoss") == 0)
        set_known_calls(format, get_known_calls("openai"), 0);
    format->keeps_reasoning = strcmp(name, "none") == 0;
    format->has_reasoning = !format->keeps_reasoning;
}

struct output_format *output_format_create(struct output_format_sources sources, struct error *error)
{
    const struct known_calls *tool_parser = nullptr;
    const struct known_reasoning *reasoning_parser = nullptr;
    if ((sources.tool_parser && *sources.tool_parser &&
         !(tool_parser = known_calls_find(sources.tool_parser, error))) ||
        (sources.reasoning_parser && *sources.reasoning_parser &&
         !(reasoning_parser = known_reasoning_find(sources.reasoning_parser, error))))
        return nullptr;

    struct output_format *format = output_format_create_empty();
    struct samples samples;
    samples_init(&samples, sources.chat, CALL_ID_OPENAI);
    infer_format(format, &samples, sources);
    if (tool_parser)
        apply_tool_parser(format, &samples, tool_parser);
    if (reasoning_parser)
        apply_reasoning_parser(format, reasoning_parser, sources.reasoning_parser);
    samples_deinit(&samples);
    return format;
}
