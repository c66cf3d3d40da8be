"""The front end under load: the queue's bound, tenants, disconnects and clients that do not read."""

import contextlib
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import build_http_request, wait_until
from wire import LONG_REQUEST, SHORT_REQUEST, assert_rejected, join_completion


@pytest.fixture
def start_request(serve_model):
    """start_request(daemon, body, headers) sends a completion; its connection stays open during the test."""
    with contextlib.ExitStack() as connections:

        def send_request(daemon, body, headers=None, **options):
            connection = connections.enter_context(daemon.connect(**options))
            return connection.send(build_http_request("POST", "/v1/completions", body, headers))

        yield send_request


def wait_for_counts(daemon, running, waiting):
    def get_counts():
        return daemon.get_metric_sum("vllm:num_requests_running"), daemon.get_metric_sum(
            "vllm:num_requests_waiting"
        )

    wait_until(lambda: get_counts() == (running, waiting), f"{running} run and {waiting} wait")


@pytest.mark.device
def test_concurrent_requests_get_their_own_responses_beside_bad_ones(serve_script):
    daemon = serve_script(list("abcdefghijklmnopqrstuvwxyz"), "--max-num-seqs", 8)

    def send_request(i):
        assert daemon.post("/v1/completions", {"prompt": [], "stream": True}).status == 400
        return join_completion(
            daemon.request_completion(f"{i}:", max_tokens=i % 26 + 1, echo=True, stream=True)
        )["text"]

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(send_request, range(100))) == [
            f"{i}:" + "abcdefghijklmnopqrstuvwxyz"[: i % 26 + 1] for i in range(100)
        ]


@pytest.mark.device
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_slots_and_pages_whether_running_or_queued(
    serve_model, start_request, long_context_directory, stream
):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 2)
    running = start_request(daemon, LONG_REQUEST | {"stream": stream, "n": 2})
    wait_for_counts(daemon, 2, 0)
    queued = start_request(daemon, LONG_REQUEST | {"stream": stream, "prompt": ["y", "z"]})
    wait_for_counts(daemon, 2, 2)
    assert daemon.get_metric_sum("vllm:kv_cache_usage_perc") > 0
    queued.close()
    wait_for_counts(daemon, 2, 0)
    running.close()
    daemon.wait_until_idle()
    assert daemon.get_metric_sum("vllm:request_success_total", finished_reason="abort") == 4
    assert daemon.get_metric_sum("tokamak:http_responses_total", code=499) == 2


def test_a_disconnect_during_tokenising_never_reaches_the_engine(
    serve_model, start_request, long_context_directory
):
    daemon = serve_model(long_context_directory)
    start_request(
        daemon, LONG_REQUEST | {"prompt": "the rain " * 400_000, "truncate_prompt_tokens": 5}
    ).close()
    wait_until(
        lambda: daemon.get_metric_sum("tokamak:http_responses_total", code=499) == 1,
        "the disconnect is counted",
    )
    assert daemon.get_metric_sum("vllm:prompt_tokens_total") == 0


def test_a_full_queue_returns_503_until_it_has_capacity(serve_model, start_request, long_context_directory):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 1, "--max-num-queued-reqs", 3)
    open_connections = [start_request(daemon, LONG_REQUEST), start_request(daemon, LONG_REQUEST | {"n": 2})]
    wait_for_counts(daemon, 1, 2)
    for stream in False, True:
        response = daemon.post("/v1/completions", SHORT_REQUEST | {"stream": stream})
        assert assert_rejected(response, None, 503, "--max-num-queued-reqs")["code"] == "server_overloaded"
        assert response.headers["Retry-After"] == "1"
    assert daemon.get("/health").status == 200
    for connection in open_connections:
        connection.close()
    daemon.wait_until_idle()
    assert daemon.post("/v1/completions", SHORT_REQUEST).status == 200


def test_a_burst_of_requests_for_many_choices_keeps_to_the_bound(
    serve_model, start_request, long_context_directory
):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 1, "--max-num-queued-reqs", 100)
    daemon.process.send_signal(signal.SIGSTOP)  # so that all arrive before any has been read
    connections = [start_request(daemon, LONG_REQUEST | {"n": 128, "stream": True}) for _ in range(20)]
    daemon.process.send_signal(signal.SIGCONT)
    assert sorted(connection.read_head().status for connection in connections) == [200] + [503] * 19


def test_large_bodies_share_a_byte_budget_that_small_ones_do_not_need(
    serve_model, start_request, long_context_directory
):
    daemon = serve_model(long_context_directory)
    full = json.dumps(LONG_REQUEST | {"stream": True}).encode().ljust(32 << 20)
    open_connections = [start_request(daemon, full) for _ in range(16)]
    assert [connection.read_head().status for connection in open_connections] == [200] * 16
    large = json.dumps(SHORT_REQUEST).encode().ljust(1 << 20)
    assert_rejected(daemon.post("/v1/completions", large), None, 503, "large request bodies")
    assert daemon.post("/v1/completions", SHORT_REQUEST).status == 200
    open_connections.pop().close()
    wait_until(
        lambda: daemon.post("/v1/completions", large).status == 200, "large requests are accepted again"
    )


def test_a_queue_that_is_shared_evenly_admits_no_new_tenant(
    serve_model, start_request, long_context_directory
):
    daemon = serve_model(long_context_directory, "--max-num-queued-reqs", 4)
    for user in "aabb":
        start_request(daemon, LONG_REQUEST | {"user": user})
    wait_for_counts(daemon, 4, 0)
    assert daemon.post("/v1/completions", SHORT_REQUEST | {"user": "c"}).status == 503


def identify_by_user(name, _):
    return {"user": name}, {}


def identify_by_key(name, number):
    return {"user": f"alias {number}"}, {"Authorization": f"Bearer {name}"}  # a key cannot pose as many users


@pytest.mark.parametrize(
    "identity, flags",
    [(identify_by_user, []), (identify_by_key, ["--api-key", "flood", "quiet"])],
    ids=["user", "key"],
)
def test_a_flooding_tenant_neither_blocks_nor_starves_another(
    serve_model, start_request, long_context_directory, identity, flags
):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 1, "--max-num-queued-reqs", 6, *flags)

    def send_request(name, number, body):
        fields, headers = identity(name, number)
        return start_request(daemon, body | fields, headers)

    first = send_request("flood", 0, LONG_REQUEST)
    wait_for_counts(daemon, 1, 0)
    for number in range(1, 6):
        send_request("flood", number, LONG_REQUEST)
    wait_for_counts(daemon, 1, 5)
    assert send_request("flood", 6, SHORT_REQUEST).read_response().status == 503
    quiet = send_request("quiet", 7, SHORT_REQUEST)
    wait_until(
        lambda: (
            daemon.get_metric_sum("vllm:num_requests_waiting") == 6
            or daemon.get_metric_sum("vllm:request_success_total")
        ),
        "the second tenant's request is admitted",
    )
    first.close()
    assert quiet.read_response().status == 200  # behind a flooding request it would never run


def test_priority_bypasses_the_queue(serve_model, start_request, long_context_directory):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 1)
    first = start_request(daemon, LONG_REQUEST)
    wait_for_counts(daemon, 1, 0)
    start_request(daemon, LONG_REQUEST)
    wait_for_counts(daemon, 1, 1)
    urgent = start_request(daemon, SHORT_REQUEST | {"priority": -1, "stream": True})
    head = urgent.read_head()
    first.close()
    assert len(urgent.read_body(head).parse_events()) == 3


@pytest.mark.device
def test_cached_tokens_are_reported_and_a_salt_isolates_them(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--block-size", 16)

    def count_cached_tokens(**fields):
        response = daemon.request_completion(list(range(100)), max_tokens=1, **fields)
        return response["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [
        count_cached_tokens(),
        count_cached_tokens(cache_salt="a"),
        count_cached_tokens(cache_salt="a\0"),
    ] == [0, 0, 0]
    hits = [
        count_cached_tokens(),
        count_cached_tokens(cache_salt="a"),
        count_cached_tokens(prompt_cache_key="chat-7", user="u"),
    ]
    assert all(96 <= count < 100 for count in hits)
    assert daemon.get_metric_sum("vllm:prefix_cache_hits_total") == sum(hits)
    assert daemon.get_metric_sum("vllm:prefix_cache_queries_total") == 600


@pytest.mark.device
def test_an_undersized_pool_preempts_and_every_choice_is_still_complete(serve_script):
    words = [f" {number}" for number in range(60)]
    daemon = serve_script(words, "--block-size", 16, "--num-gpu-blocks-override", 40)
    prompts = [f"{number}:" for number in range(24)]
    # A stop token that never comes makes admission expect shorter outputs than these.
    response = daemon.request_completion(prompts, max_tokens=610, ignore_eos=True, stop_token_ids=[0])
    choices = response["choices"]
    assert [choice["text"] for choice in choices] == ["".join(words) * 10] * 24
    assert daemon.get_metric_sum("vllm:num_preemptions_total") > 0
    daemon.wait_until_idle()


def test_a_prompt_that_the_pool_can_never_hold_is_rejected_and_the_next_is_served(
    serve_model, tiny_directory
):
    daemon = serve_model(tiny_directory, "--block-size", 16, "--num-gpu-blocks-override", 8)
    assert_rejected(
        daemon.post("/v1/completions", {"prompt": [1] * 500}), "prompt", message_part="500 tokens"
    )
    assert daemon.post("/v1/completions", SHORT_REQUEST).status == 200


def run_erratic_client(daemon, seed):
    """Pipelines requests, checks some of the responses, and disconnects in the middle of a request."""
    rng = random.Random(seed)
    requests = [
        {
            "prompt": "p" * rng.randint(1, 80),
            "max_tokens": rng.randint(1, 30),
            "ignore_eos": True,
            "n": rng.randint(1, 3),
        }
        | {"stream": rng.random() < 0.5, "user": str(seed % 3), "priority": rng.randint(0, 1)}
        | rng.choice([{}, {"logprobs": 20}, {"guided_json": {"enum": [1, 2]}}, {"unknown": "u" * 200_000}])
        for _ in range(3)
    ]
    with daemon.connect() as connection:
        connection.send(
            b"".join(build_http_request("POST", "/v1/completions", body) for body in requests[:2])
        )
        for body in requests[: rng.randint(0, 2)]:
            response = connection.read_response()
            if response.status != 503 and "guided_json" not in body:
                choice = (
                    join_completion(response.parse_events()[:-1])
                    if body["stream"]
                    else response.json()["choices"][0]
                )
                assert choice["text"] == "".join((["a", "b", ""] * 10)[: body["max_tokens"]]), seed
            assert response.status in (200, 503), seed
        last = build_http_request("POST", "/v1/completions", requests[-1])
        connection.send(last[: rng.choice([len(last), rng.randrange(len(last))])][:10_000])
        time.sleep(rng.random() / 200)


@pytest.mark.device
def test_erratic_clients_get_correct_outputs_and_leak_nothing(serve_script):
    flags = [
        "--max-num-seqs",
        4,
        "--max-num-queued-reqs",
        12,
        "--block-size",
        16,
        "--num-gpu-blocks-override",
        20,
    ]
    daemon = serve_script(["a", "b"], *flags)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda seed: run_erratic_client(daemon, seed), range(400)))
    wait_until(
        lambda: daemon.get_metric_sum("tokamak:http_connections") == 1, "only the /metrics connection is open"
    )
    daemon.wait_until_idle()
    assert all(daemon.get_metric_sum("tokamak:http_responses_total", code=code) for code in (200, 499))
    assert daemon.request_completion(n=12)["choices"][11]["text"] == "ab"


# Some 25 MB of stream: far more than the kernel's buffers take.
LARGE_OUTPUT_REQUEST = {
    "prompt": "x",
    "n": 32,
    "max_tokens": 1000,
    "ignore_eos": True,
    "logprobs": 20,
    "return_tokens_as_token_ids": True,
}


def test_a_client_that_stops_reading_delays_nobody_and_loses_nothing(serve_script, start_request):
    daemon = serve_script(["One", " two"])
    slow = start_request(daemon, LARGE_OUTPUT_REQUEST | {"stream": True}, receive_bytes=4096)
    wait_until(
        lambda: daemon.get_metric_sum("vllm:request_success_total") == 32, "all 32 choices are finished"
    )
    daemon.wait_until_idle()
    assert daemon.post("/v1/completions", SHORT_REQUEST).status == 200

    *chunks, done = slow.read_response().parse_events()
    assert done == "[DONE]"
    assert len(chunks) < 32 * 1000 / 2  # what it had not read was kept as tokens, not as chunks
    for index in 0, 31:
        choice = join_completion(chunks, index)
        assert choice["text"] == "One two" * 333 + "One"
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in (daemon.script * 334)[:1000]]


def test_a_client_that_never_reads_is_dropped(serve_model, start_request, long_context_directory):
    daemon = serve_model(long_context_directory, "--keep-alive-timeout", 0.5)
    start_request(daemon, LARGE_OUTPUT_REQUEST | {"stream": True, "max_tokens": 40_000}, receive_bytes=4096)
    wait_until(lambda: daemon.get_metric_sum("tokamak:http_responses_total", code=499) == 1, "it is dropped")
    daemon.wait_until_idle()


def test_a_large_non_streaming_response_arrives_complete(serve_script, start_request):
    connection = start_request(
        serve_script(["One", " two"]), LARGE_OUTPUT_REQUEST | {"n": 16}, receive_bytes=4096
    )
    choices = json.loads(connection.read_response().body)["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1000] * 16
    assert connection.send(build_http_request("GET", "/health")).read_response().status == 200
