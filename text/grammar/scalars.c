/* Each keyword gives an automaton, and they are intersected. */
#include "text/grammar/scalars.h"

#include "base/utf8.h"
#include "text/grammar/formats.h"
#include "text/grammar/number.h"

#include <stdlib.h>

static const struct dfa *build_enum_string_dfa(struct schemas *schemas, const struct u32_list *ids)
{
    struct enum_values enumerated = case_get_enum_values(schemas, ids, TYPE_STRING);
    if (!enumerated.is_restricted)
        return dfa_build_length_range(schemas->workspace, 0, DFA_NONE);
    struct str *words = memory_alloc(enumerated.count, sizeof *words);
    for (size_t i = 0; i < enumerated.count; i++)
        words[i] = enumerated.values[i]->string;
    const struct dfa *dfa = dfa_build_word_set(schemas->workspace, words, enumerated.count);
    free(words);
    free(enumerated.values);
    return dfa;
}

/* Zod emits its own definition of a format as a pattern beside it. So a pattern overrides a format that is
 * unknown or that contradicts it. */
static void apply_format(struct schemas *schemas, const struct schema *schema, struct language *language)
{
    struct str name = schema->keywords[KEY_FORMAT]->string;
    const struct string_format *format = string_format_find(name);
    if (!format && !schema->keywords[KEY_PATTERN] && !schema_is_lenient(schema)) {
        workspace_fail(schemas->workspace, "\"%.*s\" cannot be enforced; give a pattern with it",
                       STR_ARG(utf8_truncate(name, 100)));
        schemas_set_error(schemas, schema, KEY_FORMAT, nullptr);
    }
    if (!format)
        return;
    const struct dfa *format_dfa =
        schemas_compile_pattern(schemas, schema, KEY_FORMAT, str_from(format->pattern));
    const struct dfa *intersection =
        dfa_combine(schemas->workspace, language->dfa, format_dfa, DFA_INTERSECTION);
    if (intersection->state_count || !schema->keywords[KEY_PATTERN])
        language->dfa = intersection;
    if (format->max_length && format->max_length < language->max_length)
        language->max_length = format->max_length;
}

struct language scalars_build_string_language(struct schemas *schemas, const struct u32_list *ids)
{
    struct language language = {.dfa = build_enum_string_dfa(schemas, ids)};
    case_get_count_limits(schemas, ids, KEY_MIN_LENGTH, &language.min_length, &language.max_length);
    for (size_t i = 0; i < ids->count; i++) {
        const struct schema *schema = case_get_schema(schemas, ids, i);
        if (schema->keywords[KEY_PATTERN])
            language.dfa = dfa_combine(
                schemas->workspace, language.dfa,
                schemas_compile_pattern(schemas, schema, KEY_PATTERN, schema->keywords[KEY_PATTERN]->string),
                DFA_INTERSECTION);
        if (schema->keywords[KEY_FORMAT])
            apply_format(schemas, schema, &language);
    }
    return language;
}

const struct dfa *scalars_build_name_dfa(struct schemas *schemas, const struct u32_list *constraints)
{
    struct workspace *workspace = schemas->workspace;
    struct cases cases = cases_expand(schemas, constraints);
    const struct dfa *names = dfa_build_word_set(workspace, nullptr, 0);
    for (size_t i = 0; i < cases.count; i++) {
        if (!(case_get_types(schemas, &cases.items[i]) & TYPE_STRING))
            continue;
        struct language language = scalars_build_string_language(schemas, &cases.items[i]);
        const struct dfa *lengths =
            dfa_build_length_range(workspace, language.min_length, language.max_length);
        names = dfa_combine(workspace, dfa_combine(workspace, language.dfa, lengths, DFA_INTERSECTION), names,
                            DFA_UNION);
    }
    cases_deinit(&cases);
    return names;
}

const struct dfa *scalars_build_number_dfa(struct schemas *schemas, const struct u32_list *ids, bool integer)
{
    enum { RULE_COUNT = NUMBER_MULTIPLE_OF + 1 };
    struct number_limit *limits = memory_alloc(ids->count * RULE_COUNT, sizeof *limits);
    size_t count = 0;
    for (size_t i = 0; i < ids->count; i++) {
        const struct json *const *at = &case_get_schema(schemas, ids, i)->keywords[KEY_MINIMUM];
        for (enum number_rule rule = 0; rule <= NUMBER_MULTIPLE_OF; rule++) {
            /* In draft 4, exclusiveMinimum is a flag on minimum. */
            const struct json *value = json_is_true(at[rule]) ? at[rule - 1] : at[rule];
            if (json_is_number(value))
                limits[count++] = (struct number_limit){rule, value};
        }
    }
    bool failed_before = schemas->workspace->failed;
    const struct dfa *dfa = number_build_dfa(schemas->workspace, integer, limits, count);
    const struct schema *multiple_of_schema = case_find_keyword(schemas, ids, KEY_MULTIPLE_OF);
    if (multiple_of_schema && !failed_before)
        schemas_set_error(schemas, multiple_of_schema, KEY_MULTIPLE_OF, nullptr);
    free(limits);
    return dfa;
}

static bool has_number_limits(const struct schemas *schemas, const struct u32_list *ids)
{
    for (enum keyword keyword = KEY_MINIMUM; keyword <= KEY_MULTIPLE_OF; keyword++)
        if (case_find_keyword(schemas, ids, keyword))
            return true;
    return false;
}

const struct dfa *scalars_build_enum_dfa(struct schemas *schemas, const struct u32_list *ids, unsigned types)
{
    struct enum_values enumerated =
        case_get_enum_values(schemas, ids, types & (TYPE_NULL | TYPE_BOOLEAN | TYPE_NUMBER));
    const struct dfa *numbers =
        has_number_limits(schemas, ids) ? scalars_build_number_dfa(schemas, ids, false) : nullptr;
    struct buf text = {};
    size_t count = 0;
    for (size_t i = 0; i < enumerated.count && workspace_charge(schemas->workspace, 100); i++) {
        size_t start = text.size;
        bool checked = numbers && json_is_number(enumerated.values[i]);
        if (checked)
            number_write_decimal(&text, enumerated.values[i]);
        else
            json_write(&text, enumerated.values[i]);
        workspace_charge(schemas->workspace, text.size - start);
        if (checked && !dfa_is_match(numbers, str_slice(buf_str(&text), start, text.size))) {
            buf_truncate(&text, start);
        } else {
            buf_push(&text, ' ');
            count++;
        }
    }
    struct str *words = memory_alloc(count, sizeof *words), rest = buf_str(&text);
    for (size_t i = 0; i < count; i++)
        words[i] = str_split(&rest, ' ');
    const struct dfa *dfa = dfa_build_word_set(schemas->workspace, words, count);
    free(words);
    buf_deinit(&text);
    free(enumerated.values);
    return dfa;
}
