"""/v1/responses, checked against the types of the openai package."""

import json

import checkpoints
import pytest
from harness import MODEL, Daemon
from wire import AGENT, CALL_ARGUMENTS, CALLS, CLOCK, QUESTION, REASONING, TOOLS, WEATHER, assert_rejected

pydantic = pytest.importorskip("pydantic")
types = pytest.importorskip("openai.types.responses")

FUNCTIONS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
EVENT = pydantic.TypeAdapter(types.ResponseStreamEvent)


@pytest.fixture(scope="module")
def agent_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("agent")
    checkpoints.write_scripted(directory, ["Hi"], **AGENT)
    with Daemon(directory) as daemon:
        yield daemon


def strip_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def respond_in_both_modes(daemon, **fields):
    """The non-streaming response, after asserting that the stream is well formed and has the same output."""
    non_streaming, events = (
        daemon.call_endpoint("/v1/responses", stream=stream, **({"input": "x"} | fields))
        for stream in (False, True)
    )
    types.Response.model_validate(non_streaming)
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds[:2] + kinds[-1:] == ["created", "in_progress", non_streaming["status"]]
    assert [kind for kind in kinds if kind.startswith("output_item")] == [
        "output_item.added",
        "output_item.done",
    ] * len(non_streaming["output"])

    output = events[-1]["response"]["output"]
    assert strip_ids(output) == strip_ids(non_streaming["output"])
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item in output:
        joined = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        text_key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"])
        assert joined == (item[text_key] if text_key else item["content"][0]["text"])
    return non_streaming


def test_text_with_the_openai_client(serve_script):
    daemon = serve_script(["Hi", " there"])
    client = daemon.create_client()
    response = client.responses.create(model=MODEL, input="x", instructions="Be brief.", metadata={"a": "b"})
    assert (response.output_text, response.status, response.usage.output_tokens) == (
        "Hi there",
        "completed",
        3,
    )
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    with client.responses.stream(model=MODEL, input="x") as stream:
        assert [event.delta for event in stream if event.type == "response.output_text.delta"] == [
            "Hi",
            " there",
        ]
        assert stream.get_final_response().output_text == "Hi there"

    truncated = respond_in_both_modes(daemon, max_output_tokens=1)
    assert (truncated["status"], truncated["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    scored = respond_in_both_modes(daemon, include=["message.output_text.logprobs"], top_logprobs=2)
    assert [entry["token"] for entry in scored["output"][0]["content"][0]["logprobs"]][:2] == ["Hi", " there"]
    assert respond_in_both_modes(daemon, stop="Hi")["output"][0]["content"][0]["text"] == ""


def test_reasoning_text_and_calls_are_items_in_order(serve_script):
    pieces = [*REASONING, "Looking.", *CALLS]
    daemon = serve_script(pieces, **AGENT)
    response = respond_in_both_modes(daemon, tools=FUNCTIONS, reasoning={"effort": "low"})
    reasoning, message, *calls = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Two cities.", "Looking.")
    assert [json.loads(call["arguments"]) for call in calls] == CALL_ARGUMENTS
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(REASONING)
    for count in range(1, len(pieces)):
        assert (
            respond_in_both_modes(daemon, tools=FUNCTIONS, max_output_tokens=count)["status"] == "incomplete"
        )


def test_a_tool_loop_makes_the_prompt_that_chat_would(serve_script):
    daemon = serve_script([*REASONING, "Looking.", *CALLS], "--block-size", 16, **AGENT)
    client = daemon.create_client()
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    with client.responses.stream(model=MODEL, input=[question], tools=FUNCTIONS) as stream:
        output = stream.get_final_response().output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"} for call in output[2:]
    ]

    assistant_message = daemon.request_chat("Weather?", tools=TOOLS)["choices"][0]["message"]
    tool_messages = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Snow"}
        for call in assistant_message["tool_calls"]
    ]
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    response = daemon.request_chat([*history, assistant_message, *tool_messages], tools=TOOLS, max_tokens=1)
    count = response["usage"]["prompt_tokens"]
    usage = client.responses.create(
        model=MODEL, instructions="Be brief.", input=[question, *output, *results], tools=FUNCTIONS
    ).usage
    assert usage.input_tokens == count
    assert usage.input_tokens_details.cached_tokens >= count - 16  # so the tokens are the same too


def test_an_unclosed_call_is_incomplete_when_output_follows_it(serve_script):
    daemon = serve_script([*CALLS[:6], "3\n", *CALLS[7:]], **AGENT)
    response = respond_in_both_modes(daemon, tools=FUNCTIONS)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert len(response["output"]) > 1


def test_a_named_function_is_called(serve_script):
    daemon = serve_script(["No"], "--reasoning-parser", "none", **AGENT)
    response = respond_in_both_modes(
        daemon, tools=FUNCTIONS, tool_choice={"type": "function", "name": "clock"}, temperature=0
    )
    assert [(item["name"], json.loads(item["arguments"])) for item in response["output"]] == [("clock", {})]


PATCH_TOOL = {
    "type": "custom",
    "name": "patch",
    "description": "Edits.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
CODEX_TOOLS = [
    {"type": "web_search"},
    PATCH_TOOL,
    {"type": "namespace", "name": "time", "description": "", "tools": [FUNCTIONS[1], PATCH_TOOL]},
]


def make_call_pieces(name, arguments):
    return [
        "<tool_call>",
        f'\n{{"name": "{name}", "arguments": ',
        json.dumps(arguments),
        "}\n",
        "</tool_call>",
    ]


def test_custom_and_namespaced_tools_round_trip(serve_script):
    calls = [("patch", {"input": 'a\n"b"'}), ("time__clock", {}), ("time__patch", {"input": ""})]
    daemon = serve_script(
        [piece for call in calls for piece in make_call_pieces(*call)], "--block-size", 16, **AGENT
    )
    output = respond_in_both_modes(daemon, tools=CODEX_TOOLS)["output"]
    assert strip_ids(output) == [
        {"type": "custom_tool_call", "status": "completed", "name": "patch", "input": 'a\n"b"'},
        {
            "type": "function_call",
            "status": "completed",
            "name": "clock",
            "namespace": "time",
            "arguments": "{}",
        },
        {
            "type": "custom_tool_call",
            "status": "completed",
            "name": "patch",
            "namespace": "time",
            "input": "",
        },
    ]
    choice = {"type": "function", "name": "clock", "namespace": "time"}
    chosen = respond_in_both_modes(daemon, tools=CODEX_TOOLS, tool_choice=choice, temperature=0)["output"]
    assert strip_ids(chosen) == strip_ids(output[1:2])

    patch = {
        "description": "Edits.\n\nThe input must match this lark grammar:\nstart: /.+/",
        "parameters": {
            "type": "object",
            "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
            "required": ["input"],
        },
    }
    functions = [{"name": "patch"} | patch, CLOCK | {"name": "time__clock"}, {"name": "time__patch"} | patch]
    chat_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    history = [*QUESTION, {"role": "assistant", "reasoning": "Hm.", "tool_calls": chat_calls}]
    history += [{"role": "tool", "content": "Done"}] * 3
    tools = [{"type": "function", "function": function} for function in functions]
    count = daemon.request_chat(history, tools=tools, max_tokens=1)["usage"]["prompt_tokens"]

    reasoning = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Hm."}],
        "encrypted_content": "x",
    }
    results = [
        {"type": call["type"] + "_output", "call_id": call["call_id"], "output": "Done"} for call in output
    ]
    items = [*QUESTION, reasoning, {"type": "web_search_call"}, *output, *results]
    additional_tools = {"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS}
    for fields in {"input": items, "tools": CODEX_TOOLS}, {"input": [additional_tools, *items]}:
        usage = daemon.call_endpoint("/v1/responses", **fields, max_output_tokens=1)["usage"]
        assert usage["input_tokens"] == count
        assert usage["input_tokens_details"]["cached_tokens"] >= count - 16


@pytest.mark.parametrize("arguments", ['{"path": "a.t', "{", "[]", "7", "{}}"])
def test_history_may_have_malformed_arguments(agent_daemon, arguments):
    call, error = {"name": "clock", "arguments": arguments}, "Invalid JSON"
    history = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": error},
    ]
    tokens = agent_daemon.call_endpoint("/tokenize", messages=history)["tokens"]
    prompt = agent_daemon.call_endpoint("/detokenize", tokens=tokens)["prompt"]
    assert json.dumps({"INVALID_JSON": arguments}) in prompt
    assert agent_daemon.request_chat(history)["usage"]["prompt_tokens"] == len(tokens)
    items = [
        *QUESTION,
        {"type": "function_call", "call_id": "a"} | call,
        {"type": "function_call_output", "call_id": "a", "output": error},
    ]
    assert agent_daemon.call_endpoint("/v1/responses", input=items)["usage"]["input_tokens"] == len(tokens)


def test_conversations_are_rewritten_for_a_template_that_rejects_them(serve_script):
    template = (
        "{% for t in tools or [] %}{{ t.function.description + '<tool_call>' }}{% endfor %}"
        "{% for m in messages %}{% if m.thinking and m.content and m.tool_calls %}"
        "{{ raise_exception('pass content or thinking') }}{% endif %}"
        "{% if m.role == 'user' and not loop.first and loop.previtem.role in ['user', 'tool'] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
    )
    daemon = serve_script(["Hi"], chat_template=template)
    items = [
        *[{"role": "user", "content": text} for text in "ab"],
        {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "c"},
        {"role": "user", "content": "d"},
    ]
    usage = daemon.call_endpoint("/v1/responses", input=items)["usage"]
    assert usage["input_tokens"] == len("[user:a\nb][assistant:][tool:c\nd]")
    assert_rejected(daemon.post("/v1/chat/completions", {"messages": items[:2]}), None)
    daemon.call_endpoint("/tokenize", messages=QUESTION, tools=TOOLS)
    turn = {
        "role": "assistant",
        "reasoning": "a",
        "content": "b",
        "tool_calls": [{"function": {"name": "clock"}}],
    }
    assert daemon.call_endpoint("/tokenize", messages=[turn])["count"] == len("[assistant:a\nb]")


UNENFORCEABLE = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}
BAD_FIELDS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"background": True}, "background"),
    ({"input": None}, "input"),
    ({"input": "." * 3000}, "input"),
    ({"input": [1]}, "input[0]"),
    ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
    ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
    ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
    ({"tools": [{"type": "unknown"}]}, "tools[0].type"),
    ({"tools": [*CODEX_TOOLS, {"type": "function", "name": "time__clock"}]}, "tools[3].name"),
    (
        {"tools": [{"type": "namespace", "name": "a", "tools": [PATCH_TOOL | {"name": "<"}]}]},
        "tools[0].tools[0].name",
    ),
    ({"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"tools": TOOLS}, "tools[0].name"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"text": {"format": UNENFORCEABLE}}, "text.format"),
    ({"max_output_tokens": 5000}, "max_output_tokens"),
    ({"temperature": -1}, "temperature"),
]


@pytest.mark.parametrize("fields, param", BAD_FIELDS, ids=lambda value: str(value)[:40])
def test_a_bad_field_is_named_before_any_stream_starts(tiny_daemon, fields, param):
    assert_rejected(tiny_daemon.post("/v1/responses", {"input": "x", "stream": True} | fields), param)
