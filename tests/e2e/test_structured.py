"""Choices, regular expressions, member order and tools' schemas on the wire."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import (
    AGENT,
    HIGH_TEMPERATURE,
    QUESTION,
    assert_rejected,
    chat_in_both_modes,
    complete_in_both_modes,
)

CHOICES = ["yes", "yes, but", 'né "x"\n']
REGEX = r"[A-C]{2}-\d{1,3}|é\."
PERSON = {
    "type": "object",
    "properties": {"age": {"type": "integer", "nullable": True}, "name": {"type": "string"}},
}


def make_tool(name, parameters, **options):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **options}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": CHOICES}}, "|".join(map(re.escape, CHOICES))),
        ({"guided_choice": CHOICES}, "|".join(map(re.escape, CHOICES))),
        ({"structured_outputs": {"regex": REGEX}}, REGEX),
        ({"guided_regex": REGEX}, REGEX),
    ],
    ids=["choice", "guided_choice", "regex", "guided_regex"],
)
def test_a_choice_or_a_regex_constrains_the_entire_text(tiny_daemon, fields, pattern):
    texts = set()
    for seed in range(8):
        completion = complete_in_both_modes(tiny_daemon, seed=seed, **HIGH_TEMPERATURE, **fields)
        chat = chat_in_both_modes(tiny_daemon, seed=seed, **HIGH_TEMPERATURE, **fields)
        assert completion["finish_reason"] == chat["finish_reason"] == "stop"
        texts |= {completion["text"], chat["content"]}
    assert len(texts) > 1 and all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_choice_follows_the_reasoning(serve_script):
    daemon = serve_script(["Hm", ".", "</think>", "\n\n", "Maybe"], **AGENT)
    fields = {"chat_template_kwargs": {"open_thinking": True}, "guided_choice": ["Yes"]}
    summary = chat_in_both_modes(daemon, **fields)
    assert (summary["reasoning"], summary["content"]) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    ("fields", "param", "message_part"),
    [
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "one or more strings"),
        ({"guided_choice": ["a", 1]}, "guided_choice", "one or more strings"),
        ({"guided_choice": "a"}, "guided_choice", "array"),
        ({"guided_regex": r"(a)\1"}, "guided_regex", "backreference"),
        ({"structured_outputs": {"regex": "a)(b"}}, "structured_outputs.regex", "closes no group"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice", "combined"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "structured_outputs.regex", "combined"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex", "combined"),
    ],
)
def test_an_invalid_choice_or_regex_is_named(tiny_daemon, fields, param, message_part):
    for path, body in ("/v1/chat/completions", {"messages": QUESTION}), ("/v1/completions", {"prompt": "x"}):
        assert_rejected(tiny_daemon.post(path, body | fields), param, message_part=message_part)


def test_members_out_of_the_schemas_order_and_null_are_kept(serve_script):
    daemon = serve_script(['{"name": ', '"Ann"', ', "age": ', "null", "}"])
    content = chat_in_both_modes(daemon, structured_outputs={"json": PERSON})["content"]
    assert content == '{"name": "Ann", "age": null}'


def test_only_a_strict_tool_is_promised_every_keyword(serve_script):
    pieces = [
        "<tool_call>",
        '\n{"name": "add", "arguments": ',
        '{"name": "Ann"',
        ', "age": 31}}\n',
        "</tool_call>",
    ]
    daemon = serve_script(pieces, **AGENT)
    unenforceable = {"tags": {"type": "array", "uniqueItems": True}, "name": {"pattern": r"\bAnn\b"}}
    parameters = PERSON | {"properties": PERSON["properties"] | unenforceable}
    summary = chat_in_both_modes(daemon, tools=[make_tool("add", parameters)], tool_choice="required")
    assert [json.loads(arguments) for _, arguments in summary["calls"]] == [{"name": "Ann", "age": 31}]
    tools = [make_tool("other", PERSON, strict=True), make_tool("add", parameters, strict=True)]
    response = daemon.post("/v1/chat/completions", {"messages": QUESTION, "tools": tools})
    assert response.status == 400 and '"add"' in response.json()["error"]["message"]


def test_concurrent_requests_share_1024_strict_tools(serve_script):
    template = AGENT["chat_template"].replace("tools | tojson", "tools[-1] | tojson")
    pieces = ["<tool_call>", '\n{"name": "f1023", "arguments": ', '{"count": 7}}\n', "</tool_call>"]
    daemon = serve_script(pieces, **AGENT | {"chat_template": template})

    def make_parameters(index):
        properties = {
            "count": {"type": "integer", "minimum": 0, "maximum": 10 + index},
            "note": {"type": "string"},
        }
        return {"type": "object", "properties": properties, "additionalProperties": False}

    tools = [make_tool(f"f{index}", make_parameters(index), strict=True) for index in range(1024)]
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: daemon.request_chat(tools=tools), range(6)))
    for response in responses:
        (call,) = response["choices"][0]["message"]["tool_calls"]
        assert call["function"] == {"name": "f1023", "arguments": '{"count": 7}'}
