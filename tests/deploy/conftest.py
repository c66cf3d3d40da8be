import subprocess

import checkpoints
import pytest
from harness import ROOT


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    return checkpoints.write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def run_command():
    """Runs a command in the repository's root; it must succeed."""

    def run(*command):
        result = subprocess.run([str(word) for word in command], cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
