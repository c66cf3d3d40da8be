"""Every text that a tool grammar allows must parse to calls that jsonschema accepts, in every format."""

import json
import os
import re

import jsonschema
import pytest

from tests.text.tools_driver import parse_transcript, run_tools_driver

WALKS = int(os.environ.get("TOKAMAK_WALKS", "150"))

FORMATS = {
    "hermes": {"tool_parser": "hermes"},
    "xml": {"tool_parser": "qwen3_coder"},
    "llama": {"tool_parser": "llama3_json"},
    "mistral": {"tool_parser": "mistral"},
    "mistral_args": {
        "template": "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    },
    "glm": {"tool_parser": "glm45"},
    "dsml": {"tool_parser": "deepseek_v32"},
    "kimi": {"tool_parser": "kimi_k2"},
    "gemma": {"tool_parser": "gemma4"},
    "pythonic": {"tool_parser": "pythonic"},
    "harmony": {"tool_parser": "openai"},
}
every_format = pytest.mark.parametrize("name", FORMATS)


def make_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = {
    "simple": {
        **make_object_schema(
            city={"type": "string"}, days={"type": "integer", "minimum": 1}, flag={"type": "boolean"}
        ),
        "required": ["city"],
        "additionalProperties": False,
    },
    "simple_strings": make_object_schema(
        code={"type": "string", "pattern": "^[0-9]{2}$"},
        short={"type": "string", "minLength": 1, "maxLength": 2},
        word={"enum": ["null", "true", " 1 ", "a\nb", '"']},
    ),
    # In XML a string is unquoted, so it can parse as another type.
    "unions": make_object_schema(
        a={"enum": ["1", 2, "true"]},
        b={"anyOf": [{"type": "string", "pattern": "^[0-9]$"}, {"type": "integer", "minimum": 10}]},
        c={"type": ["string", "null"], "enum": ["null", "x", None]},
        d={"type": ["string", "number", "boolean"], "maxLength": 2},
        e={},
    ),
    "nested": {
        **make_object_schema(
            tree={"$ref": "#/$defs/tree"}, list={"type": "array", "items": {"type": "string"}}
        ),
        "$defs": {"tree": make_object_schema(next={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]})},
    },
    "recursive": {"type": "object", "properties": {"inner": {"$ref": "#"}}},
    "either": {"anyOf": [make_object_schema(a={"const": 1}), make_object_schema(b={"const": "</function>"})]},
    "map": {"type": "object", "additionalProperties": {"type": "integer"}},
    "odd keys": make_object_schema(**{"a>b": {"type": "integer"}, "": {"type": "null"}}),
    "escaped keys": make_object_schema(**{'é"\\': {"type": "integer"}}),
    "nothing": None,
}


def make_tools(strict=False):
    return [
        {"function": {"name": name, "parameters": each, "strict": strict}} for name, each in SCHEMAS.items()
    ]


def run_driver(name, **body):
    return run_tools_driver(**FORMATS[name] | body)


def generate_and_validate(name, **body):
    """For each walk that ended: the names called, with their arguments checked, and the other parts."""
    transcripts = run_driver(name, walks=WALKS, **body)
    assert isinstance(transcripts, list), transcripts
    assert transcripts.count(None) <= WALKS // 10, "walks should end"
    results = []
    for parts in [parse_transcript(transcript) for transcript in transcripts if transcript is not None]:
        names = [text for kind, text in parts if kind == "call"]
        arguments = [json.loads(text) for kind, text in parts if kind == "arguments"]
        for function, value in zip(names, arguments, strict=True):
            assert isinstance(value, dict)
            jsonschema.Draft202012Validator(SCHEMAS[function] or {"const": {}}).validate(value)
        assert "unclosed" not in dict(parts) or not body.get("tool_choice")
        results.append((names, {kind: text for kind, text in parts if kind in ("reasoning", "content")}))
    return results


@every_format
def test_required_gives_valid_calls_and_nothing_else(name):
    results = generate_and_validate(name, tools=make_tools(), tool_choice="required")
    assert all(names and "content" not in rest for names, rest in results)
    assert {function for names, _ in results for function in names} == set(SCHEMAS)
    assert any(len(names) > 1 for names, _ in results)


@every_format
@pytest.mark.parametrize("function", ["simple_strings", "unions"])
def test_a_named_function_is_called_once(name, function):
    choice = {"type": "function", "function": {"name": function}}
    for names, rest in generate_and_validate(name, tools=make_tools(), tool_choice=choice):
        assert names == [function] and "content" not in rest and (name == "harmony" or not rest)


@every_format
def test_strict_tools_are_optional_but_valid(name):
    results = generate_and_validate(name, tools=make_tools(strict=True))
    assert any(names for names, _ in results)
    assert any(not names and "content" in rest for names, rest in results)


@every_format
def test_allowed_tools_without_parallel_calls(name):
    allowed = {"mode": "required", "tools": [{"function": {"name": each}} for each in ("simple", "map")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    results = generate_and_validate(name, tools=make_tools(), tool_choice=choice, parallel_tool_calls=False)
    assert {tuple(names) for names, _ in results} == {("simple",), ("map",)}


@every_format
@pytest.mark.parametrize("thinking", [{"prompt": "<think>\n"}, {"reasoning_parser": "qwen3"}])
def test_only_text_after_the_reasoning_is_constrained(name, thinking):
    if name == "harmony":
        thinking = {}  # a prompt cannot open its reasoning
    schema = make_object_schema(answer={"type": "string"})
    results = generate_and_validate(name, tools=make_tools(strict=True), schema=schema, **thinking)
    assert any("reasoning" in rest for _, rest in results)
    assert {bool(names) for names, _ in results} == {False, True}
    for names, rest in results:
        assert bool(names) != ("content" in rest)
        if not names:
            jsonschema.validate(json.loads(rest["content"]), schema)


ARGUMENTS = '{"city": "Åre", "days": 2}'
TAGS = "<parameter=city>\nÅre\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
CANONICAL_CALLS = {
    "hermes": ["\n".join([f'<tool_call>\n{{"name": "simple", "arguments": {ARGUMENTS}}}\n</tool_call>'] * 2)],
    "xml": ["\n".join([f"<tool_call>\n<function=simple>\n{TAGS}</function>\n</tool_call>"] * 2)],
    "llama": ["<|python_tag|>" + "; ".join([f'{{"name": "simple", "parameters": {ARGUMENTS}}}'] * 2)],
    "mistral": [
        "[TOOL_CALLS] [" + ", ".join([f'{{"name": "simple", "arguments": {ARGUMENTS}{more}}}'] * 2) + "]"
        for more in ["", ', "id": "abcDEF123"']
    ],
    "mistral_args": [f"[TOOL_CALLS]simple[ARGS]{ARGUMENTS}" * 2],
    "glm": [
        "<tool_call>simple<arg_key>city</arg_key><arg_value>Åre</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>" * 2
    ],
    "gemma": ['<|tool_call>call:simple{city:<|"|>Åre<|"|>,days:2}<tool_call|>' * 2],
    "pythonic": ['[simple(city="Åre", days=2), simple(city="Åre", days=2)]'],
}
every_canonical_format = pytest.mark.parametrize("name", CANONICAL_CALLS)


@every_canonical_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_canonical_call_syntax_is_accepted(name, choice):
    texts = [f"<think>\nHmm.\n</think>\n\n{text}" for text in CANONICAL_CALLS[name]]
    invalid = CANONICAL_CALLS[name][0].replace("2", "0")
    body = {"tools": make_tools(strict=True), "tool_choice": choice, "reasoning_parser": "qwen3"}
    expected = "|reasoning:Hmm." + f"|call:simple|arguments:{ARGUMENTS}" * 2
    assert run_driver(name, texts=[*texts, invalid], **body) == [*[expected] * len(texts), None]


@every_format
def test_only_a_strict_schema_must_be_enforceable(name):
    def get_error(parameters, strict=False, **body):
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
        return run_driver(name, tools=tools, **body)["error"]

    parameters = make_object_schema(a={"type": "array", "uniqueItems": True})
    assert get_error(parameters) == "no grammar"
    assert re.match('tools: tool "f": .*uniqueItems', get_error(parameters, strict=True))
    assert get_error({"type": "string"}, tool_choice="required").startswith(
        "tools[0].function.parameters.type"
    )


@every_format
def test_a_tool_that_is_not_strict_gets_what_can_be_enforced(name):
    enforceable = {"tags": {"type": "array", "maxItems": 2}, "word": {"type": "string", "pattern": "^a+$"}}
    parameters = make_object_schema(
        tags={**enforceable["tags"], "uniqueItems": True}, word={"type": "string", "pattern": r"^\ba+\b$"}
    )
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    transcripts = run_driver(name, tools=tools, tool_choice="required", parallel_tool_calls=False, walks=20)
    arguments = [dict(parse_transcript(transcript))["arguments"] for transcript in filter(None, transcripts)]
    assert len(arguments) > 10
    for text in arguments:
        jsonschema.validate(json.loads(text), make_object_schema(**enforceable))


@every_canonical_format
def test_optional_parameters_come_in_any_order(name):
    parameters = {"properties": {"days": {"type": "integer"}, "city": {"type": "string"}}}
    text = CANONICAL_CALLS[name][0]
    repeated = text.replace("city", "days").replace('"Åre"', "1").replace("Åre", "1")
    tools = [{"function": {"name": "simple", "parameters": parameters}}]
    results = run_driver(name, tools=tools, tool_choice="required", texts=[text, repeated])
    assert results == [f"|call:simple|arguments:{ARGUMENTS}" * 2, None]


@every_canonical_format
def test_1024_small_strict_tools_compile(name):
    def make_parameters(index):
        return make_object_schema(
            city={"type": "string", "maxLength": 40 + index},
            days={"type": "integer", "minimum": 1, "maximum": 10 + index},
        ) | {"additionalProperties": False}

    names = [f"get_forecast_{index}" for index in range(1023)] + ["simple"]
    tools = [
        {"function": {"name": each, "parameters": make_parameters(index), "strict": True}}
        for index, each in enumerate(names)
    ]
    results = run_driver(name, tools=tools, tool_choice="required", texts=CANONICAL_CALLS[name][:1])
    assert results == [f"|call:simple|arguments:{ARGUMENTS}" * 2]
