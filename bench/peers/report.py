"""Markdown tables of speed-ups, from the benchmark's CSV files."""

import csv
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from bench.peers.suite import FAMILIES, FAMILY_OF, PLAIN, SHAPE_FORMS, Family

COLUMNS = ("device", "work", "shape", "m", "contender", "us")
READ_LIMIT = "read limit"
OURS, OURS_CONSTANT = "matmux", "matmux constant_b"
LOSS = 0.95
TITLES = {
    "fp8-tensor": "FP8, per tensor",
    "fp8-token": "FP8, per token",
    "fp8-block": "FP8, block scales",
    "f16": "FP16",
    "int4-fp8": "INT4, FP8 inputs",
    "lossless": "BF16, lossless",
    "fp8": "FP8, block scales",
    "batched": "BF16",
    "grouped": "BF16",
}

Point = tuple[str, int]  # the shape and M
Points = dict[Point, dict[str, float]]  # each contender's time
Works = dict[str, Points]
Results = dict[str, Works]  # by device


def load(paths: Iterable[Path]) -> Results:
    """Where files overlap, a point is taken whole from the last, since only times of one run compare."""
    results: Results = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        points: dict[tuple[str, str, Point], dict[str, float]] = defaultdict(dict)
        for row in csv.DictReader(path.read_text().splitlines()):
            points[row["device"], row["work"], (row["shape"], int(row["m"]))][row["contender"]] = float(
                row["us"]
            )
        for (device, work, point), times in points.items():
            results[device][work][point] = times
    return results


def title(work: str) -> str:
    name, _, routing = work.removeprefix("moe-").partition(" ")
    return TITLES.get(name, name.upper()) + (f", {routing}" if routing else "")


def works_of(family: Family, works: Works) -> Works:
    names = (name for work in family.works for name in (work, f"{work} skewed"))
    return {name: works[name] for name in names if name in works}


def ranges(family: Family, works: Works) -> dict[str, list[int]]:
    """The values of M that were measured in each range, under a heading that names them."""
    groups = defaultdict(list)
    for m in sorted({m for points in works.values() for _, m in points}):
        groups[bisect_left(family.range_ends, m)].append(m)
    return {
        f"{family.m_name} = " + (f"{ms[0]} to {ms[-1]}" if len(ms) > 2 else ", ".join(map(str, ms))): ms
        for ms in groups.values()
    }


def headline(family: Family, m: int) -> str:
    """The form of our call that a chart and the list of losses use."""
    if not family.ms or (family is PLAIN and m > PLAIN.range_ends[0]):
        return OURS
    return OURS_CONSTANT


def _peers(times: dict[str, float]) -> dict[str, float]:
    return {name: us for name, us in times.items() if name not in (OURS, OURS_CONSTANT, READ_LIMIT)}


def speed_ups(points: Points, ms: Collection[int], ours: str, against: str | None = None) -> list[float]:
    """Over one contender, or by default over the fastest peer at each point."""
    ratios = []
    for (_, m), times in points.items():
        theirs = times.get(against) if against else min(_peers(times).values(), default=None)
        if m in ms and theirs and ours in times:
            ratios.append(theirs / times[ours])
    return ratios


def _failures(works: Works) -> list[str]:
    return [
        f"{work} {shape} at M = {m}"
        for work, points in works.items()
        for (shape, m), times in points.items()
        if OURS not in times or OURS_CONSTANT not in times
    ]


def _cell(ratios: Sequence[float]) -> str:
    return f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f})" if ratios else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (heads, *rows))
    return "\n".join([head, "|---" * len(heads) + "|", *body])


def _by_peer(family: Family, works: Works) -> str:
    spans = ranges(family, works)
    columns = [
        (f"{head}, `constant_b`", ms, OURS_CONSTANT)
        for head, ms in spans.items()
        if headline(family, ms[0]) != OURS
    ]
    columns += [(head, ms, OURS) for head, ms in spans.items()]
    rows = []
    for work, points in works.items():
        peers = list(dict.fromkeys(name for times in points.values() for name in _peers(times)))
        for against in (*peers, None, READ_LIMIT):
            cells = [_cell(speed_ups(points, ms, ours, against)) for _, ms, ours in columns]
            if any(cells):
                rows.append([title(work), against or "the fastest", *cells])
    return _table(["work", "against", *(head for head, _, _ in columns)], rows)


def _by_range(family: Family, works: Works, ours: str) -> str:
    spans, rows = ranges(family, works), []
    for work, points in works.items():
        wins = Counter(min(peers, key=peers.__getitem__) for peers in map(_peers, points.values()) if peers)
        cells = [_cell(speed_ups(points, ms, ours)) for ms in spans.values()]
        rows.append([title(work), *cells, ", ".join(f"{name} {count}" for name, count in wins.most_common())])
    return _table(["work", *spans, "the fastest peer, at so many points"], rows)


def _by_shape(family: Family, works: Works) -> str:
    rows = []
    for work, points in works.items():
        for (shape, _), times in points.items():
            for peer, us in _peers(times).items():
                ratios = [
                    f"{us / times[ours]:.2f}x" if ours in times else "" for ours in (OURS, OURS_CONSTANT)
                ]
                rows.append([title(work), shape, f"`{peer}`", f"{us:.1f} us", *ratios])
    heads = ["work", SHAPE_FORMS[family.shape_option], "against", "its time", "speed-up", "with `constant_b`"]
    return _table(heads, rows)


def _losses(works: Works) -> Iterator[list[str]]:
    for work, points in works.items():
        for (shape, m), times in points.items():
            ours, peers = times.get(headline(FAMILY_OF[work.split()[0]], m)), _peers(times)
            if ours and peers and (ratio := min(peers.values()) / ours) < LOSS:
                yield [work, shape, str(m), min(peers, key=peers.__getitem__), f"{ratio:.2f}x"]


def _paragraphs(results: Results) -> Iterator[str]:
    for device, all_works in results.items():
        yield f"## {device}"
        yield "A figure is the geometric mean of the speed-ups, with the worst point in brackets."
        for family in FAMILIES:
            if not (works := works_of(family, all_works)):
                continue
            yield f"### {family.title}"
            if family is PLAIN:
                yield _by_peer(family, works)
            elif family.ms:
                yield "Over the fastest peer at each point, with `constant_b`:"
                yield _by_range(family, works, OURS_CONSTANT)
                yield "Without it:"
                yield _by_range(family, works, OURS)
            else:
                yield _by_shape(family, works)
        yield f"### Below {LOSS}x of the fastest peer"
        losses = list(_losses(all_works))
        yield _table(["work", "shape", "M", "against", "speed-up"], losses) if losses else "No point."
        if failed := _failures(all_works):
            yield f"matmux has no time for {', '.join(failed)}."


def summary(results: Results) -> str:
    return "\n" + "\n\n".join(_paragraphs(results))
