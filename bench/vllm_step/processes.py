"""Gives each engine a process, and asks them one at a time."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.vllm_step.models import COMPARISONS, Side

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Greedy sampling does not use it, and it is slow to start.
    "OMP_NUM_THREADS": "1",
}


def serve(side: Side, options: argparse.Namespace, scratch: Path, parent: Connection) -> None:
    """The body of an engine's process. It answers each request with a result, or with an error as text."""
    with (scratch / f"{side.name}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ |= _ENVIRONMENT | {"MATMUX_VLLM": str(int(side.uses_matmux)), "MATMUX_WEIGHTS": side.weights}
    os.environ["VLLM_CACHE_ROOT"] = str(scratch / side.name)
    try:
        began = time.monotonic()
        from bench.vllm_step.engine import Engine  # vLLM reads its environment as it is imported.

        engine = Engine(side, options)
        parent.send({"start": time.monotonic() - began})
        while True:
            parent.send(getattr(engine, parent.recv())())
    except Exception:
        traceback.print_exc()
        parent.send(traceback.format_exc(limit=-4))


class Engines:
    """Their processes, and what each has measured. One that fails is reported, and the others go on."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.results: dict[str, dict[str, Any]] = {}
        self.running: dict[str, tuple[Any, Connection]] = {}
        context = multiprocessing.get_context("spawn")
        for side in dict.fromkeys(side for model in options.models for side in COMPARISONS[model]):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(side, options, scratch, theirs))
            process.start()
            theirs.close()
            self.running[side.name], self.results[side.name] = (process, ours), {}

    def collect(self, request: str | None, seconds: Callable[[], float]) -> None:
        for name, (_, pipe) in list(self.running.items()):
            try:
                if request is not None:
                    pipe.send(request)
                answer = pipe.recv() if pipe.poll(max(seconds(), 0)) else "it did not answer in time"
            except (EOFError, OSError):
                answer = "its process ended"
            if isinstance(answer, str):
                print(f"{name} failed: {answer}", flush=True)
                self.results[name]["error"] = answer
                self.stop(name)
            else:
                self.results[name] |= {"profile": answer} if request == "profile" else answer
                if request == "time":
                    print(name, json.dumps(self.results[name], default=str), flush=True)
            self.save()

    def stop(self, name: str) -> None:
        process, _ = self.running.pop(name)
        process.kill()
        process.join()

    def save(self) -> None:
        (self.options.output / "results.json").write_text(json.dumps(self.results))
        logs = [f"==== {log.stem}\n{log.read_text(errors='replace')}" for log in self.scratch.glob("*.log")]
        (self.options.output / "engines.log").write_text("\n".join(logs))
