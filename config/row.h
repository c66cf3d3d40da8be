/* One option: lookup by name, and parsing of its value. For config/ only. */
#ifndef TOKAMAK_CONFIG_ROW_H
#define TOKAMAK_CONFIG_ROW_H

#include "base/json.h"
#include "config/table.h"

enum { OPTION_MAX_NAME_BYTES = 64 };

/* Lower case, with hyphens for underscores. Empty if `name` is too long to be any option's. */
void option_normalize_name(struct str name, char out[OPTION_MAX_NAME_BYTES]);
/* By its normalized name or alias. */
const struct option_row *option_row_find(const struct option_table *table, struct str name);
/* The option or vLLM flag that is closest to an unknown `name`, or nullptr. */
const char *option_suggest_name(const struct option_table *table, struct str name, bool *is_negated);
/* Appends the name of the row's environment variable. */
void option_row_write_variable_name(const struct option_table *table, const struct option_row *row,
                                    struct buf *out);

bool option_row_is_json(const struct option_row *row);
/* Whether an empty variable or a null key is an error instead of absent. `row` may be nullptr. */
bool option_row_requires_value(const struct option_row *row);
void *option_row_get_member(const struct option_row *row, void *values);

/* No error below names the option: the caller adds the flag, variable or key. */

/* Sets the row's member, or appends to a list. */
[[nodiscard]] bool option_row_store_value(const struct option_row *row, bool negated, struct str text,
                                          void *values, struct error *error);
/* Appends `text`, trimmed, as one item. */
[[nodiscard]] bool option_row_append_item(const struct option_row *row, struct str text,
                                          struct option_list *list, struct error *error);
/* Frees a text or a list and leaves it empty. */
void option_row_clear_value(const struct option_row *row, void *values);

/* The index of `text` in the |-separated `choices`, ignoring case, or -1. `choices` may be nullptr. */
int option_find_choice(const char *choices, struct str text);
/* Rejects a placeholder such as ${NAME}. */
[[nodiscard]] bool option_check_credential(struct str text, struct error *error);
[[nodiscard]] bool option_parse_bool(struct str text, bool *value, struct error *error);
/* A number with an optional suffix such as k or K, or NAN. */
double option_parse_scaled_number(struct str text);
/* An object of at most OPTION_MAX_JSON_BYTES, for json_free, or nullptr. */
[[nodiscard]] struct json *option_parse_json_object(struct str text, struct error *error);

#endif
