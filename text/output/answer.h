/* What follows the reasoning: the content parser, and the stop matcher on one side of it.
 *
 *     no grammar:       stop matcher -> content parser -> sink
 *     under a grammar:  content parser -> stop matcher, for content only -> sink
 */
#ifndef TOKAMAK_TEXT_OUTPUT_ANSWER_H
#define TOKAMAK_TEXT_OUTPUT_ANSWER_H

#include "text/output/content_parser.h"
#include "text/output/stop.h"

struct answer_parser {
    output_sink *sink;
    void *context;
    struct event_buffer events; /* reasoning goes through it too, to keep the order */
    struct content_parser content;
    struct stop_matcher stops;
    struct buf released; /* scratch */
};

/* The parser must not be moved afterwards. */
void answer_parser_init(struct answer_parser *answer, const struct output_plan *plan,
                        const struct stop_table *stops, output_sink *sink, void *context);
void answer_parser_deinit(struct answer_parser *answer);

void answer_parser_feed(struct answer_parser *answer, struct str text);
/* The text of a skipped special token, which only the stop matcher sees. */
void answer_parser_feed_hidden(struct answer_parser *answer, struct str text);
/* Emits the text that is withheld in case it begins a stop string. */
void answer_parser_flush_stops(struct answer_parser *answer);
void answer_parser_finish(struct answer_parser *answer);

#endif
