"""Times matmux beside cuBLASLt, PyTorch, the read limit, and any DeepGEMM, vLLM or Humming."""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

from bench.peers import report

SUITE = "6144x4096,4096x4096,28672x4096,4096x14336,2304x16384,16384x2048,13312x16384,16384x6656"
SUITE_M = "1,16,32,64,128,200,256,512,776,1024,2048,4096,8192"
# Qwen3-30B-A3B, an eighth of DeepSeek-V3, Mixtral 8x7B and gpt-oss-20b.
EXPERT_SUITE = "128x8x2048x768,256x8x7168x256,8x2x4096x14336,32x4x2880x2880"
EXPERT_SUITE_M = "1,8,32,128,512,4096"
PLAIN_WORKS = "fp8-tensor,fp8-token,fp8-block,bf16,f16,int8"
OTHER_WORKS = "int4,mxfp4,nvfp4,int4-fp8,lossless,moe-bf16,moe-lossless,moe-fp8,moe-int4,moe-mxfp4"


def numbers(text: str, separator: str = ",") -> list[int]:
    return list(map(int, text.split(separator)))


def plain_times(work: str, n: int, k: int, ms: list[int], rounds: int) -> Iterator[tuple[int, report.Times]]:
    import matmux
    from bench.peers.contenders import WORKS, Point, Weights

    matmux.prepare([(n, k)], ms, dtype=WORKS[work], scales=work.partition("-")[2] or "tensor")  # type: ignore[arg-type]
    weights = Weights(work, n, k)
    limit = {report.READ_LIMIT: weights.read_limit_us()}
    for m in ms:
        yield m, Point(weights, m).microseconds(rounds) | (limit if report.range_of(m) == "decode" else {})


def measure(arguments: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    """For a layer of experts, M counts the tokens, N is the intermediate size and K the hidden one."""
    import torch

    from bench.peers import quantized

    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    for work in arguments.work.split(","):
        has_experts = work in quantized.EXPERT_WORKS
        ms = numbers(arguments.m or (EXPERT_SUITE_M if has_experts else SUITE_M))
        for shape in (arguments.experts if has_experts else arguments.shape).split(","):
            if has_experts:
                experts, top_k, k, n = numbers(shape, "x")
                points = quantized.expert_times(work, experts, top_k, k, n, ms, arguments.rounds)
            else:
                n, k = numbers(shape, "x")
                times_of = quantized.dense_times if work in quantized.DENSE_WORKS else plain_times
                points = times_of(work, n, k, ms, arguments.rounds)
            for m, times in points:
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
    parser.add_argument("--work", default=PLAIN_WORKS, help=f"default: %(default)s; also {OTHER_WORKS}")
    parser.add_argument(
        "--shape", default=SUITE, help="weights as NxK; by default those of Llama 8B and 405B"
    )
    parser.add_argument("--experts", default=EXPERT_SUITE, help="layers as ExTOPKxHxI; default: %(default)s")
    parser.add_argument("--m", help=f"default: {SUITE_M}; for experts, {EXPERT_SUITE_M}")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()

    if not arguments.report:
        if len(arguments.csv) > 1:
            parser.error("a run writes one file; to read several, add --report")
        if unknown := set(arguments.work.split(",")) - set(f"{PLAIN_WORKS},{OTHER_WORKS}".split(",")):
            parser.error(f"there is no work {', '.join(sorted(unknown))}")
        with arguments.csv[0].open("w", newline="", buffering=1) as file:
            writer = csv.writer(file)
            writer.writerow(report.COLUMNS)
            writer.writerows(measure(arguments))
    results = report.load(arguments.csv)
    report.print_summary(results)
    if arguments.chart:
        report.draw(results, arguments.chart)


main()
