"""Graphs of back-to-back calls, replayed in turns."""

import math
import random
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ROTATED_BYTES = 320e6
MOST_COPIES = 512
SHORTEST_REPLAY_US = 500


def rotation(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """So many copies of a weight's tensors that none stays in L2."""
    count = min(math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in tensors)), MOST_COPIES)
    copies = [[tensor.clone() for tensor in tensors] for _ in range(count)]
    torch.cuda.synchronize()  # A call with constant_b may read them before earlier kernels have ended.
    return copies


class Replay:
    """`call(0)` to `call(count - 1)` in a graph that times itself."""

    def __init__(self, call: Callable[[int], object], count: int) -> None:
        self.call = call  # The graph has only addresses, so this keeps their tensors alive.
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
