#include "config/vllm.h"

#include <string.h>

#include "base/json.h"
#include "config/row.h"

const struct vllm_flag *vllm_find_flag(const struct vllm_table *table, const char *name)
{
    for (size_t i = 0; table && i < table->flag_count; i++) {
        const struct vllm_flag *flag = &table->flags[i];
        if (flag->name && (strcmp(flag->name, name) == 0 || (flag->alias && strcmp(flag->alias, name) == 0)))
            return flag;
    }
    return nullptr;
}

const struct vllm_flag *vllm_find_abbreviated_flag(const struct vllm_table *table, const char *prefix)
{
    const struct vllm_flag *match = nullptr;
    size_t prefix_size = strlen(prefix);
    for (size_t i = 0; table && i < table->flag_count; i++) {
        const struct vllm_flag *flag = &table->flags[i];
        if (!flag->name || strncmp(flag->name, prefix, prefix_size) != 0 || flag->name[prefix_size] != '-')
            continue;
        if (match)
            return nullptr;
        match = flag;
    }
    return match;
}

const struct vllm_flag *vllm_get_group(const struct vllm_flag *flag)
{
    while (flag->name)
        flag--;
    return flag;
}

static bool is_listed_as_neutral(const struct vllm_flag *flag, struct str text)
{
    return option_find_choice(flag->neutral, text) >= 0;
}

static bool is_neutral_json(const struct vllm_flag *flag, const struct json *value)
{
    if (json_is_number(value)) { /* 0.0 equals 0 */
        struct buf text = {};
        buf_printf(&text, "%.15g", value->number);
        bool is_neutral = flag->arity != OPTION_ARITY_JSON && is_listed_as_neutral(flag, buf_str(&text));
        buf_deinit(&text);
        return is_neutral;
    }
    bool is_neutral = value->type == JSON_ARRAY || value->type == JSON_OBJECT;
    for (uint32_t i = 0; is_neutral && i < value->count; i++) {
        if (value->type == JSON_ARRAY) {
            is_neutral = is_listed_as_neutral(flag, json_get_string(&value->items[i]));
            continue;
        }
        const struct json *member = &value->members[i].value;
        is_neutral = member->type == JSON_NULL || (member->type == JSON_BOOL && !member->boolean) ||
                     is_listed_as_neutral(flag, value->members[i].key);
    }
    return is_neutral;
}

bool vllm_is_neutral_value(const struct vllm_flag *flag, struct str value)
{
    value = str_trim(value);
    if (flag->arity != OPTION_ARITY_JSON && is_listed_as_neutral(flag, value))
        return true;
    if (vllm_get_group(flag)->support == VLLM_HONOURED)
        return false;
    if (!value.size || option_find_choice("none|null|false", value) >= 0)
        return true;
    struct error error;
    struct json *json = json_parse(value, nullptr, &error);
    bool is_neutral = json && is_neutral_json(flag, json);
    json_free(json);
    return is_neutral;
}

static void write_flag(const struct vllm_flag *flag, struct buf *out)
{
    buf_printf(out, "`--%s`", flag->name);
    if (flag->alias)
        buf_printf(out, "/`-%s`", strcmp(flag->alias, "o") == 0 ? "O" : flag->alias);
    if (flag->maps_to)
        buf_printf(out, " (as `--%s`)", flag->maps_to);
    if (!flag->neutral)
        return;
    buf_append(out, flag->arity == OPTION_ARITY_JSON ? STR(" (ignored keys: ") : STR(" (ignored: "));
    for (struct str rest = str_from(flag->neutral); rest.size;) {
        struct str value = str_split(&rest, '|');
        buf_printf(out, "`%.*s`%s", STR_ARG(value), rest.size ? ", " : ")");
    }
}

void vllm_write_markdown(const struct vllm_table *table, struct buf *out)
{
    static const char *const titles[] = {
        [VLLM_HONOURED] = "Honoured", [VLLM_IGNORED] = "Meaningless here", [VLLM_REFUSED] = "Refused"};
    buf_printf(out, "## `%s`\n\nEvery flag of vLLM %s, and some of earlier releases.\n", table->command,
               table->version);
    const struct vllm_flag *group = nullptr, *end = table->flags + table->flag_count;
    for (const struct vllm_flag *flag = table->flags; flag < end; flag++) {
        if (flag->name) {
            write_flag(flag, out);
            buf_append(out, flag + 1 < end && flag[1].name ? STR(", ") : STR(" |\n"));
            continue;
        }
        if (!group || group->support != flag->support)
            buf_printf(out, "\n### %s\n\n| Note | Flags |\n|---|---|\n", titles[flag->support]);
        group = flag;
        buf_printf(out, "| %s | ", group->reason);
    }
}
