"""One request or API key neither disturbs nor observes another: cache, priority, masks and NaN logits."""

import json
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import numpy as np
import pytest
from checkpoint_edits import edit_tensors
from harness import build_http_request, wait_until

PROMPT = list(range(40))
OVERFLOW_TOKEN = 300
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 2, "maxItems": 2}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "way", "schema": SCHEMA}}


def get_headers(key):
    return {"Authorization": f"Bearer {key}"}


def get_cached_tokens(daemon, key, **fields):
    response = daemon.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 1} | fields, get_headers(key))
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def get_metric(daemon, key, name):
    lines = daemon.get("/metrics", get_headers(key)).body.decode().split("\n")
    return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(name + "{"))


@pytest.mark.parametrize(("flags", "expected"), [([], 0), (["--share-prefix-cache"], 32), (["-dp", 2], 0)])
def test_api_keys_have_separate_prefix_caches(serve_model, tiny_directory, flags, expected):
    daemon = serve_model(tiny_directory, "--device", "cpu", "--block-size", 16, "--api-key", "a", "b", *flags)
    assert [get_cached_tokens(daemon, key) for key in "aabb"] == [0, 32, expected, 32]


def test_users_of_a_single_key_share_the_prefix_cache(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--block-size", 16, "--api-key", "a")
    assert [get_cached_tokens(daemon, "a", user=user) for user in "xy"] == [0, 32]


@pytest.mark.parametrize(
    ("flags", "key", "is_preempting"),
    [([], "b", False), ([], "a", True), (["--scheduling-policy", "priority"], "b", True)],
)
def test_priority_preempts_only_its_own_key(serve_model, long_context_directory, flags, key, is_preempting):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 1, "--api-key", "a", "b", *flags)
    endless = {"prompt": "x", "max_tokens": 150_000, "ignore_eos": True}
    urgent = {"prompt": "y", "max_tokens": 2, "priority": -1}
    with ThreadPoolExecutor(1) as pool:
        with daemon.connect() as connection:
            connection.send(build_http_request("POST", "/v1/completions", endless, get_headers("a")))
            wait_until(lambda: get_metric(daemon, "a", "vllm:num_requests_running"), "the first request runs")
            response = pool.submit(daemon.post, "/v1/completions", urgent, get_headers(key))
            wait_until(
                lambda: response.done() or get_metric(daemon, "a", "vllm:num_requests_waiting"),
                "the second request has been scheduled",
            )
            steps = get_metric(daemon, "a", "tokamak:steps_total")
            wait_until(lambda: get_metric(daemon, "a", "tokamak:steps_total") > steps + 5, "five steps ran")
        assert response.result().status == 200
    assert get_metric(daemon, "a", "vllm:num_preemptions_total") == is_preempting


@pytest.fixture(scope="module")
def overflowing_directory(tmp_path_factory):
    """Finite weights. Only OVERFLOW_TOKEN is non-zero in channel 0, where the first norm overflows."""
    directory = checkpoints.write_tiny(tmp_path_factory.mktemp("overflow"), "llama2")
    weights = checkpoints.read_weights(directory)
    names = ["model.embed_tokens.weight", "model.layers.0.input_layernorm.weight"]
    embedding, norm_weight = (np.array(weights[name], np.float32) for name in names)
    embedding[:, 0] = 0
    embedding[OVERFLOW_TOKEN, 0] = 100
    norm_weight[0] = 3e38
    edit_tensors(directory, dict(zip(names, [embedding, norm_weight], strict=True)))
    return directory


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.device), ["--device", "cpu", "-tp", 2]])
def test_nonfinite_logits_end_only_their_request(serve_model, overflowing_directory, flags):
    daemon = serve_model(overflowing_directory, "--block-size", 16, *flags)
    healthy = {"max_tokens": 20, "ignore_eos": True, "seed": 1, "logit_bias": {str(OVERFLOW_TOKEN): -100}}
    expected = daemon.request_completion(PROMPT, cache_salt="reference", **healthy)["choices"]
    cases = [
        {"prompt": [*PROMPT, OVERFLOW_TOKEN], "max_tokens": 1},
        {"prompt": [*PROMPT, OVERFLOW_TOKEN, 5], "max_tokens": 0, "echo": True, "logprobs": 1},
        {"prompt": PROMPT, "max_tokens": 5, "n": 3, "logit_bias": {str(OVERFLOW_TOKEN): 100}},
    ]
    for body in cases:
        response = daemon.post("/v1/completions", body)
        assert response.status == 500, response.body
        assert response.json()["error"]["code"] == "nonfinite_logits"
        assert "not finite" in response.json()["error"]["message"]
        later = daemon.request_completion(PROMPT, **healthy)
        assert later["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert later["choices"] == expected
    *chunks, last = daemon.request_completion(**cases[2] | {"n": 1, "stream": True})
    assert len(chunks) == 1 and last["error"]["code"] == "nonfinite_logits"
    assert daemon.get_metric_sum("vllm:request_success_total", finished_reason="error") == 1 + 1 + 3 + 1
    assert daemon.get("/health").status == 200
    daemon.wait_until_idle()


@pytest.mark.device
def test_a_blocked_mask_delays_only_its_own_request(serve_model, tiny_directory, tmp_path):
    lock = tmp_path / "lock"
    daemon = serve_model(tiny_directory, "--debug-mask-lock", lock)
    lock.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            constrained = pool.submit(daemon.request_chat, response_format=RESPONSE_FORMAT, max_tokens=500)
            wait_until(lambda: daemon.get_metric_sum("tokamak:late_masks_total") == 1, "its mask is late")
            with daemon.connect() as cancelled:
                body = {"messages": [{"role": "user", "content": "y"}], "response_format": RESPONSE_FORMAT}
                cancelled.send(build_http_request("POST", "/v1/chat/completions", body))
                wait_until(lambda: daemon.get_metric_sum("tokamak:late_masks_total") == 2, "both are late")
            wait_until(lambda: daemon.get_metric_sum("vllm:num_requests_running") == 1, "one is cancelled")
            usage = daemon.request_completion(max_tokens=200, ignore_eos=True)["usage"]
            assert usage["completion_tokens"] == 200 and not constrained.done()
        finally:
            lock.unlink()
    assert len(json.loads(constrained.result()["choices"][0]["message"]["content"])) == 2
    daemon.wait_until_idle()


@pytest.mark.parametrize("flags", [[], ["-tp", 2]])
def test_late_masks_do_not_change_outputs(serve_model, tiny_directory, flags):
    """Penalties show whether a discarded token was counted, and the choices cross page boundaries."""
    flags = ["--device", "cpu", "--block-size", 16, "--debug-poison-pages", *flags]
    fields = {"response_format": {"type": "json_object"}, "n": 2, "seed": 3, "max_tokens": 18}
    fields |= {"logprobs": True, "frequency_penalty": 2, "repetition_penalty": 1.5}
    expected = serve_model(tiny_directory, *flags).request_chat(**fields)["choices"]
    daemon = serve_model(tiny_directory, *flags, "--debug-mask-delay-ms", 30)
    assert daemon.request_chat(**fields)["choices"] == expected
    assert daemon.get_metric_sum("tokamak:late_masks_total") > 16
