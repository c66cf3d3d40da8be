"""Follows the Dockerfile with no container engine, and runs what it builds. Needs root and a Debian mirror.

A debootstrap root stands for each Debian-based image, so Debian's GCC compiles in place of the gcc image's.
This machine's CUDA Toolkit stands for NVIDIA's image; with no toolkit the build is for the CPU.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import checkpoints
import pytest
from harness import ROOT, wait_until

TOOLKIT = Path("/usr/local/cuda")
HAS_CUDA = (TOOLKIT / "bin/nvcc").exists() and os.environ.get("CUDA") != "0"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Stage:
    def __init__(self, root):
        self.root, self.directory, self.user = root, "/", "0:0"
        self.variables = {"PATH": PATH}
        self.settings = {}

    def resolve_path(self, path):
        return self.root / os.path.join(self.directory, path).lstrip("/")

    def build_command(self, arguments, mounts=()):
        """The command that runs `arguments` in the root, in a mount namespace of its own."""
        steps = [f"mount -t proc proc {self.root}/proc"]
        for source, target in mounts:
            steps += [
                f"mkdir -p {self.resolve_path(target)}",
                f"mount --bind -o ro {source} {self.resolve_path(target)}",
            ]
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        enter = ["chroot", f"--userspec={self.user}", str(self.root), "env", "-i", "-C", self.directory]
        steps.append("exec " + shlex.join([*enter, *variables, *arguments]))
        return ["unshare", "--mount", "sh", "-c", " && ".join(steps)]

    def run_shell(self, script, mounts=()):
        return subprocess.run(self.build_command(["sh", "-c", script], mounts)).returncode


def bootstrap_root(root):
    subprocess.run(["debootstrap", "--variant=minbase", "trixie", root], check=True)
    shutil.copy("/etc/hosts", root / "etc")
    settings = subprocess.check_output(["apt-config", "dump"], text=True)
    mirror_settings = re.findall(r"^Acquire::(?:https?::|Check-).*\n", settings, re.M)
    (root / "etc/apt/apt.conf.d/host").write_text("".join(mirror_settings))


def apply_copy(stage, source, target):
    stage.resolve_path(target).mkdir(parents=True, exist_ok=True)
    if source == ".":
        ignored = [pattern.removeprefix("**/") for pattern in (ROOT / ".dockerignore").read_text().split()]
        at_top = [name for pattern in ignored for name in ROOT.glob(pattern)]
        sources = [path for path in ROOT.iterdir() if path not in at_top]
    else:
        sources = [ROOT / source]
    subprocess.run(["cp", "-a", *sources, stage.resolve_path(target)], check=True)


def write_nccl_placeholder(directory):
    """Writes the files of NVIDIA's libnccl2 package that the Dockerfile copies, with an empty library."""
    library = directory / "lib/x86_64-linux-gnu/libnccl.so.2.27.7"
    licence = directory / "share/doc/libnccl2/copyright"
    for path in (library, licence):
        path.parent.mkdir(parents=True)
        path.touch()
    subprocess.run(
        ["cc", "-shared", "-Wl,-soname,libnccl.so.2", "-xc", os.devnull, "-o", library], check=True
    )
    library.with_name("libnccl.so.2").symlink_to(library.name)
    return directory


def apply_run(stage, stages, script):
    mounts = []
    if mount := re.match(r"--mount=type=bind,from=(\w+),source=(\S+),target=(\S+)", script):
        name, source, target = mount.groups()
        script = script[mount.end() :]
        if name != "cuda":
            mounts = [(stages[name].resolve_path(source), target)]
        elif source == "/usr":
            mounts = [(write_nccl_placeholder(stages[name].resolve_path(source)), target)]
        elif HAS_CUDA:
            mounts = [(TOOLKIT, target)]
    assert stage.run_shell(script, mounts) == 0, script


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if os.getuid() != 0:
        pytest.skip("debootstrap and chroot need root")
    directory = tmp_path_factory.mktemp("image")
    bootstrap_root(directory / "base")
    text = (ROOT / "deploy/docker/Dockerfile").read_text().replace("\\\n", "")
    stages, stage = {}, None
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text, re.M):
        if instruction == "FROM":
            base, _, name = rest.partition(" AS ")
            stage = stages[name] = Stage(directory / f"stage-{name}")
            if name != "cuda":
                assert base in ("gcc:16-trixie", "debian:13-slim")
                subprocess.run(["cp", "-a", directory / "base", stage.root], check=True)
        elif instruction == "ARG":
            assert rest == "CUDA=1"
            stage.variables["CUDA"] = int(HAS_CUDA)
        elif instruction == "ENV":
            stage.variables |= dict(pair.split("=") for pair in rest.split())
        elif instruction == "WORKDIR":
            stage.directory = rest
        elif instruction == "USER":
            stage.user = rest
        elif instruction == "COPY":
            apply_copy(stage, *rest.split())
        elif instruction == "RUN":
            apply_run(stage, stages, rest)
        else:
            assert instruction in ("VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD")
            stage.settings[instruction] = rest
    yield stage
    shutil.rmtree(directory)


def test_it_is_not_root_and_holds_no_build_tools(image):
    assert image.run_shell('[ "$(id -un)" = tokamak ] && touch "$HF_HOME/x" && ! touch /usr/x') == 0
    assert image.run_shell("command -v gcc || command -v python3 || command -v make") != 0
    assert image.run_shell("dpkg --verify tokamak && dpkg -s tokamak") == 0


def test_nccl_is_in_the_loader_cache_of_a_cuda_build(image):
    assert (image.run_shell("ldconfig -p | grep -F libnccl.so.2") == 0) == HAS_CUDA


def test_it_serves_passes_its_health_check_and_stops(image):
    checkpoints.write_scripted(image.resolve_path("/models/hello"), ["Hello"])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        image.variables |= {"TOKAMAK_HOST": "127.0.0.1", "TOKAMAK_PORT": free.getsockname()[1]}
        health_check = image.settings["HEALTHCHECK"].partition(" CMD ")[2]
        assert image.run_shell(health_check) != 0
    arguments = [
        *json.loads(image.settings["ENTRYPOINT"]),
        json.loads(image.settings["CMD"])[0],
        "/models/hello",
    ]
    daemon = subprocess.Popen(image.build_command(arguments))
    try:
        wait_until(lambda: image.run_shell(health_check) == 0, "the health check passes")
        assert image.run_shell("tokamak chat --url 127.0.0.1:$TOKAMAK_PORT --quick Hi | grep -x Hello") == 0
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(60) == 0
    finally:
        daemon.kill()
