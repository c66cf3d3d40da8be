"""A rank that dies, fails or stalls is named, ends the daemon, and leaves no process behind."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints
import pytest
from harness import build_http_request, wait_until

LONG_REQUEST = {"prompt": "x", "max_tokens": 150_000, "ignore_eos": True, "stream": True}
LAYOUTS = ["-tp 2", "-dp 2", "-dp 2 -ep"]


@pytest.fixture(scope="module")
def moe_directory(tmp_path_factory):
    return checkpoints.write_tiny(tmp_path_factory.mktemp("moe"), "mixtral", max_position_embeddings=200_000)


@pytest.fixture
def start_ranks(serve_model, moe_directory):
    def start_ranks(flags):
        daemon = serve_model(moe_directory, "--device", "cpu", *flags.split())
        daemon.ranks = [int(pid) for pid in re.findall(r"rank \d is process (\d+)", daemon.log)]
        assert len(daemon.ranks) >= 2
        return daemon

    return start_ranks


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until_exited(pids):
    wait_until(lambda: not any(map(is_running, pids)), "no rank is left")


def open_stream(daemon, **fields):
    connection = daemon.connect().send(build_http_request("POST", "/v1/completions", LONG_REQUEST | fields))
    return connection, connection.read_head()


def assert_engine_fails(daemon, streams, pattern):
    for connection, head in streams:
        with connection:
            assert re.search(pattern, connection.read_body(head).parse_events()[-2]["error"]["message"])
    assert daemon.wait_for_exit() == 1
    assert re.search("error: the engine failed: " + pattern, daemon.log)
    wait_until_exited(daemon.ranks)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stream_count", [0, 3])
def test_a_dead_rank_is_named_and_ends_all(start_ranks, layout, stream_count):
    daemon = start_ranks(layout)
    streams = [open_stream(daemon) for _ in range(stream_count)]
    os.kill(daemon.ranks[1], signal.SIGKILL)
    assert_engine_fails(daemon, streams, r"rank 1 \(process \d+\) died of signal 9")


@pytest.mark.parametrize("layout", ["-tp 2", "-dp 2 -ep"])
def test_a_failed_step_names_its_rank_and_cause(start_ranks, layout):
    daemon = start_ranks(layout + " --debug-failing-step 3 --debug-rank 1")
    assert_engine_fails(daemon, [open_stream(daemon)], r"rank 1: step 3 failed: an injected fault")


def test_stalls_are_named_in_time_and_waiting_is_no_stall(start_ranks):
    """All at once, since each takes seconds."""

    def check_stuck_step(layout, seconds=5):
        daemon = start_ranks(layout + " --debug-stuck-step 3 --debug-rank 1")
        assert_engine_fails(daemon, [open_stream(daemon)], f"rank 1: step 3 has stalled for {seconds} s")

    def check_stopped_rank(layout, stream_count, seconds=7):
        daemon = start_ranks(layout)
        streams = [open_stream(daemon) for _ in range(stream_count)]
        os.kill(daemon.ranks[1], signal.SIGSTOP)
        assert_engine_fails(daemon, streams, rf"rank 1 \(process \d+\) has been stopped for {seconds} s")

    def check_healthy_ranks(suspended):
        daemon = start_ranks("-tp 2")
        connection, _ = open_stream(daemon, max_tokens=150_000 if suspended else 1)
        pids = [daemon.process.pid, *daemon.ranks] if suspended else []
        with connection:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(8)
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        time.sleep(0.5)
        assert daemon.request_completion(max_tokens=3) and daemon.get("/health").status == 200

    cases = [
        (check_stuck_step, "-tp 2"),
        (check_stuck_step, "-dp 2 -ep"),
        (check_stuck_step, "-tp 2 --step-timeout 12", 8),
        (check_stopped_rank, "-tp 2 --step-timeout 9", 0, 8),
        (check_stopped_rank, "-tp 2", 1),
        (check_stopped_rank, "-dp 2", 0),
    ]
    with ThreadPoolExecutor(8) as pool:
        for future in [
            pool.submit(*case) for case in [*cases, (check_healthy_ranks, False), (check_healthy_ranks, True)]
        ]:
            future.result()


def test_a_step_longer_than_a_rank_s_timeout_is_no_stall(serve_model, tmp_path):
    """A rank's timeout is two thirds of --step-timeout, and the step takes far longer than either."""
    directory = checkpoints.write_tiny(tmp_path, "llama3", max_position_embeddings=200_000)
    flags = ["--max-num-batched-tokens", "64k", "--max-num-seqs", 1, "--step-timeout", 1.5]
    daemon = serve_model(directory, "--device", "cpu", "-tp", 2, *flags)
    response = daemon.post("/v1/completions", {"prompt": [5] * 60_000, "max_tokens": 1})
    assert "is stuck in rank 0, rank 1" in response.json()["error"]["message"]
    assert daemon.wait_for_exit() == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_rank_outlives_a_killed_daemon(start_ranks, layout):
    daemon = start_ranks(layout)
    with open_stream(daemon)[0]:
        os.kill(daemon.ranks[0], signal.SIGSTOP)
        daemon.process.kill()
        daemon.wait_for_exit()
    wait_until_exited(daemon.ranks)


def test_a_signal_to_all_processes_lets_requests_finish(start_ranks):
    daemon = start_ranks("-tp 2 -dp 2 -ep")
    connection, head = open_stream(daemon, max_tokens=300)
    for pid in *daemon.ranks, daemon.process.pid:
        os.kill(pid, signal.SIGTERM)
    with connection:
        assert connection.read_body(head).parse_events()[-2]["choices"][0]["finish_reason"] == "length"
    assert daemon.wait_for_exit() == 0
    assert not any(map(is_running, daemon.ranks))
