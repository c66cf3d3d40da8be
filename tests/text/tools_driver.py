"""Runs tests/drivers/tools.c, which parses generated text and walks tool grammars."""

import json
import os
import re
import subprocess

from tests.text.text_driver import ROOT

DRIVER = os.environ.get("TOKAMAK_TOOLS_DRIVER", ROOT / "build/tests/tools_driver")


def run_tools_driver(**body):
    result = subprocess.run([DRIVER], input=json.dumps(body).encode(), capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def parse_transcript(transcript):
    """The (kind, text) pairs of tests/support/transcript.h."""
    assert "|BROKEN" not in transcript
    fields = re.split(r"\|(reasoning|content|call|arguments|unclosed):", transcript)
    return list(zip(fields[1::2], fields[2::2], strict=True))
