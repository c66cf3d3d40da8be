#include "base/log.h"

#include <math.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log_sink.h"

static enum log_level enabled_level = LOG_LEVEL_INFO;
static enum log_format line_format = LOG_FORMAT_TEXT;
static const char *const level_names[] = {"debug", "info", "warning", "error"};

void log_configure(enum log_level min_level, enum log_format format)
{
    enabled_level = min_level;
    line_format = format;
}

bool log_is_enabled(enum log_level level)
{
    return level >= enabled_level;
}

bool log_is_terminal(void)
{
    return line_format == LOG_FORMAT_TEXT && isatty(STDERR_FILENO);
}

static void append_time(struct buf *line)
{
    struct timespec now;
    struct tm parts;
    char text[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    buf_printf(line, "%s.%03ldZ", text, now.tv_nsec / 1000000);
}

static void append_number(struct buf *line, double number)
{
    if (!isfinite(number))
        buf_append(line, STR("null"));
    else if (number == floor(number) && fabs(number) < 1e18)
        buf_printf(line, "%.0f", number);
    else
        buf_printf(line, "%.6g", number);
}

static void append_escaped(struct buf *line, const char *text)
{
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        if (*byte == '\n')
            buf_append(line, STR("\\n"));
        else if (*byte < 0x20 || *byte == 0x7F)
            buf_printf(line, "\\x%02x", *byte);
        else
            buf_push(line, (char)*byte);
    }
}

static void append_field(struct buf *line, const struct log_field *field)
{
    if (line_format == LOG_FORMAT_JSON)
        json_write_key(line, field->key);
    else
        buf_printf(line, " %s=", field->key);

    if (!field->text)
        append_number(line, field->number);
    else if (line_format == LOG_FORMAT_JSON || !*field->text || strpbrk(field->text, " \"=\\"))
        json_write_string(line, str_from(field->text));
    else
        append_escaped(line, field->text);
}

void log_write_fields(enum log_level level, const char *message, const struct log_field *fields, size_t count)
{
    if (!log_is_enabled(level))
        return;
    struct buf line = {};
    if (line_format == LOG_FORMAT_JSON) {
        buf_append(&line, STR("{\"time\":\""));
        append_time(&line);
        buf_printf(&line, "\",\"level\":\"%s\",\"message\":", level_names[level]);
        json_write_string(&line, str_from(message));
    } else {
        append_time(&line);
        buf_printf(&line, " %s: ", level_names[level]);
        append_escaped(&line, message);
    }
    for (size_t i = 0; i < count; i++)
        append_field(&line, &fields[i]);
    buf_append(&line, line_format == LOG_FORMAT_JSON ? STR("}\n") : STR("\n"));
    log_sink_write(buf_str(&line));
    buf_deinit(&line);
}

void log_write(enum log_level level, const char *format, ...)
{
    if (!log_is_enabled(level))
        return;
    struct buf message = {};
    va_list arguments;
    va_start(arguments, format);
    buf_vprintf(&message, format, arguments);
    va_end(arguments);
    log_write_fields(level, message.data, nullptr, 0);
    buf_deinit(&message);
}
