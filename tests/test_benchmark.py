"""The benchmark's worker processes, on stand-in tasks, and its report."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from bench.peers import report, workers


@dataclass(frozen=True)
class StandIn:
    """Notes its steps in a shared file, and can wait there for another's, so that no test rests on timing."""

    name: str
    log: Path
    warms_after: str = ""
    fault: str = ""

    def note(self, step):
        with self.log.open("a") as file:
            file.write(f"{self.name}:{step} ")

    def warm_up_bytes(self):
        return 10 * workers.CONTEXT_BYTES

    def warm_up(self):
        self.note("start")
        while self.warms_after not in self.log.read_text():
            time.sleep(0.01)
        if self.fault == "crashes cold":
            os._exit(1)
        if self.fault == "raises cold":
            raise MemoryError
        self.note("warm")

    def rows(self):
        self.note("time")
        yield self.name, 1
        if self.fault == "crashes":
            os._exit(1)
        if self.fault == "hangs":
            time.sleep(600)
        yield self.name, 2
        self.note("end")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def whole(names):
    return [(name, row) for name in names for row in (1, 2)]


def test_tasks_warm_up_together_and_then_time_alone_in_order(log):
    run = workers.Run([StandIn("a", log, "b:warm"), StandIn("b", log, "c:warm"), StandIn("c", log)], jobs=3)
    assert list(run) == whole("abc")
    assert log.read_text().split()[6:] == ["a:time", "a:end", "b:time", "b:end", "c:time", "c:end"]
    assert run.unfinished == []


@pytest.mark.parametrize(
    "limits", [{"jobs": 1}, {"jobs": 2, "memory": 15 * workers.CONTEXT_BYTES}, {"jobs": 2, "memory": 0}]
)
def test_a_task_waits_for_a_job_and_for_memory(log, limits):
    # The first can finish only if the second starts beside it.
    assert list(workers.Run([StandIn("a", log, "b:start"), StandIn("b", log)], seconds=1, **limits)) == []
    assert list(workers.Run([StandIn(name, log) for name in "cdef"], **limits)) == whole("cdef")


def test_a_crash_loses_only_its_own_rows(log):
    faults = {"a": "crashes cold", "b": "crashes", "c": "raises cold", "d": ""}
    tasks = [StandIn(name, log, fault=fault) for name, fault in faults.items()]
    run = workers.Run(tasks, jobs=2)
    assert list(run) == [("b", 1), *whole("cd")]
    assert run.unfinished == tasks[:2]


def test_a_hung_task_gives_up_its_turn(log, monkeypatch):
    monkeypatch.setattr(workers, "LONGEST_SILENCE_SECONDS", 2)
    assert list(workers.Run([StandIn("a", log, fault="hangs"), StandIn("b", log)], 2)) == [
        ("a", 1),
        *whole("b"),
    ]


def test_a_deadline_times_what_is_warm_and_keeps_what_it_has(log):
    tasks = [StandIn("a", log, "b:time", "hangs"), StandIn("b", log), StandIn("c", log, "never")]
    run = workers.Run(tasks, jobs=3, seconds=8)
    assert list(run) == [*whole("b"), ("a", 1)]
    assert run.unfinished == [tasks[0], tasks[2]]


def test_the_report_compares_with_the_fastest_peer_at_each_point(tmp_path):
    points = {1: (10, 20, 30), 8: (10, 40, 50), 128: (10, 12, 9), 512: (None, 5, 6)}
    lines = [",".join(report.COLUMNS)]
    for m, (ours, first, second) in points.items():
        times = {report.OURS: ours, report.OURS_CONSTANT: ours, "A": first, "B": second}
        lines += [f"card,moe-int4,8x2x64x64,{m},{name},{us}" for name, us in times.items() if us]
    (tmp_path / "times.csv").write_text("\n".join(lines))
    text = report.summary(report.load([tmp_path / "times.csv"]))
    assert "| work | tokens = 1 | tokens = 8, 128 | tokens = 512 |" in text
    assert "| INT4 | 2.00x (2.00) | 1.90x (0.90) |  | A 3, B 1 |" in text
    assert "| moe-int4 | 8x2x64x64 | 128 | B | 0.90x |" in text
    assert "matmux has no time for moe-int4 8x2x64x64 at M = 512." in text
