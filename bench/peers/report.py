"""The summary and the chart, from the benchmark's CSV files."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

COLUMNS = ("device", "work", "m", "n", "k", "contender", "us")
RANGES = ("decode", "middle", "prefill")
READ_LIMIT = "read limit"
PEERS = (
    "cuBLASLt",
    "PyTorch",
    "DeepGEMM",
    "vLLM CUTLASS",
    "vLLM Triton",
    "Marlin",
    "Machete",
    "Humming",
    "Humming PDL",
)
TITLES = {"fp8-tensor": "FP8\ntensor", "fp8-token": "FP8\ntoken", "fp8-block": "FP8\nblock", "f16": "FP16"}

Times = dict[str, float]  # by contender
Results = dict[str, dict[str, dict[tuple[int, int, int], Times]]]  # by device, work and (M, N, K)


def range_of(m: int) -> str:
    return RANGES[0 if m <= 64 else 1 if m < 1024 else 2]


def load(paths: Iterable[Path]) -> Results:
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for path in paths:
        for row in csv.DictReader(path.read_text().splitlines()):
            shape = (int(row["m"]), int(row["n"]), int(row["k"]))
            results[row["device"]][row["work"]][shape][row["contender"]] = float(row["us"])
    return results


def speed_ups(
    points: dict[tuple[int, int, int], Times], span: str, against: Iterable[str], ours: str = ""
) -> dict[tuple[int, int, int], float]:
    """Over the fastest of `against`. By default decode has constant_b, and the rest do not."""
    ours = ours or ("matmux constant_b" if span == "decode" else "matmux")
    return {
        shape: min(theirs) / times[ours]
        for shape, times in points.items()
        if range_of(shape[0]) == span and (theirs := [times[name] for name in against if name in times])
    }


def print_summary(results: Results) -> None:
    def cell(ratios: dict[tuple[int, int, int], float]) -> str:
        return f"{geometric_mean(ratios.values()):.2f}x ({min(ratios.values()):.2f})" if ratios else ""

    for device, works in results.items():
        print(f"\n{device}: geometric-mean speed-up (and the worst point)\n")
        print("| work | against | decode, constant_b | decode | middle | prefill |\n" + "|---" * 6 + "|")
        losses = []
        for work, points in works.items():
            for against in (*([name] for name in PEERS), PEERS, [READ_LIMIT]):
                cells = [cell(speed_ups(points, span, against)) for span in RANGES]
                cells.insert(1, cell(speed_ups(points, "decode", against, "matmux")))
                if any(cells):
                    peer = "the fastest" if against == PEERS else against[0]
                    print(f"| {work} | {peer} | {' | '.join(cells)} |")
            for span in RANGES:
                losses += [
                    f"{work} {shape} {x:.2f}x"
                    for shape, x in speed_ups(points, span, PEERS).items()
                    if x < 0.95
                ]
        print(f"\nBelow 0.95x of the fastest peer: {', '.join(losses) or 'no point'}")


def draw(results: Results, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "matmux", "font.size": 9})
    figure, panels = pyplot.subplots(
        1, len(results), figsize=(5.5 * len(results), 3), sharey=True, squeeze=False, layout="constrained"
    )
    labels = ("M = 1 to 64, constant_b", "M = 128 to 776", "M = 1024 to 8192")
    for panel, (device, works) in zip(panels[0], results.items(), strict=True):
        for place, (span, label, colour) in enumerate(
            zip(RANGES, labels, ("#1b4f8a", "#4c92d6", "#a9cbed"), strict=True)
        ):
            ratios = [speed_ups(points, span, PEERS).values() for points in works.values()]
            means = {
                index + 0.29 * (place - 1): geometric_mean(values)
                for index, values in enumerate(ratios)
                if values
            }
            bars = panel.bar(list(means), list(means.values()), 0.27, label=label, color=colour)
            panel.bar_label(bars, fmt="%.2f", fontsize=7)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(
            range(len(works)),
            [TITLES.get(work, work.upper().replace("-", "\n").replace("MOE", "MoE")) for work in works],
        )
        panel.set_title(device)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].set_ylabel("speed-up over the fastest peer")
    figure.legend(
        *panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, metadata={"Date": None})
