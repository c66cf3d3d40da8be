"""The status, `param` and `code` of each route's errors, which are part of the API.

No test here asserts on a message: messages may be reworded. The codes server_shutting_down and
server_overloaded are tested in test_daemon.py and test_load.py.
"""

from dataclasses import dataclass

import checkpoints
import pytest
from harness import Daemon

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
USER_MESSAGE = {"role": "user", "content": "x"}
VALID_BODIES = {
    COMPLETIONS: {"prompt": "x"},
    CHAT: {"messages": [USER_MESSAGE]},
    RESPONSES: {"input": "x"},
    TOKENIZE: {"prompt": "x"},
    DETOKENIZE: {"tokens": [1]},
}
VOCAB_SIZE = 515
LONG_TEXT = "." * 3000  # the context length is 2,048
OVERSIZED_TEXT = "." * ((8 << 20) + 1)
UNSUPPORTED_SCHEMA = {"type": "array", "uniqueItems": True}
UNSUPPORTED_PARAMETERS = {"type": "object", "properties": {"a": UNSUPPORTED_SCHEMA}}
SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"schema": UNSUPPORTED_SCHEMA}}
CONTEXT_EXCEEDED = "context_length_exceeded"


@dataclass
class Case:
    """`fields` override the route's valid body. The rest is the expected error."""

    fields: dict
    param: str | None
    code: str | None = None
    status: int = 400


def make_field_cases(**fields):
    """One case per top-level field, whose name is the expected param."""
    return [Case({name: value}, name) for name, value in fields.items()]


def make_tools(**members):
    return {"tools": [{"type": "function", "function": {"name": "f"} | members}]}


def make_history(**members):
    """Invalid members go in the second message, so that the param must have the right index."""
    return {"messages": [USER_MESSAGE, {"role": "assistant", "content": "x"} | members]}


def make_tool_call(**members):
    return make_history(tool_calls=[{"function": {"name": "f", "arguments": "{}"}} | members])


MODEL_CASES = [Case({"model": 1}, "model"), Case({"model": "other"}, "model", "model_not_found", 404)]
SAMPLING_CASES = [
    *make_field_cases(temperature=-1, top_p=2, top_k=-2, min_p=2, seed="a", min_tokens=3000, ignore_eos=1),
    *make_field_cases(presence_penalty=3, frequency_penalty=3, repetition_penalty=0, priority="a", stream=1),
    *make_field_cases(stop=[1], stop_token_ids=1, logit_bias={"a": 1}, skip_special_tokens=1),
    *make_field_cases(user=1, safety_identifier=1, cache_salt="s" * 2000, prompt_cache_key=1),
    Case({"stop_token_ids": [1, VOCAB_SIZE]}, "stop_token_ids[1]"),
]
COMPLETION_AND_CHAT_CASES = [
    *make_field_cases(n=0, best_of=2, max_tokens=-1, max_completion_tokens="a", truncate_prompt_tokens=-2),
    *make_field_cases(use_beam_search=True, guided_regex="(", prompt_logprobs=21, response_format="json"),
    Case({"max_tokens": 3000}, "max_tokens", CONTEXT_EXCEEDED),
    Case({"max_completion_tokens": 3000}, "max_completion_tokens", CONTEXT_EXCEEDED),
    Case({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    Case({"response_format": {"type": "yaml"}}, "response_format.type"),
    Case({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    Case({"response_format": SCHEMA_FORMAT}, "response_format"),
    Case({"guided_json": UNSUPPORTED_SCHEMA}, "guided_json"),
    Case({"structured_outputs": {"json": UNSUPPORTED_SCHEMA}}, "structured_outputs.json"),
    Case({"structured_outputs": {"json": '{"type": '}}, "structured_outputs.json"),
    Case({"guided_json": "[]"}, "guided_json"),
    Case({"guided_json": "{}", "structured_outputs": {"json": "{}"}}, "structured_outputs.json"),
    Case({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
]
COMPLETION_CASES = [
    *make_field_cases(prompt=None, suffix="x", echo=1, logprobs=21, add_special_tokens=1),
    *[Case({"prompt": prompt}, "prompt") for prompt in ("", 5, ["a"] * 3000)],
    Case({"prompt": [1, "a"]}, "prompt[1]"),
    Case({"prompt": ["a", 1]}, "prompt[1]"),
    Case({"prompt": [[1], [2, VOCAB_SIZE]]}, "prompt[1][1]"),
    Case({"prompt": LONG_TEXT}, "prompt", CONTEXT_EXCEEDED),
    Case({"prompt": ["a", OVERSIZED_TEXT]}, "prompt[1]", CONTEXT_EXCEEDED),
    Case({"prompt": [1] * 2000, "n": 128, "echo": True, "logprobs": 20}, "prompt"),
    Case({"prompt": ["a"] * 16, "n": 128, "max_tokens": 2000, "logprobs": 20}, "logprobs"),
]
# Raised while the chat template is rendered, for chat completions and for /tokenize.
TEMPLATE_CASES = [
    *make_field_cases(
        messages=[], documents=1, chat_template_kwargs=1, chat_template="x", reasoning_effort=1
    ),
    Case({"messages": [1]}, "messages[0]"),
    Case(make_history(role="robot"), "messages[1].role"),
    Case(make_history(content=1), "messages[1].content"),
    Case(make_history(content=["a", "b", {}]), "messages[1].content[2].type"),
    Case(make_history(content=[{"type": "image_url"}]), "messages[1].content[0].type"),
    Case(make_history(content=[{"type": "text"}]), "messages[1].content[0].text"),
    Case(make_history(content=[{"type": "refusal"}]), "messages[1].content[0].refusal"),
    *[
        Case(make_history(**{key: 1}), f"messages[1].{key}")
        for key in ("name", "tool_call_id", "reasoning_content", "tool_calls")
    ],
    Case(make_tool_call(type="custom"), "messages[1].tool_calls[0].type"),
    Case(make_tool_call(id=1), "messages[1].tool_calls[0].id"),
    Case(make_tool_call(function={}), "messages[1].tool_calls[0].function.name"),
    Case(
        make_tool_call(function={"name": "f", "arguments": []}),
        "messages[1].tool_calls[0].function.arguments",
    ),
    Case({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
    Case({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    Case({"tools": {}}, "tools"),
    Case({"tools": make_tools()["tools"] * 1025}, "tools"),
    Case({"tools": [1]}, "tools[0]"),
    Case({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    Case({"tools": [{"type": "function"}]}, "tools[0].function"),
    *[
        Case(make_tools(**{key: 1}), f"tools[0].function.{key}")
        for key in ("name", "description", "parameters", "strict")
    ],
]
CHAT_CASES = [
    *make_field_cases(messages=None, logprobs=1, top_logprobs=2, modalities=["audio"], audio={}, echo=True),
    *make_field_cases(functions=[{"name": "f"}], parallel_tool_calls=1, include_reasoning=1),
    Case(make_history(content=LONG_TEXT), "messages", CONTEXT_EXCEEDED),
    *[
        Case({"tool_choice": choice}, "tool_choice")
        for choice in ("required", "any", {"function": {"name": "g"}})
    ],
    Case({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
    Case(make_tools(strict=True, parameters={"type": "array"}), "tools[0].function.parameters.type"),
    Case(make_tools(strict=True, parameters=UNSUPPORTED_PARAMETERS), "tools"),
    Case(make_tools(strict=True) | {"response_format": SCHEMA_FORMAT}, "response_format"),
    Case(make_tools(strict=True) | {"guided_json": UNSUPPORTED_SCHEMA}, "guided_json"),
]
FUNCTION_TOOL = {"type": "function", "name": "f", "strict": True}
RESPONSE_CASES = [
    *make_field_cases(input=None, instructions=1, metadata=1, include=1, tools=1, tool_choice="required"),
    *make_field_cases(previous_response_id="a", background=True, max_output_tokens=0, chat_template_kwargs=1),
    Case({"input": LONG_TEXT}, "input", CONTEXT_EXCEEDED),
    Case({"max_output_tokens": 3000}, "max_output_tokens", CONTEXT_EXCEEDED),
    Case({"input": [1]}, "input[0]"),
    Case({"input": [USER_MESSAGE, {"role": "robot", "content": "x"}]}, "input[1].role"),
    Case({"input": [{"type": "item_reference"}]}, "input[0].type"),
    Case({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
    Case({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
    Case({"reasoning": {"effort": 1}}, "reasoning.effort"),
    Case({"tools": [{"type": "unknown"}]}, "tools[0].type"),
    Case({"tools": [{"type": "function"}]}, "tools[0].name"),
    Case({"tools": [FUNCTION_TOOL | {"parameters": UNSUPPORTED_PARAMETERS}]}, "tools"),
    Case({"tool_choice": {"type": "function"}}, "tool_choice.name"),
    Case({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
    Case({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    Case({"text": {"format": {"type": "json_schema", "schema": UNSUPPORTED_SCHEMA}}}, "text.format"),
    Case({"metadata": {"a": OVERSIZED_TEXT}}, None),
    Case({"input": OVERSIZED_TEXT}, "input", CONTEXT_EXCEEDED),
    Case({"tools": [{"type": "web_search"}, FUNCTION_TOOL | {"name": "<"}]}, "tools[1].name"),
    *make_field_cases(n=2, prompt_logprobs=1, return_token_ids=True),
]
TOKENIZE_CASES = [
    *make_field_cases(prompt=1, return_token_strs=1, add_special_tokens=1),
    Case({"prompt": OVERSIZED_TEXT}, "prompt", CONTEXT_EXCEEDED),
    *[Case(VALID_BODIES[CHAT] | case.fields, case.param) for case in TEMPLATE_CASES],
]
DETOKENIZE_CASES = [Case({"tokens": None}, "tokens"), Case({"tokens": [1, VOCAB_SIZE]}, "tokens[1]")]
CASES_BY_ROUTE = {
    COMPLETIONS: SAMPLING_CASES + COMPLETION_AND_CHAT_CASES + COMPLETION_CASES,
    CHAT: SAMPLING_CASES + COMPLETION_AND_CHAT_CASES + TEMPLATE_CASES + CHAT_CASES,
    RESPONSES: SAMPLING_CASES + RESPONSE_CASES,
    TOKENIZE: TOKENIZE_CASES,
    DETOKENIZE: DETOKENIZE_CASES,
}


def assert_error(response, status, param, code):
    assert response.status == status, response.body[:500]
    error = response.json()["error"]
    expected_type = {401: "authentication_error", 500: "server_error"}.get(status, "invalid_request_error")
    assert (error["param"], error["code"], error["type"]) == (param, code, expected_type), error


@pytest.mark.parametrize(
    "route, case",
    [
        pytest.param(route, case, id=f"{route}-{case.param}")
        for route, cases in CASES_BY_ROUTE.items()
        for case in MODEL_CASES + cases
    ],
)
def test_invalid_field_sets_param_and_code(tiny_daemon, route, case):
    response = tiny_daemon.post(route, VALID_BODIES[route] | case.fields)
    assert_error(response, case.status, case.param, case.code)


@pytest.mark.parametrize("route", VALID_BODIES)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"prompt: x"])
def test_malformed_body_has_no_param(tiny_daemon, route, body):
    assert_error(tiny_daemon.post(route, body), 400, None, None)


PREFLIGHT_HEADERS = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize(
    "method, path, headers, status, param, code",
    [
        ("GET", "/v1/models/other", None, 404, "model", "model_not_found"),
        ("GET", "/v1/other", None, 404, None, "unknown_url"),
        ("GET", CHAT, None, 405, None, None),
        ("POST", "/v1/models", None, 405, None, None),
        ("OPTIONS", CHAT, PREFLIGHT_HEADERS, 403, None, None),
        ("POST", CHAT, {"Content-Length": "a"}, 400, None, None),
        ("POST", CHAT, {"Content-Length": 1 << 30}, 413, None, None),
        ("POST", CHAT, {"Content-Encoding": "gzip"}, 415, None, None),
    ],
)
def test_http_error_sets_param_and_code(tiny_daemon, method, path, headers, status, param, code):
    assert_error(tiny_daemon.request(method, path, headers=headers), status, param, code)


def test_missing_api_key_sets_code(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--api-key", "key")
    assert_error(daemon.post(CHAT, VALID_BODIES[CHAT]), 401, None, "invalid_api_key")


def test_missing_chat_template_sets_param(serve_model, tmp_path):
    daemon = serve_model(checkpoints.write_tiny(tmp_path, chat_template=None))
    assert_error(daemon.post(CHAT, VALID_BODIES[CHAT]), 400, "messages", None)


@pytest.fixture(scope="module")
def failing_template_daemon(tmp_path_factory):
    """Its chat template omits the messages' text, and fails when a template variable requests it."""
    source = (
        "{% if reason %}{{ raise_exception(reason) }}{% endif %}{% if operand %}{{ operand + 1 }}{% endif %}"
        "{{ messages[0].content|length }}"
    )
    with Daemon(checkpoints.write_tiny(tmp_path_factory.mktemp("template"), chat_template=source)) as daemon:
        yield daemon


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"chat_template_kwargs": {"reason": "messages: resembles a field path"}}, None),
        ({"chat_template_kwargs": {"operand": "a"}}, None),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_template_failure_sets_param_only_for_a_request_field(failing_template_daemon, fields, param):
    assert_error(failing_template_daemon.post(CHAT, VALID_BODIES[CHAT] | fields), 400, param, None)


def test_engine_validation_sets_param(serve_model, tmp_path):
    """min_tokens bans the end token with a bias, which exceeds the engine's limit of 1,024 biases."""
    daemon = serve_model(checkpoints.write_tiny(tmp_path, vocab_size=2048))
    fields = {"prompt": "x", "min_tokens": 1, "logit_bias": dict.fromkeys(range(1024), 1)}
    assert_error(daemon.post(COMPLETIONS, fields), 400, "logit_bias", None)


def test_engine_failure_sets_code(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--debug-failing-step", 3)
    assert_error(daemon.post(COMPLETIONS, {"prompt": "x", "ignore_eos": True}), 500, None, "engine_failed")
    assert daemon.wait_for_exit() == 1
