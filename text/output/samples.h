/* Samples of what a model writes, obtained by rendering probe conversations through its chat template: a
 * template prints an assistant's past turn in the syntax that the model was trained to generate. */
#ifndef TOKAMAK_TEXT_OUTPUT_SAMPLES_H
#define TOKAMAK_TEXT_OUTPUT_SAMPLES_H

#include "base/json.h"
#include "text/output/syntax.h"

/* Words that no template contains. Keys are in alphabetical order, as some templates sort them. */
#define SAMPLE_CONTENT "probecontent"
#define SAMPLE_REASONING "probereasoning"
#define SAMPLE_FIRST_NAME "probefirst"
#define SAMPLE_SECOND_NAME "probesecond"
#define SAMPLE_FIRST_ID "probeidaa"
#define SAMPLE_SECOND_ID "probeidbb"
#define SAMPLE_STRING_KEY "probekeya"
#define SAMPLE_STRING "probetexta"
#define SAMPLE_NUMBER_KEY "probekeyb"
#define SAMPLE_NUMBER "7193"
#define SAMPLE_LIST_KEY "probekeyc"
#define SAMPLE_LAST_KEY "probekeyd"
#define SAMPLE_LAST_STRING "probetextd"
#define SAMPLE_ARGUMENTS                                                                           \
    "{\"" SAMPLE_STRING_KEY "\": \"" SAMPLE_STRING "\", \"" SAMPLE_NUMBER_KEY "\": " SAMPLE_NUMBER \
    ", \"" SAMPLE_LIST_KEY "\": [{\"inner\": \"text\"}, true], \"" SAMPLE_LAST_KEY                 \
    "\": \"" SAMPLE_LAST_STRING "\"}"

enum sample_kind {
    /* The generation prompt: with thinking enabled, with it disabled, and with no tools. */
    SAMPLE_PROMPT,
    SAMPLE_PROMPT_NO_THINKING,
    SAMPLE_PROMPT_NO_TOOLS,
    /* An assistant's turn. The first two are followed by a user's. */
    SAMPLE_PAST_CONTENT,
    SAMPLE_PAST_THINK_BLOCK,
    SAMPLE_LAST_CONTENT,
    SAMPLE_REASONING_AND_CONTENT,
    SAMPLE_REASONING_AND_CALL,
    SAMPLE_CONTENT_AND_CALL,
    SAMPLE_ONE_CALL,
    SAMPLE_TWO_CALLS,
    SAMPLE_COUNT,
};

struct samples {
    struct json *tools;
    struct buf prompts[SAMPLE_COUNT]; /* empty if the template rejects the conversation */
    struct str turns[SAMPLE_COUNT];   /* what follows the assistant's header in each */
    struct str header;                /* from the end of the user's text to the start of a turn */
};

/* With CALL_ID_NAMED the calls' ids contain their names, for templates that print only the id. */
void samples_init(struct samples *samples, const struct chat_template *chat, enum call_id_style id_style);
void samples_deinit(struct samples *samples);

/* The text before and after the first `word`. Their data is nullptr if `text` lacks it. */
struct str sample_get_before(struct str text, const char *word);
struct str sample_get_after(struct str text, const char *word);
/* Sizes of the longest common prefix and suffix that split no tag, word or character of `text`. */
size_t sample_get_common_prefix(struct str text, struct str other);
size_t sample_get_common_suffix(struct str text, struct str other);
/* tag_get_compound_size for a sample. The functions here treat a compound tag as a tag. */
size_t sample_get_tag_size(struct str text);
/* The tag that `text` starts or ends with, ignoring whitespace; empty if there is none. */
struct str sample_get_first_tag(struct str text);
struct str sample_get_last_tag(struct str text);
/* `text` as a marker owned by `format`: ids, indices and `name` (which may be nullptr) become placeholders.
 */
const char *sample_make_marker(struct output_format *format, struct str text, const char *name);

/* Sets the reasoning and content markers of `format`, and removes empty reasoning and content from the turns.
 */
void samples_infer_reasoning(struct samples *samples, struct output_format *format);
/* Adds the turns' call syntax to `format`. False if they show none that parses back to the probes' calls. */
bool samples_infer_calls(const struct samples *samples, struct output_format *format);
/* Whether the turns with calls parse back to the probes' calls in `syntax`, given the content markers of
 * `format`. */
bool samples_match_syntax(const struct samples *samples, const struct output_format *format,
                          const struct call_syntax *syntax);
/* The text that ends a turn of content, after any content_close. */
struct str samples_get_turn_end(const struct samples *samples);
/* `text` as the marker that ends content or calls. A compound tag that ends the turn is no end token, so the
 * model may write that too. */
const char *samples_make_closing_marker(const struct samples *samples, struct output_format *format,
                                        struct str text);

#endif
