"""Anthropic's /v1/messages, checked with the anthropic package."""

import itertools
import json

import pytest
from harness import MODEL, TIMEOUT_S
from wire import AGENT, CALL_ARGUMENTS, CALLS, CLOCK, QUESTION, REASONING, TOOLS, WEATHER, WORDS

anthropic = pytest.importorskip("anthropic")
pydantic = pytest.importorskip("pydantic")

MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
VALID_BODY = {"model": MODEL, "max_tokens": 200, "messages": QUESTION}
ANTHROPIC_TOOLS = [
    {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]},
    {"name": "clock", "input_schema": CLOCK["parameters"]},
]
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def create_client(daemon, **options):
    options = options or {"api_key": "unused"}
    return anthropic.Anthropic(base_url=daemon.url, max_retries=0, timeout=TIMEOUT_S, **options)


def make_text(text):
    return {"type": "text", "text": text}


def summarise_message(message):
    blocks = [
        block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def create_in_both_modes(daemon, extra_body=None, **fields):
    """The non-streaming message, after asserting that the stream is well formed and has the same content."""
    client, body = create_client(daemon), VALID_BODY | fields
    response = client.messages.with_raw_response.create(**body, extra_body=extra_body)
    message = anthropic.types.Message.model_validate(response.json(), strict=True)
    with client.messages.stream(**body, extra_body=extra_body) as stream:
        assert summarise_message(stream.get_final_message()) == summarise_message(message)

    response = daemon.post(MESSAGES, body | (extra_body or {}) | {"stream": True})
    events = [EVENT.validate_python(event) for event in response.parse_events()]
    names = [line.removeprefix("event: ") for line in response.body.decode().split("\n")[:-1:3]]
    assert names == [event.type for event in events]
    order = [
        key for key, _ in itertools.groupby((event.type, getattr(event, "index", None)) for event in events)
    ]
    assert order == [
        ("message_start", None),
        *[
            (f"content_block_{stage}", index)
            for index in range(len(message.content))
            for stage in ("start", "delta", "stop")
        ],
        ("message_delta", None),
        ("message_stop", None),
    ]
    return message


def test_text_and_stop_reasons(serve_script):
    daemon = serve_script(WORDS)
    text = "".join(WORDS)
    for fields, expected in [
        ({}, ([make_text(text)], "end_turn", None, 7)),
        ({"max_tokens": 2}, ([make_text("One two")], "max_tokens", None, 2)),
        ({"max_tokens": 0}, ([], "max_tokens", None, 0)),
        ({"stop_sequences": ["six", "hre"]}, ([make_text("One two t")], "stop_sequence", "hre", 4)),
        ({"stop_sequences": ["One"]}, ([], "stop_sequence", "One", 1)),
    ]:
        assert summarise_message(create_in_both_modes(daemon, **fields)) == expected


def test_max_tokens_is_clamped_to_the_context(tiny_daemon):
    body = VALID_BODY | {"messages": [{"role": "user", "content": "." * 2000}], "ignore_eos": True}
    message = tiny_daemon.call_endpoint(MESSAGES, **(body | {"max_tokens": 64000}))
    keys = "input_tokens", "cache_read_input_tokens", "output_tokens"
    assert (sum(message["usage"][key] for key in keys), message["stop_reason"]) == (2048, "max_tokens")


def test_thinking_text_and_calls_are_blocks_in_order(serve_script):
    pieces = [*REASONING, "Looking.", *CALLS]
    daemon = serve_script(pieces, **AGENT)
    message = create_in_both_modes(daemon, tools=ANTHROPIC_TOOLS, thinking={"type": "adaptive"})
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [("weather", value) for value in CALL_ARGUMENTS]
    assert message.usage.output_tokens_details.thinking_tokens == len(REASONING)

    for count in range(1, len(pieces)):  # every truncated response is valid, and is accepted back
        body = VALID_BODY | {"tools": ANTHROPIC_TOOLS, "max_tokens": count}
        truncated = anthropic.types.Message.model_validate(daemon.call_endpoint(MESSAGES, **body))
        assert truncated.stop_reason == "max_tokens"
        history = [*QUESTION, {"role": "assistant", "content": truncated.content}, *QUESTION]
        create_client(daemon).messages.count_tokens(model=MODEL, messages=history, tools=ANTHROPIC_TOOLS)


def test_budget_tokens_closes_the_reasoning(serve_script, tiny_daemon):
    daemon = serve_script([*REASONING, "Hi"], **AGENT)
    thinking = {"type": "enabled", "budget_tokens": 2}
    message = create_in_both_modes(daemon, {"temperature": 0}, thinking=thinking, max_tokens=6)
    assert message.content[0].thinking == "Two cities"  # without the final period
    tiny_daemon.call_endpoint(MESSAGES, **VALID_BODY, thinking=thinking)  # a model that does not reason


def test_a_call_that_an_end_token_cuts_is_incomplete_in_every_api(serve_script):
    daemon = serve_script(CALLS[:5], **AGENT)
    message = daemon.call_endpoint(MESSAGES, **VALID_BODY, tools=ANTHROPIC_TOOLS)
    assert (message["stop_reason"], message["content"][0]["input"]) == (
        "max_tokens",
        {"INVALID_JSON": '{"city": "Os'},
    )
    events = daemon.post(MESSAGES, VALID_BODY | {"tools": ANTHROPIC_TOOLS, "stream": True}).parse_events()
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    assert daemon.request_chat(tools=TOOLS)["choices"][0]["finish_reason"] == "length"
    tools = [{"type": "function"} | WEATHER]
    assert daemon.call_endpoint("/v1/responses", input="x", tools=tools)["status"] == "incomplete"


def test_every_tool_choice(serve_script):
    def get_call_names(daemon, **choice):
        message = create_in_both_modes(daemon, {"temperature": 0}, tools=ANTHROPIC_TOOLS, tool_choice=choice)
        return [block.name for block in message.content if block.type == "tool_use"]

    calling = serve_script(CALLS, "--reasoning-parser", "none", **AGENT)
    assert get_call_names(calling, type="auto") == ["weather"] * 2
    assert get_call_names(calling, type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert get_call_names(calling, type="none") == []
    assert get_call_names(calling, type="tool", name="clock") == ["clock"]
    declining = serve_script(["No"], "--reasoning-parser", "none", **AGENT)
    body = VALID_BODY | {"tools": ANTHROPIC_TOOLS[1:], "tool_choice": {"type": "any"}, "temperature": 0}
    assert declining.call_endpoint(MESSAGES, **body)["content"][0]["name"] == "clock"


def test_output_format_is_enforced(tiny_daemon):
    schema = {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    config = {"format": {"type": "json_schema", "schema": schema}}
    message = create_client(tiny_daemon).messages.create(**VALID_BODY, output_config=config)
    assert json.loads(message.content[0].text) == {"a": 1}


def make_call(call_id):
    return {"type": "tool_use", "id": call_id, "name": "clock", "input": {"zone": "UTC"}}


def make_chat_call(call_id):
    return {"id": call_id, "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}


AGENT_HISTORY = [
    {"role": "user", "content": "Time?"},
    {
        "role": "user",
        "content": [{"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "from another server"},
            {"type": "redacted_thinking", "data": "x"},
            make_text("Looking."),
            *map(make_call, "abc"),
        ],
    },
    {
        "role": "user",
        "content": [
            make_text("Hurry.") | EPHEMERAL,
            {"type": "tool_result", "tool_use_id": "a", "content": [make_text("Noon"), IMAGE]},
            {"type": "tool_result", "tool_use_id": "b", "content": "No clock", "is_error": True},
            {"type": "tool_result", "tool_use_id": "c"},
        ],
    },
    {"role": "system", "content": "Reminder."},
]
AGENT_CHAT_HISTORY = [
    {"role": "system", "content": "Be brief.\nBe right."},
    {"role": "user", "content": "Time?\nT\nD"},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning": "Hm.",
        "tool_calls": [*map(make_chat_call, "abc")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Noon\n[Media omitted: this model reads only text.]"},
    {"role": "tool", "tool_call_id": "b", "content": "Error:\nNo clock"},
    {"role": "tool", "tool_call_id": "c", "content": ""},
    {"role": "user", "content": "Hurry."},
    {"role": "system", "content": "Reminder."},
]


def test_a_claude_code_request_makes_the_prompt_that_chat_would(serve_script):
    daemon = serve_script(["Hi"], "--block-size", 16, **AGENT)
    client = create_client(daemon)
    token_count = daemon.request_chat(AGENT_CHAT_HISTORY, tools=TOOLS)["usage"]["prompt_tokens"]
    for request_hash in "1a2b3", "ffff0":
        billing = make_text(f"x-anthropic-billing-header: cc_version=2.1.0; cch={request_hash};")
        fields = {
            "model": MODEL,
            "system": [billing, make_text("Be brief.") | EPHEMERAL, make_text("Be right.")],
            "messages": AGENT_HISTORY,
            "tools": [{"type": "web_search_20250305", "name": "web_search"}, *ANTHROPIC_TOOLS],
            "betas": ["claude-code-20250219", "unknown-2099-01-01"],
            "extra_body": {"context_management": {"edits": []}, "unknown": 1},
        }
        assert client.beta.messages.count_tokens(**fields).input_tokens == token_count
        with client.beta.messages.stream(**fields, max_tokens=32000, metadata={"user_id": "u"}) as stream:
            start_usage = next(iter(stream)).message.usage.model_copy()
            usage = stream.get_final_message().usage
        assert usage.input_tokens + usage.cache_read_input_tokens == token_count
        assert start_usage.input_tokens == usage.input_tokens <= 16  # so the tokens are the same too


def test_prefill_and_thinking_reach_the_template(serve_script):
    template = (
        "{{ enable_thinking }}"
        "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    client = create_client(serve_script(["Hi"], chat_template=template))

    def assert_prompt(expected, *messages, **fields):  # a prompt has a token for each byte
        response = client.messages.count_tokens(model=MODEL, messages=[*QUESTION, *messages], **fields)
        assert response.input_tokens == len(expected)

    assert_prompt("[Weather?]>")
    assert_prompt("[Weather?][It is", {"role": "assistant", "content": "It is"})
    assert_prompt("[Weather?]>", {"role": "assistant", "content": ""})
    assert_prompt("True[Weather?]>", thinking={"type": "adaptive"})
    assert_prompt("False[Weather?]>", thinking={"type": "disabled"})


def test_a_late_system_message_is_merged_for_a_template_that_rejects_it(serve_script):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    daemon = serve_script(["Hi"], chat_template=template)
    response = daemon.call_endpoint(COUNT_TOKENS, system="A", **make_content("system", make_text("B")))
    assert response == {"input_tokens": len("[A\n\nB][Weather?]")}


def test_system_messages_add_and_remove_tools(serve_script):
    daemon = serve_script(["Hi"], **AGENT)
    weather, clock = ANTHROPIC_TOOLS
    changes = make_content(
        "system",
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": clock}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    )
    expected = daemon.call_endpoint(COUNT_TOKENS, messages=QUESTION, tools=[clock])
    assert daemon.call_endpoint(COUNT_TOKENS, tools=[weather], **changes) == expected


def test_the_key_is_read_from_either_header(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--api-key", "secret")
    body = VALID_BODY | {"max_tokens": 1}
    create_client(daemon, api_key="secret").messages.create(**body)
    create_client(daemon, auth_token="secret", default_headers={"X-Api-Key": "stale"}).messages.create(**body)
    assert [model.id for model in create_client(daemon, api_key="secret").models.list()] == [MODEL]
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as raised:
        create_client(daemon, api_key="wrong").messages.create(**body)
    assert raised.value.body["error"]["type"] == "authentication_error"
    assert daemon.post("/v1/completions", {"prompt": "x"}, {"x-api-key": "secret"}).status == 401


def make_content(role, *blocks):
    return {"messages": [*QUESTION, {"role": role, "content": list(blocks)}]}


BAD_FIELDS = [
    ({"max_tokens": None}, "max_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": "." * 3000}]}, "prompt is too long: messages"),
    (make_content("user", IMAGE), "messages[1].content[0].type"),
    (make_content("user", {"type": "tool_result"}), "messages[1].content[0].tool_use_id"),
    (make_content("assistant", make_call("a") | {"input": []}), "messages[1].content[0].input"),
    ({"system": [IMAGE]}, "system[0].type"),
    ({"stop_sequences": [1]}, "stop_sequences"),
    ({"metadata": {"user_id": 1}}, "metadata.user_id"),
    ({"thinking": {"type": "deep"}}, "thinking.type"),
    ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
    ({"tools": [{"type": "bash_20250124"}, {"name": "<", "input_schema": {}}]}, "tools[1].name"),
    (
        {"tools": [{"name": "f", "strict": True, "input_schema": {"type": "array"}}]},
        "tools[0].input_schema.type",
    ),
    ({"tool_choice": {"type": "required"}}, "tool_choice.type"),
    ({"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}},
        "output_config.format",
    ),
    ({"n": 2}, "n"),
    ({"mcp_servers": [{}]}, "mcp_servers"),
]


def assert_error(response, status, error_type):
    body = response.json()
    assert (response.status, set(body), body["type"]) == (status, {"type", "error"}, "error"), body
    assert (set(body["error"]), body["error"]["type"]) == ({"type", "message"}, error_type)
    return body["error"]["message"]


@pytest.mark.parametrize("fields, path", BAD_FIELDS, ids=[path for _, path in BAD_FIELDS])
def test_a_bad_field_is_named_before_any_stream_starts(tiny_daemon, fields, path):
    response = tiny_daemon.post(MESSAGES, VALID_BODY | {"stream": True} | fields)
    assert assert_error(response, 400, "invalid_request_error").startswith(path + ": ")


def test_http_errors_have_the_format_of_the_api(tiny_daemon):
    assert_error(tiny_daemon.post(COUNT_TOKENS, b"{"), 400, "invalid_request_error")
    assert_error(tiny_daemon.post(MESSAGES, VALID_BODY | {"model": "other"}), 404, "not_found_error")
    assert_error(tiny_daemon.get("/v1/files", {"anthropic-version": "2023-06-01"}), 404, "not_found_error")
    assert_error(tiny_daemon.get(MESSAGES), 405, "invalid_request_error")
    assert_error(tiny_daemon.post(MESSAGES, b"", {"Content-Length": 1 << 30}), 413, "request_too_large")


def test_a_stream_that_fails_ends_with_an_error_event(serve_model, long_context_directory):
    daemon = serve_model(long_context_directory, "--shutdown-timeout", 0)
    body = VALID_BODY | {"max_tokens": 150_000, "extra_body": {"ignore_eos": True}}
    with (
        pytest.raises(anthropic.APIStatusError) as raised,
        create_client(daemon).messages.stream(**body) as stream,
    ):
        next(iter(stream))
        daemon.process.terminate()
        stream.until_done()
    assert raised.value.body["error"]["type"] == "overloaded_error"
    assert daemon.wait_for_exit() == 0
