/* Harmony, the format of gpt-oss: a sequence of messages, each with a header that names its channel and its
 * recipient in either order.
 *
 *     <|channel|>analysis<|message|>REASONING<|end|>
 *     <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
 *     <|start|>assistant<|channel|>final<|message|>CONTENT<|return|>
 */
#ifndef TOKAMAK_TEXT_OUTPUT_HARMONY_H
#define TOKAMAK_TEXT_OUTPUT_HARMONY_H

#include "text/output/answer.h"

#define HARMONY_REASONING_OPEN "<|channel|>analysis<|message|>"
#define HARMONY_NEXT_MESSAGE "<|end|><|start|>assistant"

enum harmony_state { HARMONY_START, HARMONY_HEADER, HARMONY_REASONING, HARMONY_CONTENT, HARMONY_ARGUMENTS };

/* All zeros is the start of the output. */
struct harmony_parser {
    enum harmony_state state;
    struct buf header;
    struct json_span arguments;
    bool has_arguments; /* the current call has some text */
};

/* Consumes what it can of `scanner`. */
void harmony_parse(struct harmony_parser *parser, struct answer_parser *answer, struct scanner *scanner);
bool harmony_is_marker_token(struct str token_text);

#endif
