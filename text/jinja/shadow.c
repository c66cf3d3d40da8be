/* Jinja decides when it compiles which scope owns each name. If a scope's first reference to a name is an
 * assignment outside any `if`, and no enclosing scope references the name, the name is undefined from the
 * scope's start: a loop or macro that runs before the assignment does not see the context's variable.
 *
 * Scopes are searched at run time here, so such a scope is given a first statement that sets the name to
 * undefined. */
#include "text/jinja/parser.h"

struct frame {
    struct jinja *run;
    const struct frame *parent;
    struct values names; /* a dict of the referenced names */
    struct node_list shadows;
};

/* Records a reference to `name`. True if it is the first in this frame and those that enclose it. */
static bool add_reference(struct frame *frame, struct str name)
{
    for (const struct frame *enclosing = frame; enclosing; enclosing = enclosing->parent)
        if (value_lookup(frame->run, values_to_list(&enclosing->names), value_make_string(name)))
            return false;
    values_set(frame->run, &frame->names, value_make_string(name), value_make_none());
    return true;
}

/* An expression, a target or a parameter, and those that follow it. */
static void add_references(struct frame *frame, const struct jinja_node *node)
{
    jinja_enter_recursion(frame->run);
    for (; node; node = node->next) {
        if (node->kind == NODE_NAME)
            add_reference(frame, node->name);
        add_references(frame, node->a);
        add_references(frame, node->b);
        add_references(frame, node->c);
        add_references(frame, node->items);
    }
    jinja_leave_recursion(frame->run);
}

static void assign_name(struct frame *frame, struct str name, bool conditional)
{
    if (!add_reference(frame, name) || conditional)
        return;
    struct jinja_node *nodes = jinja_alloc(frame->run, 3, sizeof *nodes);
    nodes[0] = (struct jinja_node){.kind = NODE_SET, .a = &nodes[1], .b = &nodes[2]};
    nodes[1] = (struct jinja_node){.kind = NODE_NAME, .name = name};
    nodes[2] = (struct jinja_node){.kind = NODE_LITERAL, .value = value_make_undefined(name)};
    node_list_append(&frame->shadows, nodes);
}

/* The parser has bounded the depth of targets and of statements. */
static void assign_target(struct frame *frame, const struct jinja_node *target, bool conditional)
{
    if (target->kind == NODE_NAME)
        assign_name(frame, target->name, conditional);
    add_references(frame, target->a);
    for (const struct jinja_node *item = target->items; item; item = item->next)
        assign_target(frame, item, conditional);
}

/* The parts of these statements that run in the frame itself. */
static void analyze_statements(struct frame *frame, const struct jinja_node *node, bool conditional)
{
    for (; node; node = node->next) {
        frame->run->line = node->line;
        if (node->kind == NODE_IF) {
            add_references(frame, node->a);
            analyze_statements(frame, node->items ? node->items : node->body, true);
        } else if (node->kind == NODE_MACRO) {
            assign_name(frame, node->name, conditional);
        } else if (node->kind == NODE_WITH) {
            for (const struct jinja_node *assignment = node->items; assignment; assignment = assignment->next)
                add_references(frame, assignment->b);
        } else if (node->kind == NODE_SET || node->kind == NODE_CAPTURE) {
            add_references(frame, node->b);
            if (node->a)
                assign_target(frame, node->a, conditional);
        } else {
            add_references(frame, node->kind == NODE_FOR ? node->b : node->a);
        }
    }
}

static void analyze_nested_frames(const struct frame *frame, struct jinja_node *node);

static void analyze_frame(struct frame *frame, struct jinja_node **statements)
{
    analyze_statements(frame, *statements, false);
    analyze_nested_frames(frame, *statements);
    if (frame->shadows.first) {
        frame->shadows.last->next = *statements;
        *statements = frame->shadows.first;
    }
}

/* The frames that these statements open. */
static void analyze_nested_frames(const struct frame *frame, struct jinja_node *node)
{
    for (; node; node = node->next) {
        struct frame inner = {.run = frame->run, .parent = frame};
        struct jinja_node *owner = node->kind == NODE_CALL_BLOCK ? node->b : node;
        if (node->kind == NODE_IF) {
            analyze_nested_frames(frame, node->items ? node->items : node->body);
            continue;
        }
        if (node->kind == NODE_FOR) {
            analyze_frame(&(struct frame){.run = frame->run, .parent = frame}, &node->items);
            add_references(&inner, node->a);
            add_reference(&inner, STR("loop"));
        } else if (node->kind == NODE_WITH) {
            for (const struct jinja_node *assignment = node->items; assignment; assignment = assignment->next)
                add_references(&inner, assignment->a);
        } else if (owner->kind == NODE_MACRO) {
            add_references(&inner, owner->items);
        }
        analyze_frame(&inner, &owner->body);
    }
}

void shadow_names(struct jinja *run, struct jinja_node **statements)
{
    analyze_frame(&(struct frame){.run = run}, statements);
}
