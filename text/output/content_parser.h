/* Splits the text that follows the reasoning into content and tool calls. */
#ifndef TOKAMAK_TEXT_OUTPUT_CONTENT_PARSER_H
#define TOKAMAK_TEXT_OUTPUT_CONTENT_PARSER_H

#include "text/output/call.h"

enum content_state {
    CONTENT_START, /* nothing but whitespace so far */
    CONTENT_TEXT,
    CONTENT_CALL,
    CONTENT_MALFORMED_CALL, /* which is dropped, up to its closing tag */
    CONTENT_ARGUMENTS_END,  /* before arguments_close */
    CONTENT_AFTER_CALL,     /* before `next` or `close` */
    CONTENT_CLOSED,         /* nothing but whitespace since `close` */
};

/* Tracks Markdown's code spans and fences. */
struct code_tracker {
    char previous;                /* the last byte of content */
    uint32_t run_size, open_size; /* of the latest run of '`' or '~', and of the one that opened code */
};

struct content_parser {
    const struct output_plan *plan;
    struct event_buffer *events;
    enum content_state state;
    bool has_content, has_unclosed_call, has_malformed_call;
    bool has_content_close; /* in `pending` */
    struct buf input;       /* not consumed yet */
    struct buf pending;     /* consumed, and content unless a call starts: whitespace, a call's prefix */
    struct code_tracker code;
    struct call_parser call;
};

void content_parser_feed(struct content_parser *parser, struct str text);
/* Emits the whitespace that is withheld in case a call follows. */
void content_parser_flush_space(struct content_parser *parser);
void content_parser_finish(struct content_parser *parser);
void content_parser_deinit(struct content_parser *parser);

/* The size of the suffix of the text fed so far that has not been emitted or dropped. */
static inline size_t content_parser_get_withheld_size(const struct content_parser *parser)
{
    return parser->input.size + parser->pending.size;
}

#endif
