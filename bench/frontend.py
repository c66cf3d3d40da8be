#!/usr/bin/env python3
"""The HTTP front end, behind a model so small that it costs almost nothing.

chunks    how many stream chunks the event loop sends for a second of its CPU time, on each chat route
streams   5,000 streams open and decoding at once
health    how long /health takes while a 4 MiB prompt is tokenised
memory    the heap and the resident size over 100,000 requests of mixed kinds

Each case starts its own daemon and prints one line of JSON.
"""

import argparse
import json
import random
import resource
import select
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "e2e"))

import checkpoints
import harness
from harness import Daemon, build_http_request

Results = dict[str, Any]

MIB = 1 << 20
CHAT = "/v1/chat/completions"
# Every token is the letter A, so that every token is a chunk.
LETTERS = {"messages": [{"role": "user", "content": "x"}], "logit_bias": {"65": 100}, "temperature": 0}
# For each route, the fields of a stream with `max_tokens`, and what every token's chunk contains once.
STREAM_ROUTES: dict[str, tuple[Callable[[int], dict[str, Any]], bytes]] = {
    CHAT: (lambda tokens: {"max_tokens": tokens}, b'"content":"A"'),
    "/v1/responses": (lambda tokens: {"input": "x", "max_output_tokens": tokens}, b'"delta":"A"'),
    "/v1/messages": (lambda tokens: {"max_tokens": tokens}, b'"text":"A"'),
}
STREAM_END = b"0\r\n\r\n"


def write_model(directory: Path, tokenizer: Path | None = None) -> Path:
    """One small layer with a short window, so that a token costs the same at any length."""
    sizes: checkpoints.Config = {
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": 259,
    }
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "sliding_window": 16}
    if tokenizer:
        sizes["vocab_size"] = checkpoints.read_json(tokenizer / "config.json")["vocab_size"]
    checkpoints.write_tiny(directory, "mistral", **sizes)
    if tokenizer:
        (directory / "tokenizer.json").write_bytes((tokenizer / "tokenizer.json").read_bytes())
    return directory


def get_loop_cpu_seconds(daemon: Daemon) -> float:
    """CPU time of the event loop, which is the main thread: its own and the kernel's on its behalf."""
    pid = daemon.process.pid
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def count_write_syscalls(daemon: Daemon) -> int:
    pid = daemon.process.pid
    fields = dict(line.split(": ") for line in Path(f"/proc/{pid}/task/{pid}/io").read_text().splitlines())
    return int(fields["syscw"])


def measure_health_ms(daemon: Daemon) -> float:
    started = time.perf_counter()
    assert daemon.get("/health").status == 200
    return (time.perf_counter() - started) * 1e3


class Streams:
    """Streams that one thread reads and counts."""

    def __init__(self, daemon: Daemon, count: int, tokens: int, route: str = CHAT) -> None:
        make_fields, self.chunk_text = STREAM_ROUTES[route]
        request = build_http_request("POST", route, LETTERS | make_fields(tokens) | {"stream": True})
        sockets = [socket.create_connection(("127.0.0.1", daemon.port)) for _ in range(count)]
        self.open = {stream_socket.fileno(): stream_socket for stream_socket in sockets}
        self.chunks = dict.fromkeys(self.open, 0)
        self.poller = select.epoll()
        for stream_socket in sockets:
            self.poller.register(stream_socket, select.EPOLLIN)
            stream_socket.sendall(request)

    def read(self) -> None:
        for descriptor, _ in self.poller.poll(1):
            data = self.open[descriptor].recv(MIB)
            assert data, "a stream was closed early"
            self.chunks[descriptor] += data.count(self.chunk_text)
            if data.endswith(STREAM_END):
                self.open.pop(descriptor).close()

    def read_to_end(self) -> int:
        while self.open:
            self.read()
        return sum(self.chunks.values())


def measure_route_chunks(model: Path, route: str) -> Results:
    count, tokens = 256, 2000
    with Daemon(model) as daemon:
        started, cpu_before, writes_before = (
            time.perf_counter(),
            get_loop_cpu_seconds(daemon),
            count_write_syscalls(daemon),
        )
        chunks = Streams(daemon, count, tokens, route).read_to_end()
        wall, cpu = time.perf_counter() - started, get_loop_cpu_seconds(daemon) - cpu_before
        assert chunks == count * tokens
        return {
            "streams": count,
            "chunks": chunks,
            "chunks_per_write": round(chunks / (count_write_syscalls(daemon) - writes_before), 2),
            "chunks_per_loop_cpu_s": round(chunks / cpu),
            "chunks_per_wall_s": round(chunks / wall),
        }


def measure_chunks(model: Path) -> Results:
    return {route: measure_route_chunks(model, route) for route in STREAM_ROUTES}


def measure_streams(model: Path) -> Results:
    count, tokens = 5000, 200
    flags = ["--max-num-seqs", count, "--max-num-batched-tokens", 8192, "--max-stream-gap-ms", 0]
    with Daemon(model, *flags, "--num-gpu-blocks-override", 4 * count) as daemon:
        heap_before = daemon.get_metric_sum("tokamak:jemalloc_allocated_bytes")
        streams = Streams(daemon, count, tokens)
        while min(streams.chunks.values()) < 10:
            streams.read()
        results = {
            "decoding_at_once": round(daemon.get_metric_sum("vllm:num_requests_running")),
            "heap_per_stream_bytes": round(
                (daemon.get_metric_sum("tokamak:jemalloc_allocated_bytes") - heap_before) / count
            ),
        }
        latencies_ms = []
        while streams.open:
            streams.read()
            latencies_ms.append(measure_health_ms(daemon))
        return results | {
            "complete": sum(chunks == tokens for chunks in streams.chunks.values()),
            "health_median_ms": round(statistics.median(latencies_ms), 1),
            "health_longest_ms": round(max(latencies_ms), 1),
        }


def measure_health(model: Path) -> Results:
    letters = random.Random(0).choices("etaoinshrdlu  ", k=4 * MIB)
    request = build_http_request("POST", "/tokenize", {"prompt": "".join(letters)})
    latencies_ms = []
    with Daemon(model) as daemon, daemon.connect() as connection, ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        for _ in range(5):
            response = pool.submit(lambda: connection.send(request).read_response())
            while not response.done():
                latencies_ms.append(measure_health_ms(daemon))
                time.sleep(0.002)
            assert response.result().status == 200
        seconds = (time.perf_counter() - started) / 5
    return {
        "tokens": response.result().json()["count"],
        "tokenise_s": round(seconds, 2),
        "probes": len(latencies_ms),
        "health_median_ms": round(statistics.median(latencies_ms), 2),
        "health_longest_ms": round(max(latencies_ms), 1),
    }


def generate_mixed_requests(first: int, count: int) -> Iterator[tuple[bytes, int]]:
    """Requests and their statuses. Prompts, users, keys and schemas never repeat."""
    for number in range(first, first + count):
        text = f"{number} " * 12
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 4}
        path, body, status = [
            (CHAT, chat | {"stream": True, "user": text, "logprobs": True}, 200),
            (CHAT, chat | {"n": 2, "stop": text, "prompt_cache_key": text}, 200),
            (CHAT, chat | {"guided_json": {"enum": [text]}}, 200),
            ("/v1/completions", {"prompt": text, "max_tokens": 4, "echo": True, "cache_salt": text}, 200),
            ("/v1/responses", {"input": text, "max_output_tokens": 4, "stream": True}, 200),
            ("/v1/messages", chat | {"metadata": {"user_id": text}, "stream": True}, 200),
            (CHAT, chat | {"temperature": text}, 400),
        ][number % 7]
        yield build_http_request("POST", path, body), status


def send_batch(daemon: Daemon, first: int) -> None:
    """100 requests: 96 pipelined on four connections, and four streams that are abandoned."""
    batches = [list(generate_mixed_requests(first + 24 * i, 24)) for i in range(4)]
    connections = [daemon.connect().send(b"".join(request for request, _ in batch)) for batch in batches]
    for connection, batch in zip(connections, batches, strict=True):
        with connection:
            assert [connection.read_response().status for _ in batch] == [status for _, status in batch]
            connection.send(build_http_request("POST", CHAT, LETTERS | {"stream": True})).read_head()


def measure_memory(model: Path) -> Results:
    results: Results = {"requests": [], "heap_mib": [], "resident_mib": []}
    with Daemon(model, "--block-size", 16, "--num-gpu-blocks-override", 2048) as daemon:
        for first in range(0, 100_000, 100):
            send_batch(daemon, first)
            if first + 100 in (10_000, 25_000, 50_000, 75_000, 100_000):
                daemon.wait_until_idle()
                results["requests"].append(first + 100)
                results["heap_mib"].append(
                    round(daemon.get_metric_sum("tokamak:jemalloc_allocated_bytes") / MIB, 1)
                )
                results["resident_mib"].append(round(daemon.get_memory_bytes("VmRSS") / MIB, 1))
    return results


CASES: dict[str, Callable[[Path], Results]] = {
    "chunks": measure_chunks,
    "streams": measure_streams,
    "health": measure_health,
    "memory": measure_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all of them if none is named")
    parser.add_argument("--binary", default=harness.BINARY)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--tokenizer", type=Path, help="a model directory whose tokenizer the health case uses"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    harness.BINARY, harness.DEVICE = arguments.binary, arguments.device
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as directory:
            model = write_model(Path(directory), arguments.tokenizer if case == "health" else None)
            print(json.dumps({"case": case} | CASES[case](model)), flush=True)


if __name__ == "__main__":
    main()
