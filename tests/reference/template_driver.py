"""Renders with tests/drivers/template.c, and compares its responses with Python's."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DRIVER = os.environ.get("TOKAMAK_TEMPLATE_DRIVER", ROOT / "build/tests/template_driver")


def run_template_driver(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run([DRIVER], input=lines.encode(), capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def capture_result(function, *arguments):
    """Calls `function` and returns its output or exception in the driver's response format."""
    try:
        return {"output": function(*arguments)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def assert_results_match(results):
    """Takes (label, actual, expected). Any two errors match, whatever their messages."""
    mismatches = [
        f"{label}\n    actual:   {actual}\n    expected: {expected}"
        for label, actual, expected in results
        if actual.get("output") != expected.get("output")
    ]
    assert not mismatches, f"{len(mismatches)} of {len(results)} differ:\n" + "\n".join(mismatches[:40])
    if not any("output" in expected for _, _, expected in results):
        pytest.skip("Python rendered none of these")
