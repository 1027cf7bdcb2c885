"""Times a decode step and a prefill of a compiled vLLM, stock and with the plug-in, on random weights.

The engines start side by side, and then measure one at a time.
"""

from __future__ import annotations

import argparse
import fcntl
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.vllm_step.models import COMPARISONS
from bench.vllm_step.processes import Engines

_SECONDS_TO_ANSWER = 30


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.vllm_step", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=COMPARISONS, default=[*COMPARISONS])
    add("--batches", nargs="+", type=int, default=[1, 16, 64])
    add("--prefill", type=int, default=2048, help="tokens")
    add("--repeats", type=int, default=2, help="of each decode, of which the fastest counts")
    add(
        "--distinct-layers",
        type=int,
        default=8,
        help="later layers reuse these layers' weights, so that all engines fit on one GPU; 0 shares none",
    )
    add("--attention", help="vLLM's attention back end")
    add("--config", default="{}", help="JSON that overrides keys of every model's config.json")
    add(
        "--start-limit",
        type=float,
        default=900,
        help="seconds after which engines that are not ready are dropped",
    )
    add("--lock", type=Path, help="a file to lock before timing, which other work on the GPU holds")
    add("--profile", action="store_true", help="at the end, list the GPU kernels of each step")
    add(
        "--output",
        type=Path,
        default=Path("build/vllm_step"),
        help="a folder for results.json and engines.log",
    )
    return parser.parse_args()


def report(results: dict[str, dict[str, Any]], options: argparse.Namespace) -> None:
    if options.distinct_layers:
        print(f"\nAll layers run, but only {options.distinct_layers} have weights of their own.")
    batches = " | ".join(f"batch {batch}" for batch in options.batches)
    print(f"\n| ms, stock / matmux | {batches} | speed-up | of the graph alone | prefill | speed-up |")
    print("|---" * (len(options.batches) + 5) + "|")
    for model in options.models:
        stock, ours = (results[side.name] for side in COMPARISONS[model])
        if "step" not in stock or "step" not in ours:
            continue
        cells = [f"{stock['step'][batch]:.2f} / {ours['step'][batch]:.2f}" for batch in options.batches]
        for part in ("step", "graph"):
            ratios = [stock[part][batch] / time for batch, time in ours[part].items()]
            cells.append(f"{statistics.geometric_mean(ratios):.3f}" if ratios else "")
        cells += [
            f"{stock['prefill']:.1f} / {ours['prefill']:.1f}",
            f"{stock['prefill'] / ours['prefill']:.3f}",
        ]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


def main() -> int:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        deadline = time.monotonic() + options.start_limit
        engines = Engines(options, Path(scratch))
        try:
            engines.collect(None, lambda: deadline - time.monotonic())
            with (options.lock or Path(scratch, "lock")).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                engines.collect("time", lambda: _SECONDS_TO_ANSWER)
                report(engines.results, options)
                if options.profile:
                    engines.collect("profile", lambda: _SECONDS_TO_ANSWER)
        finally:
            for name in list(engines.running):
                engines.stop(name)
    return int(any("error" in result for result in engines.results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
