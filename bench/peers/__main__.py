"""Times matmux beside cuBLASLt, PyTorch, DeepGEMM where it can be imported, and the read limit."""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

from bench.peers import report

SUITE = "6144x4096,4096x4096,28672x4096,4096x14336,2304x16384,16384x2048,13312x16384,16384x6656"
SUITE_M = "1,16,32,64,128,200,256,512,776,1024,2048,4096,8192"


def measure(
    works: list[str], shapes: list[tuple[int, int]], ms: list[int], rounds: int
) -> Iterator[tuple[object, ...]]:
    import torch

    import matmux
    from bench.peers.contenders import WORKS, Point, Weights

    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for work in works:
        matmux.prepare(shapes, ms, dtype=WORKS[work], scales=work.partition("-")[2] or "tensor")  # type: ignore[arg-type]
        for n, k in shapes:
            weights = Weights(work, n, k)
            limit = {report.READ_LIMIT: weights.read_limit_us()}
            for m in ms:
                times = Point(weights, m).microseconds(rounds) | (
                    limit if report.range_of(m) == "decode" else {}
                )
                print(
                    f"{work} {(m, n, k)}:",
                    ", ".join(f"{name} {us:.2f}" for name, us in times.items()),
                    flush=True,
                )
                for name, us in times.items():
                    yield torch.cuda.get_device_name(), work, m, n, k, name, f"{us:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    parser.add_argument(
        "csv", type=Path, nargs="+", help="the file to write; with --report, the files to read"
    )
    parser.add_argument("--report", action="store_true", help="measure nothing, and need no GPU")
    parser.add_argument("--chart", type=Path, help="also draw this SVG or PNG")
    parser.add_argument(
        "--work", default="fp8-tensor,fp8-token,fp8-block,bf16,f16,int8", help="default: %(default)s"
    )
    parser.add_argument(
        "--shape", default=SUITE, help="weights as NxK; by default those of Llama 8B and 405B"
    )
    parser.add_argument("--m", default=SUITE_M, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()

    if not arguments.report:
        if len(arguments.csv) > 1:
            parser.error("a run writes one file; to read several, add --report")
        shapes = [(int(n), int(k)) for n, k in (shape.split("x") for shape in arguments.shape.split(","))]
        with arguments.csv[0].open("w", newline="", buffering=1) as file:
            writer = csv.writer(file)
            writer.writerow(report.COLUMNS)
            writer.writerows(
                measure(
                    arguments.work.split(","),
                    shapes,
                    list(map(int, arguments.m.split(","))),
                    arguments.rounds,
                )
            )
    results = report.load(arguments.csv)
    report.print_summary(results)
    if arguments.chart:
        report.draw(results, arguments.chart)


main()
