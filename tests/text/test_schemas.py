"""Grammars against Python's validators: generated texts are valid, and valid texts are accepted."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import os
import random
import re
import uuid
from fractions import Fraction
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.text.text_driver import extract_tokenizer, run_driver

SEED = int(os.environ.get("TOKAMAK_SEED", "1"))
WORDS = [*'"{}[],:\\-.01 ab\n', '":', '",', '"}', "  ", "é", "中", "😀", "\\u", "\\n", "e", "null", "99"]


@pytest.fixture(scope="module")
def tokenizer_directory(tmp_path_factory):
    """Every byte, and tokens that cross each boundary of JSON's syntax."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS + [a + b for a in WORDS for b in WORDS]
    vocab = {token: i for i, token in enumerate(dict.fromkeys([*tokens, "abcdefgh", "ab" * 20]))}
    merges = [[a, b] for a in WORDS for b in WORDS]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
    path = tmp_path_factory.mktemp("tokenizer")
    (path / "tokenizer.json").write_text(json.dumps({"model": model, "decoder": {"type": "ByteFallback"}}))
    return path


def generate_texts(tokenizer_directory, schema, count=60):
    (texts,) = run_driver(tokenizer_directory, [{"schema": schema, "walks": count, "seed": SEED}])
    assert isinstance(texts, list), texts
    assert texts.count(None) <= count // 10, "walks should end"
    return [text for text in texts if text is not None]


def match_texts(tokenizer_directory, schema, texts, lenient=False):
    (responses,) = run_driver(tokenizer_directory, [{"schema": schema, "texts": texts, "lenient": lenient}])
    assert isinstance(responses, list), responses
    return dict(zip(texts, responses, strict=True))


def dump_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'gr"één\n'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(1.5, gt=0, lt=100.5)


class Tree(BaseModel):
    label: str = Field(min_length=1, max_length=5)
    children: list["Tree"] = Field(default=[], max_length=2)


class Everything(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3,5}$", description="A code")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    tree: Tree | None
    pair: tuple[int, bool]
    by_colour: dict[Colour, Annotated[int, Field(multiple_of=5)]]
    by_name: dict[Annotated[str, Field(pattern="^[a-c]+$")], float]
    anything: Any
    level: Literal[1, 2.5, "high", None]
    when: datetime.datetime
    day: datetime.date
    wait: datetime.timedelta
    key: uuid.UUID
    key4: pydantic.UUID4
    address: ipaddress.IPv6Address
    link: pydantic.AnyUrl
    price: decimal.Decimal


def test_pydantic_validates_every_walk(tokenizer_directory):
    schema = Everything.model_json_schema()
    # Only some releases of Pydantic say what a decimal string looks like.
    schema["properties"]["price"]["anyOf"][1]["pattern"] = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
    for text in generate_texts(tokenizer_directory, schema, 100):
        jsonschema.validate(json.loads(text), schema)
        try:
            Everything.model_validate_json(text)
        except pydantic.ValidationError as error:
            # Its parser of URLs has further rules for some schemes.
            assert {problem["loc"][0] for problem in error.errors()} == {"link"}, text


@pytest.mark.parametrize("name", ["qwen2", "mistral-v0.3", "smollm"])
def test_walks_over_published_vocabularies_validate(name, tmp_path):
    schema = Everything.model_json_schema()
    for text in generate_texts(extract_tokenizer(name, tmp_path), schema, 10):
        jsonschema.validate(json.loads(text), schema)


def make_pattern_schema(pattern, **others):
    return {"type": "string", "pattern": pattern, **others}


def make_tagged_schema(tag, **properties):
    properties = {"tag": {"const": tag}, **properties}
    return {"type": "object", "properties": properties, "required": list(properties)}


# A schema, and documents that must be accepted.
EXAMPLES = [
    (True, [None, 1e-7, -0.0, "é\0😀", [[], {}], {"a": {"b": [1, True]}}]),
    ({"type": "object"}, [{}, {"": 1, "a": "x"}]),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 3}, [None, "ab", "😀\n中"]),
    ({"type": "string", "minLength": 40, "maxLength": 45}, ["a" * 40, "é" * 45]),
    (make_pattern_schema("^(ab)+$", minLength=3, maxLength=7), ["abab", "ababab"]),
    (make_pattern_schema("^a*(bcd|e{9})$", maxLength=60), ["a" * 57 + "bcd", "e" * 9]),
    (make_pattern_schema("^.{2,40}$"), ["ab", "中" * 40]),
    ({"enum": ["a", "ab", "", 1, 1.5, None, [1, {"a": 2}], {}]}, ["", "ab", 1.5, [1, {"a": 2}], {}]),
    ({"enum": [1, 5, 7.5, "a", "long"], "minimum": 2, "maxLength": 2}, [5, 7.5, "a"]),
    (
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
        [[True] * 2, [False] * 4],
    ),
    ({"type": "array", "items": False}, [[]]),
    (
        {"prefixItems": [{"const": 1}, {"type": "string"}], "items": {"type": "null"}},
        [[], [1], [1, "", None]],
    ),
    (
        {"properties": {"a": False, "b": {"type": "null"}, "c": {}}, "required": ["c", "d"]},
        [{"c": 1, "d": 2}],
    ),
    (
        {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}},
        [{"a": None, "ab": 1}],
    ),
    (
        {
            "patternProperties": {"^a": {"type": "integer"}, "^a?b$": {"minimum": 7}},
            "additionalProperties": False,
        },
        [{"a": 1, "ab": 7, "b": 7.5}],
    ),
    (
        {"type": "object", "propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 2},
        [{"a": 1}],
    ),
    ({"properties": dict.fromkeys("abcd", True), "required": ["c"], "maxProperties": 2}, [{"a": 1, "c": 1}]),
    (
        {"allOf": [make_tagged_schema("x", a={"minimum": 1}), {"properties": {"a": {"maximum": 2}}}]},
        [{"tag": "x", "a": 2}],
    ),
    (
        {
            "oneOf": [
                {"type": "integer"},
                make_tagged_schema("neg", of={"$ref": "#"}),
                make_tagged_schema("abs", of={"$ref": "#"}),
            ]
        },
        [3, {"tag": "abs", "of": {"tag": "neg", "of": 1}}],
    ),
    ({"anyOf": [{"not": {}}, {"$ref": "#/$defs/a~1b%20c"}], "$defs": {"a/b c": {"const": 4}}}, [4]),
    ({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}, [0, -9007199254740991]),
    (
        {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.10000000000000003},
        [0.10000000000000002],
    ),
]


@pytest.mark.parametrize(("schema", "documents"), EXAMPLES, ids=lambda value: json.dumps(value)[:40])
def test_examples(tokenizer_directory, schema, documents):
    for text in generate_texts(tokenizer_directory, schema):
        jsonschema.validate(json.loads(text), schema)
    styles = [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]
    texts = [dump_json(document, **style) for document in documents for style in styles]
    assert match_texts(tokenizer_directory, schema, texts) == dict.fromkeys(texts, True)


def make_random_schema(rng, depth):
    def make_child():
        return make_random_schema(rng, depth - 1)

    def sample_keywords(**options):
        return {key: make() for key, make in options.items() if rng.random() < 0.45}

    def sample_count():
        return rng.randrange(4)

    def sample_bound():
        return rng.choice([-20, -1.5, 0, 0.25, 1, 7, 130])

    kind = rng.randrange(9 if depth else 4)
    if kind == 0:
        return rng.choice([True, {"type": "null"}, {"type": "boolean"}, {"$ref": "#/$defs/shared"}, False])
    if kind == 1:
        limits = sample_keywords(
            minimum=sample_bound, exclusiveMaximum=sample_bound, multipleOf=lambda: rng.choice([0.25, 2, 3])
        )
        return {"type": rng.choice(["integer", "number"]), "exclusiveMinimum": -1e6, "maximum": 1e6, **limits}
    if kind == 2:
        pattern = rng.choice(["^a+$", "b", "^(ab|é)*$", '^["\\\\\n]{2}$'])
        return {
            "type": "string",
            **sample_keywords(
                minLength=sample_count, maxLength=lambda: 2 * sample_count(), pattern=lambda: pattern
            ),
        }
    if kind == 3:
        return {"enum": rng.sample(["a", "ab", "é", 0, 1, 7.0, 0.25, None, True], 4)}
    if kind == 4:
        return {
            "type": "array",
            **sample_keywords(
                items=make_child,
                prefixItems=lambda: [make_child()],
                minItems=sample_count,
                maxItems=sample_count,
            ),
        }
    if kind <= 6:
        properties = {name: make_child() for name in rng.sample(["a", "ab", "b", 'é"'], sample_count())}
        others = sample_keywords(
            required=lambda: rng.sample(["a", "ab", "b"], rng.randrange(3)),
            additionalProperties=make_child,
            patternProperties=lambda: {"^a": make_child()},
            maxProperties=lambda: 1 + sample_count(),
        )
        return {"type": "object", "properties": properties, **others}
    return {rng.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [make_child(), make_child()]}


def test_walks_under_random_schemas_validate(tokenizer_directory):
    rng = random.Random(SEED)
    shared = {"type": ["array", "integer"], "items": {"$ref": "#/$defs/shared"}, "maxItems": 2}
    schemas = [{"allOf": [make_random_schema(rng, 3)], "$defs": {"shared": shared}} for _ in range(600)]
    responses = run_driver(
        tokenizer_directory, [{"schema": schema, "walks": 12, "seed": SEED} for schema in schemas]
    )
    checked = 0
    for schema, texts in zip(schemas, responses, strict=True):
        if isinstance(texts, dict):
            assert re.match("no value satisfies|'oneOf'", texts["error"]), schema
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for text in filter(None, texts):
            assert validator.is_valid(json.loads(text)), (schema, text)
            checked += 1
    assert checked > 4000


def make_random_pattern(rng, depth):
    kind = rng.randrange(7 if depth else 1)
    if kind == 0:
        return rng.choice(["a", "b", "1", ".", "[ab]", "[^a]", r"\d", r"\W", r"[\w-]", "^", "$", r"\x2d"])
    left, right = make_random_pattern(rng, depth - 1), make_random_pattern(rng, depth - 1)
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    look = rng.choice("=!")
    return [
        left + right,
        left + right,
        f"({left}|{right})",
        f"(?:{left}){repeat}",
        f"(?{look}{left}){right}",
        f"^{left}$",
    ][kind - 1]


def assert_matches_reference(tokenizer_directory, schemas, texts, is_valid):
    responses = run_driver(tokenizer_directory, [{"schema": schema, "texts": texts} for schema in schemas])
    for schema, results in zip(schemas, responses, strict=True):
        if isinstance(results, dict):
            assert results["error"] == "no value satisfies the schema", schema
            results = [False] * len(texts)
        mismatches = [
            text for text, result in zip(texts, results, strict=True) if result != is_valid(schema, text)
        ]
        assert not mismatches, schema


def test_patterns_match_what_python_matches(tokenizer_directory):
    rng = random.Random(SEED)
    texts = [
        dump_json("".join(letters)) for size in range(5) for letters in itertools.product("ab1-", repeat=size)
    ]
    schemas = [make_pattern_schema(make_random_pattern(rng, 4)) for _ in range(150)]
    assert_matches_reference(
        tokenizer_directory,
        schemas,
        texts,
        lambda schema, text: bool(re.search(schema["pattern"], text[1:-1])),
    )


@pytest.mark.parametrize(
    "pattern",
    [r"^\W\D\S$", r"^[^\w\s]+$", r"^(?!.*\d).{3}$", r"^\s\w$", r"^[\u0080-\uffff]{2}$", r"^[\0-\x1f]$"],
)
def test_character_classes_match_in_every_regex_dialect(tokenizer_directory, pattern):
    for text in generate_texts(tokenizer_directory, make_pattern_schema(pattern), 200):
        assert re.search(pattern, json.loads(text))


def test_numbers_are_accepted_exactly_when_in_range(tokenizer_directory):
    rng = random.Random(SEED)
    points = ["0", "1", "9", "10", "99", "100", "101", "0.05", "0.5", "0.51", "1.5", "9.99", "10.01", "1000"]
    texts = [
        sign + point
        for point in [*points, "1.50", "10.0", "0.049"]
        for sign in ["", "-"]
        if sign + point != "-0"
    ]
    tests = {
        "minimum": lambda value, limit: value >= limit,
        "maximum": lambda value, limit: value <= limit,
        "exclusiveMinimum": lambda value, limit: value > limit,
        "exclusiveMaximum": lambda value, limit: value < limit,
        "multipleOf": lambda value, limit: value % limit == 0,
    }

    def is_valid(schema, text):
        in_range = all(
            tests[key](Fraction(text), Fraction(str(schema[key]))) for key in tests if key in schema
        )
        return in_range and not (schema["type"] == "integer" and "." in text)

    schemas = []
    for _ in range(300):
        limits = {key: json.loads(rng.choice(texts)) for key in rng.sample(list(tests), rng.choice([1, 2]))}
        if "multipleOf" in limits:
            limits["multipleOf"] = rng.choice([0.01, 0.05, 0.5, 1.5, 3, 10])
        schemas.append({"type": rng.choice(["integer", "number"]), **limits})
    assert_matches_reference(tokenizer_directory, schemas, texts, is_valid)


def test_bounded_numbers_take_an_exponent(tokenizer_directory):
    rng = random.Random(SEED)
    mantissas = ["1", "1.5", "1.50", "2", "2.49", "2.5", "2.51", "9.99"]
    exponents = ["e0", "e1", "E+2", "e-1", "e-05", "e-4", "e12", "e-30"]
    texts = [
        sign + mantissa + exponent for sign in ["", "-"] for mantissa in mantissas for exponent in exponents
    ]
    schemas = []
    for _ in range(40):
        # Each mantissa starts a decimal within these bounds.
        small, large = rng.choice([0, 1e-5, 2.5e-5, 0.00025, 0.1, 1]), rng.choice([10, 15, 250, 2.5e12])
        low, high = rng.choice([(small, large), (-large, -small), (-large, large)])
        bounds = {
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schemas.append({"type": "number", **bounds})

    def is_valid(schema, text):
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))

    assert_matches_reference(tokenizer_directory, schemas, texts, is_valid)
    expected = {"1e-5": True, "1e0": True, "1e1": False, "3e-4": False, "0e0": False, "1.e-1": False}
    assert match_texts(tokenizer_directory, {"minimum": 0, "maximum": 1}, list(expected)) == expected


@pytest.mark.parametrize("required", ["", "b", "ac", "abcd"])
@pytest.mark.parametrize(
    "others", [{}, {"maxProperties": 4}, {"additionalProperties": True, "maxProperties": 5}]
)
def test_optional_members_come_in_any_order_and_each_once(tokenizer_directory, required, others):
    properties = {"never": False, **dict.fromkeys("abcde", True)}
    schema = {"properties": properties, "required": sorted(required, reverse=True), **others}

    def is_expected(names):
        before_undeclared = names[: names.index("x")] if "x" in names else names
        return (
            all(names.count(name) <= 1 for name in "abcde")
            and "".join(name for name in before_undeclared if name in required) == required
            and ("x" not in names or "additionalProperties" in others)
            and len(names) <= others.get("maxProperties", 6)
        )

    rng = random.Random(SEED)
    orders = [names for size in range(4) for names in itertools.product("abcdx", repeat=size)]
    orders += [rng.sample("abcdex", rng.randint(4, 6)) for _ in range(150)] + ["abcd", "abecd", "abcdx"]
    expected = {"{" + ",".join(f'"{name}":0' for name in names) + "}": is_expected(names) for names in orders}
    assert match_texts(tokenizer_directory, schema, list(expected)) == expected
    for text in generate_texts(tokenizer_directory, schema, 30):
        jsonschema.validate(json.loads(text), schema)


def test_each_nested_object_has_its_own_optional_members(tokenizer_directory):
    schema = {"properties": {"a": {"type": "null"}, "next": {"$ref": "#"}, "list": {"items": {"$ref": "#"}}}}
    expected = {
        '{"next":{"next":{},"a":null},"list":[{"a":null},{"a":null}],"a":null}': True,
        '{"a":null,"next":{},"a":null}': False,
    }
    assert match_texts(tokenizer_directory, schema, list(expected)) == expected


def test_hundreds_of_optional_members_come_in_any_order(tokenizer_directory):
    names = [f"p{index}" for index in range(300)]
    schema = {"properties": dict.fromkeys(names, {"type": "null"})}
    random.Random(SEED).shuffle(names)
    texts = [dump_json(dict.fromkeys(each)) for each in (names, names[:-1])]
    repeated = texts[1][:-1] + f', "{names[0]}": null}}'
    assert list(match_texts(tokenizer_directory, schema, [*texts, repeated]).values()) == [True, True, False]


def assert_matches_documents(tokenizer_directory, schema, accepted, rejected, lenient=False):
    expected = {dump_json(value): True for value in accepted} | {
        dump_json(value): False for value in rejected
    }
    assert match_texts(tokenizer_directory, schema, list(expected), lenient) == expected


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        ({"type": "string", "nullable": True}, [None, "a"], [1]),
        ({"type": "string", "nullable": False}, ["a"], [None]),
        ({"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"allOf": [{"$ref": "#/$defs/a"}], "nullable": True, "$defs": {"a": {"const": 1}}}, [None, 1], [2]),
        ({"allOf": [{"type": "string", "nullable": True}, {"type": "string"}]}, ["a"], [None]),
        ({"oneOf": [{"type": name, "nullable": True} for name in ("string", "integer")]}, [None, 1], [[]]),
        ({"properties": {"a": {"type": "object", "properties": {}}}}, [{"a": {"b": 1}}], [{"b": 1}]),
        ({"type": "object", "properties": {}}, [{}], [{"b": 1}]),
    ],
)
def test_nullable_and_free_form_values_are_not_lost(tokenizer_directory, schema, accepted, rejected):
    assert_matches_documents(tokenizer_directory, schema, accepted, rejected)


# A schema that does not compile strictly, values that must be accepted, and values that are still rejected.
LENIENT_EXAMPLES = [
    ({"items": {"type": "integer"}, "uniqueItems": True}, [[1, 2]], [["a"]]),
    ({"type": "array", "contains": {"const": 1}, "maxItems": 1}, [[1]], [[1, 1]]),
    (make_pattern_schema(r"^\b[a-z]+\b$"), ["ab"], ["a1"]),
    (make_pattern_schema(r"^(?!a\b)[a-z]+$"), ["ab"], ["1"]),
    (make_pattern_schema(r"^[ab]+(?<!a)$"), ["ab"], ["c"]),
    (make_pattern_schema(r"^(a)\1$", maxLength=2), ["aa"], ["aaa"]),
    (make_pattern_schema("(?i)^a$"), ["A"], [1]),
    (make_pattern_schema("(", maxLength=1), ["a"], ["aa"]),
    (make_pattern_schema("a.{40}$", maxLength=41), ["a" * 41], ["a" * 42]),
    ({"type": "string", "format": "regex", "maxLength": 2}, ["a+"], ["a+b"]),
    ({"multipleOf": 0.123456789, "minimum": 0}, [0.123456789], [-1]),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, [1.5], ["a"]),
    ({"type": "integer", "not": {"const": 1}}, [2], ["a"]),
    ({"type": "object", "minProperties": 2}, [{"a": 1, "b": 2}], [{}]),
    ({"patternProperties": {r"(a)\1": {}}, "additionalProperties": False}, [{"aa": 1}], [[]]),
    ({"properties": {"a": {"const": 1}}, "if": {}, "then": {"required": ["b"]}}, [{"b": 1}], [{"a": 2}]),
    ({"properties": {"a": {"$ref": "other.json"}, "b": {"const": 1}}}, [{"a": []}], [{"b": 2}]),
    ({"properties": {"a": {"type": "float", "required": True}, "b": "string"}}, [{"a": 1.5, "b": ""}], [[]]),
    ({"type": "integer", "$ref": "#"}, [1], ["a"]),
    ({"items": {"type": "null"}, "minItems": 1e9}, [[None]], [[1]]),
    ({"type": "integer", "minimum": 2, "maximum": 1}, [1], []),
]


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"), LENIENT_EXAMPLES, ids=lambda value: json.dumps(value)[:40]
)
def test_a_lenient_schema_enforces_what_it_can(tokenizer_directory, schema, accepted, rejected):
    assert "error" in run_driver(tokenizer_directory, [{"schema": schema}])[0]
    assert_matches_documents(tokenizer_directory, schema, accepted, rejected, lenient=True)


def make_validator(kind):
    return pydantic.TypeAdapter(kind).validate_python


# A validator that raises, texts that must be accepted, and texts that must be rejected.
FORMATS = {
    "date": (
        datetime.date.fromisoformat,
        ["2024-02-29", "2000-02-29"],
        ["1900-02-29", "2023-04-31", "0000-01-01"],
    ),
    "time": (make_validator(datetime.time), ["23:59:59.25+05:30"], ["24:00:00Z", "12:00:00"]),
    "date-time": (make_validator(pydantic.AwareDatetime), ["2026-01-31T08:00:00Z"], ["2026-01-31"]),
    "duration": (make_validator(datetime.timedelta), ["P1Y2M3DT4H5M6S", "P2W", "PT90M"], ["P", "PT", "P1DT"]),
    "uuid": (uuid.UUID, ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.255"], ["192.0.2.256", "192.0.02.1"]),
    "ipv6": (
        ipaddress.IPv6Address,
        ["::", "2001:db8::1", "1:2:3:4:5:6:7::"],
        ["1::2::3", "1:2:3:4::5:6:7:8"],
    ),
    "hostname": (lambda text: text.encode("idna"), ["www.example.com"], ["-a.example", "a" * 64]),
    "email": (
        lambda text: text.index("@"),
        ["first.last+tag@example.com"],
        ["a@example", "a..b@example.com"],
    ),
    "uri": (
        lambda text: text.index(":"),
        ["https://example.com:8443/a%20b?c=d#e", "urn:a:b"],
        ["example.com"],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(tokenizer_directory, name):
    validate, valid_texts, invalid_texts = FORMATS[name]
    schema = {"type": "string", "format": name}
    for text in generate_texts(tokenizer_directory, schema, 200):
        validate(json.loads(text))
    expected = {dump_json(text): text in valid_texts for text in valid_texts + invalid_texts}
    assert match_texts(tokenizer_directory, schema, list(expected)) == expected


def test_a_pattern_overrides_an_unknown_or_contradictory_format(tokenizer_directory):
    assert all(
        match_texts(
            tokenizer_directory, make_pattern_schema("^[a-z]{4}$", format="nanoid"), ['"abcd"']
        ).values()
    )
    assert all(
        match_texts(
            tokenizer_directory, make_pattern_schema(r"^\d\d:\d\d$", format="time"), ['"12:30"']
        ).values()
    )
