"""`tokamak chat`, in a pipe and on a terminal."""

import asyncio
import re
import signal
import termios
from pathlib import Path

import checkpoints
import pytest
from harness import Daemon, wait_until
from program import Terminal, run_program


def get_messages(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def test_it_chats_with_the_daemon_and_shows_the_speed(tmp_path):
    checkpoints.write_scripted(tmp_path, ["Hot", " plasma ", b"\xe2\x98", b"\x80"])
    with Daemon(tmp_path, "--api-key", "k") as daemon:
        process_result = run_program(
            "chat", "--url", daemon.url + "/v1/", "--api-key", "k", "--quick", "Hi", encoding="utf-8"
        )
    assert process_result.stdout == "Hot plasma ☀\n"
    assert re.fullmatch(r"\[5 tokens, [\d.]+ tokens/s, first after \d+ ms\]\n", process_result.stderr)


def test_history_grows_until_it_is_reset(server):
    run_program(
        "chat", "--base-url", server.url, "--system-prompt", "s", stdin_text="a\n\nb\n/reset\nc\n/exit\nd\n"
    )
    assert [get_messages(body) for body in server.bodies] == [
        [("system", "s"), ("user", "a")],
        [("system", "s"), ("user", "a"), ("assistant", " 0.0 0.1 0.2"), ("user", "b")],
        [("system", "s"), ("user", "c")],
    ]


def test_in_a_pipe_an_http_error_ends_the_chat(server):
    async def handler(exchange):
        exchange.respond(400, {"error": {"message": "too long"}})

    server.handler = handler
    assert (
        "HTTP 400: too long"
        in run_program("chat", "--base-url", server.url, stdin_text="a\nb\n", status=1).stderr
    )
    assert len(server.exchanges) == 1


def test_on_a_terminal_it_streams_and_continues_after_an_http_error_and_ctrl_c(server):
    async def handler(exchange):
        if exchange.index == 0:
            return exchange.respond(503, {"error": {"message": "too busy"}})
        if exchange.index == 2:
            return await exchange.stream_response()
        exchange.begin_stream()
        exchange.send_delta("\x1b[2Jearly")
        await asyncio.Event().wait()

    server.handler = handler
    with Terminal("chat", "--base-url", server.url) as terminal:
        terminal.send_input("rejected\nstopped\n")
        terminal.read_until("too busy")
        assert "\x1b[2J" not in terminal.read_until("early")
        terminal.process.send_signal(signal.SIGINT)
        terminal.read_until(", stopped]")
        terminal.send_input("last\n")
        terminal.read_until(" ms]")
        terminal.read_until("> ")
        terminal.send_input("\x04")
        assert terminal.process.wait(60) == 0
    assert [role for role, _ in get_messages(server.bodies[2])] == ["user", "assistant", "user"]
    assert get_messages(server.bodies[2])[0] == ("user", "stopped")


def test_a_long_line_and_a_paste_are_one_turn_each_and_lines_can_be_edited(server):
    long_line, pasted_lines = "é" + "x" * 5000, ["def f():", "\treturn '☀'", "", "/exit"] * 300
    inputs = {
        long_line: long_line,
        "a \x1b[200~" + "\r".join(pasted_lines) + "\x1b[201~ b": "a " + "\n".join(pasted_lines) + " b",
        "ac\x1b[Db": "abc",
        "\x1b[Ad": "abcd",
    }
    port = server.url.rpartition(":")[2]
    with Terminal("chat", "--port", port, env={"LC_ALL": "C", "TERM": "xterm"}) as terminal:
        for keys in inputs:
            terminal.read_until("\x1b[?2004h> ")
            terminal.send_input(keys + "\r")
            terminal.read_until(" ms]")
    assert [get_messages(body)[-1][1] for body in server.bodies] == list(inputs.values())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_the_prompt_restores_the_terminal(server, signal_number):
    with Terminal("chat", "--url", server.url, env={"TERM": "xterm"}) as terminal:
        terminal.read_until("> ")
        stat_path = Path(f"/proc/{terminal.process.pid}/stat")
        wait_until(lambda: stat_path.read_text().split()[2] == "S", "the program blocks in read()")
        terminal.process.send_signal(signal_number)
        terminal.read_until("\x1b[?2004l")
        assert terminal.process.wait(60) == -signal_number
        assert termios.tcgetattr(terminal.slave_fd)[3] & termios.ICANON


def test_a_failed_write_ends_the_chat_and_its_request(server):
    async def handler(exchange):
        exchange.begin_stream()
        exchange.send_delta("endless")
        await asyncio.Event().wait()

    server.handler = handler
    with open("/dev/full", "w") as full:
        result = run_program("chat", "--url", server.url, stdin_text="a\nb\n", stdout=full, status=1)
    assert result.stderr.count("standard output: No space left") == 1 and len(server.exchanges) == 1
