/* For loops and their `loop` variable. A loop's filter is evaluated lazily,
 * as in Jinja: it may read a namespace that the body changes. */
#include "text/jinja/render.h"

struct jinja_loop {
    const struct jinja_node *node;
    const struct scope *scope; /* around the loop */
    int64_t depth;
    size_t index;
    struct jinja_list items; /* those that are known to pass the filter */

    struct jinja_list untested;
    struct values passed;
    struct scope filter_scope;
    struct value last_changed;
};

static bool has_item(struct jinja *run, struct jinja_loop *loop, size_t index)
{
    while (index >= loop->items.count && loop->untested.count > 0) {
        struct value item = *loop->untested.items++;
        loop->untested.count--;
        scope_assign(run, &loop->filter_scope, loop->node->a, item);
        if (value_is_truthy(render_expression(run, loop->node->c, &loop->filter_scope)))
            values_push(run, &loop->passed, item);
        loop->items = values_to_list(&loop->passed);
    }
    return index < loop->items.count;
}

enum flow loop_run(struct jinja *run, const struct jinja_node *node, const struct scope *scope,
                   struct value items, int64_t depth)
{
    struct jinja_loop *loop = jinja_alloc(run, 1, sizeof *loop);
    *loop = (struct jinja_loop){.node = node, .scope = scope, .depth = depth, .filter_scope.parent = scope};
    *(node->c ? &loop->untested : &loop->items) = value_iterate(run, items);

    struct scope *inner = scope_create(run, scope);
    bool completed_once = false; /* Jinja's else runs unless some iteration reached the end of the body */
    for (size_t index = 0; has_item(run, loop, index); index++) {
        loop->index = index;
        inner->variables.count = 0;
        values_set(run, &inner->variables, value_make_string(STR("loop")),
                   (struct value){.kind = VALUE_LOOP, .loop = loop});
        scope_assign(run, inner, node->a, loop->items.items[index]);
        enum flow flow = render_statements(run, node->body, inner);
        completed_once |= flow == FLOW_NEXT;
        if (flow == FLOW_BREAK)
            break;
    }
    if (completed_once || !node->items)
        return FLOW_NEXT;
    return render_statements(run, node->items, scope_create(run, scope));
}

struct value loop_call(struct jinja *run, const struct jinja_loop *loop, struct arguments arguments)
{
    if (!loop->node->recursive || arguments.positional.count != 1)
        jinja_fail(run, "only a loop marked recursive can be called, and with one argument");
    struct text *outer = run->out;
    struct text captured = {};
    run->out = &captured;
    loop_run(run, loop->node, loop->scope, arguments.positional.items[0], loop->depth + 1);
    run->out = outer;
    return value_make_string(text_to_str(&captured));
}

struct value loop_get_attribute(struct jinja *run, struct jinja_loop *loop, struct str name)
{
    size_t index = loop->index;
    if (str_is(name, "index0") || str_is(name, "index"))
        return value_make_int((int64_t)index + str_is(name, "index"));
    if (str_is(name, "first"))
        return value_make_bool(index == 0);
    if (str_is(name, "last"))
        return value_make_bool(!has_item(run, loop, index + 1));
    if (str_is(name, "previtem"))
        return index > 0 ? loop->items.items[index - 1] : value_make_undefined(name);
    if (str_is(name, "nextitem"))
        return has_item(run, loop, index + 1) ? loop->items.items[index + 1] : value_make_undefined(name);
    if (str_is(name, "depth0") || str_is(name, "depth"))
        return value_make_int(loop->depth + str_is(name, "depth"));
    if (!str_is(name, "length") && !str_is(name, "revindex") && !str_is(name, "revindex0"))
        return (struct value){};
    has_item(run, loop, SIZE_MAX);
    size_t skipped_count = str_is(name, "length") ? 0 : index + str_is(name, "revindex0");
    return value_make_int((int64_t)(loop->items.count - skipped_count));
}

static struct value loop_cycle(const struct builtin_call *call)
{
    struct jinja_list items = call->raw.positional;
    if (items.count == 0)
        jinja_fail(call->run, "loop.cycle needs at least one item");
    return items.items[call->self.loop->index % items.count];
}

static struct value loop_changed(const struct builtin_call *call)
{
    struct value *last = &call->self.loop->last_changed;
    struct value current = jinja_copy_to_tuple(call->run, call->raw.positional);
    bool changed = !value_is_equal(call->run, *last, current);
    *last = current;
    return value_make_bool(changed);
}

const struct builtin jinja_loop_methods[] = {
    {"cycle", loop_cycle, 0, VARIADIC, {}},
    {"changed", loop_changed, 0, VARIADIC, {}},
    {},
};
