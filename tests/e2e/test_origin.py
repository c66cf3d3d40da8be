"""Which web pages may call the daemon. Hosts here are only header values, sent to the test's own daemon."""

import pytest
from harness import build_http_request
from wire import SHORT_REQUEST, assert_rejected


@pytest.mark.parametrize(
    "origin, host",
    [
        (None, "rebound.example"),
        ("http://localhost:8000", "localhost:8000"),
        ("http://localhost", "LocalHost"),
        ("http://127.0.0.1:8000", "127.0.0.1:8000"),
        ("https://192.0.2.7", "192.0.2.7"),
        ("http://[::1]:8000", "[::1]:8000"),
        ("http://[2001:db8::7]", "[2001:db8::7]"),
    ],
)
def test_no_origin_or_the_server_s_own_literal_origin_is_served(tiny_daemon, origin, host):
    response = tiny_daemon.post("/v1/completions", SHORT_REQUEST, {"Origin": origin, "Host": host})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, None)


@pytest.mark.parametrize(
    "origin, host",
    [
        ("https://app.example", "localhost:8000"),
        ("http://localhost:3000", "localhost:8000"),
        ("http://localhost:80001", "localhost:8000"),
        ("http://127.0.0.1:8000", "localhost:8000"),
        ("http://rebound.example:8000", "rebound.example:8000"),
        ("http://localhost.example", "localhost.example"),
        ("http://127.0.0.1.example", "127.0.0.1.example"),
        ("http://[::1].example", "[::1].example"),
        ("http://localhost:80@app.example", "localhost:80@app.example"),
        ("ftp://localhost", "localhost"),
        ("null", "localhost"),
        ("", "localhost"),
        ("http://", ""),
        ("http://", None),
        ("http://[", "["),
    ],
)
def test_any_other_origin_is_forbidden(tiny_daemon, origin, host):
    headers = {"Origin": origin, "Host": host, "Content-Type": "text/plain", "Authorization": "Bearer unused"}
    for method, path in ("POST", "/v1/completions"), ("POST", "/tokenize"), ("GET", "/metrics"):
        response = tiny_daemon.request(method, path, SHORT_REQUEST, headers)
        assert "--allowed-origins" in assert_rejected(response, None, 403)["message"]


def test_a_forbidden_origin_is_rejected_before_its_body(tiny_daemon):
    headers = {"Origin": "https://app.example", "Content-Length": 10_000_000}
    with tiny_daemon.connect().send(build_http_request("POST", "/tokenize", b"", headers)) as connection:
        assert connection.read_response().status == 403


def test_a_listed_origin_or_a_valid_key_is_served(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--allowed-origins", "https://app.example")
    assert daemon.post("/v1/completions", SHORT_REQUEST, {"Origin": "https://app.example"}).status == 200

    daemon = serve_model(tiny_directory, "--api-key", "k")
    for key, expected_status in ("k", 200), ("wrong", 403):
        headers = {"Origin": "https://app.example", "Authorization": f"Bearer {key}"}
        response = daemon.post("/v1/completions", SHORT_REQUEST, headers)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (expected_status, None)
