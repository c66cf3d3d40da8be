/* Options in layers: defaults, the file, variables, flags. A later layer replaces a list; it does not append
 * to it. */
#include "config/table.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "config/layer.h"

static bool store_default_value(const struct option_row *row, void *values, struct error *error)
{
    return !row->default_value ||
           option_row_store_value(row, false, str_from(row->default_value), values, error);
}

static bool validate_row(const struct option_row *row, void *values, struct error *error)
{
    return !row->validate || row->validate(values, error);
}

static void visit_rows(const struct option_table *table,
                       bool (*visit)(const struct option_row *row, void *values, struct error *error),
                       void *values, struct option_report *report)
{
    for (const struct option_row *row = table->rows; row < table->rows + table->row_count; row++) {
        struct error error;
        if (!visit(row, values, &error)) {
            error_wrap(&error, "--%s", row->name);
            option_report_add_error(report, &error);
        }
    }
}

enum option_parse_status options_parse(const struct option_table *table, char *const *arguments,
                                       char *const *environment, void *values, struct option_report *report)
{
    for (char *const *argument = arguments; *argument; argument++)
        if (strcmp(*argument, "--help") == 0 || strcmp(*argument, "-h") == 0 ||
            str_starts_with(str_from(*argument), STR("--help=")))
            return OPTIONS_HELP;
    visit_rows(table, store_default_value, values, report);

    struct option_layer layer;
    struct str config = option_find_config_flag(arguments);
    if (!config.data)
        config = option_find_config_variable(table, environment);
    if (config.data) {
        char *path = str_copy(config);
        option_layer_init(&layer, table, values, report);
        option_layer_read_file(&layer, path);
        option_layer_finish(&layer);
        free(path);
    }
    option_layer_init(&layer, table, values, report);
    option_layer_read_variables(&layer, environment);
    option_layer_finish(&layer);
    option_layer_init(&layer, table, values, report);
    option_layer_read_flags(&layer, arguments);
    option_layer_finish(&layer);

    option_read_fallback_variables(table, environment, values, report);
    visit_rows(table, validate_row, values, report);
    return report->errors.size ? OPTIONS_INVALID : OPTIONS_OK;
}

void options_deinit(const struct option_table *table, void *values)
{
    for (size_t i = 0; i < table->row_count; i++)
        option_row_clear_value(&table->rows[i], values);
}

void option_report_log_ignored_flags(const struct option_report *report)
{
    struct str flags = str_trim(buf_str(&report->ignored_flags));
    if (flags.size)
        log_info("ignoring vLLM flags that have no effect here: %.*s", STR_ARG(flags));
}

void option_report_deinit(struct option_report *report)
{
    buf_deinit(&report->errors);
    buf_deinit(&report->ignored_flags);
}
