/* From generated text to the parts of a choice:
 *
 *     detokenizer -> parser, which also matches stop strings -> reasoning, content and tool-call events
 *
 * The parser buffers a suffix that later text could reinterpret, so the concatenated output does not depend
 * on how the input is split. Given complete UTF-8 characters it emits complete characters. A non-streaming
 * response is the same events, concatenated. */
#ifndef TOKAMAK_TEXT_OUTPUT_H
#define TOKAMAK_TEXT_OUTPUT_H

#include "base/error.h"
#include "base/str.h"

#include <stdint.h>

struct chat_template;
struct json;
struct tokenizer;

/* ---- A request's stop strings. Immutable once made, and shared by its choices. ---- */

struct stop_table;

/* Copies the strings and ignores empty ones. `include_stop` keeps the match in the output.
 * Matching is linear in the text for each string; the caller bounds their count and size. */
struct stop_table *stop_table_create(const struct str *stops, size_t count, bool include_stop);
void stop_table_destroy(struct stop_table *table);

/* ---- The model's tool-call and reasoning syntax: inferred once, at start-up, and then immutable. ---- */

struct output_format;

struct output_format_sources {
    const struct chat_template *chat;  /* probe conversations are rendered through it */
    const struct tokenizer *tokenizer; /* consulted if the template shows no calls; may be nullptr */
    /* vLLM's names (--tool-call-parser, --reasoning-parser), which override it; nullptr or "" infers. */
    const char *tool_parser, *reasoning_parser;
};

/* Retains no pointer into `sources`. nullptr for a parser name that is not known. */
[[nodiscard]] struct output_format *output_format_create(struct output_format_sources sources,
                                                         struct error *error);
void output_format_destroy(struct output_format *format);
/* Whether the template or --reasoning-parser shows that the model reasons. */
bool output_format_has_reasoning(const struct output_format *format);
/* Appends a line for the start-up log. */
void output_format_describe(const struct output_format *format, struct buf *out);

/* ---- What one chat request expects. Immutable once made, and shared by its choices. ---- */

/* JSON members are in the shape of /v1/chat/completions, unchecked; nullptr and JSON null mean absent. */
struct output_request {
    const struct json *tools;
    const struct json *tool_choice;
    bool parallel_tool_calls;   /* true unless the request says false */
    const struct json *schema;  /* of response_format json_schema */
    bool json_object;           /* response_format json_object */
    const struct json *regex;   /* a string: structured_outputs.regex */
    const struct json *choices; /* an array of strings: structured_outputs.choice */
    bool has_thinking_budget;
    uint32_t thinking_token_budget; /* after these tokens of reasoning, its closing marker is forced */
    struct str prompt;              /* rendered: its end shows whether the template opened the reasoning */
};

struct grammar_builder;
struct grammar_part;

/* Whether the content is constrained: by a schema, json_object, a regex or choices, of which at most one is
 * set. */
bool output_request_has_format(const struct output_request *request);
/* The content of a request that has a format. */
struct grammar_part *output_request_add_format(const struct output_request *request,
                                               struct grammar_builder *builder);

struct output_plan;

/* `format` must outlive the plan, which retains no pointer into `request`. nullptr, naming the field, for
 * invalid tools or tool_choice, and for tools when the format has no call syntax (400). */
[[nodiscard]] struct output_plan *output_plan_create(const struct output_format *format,
                                                     const struct output_request *request,
                                                     struct error *error);
void output_plan_destroy(struct output_plan *plan);

/* Whether the parser must see this special token ("[TOOL_CALLS]") even under skip_special_tokens. */
bool output_plan_is_marker_token(const struct output_plan *plan, struct str token_text);

/* If false, output_plan_compile_grammar sets *grammar to nullptr. */
bool output_plan_has_grammar(const struct output_plan *plan);

struct grammar;
struct grammar_vocab;

/* Compiles all that constrains the response: response_format, tool_choice required or named, and strict or
 * allowed tools, each after free reasoning, and thinking_token_budget. `request` is the one that made the
 * plan. Sets *grammar to nullptr when nothing does. False, naming the field, for a schema that cannot be
 * enforced (400). For a worker thread. */
[[nodiscard]] bool output_plan_compile_grammar(const struct output_plan *plan,
                                               const struct output_request *request,
                                               const struct grammar_vocab *vocab, struct grammar **grammar,
                                               struct error *error);

/* ---- The parser: one per choice, one thread at a time. ---- */

enum output_event_kind {
    OUTPUT_REASONING,      /* text: more reasoning */
    OUTPUT_CONTENT,        /* text: more content */
    OUTPUT_CALL_START,     /* text: the function's complete name */
    OUTPUT_CALL_ARGUMENTS, /* text: more of the latest call's arguments, as JSON */
};

struct output_event {
    enum output_event_kind kind;
    uint32_t call_index; /* from 0; for the two call kinds */
    struct str text;     /* never empty; valid during the callback */
};

typedef void output_sink(void *context, const struct output_event *event);

struct output_parser;

/* `plan` and `stops` must outlive the parser, and either may be nullptr: with no plan all text is content.
 * Stop strings never match in reasoning, nor in a call or a JSON response that the plan's grammar constrains.
 */
struct output_parser *output_parser_create(const struct output_plan *plan, const struct stop_table *stops,
                                           output_sink *sink, void *context);
void output_parser_destroy(struct output_parser *parser);

/* These three call the sink any number of times before they return. None fails: text that only looked like
 * the start of a call comes out as content. */
void output_parser_feed(struct output_parser *parser, struct str text);
/* A special token that skip_special_tokens drops. It can be part of a stop string, and is otherwise ignored.
 */
void output_parser_feed_skipped_token(struct output_parser *parser, struct str token_text);
/* `is_truncated`: a token limit ended the generation. */
void output_parser_finish(struct output_parser *parser, bool is_truncated);

/* While stops are disarmed (before min_tokens), those that complete are ordinary text. Initially armed. */
void output_parser_arm_stops(struct output_parser *parser, bool is_armed);
/* The stop string that completed first (the longest, if several end together), or -1. After a match all
 * further text is dropped. */
int output_parser_get_stop_index(const struct output_parser *parser);
/* After output_parser_finish: whether a call ended before its arguments did, so the choice is incomplete. */
bool output_parser_has_unclosed_call(const struct output_parser *parser);
/* Calls started so far: with any, finish_reason "stop" becomes "tool_calls". */
uint32_t output_parser_get_call_count(const struct output_parser *parser);
/* Whether the text fed so far ends inside reasoning, for counting reasoning tokens. */
bool output_parser_is_in_reasoning(const struct output_parser *parser);

/* Appends an id for a call of `name`, made from `random`, in a form that the model's template accepts back in
 * the history. */
void output_append_call_id(const struct output_format *format, struct str name, uint64_t random,
                           struct buf *id);

#endif
