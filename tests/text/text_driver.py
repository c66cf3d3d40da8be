"""A client for tests/drivers/text.c."""

import json
import lzma
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DRIVER = os.environ.get("TOKAMAK_TEXT_DRIVER", ROOT / "build/tests/text_driver")
PUBLISHED = ROOT.parent / "shared/data/tokenizers"
PUBLISHED_NAMES = [
    "llama3-assembled",
    "mistral-nemo",
    "mistral-v0.1",
    "mistral-v0.3",
    "phi-3-mini",
    "qwen2",
    "smollm",
]


def run_driver(directory, requests):
    """The responses of one run of the driver, with the tokenizer in `directory`."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run([DRIVER, directory], input=lines.encode(), capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def extract_tokenizer(name, directory):
    """Extracts a published tokenizer into `directory`, or skips the test."""
    if not PUBLISHED.is_dir():
        pytest.skip(f"{PUBLISHED} is absent")
    (directory / "tokenizer.json").write_bytes(
        lzma.decompress((PUBLISHED / name / "tokenizer.json.xz").read_bytes())
    )
    return directory
