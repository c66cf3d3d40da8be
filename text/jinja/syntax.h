/* A template's syntax tree: immutable once parsed, so threads may share it. */
#ifndef TOKAMAK_TEXT_JINJA_SYNTAX_H
#define TOKAMAK_TEXT_JINJA_SYNTAX_H

#include "text/jinja/value.h"

/* The fields that each kind uses. `items` and `body` are lists, linked by `next`. */
enum node_kind {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* name; as a macro's parameter, `a` is its default */
    NODE_LIST,        /* items */
    NODE_TUPLE,       /* items */
    NODE_DICT,        /* items: alternating keys and values */
    NODE_ATTRIBUTE,   /* a.name */
    NODE_ITEM,        /* a[b] */
    NODE_SLICE,       /* a[items], which are start, stop and step */
    NODE_CALL,        /* a(items) */
    NODE_FILTER,      /* a|name(items); no `a` means the text of the enclosing block */
    NODE_TEST,        /* a is name(items) */
    NODE_KEYWORD,     /* among arguments: name=a */
    NODE_SPREAD,      /* *a */
    NODE_SPREAD_DICT, /* **a */
    NODE_NOT,         /* not a */
    NODE_SIGN,        /* operation a */
    NODE_BINARY,      /* a operation b */
    NODE_COMPARE,     /* a items, each of them: operation b */
    NODE_AND,         /* a and b */
    NODE_OR,          /* a or b */
    NODE_CONDITIONAL, /* a if b else c */

    NODE_PRINT,      /* a */
    NODE_IF,         /* items, each of them: body if `a`, or always if there is no `a` */
    NODE_FOR,        /* for a in b if c: body, else items */
    NODE_SET,        /* a = b */
    NODE_CAPTURE,    /* body through the filter b, if any; assigned to a, if any, else printed */
    NODE_WITH,       /* items, which are NODE_SET, around body */
    NODE_MACRO,      /* name(items): body */
    NODE_CALL_BLOCK, /* the call `a`, given the macro b as its caller */
    NODE_BREAK,
    NODE_CONTINUE,
};

/* Names that change how a macro takes its arguments, if its body mentions them. */
enum { USES_VARARGS = 1, USES_KWARGS = 2, USES_CALLER = 4 };

struct jinja_node {
    enum node_kind kind;
    enum operation operation;
    uint32_t line;
    uint8_t uses;   /* of a macro */
    bool recursive; /* of a loop */
    struct str name;
    struct value value;
    const struct builtin *builtin; /* of a filter or test; nullptr if there is none of that name */
    struct jinja_node *a, *b, *c, *items, *body, *next;
};

/* The list of statements, in the run's memory. `source` must be valid UTF-8 and is not retained. */
const struct jinja_node *jinja_parse(struct jinja *run, struct str source);
/* Runs them with the variables of the dict `context`. */
struct str jinja_render(struct jinja *run, const struct jinja_node *statements, struct jinja_list context);

#endif
