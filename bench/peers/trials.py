"""Warms up, checks and races the contenders of the packed, expert, batched and grouped works."""

import gc
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from bench.peers.timing import SHORTEST_REPLAY_US, Replay, race


class Case(NamedTuple):
    m: int
    is_skewed: bool = False

    def __str__(self) -> str:
        return f"M = {self.m}" + ", skewed" * self.is_skewed


class Trial(NamedTuple):
    call: Callable[[int], Tensor]  # Each index below `period` reads other weights.
    period: int
    expected: Callable[[int], Tensor]  # a row of call(0), counted along its first dimension
    tolerance: float


# It lays out its weights, and gives a function that gives its trial for a case, or None to sit that out.
Contender = Callable[[], Callable[[Case], Trial | None]]
Times = dict[str, float]
Result = TypeVar("Result")

OURS = {"matmux": False, "matmux constant_b": True}
# Other processes fill the card only briefly, while they lay out weights, so a warm-up tries again.
MEMORY_PAUSES_SECONDS = (0, 1, 3)


def _attempt(label: str, step: Callable[[], Result]) -> Result | None:
    """Leaves out a contender that is absent, is wrong, or does not take a problem."""
    try:
        return step()
    except torch.OutOfMemoryError:
        raise  # That is not the contender's doing, and a race without it would mislead.
    except Exception as failure:
        place = traceback.extract_tb(failure.__traceback__)[-1]
        cause = f"{type(failure).__name__}: {str(failure)[:300]}".partition("\n")[0]
        print(f"{label} is left out: {cause} ({place.filename}:{place.lineno})", flush=True)
        return None


def _compile(contender: Contender, cases: Sequence[Case], label: str) -> None:
    def call_once(case: Case) -> None:
        if trial := trial_for(case):
            trial.call(0)

    trial_for = contender()
    for case in {case.m: case for case in cases}.values():  # The routing selects no kernel.
        torch.cuda.empty_cache()
        _attempt(f"{label} at {case}", partial(call_once, case))


def warm_up(label: str, contenders: Mapping[str, Contender], cases: Sequence[Case]) -> None:
    for name, contender in contenders.items():
        for pause in MEMORY_PAUSES_SECONDS:
            gc.collect()
            torch.cuda.empty_cache()
            time.sleep(pause)
            try:
                _attempt(f"{label}: {name}", partial(_compile, contender, cases, f"{label}: {name}"))
                break
            except torch.OutOfMemoryError:
                print(f"{label}: {name} found the card full while warming up", flush=True)


def relative_error(trial: Trial) -> float:
    result = trial.call(0)
    rows = sorted({0, len(result) // 2, len(result) - 1})
    expected = torch.stack([trial.expected(row) for row in rows])
    return float((result[rows] - expected).norm() / expected.norm())


def _replay(trial_for: Callable[[Case], Trial | None], case: Case) -> Replay | None:
    """Checks the result, and captures whole periods of the calls."""
    if (trial := trial_for(case)) is None:
        return None
    if not (error := relative_error(trial)) < trial.tolerance:
        raise RuntimeError(f"its relative error is {error:.3f}")
    once = Replay(trial.call, trial.period)
    laps = math.ceil(SHORTEST_REPLAY_US / once.microseconds() / trial.period)
    return once if laps == 1 else Replay(lambda index: trial.call(index % trial.period), laps * trial.period)


def times(
    label: str, contenders: Mapping[str, Contender], cases: Sequence[Case], rounds: int
) -> Iterator[tuple[Case, Times]]:
    ready = {name: made for name, make in contenders.items() if (made := _attempt(f"{label}: {name}", make))}
    for case in cases:
        replays: dict[str, Replay] = {}
        torch.cuda.empty_cache()  # A capture cannot reclaim the memory of earlier graphs.
        for name, trial_for in ready.items():
            if replay := _attempt(f"{label}: {name} at {case}", partial(_replay, trial_for, case)):
                replays[name] = replay
        yield case, dict(zip(replays, race(list(replays.values()), rounds), strict=True))
