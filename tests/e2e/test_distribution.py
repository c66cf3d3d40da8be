"""Sampling over a large vocabulary, from a model whose logits are known exactly and never change."""

import checkpoints
import numpy as np
import pytest
from harness import DEVICE, Daemon

VOCAB, DRAWS = (151_936, 32_000) if DEVICE == "cuda" else (20_011, 6400)
MIN_DRAWS_PER_BIN = 40  # draws in a bin

# A few likely tokens and a long tail, anywhere in the vocabulary. BF16 holds eighths exactly, and they tie.
LOGITS = np.round(8 * (7 - 1.1 * np.log1p(np.random.default_rng(0).permutation(VOCAB)))) / 8

FILTERS = [
    {"temperature": 1},
    {"temperature": 1.6},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1, "top_p": 0.9},  # keeps thousands
    {"temperature": 1.3, "top_k": 50},
    {"temperature": 1.5, "top_k": 5000},
    {"temperature": 1.2, "min_p": 0.01},
    {"temperature": 1.1, "min_p": 0.001, "top_k": 200, "top_p": 0.8},
]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Every embedding is all ones and no layer adds to it, so the logits are the head's first column."""
    directory = tmp_path_factory.mktemp("constant")
    config = checkpoints.make_config("llama", 64, 1, 1, 64, num_hidden_layers=1, vocab_size=VOCAB)
    config.update(rms_norm_eps=0, rope_theta=1e4)
    checkpoints.write_metadata_files(directory, config)
    plan = checkpoints.plan_tensors(checkpoints.CheckpointSpec(config))
    tensors = {name: np.zeros(tensor_spec.shape, np.float32) for name, tensor_spec in plan.items()}
    tensors["model.embed_tokens.weight"][:] = tensors["model.norm.weight"][:] = 1
    tensors["lm_head.weight"][:, 0] = LOGITS
    checkpoints.write_weights(directory, tensors)
    with Daemon(directory) as started:
        yield started


def compute_probabilities(temperature, min_p=0, top_k=VOCAB, top_p=1):
    """Each filter keeps every token that ties with the last one it keeps."""
    weights = np.exp((LOGITS - LOGITS.max()) / temperature)
    weights[weights < max(min_p, np.sort(weights)[-top_k])] = 0
    if top_p < 1:
        descending = np.sort(weights)[::-1]
        weights[weights < descending[np.searchsorted(descending.cumsum(), top_p * descending.sum())]] = 0
    return weights / weights.sum()


def compute_chi_squared_z_score(counts, probabilities, order):
    """How many standard deviations chi-squared lies above its mean, with tokens binned in this order."""
    expected = probabilities[order] * counts.sum()
    starts = (
        np.minimum(expected.cumsum() - expected, counts.sum() - MIN_DRAWS_PER_BIN - 1) // MIN_DRAWS_PER_BIN
    )
    bins = np.unique(starts, return_inverse=True)[1]
    observed_bins, expected_bins = np.bincount(bins, counts[order]), np.bincount(bins, expected)
    observed_bins, expected_bins = observed_bins[expected_bins > 0], expected_bins[expected_bins > 0]
    return (
        ((observed_bins - expected_bins) ** 2 / expected_bins).sum() - (len(observed_bins) - 1)
    ) / np.sqrt(2 * (len(observed_bins) - 1))


def sample_tokens(daemon, streams, length, **fields):
    response = daemon.request_completion(
        [5], n=streams, max_tokens=length, ignore_eos=True, return_token_ids=True, **fields
    )
    return np.array([choice["token_ids"] for choice in response["choices"]])


@pytest.mark.parametrize("fields", FILTERS, ids=str)
def test_draws_follow_the_filtered_distribution(daemon, fields):
    counts = np.bincount(sample_tokens(daemon, 32, DRAWS // 32, seed=3, **fields).ravel(), minlength=VOCAB)
    probabilities, by_rank = compute_probabilities(**fields), np.argsort(-LOGITS, kind="stable")
    assert counts.sum() == DRAWS
    assert not counts[probabilities == 0].any()
    assert compute_chi_squared_z_score(counts, probabilities, by_rank) < 4
    assert compute_chi_squared_z_score(counts, probabilities, np.arange(VOCAB)) < 4
    higher_temperature = compute_probabilities(**fields | {"temperature": 1.2 * fields["temperature"]})
    assert compute_chi_squared_z_score(counts, higher_temperature, by_rank) > 4, (
        "the test does not detect a 20% higher temperature"
    )


@pytest.mark.parametrize("fields", FILTERS, ids=str)
def test_a_seed_draws_the_same_tokens_in_a_batch_of_any_size(daemon, fields):
    single, few, many = (sample_tokens(daemon, streams, 30, seed=8, **fields)[0] for streams in (1, 6, 40))
    assert list(single) == list(few) == list(many)
