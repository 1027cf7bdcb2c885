"""Runs tasks in processes that warm up side by side, and then time one at a time.

Compiling takes most of a run and needs only a core, but another process's launches spoil a timing.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Protocol

Row = tuple[object, ...]

CONTEXT_BYTES = 0.7e9  # of the card, which a process holds even while it waits
PROCESSES_PER_JOB = 3  # Waiting processes hold host memory too.
LONGEST_SILENCE_SECONDS = 60  # between the rows of a warm task, after which it counts as hung

_CONTEXT = multiprocessing.get_context("forkserver")


class Task(Protocol):
    def warm_up_bytes(self) -> float: ...
    def warm_up(self) -> None: ...
    def rows(self) -> Iterator[Row]: ...


def _serve(task: Task, pipe: Connection) -> None:
    """Sends None when it is warm, and waits for its turn. Then it sends its rows, and None again."""
    os.setsid()  # That lets its compilers be ended with it.
    try:
        task.warm_up()
    except Exception:  # The card may only have been too full, so the task still gets its turn.
        traceback.print_exc()
    pipe.send(None)
    pipe.recv()
    for row in task.rows():
        pipe.send(row)
    pipe.send(None)


class _Worker:
    def __init__(self, task: Task) -> None:
        self.task, self.is_warm = task, False
        self.pipe, far_end = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(task, far_end))
        self.process.start()
        far_end.close()

    def bytes(self) -> float:
        return CONTEXT_BYTES + (0 if self.is_warm else self.task.warm_up_bytes())

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.process.pid and self.process.is_alive():
                os.kill(self.process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            if self.process.pid:
                os.killpg(self.process.pid, signal.SIGKILL)


class Run:
    """Iterate over it for the rows. Afterwards, `unfinished` has the tasks that crashed or ran out of time.

    At most `jobs` tasks warm up at once, within `memory` bytes, and they start and time in the order given.
    Timing waits for all of them, unless no more can start, or half of the remaining seconds have passed.
    Then any that are still warming up are suspended, so that a run that is cut short has rows to show.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        jobs: int,
        memory: float = math.inf,
        seconds: float = math.inf,
        preload: Sequence[str] = (),
    ) -> None:
        _CONTEXT.set_forkserver_preload(list(preload))
        self.unfinished, self._queue = list(tasks), list(tasks)
        self._jobs, self._memory = jobs, memory
        self._start = time.monotonic()
        self._end = self._start + seconds
        self._workers: list[_Worker] = []

    def __iter__(self) -> Iterator[Row]:
        try:
            while (self._queue or self._workers) and self._seconds_left():
                self._warm_up()
                suspended = self._warming()
                for worker in suspended:
                    worker.signal(signal.SIGSTOP)
                for worker in [worker for worker in self._workers if worker.is_warm]:
                    if self._seconds_left():
                        yield from self._time(worker)
                for worker in suspended:
                    worker.signal(signal.SIGCONT)
        finally:
            for worker in self._workers:
                worker.kill()

    def _seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def _warming(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.is_warm]

    def _log(self, worker: _Worker, event: str) -> None:
        print(f"[{time.monotonic() - self._start:.0f} s] {worker.task} {event}", flush=True)

    def _dismiss(self, worker: _Worker, event: str) -> None:
        self._log(worker, event)
        worker.kill()
        self._workers.remove(worker)

    def _has_room_for(self, task: Task) -> bool:
        taken = sum(worker.bytes() for worker in self._workers)
        return not self._workers or (
            len(self._warming()) < self._jobs
            and len(self._workers) < PROCESSES_PER_JOB * self._jobs
            and taken + CONTEXT_BYTES + task.warm_up_bytes() <= self._memory
        )

    def _warm_up(self) -> None:
        halfway = time.monotonic() + self._seconds_left() / 2
        while self._seconds_left():
            while self._queue and self._has_room_for(self._queue[0]):
                self._workers.append(_Worker(self._queue.pop(0)))
            warming = self._warming()
            if not warming or (len(warming) < len(self._workers) and time.monotonic() >= halfway):
                return
            ready = wait([worker.pipe for worker in warming], timeout=0.1)
            for worker in warming:
                if worker.pipe in ready:
                    try:
                        worker.pipe.recv()
                        worker.is_warm = True
                        self._log(worker, "is warm")
                    except (EOFError, ConnectionError):
                        self._dismiss(worker, "crashed while warming up")

    def _time(self, worker: _Worker) -> Iterator[Row]:
        try:
            worker.pipe.send(None)
            while (left := self._seconds_left()) and worker.pipe.poll(min(left, LONGEST_SILENCE_SECONDS)):
                if (row := worker.pipe.recv()) is None:
                    self.unfinished.remove(worker.task)
                    self._dismiss(worker, "is done")
                    return
                yield row
            self._dismiss(worker, "ran out of time")
        except (EOFError, ConnectionError):
            self._dismiss(worker, "failed")
