/* The Python values that a template sees.
 *
 * A value is small and copied freely. What it points to is immutable, as in Jinja's immutable sandbox, and
 * lives at least as long as the run; only namespaces, generators, loops and cyclers change. Strings are
 * valid UTF-8. Every function fails the run where Python would raise. */
#ifndef TOKAMAK_TEXT_JINJA_VALUE_H
#define TOKAMAK_TEXT_JINJA_VALUE_H

#include "text/jinja/run.h"

struct json;

enum value_kind {
    VALUE_ABSENT, /* an argument that was not given; a template never sees it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST, /* from here to VALUE_ITEMS, the content is `list` */
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_KEYS,
    VALUE_VALUES,
    VALUE_ITEMS,
    VALUE_DICT,
    VALUE_GENERATOR,
    VALUE_NAMESPACE,
    VALUE_CYCLER,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
};

/* A dict is a list of alternating keys and values. */
struct jinja_list {
    const struct value *items;
    size_t count;
};

struct value {
    enum value_kind kind;
    bool markup;  /* a string marked safe: adding to it escapes the other side */
    bool grouped; /* a tuple from groupby, whose two items have names */
    union {
        int64_t integer; /* also a bool */
        struct {
            double real;
            const char *digits; /* if not nullptr, this is an integer beyond 64 bits, printed so */
        };
        struct str string; /* for undefined, the name that was missing */
        struct jinja_list list;
        struct jinja_list *generator; /* its remaining items */
        struct values *members;       /* of a namespace: as a dict */
        struct cycler *cycler;
        struct jinja_loop *loop;
        const struct macro *macro;
        struct {
            const struct builtin *builtin;
            const struct value *self; /* of a method */
        };
    };
};

/* A list or dict being built. All zeros is empty. */
struct values {
    struct value *items;
    size_t count, capacity;
};

static inline struct value value_make_none(void)
{
    return (struct value){.kind = VALUE_NONE};
}

static inline struct value value_make_undefined(struct str name)
{
    return (struct value){.kind = VALUE_UNDEFINED, .string = name};
}

static inline struct value value_make_bool(bool truth)
{
    return (struct value){.kind = VALUE_BOOL, .integer = truth};
}

static inline struct value value_make_int(int64_t integer)
{
    return (struct value){.kind = VALUE_INT, .integer = integer};
}

static inline struct value value_make_float(double real)
{
    return (struct value){.kind = VALUE_FLOAT, .real = real, .digits = nullptr};
}

static inline struct value value_make_string(struct str string)
{
    return (struct value){.kind = VALUE_STRING, .string = string};
}

static inline struct value value_make_list(enum value_kind kind, const struct value *items, size_t count)
{
    return (struct value){.kind = kind, .list = {items, count}};
}

static inline struct jinja_list values_to_list(const struct values *values)
{
    return (struct jinja_list){values->items, values->count};
}

static inline bool value_is_integer(struct value value)
{
    return value.kind == VALUE_BOOL || value.kind == VALUE_INT;
}

static inline bool value_is_number(struct value value)
{
    return value_is_integer(value) || value.kind == VALUE_FLOAT;
}

/* Indexed by position: a list, a tuple or a range. */
static inline bool value_is_array(struct value value)
{
    return value.kind >= VALUE_LIST && value.kind <= VALUE_RANGE;
}

/* An optional argument that is neither left out nor none. */
static inline bool value_is_given(struct value value)
{
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}

/* value.c */
void values_push(struct jinja *run, struct values *values, struct value value);
/* Sets a key of a dict being built, keeping its index if it already exists. */
void values_set(struct jinja *run, struct values *dict, struct value key, struct value value);
void values_set_named(struct jinja *run, struct values *dict, const char *name, struct value value);
/* As any kind from VALUE_LIST to VALUE_GENERATOR. */
struct value values_finish(struct jinja *run, const struct values *values, enum value_kind kind);
struct value value_make_generator(struct jinja *run, struct jinja_list items);
struct value value_make_pair(struct jinja *run, struct value first, struct value second);
/* nullptr is none. The first borrows the strings of `json`, the second copies them. */
struct value value_from_json(struct jinja *run, const struct json *json);
struct value value_copy_json(struct jinja *run, const struct json *json);

const char *value_get_type_name(struct value value);
/* Fails with "EXPECTED, not TYPE", or with "'NAME' is undefined". */
[[noreturn]] void value_fail(struct jinja *run, struct value value, const char *expected);
struct str value_expect_string(struct jinja *run, struct value value);
int64_t value_expect_int(struct jinja *run, struct value value);
int64_t value_get_int_or(struct jinja *run, struct value argument, int64_t fallback);
double value_expect_number(struct jinja *run, struct value value);
void value_expect_hashable(struct jinja *run, struct value key);
/* Rounds towards zero. */
int64_t value_truncate(struct jinja *run, double real);

bool value_is_truthy(struct value value);
bool value_is_iterable(struct value value);
/* What a for loop visits. Exhausts a generator. */
struct jinja_list value_iterate(struct jinja *run, struct value value);
size_t value_get_length(struct jinja *run, struct value value);
/* nullptr if the key is absent. */
const struct value *value_lookup(struct jinja *run, struct jinja_list dict, struct value key);
bool value_is_equal(struct jinja *run, struct value a, struct value b);
bool value_is_identical(struct value a, struct value b);
bool value_is_less(struct jinja *run, struct value a, struct value b);
bool value_contains(struct jinja *run, struct value container, struct value item);
/* A stable sort of `items` by the matching `keys`. */
struct value value_sort(struct jinja *run, struct jinja_list items, const struct value *keys, bool reverse);

/* operators.c */
enum operation {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCAT,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
};

struct value value_concat_strings(struct jinja *run, struct str a, struct str b);
struct value value_apply_operator(struct jinja *run, enum operation operation, struct value a,
                                  struct value b);
/* `value.name` tries methods before keys, and `value[key]` the reverse. Both give undefined on a miss. */
struct value value_get_attribute(struct jinja *run, struct value value, struct str name);
struct value value_get_item(struct jinja *run, struct value value, struct value key);
struct value value_slice(struct jinja *run, struct value value, struct value start, struct value stop,
                         struct value step);

/* print.c */
struct json_style {
    bool ensure_ascii, sort_keys, indented;
    struct str indent, item_separator, key_separator;
};

/* Python's str, repr and json.dumps. */
struct str value_to_str(struct jinja *run, struct value value);
void value_append_repr(struct jinja *run, struct text *out, struct value value);
void value_append_json(struct jinja *run, struct text *out, struct value value,
                       const struct json_style *style);
/* As markup, escaped for HTML unless it already is. */
struct value value_escape(struct jinja *run, struct value value);

/* format.c: Python's `format % arguments` and str.format. */
struct str value_format_percent(struct jinja *run, struct str format, struct value arguments);
struct str value_format_braces(struct jinja *run, struct str format, struct jinja_list positional,
                               struct jinja_list named);

#endif
