"""Every family gives the expected outputs, however its directory is laid out."""

import checkpoints
import numpy as np
import pytest
from checkpoint_edits import edit_json, edit_tensors
from harness import wait_until
from model_checks import MAX_MEAN_ERROR, compute_mean_error, generate_and_score


@pytest.mark.parametrize("name", checkpoints.TINY)
def test_each_family_agrees_with_numpy(serve_model, tmp_path, name):
    directory = checkpoints.write_tiny(tmp_path, name)
    daemon = serve_model(
        directory, "--block-size", 16, "--max-num-batched-tokens", 45, "--debug-poison-pages", "--threads", 2
    )
    assert compute_mean_error(daemon, directory) < MAX_MEAN_ERROR
    assert "config.json" not in daemon.log  # no warning


@pytest.mark.parametrize(
    ("name", "mutation"),
    [
        ("mistral", {"sliding_window": 38}),
        ("llama", {"rope_theta": 1.05e4}),
        ("olmoe", {"norm_topk_prob": True}),
        ("phi3", {"sliding_window": 46}),
        ("phi4-mini", {"max_position_embeddings": 32768}),  # which changes LongRoPE's attention factor
    ],
)
def test_a_mutated_config_fails_that_check(serve_model, tmp_path, name, mutation):
    daemon = serve_model(checkpoints.write_tiny(tmp_path / "wrong", name, **mutation))
    assert compute_mean_error(daemon, checkpoints.write_tiny(tmp_path / "right", name)) > MAX_MEAN_ERROR


@pytest.mark.parametrize("name", ["phi3", "phi4-mini"])
def test_fused_projections_are_sliced_by_head_and_by_width(serve_model, tmp_path, name):
    directory = checkpoints.write_tiny(tmp_path, name)
    assert compute_mean_error(serve_model(directory, "--device", "cpu", "-tp", 2), directory) < MAX_MEAN_ERROR


def test_a_tied_tensor_may_be_stored_under_either_name_or_both(serve_model, tmp_path):
    directory = checkpoints.write_tiny(tmp_path, tie_word_embeddings=True)
    expected, embedding = (
        generate_and_score(serve_model(directory)),
        checkpoints.read_weights(directory)["model.embed_tokens.weight"],
    )
    for changes in {"lm_head.weight": embedding}, {"model.embed_tokens.weight": ...}:
        edit_tensors(directory, changes)
        daemon = serve_model(directory)
        assert generate_and_score(daemon) == expected
        assert "config.json" not in daemon.log


def test_a_head_that_differs_from_the_embedding_is_not_tied(serve_model, tmp_path):
    directory = checkpoints.write_tiny(tmp_path, vocab_size=3000)
    head = checkpoints.read_weights(directory)["model.embed_tokens.weight"]
    head[-1] *= 3
    edit_tensors(directory, {"lm_head.weight": head})
    untied = generate_and_score(serve_model(directory))
    edit_json(directory / "config.json", tie_word_embeddings=True)
    daemon = serve_model(directory)
    assert generate_and_score(daemon) == untied
    assert "lm_head.weight differs" in daemon.log


def test_collapsed_routing_shows_in_the_metrics(serve_model, tmp_path):
    daemon = serve_model(checkpoints.write_tiny(tmp_path, "collapsed"))
    generate_and_score(daemon)
    # Every token is routed to the same 4 of 128 experts.
    wait_until(lambda: daemon.get_metric_sum("tokamak:expert_imbalance") == 128 / 4, "the counts are read")


def test_an_end_token_may_come_from_either_config(serve_model, tmp_path):
    directory = checkpoints.write_tiny(tmp_path, eos_token_id=65)
    edit_json(directory / "generation_config.json", eos_token_id=[66, 67, 9999])
    daemon = serve_model(directory)
    assert "9999" in daemon.log
    for token, expected in (65, ""), (66, ""), (67, ""), (68, "DDD"):
        choice = daemon.request_completion(max_tokens=3, logit_bias={token: 100})["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == (expected, "length" if expected else "stop")


def test_assumed_keys_and_unused_tensors_are_logged(serve_model, tmp_path):
    directory = checkpoints.write_tiny(tmp_path)
    edit_json(directory / "config.json", rope_theta=..., num_hidden_layers=1)
    log = serve_model(directory).log
    assert "has no rope_theta: using 10000" in log
    assert "no use for 9 tensors, such as model.layers.1." in log


def test_dummy_weights_need_only_the_config(serve_model, tmp_path):
    checkpoints.write_json(tmp_path / "config.json", checkpoints.TINY["olmoe"].config)
    ((tokens, logprobs),) = generate_and_score(serve_model(tmp_path, "--load-format", "dummy"))
    assert len(set(tokens[-20:])) > 10
    assert 0.1 < np.std(logprobs) < 1


def test_a_scripted_model_repeats_pieces_and_splits_characters(serve_script):
    pieces = ["<think>", "a", "\n", "a", "\n", b"\xf0\x9f", b"\x98\x80", *"b" * 9, "Hello", "<|im_start|>"]
    daemon = serve_script(pieces, added_tokens=["<think>"])
    for prompt in "x", "a\n" * 2000 + "?":
        assert (
            daemon.request_completion(prompt, max_tokens=99, return_token_ids=True)["choices"][0]["token_ids"]
            == daemon.script
        )
