/* What the evaluation of expressions, statements and loops share. */
#ifndef TOKAMAK_TEXT_JINJA_RENDER_H
#define TOKAMAK_TEXT_JINJA_RENDER_H

#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

/* Loops, macros and blocks open a scope; `if` does not. An assignment never reaches an outer one. */
struct scope {
    const struct scope *parent;
    struct values variables; /* a dict */
};

struct macro {
    const struct jinja_node *node;
    const struct scope *scope; /* where it was defined */
};

enum flow { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE };

/* evaluate.c */
struct value render_expression(struct jinja *run, const struct jinja_node *node, const struct scope *scope);
/* `extra` is a dict of further keyword arguments. */
struct value render_call(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                         struct jinja_list extra);
/* A chain of filters whose input is `text`. */
struct value render_filters(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                            struct str text);

/* execute.c */
struct scope *scope_create(struct jinja *run, const struct scope *parent);
void scope_assign(struct jinja *run, struct scope *scope, const struct jinja_node *target,
                  struct value value);
enum flow render_statements(struct jinja *run, const struct jinja_node *statements, struct scope *scope);
struct value macro_call(struct jinja *run, const struct macro *macro, struct arguments arguments);

/* loop.c */
enum flow loop_run(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                   struct value items, int64_t depth);
/* Absent if it has none of that name. */
struct value loop_get_attribute(struct jinja *run, struct jinja_loop *loop, struct str name);
/* `loop(items)`, in a recursive loop. */
struct value loop_call(struct jinja *run, const struct jinja_loop *loop, struct arguments arguments);

#endif
