#!/usr/bin/env python3
"""What speculation costs and gains for one stream.

    speculation.py --binary build/tokamak --device cuda --load-format dummy DIRECTORY_WITH_CONFIG_JSON
    speculation.py --binary build/tokamak --tokens 128 DIRECTORY_OF_A_CHAT_MODEL

Prints a JSON line for each case: speculation off (`plain`); every draft accepted, because a bias allows only
one token; and every draft forced to miss. The times are of the fastest round, and exclude prefill. With real
weights it also runs an editing prompt, with speculation off and on.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "e2e"))
import harness

EDIT = '''Rename the variable `total` to `subtotal` in this code. Reply with the whole code.

```python
def invoice_amount(items, tax_rate, discount=0.0):
    """Returns what the customer owes, rounded to cents."""
    total = 0.0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"bad quantity for {item.name}")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    tax = total * tax_rate
    shipping = 0.0 if total > 100 else 4.95
    return round(total + tax + shipping, 2)
```'''
COUNTERS = [
    "tokamak:steps_total",
    "tokamak:step_seconds_total",
    "vllm:spec_decode_num_draft_tokens_total",
    "vllm:spec_decode_num_accepted_tokens_total",
]


def measure_request(daemon: harness.Daemon, path: str, body: dict[str, Any], rounds: int) -> dict[str, float]:
    """The difference between a full request and one for a single token, both with the prompt in the cache."""

    def run_once(max_tokens: int) -> list[float]:
        before, start = [daemon.get_metric_sum(name) for name in COUNTERS], time.perf_counter()
        response = daemon.call_endpoint(path, **body | {"max_tokens": max_tokens, "temperature": 0})
        seconds = time.perf_counter() - start
        daemon.wait_until_idle()
        counts = [daemon.get_metric_sum(name) - then for name, then in zip(COUNTERS, before, strict=True)]
        return [seconds, response["usage"]["completion_tokens"], *counts]

    run_once(1)
    first, full = (min(run_once(count) for _ in range(rounds)) for count in (1, body["max_tokens"]))
    seconds, tokens, steps, device_seconds, drafted, accepted = (
        a - b for a, b in zip(full, first, strict=True)
    )
    return {
        "ms_per_token": seconds / tokens * 1e3,
        "ms_per_step": seconds / steps * 1e3,
        "device_ms_per_step": device_seconds / steps * 1e3,
        "tokens": tokens,
        "drafted": drafted,
        "accepted": accepted,
        "accepted_per_step": accepted / steps,
    }


def print_result(case: str, result: dict[str, float], baseline: dict[str, float]) -> None:
    ratios = {
        f"{unit}_over_plain": result[f"ms_per_{unit}"] / baseline[f"ms_per_{unit}"]
        for unit in ("token", "step")
    }
    print(json.dumps({"case": case} | {k: round(v, 3) for k, v in (result | ratios).items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--binary", default=harness.BINARY)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--config", default='{"method":"ngram","num_speculative_tokens":4}')
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    harness.BINARY = options.binary

    flags = ["--device", options.device, "--load-format", options.load_format, "--threads", "auto"]
    flags += ["--gpu-memory-utilization", 0.9, "--num-gpu-blocks-override", 64 + options.prompt_tokens // 64]
    drafting = ["--speculative-config", options.config]
    # One token past a page boundary, so that all but that token is found in the cache.
    prompt = [7] * (options.prompt_tokens + 1)
    repeat = {"prompt": prompt, "max_tokens": options.tokens, "logit_bias": {"7": 100}, "ignore_eos": True}
    edit = {"messages": [{"role": "user", "content": EDIT}], "max_tokens": 200}
    baseline: dict[str, dict[str, float]] = {}
    for case, case_flags in [
        ("plain", []),
        ("drafts", drafting),
        ("misses", [*drafting, "--debug-missing-drafts"]),
    ]:
        with harness.Daemon(options.directory, *flags, *case_flags) as daemon:
            work = [("repeat", "/v1/completions", repeat)]
            if options.load_format != "dummy" and case != "misses":
                work.append(("edit", "/v1/chat/completions", edit))
            for name, path, body in work:
                result = measure_request(daemon, path, body, options.rounds)
                print_result(f"{name}, {case}", result, baseline.setdefault(name, result))


if __name__ == "__main__":
    main()
