#!/usr/bin/env python3
"""How long after its start the daemon responds, with a checkpoint of Llama-3.1-8B's size in the page cache.

Writes 16 GB of random weights into a temporary directory, starts the daemon with its default flags three
times, and prints a line of JSON for each, which also gives its resident host memory and its idle CPU time.
"""

import argparse
import json
import math
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from shapes import DEFAULT_FLAGS, SHAPES

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / "tools"), str(ROOT / "tests" / "e2e")]

import checkpoints  # noqa: E402
import harness  # noqa: E402

SHARDS = 8


def write_checkpoint(directory: Path) -> None:
    config = checkpoints.read_json(SHAPES["Llama-3.1-8B"].write_config(directory) / "config.json")
    shapes = {
        name: tensor_spec.shape
        for name, tensor_spec in checkpoints.plan_tensors(checkpoints.CheckpointSpec(config)).items()
    }
    block = np.frombuffer(
        checkpoints.encode_tensor(np.random.normal(0, 0.02, 1 << 20).astype("f"), "BF16"), "<u2"
    )
    values = np.resize(block, max(map(math.prod, shapes.values())))

    def write_file(path: Path, names: list[str]) -> None:
        shard_shapes = {name: shapes[name] for name in names}
        checkpoints.write_shard(
            path, shard_shapes, "BF16", lambda name: values[: math.prod(shapes[name])].data
        )

    files = checkpoints.write_index(directory, list(shapes), SHARDS)
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_file, files, files.values()))


def get_cpu_seconds(daemon: harness.Daemon) -> float:
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_startup(directory: Path) -> dict[str, float]:
    started = time.perf_counter()
    with harness.Daemon(directory, "--device", "cuda", *DEFAULT_FLAGS) as daemon:
        daemon.request_completion([1, 2, 3], max_tokens=1)
        responded = time.perf_counter()
        time.sleep(2)
        busy_seconds = get_cpu_seconds(daemon)
        time.sleep(1)
        return {
            "first_answer_seconds": round(responded - started, 2),
            "host_megabytes": round(daemon.get_memory_bytes("VmRSS") / 1e6),
            "cpu_seconds_in_an_idle_second": round(get_cpu_seconds(daemon) - busy_seconds, 2),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=harness.BINARY)
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json to load with the weights")
    options = parser.parse_args()
    harness.BINARY = options.binary
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch))
        if options.tokenizer:
            shutil.copy(options.tokenizer, Path(scratch) / "tokenizer.json")
        for _ in range(3):
            print(json.dumps(measure_startup(Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
