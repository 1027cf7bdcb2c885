"""What Python's calls cost on the host, on CUDA tensors, beside PyTorch's own. Also times `prepare`."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch

import matmux.torch

LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]

# Short of the launch queue's depth, so that the host never waits for the device.
BATCH = 100


def time_prepare() -> None:
    start = time.perf_counter()
    matmux.prepare(LLAMA_8B)
    print(f"prepare for Llama 8B: {time.perf_counter() - start:.2f} s on {os.cpu_count()} cores")


def time_calls() -> None:
    x, wide = (
        torch.randn(16, 4096, device="cuda").bfloat16(),
        torch.nn.Linear(4096, 4096, False, "cuda").bfloat16(),
    )
    (a, scale_a), (weight, scale_b) = matmux.quantize(x, "tensor"), matmux.quantize(wide.weight, "tensor")
    b, bf16, out = weight.T, torch.bfloat16, torch.empty_like(x)
    converted, fp8 = matmux.torch.convert(wide), matmux.torch.convert(wide, fp8=True)
    calls: dict[str, Callable[[], object]] = {
        "torch._scaled_mm": lambda: torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=bf16),
        "matmux.matmul": lambda: matmux.matmul(a, b, scale_a=scale_a, scale_b=scale_b),
        "matmux.matmul, with out": lambda: matmux.matmul(a, b, out=out, scale_a=scale_a, scale_b=scale_b),
        "matmux.torch.scaled_mm": lambda: matmux.torch.scaled_mm(a, b, scale_a, scale_b, out_dtype=bf16),
        "torch.nn.Linear, BF16": lambda: wide(x),
        "matmux.torch.Linear, BF16": lambda: converted(x),
        "matmux.torch.Linear, FP8": lambda: fp8(x),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(101):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BATCH):
                call()
            times[name].append((time.perf_counter() - start) / BATCH * 1e6)
    for name, record in times.items():
        print(f"{name:28}{statistics.median(record):7.2f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache, torch.no_grad():
        os.environ["MATMUX_CACHE_DIR"] = empty_cache
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        torch.zeros(1, device="cuda")
        time_prepare()
        time_calls()
