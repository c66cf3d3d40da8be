/* Typed accessors for a request's JSON. null is treated as absent. A field with the wrong type or range
 * records an API error with that field as its param and reads as absent, so a caller can read every field and
 * check the error once. */
#ifndef TOKAMAK_SERVER_API_FIELDS_H
#define TOKAMAK_SERVER_API_FIELDS_H

#include "base/json.h"
#include "server/api/api_error.h"

struct fields {
    const struct json *object; /* nullptr: every field is absent */
    struct api_error *api_error;
    char path[96];            /* empty, or such as "input[3]." */
    const struct json *array; /* inside FIELDS_FOR_EACH: the array that holds `object` */
};

/* nullptr if absent. */
const struct json *fields_get_typed(const struct fields *fields, const char *key, enum json_type type);
/* Like fields_get_typed, but also rejects an absent field. */
const struct json *fields_get_required(const struct fields *fields, const char *key, enum json_type type);
/* The object at `key`, and the one at `index` of the array at `key`. */
struct fields fields_get_object(const struct fields *fields, const char *key);
struct fields fields_get_item(const struct fields *fields, const char *key, uint32_t index);

/* Iterates over the objects in the array at `key`, if it is present, until the first error. */
#define FIELDS_FOR_EACH(item, parent, key) \
    for (struct fields item = {}; fields_get_next_item(parent, key, &(item));)
/* For that macro. `item` is initially all zeros. */
bool fields_get_next_item(const struct fields *fields, const char *key, struct fields *item);

bool fields_get_bool(const struct fields *fields, const char *key, bool default_value);
/* Accepts 5.0 for 5, as Python servers do. */
int64_t fields_get_integer(const struct fields *fields, const char *key, int64_t min, int64_t max,
                           int64_t default_value);
double fields_get_number(const struct fields *fields, const char *key, double min, double max,
                         double default_value);
/* Empty if absent. */
struct str fields_get_string(const struct fields *fields, const char *key, size_t max_bytes);
/* data is nullptr if absent. */
struct str fields_get_optional_string(const struct fields *fields, const char *key);
/* Empty after an error. */
struct str fields_get_required_string(const struct fields *fields, const char *key);

/* Records a 400 error whose param is fields->path followed by `key`. Always returns false. */
bool fields_reject(const struct fields *fields, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

struct unsupported_field {
    const char *key, *suggestion;
};

/* Rejects each listed field that is set to anything but false, "" or []. `list` ends with a zeroed entry. */
void fields_reject_unsupported(const struct fields *fields, const struct unsupported_field *list);

/* Truncates client text for quoting in an error message. */
struct str fields_make_excerpt(struct str text);

#endif
