/* What the sections of tokenizer.json have in common. The JSON parser's depth limit bounds the recursion. */
#include "text/tokenizer/component.h"

#include "base/utf8.h"

bool component_flatten(const struct json *section, const char *sequence_key, struct component_list *list,
                       struct error *error)
{
    if (!section)
        return true;
    if (!json_is(json_get(section, "type"), JSON_STRING))
        return error_set(error, "must be an object with a \"type\"");
    if (!component_has_type(section, "Sequence")) {
        if (list->count == COMPONENT_MAX)
            return error_set(error, "has more than %d components", COMPONENT_MAX);
        list->items[list->count++] = section;
        return true;
    }
    const struct json *children = json_get(section, sequence_key);
    if (!json_is(children, JSON_ARRAY))
        return error_set(error, "a Sequence needs the array \"%s\"", sequence_key);
    for (uint32_t i = 0; i < children->count; i++)
        if (!component_flatten(&children->items[i], sequence_key, list, error))
            return false;
    return true;
}

bool component_has_type(const struct json *component, const char *type)
{
    return json_equals_string(json_get(component, "type"), type);
}

const char *component_get_type(const struct json *component)
{
    const struct json *type = json_get(component, "type");
    return json_is(type, JSON_STRING) ? type->string.data : "";
}

bool component_get_flag(const struct json *component, const char *key, bool default_value)
{
    const struct json *flag = json_get(component, key);
    return flag ? json_is_true(flag) : default_value;
}

bool component_parse_metaspace(const struct json *component, struct str *replacement,
                               enum metaspace_prefix *prefix, struct error *error)
{
    *replacement = json_get_string(json_get(component, "replacement"));
    if (utf8_count_chars(*replacement) != 1)
        return error_set(error, "\"replacement\" must be one character");
    const struct json *scheme = json_get(component, "prepend_scheme");
    if (json_equals_string(scheme, "never") || !component_get_flag(component, "add_prefix_space", true))
        *prefix = METASPACE_NEVER;
    else if (json_equals_string(scheme, "first"))
        *prefix = METASPACE_FIRST;
    else if (!scheme || json_equals_string(scheme, "always"))
        *prefix = METASPACE_ALWAYS;
    else
        return error_set(error, "\"prepend_scheme\" must be \"always\", \"first\" or \"never\"");
    return true;
}

void component_replace_all(struct str text, struct str old, struct str replacement, struct buf *out)
{
    for (ptrdiff_t offset; (offset = str_find(text, old)) >= 0;) {
        buf_append(out, (struct str){text.data, (size_t)offset});
        buf_append(out, replacement);
        text = (struct str){text.data + offset + old.size, text.size - (size_t)offset - old.size};
    }
    buf_append(out, text);
}
