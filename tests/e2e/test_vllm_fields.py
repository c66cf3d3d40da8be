"""vLLM's routes, and its request fields that change a result, which every route honours or refuses."""

import json

import pytest
from harness import MODEL
from wire import QUESTION, TOOLS, WORDS, assert_rejected

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    COMPLETIONS: {"prompt": "Weather?", "max_tokens": 12},
    CHAT: {"messages": QUESTION, "max_tokens": 12},
    RESPONSES: {"input": QUESTION, "max_output_tokens": 12},
    MESSAGES: {"messages": QUESTION, "max_tokens": 12},
}
REFUSED_FIELDS = {
    "kv_transfer_params": {"do_remote_decode": True},
    "ec_transfer_params": {"a": 1},
    "vllm_xargs": {"a": 1},
    "use_beam_search": True,
    "bad_words": ["a"],
    "logprob_token_ids": [1],
    "repetition_detection": {"max_pattern_size": 4},
    "watermarking": True,
    "return_prompt_text": True,
    "return_weight_versions": True,
    "truncation_side": "middle",
    "allowed_token_ids": [515],
    "structured_outputs": {"json_object": True, "whitespace_pattern": " ?"},
}
ALL_ROUTES = pytest.mark.parametrize("route", BODIES)


def generate(daemon, route, **fields):
    """The response's text, and its prompt token count."""
    response = daemon.call_endpoint(route, **(BODIES[route] | fields))
    usage = response["usage"]
    if route == MESSAGES:
        return response["content"][0]["text"], usage["input_tokens"] + usage["cache_read_input_tokens"]
    if route == RESPONSES:
        return response["output"][0]["content"][0]["text"], usage["input_tokens"]
    choice = response["choices"][0]
    return choice["message"]["content"] if route == CHAT else choice["text"], usage["prompt_tokens"]


@ALL_ROUTES
def test_unsupported_fields_are_refused(tiny_daemon, route):
    for key, value in REFUSED_FIELDS.items():
        response = tiny_daemon.post(route, BODIES[route] | {key: value})
        assert (response.status, response.json()["error"]["message"][: len(key)]) == (400, key)
    generate(tiny_daemon, route, **dict.fromkeys(REFUSED_FIELDS), ignore_eos=True)


@ALL_ROUTES
def test_allowed_token_ids_restricts_sampling(tiny_daemon, route):
    text, _ = generate(tiny_daemon, route, allowed_token_ids=list(b"ab"), temperature=100, seed=1)
    assert (set(text), len(text)) == ({"a", "b"}, 12)


def test_allowed_token_ids_is_exclusive_with_a_grammar(tiny_daemon):
    for fields in (
        {"response_format": {"type": "json_object"}},
        {"tools": TOOLS[1:], "tool_choice": "required"},
    ):
        body = BODIES[CHAT] | {"allowed_token_ids": [1]} | fields
        assert_rejected(tiny_daemon.post(CHAT, body), "allowed_token_ids")


@ALL_ROUTES
def test_common_fields_are_honoured(tiny_daemon, route):
    letters = {"logit_bias": {"65": 100}, "temperature": 0}
    assert generate(tiny_daemon, route, **letters, truncate_prompt_tokens=3) == ("A" * 12, 3)
    assert generate(tiny_daemon, route, **letters, stop="AAA", include_stop_str_in_output=True)[0] == "AAA"
    text, _ = generate(tiny_daemon, route, structured_outputs={"json": {"const": 7}}, logit_bias={"55": 100})
    assert json.loads(text) == 7


@pytest.mark.parametrize("side, expected", [(None, [3, 4]), ("left", [3, 4]), ("right", [1, 2])])
def test_truncation_side(tiny_daemon, side, expected):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert (
        tiny_daemon.request_completion([1, 2, 3, 4], **fields)["choices"][0]["prompt_token_ids"] == expected
    )


def test_automatic_truncation_of_a_response_fits_the_context(tiny_daemon):
    assert generate(tiny_daemon, RESPONSES, input="." * 3000, truncation="auto")[1] == 2048 - 12


def test_ping_needs_no_key_and_tokenizer_info_does(serve_script):
    daemon = serve_script(WORDS, "--api-key", "secret")
    assert [daemon.request(method, "/ping").status for method in ("GET", "POST", "PUT")] == [200, 200, 405]
    assert daemon.get("/tokenizer_info").status == 401


def test_tokenizer_info_has_the_config_and_the_template_in_use(serve_model, tiny_directory, tmp_path):
    directory, template = tmp_path / "model", "{{ messages[0].content }}"
    directory.mkdir()
    for path in tiny_directory.iterdir():
        (directory / path.name).write_bytes(path.read_bytes())
    config = {
        "tokenizer_class": "A",
        "pad_token": {"content": "a"},
        "vocab_file": "/a",
        "chat_template": "{{ messages }}",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "template.jinja").write_text(template)
    daemon = serve_model(directory, "--chat-template", tmp_path / "template.jinja")
    expected = {"tokenizer_class": "A", "pad_token": "a", "chat_template": template}
    assert daemon.get("/tokenizer_info").json() == expected


def test_a_refusal_is_logged_with_its_param_and_code_but_no_prompt(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--api-key", "key")
    secret = "confidential"
    for route, body, expected in [
        (COMPLETIONS, {"prompt": secret * 3000}, "param=prompt code=context_length_exceeded"),
        (COMPLETIONS, {"prompt": secret, "model": secret}, "param=model code=model_not_found"),
        (MESSAGES, BODIES[MESSAGES] | {"system": [{"type": secret}]}, r"param=\"?system\[0\].type"),
        (CHAT, {"messages": QUESTION, "model": MODEL, "logit_bias": {secret: 1}}, "param=logit_bias"),
    ]:
        daemon.post(route, body, {"Authorization": "Bearer key"})
        daemon.wait_for_log(f"path={route} status=4.* {expected}")
    daemon.post(COMPLETIONS, {"prompt": secret})
    daemon.wait_for_log("status=401 .* code=invalid_api_key")
    assert secret not in daemon.log
