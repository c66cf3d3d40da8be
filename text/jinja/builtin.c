/* Finding a builtin and matching a call's arguments to its parameters. */
#include "text/jinja/builtin.h"

const struct builtin *jinja_find_builtin(const struct builtin *table, struct str name)
{
    for (; table->name && name.size > 0; table++)
        if (*table->name == *name.data && str_is(name, table->name))
            return table;
    return nullptr;
}

const struct builtin *jinja_find_filter(struct str name)
{
    const struct builtin *filter = jinja_find_builtin(jinja_scalar_filters, name);
    return filter ? filter : jinja_find_builtin(jinja_list_filters, name);
}

const struct builtin *jinja_find_test(struct str name)
{
    return jinja_find_builtin(jinja_tests, name);
}

const struct builtin *jinja_find_method(enum value_kind kind, struct str name)
{
    switch (kind) {
    case VALUE_STRING:
        return jinja_find_builtin(jinja_string_methods, name);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
        return jinja_find_builtin(jinja_list_methods, name);
    case VALUE_DICT:
        return jinja_find_builtin(jinja_dict_methods, name);
    case VALUE_LOOP:
        return jinja_find_builtin(jinja_loop_methods, name);
    case VALUE_CYCLER:
        return jinja_find_builtin(jinja_cycler_methods, name);
    default:
        return nullptr;
    }
}

struct value jinja_bind_method(struct jinja *run, const struct builtin *builtin, struct value self)
{
    return (struct value){.kind = VALUE_FUNCTION,
                          .builtin = builtin,
                          .self = jinja_copy_to_tuple(run, (struct jinja_list){&self, 1}).list.items};
}

static void match_parameters(const struct builtin *builtin, struct builtin_call *call)
{
    size_t count = 0;
    while (count < MAX_PARAMETERS && builtin->parameters[count])
        count++;
    if (call->raw.positional.count > count)
        jinja_fail(call->run, "'%s' takes at most %zu arguments, got %zu", builtin->name, count,
                   call->raw.positional.count);
    for (size_t i = 0; i < call->raw.positional.count; i++)
        call->arg[i] = call->raw.positional.items[i];

    for (size_t i = 0; i < call->raw.named.count; i += 2) {
        struct str name = call->raw.named.items[i].string;
        size_t index = 0;
        while (index < count && !str_is(name, builtin->parameters[index]))
            index++;
        if (index == count || call->arg[index].kind != VALUE_ABSENT)
            jinja_fail(call->run, "'%s' got an unknown or repeated argument '%.*s'", builtin->name,
                       EXCERPT(name));
        call->arg[index] = call->raw.named.items[i + 1];
    }
    for (int i = 0; i < builtin->required_count; i++)
        if (call->arg[i].kind == VALUE_ABSENT)
            jinja_fail(call->run, "'%s' needs the argument '%s'", builtin->name, builtin->parameters[i]);
}

struct value jinja_invoke_builtin(struct jinja *run, const struct builtin *builtin, struct value self,
                                  struct arguments arguments)
{
    struct builtin_call call = {.run = run, .self = self, .raw = arguments, .variant = builtin->variant};
    if (builtin->required_count != VARIADIC)
        match_parameters(builtin, &call);
    jinja_enter_recursion(run);
    struct value result = builtin->function(&call);
    jinja_leave_recursion(run);
    return result;
}

struct value jinja_call_string_method(const struct builtin_call *call, const char *name)
{
    struct value self =
        call->self.markup ? call->self : value_make_string(value_to_str(call->run, call->self));
    return jinja_invoke_builtin(call->run, jinja_find_builtin(jinja_string_methods, str_from(name)), self,
                                call->raw);
}

struct value jinja_copy_to_tuple(struct jinja *run, struct jinja_list list)
{
    struct value *items = jinja_alloc(run, list.count, sizeof *items);
    for (size_t i = 0; i < list.count; i++)
        items[i] = list.items[i];
    return value_make_list(VALUE_TUPLE, items, list.count);
}

struct value jinja_get_dict_items(struct jinja *run, struct jinja_list dict, enum value_kind kind)
{
    struct values pairs = {};
    for (size_t i = 0; i < dict.count; i += 2)
        values_push(run, &pairs, value_make_list(VALUE_TUPLE, dict.items + i, 2));
    return values_finish(run, &pairs, kind);
}
