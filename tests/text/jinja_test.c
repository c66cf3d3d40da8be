/* The language's edge cases, and its limits. tests/reference compares all of it with Jinja2. */
#include "tests/text/template_support.h"
#include "text/jinja/syntax.h"

#include <criterion/criterion.h>
#include <string.h>

struct rendering {
    struct str source;
    struct buf output;
};

static void render_source(struct jinja *run, void *context)
{
    struct rendering *rendering = context;
    struct value variables[] = {value_make_string(STR("given")), value_make_string(STR("G"))};
    const struct jinja_node *statements = jinja_parse(run, rendering->source);
    buf_append(&rendering->output, jinja_render(run, statements, (struct jinja_list){variables, 2}));
}

/* `expected` is the output if it `succeeds`, else a part of the error. */
static void check_render(const char *source, bool succeeds, const char *expected)
{
    struct error error;
    struct jinja run = {};
    struct rendering rendering = {.source = str_from(source)};
    bool rendered = jinja_try(&run, render_source, &rendering, &error);
    const char *result = rendered ? buf_str(&rendering.output).data : error.message;
    cr_expect(rendered == succeeds &&
                  (succeeds ? strcmp(result, expected) == 0 : strstr(result, expected) != nullptr),
              "%.200s gives %.200s", source, result);
    jinja_deinit(&run);
    buf_deinit(&rendering.output);
}

Test(jinja, renders_as_jinja2_does)
{
    static const char *const cases[][2] = {
        {"  {% if 1 %}\n a\n  {%+ endif +%}\n{{ 1 -}} \n b {#- c #}\r\n\n", " a\n  \n1b"},
        {"{% raw %}{{ a }}{% endraw %}{{ '}}' '\\u00e9\\q' }}", "{{ a }}}}é\\q"},
        {"{{ -7 // 2, -7 % 3, 7 / 2, 2 ** 3 ** 2, 1 ~ 2 * 2, 1 < 2 < 2 }}", "(-4, 2, 3.5, 64, '14', False)"},
        {"{{ [none, true, 1.0, 1e-5, \"it's\", {'a': (1,)}] }}",
         "[None, True, 1.0, 1e-05, \"it's\", {'a': (1,)}]"},
        {"{{ {'é': [1.0, none], 2: '<'}|tojson }}", "{\"é\": [1.0, null], \"2\": \"<\"}"},
        {"{{ {'b': [], 'a': ['🙂']}|tojson(true, 1, sort_keys=true) }}",
         "{\n \"a\": [\n  \"\\ud83d\\ude42\"\n ],\n \"b\": []\n}"},
        {"{{ 'añb🙂'[::-1] }} {{ 'añb'[1] }} {{ 'añb'|length }}", "🙂bña ñ 3"},
        {"{{ 'ßé'|upper }} [{{ '\u3000a\u00a0'|trim }}]", "SSÉ [a]"},
        {"{{ ' a  b '.split(), 'a,b,c'.rsplit(',', 1), 'abcd'.center(3), 'a\tb'.expandtabs(3) }}",
         "(['a', 'b'], ['a,b', 'c'], 'abcd', 'a  b')"},
        {"{{ '%5.1f|%s' % (2.25, none) }} {{ '{:>4}|{a!r}'.format(1, a='x') }}", "  2.2|None    1|'x'"},
        {"{{ nothing }}{{ nothing|length }}{{ nothing is iterable }}{{ 1 if false }}{{ {}.a|d('d') }}",
         "0Trued"},
        {"{% set a = 1 %}{% for i in 'xy' %}{{ a }}{% set a = i %}{% endfor %}{{ a }}", "111"},
        {"{% set ns = namespace(n=0) %}{% for i in range(9) if ns.n < 3 %}{% set ns.n = i + 1 %}{% endfor "
         "%}{{ ns.n }}",
         "3"},
        {"{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}{% break %}{% endif %}"
         "{{ loop.previtem }}{% endfor %}",
         "13"},
        {"{% macro m(a, b=a) %}{{ caller(a + b) }}{% endmacro %}{% call(c) m(2) %}{{ c }}{% endcall %}", "4"},
        {"{% for i in 'x' %}[{{ given }}]{% endfor %}{% set given = 1 %}", "[]"},
        {"{% for i in 'x' %}[{{ given }}]{% endfor %}{% set given = given %}", "[G]"},
        {"{% set g = [0, 1]|select %}{{ g|list, g|list, not g }}", "([1], [], False)"},
        {"{{ [{'a': 'b'}, {'a': 'A'}, {}]|selectattr('a')|sort(attribute='a')|map(attribute='a')|join }}",
         "Ab"},
        {"{{ 'a well-known fact'|wordwrap(7) }} {{ {'b': 1, 'a': 2}|pprint }}",
         "a well-\nknown\nfact {'a': 2, 'b': 1}"},
        {"{% if false %}{{ 1|unheard_of }}{% endif %}", ""},
        {"{% set ns = namespace(v=[1, 2]) %}{% for i in 'ab' %}{{ ns.v.append(i) }}{% endfor %}"
         "{{ ns.v.pop(0), ns.v.pop(), ns.v.pop(-2), ns.v }}",
         "NoneNone(1, 'b', 2, ['a'])"},
        {"{{ [{'a': 1}]|map(attribute='a')|tojson }}", "[1]"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_render(cases[i][0], true, cases[i][1]);
}

Test(jinja, errors_give_the_line_and_the_cause)
{
    static const char *const cases[][2] = {
        {"\n{{ a.b }}", "line 2: 'a' is undefined"},
        {"\n\n{{ 'a' + 1 }}", "line 3: str + int"},
        {"{{ 1|unheard_of }}", "line 1: there is no filter or test named 'unheard_of'"},
        {"{% include 'other' %}", "unknown tag 'include'"},
        {"{% if 1 %}\n", "expected 'endif'"},
        {"{{ 'a }}", "a string is not closed"},
        {"{{ [].append(1) }}", "'append' is undefined"},
        {"{{ {'v': []}.v.append(1) }}", "'append' is undefined"},
        {"{{ namespace(v=[]).v.pop() }}", "out of range"},
        {"{{ 2 ** 64 }}", "64-bit"},
        {"{{ 1 // 0 }}", "division by zero"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_render(cases[i][0], false, cases[i][1]);
}

#define REPEATED(body) "{% set r = range(100000) %}{% for i in r %}" body "{% endfor %}"
#define ACCUMULATED(start, next) "{% set ns = namespace(v=" start ") %}" REPEATED("{% set ns.v = " next " %}")

Test(jinja, steps_are_bounded)
{
    check_render(REPEATED("{% for j in r %}{% endfor %}"), false, "steps");
    check_render("{% set s = 'a' * 1000000 %}" REPEATED("{{ 'b' in s }}"), false, "steps");
    check_render("{% set s = 'a' * 1000000 %}" REPEATED("{{ s|length }}"), false, "steps");
}

Test(jinja, searching_many_scopes_costs_steps)
{
    struct buf source = {};
    for (int level = 0; level < 700; level++)
        buf_append(&source, STR("{% with %}"));
    buf_printf(&source, "%s", REPEATED("{{ a }}{{ b }}"));
    for (int level = 0; level < 700; level++)
        buf_append(&source, STR("{% endwith %}"));
    check_render(source.data, false, "steps");
    buf_deinit(&source);
}

Test(jinja, output_and_memory_are_bounded)
{
    check_render(REPEATED("{{ 'a' * 200 }}"), false, "limit");
    check_render("{{ 'a' * 9999999999999 }}", false, "longer than the limit of 16 MiB");
    check_render("{{ '%999999999999d' % 1 }}", false, "longer than the limit");
    check_render("{{ range(9999999999) }}", false, "range is longer");
    check_render(ACCUMULATED("'a'", "ns.v ~ ns.v"), false, "MiB of memory");
    check_render(ACCUMULATED("[1]", "ns.v + ns.v"), false, "MiB of memory");
}

Test(jinja, repeated_concatenation_takes_linear_memory)
{
    check_render(ACCUMULATED("''", "ns.v + 'a piece of text'") "{{ ns.v|length }}", true, "1500000");
}

Test(jinja, recursion_is_bounded)
{
    check_render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", false, "deeper");
    check_render("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", false, "deeper");
    check_render("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}", false, "deeper");
    check_render(ACCUMULATED("[]", "[ns.v]") "{{ ns.v }}", false, "deeper");
    check_render(ACCUMULATED("[]", "[ns.v]") "{{ ns.v|tojson }}", false, "deeper");
    check_render(ACCUMULATED("[]", "[ns.v]") "{{ ns.v|pprint }}", false, "deeper");
    check_render(ACCUMULATED("[]", "[ns.v]") "{{ ns.v == [ns.v] }}", false, "deeper");
}

Test(jinja, nesting_in_the_source_is_bounded)
{
    static const char *const cases[][3] = {
        {"{{ ", "(", " }}"},    {"{{ ", "-", "1 }}"},    {"{{ ", "not ", "1 }}"},
        {"{{ 1", "+1", " }}"},  {"{{ a", "|d", " }}"},   {"{{ ", "1 if 0 else ", "1 }}"},
        {"", "{% if 1 %}", ""}, {"{% set ", "(", " %}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct buf source = {};
        buf_append(&source, str_from(cases[i][0]));
        for (int level = 0; level < 20000; level++)
            buf_append(&source, str_from(cases[i][1]));
        buf_append(&source, str_from(cases[i][2]));
        check_render(source.data, false, strcmp(cases[i][1], "(") ? "deeper" : "line 1");
        buf_deinit(&source);
    }
}
