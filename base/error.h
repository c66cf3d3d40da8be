/* Error reporting. A function that can fail returns false or nullptr and fills the caller's `struct error`.
 */
#ifndef TOKAMAK_BASE_ERROR_H
#define TOKAMAK_BASE_ERROR_H

#ifdef __cplusplus
extern "C" {
#endif

enum { ERROR_MESSAGE_BYTES = 1024, ERROR_FIELD_BYTES = 128 };

struct error {
    char message[ERROR_MESSAGE_BYTES];
    /* Path of the request field that caused the error, such as "messages[2].role", or empty. The HTTP API
     * serves it as `param`, so it must stay the same when the message is reworded. */
    char field[ERROR_FIELD_BYTES];
};

/* The set and wrap functions always return false, for `return error_set(...)`. Messages are truncated at a
 * UTF-8 character boundary. Arguments may point into `error`. */

/* Sets the message and clears the field. */
bool error_set(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Sets the field, and the message to "field: " followed by the formatted text. */
bool error_set_field(struct error *error, const char *field, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Prefixes the message with the formatted text and ": ". Keeps the field. */
bool error_wrap(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Sets the field and prefixes the message with "field: ". */
bool error_wrap_field(struct error *error, const char *field);
/* Replaces the field, also in the message's "field: " prefix. */
void error_rename_field(struct error *error, const char *field);

/* Describes a failed pthread_create, and the limits that cause it. */
bool error_set_thread_failure(struct error *error, const char *thread_name, int error_number);

/* Formats a field path that is valid until the enclosing block ends: FIELD_PATH("tools[%zu].type", index). */
#define FIELD_PATH(...) error_format_path((char[ERROR_FIELD_BYTES]){}, __VA_ARGS__)
const char *error_format_path(char path[ERROR_FIELD_BYTES], const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The static analyser reads one translation unit at a time, so these macros expose the return value. */
#ifdef __clang_analyzer__
#define error_set(...) (error_set(__VA_ARGS__) && false)
#define error_set_field(...) (error_set_field(__VA_ARGS__) && false)
#define error_set_thread_failure(...) (error_set_thread_failure(__VA_ARGS__) && false)
#define error_wrap(...) (error_wrap(__VA_ARGS__) && false)
#define error_wrap_field(...) (error_wrap_field(__VA_ARGS__) && false)
#endif

#ifdef __cplusplus
}
#endif

#endif
