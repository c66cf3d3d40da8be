/* A mock of a model that calls tools: a tokenizer of all bytes and of every format's markers, and a walker
 * over it that is biased towards the markers. */
#ifndef TOKAMAK_TESTS_SUPPORT_MARKER_MODEL_H
#define TOKAMAK_TESTS_SUPPORT_MARKER_MODEL_H

#include "base/json.h"
#include "tests/support/grammar_walk.h"
#include "text/output.h"

struct marker_model {
    struct tokenizer *tokenizer;
    struct walker walker;
};

void marker_model_init(struct marker_model *model);
void marker_model_deinit(struct marker_model *model);

/* Reads tools, tool_choice, parallel_tool_calls, schema and prompt from `body`, which the result borrows. */
struct output_request marker_model_parse_request(const struct json *body);
/* Infers the format from the tool_parser, reasoning_parser, template and tokenizer_config of `body`.
 * `tokenizer` may be nullptr. */
[[nodiscard]] struct output_format *
marker_model_create_format(const struct json *body, const struct tokenizer *tokenizer, struct error *error);

#endif
