/* What the parsers of expressions and of statements share. */
#ifndef TOKAMAK_TEXT_JINJA_PARSER_H
#define TOKAMAK_TEXT_JINJA_PARSER_H

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

struct parser {
    struct jinja *run;
    const struct lexeme *current;
    uint8_t uses;                     /* special names seen in the current macro */
    bool in_loop;                     /* break and continue are allowed */
    bool conditional;                 /* an unknown filter or test is an error only if it is reached */
    const struct jinja_node *unknown; /* the first unknown one outside a conditional */
};

/* Builds a list of nodes. All zeros is empty. */
struct node_list {
    struct jinja_node *first, *last;
};

void node_list_append(struct node_list *list, struct jinja_node *node);
struct jinja_node *parser_create_node(struct parser *parser, enum node_kind kind, struct jinja_node *a,
                                      struct jinja_node *b);

/* `word` is a name or a symbol. */
bool parser_is_at(const struct parser *parser, const char *word);
bool parser_accept(struct parser *parser, const char *word);
void parser_expect(struct parser *parser, const char *word);
struct str parser_expect_kind(struct parser *parser, enum lexeme_kind kind, const char *description);
[[noreturn]] void parser_fail(struct parser *parser, const char *expected);

struct jinja_node *parse_expression(struct parser *parser);
/* Stops before `if`, which in a for loop starts the filter. */
struct jinja_node *parse_disjunction(struct parser *parser);
/* One `element`, or a tuple of them with no parentheses needed. */
struct jinja_node *parse_tuple(struct parser *parser, struct jinja_node *(*element)(struct parser *));
/* Starts after the `|`. */
struct jinja_node *parse_filter(struct parser *parser, struct jinja_node *operand);

/* shadow.c: the last step of a parse. */
void shadow_names(struct jinja *run, struct jinja_node **statements);

#endif
