"""/v1/chat/completions: from messages to a prompt, and the shape of the response."""

import json

import checkpoints
import pytest
from wire import (
    AGENT,
    CALLS,
    REASONING,
    TOOLS,
    assert_matches_openai,
    assert_rejected,
    chat_in_both_modes,
    get_choice_deltas,
    join_chat,
)

HELLO = [{"role": "user", "content": "hello"}]


def render_prompt(daemon, messages, **fields):
    """The text that the model is given, which /tokenize must agree with."""
    tokens = daemon.request_chat(messages, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
    assert daemon.call_endpoint("/tokenize", messages=messages, **fields)["tokens"] == tokens
    return daemon.call_endpoint("/detokenize", tokens=tokens)["prompt"]


def test_responses_match_openai_s_schemas(serve_script):
    daemon = serve_script([*REASONING, "Looking.", *CALLS], **AGENT)
    for fields in {}, {"tools": TOOLS, "logprobs": True, "top_logprobs": 2, "n": 2}, {"max_tokens": 2}:
        assert_matches_openai("CreateChatCompletionResponse", daemon.request_chat(**fields))
        for chunk in daemon.request_chat(stream=True, stream_options={"include_usage": True}, **fields):
            assert_matches_openai("CreateChatCompletionStreamResponse", chunk)


def test_an_empty_choice_is_an_empty_string(serve_script):
    daemon = serve_script([])
    assert daemon.request_chat()["choices"][0]["message"]["content"] == ""
    assert chat_in_both_modes(daemon)["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 3}, {"max_completion_tokens": 3}, {"max_completion_tokens": 3, "max_tokens": 9}]
)
def test_either_name_limits_the_output(tiny_daemon, fields):
    response = tiny_daemon.request_chat(ignore_eos=True, **fields)
    assert (response["usage"]["completion_tokens"], response["choices"][0]["finish_reason"]) == (3, "length")


def test_by_default_the_output_may_fill_the_context(tiny_daemon):
    assert tiny_daemon.request_chat("." * 1950, ignore_eos=True)["usage"]["total_tokens"] == 2048
    response = tiny_daemon.post(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "." * 2048}], "stream": True}
    )
    assert assert_rejected(response, "messages", message_part="2048")["code"] == "context_length_exceeded"


def test_choices_differ_and_are_the_same_when_streamed(tiny_daemon):
    fields = {
        "n": 3,
        "seed": 5,
        "max_tokens": 20,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
        "return_token_ids": True,
    }
    non_streaming, chunks = (
        tiny_daemon.request_chat(**fields),
        tiny_daemon.request_chat(stream=True, **fields),
    )
    assert len({tuple(choice["token_ids"]) for choice in non_streaming["choices"]}) == 3
    assert chunks[0]["prompt_token_ids"] == non_streaming["prompt_token_ids"]
    for index, choice in enumerate(non_streaming["choices"]):
        deltas, entries = get_choice_deltas(chunks, index), choice["logprobs"]["content"]
        assert join_chat(chunks, index)["content"] == choice["message"]["content"]
        assert [token for delta in deltas for token in delta.get("token_ids", [])] == choice["token_ids"]
        assert [
            entry for delta in deltas if delta["logprobs"] for entry in delta["logprobs"]["content"]
        ] == entries
        for entry in entries:
            best = [other["logprob"] for other in entry["top_logprobs"]]
            assert len(best) == 20 and best == sorted(best, reverse=True) and best[0] >= entry["logprob"]


def test_logprob_bytes_concatenate_to_the_output(serve_script):
    response = serve_script([b"\xc3", b"\xa9!"]).request_chat(logprobs=True, max_tokens=2)
    entries = response["choices"][0]["logprobs"]["content"]
    assert [(entry["bytes"], entry["top_logprobs"]) for entry in entries] == [
        ([0xC3], []),
        ([0xA9, 0x21], []),
    ]


def test_a_nul_does_not_truncate_the_prompt(tiny_daemon):
    messages = [{"role": "user", "content": "a\0b"}, {"role": "user", "content": "c"}]
    assert (
        render_prompt(tiny_daemon, messages)
        == "<|im_start|>user\na\0b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_parts_are_joined_by_a_newline(tiny_daemon, role):
    message = {"role": role} | ({"tool_call_id": "c"} if role == "tool" else {})
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    prompt = render_prompt(tiny_daemon, [message | {"content": parts}])
    assert prompt == render_prompt(tiny_daemon, [message | {"content": "one\ntwo"}])
    assert prompt.startswith(f"<|im_start|>{'system' if role == 'developer' else role}\none\ntwo")


def test_the_prompt_can_end_without_a_new_turn_or_inside_the_last(tiny_daemon):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert render_prompt(tiny_daemon, messages, add_generation_prompt=False).endswith("Well,<|im_end|>\n")
    assert render_prompt(tiny_daemon, messages, continue_final_message=True).endswith("assistant\nWell,")


def test_a_template_from_a_file_gets_kwargs_and_its_exception_is_a_400(serve_model, tiny_directory, tmp_path):
    source = "{% if veto %}{{ raise_exception('No \"' + veto + '\"') }}{% endif %}"
    source += "{{ mood }}:{{ messages[0].content }}"
    (tmp_path / "chat.jinja").write_text(
        source + "{% for i in range(loops or 0) %}{% for j in range(loops) %}{% endfor %}{% endfor %}"
    )
    daemon = serve_model(tiny_directory, "--chat-template", tmp_path / "chat.jinja")
    assert render_prompt(daemon, HELLO, chat_template_kwargs={"mood": 1.0}) == "1.0:hello"
    for kwargs, message_part in ({"veto": "way"}, 'No "way"'), ({"loops": 100_000}, "steps"):
        response = daemon.post(
            "/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": kwargs, "stream": True}
        )
        assert response.status == 400 and message_part in response.json()["error"]["message"]


def test_bos_comes_once_in_chat_and_in_completions(serve_model, tmp_path):
    checkpoints.write_tiny(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content }}")
    tokenizer, bos = json.loads((tmp_path / "tokenizer.json").read_text()), checkpoints.BOS_TOKEN
    bos_id = next(token["id"] for token in tokenizer["added_tokens"] if token["content"] == bos)
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": special,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    daemon = serve_model(tmp_path)
    assert render_prompt(daemon, HELLO) == bos + "hello"
    response = daemon.request_completion("AB", max_tokens=0, echo=True, logprobs=0, return_token_ids=True)
    choice = response["choices"][0]
    assert (choice["prompt_token_ids"], choice["text"], choice["logprobs"]["text_offset"]) == (
        [bos_id, 65, 66],
        "AB",
        [0, 0, 1],
    )
    assert daemon.call_endpoint("/tokenize", prompt="AB", add_special_tokens=False)["tokens"] == [65, 66]


def test_null_is_absent(tiny_daemon):
    names = "tools tool_choice parallel_tool_calls logprobs top_logprobs max_completion_tokens"
    names += " response_format audio"
    names += " modalities functions function_call chat_template_kwargs add_generation_prompt reasoning_effort"
    message = HELLO[0] | {"name": None, "tool_calls": None}
    response = tiny_daemon.request_chat([message], max_tokens=1, **dict.fromkeys(names.split()))
    assert response["usage"]["completion_tokens"] == 1


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
BAD_FIELDS = [
    *[({"messages": messages}, "messages") for messages in (None, [], "hello")],
    ({"messages": [1]}, "messages[0]"),
    ({"messages": [{"content": "x"}]}, "messages[0].role"),
    ({"messages": [*HELLO, {"role": "user", "content": 1}]}, "messages[1].content"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    *[({name: value}, name) for name, value in {
        "max_tokens": 0, "max_completion_tokens": 5000, "logprobs": 1, "top_logprobs": 2, "tools": {},
        "tool_choice": "required", "chat_template_kwargs": [], "chat_template": "x", "modalities": ["audio"],
        "audio": {}, "functions": [{"name": "f"}], "web_search_options": {}, "prompt_logprobs": 1,
    }.items()],
]  # fmt: skip


@pytest.mark.parametrize("fields, param", BAD_FIELDS, ids=lambda value: str(value)[:40])
def test_a_bad_field_is_named_before_any_stream_starts(tiny_daemon, fields, param):
    assert_rejected(
        tiny_daemon.post("/v1/chat/completions", {"messages": HELLO, "stream": True} | fields), param
    )
