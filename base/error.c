/* Arguments may point into the destination error, so messages are formatted in a temporary buffer. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

static bool store_message(struct error *error, struct buf *text)
{
    struct str prefix = utf8_truncate(buf_str(text), sizeof error->message - 1);
    memcpy(error->message, prefix.data, prefix.size);
    error->message[prefix.size] = '\0';
    buf_deinit(text);
    return false;
}

static void store_field(struct error *error, const char *field)
{
    size_t size = strnlen(field, sizeof error->field - 1);
    memmove(error->field, field, size);
    error->field[size] = '\0';
}

#undef error_set
#undef error_set_field
#undef error_set_thread_failure
#undef error_wrap
#undef error_wrap_field

bool error_set(struct error *error, const char *format, ...)
{
    struct buf text = {};
    va_list arguments;
    va_start(arguments, format);
    buf_vprintf(&text, format, arguments);
    va_end(arguments);
    error->field[0] = '\0';
    return store_message(error, &text);
}

bool error_set_field(struct error *error, const char *field, const char *format, ...)
{
    struct buf text = {};
    buf_printf(&text, "%s: ", field);
    va_list arguments;
    va_start(arguments, format);
    buf_vprintf(&text, format, arguments);
    va_end(arguments);
    store_field(error, field);
    return store_message(error, &text);
}

bool error_wrap(struct error *error, const char *format, ...)
{
    struct buf text = {};
    va_list arguments;
    va_start(arguments, format);
    buf_vprintf(&text, format, arguments);
    va_end(arguments);
    buf_printf(&text, ": %s", error->message);
    return store_message(error, &text);
}

bool error_wrap_field(struct error *error, const char *field)
{
    return error_set_field(error, field, "%s", error->message);
}

void error_rename_field(struct error *error, const char *field)
{
    size_t size = strlen(error->field);
    bool has_prefix =
        strncmp(error->message, error->field, size) == 0 && strncmp(error->message + size, ": ", 2) == 0;
    error_set_field(error, field, "%s", error->message + (has_prefix ? size + 2 : 0));
}

const char *error_format_path(char path[ERROR_FIELD_BYTES], const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(path, ERROR_FIELD_BYTES, format, arguments);
    va_end(arguments);
    return path;
}

bool error_set_thread_failure(struct error *error, const char *thread_name, int error_number)
{
    return error_set(error,
                     "cannot start %s: %s; raise the limit on threads (ulimit -u, TasksMax=, the container's "
                     "pids limit) or on memory (ulimit -v, ulimit -d)",
                     thread_name, strerror(error_number));
}
