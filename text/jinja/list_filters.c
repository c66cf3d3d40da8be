/* Filters of sequences and dicts. Those that are generators in Jinja give generators here, evaluated eagerly:
 * always truthy, without a length, and iterable only once. Templates depend on all three properties. */
#include "text/jinja/builtin.h"
#include "text/jinja/unicode.h"

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static struct value parse_path_component(struct str part)
{
    int64_t index = 0;
    for (size_t offset = 0; offset < part.size; offset++) {
        if (part.data[offset] < '0' || part.data[offset] > '9' || offset >= 18)
            return value_make_string(part);
        index = index * 10 + part.data[offset] - '0';
    }
    return part.size > 0 ? value_make_int(index) : value_make_string(part);
}

/* Follows a path such as "function.name" or "0". With none, the item itself. */
static struct value resolve_path(struct jinja *run, struct value item, struct value path,
                                 struct value fallback)
{
    jinja_charge_steps(run, 1);
    for (bool more = value_is_given(path); more;) {
        struct value key = path;
        more = false;
        if (path.kind == VALUE_STRING) {
            ptrdiff_t dot = pystr_find(run, path.string, STR("."));
            more = dot >= 0;
            key = parse_path_component(more ? pystr_slice_bytes(path.string, 0, (size_t)dot) : path.string);
            path.string = pystr_slice_bytes(path.string, (size_t)(dot + 1), path.string.size);
        }
        jinja_charge_steps(run, 1);
        item = value_get_item(run, item, key);
        if (item.kind == VALUE_UNDEFINED && value_is_given(fallback))
            item = fallback;
    }
    return item;
}

static struct value fold_case(struct jinja *run, struct value key, struct value case_sensitive)
{
    if (key.kind != VALUE_STRING || value_is_truthy(case_sensitive))
        return key;
    return value_make_string(pystr_convert_case(run, key.string, CASE_LOWER));
}

static const struct value *compute_keys(struct jinja *run, struct jinja_list items, struct value path,
                                        struct value fallback, struct value case_sensitive)
{
    struct value *keys = jinja_alloc(run, items.count, sizeof *keys);
    for (size_t i = 0; i < items.count; i++)
        keys[i] = fold_case(run, resolve_path(run, items.items[i], path, fallback), case_sensitive);
    return keys;
}

static struct value filter_length(const struct builtin_call *call)
{
    if (call->self.kind == VALUE_LOOP)
        return value_get_attribute(call->run, call->self, STR("length"));
    return value_make_int((int64_t)value_get_length(call->run, call->self));
}

static struct value filter_list(const struct builtin_call *call)
{
    struct jinja_list items = value_iterate(call->run, call->self);
    return value_make_list(VALUE_LIST, items.items, items.count);
}

static struct value filter_first(const struct builtin_call *call)
{
    if (call->self.kind == VALUE_STRING)
        return value_get_item(call->run, value_make_string(call->self.string), value_make_int(0));
    struct jinja_list items = value_iterate(call->run, call->self);
    if (items.count == 0)
        return value_make_undefined(STR("the first item"));
    if (call->self.kind == VALUE_GENERATOR)
        *call->self.generator = (struct jinja_list){items.items + 1, items.count - 1};
    return items.items[0];
}

static struct value filter_last(const struct builtin_call *call)
{
    if (call->self.kind == VALUE_GENERATOR)
        value_fail(call->run, call->self, "'last' takes a sequence");
    return value_get_item(call->run, call->self.kind == VALUE_STRING ? call->self : filter_list(call),
                          value_make_int(-1));
}

static struct value filter_reverse(const struct builtin_call *call)
{
    struct value sequence = call->self.kind == VALUE_STRING ? call->self : filter_list(call);
    struct value reversed =
        value_slice(call->run, sequence, value_make_none(), value_make_none(), value_make_int(-1));
    if (call->self.kind == VALUE_STRING || call->self.kind == VALUE_GENERATOR)
        return reversed;
    return value_make_generator(call->run, reversed.list);
}

static struct value filter_items(const struct builtin_call *call)
{
    if (call->self.kind != VALUE_DICT && call->self.kind != VALUE_UNDEFINED)
        value_fail(call->run, call->self, "'items' takes a mapping");
    return jinja_get_dict_items(
        call->run, call->self.kind == VALUE_DICT ? call->self.list : (struct jinja_list){}, VALUE_GENERATOR);
}

static struct value filter_join(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct str separator = call->arg[0].kind == VALUE_ABSENT ? STR("") : value_to_str(run, call->arg[0]);
    struct jinja_list items = value_iterate(run, call->self);
    struct text out = {};
    for (size_t i = 0; i < items.count; i++) {
        text_append(run, &out, i > 0 ? separator : STR(""));
        text_append(run, &out,
                    value_to_str(run, resolve_path(run, items.items[i], call->arg[1], value_make_none())));
    }
    return value_make_string(text_to_str(&out));
}

static struct value filter_sum(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = value_iterate(run, call->self);
    struct value sum = call->arg[1].kind == VALUE_ABSENT ? value_make_int(0) : call->arg[1];
    if (sum.kind == VALUE_STRING)
        jinja_fail(run, "'sum' cannot add strings");
    for (size_t i = 0; i < items.count; i++)
        sum = value_apply_operator(run, OP_ADD, sum,
                                   resolve_path(run, items.items[i], call->arg[0], value_make_none()));
    return sum;
}

/* The variant is the comparison: OP_LESS for min, OP_GREATER for max. */
static struct value filter_min_max(const struct builtin_call *call)
{
    struct jinja_list items = value_iterate(call->run, call->self);
    const struct value *keys = compute_keys(call->run, items, call->arg[1], value_make_none(), call->arg[0]);
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        if (value_is_truthy(
                value_apply_operator(call->run, (enum operation)call->variant, keys[i], keys[best])))
            best = i;
    return items.count > 0 ? items.items[best]
                           : value_make_undefined(STR("the min or max of an empty sequence"));
}

static struct value filter_sort(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = value_iterate(run, call->self);
    struct jinja_list paths = {&call->arg[2], 1};
    if (call->arg[2].kind == VALUE_STRING) {
        struct value comma = value_make_string(STR(","));
        paths = jinja_call_string_method(
                    &(struct builtin_call){.run = run, .self = call->arg[2], .raw.positional = {&comma, 1}},
                    "split")
                    .list;
    }
    struct value *keys = jinja_alloc(run, items.count, sizeof *keys);
    for (size_t i = 0; i < items.count; i++) {
        struct value *parts = jinja_alloc(run, paths.count, sizeof *parts);
        for (size_t part = 0; part < paths.count; part++)
            parts[part] = fold_case(
                run, resolve_path(run, items.items[i], paths.items[part], value_make_none()), call->arg[1]);
        keys[i] = value_make_list(VALUE_LIST, parts, paths.count);
    }
    return value_sort(run, items, keys, value_is_truthy(call->arg[0]));
}

static struct value filter_dict_sort(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct str by = call->arg[1].kind == VALUE_ABSENT ? STR("key") : value_to_str(run, call->arg[1]);
    if (call->self.kind != VALUE_DICT)
        value_fail(run, call->self, "'dictsort' takes a mapping");
    if (!str_is(by, "key") && !str_is(by, "value"))
        jinja_fail(run, "the argument 'by' of 'dictsort' must be 'key' or 'value', got '%.*s'", EXCERPT(by));
    struct jinja_list pairs = jinja_get_dict_items(run, call->self.list, VALUE_LIST).list;
    const struct value *keys =
        compute_keys(run, pairs, value_make_int(str_is(by, "value")), value_make_none(), call->arg[0]);
    return value_sort(run, pairs, keys, value_is_truthy(call->arg[2]));
}

static struct value filter_unique(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = value_iterate(run, call->self);
    const struct value *keys = compute_keys(run, items, call->arg[1], value_make_none(), call->arg[0]);
    struct values seen = {};
    struct values kept = {};
    for (size_t i = 0; i < items.count; i++) {
        size_t seen_count = seen.count;
        values_set(run, &seen, keys[i], value_make_none());
        if (seen.count > seen_count)
            values_push(run, &kept, items.items[i]);
    }
    return values_finish(run, &kept, VALUE_GENERATOR);
}

static struct value filter_group_by(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = value_iterate(run, call->self);
    items = value_sort(run, items, compute_keys(run, items, call->arg[0], call->arg[1], call->arg[2]), false)
                .list;
    const struct value *keys = compute_keys(run, items, call->arg[0], call->arg[1], call->arg[2]);
    struct values groups = {};
    for (size_t start = 0, end = 1; start < items.count; start = end++) {
        while (end < items.count && value_is_equal(run, keys[start], keys[end]))
            end++;
        struct value group =
            value_make_pair(run, resolve_path(run, items.items[start], call->arg[0], call->arg[1]),
                            value_make_list(VALUE_LIST, items.items + start, end - start));
        group.grouped = true;
        values_push(run, &groups, group);
    }
    return values_finish(run, &groups, VALUE_LIST);
}

/* items[from, from + count), then `fill`, if given, until there are `width` items. */
static struct value make_padded_row(struct jinja *run, struct jinja_list items, size_t from, size_t count,
                                    size_t width, struct value fill)
{
    struct values row = {};
    for (size_t i = 0; i < count || (i < width && value_is_given(fill)); i++)
        values_push(run, &row, i < count ? items.items[from + i] : fill);
    return values_finish(run, &row, VALUE_LIST);
}

static size_t expect_positive_int(struct jinja *run, struct value value)
{
    if (value_expect_int(run, value) <= 0)
        jinja_fail(run, "expected a positive count, got %lld", (long long)value.integer);
    return (size_t)value.integer;
}

static struct value filter_batch(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = value_iterate(run, call->self);
    size_t width = expect_positive_int(run, call->arg[0]);
    struct values rows = {};
    for (size_t from = 0; from < items.count; from += width) {
        size_t count = items.count - from < width ? items.count - from : width;
        values_push(run, &rows, make_padded_row(run, items, from, count, width, call->arg[1]));
    }
    return values_finish(run, &rows, VALUE_GENERATOR);
}

static struct value filter_slice(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = value_iterate(run, call->self);
    size_t row_count = expect_positive_int(run, call->arg[0]);
    size_t min_row_size = items.count / row_count;
    struct values rows = {};
    for (size_t row = 0, from = 0; row < row_count; row++) {
        size_t count = min_row_size + (row < items.count % row_count);
        values_push(run, &rows, make_padded_row(run, items, from, count, min_row_size + 1, call->arg[1]));
        from += count;
    }
    return values_finish(run, &rows, VALUE_GENERATOR);
}

static struct value shift_argument(const struct builtin_call *call, struct arguments *arguments)
{
    if (arguments->positional.count == 0)
        jinja_fail(call->run, "a filter lacks the name of an attribute, a filter or a test");
    arguments->positional.count--;
    return *arguments->positional.items++;
}

static const struct builtin *shift_builtin(const struct builtin_call *call, struct arguments *arguments,
                                           const struct builtin *(*find)(struct str))
{
    struct str name = value_expect_string(call->run, shift_argument(call, arguments));
    const struct builtin *builtin = find(name);
    if (!builtin)
        jinja_fail(call->run, "there is no filter or test named '%.*s'", EXCERPT(name));
    return builtin;
}

/* For map and select any falsy value, even none, has no items. */
static struct jinja_list iterate_if_truthy(const struct builtin_call *call)
{
    return value_is_truthy(call->self) ? value_iterate(call->run, call->self) : (struct jinja_list){};
}

static struct value filter_map(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = iterate_if_truthy(call);
    struct arguments arguments = call->raw;
    const struct value *path = value_lookup(run, arguments.named, value_make_string(STR("attribute")));
    const struct value *fallback = value_lookup(run, arguments.named, value_make_string(STR("default")));
    if (path && arguments.positional.count == 0) {
        const struct value *mapped =
            compute_keys(run, items, *path, fallback ? *fallback : value_make_none(), value_make_bool(true));
        return value_make_generator(run, (struct jinja_list){mapped, items.count});
    }
    const struct builtin *filter = items.count ? shift_builtin(call, &arguments, jinja_find_filter) : nullptr;
    struct values mapped = {};
    for (size_t i = 0; i < items.count; i++)
        values_push(run, &mapped, jinja_invoke_builtin(run, filter, items.items[i], arguments));
    return values_finish(run, &mapped, VALUE_GENERATOR);
}

static struct value filter_select(const struct builtin_call *call)
{
    struct jinja *run = call->run;
    struct jinja_list items = iterate_if_truthy(call);
    if (items.count == 0)
        return value_make_generator(run, items);
    struct arguments arguments = call->raw;
    struct value path = call->variant & BY_ATTRIBUTE ? shift_argument(call, &arguments) : value_make_none();
    const struct builtin *test =
        arguments.positional.count ? shift_builtin(call, &arguments, jinja_find_test) : nullptr;
    struct values kept = {};
    for (size_t i = 0; i < items.count; i++) {
        struct value subject = resolve_path(run, items.items[i], path, value_make_none());
        if (value_is_truthy(test ? jinja_invoke_builtin(run, test, subject, arguments) : subject) !=
            (call->variant & REJECT))
            values_push(run, &kept, items.items[i]);
    }
    return values_finish(run, &kept, VALUE_GENERATOR);
}

const struct builtin jinja_list_filters[] = {
    {"length", filter_length, 0, 0, {}},
    {"count", filter_length, 0, 0, {}},
    {"list", filter_list, 0, 0, {}},
    {"first", filter_first, 0, 0, {}},
    {"last", filter_last, 0, 0, {}},
    {"reverse", filter_reverse, 0, 0, {}},
    {"items", filter_items, 0, 0, {}},
    {"join", filter_join, 0, 0, {"d", "attribute"}},
    {"sum", filter_sum, 0, 0, {"attribute", "start"}},
    {"min", filter_min_max, OP_LESS, 0, {"case_sensitive", "attribute"}},
    {"max", filter_min_max, OP_GREATER, 0, {"case_sensitive", "attribute"}},
    {"sort", filter_sort, 0, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", filter_dict_sort, 0, 0, {"case_sensitive", "by", "reverse"}},
    {"unique", filter_unique, 0, 0, {"case_sensitive", "attribute"}},
    {"groupby", filter_group_by, 0, 1, {"attribute", "default", "case_sensitive"}},
    {"batch", filter_batch, 0, 1, {"linecount", "fill_with"}},
    {"slice", filter_slice, 0, 1, {"slices", "fill_with"}},
    {"map", filter_map, 0, VARIADIC, {}},
    {"select", filter_select, 0, VARIADIC, {}},
    {"reject", filter_select, REJECT, VARIADIC, {}},
    {"selectattr", filter_select, BY_ATTRIBUTE, VARIADIC, {}},
    {"rejectattr", filter_select, BY_ATTRIBUTE | REJECT, VARIADIC, {}},
    {},
};
