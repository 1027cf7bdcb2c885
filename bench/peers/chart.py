"""Bars of the mean speed-ups: a row of panels for each family of works, and a column for each device."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot
from matplotlib.axes import Axes

from bench.peers import report
from bench.peers.suite import EXPERTS, PACKED, PLAIN, Family

COLOURS = ("#12365f", "#2f74b8", "#7fb2e3", "#c3dbf2")


def _panel(axes: Axes, family: Family, works: report.Works) -> None:
    spans = report.ranges(family, works)
    width = 0.86 / len(spans)
    for place, (label, ms) in enumerate(spans.items()):
        ours, offset = report.headline(family, ms[0]), width * (place - (len(spans) - 1) / 2)
        means = {
            index + offset: geometric_mean(ratios)
            for index, points in enumerate(works.values())
            if (ratios := report.speed_ups(points, ms, ours))
        }
        if family is PLAIN and ours == report.OURS_CONSTANT:
            label += ", constant_b"
        bars = axes.bar(list(means), list(means.values()), 0.93 * width, label=label, color=COLOURS[place])
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=1, bbox={"color": "white", "pad": 0})
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(works)), [report.title(work).replace(", ", "\n") for work in works])
    axes.margins(x=0.02, y=0.25)
    axes.legend(
        loc="upper center", ncols=len(spans), frameon=False, fontsize=8, columnspacing=1, handlelength=1
    )
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: report.Results, path: Path) -> None:
    def uniform(family: Family, works: report.Works) -> report.Works:
        return {work: works[work] for work in family.works if work in works}

    families = [f for f in (PLAIN, PACKED, EXPERTS) if any(uniform(f, works) for works in results.values())]
    if not families:
        raise SystemExit("a chart needs plain, packed or expert works, but the results have none")
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "matmux", "font.size": 9})
    figure, rows = pyplot.subplots(
        len(families),
        len(results),
        figsize=(7 * len(results), 2.8 * len(families)),
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    for row, family in zip(rows, families, strict=True):
        row[0].set_ylabel("speed-up over the fastest peer")
        for axes, (device, all_works) in zip(row, results.items(), strict=True):
            if works := uniform(family, all_works):
                _panel(axes, family, works)
                axes.set_title(f"{family.title}{'' if family is PLAIN else ', constant_b'}: {device}")
            else:
                axes.set_visible(False)
    figure.savefig(path, metadata={"Date": None})
