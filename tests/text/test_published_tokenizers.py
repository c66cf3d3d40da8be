"""Published tokenizers against the ids and texts that the `tokenizers` library gave for them."""

import json
import shutil

import pytest

from tests.text.text_driver import PUBLISHED, PUBLISHED_NAMES, extract_tokenizer, run_driver


@pytest.mark.parametrize("name", PUBLISHED_NAMES)
def test_recorded_cases(name, tmp_path):
    extract_tokenizer(name, tmp_path)
    cases = json.loads((PUBLISHED / name / "expected.json").read_text())
    assert len(cases) >= 56
    requests, expected = [], []
    for case in cases:
        requests += [
            {"encode": case["text"]},
            {"encode": case["text"], "special": True},
            {"decode": case["ids"]},
        ]
        expected += [case["ids"], case["ids_with_special"], case["decoded"]]
    assert run_driver(tmp_path, requests) == expected


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    extract_tokenizer("qwen2", tmp_path)
    shutil.copy(PUBLISHED / "qwen2/qwen3.tokenizer_config.json", tmp_path / "tokenizer_config.json")
    ids = [151644, 151667, 151657]
    assert run_driver(
        tmp_path, [{"encode": "<|im_start|><think><tool_call>"}, {"decode": ids, "skip": True}]
    ) == [
        ids,
        "<think><tool_call>",
    ]
