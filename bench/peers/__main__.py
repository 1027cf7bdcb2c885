"""Times matmux beside cuBLASLt, PyTorch, the read limit, and any DeepGEMM, vLLM or Humming."""

import argparse
import csv
import math
import sys
import time
from pathlib import Path

from bench.peers import report, workers
from bench.peers.suite import FAMILY_OF, PLAIN, ROUTINGS, SHAPE_FORMS


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(positive, names(text)))


def shapes(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(positive, shape.split("x"))) for shape in names(text)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    add = parser.add_argument
    add("csv", type=Path, nargs="+", help="the file to write; with --report, the files to read")
    add("--report", action="store_true", help="measure nothing, and need no GPU")
    add("--chart", type=Path, help="also draw this SVG or PNG")
    add(
        "--work",
        type=names,
        default=PLAIN.works,
        help=f"in order, of {', '.join(FAMILY_OF)}; by default the first six",
    )
    add("--shape", type=shapes, help="weights as NxK; by default Llama 8B's, and for plain works 405B's too")
    add("--experts", type=shapes, help="layers as ExTOPKxHxI; by default those of four models")
    add("--batches", type=shapes, help="batched products as ExMxNxK")
    add("--groups", type=shapes, help="grouped products as ExMxNxK, where M is the mean over the groups")
    add("--m", type=sizes, help="rows or tokens, in place of each work's own list")
    add(
        "--routing",
        type=names,
        default=ROUTINGS[:1],
        help="uniform, skewed or both; where skewed, a fifth of the experts get four fifths of the tokens",
    )
    add(
        "--without", type=names, default=(), help="peers to skip in all but plain works, as PEER or WORK:PEER"
    )
    add("--rounds", type=positive, default=11)
    add(
        "--jobs", type=positive, default=1, help="how many processes compile at once; they time one at a time"
    )
    add("--seconds", type=positive, default=math.inf, help="stop after so long, and keep the rows so far")
    arguments = parser.parse_args()

    if len(arguments.csv) > 1 and not arguments.report:
        parser.error("a run writes one file; to read several, add --report")
    for option, known in (("work", FAMILY_OF), ("routing", ROUTINGS)):
        if unknown := set(getattr(arguments, option)) - set(known):
            parser.error(f"there is no {option} {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    for option, form in SHAPE_FORMS.items():
        if any(len(shape) != len(form.split("x")) for shape in getattr(arguments, option) or ()):
            parser.error(f"--{option} takes {form}")
    return arguments


def measure(arguments: argparse.Namespace) -> list[workers.Task]:
    """Writes the CSV file, and returns the tasks that did not finish."""
    start = time.monotonic()
    import torch

    from bench.peers.tasks import TIMING_BYTES, Task

    if not torch.cuda.is_available():
        sys.exit("the benchmark needs an NVIDIA GPU, but PyTorch finds none")
    tasks = []
    for work in arguments.work:
        family = FAMILY_OF[work]
        for shape in getattr(arguments, family.shape_option) or shapes(family.shapes):
            ms = (arguments.m or family.ms) if family.ms else (shape[1],)
            tasks.append(Task(work, shape, ms, arguments.routing, arguments.rounds, arguments.without))
    memory = torch.cuda.get_device_properties(0).total_memory - TIMING_BYTES
    seconds = arguments.seconds - (time.monotonic() - start)
    run = workers.Run(tasks, arguments.jobs, memory, seconds, preload=["torch"])
    with arguments.csv[0].open("w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(report.COLUMNS)
        writer.writerows(run)
    return run.unfinished


def main() -> None:
    arguments = parse()
    unfinished = [] if arguments.report else measure(arguments)
    results = report.load(arguments.csv)
    print(report.summary(results))
    if arguments.chart:
        from bench.peers import chart

        chart.draw(results, arguments.chart)
    if unfinished:
        sys.exit(f"These failed or did not finish: {', '.join(map(str, unfinished))}")


if __name__ == "__main__":
    main()
