"""Runs the program's commands isolated from the user's environment, on pipes or on a terminal."""

import os
import pty
import select
import subprocess

from harness import BINARY, TIMEOUT_S, wait_until


def build_environment(**extra):
    excluded_prefixes = ("TOKAMAK_", "HF_", "HUGGING", "OPENAI_", "VLLM_", "XDG_")
    kept = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(excluded_prefixes) and "proxy" not in k.lower()
    }
    return kept | {name: str(value) for name, value in extra.items()}


def start_program(*arguments, env=None, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [BINARY, *map(str, arguments)], env=build_environment(**env or {}), **pipes | options
    )


def wait_for_program(process, status=0, stdin_text=None):
    try:
        out, err = process.communicate(stdin_text, TIMEOUT_S)
    finally:
        process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    return subprocess.CompletedProcess(process.args, status, out, err)


def run_program(*arguments, status=0, stdin_text=None, **options):
    return wait_for_program(start_program(*arguments, **options), status, stdin_text)


class Terminal:
    def __init__(self, *arguments, env=None):
        self.master_fd, slave_fd = pty.openpty()
        self.process = start_program(*arguments, env=env, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd)
        self.slave_fd, self.output = slave_fd, b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master_fd)
        os.close(self.slave_fd)

    def send_input(self, text):
        """Also drains the echo, which would otherwise fill the terminal's buffer and block the program."""
        data = text.encode()
        while data:
            readable, writable, _ = select.select([self.master_fd], [self.master_fd], [], TIMEOUT_S)
            assert readable or writable, "the program does not read its input"
            if readable:
                self.output += os.read(self.master_fd, 1 << 16)
            else:
                data = data[os.write(self.master_fd, data[:256]) :]

    def read_until(self, text):
        """Returns what was shown up to the next `text`."""

        def has_text():
            while select.select([self.master_fd], [], [], 0)[0]:
                self.output += os.read(self.master_fd, 1 << 16)
            return text.encode() in self.output

        wait_until(has_text, f"the terminal shows {text!r}")
        before, _, self.output = self.output.partition(text.encode())
        return before.decode()
