/* Templates control reasoning with a switch, a level or both, each under one of a few names. */
#include "text/template/reasoning.h"

#include "base/json.h"
#include "text/jinja/provenance.h"
#include "text/template/compiled_template.h"
#include "text/template/probe.h"

#include <stdio.h>

enum level { LEVEL_NONE, LEVEL_MINIMAL, LEVEL_LOW, LEVEL_MEDIUM, LEVEL_HIGH };
enum { SWITCH_ENABLE_THINKING, SWITCH_THINKING, SWITCH_BUDGET, MAX_KWARGS_BYTES = 128 };

static const char *const LEVELS[REASONING_LEVEL_COUNT] = {"none", "minimal", "low", "medium",
                                                          "high", "xhigh",   "max"};
/* The last is a token count, for which 0 means off. */
static const char *const SWITCHES[REASONING_SWITCH_COUNT] = {"enable_thinking", "thinking",
                                                             "thinking_budget"};

static struct probe make_probe(const char *kwargs)
{
    return (struct probe){.messages = PROBE_MESSAGE("user", "?"), .kwargs = kwargs};
}

static bool render_level(const struct compiled_template *compiled, const char *level, struct buf *prompt)
{
    char kwargs[MAX_KWARGS_BYTES];
    (void)snprintf(kwargs, sizeof kwargs, "{\"enable_thinking\": true, \"thinking\": %s, \"%s\": \"%s\"}",
                   compiled->reasoning.has_switch[SWITCH_THINKING] ? "true" : "null",
                   compiled->reasoning.level_variable, level);
    return probe_render(compiled, make_probe(kwargs), prompt);
}

/* A template has the levels that it quotes and accepts. It also has those of low, medium and high that give a
 * prompt unlike any of these: it prints the variable (gpt-oss), or has an `else` branch (DeepSeek-V4). */
static void detect_levels(struct compiled_template *compiled)
{
    const char **levels = compiled->reasoning.levels;
    struct buf prompts[REASONING_LEVEL_COUNT] = {};
    bool is_accepted[REASONING_LEVEL_COUNT], is_quoted[REASONING_LEVEL_COUNT];
    for (int i = 0; i < REASONING_LEVEL_COUNT; i++) {
        const char *name =
            i == LEVEL_NONE && compiled_template_quotes(compiled, STR("no_think")) ? "no_think" : LEVELS[i];
        is_accepted[i] = render_level(compiled, name, &prompts[i]);
        is_quoted[i] = is_accepted[i] && compiled_template_quotes(compiled, str_from(name));
        levels[i] = is_quoted[i] ? name : nullptr;
    }
    for (int i = LEVEL_LOW; i <= LEVEL_HIGH; i++) {
        bool is_distinct = is_accepted[i];
        for (int other = 0; other < REASONING_LEVEL_COUNT; other++)
            is_distinct &= !is_quoted[other] || !str_equal(buf_str(&prompts[i]), buf_str(&prompts[other]));
        if (is_distinct)
            levels[i] = LEVELS[i];
    }
    for (int i = 0; i < REASONING_LEVEL_COUNT; i++)
        buf_deinit(&prompts[i]);
}

void reasoning_detect(struct compiled_template *compiled)
{
    struct reasoning_controls *controls = &compiled->reasoning;
    /* The other two names are probed, as templates also use them for local variables. */
    controls->has_switch[SWITCH_ENABLE_THINKING] = str_find(compiled->source, STR("enable_thinking")) >= 0;
    controls->has_switch[SWITCH_THINKING] =
        probe_are_distinct(compiled, make_probe("{\"thinking\": true}"), make_probe("{\"thinking\": false}"));
    controls->has_switch[SWITCH_BUDGET] = probe_are_distinct(compiled, make_probe("{\"thinking_budget\": 0}"),
                                                             make_probe("{\"thinking_budget\": -1}"));
    bool reads_effort = str_find(compiled->source, STR("reasoning_effort")) >= 0;
    bool reads_strength = str_find(compiled->source, STR("reasoning_strength")) >= 0;
    controls->level_variable = reads_strength && !reads_effort ? "reasoning_strength" : "reasoning_effort";
    if (reads_effort || reads_strength)
        detect_levels(compiled);
}

/* The higher of two equally near levels. Only `none` itself gives the level that disables reasoning. */
static const char *find_nearest_level(const struct reasoning_controls *controls, int level)
{
    for (int distance = 0; distance < REASONING_LEVEL_COUNT; distance++) {
        if (level + distance < REASONING_LEVEL_COUNT && controls->levels[level + distance])
            return controls->levels[level + distance];
        if (level - distance > LEVEL_NONE && controls->levels[level - distance])
            return controls->levels[level - distance];
    }
    return LEVELS[level];
}

/* The value of a switch that `kwargs` set, or nullptr. */
static const struct json *find_requested_switch(const struct reasoning_controls *controls,
                                                const struct json *kwargs)
{
    for (int i = 0; i < REASONING_SWITCH_COUNT; i++)
        if (controls->has_switch[i] && json_get(kwargs, SWITCHES[i]))
            return json_get(kwargs, SWITCHES[i]);
    return nullptr;
}

static void define_switches(struct jinja *run, const struct reasoning_controls *controls, bool is_enabled,
                            struct values *context)
{
    for (int i = 0; i < REASONING_SWITCH_COUNT; i++)
        if (controls->has_switch[i] && (i != SWITCH_BUDGET || !is_enabled))
            values_set_named(run, context, SWITCHES[i],
                             i == SWITCH_BUDGET ? value_make_int(0) : value_make_bool(is_enabled));
}

/* A name that is not in LEVELS is passed through. */
static void define_level(struct jinja *run, const struct reasoning_controls *controls, struct str effort,
                         struct values *context)
{
    int level = 0;
    while (level < REASONING_LEVEL_COUNT && !str_is(effort, LEVELS[level]))
        level++;
    if (level < REASONING_LEVEL_COUNT)
        effort = provenance_mark_trusted(run, str_from(find_nearest_level(controls, level)));
    values_set_named(run, context, controls->level_variable, value_make_string(effort));
}

void reasoning_define_variables(struct jinja *run, const struct reasoning_controls *controls,
                                const struct template_request *request, struct values *context)
{
    struct str effort = request->thinking_mode == THINKING_DISABLED
                            ? str_from(LEVELS[LEVEL_NONE])
                            : json_get_string(request->reasoning_effort);
    const struct json *requested_switch = find_requested_switch(controls, request->kwargs);
    bool is_forced_on = request->thinking_mode == THINKING_ENABLED || json_is_true(requested_switch);
    if (is_forced_on && str_is(effort, LEVELS[LEVEL_NONE]))
        effort = str_from(LEVELS[LEVEL_MINIMAL]);
    if (!requested_switch && (is_forced_on || effort.size > 0))
        define_switches(run, controls, !str_is(effort, LEVELS[LEVEL_NONE]), context);
    if (effort.size > 0)
        define_level(run, controls, effort, context);
}
