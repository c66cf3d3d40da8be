/* Statements, scopes and macros. Scopes live in the run's memory, as a macro may outlive the scope that
 * defines it. */
#include "text/jinja/render.h"

struct scope *scope_create(struct jinja *run, const struct scope *parent)
{
    struct scope *scope = jinja_alloc(run, 1, sizeof *scope);
    scope->parent = parent;
    return scope;
}

static void define_variable(struct jinja *run, struct scope *scope, struct str name, struct value value)
{
    values_set(run, &scope->variables, value_make_string(name), value);
}

static void unpack_targets(struct jinja *run, struct scope *scope, const struct jinja_node *targets,
                           struct jinja_list items)
{
    size_t count = 0;
    for (const struct jinja_node *target = targets; target; target = target->next)
        count++;
    if (count != items.count)
        jinja_fail(run, "%zu values cannot be unpacked into %zu names", items.count, count);
    jinja_enter_recursion(run);
    for (size_t i = 0; targets; targets = targets->next)
        scope_assign(run, scope, targets, items.items[i++]);
    jinja_leave_recursion(run);
}

void scope_assign(struct jinja *run, struct scope *scope, const struct jinja_node *target, struct value value)
{
    if (target->kind == NODE_NAME) {
        define_variable(run, scope, target->name, value);
    } else if (target->kind == NODE_TUPLE) {
        unpack_targets(run, scope, target->items, value_iterate(run, value));
    } else {
        struct value owner = render_expression(run, target->a, scope);
        if (owner.kind != VALUE_NAMESPACE)
            value_fail(run, owner, "an attribute can be set on a namespace");
        values_set(run, owner.members, value_make_string(target->name), value);
    }
}

static enum flow capture_output(struct jinja *run, const struct jinja_node *statements, struct scope *scope,
                                struct str *text)
{
    struct text *outer = run->out;
    struct text captured = {};
    run->out = &captured;
    enum flow flow = render_statements(run, statements, scope);
    run->out = outer;
    *text = text_to_str(&captured);
    return flow;
}

static struct value macro_create(struct jinja *run, const struct jinja_node *node, const struct scope *scope)
{
    struct macro *macro = jinja_alloc(run, 1, sizeof *macro);
    *macro = (struct macro){node, scope};
    return (struct value){.kind = VALUE_MACRO, .macro = macro};
}

/* Binds the keyword arguments, and those that match no parameter to caller, kwargs and varargs. */
static void bind_extra_arguments(struct jinja *run, const struct jinja_node *macro, struct scope *scope,
                                 struct arguments arguments, size_t parameter_count)
{
    if (macro->uses & USES_CALLER)
        define_variable(run, scope, STR("caller"), value_make_undefined(STR("caller")));
    struct values kwargs = {};
    for (size_t i = 0; i < arguments.named.count; i += 2) {
        const struct value *pair = &arguments.named.items[i];
        const struct value *bound = value_lookup(run, values_to_list(&scope->variables), pair[0]);
        size_t index = bound ? (size_t)(bound - scope->variables.items) / 2 : 0;
        if (bound && (index >= arguments.positional.count || index >= parameter_count))
            define_variable(run, scope, pair[0].string, pair[1]);
        else if (macro->uses & USES_KWARGS)
            values_set(run, &kwargs, pair[0], pair[1]);
        else
            jinja_fail(run, "the macro '%.*s' got an unknown or repeated argument '%.*s'",
                       EXCERPT(macro->name), EXCERPT(pair[0].string));
    }
    if (macro->uses & USES_KWARGS)
        define_variable(run, scope, STR("kwargs"), values_finish(run, &kwargs, VALUE_DICT));

    struct jinja_list extra = {};
    if (arguments.positional.count > parameter_count)
        extra = (struct jinja_list){arguments.positional.items + parameter_count,
                                    arguments.positional.count - parameter_count};
    if (macro->uses & USES_VARARGS)
        define_variable(run, scope, STR("varargs"), jinja_copy_to_tuple(run, extra));
    else if (extra.count > 0)
        jinja_fail(run, "the macro '%.*s' takes at most %zu arguments, got %zu", EXCERPT(macro->name),
                   parameter_count, arguments.positional.count);
}

struct value macro_call(struct jinja *run, const struct macro *macro, struct arguments arguments)
{
    struct scope *scope = scope_create(run, macro->scope);
    size_t count = 0;
    for (const struct jinja_node *parameter = macro->node->items; parameter;
         parameter = parameter->next, count++)
        define_variable(run, scope, parameter->name,
                        count < arguments.positional.count ? arguments.positional.items[count]
                                                           : value_make_undefined(parameter->name));
    bind_extra_arguments(run, macro->node, scope, arguments, count);

    /* Defaults come last, as they may refer to other parameters. */
    size_t index = 0;
    for (const struct jinja_node *parameter = macro->node->items; parameter; parameter = parameter->next)
        if (index++ >= arguments.positional.count && parameter->a &&
            !value_lookup(run, arguments.named, value_make_string(parameter->name)))
            define_variable(run, scope, parameter->name, render_expression(run, parameter->a, scope));

    struct str text;
    capture_output(run, macro->node->body, scope, &text);
    return value_make_string(text);
}

static void print_value(struct jinja *run, struct value value)
{
    text_append(run, run->out, value_to_str(run, value));
}

static enum flow execute_if(struct jinja *run, const struct jinja_node *node, struct scope *scope)
{
    for (const struct jinja_node *branch = node->items; branch; branch = branch->next)
        if (!branch->a || value_is_truthy(render_expression(run, branch->a, scope)))
            return render_statements(run, branch->body, scope);
    return FLOW_NEXT;
}

static enum flow execute_capture(struct jinja *run, const struct jinja_node *node, struct scope *scope)
{
    struct scope *inner = scope_create(run, scope);
    struct str text;
    enum flow flow = capture_output(run, node->body, inner, &text);
    if (flow != FLOW_NEXT)
        return flow;
    struct value value = render_filters(run, node->b, inner, text);
    if (node->a)
        scope_assign(run, scope, node->a, value);
    else
        print_value(run, value);
    return FLOW_NEXT;
}

static enum flow execute_with(struct jinja *run, const struct jinja_node *node, const struct scope *scope)
{
    struct scope *inner = scope_create(run, scope);
    for (const struct jinja_node *assignment = node->items; assignment; assignment = assignment->next)
        scope_assign(run, inner, assignment->a, render_expression(run, assignment->b, scope));
    return render_statements(run, node->body, inner);
}

static enum flow execute_statement(struct jinja *run, const struct jinja_node *node, struct scope *scope)
{
    switch (node->kind) {
    case NODE_PRINT:
        print_value(run, render_expression(run, node->a, scope));
        return FLOW_NEXT;
    case NODE_IF:
        return execute_if(run, node, scope);
    case NODE_FOR:
        return loop_run(run, node, scope, render_expression(run, node->b, scope), 0);
    case NODE_SET:
        scope_assign(run, scope, node->a, render_expression(run, node->b, scope));
        return FLOW_NEXT;
    case NODE_CAPTURE:
        return execute_capture(run, node, scope);
    case NODE_WITH:
        return execute_with(run, node, scope);
    case NODE_MACRO:
        define_variable(run, scope, node->name, macro_create(run, node, scope));
        return FLOW_NEXT;
    case NODE_CALL_BLOCK: {
        struct value caller[] = {value_make_string(STR("caller")), macro_create(run, node->b, scope)};
        print_value(run, render_call(run, node->a, scope, (struct jinja_list){caller, 2}));
        return FLOW_NEXT;
    }
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

enum flow render_statements(struct jinja *run, const struct jinja_node *statements, struct scope *scope)
{
    enum flow flow = FLOW_NEXT;
    jinja_enter_recursion(run);
    for (; statements && flow == FLOW_NEXT; statements = statements->next) {
        jinja_charge_steps(run, 1);
        flow = execute_statement(run, statements, scope);
    }
    jinja_leave_recursion(run);
    return flow;
}

struct str jinja_render(struct jinja *run, const struct jinja_node *statements, struct jinja_list context)
{
    struct scope *scope = scope_create(run, nullptr);
    for (size_t i = 0; i < context.count; i++)
        values_push(run, &scope->variables, context.items[i]);
    struct str text;
    capture_output(run, statements, scope, &text);
    run->line = 0;
    return text;
}
