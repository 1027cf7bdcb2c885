"""Runs vLLM engines in processes of their own, and compares what they compute."""

import functools
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import checkpoints
import pytest
import torch

# Nothing leaves the machine.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Greedy sampling does not use it, and it is slow to start.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
STOCK, PLUGIN = {"MATMUX_VLLM": "0"}, {"MATMUX_VLLM": "1"}
TEXTS = [
    "The capital of France is Paris, which lies on the Seine. The capital of Italy is Rome, which lies on "
    "the Tiber. Both cities are old, and both have been rebuilt many times. The capital of Egypt is",
    "def factorial(n):\n    if n <= 1:\n        return 1\n    return n *",
    "Water freezes at zero degrees Celsius, and it boils at",
]

IS_CPU_BUILD = any(metadata.distributions(name="vllm-cpu"))


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(1024, (length,), generator=generator).tolist() for length in lengths]


class Harness:
    def __init__(self, folder):
        self.folder = folder
        self.results = {}

    @functools.cache  # noqa: B019
    def _model(self, name):
        """Its config, tensors and prompts."""
        if name != "smol":
            return *checkpoints.random_model(8 if name == "experts" else 0), random_prompts(100, 40, 9)
        from tokenizers import Tokenizer

        config, tensors, tokenizer = checkpoints.smol_lm()
        return config, tensors, [Tokenizer.from_file(tokenizer).encode(text).ids for text in TEXTS]

    def checkpoint(self, model, format):
        folder = self.folder / f"{model} {format}"
        return str(folder if folder.exists() else checkpoints.save(folder, *self._model(model)[:2], format))

    def job(self, model, format, suffix="", **settings):
        """`settings` are those that engine.py reads."""
        job = {"name": f"{model} {format}{suffix}", "model": self.checkpoint(model, format)}
        return job | {"prompts": self._model(model)[2]} | settings

    def run(self, **processes):
        """Each process is an environment and a list of jobs. They run side by side."""
        with ThreadPoolExecutor(len(processes)) as pool:
            list(pool.map(self._run_process, processes, *zip(*processes.values(), strict=True)))

    def _run_process(self, name, environment, jobs):
        home = self.folder / name
        home.mkdir()
        jobs = [job | {"result": str(home / f"{place}.json")} for place, job in enumerate(jobs)]
        (home / "jobs.json").write_text(json.dumps(jobs))
        caches = {"MATMUX_CACHE_DIR": str(home / "kernels"), "VLLM_CACHE_ROOT": str(self.folder / "cache")}
        with (home / "log").open("w") as log:
            command = [sys.executable, Path(__file__).with_name("engine.py"), home / "jobs.json"]
            variables = os.environ | ENVIRONMENT | caches | environment
            subprocess.run(command, env=variables, stdout=log, stderr=log, timeout=600, check=False)
        start, *logs = (home / "log").read_text(errors="replace").split("\nJOB ")
        for place, job in enumerate(jobs):
            path, log = Path(job["result"]), logs[place] if place < len(logs) else [start, *logs][-1]
            result = json.loads(path.read_text()) if path.exists() else {"error": "the process ended"}
            self.results[name, job["name"]] = result | {"log": log}

    def result(self, process, job):
        result = self.results[process, job]
        if "error" in result:
            pytest.fail(
                f"{job} failed in {process}: {result['error']}\n{result['log'][-3000:]}", pytrace=False
            )
        return result


def assert_close(found, wanted, format, model="dense"):
    """Compares log-probabilities: those of the prompts, and those of the new tokens while they agree.

    Rounding alone puts stock vLLM 0.04 from FP32 on SmolLM2, on average, and 0.13 with FP8 inputs. The random
    models have fewer layers, and less than half of that. A layer that is wrong makes it 1 or more.
    """
    tolerance = (0.15 if "fp8" in format or "int8" in format else 0.05) * (2 if model == "smol" else 1)
    read, written = [], []
    for ours, theirs in zip(found, wanted, strict=True):
        read += [abs(a - b) for a, b in zip(ours["prompt"], theirs["prompt"], strict=True)]
        for (token, a), (other, b) in zip(ours["new"], theirs["new"], strict=True):
            written.append(abs(a - b))  # Where they part, the two best tokens were nearly tied.
            if token != other:
                break
    print(f"{format}: {statistics.mean(read):.4f} apart, and {statistics.mean(written):.4f} in new tokens")
    assert statistics.mean(read) < tolerance
    assert statistics.mean(written) < tolerance
