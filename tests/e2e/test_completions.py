"""/v1/completions, and through it the stopping and other fields that every route shares."""

import json
import math

import pytest
from wire import (
    GREEDY,
    WORDS,
    assert_matches_openai,
    assert_rejected,
    complete_in_both_modes,
    generate_tokens,
    join_completion,
)

CONTEXT, VOCAB = 2048, 515


def test_a_model_is_served_under_each_of_its_names(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--served-model-name", 'org/a "b"', "alias")
    assert daemon.get("/v1/models/org%2Fa%20%22b%22").json()["max_model_len"] == CONTEXT
    assert daemon.request_completion(model="alias", max_tokens=1)["model"] == 'org/a "b"'
    assert daemon.get_metric_sum("vllm:generation_tokens_total", model_name=r"org/a \"b\"") == 1
    assert (
        assert_rejected(daemon.post("/v1/completions", {"model": "c", "prompt": "x"}), "model", 404)["code"]
        == "model_not_found"
    )
    assert_rejected(daemon.get("/v1/models/c"), "model", 404)


def test_responses_match_openai_s_schemas(tiny_daemon):
    fields = {"max_tokens": 3, "logprobs": 2, "echo": True, "n": 2}
    for response in [
        tiny_daemon.request_completion("abc"),
        tiny_daemon.request_completion("abc", **fields),
        *tiny_daemon.request_completion("abc", stream=True, **fields),
    ]:
        assert_matches_openai("CreateCompletionResponse", response)
    assert_matches_openai("ListModelsResponse", tiny_daemon.get("/v1/models").json())
    assert_matches_openai("ErrorResponse", tiny_daemon.post("/v1/completions", {}).json())


def test_text_and_ids_and_lists_of_them_are_the_same_prompts(tiny_daemon):
    ids = [tiny_daemon.call_endpoint("/tokenize", prompt=text)["tokens"] for text in ("the rain", "in spain")]
    expected = [generate_tokens(tiny_daemon, prompt, max_tokens=4) for prompt in ids]
    assert expected[0] != expected[1]
    for prompts in ids, ["the rain", "in spain"]:
        response = tiny_daemon.request_completion(prompts, n=2, max_tokens=4, **GREEDY)
        chunks = tiny_daemon.request_completion(prompts, n=2, max_tokens=4, stream=True, **GREEDY)
        assert [choice["token_ids"] for choice in response["choices"]] == [
            expected[0],
            expected[0],
            expected[1],
            expected[1],
        ]
        assert [choice["prompt_token_ids"] for choice in response["choices"]] == [
            ids[0],
            ids[0],
            ids[1],
            ids[1],
        ]
        assert [join_completion(chunks, i) for i in range(4)] == response["choices"]
        assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (
            len(ids[0] + ids[1]),
            16,
        )


def test_every_token_has_a_chunk_even_with_no_text_and_no_tokenizer(serve_model, tiny_directory, tmp_path):
    config = json.loads((tiny_directory / "config.json").read_text()) | {"vocab_size": 32_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    daemon = serve_model(tmp_path, "--load-format", "dummy")
    chunks = daemon.request_completion([31_999, 5], max_tokens=9, stream=True, **GREEDY)
    assert [len(chunk["choices"][0]["token_ids"]) for chunk in chunks] == [1] * 9
    assert daemon.request_completion("né", max_tokens=1)["usage"]["prompt_tokens"] == 3
    response = daemon.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}]})
    assert response.status == 400 and "template" in response.json()["error"]["message"]


def test_usage_comes_in_a_chunk_of_its_own(tiny_daemon):
    *chunks, last = tiny_daemon.request_completion(
        "ab", max_tokens=3, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert [chunk["usage"] for chunk in chunks] == [None] * 3
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = tiny_daemon.request_completion("ab", max_tokens=3, stream=True, stream_options=options, **GREEDY)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.device
def test_stop_strings_anywhere_in_the_tokens(serve_script):
    daemon = serve_script(WORDS)
    for fields, text, reason in [
        ({"stop": "wo three f"}, "One t", "wo three f"),  # over four tokens, ending inside one
        ({"stop": ["five", "", "tw"]}, "One ", "tw"),
        ({"stop": "One"}, "", "One"),
        ({"stop": " three fourteen"}, "".join(WORDS), None),  # buffered, then released
        ({"stop": "five!"}, "".join(WORDS), None),  # buffered until the end
        ({"stop": "wo t", "include_stop_str_in_output": True}, "One two t", "wo t"),
        ({"stop": "e", "min_tokens": 2}, "One two thr", "e"),
        ({"stop_token_ids": [daemon.script[2]]}, "One two", daemon.script[2]),
    ]:
        choice = complete_in_both_modes(daemon, **fields)
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", reason)
    choice = complete_in_both_modes(daemon, stop=" three", max_tokens=3)
    assert (choice["text"], choice["finish_reason"]) == ("One two th", "length")


@pytest.mark.device
def test_a_stop_string_ends_its_own_choice_in_the_engine(serve_model, long_context_directory):
    daemon = serve_model(long_context_directory)
    fields = {
        "n": 8,
        "seed": 1,
        "ignore_eos": True,
        "logit_bias": {"65": 100, "66": 100},
        "temperature": 50,
        "top_k": 2,
    }
    response = daemon.request_completion(max_tokens=150_000, stop="ABBA", return_token_ids=True, **fields)
    assert all(choice["token_ids"][-4:] == list(b"ABBA") for choice in response["choices"])
    assert len({len(choice["text"]) for choice in response["choices"]}) > 1
    daemon.wait_until_idle()


def test_a_character_in_pieces_is_never_split(serve_script):
    daemon = serve_script(["a", b"\xf0\x9f", b"\x98", b"\x80b", '\0"\\\n\ndata: \u2028'])
    texts = [chunk["choices"][0]["text"] for chunk in daemon.request_completion(stream=True)]
    assert texts == ["a", "", "", "😀b", '\0"\\\n\ndata: \u2028', ""]
    assert complete_in_both_modes(daemon, max_tokens=3)["text"] == "a\ufffd"
    logprobs = daemon.request_completion(logprobs=0, max_tokens=5)["choices"][0]["logprobs"]
    assert logprobs["tokens"][:3] == ["a", r"bytes:\xf0\x9f", r"bytes:\x98"]
    assert logprobs["text_offset"] == [0, 1, 1, 1, 3]


def test_a_sentencepiece_model_keeps_its_spaces(serve_script, serve_model):
    directory = (first := serve_script([" Hello", " big", " world"])).directory
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    names = {token: f"<0x{token:02X}>" for token in range(256)} | dict(
        zip(first.script, ["▁Hello", "▁big", "▁world"], strict=False)
    )
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    tokenizer |= {"pre_tokenizer": None, "decoder": {"type": "Sequence", "decoders": decoders}}
    tokenizer["model"] |= {"byte_fallback": True, "vocab": {name: token for token, name in names.items()}}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    daemon = serve_model(directory)
    assert complete_in_both_modes(daemon)["text"] == " Hello big world"
    deltas = [chunk["choices"][0]["delta"].get("content") for chunk in daemon.request_chat(stream=True)]
    assert deltas == ["", "Hello", " big", " world", None]


def test_special_tokens_are_skipped_unless_asked_for(serve_script):
    daemon = serve_script(["a", "<|im_start|>", "b"])
    assert complete_in_both_modes(daemon)["text"] == "ab"
    assert complete_in_both_modes(daemon, skip_special_tokens=False)["text"] == "a<|im_start|>b"
    assert complete_in_both_modes(daemon, ignore_eos=True, max_tokens=5)["text"] == "aba"


def test_defaults_and_end_tokens_come_from_generation_config(serve_script, serve_model):
    first = serve_script(WORDS)
    settings = {"eos_token_id": [first.script[-1], first.script[4]], "top_k": 1, "max_new_tokens": 2}
    (first.directory / "generation_config.json").write_text(json.dumps(settings))
    daemon = serve_model(first.directory)
    assert complete_in_both_modes(daemon, temperature=100)["text"] == "One two three"
    assert (
        daemon.request_completion(temperature=100, top_k=-1, seed=0)["choices"][0]["text"] != "One two three"
    )
    assert daemon.request_chat()["choices"][0]["message"]["content"] == "One two"


def test_echo_keeps_the_text_and_counts_offsets_in_characters(serve_script):
    choice = complete_in_both_modes(serve_script(["Yes", "!"]), "é\0?", echo=True, logprobs=1, top_k=1)
    assert choice["text"] == "é\0?Yes!"
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 6, 7]
    assert all(math.isfinite(logprob) for logprob in choice["logprobs"]["token_logprobs"][1:])


def test_null_is_absent_and_an_unknown_field_is_ignored(tiny_daemon):
    names = (
        "model max_tokens top_p top_k min_p n seed stop stop_token_ids logprobs echo logit_bias stream user"
    )
    names += " stream_options suffix best_of presence_penalty frequency_penalty response_format"
    names += " priority cache_salt"
    assert generate_tokens(
        tiny_daemon, some_new_field={"a": [1]}, **dict.fromkeys(names.split())
    ) == generate_tokens(tiny_daemon)
    assert len(generate_tokens(tiny_daemon, temperature=None)) == 16
    assert len(generate_tokens(tiny_daemon, max_tokens=5.0, suffix="", best_of=1)) == 5


@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_fit_the_context_is_rejected_with_the_numbers(tiny_daemon, stream):
    for length, max_tokens, param in (
        (CONTEXT + 5, None, "prompt"),
        (CONTEXT, None, "prompt"),
        (2000, 49, "max_tokens"),
    ):
        response = tiny_daemon.post(
            "/v1/completions", {"prompt": [1] * length, "max_tokens": max_tokens, "stream": stream}
        )
        error = assert_rejected(response, param, message_part=f"{length} tokens")
        assert error["code"] == "context_length_exceeded" and str(CONTEXT) in error["message"]


def test_what_just_fits_the_context_is_served(tiny_daemon):
    assert len(generate_tokens(tiny_daemon, [1] * (CONTEXT - 1))) == 1
    assert generate_tokens(tiny_daemon, [1] * CONTEXT, max_tokens=0) == []
    for truncation, count in (7, 7), (-1, CONTEXT - 2):
        response = tiny_daemon.request_completion(
            [1] * 3000 + [2], max_tokens=2, truncate_prompt_tokens=truncation, **GREEDY
        )
        assert response["choices"][0]["prompt_token_ids"] == [1] * (count - 1) + [2]


BAD_FIELDS = [
    *[({"prompt": prompt}, "prompt") for prompt in (None, "", [], [""], 5, {}, ["a"] * 3000)],
    *[({"prompt": prompt}, "prompt[1]") for prompt in ([1, VOCAB], [1, -1], [1, "a"], [1, 1.5], ["a", 1])],
    ({"prompt": [[1], [2, 2**40]]}, "prompt[1][1]"),
    ({"prompt": [1] * 2000, "n": 128, "echo": True, "logprobs": 20}, "prompt"),
    ({"prompt": ["a"] * 16, "n": 128, "max_tokens": 2000, "logprobs": 20}, "logprobs"),
    *[({"temperature": value}, "temperature") for value in (-0.1, "1", True, 1e300)],
    *[({"max_tokens": value}, "max_tokens") for value in (-1, 1.5, "3", 2**63 - 1, 2**70)],
    *[({"n": value}, "n") for value in (0, 129)],
    *[({"stop": value}, "stop") for value in (1, [1], ["a"] * 65, "a" * 1025)],
    *[({"logit_bias": value}, "logit_bias") for value in ([], {"a": 1}, {"01": 1}, {VOCAB: 1})],
    *[({"logit_bias": {1: bias}}, "logit_bias") for bias in (101, "1")],
    *[({name: value}, name) for name, value in {
        "top_p": 1.01, "top_k": -2, "min_p": 2, "seed": 2**64, "logprobs": 21, "presence_penalty": 2.5,
        "frequency_penalty": -3, "repetition_penalty": 0, "stream": "yes", "echo": 1, "stream_options": True,
        "best_of": 2, "suffix": "x", "use_beam_search": True, "guided_grammar": "a+", "priority": "high",
        "user": 7, "cache_salt": "s" * 2000, "model": 1, "stop_token_ids": 3, "response_format": "json",
    }.items()],
    ({"stop_token_ids": [VOCAB]}, "stop_token_ids[0]"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
]  # fmt: skip


@pytest.mark.parametrize("fields, param", BAD_FIELDS, ids=lambda value: str(value)[:40])
def test_a_bad_field_is_named_before_any_stream_starts(tiny_daemon, fields, param):
    assert_rejected(tiny_daemon.post("/v1/completions", {"prompt": "x", "stream": True} | fields), param)
    assert len(generate_tokens(tiny_daemon, max_tokens=1)) == 1


def test_tokenize_and_detokenize_keep_special_tokens_and_nuls(tiny_daemon):
    text = "<|im_start|>the\0 né"
    response = tiny_daemon.call_endpoint("/tokenize", prompt=text, return_token_strs=True)
    assert (response["count"], response["max_model_len"]) == (len(response["tokens"]), CONTEXT)
    assert response["token_strs"][0] == "<|im_start|>" and len(response["token_strs"]) == response["count"]
    assert tiny_daemon.call_endpoint("/detokenize", tokens=response["tokens"]) == {"prompt": text}
    assert tiny_daemon.call_endpoint("/tokenize", prompt="")["tokens"] == []
    assert_rejected(tiny_daemon.post("/tokenize", {}), "prompt")
    assert_rejected(tiny_daemon.post("/detokenize", {"tokens": [1, VOCAB]}), "tokens[1]")
