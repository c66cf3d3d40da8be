"""Inferred syntaxes, stop strings, unclosed calls and thinking_token_budget, through the daemon."""

import json

import pytest
from harness import SHARED_DATA
from wire import (
    AGENT,
    CALL_ARGUMENTS,
    CALLS,
    QUESTION,
    REASONING,
    TOOLS,
    WEATHER,
    assert_rejected,
    chat_in_both_modes,
    complete_in_both_modes,
)

STRICT_TOOLS = [{"type": "function", "function": WEATHER | {"strict": True}}]
ARGUMENTS = '{"city": "Oslo", "days": 3}'
QUOTE = '<|"|>'

# Pieces that start with "<" are special tokens.
SCRIPTS = {
    "more-templates/google-gemma-4-31B-it": [
        "<|channel>", "thought\n", "Hm.", "<channel|>",
        "<|tool_call>", "call:weather{city:", QUOTE, "Oslo", QUOTE, ",days:3}", "<tool_call|>",
    ],
    "chat-templates/gpt-oss": [
        "<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant",
        "<|channel|>", "commentary to=functions.weather ", "<|constrain|>", "json", "<|message|>", ARGUMENTS,
    ],
    "chat-templates/deepseek-r1-distill": [
        "Hm.", "\n", "</think>", "\n\n", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "function",
        "<｜tool▁sep｜>", "weather\n```json\n", ARGUMENTS, "\n```",
        "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>",
    ],
    "more-templates/mistralai-Ministral-3-14B-Reasoning-2512": [
        "[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS,
    ],
}  # fmt: skip


def get_shared_template(name):
    path = SHARED_DATA / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path.read_text()


def parse_calls(summary):
    return [(name, json.loads(arguments)) for name, arguments in summary["calls"]]


@pytest.mark.parametrize("name", SCRIPTS)
def test_reasoning_and_calls_in_special_tokens(serve_script, name):
    pieces = SCRIPTS[name]
    special_tokens = sorted({piece for piece in pieces if piece[0] in "<["})
    daemon = serve_script(pieces, chat_template=get_shared_template(name), special_tokens=special_tokens)
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "temperature": 0}
    tools = TOOLS[:1]
    for fields in {"tools": tools}, {"tools": tools, "tool_choice": "required"}, {"tools": STRICT_TOOLS}:
        summary = chat_in_both_modes(daemon, **thinking, **fields)
        assert (summary["reasoning"], summary["content"], summary["finish_reason"]) == (
            "Hm.",
            "",
            "tool_calls",
        )
        assert parse_calls(summary) == [("weather", CALL_ARGUMENTS[0])]
    message = daemon.request_chat(tools=tools, **thinking)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Snow"}
    assert daemon.request_chat([*QUESTION, message, result], tools=tools, max_tokens=1)["choices"]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("chat-templates/gpt-oss", "type clock = () => any;"),
        ("more-templates/CohereForAI-c4ai-command-r-plus-tool_use", "def set_env(names: Optional[Dict[str, "),
        ("more-templates/Kimi-K2-Instruct", "## Return of functions.clock:0\nnoon"),
        ("more-templates/fireworks-ai-llama-3-firefunction-v2", '"name": "set_env"'),
        ("more-templates/llama-cpp-deepseek-r1", '"name": "set_env"'),
    ],
)
def test_tools_without_optional_fields_and_past_calls_are_rendered(serve_script, name, expected):
    daemon = serve_script(["Hi"], chat_template=get_shared_template(name))
    parameters = {"type": "object", "properties": {"names": {"type": "object"}}}
    functions = [{"name": "clock"}, {"name": "set_env", "parameters": parameters}]
    call = {"id": "c", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "noon"},
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    tokens = daemon.call_endpoint("/tokenize", messages=messages, tools=tools)["tokens"]
    assert expected in daemon.call_endpoint("/detokenize", tokens=tokens)["prompt"]
    assert daemon.request_chat(messages, tools=tools, max_tokens=1)["choices"]


def test_a_call_that_is_malformed_before_its_name_is_incomplete(serve_script):
    daemon = serve_script(["On it.\n", "<tool_call>", "{name: ", "weather}", "</tool_call>"], **AGENT)
    summary = chat_in_both_modes(daemon, tools=TOOLS)
    assert (summary["content"], summary["calls"], summary["finish_reason"]) == ("On it.", [], "length")


def test_tools_need_a_parser_name_where_the_template_shows_no_syntax(serve_script):
    pieces = ["<|tool_call_start|>[weather(city='Oslo', ", "days=3)]<|tool_call_end|>"]
    template = get_shared_template("more-templates/LFM2-8B-A1B")
    daemon = serve_script(["Hi"], chat_template=template)
    response = daemon.post("/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS})
    assert_rejected(response, "tools", message_part="--tool-call-parser")
    assert chat_in_both_modes(daemon)["content"] == "Hi"
    daemon = serve_script(pieces, "--tool-call-parser", "lfm2", chat_template=template)
    assert parse_calls(chat_in_both_modes(daemon, tools=TOOLS)) == [("weather", CALL_ARGUMENTS[0])]


def test_a_call_in_reasoning_that_never_closes(serve_script):
    pieces = [*REASONING[:-1], *CALLS[:8]]
    daemon = serve_script(pieces, **AGENT)
    summary = chat_in_both_modes(daemon, tools=TOOLS)
    assert (summary["reasoning"], summary["finish_reason"]) == ("Two cities.", "tool_calls")
    assert parse_calls(summary) == [("weather", CALL_ARGUMENTS[0])]
    assert chat_in_both_modes(daemon, tools=TOOLS, max_tokens=len(pieces))["calls"] == []


def test_stops_cut_no_constrained_call_and_a_cut_call_is_incomplete(serve_script):
    daemon = serve_script(CALLS[:8], **AGENT)
    for fields in {"tools": STRICT_TOOLS}, {"tools": TOOLS, "tool_choice": "required"}:
        summary = chat_in_both_modes(daemon, stop=["Oslo", "\n"], temperature=0, **fields)
        assert (parse_calls(summary), summary["finish_reason"]) == (
            [("weather", CALL_ARGUMENTS[0])],
            "tool_calls",
        )
    end_token = {"stop_token_ids": [daemon.script[5]]}
    for fields in {"stop": "Oslo"}, end_token, {"stop_token_ids": [daemon.script[2]]}:
        summary = chat_in_both_modes(daemon, tools=TOOLS, **fields)
        assert (summary["content"], summary["finish_reason"]) == ("", "length")
    tools = [{"type": "function", "strict": False} | WEATHER]
    response = daemon.call_endpoint("/v1/responses", input="x", tools=tools, **end_token)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")


def test_stops_cut_no_document(serve_script):
    daemon = serve_script(['{"a":', ' "END"', "}"])
    fields = {"response_format": {"type": "json_object"}, "stop": "END", "temperature": 0}
    assert chat_in_both_modes(daemon, **fields)["content"] == '{"a": "END"}'
    assert complete_in_both_modes(daemon, **fields)["text"] == '{"a": "END"}'


def test_stops_in_reasoning_and_in_special_tokens(serve_script):
    daemon = serve_script([*REASONING, "Both", " cities", "<|im_start|>", "user", "!"], **AGENT)
    summary = chat_in_both_modes(daemon, stop="cities")
    assert (summary["reasoning"], summary["content"]) == ("Two cities.", "Both ")
    for skip in True, False:
        for stop in "<|im_start|>", "<|im_start|>user":
            fields = {"stop": stop, "skip_special_tokens": skip}
            assert chat_in_both_modes(daemon, **fields)["content"] == "Both cities"
            choice = complete_in_both_modes(daemon, **fields)
            assert choice["text"].endswith("Both cities") and choice["stop_reason"] == stop
    assert chat_in_both_modes(daemon, stop="<|im_start|>system")["content"] == "Both citiesuser!"
    assert chat_in_both_modes(daemon, stop="start")["content"] == "Both citiesuser!"


@pytest.mark.device
def test_thinking_token_budget_closes_the_reasoning(serve_script):
    daemon = serve_script([*REASONING, "7"], **AGENT)
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
    for budget, reasoning in (0, ""), (1, "Two"), (2, "Two cities"), (50, "Two cities."), (-1, "Two cities."):
        fields = {"thinking_token_budget": budget, "temperature": 0}
        summary = chat_in_both_modes(daemon, response_format=schema, **fields)
        assert (summary["reasoning"], summary["content"]) == (reasoning, "7")
    response = daemon.request_chat(
        thinking_token_budget=1, temperature=0, max_tokens=3, return_token_ids=True
    )
    assert response["choices"][0]["token_ids"] == [daemon.script[index] for index in (0, 1, 4)]
    response = daemon.post("/v1/chat/completions", {"messages": QUESTION, "thinking_token_budget": -2})
    assert_rejected(response, "thinking_token_budget")


def test_thinking_token_budget_when_the_prompt_opens_the_reasoning(serve_script):
    daemon = serve_script(["A", "B", "C"], chat_template=AGENT["chat_template"])
    summary = chat_in_both_modes(
        daemon, chat_template_kwargs={"open_thinking": True}, thinking_token_budget=2
    )
    # The marker is forced a byte at a time here, and then the script starts again.
    assert (summary["reasoning"], summary["content"]) == ("AB", "ABC")
