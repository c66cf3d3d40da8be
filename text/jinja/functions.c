/* Global functions, Jinja's and transformers', and the methods of lists, dicts and cyclers. */
#include "text/jinja/builtin.h"
#include "text/jinja/unicode.h"

enum { MAX_RANGE = 100000 }; /* the sandbox's own limit */

static struct value function_range(const struct builtin_call *call)
{
    bool has_start = call->arg[1].kind != VALUE_ABSENT;
    int64_t start = has_start ? value_expect_int(call->run, call->arg[0]) : 0;
    int64_t stop = value_expect_int(call->run, call->arg[has_start]);
    int64_t step = value_get_int_or(call->run, call->arg[2], 1);
    if (step == 0)
        jinja_fail(call->run, "a range's step cannot be zero");
    uint64_t span = step > 0 ? (uint64_t)stop - (uint64_t)start : (uint64_t)start - (uint64_t)stop;
    uint64_t stride = step > 0 ? (uint64_t)step : -(uint64_t)step;
    uint64_t count = (step > 0 ? start < stop : start > stop) ? (span - 1) / stride + 1 : 0;
    if (count > MAX_RANGE)
        jinja_fail(call->run, "a range is longer than the limit of %d: it has %llu items", MAX_RANGE,
                   (unsigned long long)count);
    struct value *items = jinja_alloc(call->run, count, sizeof *items);
    for (uint64_t i = 0; i < count; i++)
        items[i] = value_make_int((int64_t)((uint64_t)start + i * (uint64_t)step));
    return value_make_list(VALUE_RANGE, items, count);
}

static void set_dict_items(struct jinja *run, struct values *dict, struct jinja_list source)
{
    for (size_t i = 0; i < source.count; i += 2)
        values_set(run, dict, source.items[i], source.items[i + 1]);
}

static void set_pairs(struct jinja *run, struct values *dict, struct jinja_list pairs)
{
    for (size_t i = 0; i < pairs.count; i++) {
        struct jinja_list pair = value_iterate(run, pairs.items[i]);
        if (pair.count != 2)
            jinja_fail(run, "each element of a dict's initializer must have 2 items, got %zu", pair.count);
        set_dict_items(run, dict, pair);
    }
}

/* The variant is the kind to make: a dict or a namespace. */
static struct value function_dict(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list positional = call->raw.positional;
    struct values *dict = jinja_alloc(run, 1, sizeof *dict);
    if (positional.count > 1)
        jinja_fail(run, "a dict or namespace takes at most one positional argument");
    if (positional.count == 1 && positional.items->kind == VALUE_UNDEFINED)
        value_fail(run, *positional.items, "");
    if (positional.count == 1 && positional.items->kind == VALUE_DICT)
        set_dict_items(run, dict, positional.items->list);
    else if (positional.count == 1)
        set_pairs(run, dict, value_iterate(run, *positional.items));
    set_dict_items(run, dict, call->raw.named);
    if (call->variant == VALUE_DICT)
        return values_finish(run, dict, VALUE_DICT);
    return (struct value){.kind = VALUE_NAMESPACE, .members = dict};
}

static struct value make_cycler(struct jinja *run, struct jinja_list items)
{
    if (items.count == 0)
        jinja_fail(run, "a cycler needs at least one item");
    struct cycler *cycler = jinja_alloc(run, 1, sizeof *cycler);
    cycler->items = jinja_copy_to_tuple(run, items).list;
    return (struct value){.kind = VALUE_CYCLER, .cycler = cycler};
}

static struct value function_cycler(const struct builtin_call *call)
{
    return make_cycler(call->run, call->raw.positional);
}

static struct value cycler_next(const struct builtin_call *call)
{
    struct cycler *cycler = call->self.cycler;
    struct value item = cycler->items.items[cycler->index];
    cycler->index = (cycler->index + 1) % cycler->items.count;
    return item;
}

static struct value cycler_reset(const struct builtin_call *call)
{
    call->self.cycler->index = 0;
    return value_make_none();
}

/* A joiner is a cycler of "" and the separator that stays on the separator. */
static struct value joiner_next(const struct builtin_call *call)
{
    struct value item = cycler_next(call);
    call->self.cycler->index = 1;
    return item;
}

static struct value function_joiner(const struct builtin_call *call)
{
    static const struct builtin next = {"joiner", joiner_next, 0, 0, {}};
    struct value items[] = {value_make_string(STR("")),
                            call->arg[0].kind == VALUE_ABSENT ? value_make_string(STR(", ")) : call->arg[0]};
    return jinja_bind_method(call->run, &next, make_cycler(call->run, (struct jinja_list){items, 2}));
}

static struct value function_raise(const struct builtin_call *call)
{
    struct str message = utf8_truncate(value_to_str(call->run, call->arg[0]), sizeof(struct error));
    call->run->line = 0; /* the template's author wrote this for the client */
    jinja_fail(call->run, "the chat template rejected the request: %.*s", STR_ARG(message));
}

static struct value function_strftime(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct str format = value_expect_string(run, call->arg[0]);
    struct tm now = {};
    localtime_r(&run->now, &now);
    jinja_charge_steps(run, 100 + format.size);

    /* Python adds %f, and its datetime.now() has no zone. The final dot keeps the result from being empty. */
    struct text pattern = {};
    for (size_t offset = 0; offset < format.size; offset++) {
        size_t size = format.data[offset] == '%' && offset + 1 < format.size ? 2 : 1;
        struct str piece = pystr_slice_bytes(format, offset, offset + size);
        offset += size - 1;
        if (!str_is(piece, "%z") && !str_is(piece, "%Z") && piece.data[size - 1] != 0)
            text_append(run, &pattern, str_is(piece, "%f") ? STR("000000") : piece);
    }
    text_append(run, &pattern, STR(".\0"));
    size_t capacity = 256 + 16 * pattern.size;
    char *data = jinja_alloc(run, capacity, 1);
    struct str result = {data, strftime(data, capacity, pattern.data, &now)};
    if (result.size == 0 || !utf8_is_valid(result))
        jinja_fail(run, "the time format '%.*s' is malformed", EXCERPT(format));
    return value_make_string(pystr_slice_bytes(result, 0, result.size - 1));
}

const struct builtin jinja_functions[] = {
    {"range", function_range, 0, 1, {"start", "stop", "step"}},
    {"dict", function_dict, VALUE_DICT, VARIADIC, {}},
    {"namespace", function_dict, VALUE_NAMESPACE, VARIADIC, {}},
    {"cycler", function_cycler, 0, VARIADIC, {}},
    {"joiner", function_joiner, 0, 0, {"sep"}},
    {"raise_exception", function_raise, 0, 1, {"message"}},
    {"strftime_now", function_strftime, 0, 1, {"format"}},
    {},
};

const struct builtin jinja_cycler_methods[] = {
    {"next", cycler_next, 0, 0, {}},
    {"reset", cycler_reset, 0, 0, {}},
    {},
};

/* Values are immutable, so the copy is the original. */
static struct value method_copy(const struct builtin_call *call)
{
    return call->self;
}

static struct value list_count(const struct builtin_call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list.count; i++)
        count += value_is_equal(call->run, call->self.list.items[i], call->arg[0]);
    return value_make_int(count);
}

static struct value list_index(const struct builtin_call *call)
{
    struct jinja_list part =
        value_slice(call->run, call->self, call->arg[1], call->arg[2], value_make_none()).list;
    for (size_t i = 0; i < part.count; i++)
        if (value_is_equal(call->run, part.items[i], call->arg[0]))
            return value_make_int(part.items + i - call->self.list.items);
    jinja_fail(call->run, "the item is not in the list");
}

const struct builtin jinja_list_methods[] = {
    {"copy", method_copy, 0, 0, {}},
    {"count", list_count, 0, 1, {"value"}},
    {"index", list_index, 0, 1, {"value", "start", "stop"}},
    {},
};

/* Values are immutable, so the attribute is set to a new list. The variant is true for `pop`. */
static struct value update_namespace_list(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct value owner = call->self.list.items[0], name = call->self.list.items[1];
    struct jinja_list items = value_iterate(run, value_get_attribute(run, owner, name.string));
    int64_t count = (int64_t)items.count;
    int64_t removed_index = call->variant ? value_get_int_or(run, call->arg[0], -1) : count;
    removed_index += removed_index < 0 ? count : 0;
    if (call->variant && (removed_index < 0 || removed_index >= count))
        jinja_fail(run, "the index of 'pop' is out of range for a list of %zu items", items.count);
    struct values updated = {};
    for (int64_t i = 0; i < count; i++)
        if (i != removed_index)
            values_push(run, &updated, items.items[i]);
    if (!call->variant)
        values_push(run, &updated, call->arg[0]);
    values_set(run, owner.members, name, values_finish(run, &updated, VALUE_LIST));
    return call->variant ? items.items[removed_index] : value_make_none();
}

const struct builtin jinja_namespace_list_methods[] = {
    {"append", update_namespace_list, false, 1, {"object"}},
    {"pop", update_namespace_list, true, 0, {"index"}},
    {},
};

static struct value dict_get(const struct builtin_call *call)
{
    if (value_contains(call->run, call->self, call->arg[0]))
        return value_get_item(call->run, call->self, call->arg[0]);
    return call->arg[1].kind == VALUE_ABSENT ? value_make_none() : call->arg[1];
}

static struct value dict_from_keys(const struct builtin_call *call)
{
    struct jinja_list keys = value_iterate(call->run, call->arg[0]);
    struct values dict = {};
    for (size_t i = 0; i < keys.count; i++)
        values_set(call->run, &dict, keys.items[i],
                   value_is_given(call->arg[1]) ? call->arg[1] : value_make_none());
    return values_finish(call->run, &dict, VALUE_DICT);
}

/* The variant is the kind of view. */
static struct value dict_view(const struct builtin_call *call)
{
    if (call->variant == VALUE_ITEMS)
        return jinja_get_dict_items(call->run, call->self.list, VALUE_ITEMS);
    struct values view = {};
    for (size_t i = call->variant == VALUE_VALUES; i < call->self.list.count; i += 2)
        values_push(call->run, &view, call->self.list.items[i]);
    return values_finish(call->run, &view, (enum value_kind)call->variant);
}

const struct builtin jinja_dict_methods[] = {
    {"get", dict_get, 0, 1, {"key", "default"}},
    {"items", dict_view, VALUE_ITEMS, 0, {}},
    {"keys", dict_view, VALUE_KEYS, 0, {}},
    {"values", dict_view, VALUE_VALUES, 0, {}},
    {"copy", method_copy, 0, 0, {}},
    {"fromkeys", dict_from_keys, 0, 1, {"iterable", "value"}},
    /* The sandbox forbids these, but they still shadow keys of the same name. */
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {},
};
