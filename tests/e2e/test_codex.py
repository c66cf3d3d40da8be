"""The real Codex CLI completes a tool call against the daemon, with every other service switched off."""

import json
import os
import subprocess

import checkpoints
import pytest
from harness import MODEL, TIMEOUT_S
from wire import AGENT

codex_cli_bin = pytest.importorskip("codex_cli_bin")

CONFIG = """
model = "{model}"
model_provider = "tokamak"
approval_policy = "never"
sandbox_mode = "danger-full-access"  # containers may lack the sandbox; the scripted calls are harmless
check_for_update_on_startup = false

[model_providers.tokamak]
name = "tokamak"
base_url = "{url}/v1"
env_key = "TOKAMAK_API_KEY"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
trace_exporter = "none"
metrics_exporter = "none"

[features]
apps = false
plugins = false
remote_plugin = false
remote_models = false
statsig_gates = false
daemon_auto_start = false
daemon_updates = false
shell_snapshot = false
"""

# Codex's prompt is shortened to the tools' names and the end of each message. The model answers, rather than
# calling again, only if the history has its reasoning, its call and the result of a successful call.
TEMPLATE = (
    AGENT["chat_template"]
    .replace("tools | tojson", "tools | map(attribute='function.name') | list | tojson")
    .replace("m.content or ''", "(m.content or '')[-200:]")
    + "{% if messages[-1].role == 'tool' and messages[-2].tool_calls[0].id == messages[-1].tool_call_id"
    " and messages[-2].reasoning_content == 'Use a tool.' and expected_result in messages[-1].content %}"
    "{{ '<answer>' * 4 }}{% endif %}"  # a scripted model reads its last four tokens
)
PATCH = '*** Begin Patch\n*** Add File: out.txt\n+say "hi"\n*** End Patch\n'
CASES = {
    "function": (MODEL, "exec_command", {"cmd": "echo 'say \"hi\"' | tee out.txt"}, "say"),
    # Codex offers its free-form apply_patch only to the models in its catalog.
    "custom": ("gpt-5.5", "apply_patch", {"input": PATCH}, "out.txt"),
}


@pytest.mark.parametrize("model, tool_name, arguments, expected_result", CASES.values(), ids=CASES)
def test_codex_runs_a_tool_call(serve_script, tmp_path, model, tool_name, arguments, expected_result):
    call = json.dumps({"name": tool_name, "arguments": arguments})
    first_turn = ["<think>", "Use a tool.", "</think>", "<tool_call>", f"\n{call}\n", "</tool_call>"]
    daemon = serve_script(
        [*first_turn, checkpoints.EOS_TOKEN, *["<answer>"] * 4, "Done."],
        *["--served-model-name", model, "--api-key", "secret"],
        chat_template=TEMPLATE.replace("expected_result", repr(expected_result)),
        added_tokens=[*AGENT["added_tokens"], "<answer>"],
    )
    home, workspace = tmp_path / "home", tmp_path / "workspace"
    home.mkdir()
    workspace.mkdir()
    (home / "config.toml").write_text(CONFIG.format(model=model, url=daemon.url))
    result = subprocess.run(
        [codex_cli_bin.bundled_codex_path(), "exec", "--skip-git-repo-check", "Write out.txt."],
        cwd=workspace,
        env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "TOKAMAK_API_KEY": "secret"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert (result.returncode, result.stdout.strip()) == (0, "Done."), result.stderr + daemon.log
    assert (workspace / "out.txt").read_text() == 'say "hi"\n'
