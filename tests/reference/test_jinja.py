"""The Jinja engine against Jinja2 as transformers configures it: every builtin and operator on a grid of
values, and seeded random programs."""

import copy
import itertools
import json
import os
import random
import re

import pytest

from tests.reference.template_driver import assert_results_match, capture_result, run_template_driver

chat_utils = pytest.importorskip("transformers.utils.chat_template_utils")
pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")

PROGRAM_COUNT = int(os.environ.get("TOKAMAK_JINJA_PROGRAMS", "1500"))

TEXTS = [
    "",
    "a",
    " a b  c\n",
    "Hello wORLD-x it's",
    "a,b,,c",
    "12",
    "-1.5e3",
    "é ß ǆ Σ 中🙂",
    "<b>\"&'\\\0\t",
]
NUMBERS = [0, 1, -7, 12345, 0.0, 2.5, -1e-7, 1e17, True, False]
PEOPLE = [{"name": "b", "age": 2, "tags": {"x": 1}}, {"name": "A", "age": 1}, {"name": "a", "age": 2}]
COLLECTIONS = [
    [],
    [3, 1, 2, 1],
    ["b", "A", "a"],
    [[1, "x"], [0, None]],
    PEOPLE,
    {},
    {"b": 1, "A": [2], "c": 0},
]
MISSING = object()
VALUES = [*TEXTS, *NUMBERS, *COLLECTIONS, None, MISSING]

# Python prints these with their addresses.
ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def compile_template(source):
    return chat_utils._compile_jinja_template(source)


def compare_with_jinja2(cases):
    """Takes (source, variables)."""
    cases = [(source, {k: v for k, v in values.items() if v is not MISSING}) for source, values in cases]
    responses = run_template_driver([{"source": source, "variables": values} for source, values in cases])
    results = []
    for (source, values), actual in zip(cases, responses, strict=True):
        expected = capture_result(
            lambda source, values: compile_template(source).render(values), source, copy.deepcopy(values)
        )
        if not ADDRESS.search(expected.get("output", "")):
            results.append((f"{source!r} with {json.dumps(values)}", actual, expected))
    assert_results_match(results)


def make_cases(expressions, values=VALUES):
    """Wraps each expression in a list, whose repr shows the value's type."""
    return [("{{ [" + each + "] }}", {"x": value}) for each in expressions for value in values]


def make_calls(prefix, table, suffix=""):
    return [f"{prefix}{name}({arguments}){suffix}" for name, row in table.items() for arguments in row]


FILTERS = {
    "abs": [""],
    "attr": ["'b'"],
    "capitalize": [""],
    "center": ["", "8", "width=9"],
    "count": [""],
    "default": ["", "'d'", "'d', true", "boolean=true, default_value=1"],
    "dictsort": ["", "true", "reverse=true", "by='value'"],
    "escape": [""],
    "first": [""],
    "float": ["", "7"],
    "forceescape": [""],
    "format": ["", "1"],
    "groupby": ["'age'", "'name'", "'name', case_sensitive=true", "'tags.x', default=0", "0"],
    "indent": ["", "2, true", "'> ', blank=true", "first=true, width=0"],
    "int": ["", "7", "base=16"],
    "join": ["", "', '", "'|', 'name'", "attribute=0", "1"],
    "last": [""],
    "length": [""],
    "list": [""],
    "lower": [""],
    "max": ["", "true", "attribute='age'"],
    "min": ["", "true", "attribute='name'"],
    "pprint": [""],
    "replace": ["'a', 'é'", "'', '-'", "'', '-', 2", "1, 2", "' ', '', count=1"],
    "round": ["", "1", "-1", "0, 'ceil'", "1, 'floor'"],
    "safe": [""],
    "sort": ["", "true", "case_sensitive=true", "attribute='age,name'"],
    "string": [""],
    "sum": ["", "'age'", "start=[]"],
    "title": [""],
    "tojson": ["", "true", "indent=2", "indent=0", "indent='\\t'", "separators=(',', ':')", "sort_keys=true"],
    "trim": ["", "'a '"],
    "truncate": ["", "5", "9, leeway=0", "6, true, '…', 0"],
    "upper": [""],
    "urlencode": [""],
    "wordcount": [""],
    "wordwrap": ["", "4", "3, false", "6, wrapstring='|'", "12, break_on_hyphens=false"],
}
GENERATORS = {
    "batch": ["2", "3, 'f'"],
    "items": [""],
    "map": [
        "'upper'",
        "'replace', 'a', 'b'",
        "attribute='name'",
        "attribute='tags.x', default=0",
        "'tojson'",
    ],
    "reject": ["", "'odd'", "'equalto', 'a'", "'in', [1, 'a']"],
    "rejectattr": ["'tags'", "'tags', 'undefined'", "'age', '>', 1"],
    "reverse": [""],
    "select": ["", "'string'", "'ne', 1", "'none'"],
    "selectattr": ["'tags'", "'name', '==', 'a'", "'tags', 'defined'", "'0'"],
    "slice": ["2", "3, 'f'"],
    "unique": ["", "true", "attribute='age'"],
}
TESTS = [
    *["boolean", "callable", "defined", "escaped", "even", "false", "filter", "float", "integer", "iterable"],
    *[
        "lower",
        "mapping",
        "none",
        "number",
        "odd",
        "sequence",
        "string",
        "test",
        "true",
        "undefined",
        "upper",
    ],
]
STRING_METHODS = {
    **{name: [""] for name in ["capitalize", "casefold", "lower", "swapcase", "title", "upper"]},
    **{f"is{name}": [""] for name in ["alnum", "alpha", "ascii", "decimal", "digit", "lower", "numeric"]},
    **{f"is{name}": [""] for name in ["printable", "space", "title", "upper"]},
    **{name: ["", "none", "'a \\n'", "''"] for name in ["strip", "lstrip", "rstrip"]},
    **{name: ["", "','", "' ', 1", "none, 1", "maxsplit=0", "''"] for name in ["split", "rsplit"]},
    **{name: ["' '", "',,'", "''"] for name in ["partition", "rpartition"]},
    **{
        name: ["'a'", "''", "('1', 'c')", "'a', 1", "'', 40", "'b', -9, 3"]
        for name in ["startswith", "endswith"]
    },
    **{name: ["'a'", "'c'", "''"] for name in ["removeprefix", "removesuffix"]},
    **{name: ["' '", "''", "' ', 2", "'', 3, 1", "'Σ', -4"] for name in ["find", "rfind", "index", "count"]},
    **{name: ["4", "13, '*'", "-1"] for name in ["center", "ljust", "rjust"]},
    "expandtabs": ["", "3"],
    "join": ["['1', '2']", "'xyz'", "[1]", "{'k': 1}"],
    "replace": ["' ', '__'", "'', '.'", "',', '', 2"],
    "splitlines": ["", "true"],
    "zfill": ["8"],
}
OTHER_METHODS = {
    "get": ["'b'", "'z'", "'z', 1", "0"],
    "copy": [""],
    "count": ["1"],
    "index": ["1", "1, 2"],
    **{name: ["1"] for name in ["append", "pop", "update", "extend", "remove", "setdefault"]},
}
OPERATORS = [
    "+",
    "-",
    "*",
    "/",
    "//",
    "%",
    "~",
    "==",
    "!=",
    "<",
    "<=",
    ">",
    ">=",
    "in",
    "not in",
    "and",
    "or",
]


def test_filters():
    compare_with_jinja2(make_cases(make_calls("x|", FILTERS) + make_calls("x|", GENERATORS, "|list")))


def test_tests():
    compare_with_jinja2(
        make_cases([f"x is {name}" for name in [*TESTS, "divisibleby 3", "sameas none", "not in [1]"]])
    )


def test_methods():
    views = ["x.keys()", "x.values()|list", "x.items()", "x.items()|length", "'b' in x.keys()"]
    compare_with_jinja2(
        make_cases(make_calls("x.", STRING_METHODS), TEXTS)
        + make_cases(make_calls("x.", OTHER_METHODS) + views)
    )


def test_operators():
    sources = [f"{{{{ [x {operator} y] }}}}" for operator in OPERATORS]
    small = [value for value in VALUES if value != 12345]
    compare_with_jinja2([(source, {"x": x, "y": y}) for source in sources for x in small for y in small])
    compare_with_jinja2(
        [("{{ x ** y }}", {"x": x, "y": y}) for x in [0, 2, -3, 1.5, True] for y in [0, 3, -2, 2.0]]
    )
    compare_with_jinja2(
        make_cases(["-x", "+x", "not x", "1 if x", "1 if x else 2", "x|safe + '<'", "'<' ~ x|safe"])
    )


def test_subscripts():
    bounds = ["", "0", "2", "-2", "99", "-99"]
    slices = [f"x[{a}:{b}:{step}]" for a in bounds for b in bounds for step in ["", "2", "-1", "-3"]]
    compare_with_jinja2(make_cases(slices, [TEXTS[0], TEXTS[7], [3, 1, 2, 1]]))
    compare_with_jinja2(
        make_cases(["x[0]", "x[-1]", "x[9]", "x.0", "x.b", "x['b']", "x.b.c", "x[none]", "x[1:]", "x[y]"])
    )


def test_formats():
    percent = ["s", "r", "5s", "-5.2s", "d", "+05d", "x", "#o", "f", "8.2f", "e", "g"]
    braces = ["", "!r", "!s:>6", ":*^9", ":.2", ":d", ":,", ":08.3f", ":+e", ":#x", ":.1%", "0[0]", "0.b"]
    compare_with_jinja2(
        make_cases([f"'%{spec}|' % (x,)" for spec in percent] + ["'%(b)s' % x", "'%s'|format(x)"])
    )
    compare_with_jinja2(make_cases([f"'{{{spec}}}|'.format(x)" for spec in braces] + ["'{b}'.format_map(x)"]))


def test_floats_print_as_in_python():
    rng = random.Random(1)
    numbers = [rng.uniform(-9, 9) * 10.0 ** rng.randint(-25, 25) for _ in range(500)]
    compare_with_jinja2(
        [("{{ x }} {{ x|tojson }} {{ x|round(3) }}", {"x": x}) for x in [*numbers, 1e16, 5e-324, -0.0]]
    )
    compare_with_jinja2(
        make_cases(["x", "x|tojson", "x|int", "x is integer", "x|string"], [2**63, -(10**30)])
    )


def test_long_values_wrap_as_in_python():
    rng = random.Random(2)
    words = [
        "a",
        "well-known",
        "x" * 30,
        "é中",
        "\n",
        "  ",
        "--",
        "1-2",
        "it's",
        "a--b",
        "co-op-er-ate",
        "\t",
    ]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 25))) for _ in range(150)]
    compare_with_jinja2(
        make_cases(["x|wordwrap(9)", "x|wordwrap(20, false)", "x|wordwrap(7, true, none, false)"], texts)
    )

    def generate_nested_value(depth):
        if depth == 0:
            return rng.choice([*texts[:20], *NUMBERS, *TEXTS])
        items = [generate_nested_value(rng.randrange(depth)) for _ in range(rng.randint(0, 5))]
        return items if rng.random() < 0.5 else {rng.choice(words): item for item in items}

    compare_with_jinja2(
        make_cases(
            ["x|pprint", "x|tojson(indent=1)"], [generate_nested_value(rng.randint(0, 4)) for _ in range(200)]
        )
    )


SNIPPETS = [
    "{{ 1 + 2 * 3 ** 2 ** 2 }} {{ -2 ** 2 }} {{ 1 ~ 2 + 3 ~ 4 }} {{ -1|abs }} {{ not 1 in [2] }}",
    "{{ 1 < 2 < 3 }} {{ 1, 2 }} {{ (1,) }} {{ () }} {{ [1,] }} {{ {'a': {'b': 1},} }} {{ 'a' 'b' }}",
    "{{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1_000 }} {{ 1e3 }} {{ 1.5E-2 }} {{ [[1, 2]].0.1 }}",
    r"""{{ '\x41\u00e9\U0001F642\101\q\'' }} {{ "}}" }} {{ '%}' }} {{ 'é\n' }}""",
    "{% raw %} {{ a }} {% endraw %}|{%- raw -%} b {%- endraw -%} |\n  {% raw %}\nc\n  {% endraw %}\nd",
    "a\r\nb\rc\n\n",
    "{% set a, b = 1, 2 %}{% set (c, d), e = 'xy', 3 %}{{ a, b, c, d, e }}",
    "{% set a %} x {% endset %}{% set b | trim | upper %} y {% endset %}[{{ a }}{{ b }}]",
    "{% set ns = namespace({'a': 1}, b=2) %}{% set ns.a, ns.c = 3, 4 %}{{ ns.a, ns.b, ns['c'], ns.d }}",
    "{% set a = {} %}{% set a.b = 1 %}",
    "{% for a in 'abc' %}{{ loop.index, loop.revindex, loop.revindex0, loop.length, loop.previtem }}"
    "{{ loop.nextitem, loop.cycle(1, 2), loop.changed(a > 'a'), loop.depth }}{% endfor %}",
    "{% for a in [1, [2, [3]], 4] recursive %}"
    "{{ loop(a) if a is iterable else (a, loop.depth0) }}{% endfor %}",
    "{% for a in [1, 2, 3] if a > 1 %}{{ loop.index, loop.last }}{% else %}none{% endfor %}",
    "{% macro m(a, b=a, c=2) %}{{ a, b, c, varargs, kwargs }}{% endmacro %}{{ m(1) }}{{ m(1, 2, 3, 4, z=5) }}"
    "{{ m(*[1, 2], **{'c': 3}) }}{{ m() }}",
    "{% macro m(a) %}{{ a }}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{{ a }}{% endmacro %}{{ m(b=2) }}",
    "{% macro m(a) %}[{{ caller(a) }}]{% endmacro %}{% call(b) m(1) %}{{ b + 1 }}{% endcall %}",
    "{% macro m() %}{{ late }}{% endmacro %}{% set late = 1 %}{{ m() }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(40) }}",
    "{% filter upper | replace('A', 'b') %}a{{ 1 }}c{% endfilter %}",
    "{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}",
    "{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}",
    "{% set c = cycler(1, 2) %}{{ c.next(), c.current, c.next(), c.next() }}",
    "{% set j = joiner() %}{{ j(), j() }}",
    "{{ range(3)|list, range(1, 9, 3)|list, range(3, 0, -1)|list, range(5)[1:3]|list, 2 in range(3) }}",
    "{{ range(3) }} {{ range(1, 10, 3) }}",
    "{{ range(100001) }}",
    "{{ dict(a=1), dict([('b', 2)], c=3), dict({'d': 4}), dict.fromkeys('ab', 0) }}",
    "{% set g = [1, 2, 3]|select %}{{ g|first, g|list, g|list, g is sequence, not g }}",
    "{{ [1]|select|length }}",
    "{{ {1: 'a', none: 'b', 1.5: 'c', false: 'd'}|tojson }} {{ {1: 'a', 1.0: 'b', true: 'c'} }}",
    "{{ {'items': 1}.items is callable, {'items': 1}['items'], {'pop': 1}.pop }}",
    "{{ ''.__class__ }}{{ [].__len__ }}{{ {'_a': 1}._a }}",
    "{{ raise_exception('no') }}",
    "{{ strftime_now('%Y')|length }}",
    "{% if false %}{{ 1|unheard_of }}{% endif %}ok",
    "{{ 1|unheard_of }}",
    "{% do 1 %}",
    "{% break %}",
    "{% if 1 %}",
    "{% for a in b %}{% endif %}",
    "{{ 1 + }}",
    "{{ (1 }}",
    "{# a",
    "{% block a %}b{% endblock %}",
]


def test_statements_and_syntax():
    compare_with_jinja2([(source, {}) for source in SNIPPETS])


def test_whitespace_control():
    gaps = ["", " ", "\n", "\n\t ", " \n\n", "a "]
    tags = [("{%", " set a = 1 ", "%}"), ("{{", " 1 ", "}}"), ("{#", " c ", "#}")]
    sources = [
        f"{before}{opener}{left}{body}{right}{closer}{after}{last}"
        for (opener, body, closer), last in itertools.product(tags, ["", "{% set b = 1 %}z"])
        for before, after in itertools.product(gaps, gaps)
        for left, right in itertools.product(["", "-", "+"], repeat=2)
    ]
    compare_with_jinja2([(source, {}) for source in sources])


def generate_program(rng):
    """Few names and many scopes, so that shadowing and leaking are what is tested."""

    def pick_name():
        return rng.choice("abc")

    def generate_expression(in_loop):
        loop = ["loop.index", "loop.last"] if in_loop else []
        pair = f"{pick_name()} ~ {pick_name()}"
        return rng.choice(
            [
                pick_name(),
                pick_name(),
                str(rng.randrange(9)),
                pair,
                f"{pick_name()} is defined",
                "ns.n",
                *loop,
            ]
        )

    def generate_statement(depth, in_loop):
        value = generate_expression(in_loop)
        simple = [f"{{{{ {value} }}}},"] * 3 + [f"{{% set {pick_name()} = {value} %}}"] * 2
        simple += [f"{{% set ns.n = {value} %}}"]
        simple += [
            f"{{% if {value} %}}{{% {word} %}}{{% endif %}}" for word in ["break", "continue"] if in_loop
        ]
        if depth == 0 or rng.random() < 0.55:
            return rng.choice(simple)
        opener, middle, closer, loops = rng.choice(
            [
                (f"if {value}", "else", "endif", in_loop),
                (f"for {pick_name()} in range({rng.randrange(4)})", "else", "endfor", True),
                (f"for {pick_name()} in [0, 1, 2] if {generate_expression(False)}", "else", "endfor", True),
                (f"with {pick_name()} = {value}", None, "endwith", in_loop),
                (f"set {pick_name()}", None, "endset", False),
                ("filter upper", None, "endfilter", False),
                ("generation", None, "endgeneration", False),
                (f"macro m({pick_name()}=1)", None, "endmacro", False),
            ]
        )
        text = f"{{% {opener} %}}{generate_block(depth - 1, loops)}"
        if middle and rng.random() < 0.3:
            text += f"{{% {middle} %}}{generate_block(depth - 1, in_loop)}"
        return text + f"{{% {closer} %}}" + ("{{ m() }}" if closer == "endmacro" else "")

    def generate_block(depth, in_loop):
        return "".join(generate_statement(depth, in_loop) for _ in range(rng.randint(1, 4)))

    return "{% set ns = namespace(n=0) %}" + generate_block(3, False) + "{{ a }}{{ b }}{{ c }}"


def test_random_programs():
    rng = random.Random(3)
    compare_with_jinja2([(generate_program(rng), {"a": "A"}) for _ in range(PROGRAM_COUNT)])


def generate_random_expression(rng, depth):
    """Mostly without parentheses, so that precedence is what is tested."""
    if depth == 0:
        return rng.choice(
            ["n", "n", "2", "3", "0", "1.5", "s", "'b'", "l", "l[1]", "d.k", "none", "true", "u"]
        )
    a, b, c = (generate_random_expression(rng, rng.randrange(depth)) for _ in range(3))
    suffix = rng.choice(
        ["|string", "|length", "|int", "|d(1)", "|tojson", " is number", " is not none", " is eq 2"]
    )
    binary = f"{a} {rng.choice(OPERATORS)} {b}"
    forms = [f"-{a}", f"not {a}", f"({a})", f"{a} if {b} else {c}", f"{a} if {b}", f"[{a}, {b}]", f"l[{a}:]"]
    return rng.choice([*forms, *[binary] * 6, *[a + suffix] * 3])


def test_random_expressions():
    rng = random.Random(4)
    variables = {"n": 5, "s": "ab", "l": [1, 2, 3], "d": {"k": 2}}
    compare_with_jinja2(
        [(f"{{{{ {generate_random_expression(rng, 4)} }}}}", variables) for _ in range(PROGRAM_COUNT)]
    )
