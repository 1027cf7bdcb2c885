"""One work on one shape, as a worker process runs it."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from bench.peers import batches, experts, packed, plain, trials
from bench.peers.suite import BATCHED, EXPERTS, FAMILY_OF, GROUPED, PACKED, PLAIN
from bench.peers.workers import Row

# The card's memory that stays free for the task that is timing, with all its contenders and graphs at once.
TIMING_BYTES = 14e9
_ACTIVATION_BYTES = 1.5e9


@dataclass(frozen=True)
class Task:
    work: str
    shape: tuple[int, ...]
    ms: tuple[int, ...]
    routings: tuple[str, ...]
    rounds: int
    without: tuple[str, ...]  # peers, as PEER or WORK:PEER

    def __str__(self) -> str:
        return f"{self.work} {self._shape_text()}"

    def warm_up_bytes(self) -> float:
        """An estimate. Only one contender's weights exist at a time."""
        if FAMILY_OF[self.work] is not EXPERTS:
            return _ACTIVATION_BYTES * (2 if FAMILY_OF[self.work] in (PLAIN, GROUPED) else 1)
        count, _, hidden, middle = self.shape
        bytes_per_weight = {"moe-lossless": 4, "moe-fp8": 3}.get(self.work, 2)
        return _ACTIVATION_BYTES + 3 * count * hidden * middle * bytes_per_weight

    def warm_up(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        torch.set_default_device("cuda")
        torch.set_grad_enabled(False)
        try:
            if FAMILY_OF[self.work] is PLAIN:
                plain.warm_up(self.work, self.shape, self.ms)
            else:
                trials.warm_up(str(self), self._contenders(), self._cases())
        finally:
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def rows(self) -> Iterator[Row]:
        if FAMILY_OF[self.work] is PLAIN:
            by_m = plain.times(self.work, self.shape, self.ms, self.rounds)
            points: Iterator[tuple[trials.Case, trials.Times]] = ((trials.Case(m), us) for m, us in by_m)
        else:
            points = trials.times(str(self), self._contenders(), self._cases(), self.rounds)
        failed = []
        for case, times in points:
            if not trials.OURS.keys() <= times.keys():
                failed.append(str(case))
            print(f"{self} {case}:", ", ".join(f"{name} {us:.2f}" for name, us in times.items()), flush=True)
            work = f"{self.work} skewed" if case.is_skewed else self.work
            for name, us in times.items():
                yield torch.cuda.get_device_name(), work, self._shape_text(), case.m, name, f"{us:.3f}"
        if failed:
            raise RuntimeError(f"{self}: matmux failed at {'; '.join(failed)}")

    def _shape_text(self) -> str:
        return "x".join(map(str, self.shape))

    def _contenders(self) -> dict[str, trials.Contender]:
        module = {PACKED: packed, EXPERTS: experts, BATCHED: batches, GROUPED: batches}[FAMILY_OF[self.work]]
        return {
            name: contender
            for name, contender in module.contenders(self.work, *self.shape).items()
            if name not in self.without and f"{self.work}:{name}" not in self.without
        }

    def _cases(self) -> list[trials.Case]:
        family = FAMILY_OF[self.work]
        routings = self.routings if family in (EXPERTS, GROUPED) else ("uniform",)
        cases = [trials.Case(m, routing == "skewed") for routing in routings for m in self.ms]
        # A single token has no load to skew.
        return [case for case in cases if not (family is EXPERTS and case.is_skewed and case.m == 1)]
