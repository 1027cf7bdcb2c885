"""Hands over to the command-line program that is installed with the package."""

import os
import signal
import sys
from pathlib import Path

from matmux import _native


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(Path(_native.__file__).parent / "bin" / "matmux", ["matmux", *sys.argv[1:]])


if __name__ == "__main__":
    main()
