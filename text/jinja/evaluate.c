/* Expressions, by walking the tree. Each node costs a step and a level of depth. */
#include "text/jinja/provenance.h"
#include "text/jinja/render.h"

enum { INLINE_ARGUMENTS = 4, SCOPES_PER_STEP = 4 };

static struct value lookup_variable(struct jinja *run, const struct scope *scope, struct str name)
{
    for (unsigned searched = 1; scope; scope = scope->parent, searched++) {
        jinja_charge_steps(run, searched % SCOPES_PER_STEP == 0);
        const struct value *value =
            value_lookup(run, values_to_list(&scope->variables), value_make_string(name));
        if (value)
            return *value;
    }
    const struct builtin *function = jinja_find_builtin(jinja_functions, name);
    return function ? (struct value){.kind = VALUE_FUNCTION, .builtin = function, .self = nullptr}
                    : value_make_undefined(name);
}

static void add_named_arguments(struct jinja *run, struct values *named, struct jinja_list dict)
{
    for (size_t i = 0; i < dict.count; i += 2) {
        struct str name = value_expect_string(run, dict.items[i]);
        if (value_lookup(run, values_to_list(named), dict.items[i]))
            jinja_fail(run, "the argument '%.*s' is given twice", EXCERPT(name));
        values_set(run, named, dict.items[i], dict.items[i + 1]);
    }
}

static void add_argument(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                         struct values *positional, struct values *named)
{
    bool is_positional =
        node->kind != NODE_KEYWORD && node->kind != NODE_SPREAD && node->kind != NODE_SPREAD_DICT;
    struct value value = render_expression(run, is_positional ? node : node->a, scope);
    if (is_positional) {
        values_push(run, positional, value);
    } else if (node->kind == NODE_KEYWORD) {
        add_named_arguments(run, named,
                            (struct jinja_list){(struct value[]){value_make_string(node->name), value}, 2});
    } else if (node->kind == NODE_SPREAD) {
        struct jinja_list items = value_iterate(run, value);
        for (size_t i = 0; i < items.count; i++)
            values_push(run, positional, items.items[i]);
    } else if (value.kind == VALUE_DICT) {
        add_named_arguments(run, named, value.list);
    } else {
        value_fail(run, value, "** takes a mapping");
    }
}

/* Calls `callee`, or if `node` is a filter or a test applies that to it, with the node's arguments. */
static struct value apply_call(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                               struct value callee, struct jinja_list extra)
{
    struct value storage[INLINE_ARGUMENTS];
    struct values positional = {storage, 0, INLINE_ARGUMENTS};
    struct values named = {};
    for (const struct jinja_node *argument = node->items; argument; argument = argument->next)
        add_argument(run, argument, scope, &positional, &named);
    add_named_arguments(run, &named, extra);
    struct arguments arguments = {values_to_list(&positional), values_to_list(&named)};

    run->line = node->line;
    if (node->kind != NODE_CALL) {
        if (!node->builtin)
            jinja_fail(run, "there is no filter or test named '%.*s'", EXCERPT(node->name));
        return jinja_invoke_builtin(run, node->builtin, callee, arguments);
    }
    if (callee.kind == VALUE_FUNCTION)
        return jinja_invoke_builtin(run, callee.builtin, callee.self ? *callee.self : value_make_none(),
                                    arguments);
    if (callee.kind == VALUE_MACRO)
        return macro_call(run, callee.macro, arguments);
    if (callee.kind == VALUE_LOOP)
        return loop_call(run, callee.loop, arguments);
    value_fail(run, callee, "expected a callable");
}

struct value render_call(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                         struct jinja_list extra)
{
    return apply_call(run, node, scope, render_expression(run, node->a, scope), extra);
}

struct value render_filters(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                            struct str text)
{
    if (!node)
        return value_make_string(text);
    jinja_enter_recursion(run);
    struct value value =
        apply_call(run, node, scope, render_filters(run, node->a, scope, text), (struct jinja_list){});
    jinja_leave_recursion(run);
    return value;
}

static struct value evaluate_sequence(struct jinja *run, const struct jinja_node *node,
                                      const struct scope *scope, enum value_kind kind)
{
    struct values items = {};
    for (const struct jinja_node *item = node->items; item; item = item->next) {
        struct value value = render_expression(run, item, scope);
        if (kind == VALUE_DICT) {
            item = item->next;
            values_set(run, &items, value, render_expression(run, item, scope));
        } else {
            values_push(run, &items, value);
        }
    }
    return values_finish(run, &items, kind);
}

static struct value evaluate_slice(struct jinja *run, const struct jinja_node *node,
                                   const struct scope *scope, struct value sequence)
{
    struct value start = render_expression(run, node->items, scope);
    struct value stop = render_expression(run, node->items->next, scope);
    return value_slice(run, sequence, start, stop, render_expression(run, node->items->next->next, scope));
}

static struct value evaluate_comparisons(struct jinja *run, const struct jinja_node *node,
                                         const struct scope *scope, struct value left)
{
    for (const struct jinja_node *link = node->items; link; link = link->next) {
        struct value right = render_expression(run, link->b, scope);
        if (!value_is_truthy(value_apply_operator(run, link->operation, left, right)))
            return value_make_bool(false);
        left = right;
    }
    return value_make_bool(true);
}

static struct value evaluate_sign(struct jinja *run, enum operation sign, struct value operand)
{
    double real = value_expect_number(run, operand);
    if (operand.kind == VALUE_FLOAT)
        return value_make_float(sign == OP_ADD ? real : -real);
    return value_apply_operator(run, sign, value_make_int(0), operand);
}

/* The kinds that start by evaluating node->a. */
static struct value evaluate_with_operand(struct jinja *run, const struct jinja_node *node,
                                          const struct scope *scope, struct value a)
{
    switch (node->kind) {
    case NODE_ITEM:
        return value_get_item(run, a, render_expression(run, node->b, scope));
    case NODE_SLICE:
        return evaluate_slice(run, node, scope, a);
    case NODE_NOT:
        return value_make_bool(!value_is_truthy(a));
    case NODE_SIGN:
        return evaluate_sign(run, node->operation, a);
    case NODE_BINARY:
        return value_apply_operator(run, node->operation, a, render_expression(run, node->b, scope));
    case NODE_COMPARE:
        return evaluate_comparisons(run, node, scope, a);
    case NODE_AND:
    case NODE_OR:
        return value_is_truthy(a) == (node->kind == NODE_OR) ? a : render_expression(run, node->b, scope);
    default:
        return apply_call(run, node, scope, a, (struct jinja_list){});
    }
}

/* transformers' sandbox forbids `ns.items.append(x)` and `ns.items.pop()`, which Jinja2 itself allows and
 * templates written for llama.cpp use. */
static struct value evaluate_attribute(struct jinja *run, const struct jinja_node *node,
                                       const struct scope *scope)
{
    const struct builtin *method = node->a->kind == NODE_ATTRIBUTE
                                       ? jinja_find_builtin(jinja_namespace_list_methods, node->name)
                                       : nullptr;
    if (!method)
        return value_get_attribute(run, render_expression(run, node->a, scope), node->name);
    struct value owner = render_expression(run, node->a->a, scope);
    struct value list = value_get_attribute(run, owner, node->a->name);
    if (owner.kind != VALUE_NAMESPACE || list.kind != VALUE_LIST)
        return value_get_attribute(run, list, node->name);
    return jinja_bind_method(run, method, value_make_pair(run, owner, value_make_string(node->a->name)));
}

static struct value evaluate_node(struct jinja *run, const struct jinja_node *node, const struct scope *scope)
{
    switch (node->kind) {
    case NODE_LITERAL:
        if (node->value.kind == VALUE_STRING)
            provenance_mark_trusted(run, node->value.string);
        return node->value;
    case NODE_NAME:
        return lookup_variable(run, scope, node->name);
    case NODE_ATTRIBUTE:
        return evaluate_attribute(run, node, scope);
    case NODE_LIST:
        return evaluate_sequence(run, node, scope, VALUE_LIST);
    case NODE_TUPLE:
        return evaluate_sequence(run, node, scope, VALUE_TUPLE);
    case NODE_DICT:
        return evaluate_sequence(run, node, scope, VALUE_DICT);
    case NODE_CONDITIONAL: {
        const struct jinja_node *chosen =
            value_is_truthy(render_expression(run, node->b, scope)) ? node->a : node->c;
        return chosen ? render_expression(run, chosen, scope) : value_make_undefined(STR("the missing else"));
    }
    default:
        return evaluate_with_operand(run, node, scope, render_expression(run, node->a, scope));
    }
}

struct value render_expression(struct jinja *run, const struct jinja_node *node, const struct scope *scope)
{
    jinja_enter_recursion(run);
    run->line = node->line;
    struct value value = evaluate_node(run, node, scope);
    run->line = node->line;
    jinja_leave_recursion(run);
    return value;
}
