"""Times torch.mm in BF16 on odd sizes, by the method of `matmux bench`, beside that command's own times."""

import csv
import importlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = [(1024, 50257, 768), (16, 50257, 768), (2048, 4095, 4096), (2048, 4096, 4095), (16, 3420, 1280)]
ROTATED_BYTES = 320_000_000


def torch_us(m: int, n: int, k: int) -> float:
    torch = importlib.import_module("torch")  # not a dependency of the project
    a = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    weights = [a.new_empty(n, k).normal_() for _ in range(ROTATED_BYTES // (2 * n * k) + 1)]
    c = torch.mm(a, weights[0].T)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            torch.mm(a, weight.T, out=c)
    times: list[float] = []
    for _ in range(9):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / len(weights))
    return statistics.median(times)


def matmux_us(matmux: str, size: tuple[int, int, int]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        times = Path(folder, "times.csv")
        command = [
            matmux,
            "bench",
            *map(str, size),
            "--dtype",
            "bf16",
            "--against",
            "nothing",
            "--csv",
            str(times),
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = csv.DictReader(times.read_text().splitlines())
        return next(float(row["us"]) for row in rows if row["contender"] == "default")


if __name__ == "__main__":
    for size in SIZES:
        theirs, ours = torch_us(*size), matmux_us(sys.argv[1], size)
        print(f"{size}: torch.mm {theirs:.1f} us, matmux {ours:.1f} us, {theirs / ours:.2f}x", flush=True)
