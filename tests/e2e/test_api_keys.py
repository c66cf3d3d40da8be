"""Where API keys come from, and their rotation on SIGHUP."""

import os
import signal
from pathlib import Path

import pytest
from harness import wait_until


def get_status(daemon, key):
    return daemon.get("/v1/models", {"Authorization": f"Bearer {key}"}).status


def reload_keys(daemon):
    """Returns the log line about the reload."""
    count = daemon.log.count("SIGHUP")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.log.count("SIGHUP") > count or daemon.process.poll(), "the keys are reloaded")
    return daemon.log.rsplit("SIGHUP", 1)[1]


def count_cached_tokens(daemon, key):
    body = {"prompt": list(range(40, 240)), "max_tokens": 1}
    response = daemon.post("/v1/completions", body, {"Authorization": f"Bearer {key}"})
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_vllm_api_key_is_one_key(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, env={"VLLM_API_KEY": "a,b"})
    assert [get_status(daemon, key) for key in ("a,b", "a", "")] == [200, 401, 401]
    assert "no --api-key-file" in reload_keys(daemon) and get_status(daemon, "a,b") == 200


@pytest.mark.parametrize("variable", ["TOKAMAK_API_KEY", "VLLM_API_KEY"])
def test_an_empty_key_exits_with_status_2(serve_model, tiny_directory, variable):
    daemon = serve_model(tiny_directory, env={variable: ""}, wait=False)
    assert daemon.wait_for_exit() == 2 and f"{variable}: the value is empty" in daemon.log


def test_sighup_replaces_the_keys_of_the_file_unless_it_is_bad(serve_model, tiny_directory, tmp_path):
    path = tmp_path / "keys"
    path.write_text("old\n")
    daemon = serve_model(tiny_directory, "--api-key", "fixed", "--api-key-file", path)
    path.write_text("new\n")
    assert "reloaded" in reload_keys(daemon)
    corruptions = [lambda text=text: path.write_text(text) for text in ("", "# none\n", "old\n${KEY}\n")]
    for corrupt_file in [*corruptions, path.unlink, lambda: os.mkfifo(path)]:
        corrupt_file()
        assert "keeping the old API keys" in reload_keys(daemon)
        assert [get_status(daemon, key) for key in ("fixed", "new", "old")] == [200, 200, 401]


def test_cached_prefixes_stay_with_their_key_after_a_reload(serve_model, tiny_directory, tmp_path):
    path = tmp_path / "keys"
    path.write_text("b\nc\n")
    daemon = serve_model(tiny_directory, "--api-key-file", path)
    assert [count_cached_tokens(daemon, key) for key in "bc"] == [0, 0]
    path.write_text("a\nd\nc\n")
    reload_keys(daemon)
    assert [count_cached_tokens(daemon, key) > 0 for key in "adc"] == [False, False, True]


def test_sighup_during_the_start_applies_when_ready(serve_model, tiny_directory, tmp_path):
    path, template = tmp_path / "keys", tmp_path / "template"
    path.write_text("old\n")
    os.mkfifo(template)
    daemon = serve_model(tiny_directory, "--api-key-file", path, "--chat-template", template, wait=False)
    with template.open("w") as pipe:  # the start waits until this is closed
        path.write_text("new\n")
        daemon.process.send_signal(signal.SIGHUP)
        pipe.write("{{ messages[0].content }}")
    daemon.wait_until_ready()
    daemon.wait_for_log("reloaded")
    assert [get_status(daemon, key) for key in ("new", "old")] == [200, 401]


def test_ranks_survive_sighup(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--data-parallel-size", 2)
    pid = daemon.process.pid
    ranks = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    assert len(ranks) == 2
    for rank in ranks:
        os.kill(int(rank), signal.SIGHUP)
    reload_keys(daemon)
    assert daemon.request_completion(max_tokens=2)["choices"]
