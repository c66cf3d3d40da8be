/* Filters, tests, methods and global functions: tables of C functions with Python's calling convention. */
#ifndef TOKAMAK_TEXT_JINJA_BUILTIN_H
#define TOKAMAK_TEXT_JINJA_BUILTIN_H

#include "text/jinja/value.h"

enum { MAX_PARAMETERS = 4, VARIADIC = -1 };

/* Both lists may be on the caller's stack: copy what must outlive the call. */
struct arguments {
    struct jinja_list positional;
    struct jinja_list named; /* a dict */
};

struct builtin_call {
    struct jinja *run;
    struct value self;                /* what is filtered or tested, or a method's owner */
    struct value arg[MAX_PARAMETERS]; /* in the order of `parameters`; absent if left out */
    struct arguments raw;             /* for a variadic function */
    int variant;
};

/* A table ends with a row that has no name. */
struct builtin {
    const char *name;
    /* nullptr: a method that the sandbox forbids */
    struct value (*function)(const struct builtin_call *call);
    int variant;        /* tells apart rows that share a function */
    int required_count; /* count of parameters, or VARIADIC */
    const char *parameters[MAX_PARAMETERS];
};

struct cycler {
    struct jinja_list items;
    size_t index;
};

extern const struct builtin jinja_scalar_filters[], jinja_list_filters[], jinja_tests[], jinja_functions[];
extern const struct builtin jinja_string_methods[], jinja_list_methods[], jinja_dict_methods[],
    jinja_loop_methods[], jinja_cycler_methods[];
/* `append` and `pop` of a list that is an attribute of a namespace. Their `self` is a pair of the namespace
 * and the attribute's name. */
extern const struct builtin jinja_namespace_list_methods[];

/* nullptr if there is none of that name. */
const struct builtin *jinja_find_builtin(const struct builtin *table, struct str name);
const struct builtin *jinja_find_filter(struct str name);
const struct builtin *jinja_find_test(struct str name);
const struct builtin *jinja_find_method(enum value_kind kind, struct str name);

/* A callable value bound to `self`. */
struct value jinja_bind_method(struct jinja *run, const struct builtin *builtin, struct value self);
struct value jinja_invoke_builtin(struct jinja *run, const struct builtin *builtin, struct value self,
                                  struct arguments arguments);
/* Calls the string method `name` on the text of call->self, with call->raw: many filters are just that. */
struct value jinja_call_string_method(const struct builtin_call *call, const char *name);
/* Copies `list` to a tuple in the run's arena, which outlives the call. */
struct value jinja_copy_to_tuple(struct jinja *run, struct jinja_list list);
/* A dict's keys and values as tuples, in a value of the given kind. */
struct value jinja_get_dict_items(struct jinja *run, struct jinja_list dict, enum value_kind kind);
/* Python's splitlines. */
struct jinja_list jinja_split_lines(struct jinja *run, struct str text, bool keep_ends);

/* Filters with a file of their own. */
struct value jinja_filter_pprint(const struct builtin_call *call);
struct value jinja_filter_wordwrap(const struct builtin_call *call);

#endif
