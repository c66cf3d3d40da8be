"""Variants of a model directory that other servers have misread. Each is served and its outputs checked."""

import json
import math
import shutil

import checkpoints
import pytest
from wire import complete_in_both_modes

PROMPT = list(range(40, 140))


@pytest.fixture
def copy_variant(tmp_path_factory):
    """copy_variant(directory, file, removed, **added) copies a directory and edits keys of one JSON file."""

    def copy_directory(directory, file="config.json", removed=(), **added):
        copy = shutil.copytree(directory, tmp_path_factory.mktemp("variant") / "model")
        kept = {key: value for key, value in checkpoints.read_json(copy / file).items() if key not in removed}
        checkpoints.write_json(copy / file, kept | added)
        return copy

    return copy_directory


@pytest.fixture
def score_prompt(serve_model):
    """score_prompt(directory) is the log-probability that its model gives each token of PROMPT."""

    def score(directory):
        response = serve_model(directory).request_completion(PROMPT, max_tokens=0, echo=True, logprobs=0)
        choice = response["choices"][0]
        return choice["logprobs"]["token_logprobs"][1:]

    return score


def test_a_tied_model_loads_with_its_head_absent_or_present(score_prompt, copy_variant, tmp_path):
    absent = checkpoints.write_tiny(tmp_path, tie_word_embeddings=True)
    present, weights = copy_variant(absent), checkpoints.read_weights(absent)
    assert "lm_head.weight" not in weights
    checkpoints.write_weights(present, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    assert (
        score_prompt(absent)
        == score_prompt(present)
        == score_prompt(copy_variant(present, tie_word_embeddings=False))
    )


def test_both_rope_type_keys_are_read_and_an_unknown_type_is_rejected(
    serve_model, score_prompt, copy_variant, tiny_directory
):
    new, old = (
        score_prompt(copy_variant(tiny_directory, rope_scaling={key: "linear", "factor": 4.0}))
        for key in ("rope_type", "type")
    )
    assert new == old != score_prompt(tiny_directory)
    daemon = serve_model(
        copy_variant(tiny_directory, rope_scaling={"type": "spiral", "factor": 4.0}), wait=False
    )
    assert daemon.wait_for_exit() == 1 and "spiral" in daemon.log


def test_rope_theta_is_found_at_top_level_or_in_rope_parameters(score_prompt, copy_variant, tiny_directory):
    inside = copy_variant(
        tiny_directory, removed=["rope_theta"], rope_parameters={"rope_type": "default", "rope_theta": 777.0}
    )
    assert (
        score_prompt(inside)
        == score_prompt(copy_variant(tiny_directory, rope_theta=777.0))
        != score_prompt(tiny_directory)
    )


def test_a_given_head_size_is_used_and_null_derives_it(
    score_prompt, copy_variant, tiny_directory, serve_script
):
    assert score_prompt(copy_variant(tiny_directory, head_dim=None)) == score_prompt(tiny_directory)
    daemon = serve_script(["a", "b", "a", "c"])  # RoPE is all that tells this model where its tokens are
    config = checkpoints.read_json(daemon.directory / "config.json")
    assert config["head_dim"] != config["hidden_size"] // config["num_attention_heads"]
    assert daemon.request_completion()["choices"][0]["text"] == "abac"


def render_prompt(daemon):
    tokens = daemon.call_endpoint("/tokenize", messages=[{"role": "user", "content": "hi"}])["tokens"]
    return daemon.call_endpoint("/detokenize", tokens=tokens)["prompt"]


@pytest.mark.parametrize(
    "bos, text", [("<s>", "<s>"), ({"content": "<s>", "lstrip": False}, "<s>"), (None, "")], ids=str
)
def test_the_template_file_wins_and_bos_token_may_be_a_string_an_object_or_null(
    serve_model, copy_variant, tiny_directory, bos, text
):
    directory = copy_variant(tiny_directory, "tokenizer_config.json", bos_token=bos)
    (directory / "chat_template.jinja").write_text("{{ bos_token }}[{{ messages[0].content }}]")
    assert render_prompt(serve_model(directory)) == text + "[hi]"


def test_merges_may_be_pairs_or_strings(serve_model, copy_variant, tiny_directory, tiny_daemon):
    bpe = json.loads((tiny_directory / "tokenizer.json").read_text())["model"]
    joined = copy_variant(
        tiny_directory, "tokenizer.json", model=bpe | {"merges": [" ".join(pair) for pair in bpe["merges"]]}
    )
    pairs, strings = (
        daemon.call_endpoint("/tokenize", prompt="the rain")["tokens"]
        for daemon in (tiny_daemon, serve_model(joined))
    )
    assert pairs == strings and len(pairs) < len("the rain")


@pytest.mark.device
def test_a_logprob_below_the_apis_minimum_is_clamped(serve_model, copy_variant, tiny_directory):
    directory, weights = copy_variant(tiny_directory), checkpoints.read_weights(tiny_directory)
    weights["lm_head.weight"][PROMPT[5], 0] = 1e30
    checkpoints.write_weights(directory, weights)
    choice = complete_in_both_modes(
        serve_model(directory), PROMPT[:20], echo=True, logprobs=1, top_k=1, max_tokens=4, seed=0
    )
    logprobs = choice["logprobs"]["token_logprobs"][1:]
    assert all(map(math.isfinite, logprobs)) and min(logprobs) == -9999
