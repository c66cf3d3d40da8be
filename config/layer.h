/* One source of options: the file, the variables or the flags. Its reader resolves each name to a target and
 * assigns values to it. Errors are collected in the report, so that reading goes on. For config/ only. */
#ifndef TOKAMAK_CONFIG_LAYER_H
#define TOKAMAK_CONFIG_LAYER_H

#include "config/row.h"
#include "config/vllm.h"

enum { OPTION_MAX_KEY_PATH_BYTES = 256 };

struct option_target {
    const char *name;             /* canonical, without dashes */
    const struct option_row *row; /* nullptr for a flag of vLLM that is ignored or refused */
    const struct vllm_flag *vllm; /* nullptr for an option that vLLM lacks */
    enum option_arity arity;
    bool is_negated;
    char key_path[OPTION_MAX_KEY_PATH_BYTES]; /* "a.b" of --NAME.a.b, or empty; a final + appends to a list */
};

struct option_layer {
    const struct option_table *table;
    void *values;
    struct option_report *report;
    struct option_row_state {
        bool is_assigned;
        struct buf dotted_json; /* the object that this layer's dotted keys form */
    } *row_states;
};

/* Case does not matter before the first dot, and an underscore is a hyphen. With `allows_abbreviation` the
 * last words of a vLLM flag may be left out, as in --tensor-parallel. */
[[nodiscard]] bool option_find_target(const struct option_table *table, struct str name,
                                      bool allows_abbreviation, struct option_target *target);

void option_layer_init(struct option_layer *layer, const struct option_table *table, void *values,
                       struct option_report *report);
/* Whether this layer has assigned to the target's row, other than through a dotted key. */
bool option_layer_is_assigned(const struct option_layer *layer, const struct option_target *target);
/* Replaces the value of lower layers; within one layer a list grows. The error does not name the option. */
[[nodiscard]] bool option_layer_assign(struct option_layer *layer, const struct option_target *target,
                                       struct str value, struct error *error);
/* Applies the dotted keys, and frees the layer's state. */
void option_layer_finish(struct option_layer *layer);

/* Appends the message, unless the report has it already. */
void option_report_add_error(struct option_report *report, const struct error *error);

/* The readers. `arguments` and `environment` end with nullptr. */
void option_layer_read_file(struct option_layer *layer, const char *path);
void option_layer_read_variables(struct option_layer *layer, char *const *environment);
void option_layer_read_flags(struct option_layer *layer, char *const *arguments);

/* The value of the last --config, or of the table's CONFIG variable; `data` is nullptr if there is none. */
struct str option_find_config_flag(char *const *arguments);
struct str option_find_config_variable(const struct option_table *table, char *const *environment);
/* Fills each empty list that has a fallback_variable. */
void option_read_fallback_variables(const struct option_table *table, char *const *environment, void *values,
                                    struct option_report *report);

#endif
