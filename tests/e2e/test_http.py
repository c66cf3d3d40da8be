"""HTTP as real clients send it, and the limits that isolate clients from each other."""

import json
import socket
import time

import pytest
from harness import MODEL, build_http_request, wait_until
from wire import SHORT_REQUEST, assert_rejected

SMALL_BODY = json.dumps({"prompt": "ab", "max_tokens": 3, "ignore_eos": True}).encode()
STREAMING_BODY = {"prompt": "ab", "max_tokens": 3, "ignore_eos": True, "stream": True}
CHUNKED = {"Content-Length": None, "Transfer-Encoding": "chunked"}


def encode_chunked(data, size):
    pieces = [data[offset : offset + size] for offset in range(0, len(data), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n"


def assert_completed(response):
    assert response.status == 200, response.body
    assert response.json()["usage"]["completion_tokens"] == 3


def test_one_connection_serves_non_streaming_streaming_and_rejected_requests_in_turn(tiny_daemon):
    with tiny_daemon.connect() as connection:
        assert_completed(
            connection.send(build_http_request("POST", "/v1/completions", SMALL_BODY)).read_response()
        )
        assert (
            len(
                connection.send(build_http_request("POST", "/v1/completions", STREAMING_BODY))
                .read_response()
                .parse_events()
            )
            == 4
        )
        assert (
            connection.send(build_http_request("POST", "/v1/completions", b"{")).read_response().status == 400
        )
        assert (
            connection.send(build_http_request("POST", "/nowhere", SMALL_BODY)).read_response().status == 404
        )
        assert connection.send(build_http_request("GET", "/health")).read_response().status == 200


def test_an_idle_connection_outlasts_the_read_timeout_and_ends_at_its_own(
    serve_model, tiny_directory, tiny_daemon
):
    short_timeout_daemon = serve_model(
        tiny_directory, "--request-read-timeout", 0.2, "--keep-alive-timeout", 3
    )
    with tiny_daemon.connect() as default_connection, short_timeout_daemon.connect() as limited:
        for connection in default_connection, limited:
            assert connection.send(build_http_request("GET", "/health")).read_response().status == 200
        time.sleep(0.5)
        assert limited.send(build_http_request("GET", "/health")).read_response().status == 200
        time.sleep(5.5)  # past the 5 s at which other servers race with pooled clients
        assert limited.is_closed_by_peer()
        assert_completed(
            default_connection.send(build_http_request("POST", "/v1/completions", SMALL_BODY)).read_response()
        )


def test_pipelined_requests_are_answered_in_order(tiny_daemon):
    kinds = [
        ("POST", "/v1/completions", STREAMING_BODY),
        ("GET", "/v1/models", b""),
        ("POST", "/v1/completions", SMALL_BODY),
    ]
    padding = {"X-Padding": "p" * 20_000}  # together more than the daemon reads ahead
    requests = [build_http_request(*kinds[i % 3], {"X-Request-Id": i} | padding) for i in range(18)]
    with tiny_daemon.connect() as connection:
        connection.send(b"".join(requests))
        responses = [connection.read_response() for _ in requests]
    assert [(response.status, response.headers["X-Request-Id"]) for response in responses] == [
        (200, str(i)) for i in range(18)
    ]


def test_a_request_may_arrive_a_byte_at_a_time(tiny_daemon):
    with tiny_daemon.connect() as connection:
        for byte in build_http_request(
            "POST", "/v1/completions", encode_chunked(SMALL_BODY, 7), CHUNKED | {"X-Empty": ""}
        ):
            connection.send(bytes([byte]))
            time.sleep(0.001)
        assert_completed(connection.read_response())


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upgrade_to_h2c_is_ignored(tiny_daemon, chunked):
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    body, framing = (encode_chunked(SMALL_BODY, 16), CHUNKED) if chunked else (SMALL_BODY, {})
    with tiny_daemon.connect() as connection:
        assert (
            connection.send(build_http_request("GET", "/health", headers=upgrade)).read_response().status
            == 200
        )
        for _ in range(2):
            assert_completed(
                connection.send(
                    build_http_request("POST", "/v1/completions", body, upgrade | framing)
                ).read_response()
            )


def test_expect_100_continue_is_granted_or_rejected_before_the_body(tiny_daemon):
    expect = {"Expect": "100-continue", "Content-Length": len(SMALL_BODY)}
    with tiny_daemon.connect() as connection:
        assert (
            connection.send(build_http_request("POST", "/v1/completions", b"", expect)).read_head().status
            == 100
        )
        assert_completed(connection.send(SMALL_BODY).read_response())
        assert (
            connection.send(build_http_request("POST", "/nowhere", b"", expect)).read_response().status == 404
        )
        assert connection.is_closed_by_peer()


def test_http_1_0_gets_no_chunks_and_keeps_alive_only_if_it_asks(tiny_daemon):
    with tiny_daemon.connect() as connection:
        response = connection.send(
            build_http_request("GET", "/health", b"", {"Connection": "keep-alive"}, "1.0")
        ).read_response()
        assert response.headers["Connection"] == "keep-alive"
        response = connection.send(
            build_http_request("POST", "/v1/completions", STREAMING_BODY, {"Host": None}, "1.0")
        ).read_response()
        assert response.headers["Transfer-Encoding"] is None and response.parse_events()[-1] == "[DONE]"
    with tiny_daemon.connect() as connection:
        assert_completed(
            connection.send(
                build_http_request("POST", "/v1/completions", SMALL_BODY, version="1.0")
            ).read_response()
        )
        assert connection.is_closed_by_peer()


@pytest.mark.parametrize(
    "content_type", [None, "application/json; charset=UTF-8", "application/x-www-form-urlencoded"]
)
def test_a_byte_order_mark_and_any_content_type_are_accepted(tiny_daemon, content_type):
    assert_completed(
        tiny_daemon.post("/v1/completions", b"\xef\xbb\xbf" + SMALL_BODY, {"Content-Type": content_type})
    )


def test_head_has_the_headers_of_get_and_no_body(tiny_daemon):
    with tiny_daemon.connect() as connection:
        heads = [
            connection.send(build_http_request("HEAD", path)).read_head()
            for path in ("/v1/models", "/nowhere")
        ]
        response = connection.send(build_http_request("GET", "/v1/models")).read_response()
    assert [head.status for head in heads] == [200, 404]
    assert int(heads[0].headers["Content-Length"]) == len(response.body)


@pytest.mark.parametrize("target", ["/v1/models?api-version=1", "/v1/models/", "http://test:80/v1/models"])
def test_equivalent_request_targets(tiny_daemon, target):
    assert tiny_daemon.get(target).json()["data"][0]["id"] == MODEL


def test_wrong_paths_and_methods(tiny_daemon):
    assert_rejected(tiny_daemon.post("/chat/completions", {}), None, 404, "under /v1")
    assert_rejected(tiny_daemon.get('/v1/\xff"\\'), None, 400)
    response = tiny_daemon.get("/v1/completions")
    assert_rejected(response, None, 405)
    assert response.headers["Allow"] == "POST"


def test_request_ids_are_echoed_if_valid_and_generated_otherwise(tiny_daemon):
    assert tiny_daemon.get("/health", {"X-Request-Id": "trace 7"}).headers["X-Request-Id"] == "trace 7"
    generated = [
        tiny_daemon.get("/nowhere", {"X-Request-Id": request_id}).headers["X-Request-Id"]
        for request_id in (None, "a\tb", "\xe9", "x" * 200)
    ]
    assert len(set(generated)) == 4 and all(name.startswith("req_") for name in generated)


def test_cors_admits_only_the_listed_origins(serve_model, tiny_directory, tiny_daemon):
    daemon = serve_model(tiny_directory, "--allowed-origins", '["https://app.example"]', "--api-key", "k")
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed_origin, other_origin = {"Origin": "https://app.example"}, {"Origin": "https://app.example.org"}

    granted = daemon.request("OPTIONS", "/v1/completions", headers=allowed_origin | preflight)
    assert granted.status == 204
    assert granted.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert granted.headers["Access-Control-Allow-Headers"] == "authorization"
    for key in "k", "wrong":
        response = daemon.post(
            "/v1/completions", STREAMING_BODY, allowed_origin | {"Authorization": f"Bearer {key}"}
        )
        assert (response.headers["Access-Control-Allow-Origin"], response.headers["Vary"]) == (
            "https://app.example",
            "Origin",
        )

    for server, origin in (daemon, other_origin), (tiny_daemon, allowed_origin):
        assert server.request("OPTIONS", "/v1/completions", headers=origin | preflight).status == 403
        assert server.get("/health", origin).headers["Access-Control-Allow-Origin"] is None


@pytest.mark.parametrize(
    "request_bytes, status",
    [
        (b"\x16\x03\x01\x02\x00\x01\x00", 400),
        (b"GET /health HTTP/1.1\r\nBad Name: x\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nA: b\rC: d\r\n\r\n", 400),
        (b"GET /health HTTP/2.0\r\n\r\n", 505),
        (build_http_request("POST", "/tokenize", b"0\r\n\r\n", {"Transfer-Encoding": "chunked"}), 400),
        (build_http_request("POST", "/tokenize", b"2\r\n{}junk\r\n0\r\n\r\n", CHUNKED), 400),
        (build_http_request("POST", "/tokenize", b"", {"Content-Length": -1}), 400),
        (build_http_request("POST", "/tokenize", b"", {"Content-Length": 2**40}), 413),
        (build_http_request("POST", "/tokenize", b"{}", {"Content-Encoding": "gzip"}), 415),
        (build_http_request("GET", "/" + "a" * 70_000), 414),
        (build_http_request("GET", "/health", headers={f"X-{i}": "" for i in range(12_000)}), 431),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_broken_request_gets_an_error_and_its_connection_ends(tiny_daemon, request_bytes, status):
    with tiny_daemon.connect() as connection:
        assert_rejected(connection.send(request_bytes).read_response(), None, status)
        assert connection.is_closed_by_peer()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_too_much_still_gets_to_read_its_413(serve_model, tiny_directory, chunked):
    daemon = serve_model(tiny_directory, "--max-request-bytes", 1000)
    for size, status in (1000, 200), (1001, 413), (8_000_000, 413):
        body = SMALL_BODY.ljust(size)
        response = daemon.post(
            "/v1/completions", encode_chunked(body, 600) if chunked else body, CHUNKED if chunked else {}
        )
        assert response.status == status
    assert_rejected(response, None, 413, "--max-request-bytes")


def test_the_read_timeout_covers_the_entire_request_however_slowly_it_arrives(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--request-read-timeout", 0.3)
    with daemon.connect() as connection:
        connection.send(build_http_request("POST", "/v1/completions", b"", {"Content-Length": 20}))
        for _ in range(20):
            time.sleep(0.05)
            connection.send(b" ")
        assert_rejected(connection.read_response(), None, 408, "--request-read-timeout")


def test_abandoned_connections_are_freed(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory)
    request = build_http_request("POST", "/v1/completions", STREAMING_BODY)
    for size in range(len(request) + 1):
        with daemon.connect() as connection:
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([size % 2]) + bytes(7))
            connection.send(request[:size])
    wait_until(
        lambda: daemon.get_metric_sum("tokamak:http_connections") == 1, "only the /metrics connection is open"
    )
    daemon.wait_until_idle()


@pytest.mark.parametrize(
    "body, message_part",
    [
        (b"", "no body"),
        (b"[]", "JSON object"),
        (b'{"prompt": "a"} x', "JSON"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', "JSON"),
        (b'{"a":' + b"[" * 100_000, "JSON"),
        (b'{"prompt": [' + b"0," * 5_000_000 + b"0]}", "values"),
        (b'{"prompt": "' + b"a" * 9_000_000 + b'"}', "per-request limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unreadable_or_huge_bodies_are_rejected(tiny_daemon, body, message_part):
    response = tiny_daemon.post("/v1/completions", body)
    assert response.status == 400 and message_part in response.json()["error"]["message"]


MAX_BODY_BYTES = (32 << 20) - 1000
USER = {"role": "user", "content": "x"}
LONG_TURNS = [{"role": role, "content": "x" * 160} for role in ("user", "assistant")]
COSTLY_BODIES = {
    "numbers": lambda: ("/v1/completions", b'{"prompt":[' + b"0," * (MAX_BODY_BYTES // 2) + b"0]}"),
    "members": lambda: ("/v1/completions", {"prompt": "x"} | {f"{i:033}": "x" * 25 for i in range(499_000)}),
    "one word": lambda: ("/v1/completions", {"prompt": "th" * (4 << 20), "unknown": "x" * (23 << 20)}),
    "tokens": lambda: ("/tokenize", {"prompt": "é." * ((8 << 20) // 3), "unknown": "x" * (13 << 20)}),
    "message": lambda: ("/v1/chat/completions", {"messages": [USER | {"content": "x" * MAX_BODY_BYTES}]}),
    "messages": lambda: ("/v1/chat/completions", {"messages": [USER | {"content": "x" * 160}] * 166_000}),
    "items": lambda: ("/v1/responses", {"input": [USER | {"content": "x" * 160}] * 166_000}),
    "turns": lambda: ("/v1/messages", {"max_tokens": 1, "messages": LONG_TURNS * 83_000}),
    "instructions": lambda: ("/v1/responses", {"input": "x", "metadata": {"a": "x" * MAX_BODY_BYTES}}),
    "schema": lambda: ("/v1/completions", SHORT_REQUEST | {"guided_json": {"enum": ["x" * 60] * 499_000}}),
}  # fmt: skip


@pytest.mark.parametrize("kind", COSTLY_BODIES)
def test_no_body_costs_more_than_200_mb(serve_model, tiny_directory, kind):
    daemon = serve_model(tiny_directory)
    if b"jemalloc" not in daemon.get("/metrics").body:
        pytest.skip("a sanitizer's allocator retains freed memory")
    before = daemon.get_memory_bytes("VmRSS")
    assert daemon.post(*COSTLY_BODIES[kind]()).status in (200, 400)
    assert daemon.get_memory_bytes("VmHWM") - before < 200e6
