/* Every flag of a vLLM command, each in one of three classes. An option table that points to such a table
 * accepts that command's lines, and `make docs` lists the classes in docs/vllm-flags.md.
 *
 * To support a flag, add a row to the option table and move the flag to an honoured group. */
#ifndef TOKAMAK_CONFIG_VLLM_H
#define TOKAMAK_CONFIG_VLLM_H

#include "base/str.h"

enum vllm_support {
    VLLM_HONOURED, /* the option table has a row of this name, or of the name in `maps_to` */
    VLLM_IGNORED,  /* accepted, and named in one log line */
    VLLM_REFUSED,  /* an error, unless its value is neutral: then it is ignored */
};

/* What follows a flag on a command line. */
enum option_arity {
    OPTION_ARITY_ONE,
    OPTION_ARITY_NONE, /* a boolean, with its --no- form, and --disable- for --enable- or the reverse */
    OPTION_ARITY_MANY,
    OPTION_ARITY_JSON, /* one value, or dotted keys */
};

struct vllm_flag {
    const char *name; /* nullptr: a heading, whose `support` and `reason` apply to the flags below it */
    enum option_arity arity;
    const char *alias; /* such as "pp" */
    /* Values, separated by |, that are ignored although the flag is refused or honoured; for JSON, such keys.
     * An empty value, None and false are neutral for every refused flag. */
    const char *neutral;
    const char *maps_to; /* honoured as this option, which may have a dotted key */

    enum vllm_support support;
    const char *reason; /* follows "--FLAG: " in an error, and is a sentence of the docs page */
};

struct vllm_table {
    const char *command; /* "vllm serve" */
    const char *version; /* of vLLM */
    const struct vllm_flag *flags;
    size_t flag_count;
};

/* Rows. Optional members follow the name: VLLM_VALUE("nnodes", .alias = "n", .neutral = "1"). */
#define VLLM_GROUP(class, text) {.support = VLLM_##class, .reason = (text)}
#define VLLM_VALUE(...) {.arity = OPTION_ARITY_ONE, .name = __VA_ARGS__}
#define VLLM_BOOL(...) {.arity = OPTION_ARITY_NONE, .name = __VA_ARGS__}
#define VLLM_LIST(...) {.arity = OPTION_ARITY_MANY, .name = __VA_ARGS__}
#define VLLM_JSON(...) {.arity = OPTION_ARITY_JSON, .name = __VA_ARGS__}

extern const struct vllm_table vllm_serve_table;

/* By its name or alias, in lower case with hyphens. `table` may be nullptr. */
const struct vllm_flag *vllm_find_flag(const struct vllm_table *table, const char *name);
/* The only flag whose name starts with `prefix` and a hyphen, or nullptr. `table` may be nullptr. */
const struct vllm_flag *vllm_find_abbreviated_flag(const struct vllm_table *table, const char *prefix);
/* The heading above a flag. */
const struct vllm_flag *vllm_get_group(const struct vllm_flag *flag);
/* Whether ignoring this value of a refused or honoured flag changes nothing. */
bool vllm_is_neutral_value(const struct vllm_flag *flag, struct str value);

void vllm_write_markdown(const struct vllm_table *table, struct buf *out);

#endif
