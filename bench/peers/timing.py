"""Graphs of back-to-back calls, replayed in turns."""

import random
import statistics
from collections.abc import Callable, Sequence

import torch


class Replay:
    """`call(0)` to `call(count - 1)` in a graph that times itself."""

    def __init__(self, call: Callable[[int], object], count: int) -> None:
        self.count = count
        self.graph = torch.cuda.CUDAGraph()
        self.start, self.end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
        self.graph.capture_begin()
        try:
            self.start.record()
            for index in range(count):
                call(index)
            self.end.record()
        finally:
            self.graph.capture_end()

    def microseconds(self) -> float:
        self.graph.replay()
        torch.cuda.synchronize()
        return 1e3 * float(self.start.elapsed_time(self.end)) / self.count


def race(replays: Sequence[Replay], rounds: int) -> list[float]:
    """Each one's median. Large products are limited by power, so none may always get the cooler chip."""
    times: dict[Replay, list[float]] = {replay: [] for replay in replays}
    shuffler = random.Random(1)
    for _ in range(1 + rounds):
        for replay in shuffler.sample(replays, len(replays)):
            times[replay].append(replay.microseconds())
    return [statistics.median(record[1:]) for record in times.values()]
