/* JSON parsing and serialization. Parsing is strict (RFC 8259, valid UTF-8, one leading BOM allowed) and
 * matches Python's json module: strings keep their NULs, 1 and 1.0 differ, members keep their order, and a
 * duplicate key keeps its first index and its last value. A lone surrogate escape becomes U+FFFD.
 * Thread-safe. */
#ifndef TOKAMAK_BASE_JSON_H
#define TOKAMAK_BASE_JSON_H

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

enum json_type { JSON_NULL, JSON_BOOL, JSON_INT, JSON_FLOAT, JSON_STRING, JSON_ARRAY, JSON_OBJECT };

struct json_member;

struct json {
    enum json_type type;
    uint32_t count; /* of items or members; 0 for other types */
    double number;  /* JSON_FLOAT, and JSON_INT rounded */
    union {
        bool boolean;
        int64_t integer;
        struct str string; /* valid UTF-8, with a NUL after its last byte */
        struct str digits; /* JSON_FLOAT: the literal of a non-finite number or of an integer beyond int64_t,
                              else empty */
        const struct json *items;
        const struct json_member *members;
    };
};

struct json_member {
    struct str key; /* terminated like a string */
    struct json value;
};

struct json_limits {
    uint32_t max_depth;     /* of arrays and objects; 0: JSON_DEFAULT_MAX_DEPTH; at most JSON_MAX_DEPTH */
    uint32_t max_values;    /* parsing takes up to 200 bytes for each; 0: JSON_DEFAULT_MAX_VALUES */
    bool allows_non_finite; /* Python's bare NaN, Infinity and -Infinity, which json_write reproduces */
};

enum { JSON_DEFAULT_MAX_DEPTH = 128, JSON_MAX_DEPTH = 900, JSON_DEFAULT_MAX_VALUES = 4 << 20 };

/* The result is one allocation that does not refer to `text`; release it with json_free. nullptr `limits`
 * means the defaults. On failure returns nullptr, and the error gives the cause, line and column. */
[[nodiscard]] struct json *json_parse(struct str text, const struct json_limits *limits, struct error *error);
/* json_parse for the text of a downloaded file: errors also suggest a fix. */
[[nodiscard]] struct json *json_parse_downloaded_text(struct str text, const struct json_limits *limits,
                                                      struct error *error);
/* The same for a downloaded file of at most max_bytes, with no limit on values and with
 * allows_non_finite. Errors name the file. */
[[nodiscard]] struct json *json_parse_file(const char *path, size_t max_bytes, struct error *error);
/* Takes a root, or nullptr. */
void json_free(struct json *root);

/* These take nullptr for a value, so that lookups chain. A lookup is linear: walk large objects instead. */

/* nullptr if `object` is not an object or lacks the key. */
const struct json *json_find(const struct json *object, struct str key);
/* Like json_find, and a member that is null counts as absent. */
const struct json *json_get(const struct json *object, const char *key);
/* nullptr if `array` is not an array or is too short. */
const struct json *json_get_item(const struct json *array, size_t index);
bool json_is(const struct json *value, enum json_type type);
bool json_is_number(const struct json *value);
bool json_is_true(const struct json *value);
/* Whether `value` is a string equal to `text`. */
bool json_equals_string(const struct json *value, const char *text);
/* Empty if the value is not a string. */
struct str json_get_string(const struct json *value);
/* For messages: "null", "a boolean", "an integer", "a number", "a string", "an array", "an object". */
const char *json_get_type_name(enum json_type type);

/* Writing appends compact JSON. Brackets, integers and literals go in with buf_push and buf_printf. */

/* Quoted and escaped as by json.dumps(ensure_ascii=False). Invalid UTF-8 becomes U+FFFD. */
void json_write_string(struct buf *out, struct str s);
/* As Python's repr: the fewest digits that round-trip, "1.0", "1e-05". NaN and infinities: null. */
void json_write_float(struct buf *out, double number);
/* A nullptr value is written as null. */
void json_write(struct buf *out, const struct json *value);
/* Writes a comma unless `out` ends in an opening bracket. */
void json_write_comma(struct buf *out);
/* json_write_comma, then "key": */
void json_write_key(struct buf *out, const char *key);

#endif
