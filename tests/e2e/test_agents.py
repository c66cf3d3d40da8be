"""Tools, reasoning and structured output on the wire."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import SHARED_DATA
from wire import (
    AGENT,
    CALL_ARGUMENTS,
    CALLS,
    HIGH_TEMPERATURE,
    QUESTION,
    REASONING,
    TOOLS,
    WEATHER,
    WEATHER_PARAMETERS,
    assert_matches_weather_schema,
    assert_rejected,
    chat_in_both_modes,
    complete_in_both_modes,
)


def build_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def parse_call_arguments(summary):
    return [json.loads(arguments) for _, arguments in summary["calls"]]


@pytest.mark.device
def test_parallel_calls_after_reasoning_and_content(serve_script):
    daemon = serve_script([*REASONING, "Looking.", *CALLS], **AGENT)
    summary = chat_in_both_modes(daemon, tools=TOOLS)
    assert (summary["reasoning"], summary["reasoning_content"], summary["content"]) == (
        "Two cities.",
        "Two cities.",
        "Looking.",
    )
    assert (parse_call_arguments(summary), summary["finish_reason"]) == (CALL_ARGUMENTS, "tool_calls")
    assert daemon.request_chat(tools=TOOLS)["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(
        REASONING
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in daemon.request_chat(tools=TOOLS, stream=True)]
    assert sum("tool_calls" in delta for delta in deltas) > 4  # arguments stream as they are generated


def test_a_choice_truncated_anywhere_is_the_same_when_streamed(serve_script):
    pieces = [*REASONING, "Looking.", *CALLS]
    daemon = serve_script(pieces, **AGENT)
    for count in range(1, len(pieces) + 1):
        assert chat_in_both_modes(daemon, tools=TOOLS, max_tokens=count)["finish_reason"] == "length"


def test_empty_past_arguments_are_an_empty_object(serve_script):
    daemon = serve_script(["ok"], **AGENT)
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": ""}}
    messages = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    tokens = daemon.call_endpoint("/tokenize", messages=messages, tools=TOOLS)["tokens"]
    prompt = daemon.call_endpoint("/detokenize", tokens=tokens)["prompt"]
    assert '"arguments": {}}' in prompt and "The forecast." in prompt


def test_tool_choice_none_and_no_tools_leave_the_text_alone(serve_script):
    daemon = serve_script(CALLS, **AGENT)
    for fields in {}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}:
        summary = chat_in_both_modes(daemon, **fields)
        assert (summary["content"], summary["calls"], summary["finish_reason"]) == (
            "".join(CALLS),
            [],
            "stop",
        )


def test_parallel_tool_calls_false_gives_one_call(serve_script):
    summary = chat_in_both_modes(serve_script(CALLS, **AGENT), tools=TOOLS, parallel_tool_calls=False)
    assert (parse_call_arguments(summary), summary["finish_reason"]) == (CALL_ARGUMENTS[:1], "tool_calls")


@pytest.mark.device
def test_required_and_named_calls_match_their_schemas_whatever_the_model_prefers(serve_script):
    daemon = serve_script(["No", " tools", " today"], "--reasoning-parser", "none", **AGENT)
    named = {"type": "function", "function": {"name": "weather"}}
    seen = set()
    for seed in range(12):
        choice = named if seed < 3 else "required"
        summary = chat_in_both_modes(
            daemon, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=seed, **HIGH_TEMPERATURE
        )
        [(name, arguments)] = summary["calls"]
        if name == "weather":
            assert_matches_weather_schema(arguments)
        else:
            assert (choice, json.loads(arguments)) == ("required", {})
        seen.add(name)
    assert seen == {"weather", "clock"}


def test_a_strict_tool_corrects_the_model_s_arguments(serve_script):
    daemon = serve_script(
        [
            "<tool_call>",
            '\n{"name": "weather", "arguments": {"city": "Oslo", "days": ',
            "30}}\n",
            "</tool_call>",
        ],
        **AGENT,
    )
    assert parse_call_arguments(chat_in_both_modes(daemon, tools=TOOLS)) == [{"city": "Oslo", "days": 30}]
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    summary = chat_in_both_modes(daemon, tools=strict, parallel_tool_calls=False, temperature=0)
    [(_, arguments)] = summary["calls"]
    assert_matches_weather_schema(arguments)


XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
FORMATS = [
    ("qwen2.5", "hermes", CALLS[:8]),
    ("qwen3-coder", "qwen3_coder", [XML_CALL[offset : offset + 9] for offset in range(0, len(XML_CALL), 9)]),
    (
        "llama-3.1",
        "llama3_json",
        ["<|python_tag|>", '{"name": "weather", ', '"parameters": {"city": "Oslo", ', '"days": 3}}'],
    ),
    (
        "mistral-nemo",
        "mistral",
        ["[TOOL_CALLS]", '[{"name": "weather", ', '"arguments": {"city": "Oslo", ', '"days": 3}}]'],
    ),
]


@pytest.mark.parametrize("detected", [True, False], ids=["detected", "named"])
@pytest.mark.parametrize("template, parser, pieces", FORMATS, ids=[row[0] for row in FORMATS])
def test_each_format_is_parsed_and_its_calls_go_back_into_the_history(
    serve_script, template, parser, pieces, detected
):
    path = SHARED_DATA / "chat-templates" / f"{template}.jinja"
    if detected and not path.exists():
        pytest.skip(f"{path} is absent")
    flags = (
        ["--chat-template", path] if detected else ["--enable-auto-tool-choice", "--tool-call-parser", parser]
    )
    daemon = serve_script(
        pieces,
        *flags,
        special_tokens=["<|python_tag|>", "[TOOL_CALLS]"],
        chat_template=AGENT["chat_template"],
    )
    summary = chat_in_both_modes(daemon, tools=TOOLS[:1])
    assert (summary["content"], parse_call_arguments(summary)) == ("", CALL_ARGUMENTS[:1])
    message = daemon.request_chat(tools=TOOLS[:1])["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Snow"}
    assert daemon.request_chat([*QUESTION, message, result], tools=TOOLS[:1], max_tokens=1)["choices"]


def test_reasoning_that_the_template_opened(serve_script):
    daemon = serve_script(["Hm", ".", "</think>", "\n\n", "Yes"], **AGENT)
    summary = chat_in_both_modes(daemon, chat_template_kwargs={"open_thinking": True})
    assert (summary["reasoning"], summary["content"]) == ("Hm.", "Yes")
    response = daemon.request_chat(chat_template_kwargs={"open_thinking": True}, max_tokens=1)
    truncated = response["choices"][0]["message"]
    assert (truncated["reasoning"], truncated["content"]) == ("Hm", None)
    hidden = chat_in_both_modes(daemon, chat_template_kwargs={"open_thinking": True}, include_reasoning=False)
    assert (hidden["reasoning"], hidden["content"]) == ("", "Yes")
    assert complete_in_both_modes(daemon)["text"] == "Hm.</think>\n\nYes"


@pytest.mark.device
def test_a_schema_binds_only_what_follows_the_reasoning(serve_script):
    summary = chat_in_both_modes(
        serve_script([*REASONING, "Sunny"], **AGENT),
        response_format=build_response_format({"enum": ["rain"]}),
        temperature=0,
    )
    assert (summary["reasoning"], json.loads(summary["content"])) == ("Two cities.", "rain")


def test_json_object_lets_json_through_and_nothing_after_it(serve_script):
    daemon = serve_script(['{"a":', " [1, 2]", "}", " Anything else?"])
    summary = chat_in_both_modes(daemon, response_format={"type": "json_object"}, temperature=0)
    assert (json.loads(summary["content"]), summary["finish_reason"]) == ({"a": [1, 2]}, "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": build_response_format(WEATHER_PARAMETERS)},
        {"guided_json": WEATHER_PARAMETERS},
        {"structured_outputs": {"json": WEATHER_PARAMETERS}},
        {"guided_json": json.dumps(WEATHER_PARAMETERS)},
        {"structured_outputs": {"json": json.dumps(WEATHER_PARAMETERS)}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_completions_take_a_schema_in_each_field(tiny_daemon, fields):
    assert_matches_weather_schema(
        complete_in_both_modes(tiny_daemon, seed=1, max_tokens=500, **HIGH_TEMPERATURE, **fields)["text"]
    )


@pytest.mark.device
def test_masked_and_unconstrained_requests_share_steps(tiny_daemon):
    def send_request(seed):
        fields = (
            {"response_format": build_response_format(WEATHER_PARAMETERS), "n": 3}
            if seed % 2
            else {"ignore_eos": True}
        )
        return tiny_daemon.request_completion(seed=seed, max_tokens=300, **fields)["choices"]

    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(send_request, range(16)))
    assert all(
        choices[0]["finish_reason"] == "length" and "days" not in choices[0]["text"]
        for choices in responses[::2]
    )
    for choice in (choice for choices in responses[1::2] for choice in choices):
        assert choice["finish_reason"] == "stop"
        assert_matches_weather_schema(choice["text"])


def test_a_keyword_that_cannot_be_enforced_is_named(tiny_daemon):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    for path, body in ("/v1/chat/completions", {"messages": QUESTION}), ("/v1/completions", {"prompt": "x"}):
        response = tiny_daemon.post(
            path, body | {"response_format": build_response_format(schema), "stream": True}
        )
        assert_rejected(response, "response_format", message_part="uniqueItems")


def test_choosing_a_tool_that_was_not_offered_is_rejected(serve_script):
    choice = {"type": "function", "function": {"name": "nothing"}}
    response = serve_script(["x"], **AGENT).post(
        "/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS, "tool_choice": choice}
    )
    assert response.status == 400 and response.json()["error"]["param"].startswith("tool_choice")
