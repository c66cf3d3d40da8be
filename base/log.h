/* The process's log: one line for each event on standard error, as text or as JSON. A line goes out in one
 * write, so any thread may log. Control characters are escaped: a user's text cannot forge a line. */
#ifndef TOKAMAK_BASE_LOG_H
#define TOKAMAK_BASE_LOG_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum log_level { LOG_LEVEL_DEBUG, LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR };
enum log_format { LOG_FORMAT_TEXT, LOG_FORMAT_JSON };

/* Call before starting threads. Until then: info and above, as text. */
void log_configure(enum log_level min_level, enum log_format format);
bool log_is_enabled(enum log_level level);
/* Whether a progress bar can be drawn: text format, and standard error is a terminal. */
bool log_is_terminal(void);

void log_write(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)

struct log_field {
    const char *key;
    const char *text; /* nullptr: the field is `number` */
    double number;
};

/* A message with named values: key=value in text, members of the line's object in JSON. */
void log_write_fields(enum log_level level, const char *message, const struct log_field *fields,
                      size_t count);

#ifdef __cplusplus
}
#endif

#endif
