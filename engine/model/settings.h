/* Typed values from one object of a config file. Null counts as absent.
 *
 * The first bad value fills the error and sets *failed; reading goes on with values that are in range, so
 * a caller reads all that it needs and checks once. */
#ifndef TOKAMAK_ENGINE_MODEL_SETTINGS_H
#define TOKAMAK_ENGINE_MODEL_SETTINGS_H

#include <math.h>

#include "base/json.h"

/* As a default_value: the key is required. */
#define SETTING_REQUIRED NAN

struct settings {
    const struct json *object; /* may be nullptr */
    const char *path;          /* of the file */
    const char *prefix;        /* of keys in messages, such as "rope_scaling." */
    struct error *error;
    bool *failed;
};

/* The file's object, for json_free, or nullptr. */
[[nodiscard]] struct json *settings_parse_file(const char *path, struct error *error);
/* The same for the value of `flag`. */
[[nodiscard]] struct json *settings_parse_overrides(const char *text, const char *flag, struct error *error);
/* A copy of `object`, for json_free, in which each key of `overrides` is replaced. As in vLLM, text_config is
 * merged recursively and any other object is replaced entirely. Either argument may be nullptr. */
[[nodiscard]] struct json *settings_merge_overrides(const struct json *object, const struct json *overrides,
                                                    struct error *error);

/* Records "PATH: KEY " and the rest, unless something failed before. */
void settings_fail(const struct settings *settings, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

bool settings_has_key(const struct settings *settings, const char *key);
bool settings_get_bool(const struct settings *settings, const char *key, bool default_value);
uint32_t settings_get_uint(const struct settings *settings, const char *key, double default_value,
                           uint32_t min_value, uint32_t max_value);
double settings_get_number(const struct settings *settings, const char *key, double default_value,
                           double min_value, double max_value);
/* nullptr where the key is absent or its value has another type, which is a failure. */
const struct json *settings_get_value(const struct settings *settings, const char *key, enum json_type type);
/* Returns `default_value`, with a warning if the key is absent: a default that no tensor's shape would
 * expose. */
double settings_assume_default(const struct settings *settings, const char *key, double default_value);

#endif
