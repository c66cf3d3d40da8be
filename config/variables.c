/* Environment variables: the table's prefix and an option's name in capitals. */
#include "base/log.h"
#include "config/layer.h"

struct variable {
    struct str name, option, value; /* `option` is the name without the table's prefix */
};

/* False for another program's variable. */
static bool split_variable(const struct option_table *table, const char *entry, struct variable *variable)
{
    struct str rest = str_from(entry), prefix = str_from(table->variable_prefix);
    variable->name = str_split(&rest, '=');
    variable->value = str_trim(rest);
    if (!str_starts_with(variable->name, prefix))
        return false;
    variable->option = str_slice(variable->name, prefix.size, variable->name.size);
    return true;
}

/* Kubernetes describes a Service named tokamak in variables such as TOKAMAK_PORT=tcp://10.0.0.1:8000. */
static bool has_option_value(const struct variable *variable)
{
    return variable->value.size && !str_starts_with(variable->value, STR("tcp://"));
}

static bool read_variable(struct option_layer *layer, const struct option_target *target, struct str value,
                          struct error *error)
{
    if (target->arity != OPTION_ARITY_MANY || str_starts_with(value, STR("[")))
        return option_layer_assign(layer, target, value, error);
    do {
        if (!option_layer_assign(layer, target, str_split(&value, ','), error))
            return false;
    } while (value.size);
    return true;
}

static void report_variable_error(struct option_report *report, struct str name, struct error *error)
{
    error_wrap(error, "%.*s", STR_ARG(name));
    option_report_add_error(report, error);
}

void option_layer_read_variables(struct option_layer *layer, char *const *environment)
{
    for (; *environment; environment++) {
        struct variable variable;
        struct option_target target;
        struct error error;
        if (split_variable(layer->table, *environment, &variable) &&
            option_find_target(layer->table, variable.option, false, &target) &&
            (has_option_value(&variable) || option_row_requires_value(target.row)) &&
            !read_variable(layer, &target, variable.value, &error))
            report_variable_error(layer->report, variable.name, &error);
    }
}

void option_read_fallback_variables(const struct option_table *table, char *const *environment, void *values,
                                    struct option_report *report)
{
    for (const struct option_row *row = table->rows; row < table->rows + table->row_count; row++) {
        for (char *const *entry = environment; row->fallback_variable && *entry; entry++) {
            struct option_list *list = option_row_get_member(row, values);
            struct str value = str_from(*entry), name = str_split(&value, '=');
            struct error error;
            if (!list->count && str_is(name, row->fallback_variable) &&
                !option_row_append_item(row, value, list, &error))
                report_variable_error(report, name, &error);
        }
    }
}

struct str option_find_config_variable(const struct option_table *table, char *const *environment)
{
    struct str path = {};
    for (struct variable variable; *environment; environment++)
        if (split_variable(table, *environment, &variable) && has_option_value(&variable) &&
            str_is(variable.option, "CONFIG"))
            path = variable.value;
    return path;
}

static bool has_reserved_prefix(struct str option)
{
    static const char *const prefixes[] = {"BENCH_", "CHAT_",    "PULL_", "TEST_",
                                           "BINARY", "SERVICE_", "PORT_"};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (str_starts_with(option, str_from(prefixes[i])))
            return true;
    return false;
}

void options_warn_unknown_variables(const struct option_table *table, char *const *environment)
{
    for (; *environment; environment++) {
        struct variable variable;
        struct option_target target;
        if (!split_variable(table, *environment, &variable) || !has_option_value(&variable) ||
            option_find_target(table, variable.option, false, &target) || str_is(variable.option, "CONFIG"))
            continue;
        bool is_negated;
        const char *name = option_suggest_name(table, variable.option, &is_negated);
        const struct option_row *row = name ? option_row_find(table, str_from(name)) : nullptr;
        if (row) {
            struct buf suggestion = {};
            option_row_write_variable_name(table, row, &suggestion);
            log_warning("ignoring the unknown variable %.*s; did you mean %s?", STR_ARG(variable.name),
                        suggestion.data);
            buf_deinit(&suggestion);
        } else if (!has_reserved_prefix(variable.option)) {
            log_warning("ignoring the unknown variable %.*s", STR_ARG(variable.name));
        }
    }
}
