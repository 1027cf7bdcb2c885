"""Compiles the kernels that a model's calls can need, before any of them is waited for."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from matmux import _native

# Few other sizes are equal to it, so the rows of a call are easy to tell from its other extents.
_SAMPLE_ROWS = 7
_QUIET_SECONDS = 0.5


def prepare_calls(
    calls: Callable[[int], object], *, device: object = None, most_rows: int = 16384, quiet: bool = False
) -> int:
    """Compiles and loads, on all cores, every kernel that `calls(rows)` can need. Returns how many different
    products it makes.

    `calls` makes a model's calls of `matmul`, `linear` and `moe` on so many rows of any values, on `device`.
    It is run twice, on a few rows. Meanwhile the products are only noted, and write nothing. Unless `quiet`,
    progress is shown if there is a wait.
    """

    def rehearse() -> None:
        calls(1)
        calls(_SAMPLE_ROWS)

    progress = _Progress()
    try:
        return _native.prepare_calls(
            rehearse, device, _SAMPLE_ROWS, most_rows, None if quiet else progress.show
        )
    finally:
        progress.close()


class _Progress:
    """One line that is rewritten on a terminal. A log gets only its first and last states."""

    def __init__(self) -> None:
        self.start, self.total = time.monotonic(), 0

    def show(self, done: int, total: int) -> None:
        is_terminal = sys.stderr.isatty()
        if time.monotonic() - self.start >= _QUIET_SECONDS and (is_terminal or not self.total):
            self.total = total
            print(
                f"matmux: compiling kernels, {done} of {total}",
                end="\r" if is_terminal else "\n",
                file=sys.stderr,
            )

    def close(self) -> None:
        if self.total:
            seconds = time.monotonic() - self.start
            print(f"matmux: preparing {self.total} kernels took {seconds:.1f} s".ljust(48), file=sys.stderr)
