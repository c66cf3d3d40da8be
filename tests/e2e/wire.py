"""Request data and checks on responses that several test files share."""

import functools
import json
from pathlib import Path

import pytest
from harness import BINARY, SHARED_DATA

SCHEMAS = SHARED_DATA / "openai" / "schemas.json"

QUESTION = [{"role": "user", "content": "Weather?"}]
WORDS = ["One", " two", " th", "ree", " four", " five"]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
TOKENS_AS_IDS = {"return_tokens_as_token_ids": True}
HIGH_TEMPERATURE = {"temperature": 100}  # nearly uniform sampling: only a grammar constrains the output
SHORT_REQUEST = {"prompt": "x", "max_tokens": 2, "ignore_eos": True}
LONG_REQUEST = SHORT_REQUEST | {"max_tokens": 150_000}

requires_address_space_limit = pytest.mark.skipif(
    any(symbol in Path(BINARY).read_bytes() for symbol in (b"__asan_init", b"__tsan_init")),
    reason="a sanitizer reserves terabytes of address space",
)

# The smallest template that shows tools and reasoning the way Qwen's do.
AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools>\n"
    'Reply <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if open_thinking %}<think>\n{% endif %}{% endif %}"
)
AGENT = {
    "chat_template": AGENT_TEMPLATE,
    "added_tokens": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
}

WEATHER_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": WEATHER_PARAMETERS}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]

REASONING = ["<think>", "Two", " cities", ".", "</think>"]
CALLS = [
    "<tool_call>", '\n{"na', 'me": "wea', 'ther", "arguments": {"city', '": "Os', 'lo", "days": ', "3}}\n",
    "</tool_call>", "\n",
    "<tool_call>", '\n{"name": "weather", "arguments"', ': {"city": "Åre", "days": 1', "}}", "\n",
    "</tool_call>",
]  # fmt: skip
CALL_ARGUMENTS = [{"city": "Oslo", "days": 3}, {"city": "Åre", "days": 1}]


def allow_nulls(node):
    """OpenAPI 3.0's `nullable`, which OpenAI's schemas still use, as JSON Schema."""
    if isinstance(node, list):
        return [allow_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    inner = {key: allow_nulls(value) for key, value in node.items()}
    return {"anyOf": [inner, {"type": "null"}]} if node.get("nullable") is True else inner


@functools.cache
def load_openai_schemas():
    if not SCHEMAS.exists():
        pytest.skip(f"{SCHEMAS} is absent")
    components = json.loads(SCHEMAS.read_text())["components"]
    # They have no chunk for /v1/completions, and overlook that an echoed first token has no probability.
    choice = components["schemas"]["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    choice["finish_reason"]["nullable"] = True
    for column in "token_logprobs", "top_logprobs":
        choice["logprobs"]["anyOf"][0]["properties"][column]["items"]["nullable"] = True
    return allow_nulls(components)


def assert_matches_openai(name, value):
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": load_openai_schemas()})


def assert_matches_weather_schema(text):
    """WEATHER_PARAMETERS by hand, for machines without jsonschema."""
    arguments = json.loads(text)
    assert set(arguments) == {"city", "days"}, text
    assert isinstance(arguments["city"], str) and len(arguments["city"]) <= 12, text
    assert arguments["days"] in range(1, 10), text


def assert_rejected(response, param, status=400, message_part=""):
    assert response.status == status, response.body[:500]
    assert response.headers["Content-Type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["param"] == param, error
    assert message_part in error["message"]
    return error


def get_choice_deltas(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def join_completion(chunks, index=0):
    """A streamed choice of /v1/completions, joined into its non-streaming form."""
    first, *rest = deltas = get_choice_deltas(chunks, index)
    assert [delta["finish_reason"] is None for delta in deltas] == [True] * len(rest) + [False]
    joined = first | deltas[-1] | {"text": "".join(delta["text"] for delta in deltas)}
    if "token_ids" in first:
        joined["token_ids"] = [token for delta in deltas for token in delta["token_ids"]]
    if first["logprobs"]:
        joined["logprobs"] = {
            key: [x for delta in deltas for x in delta["logprobs"][key]] for key in first["logprobs"]
        }
    return joined


def join_chat(chunks, index=0):
    """A streamed chat choice, joined and summarised as by `summarise_choice`."""
    choices = get_choice_deltas(chunks, index)
    assert choices[0]["delta"]["role"] == "assistant"
    assert all(choice["finish_reason"] is None for choice in choices[:-1])
    calls = []
    for delta in (call for choice in choices for call in choice["delta"].get("tool_calls", [])):
        if "id" in delta:
            assert delta["type"] == "function"
            calls.append([delta["function"]["name"], ""])
        assert delta["index"] == len(calls) - 1
        calls[-1][1] += delta["function"]["arguments"]
    texts = {
        key: "".join(choice["delta"].get(key, "") for choice in choices)
        for key in ("content", "reasoning", "reasoning_content")
    }
    return texts | {"calls": calls, "finish_reason": choices[-1]["finish_reason"]}


def summarise_choice(choice):
    message = choice["message"]
    calls = [
        [call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", [])
    ]
    texts = {key: message.get(key) or "" for key in ("content", "reasoning", "reasoning_content")}
    return texts | {"calls": calls, "finish_reason": choice["finish_reason"]}


def generate_tokens(daemon, prompt="hello", **fields):
    return daemon.request_completion(prompt, **(GREEDY | fields))["choices"][0]["token_ids"]


def chat_in_both_modes(daemon, messages="x", **fields):
    """The summary of the first choice, which must be the same streaming and non-streaming."""
    non_streaming = summarise_choice(daemon.request_chat(messages, **fields)["choices"][0])
    assert join_chat(daemon.request_chat(messages, stream=True, **fields)) == non_streaming
    return non_streaming


def complete_in_both_modes(daemon, prompt="x", **fields):
    fields = {"max_tokens": 100} | fields
    non_streaming = daemon.request_completion(prompt, **fields)["choices"][0]
    assert join_completion(daemon.request_completion(prompt, stream=True, **fields)) == non_streaming
    return non_streaming
