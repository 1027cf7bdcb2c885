"""Forks and Ctrl-C, each in a Python process of its own."""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("matmux") is None, reason="the Python package was not built"
)

FORK_AFTER_PYTORCH = """
import os, signal, numpy, torch
{before}
torch.set_num_threads(2)
torch.ones(1 << 22).exp()
if os.fork() == 0:
    signal.alarm(60)
    import matmux
    ones = numpy.ones((512, 512), "f4")
    assert (matmux.matmul(ones, ones) == 512).all()
    if os.fork() == 0:
        os._exit(0)
    os._exit(os.wait()[1])
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("before", ["import matmux", ""])
def test_a_child_multiplies_after_pytorch_has_used_its_threads(before):
    program = FORK_AFTER_PYTORCH.format(before=before)
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "OMP_NUM_THREADS": "2"}, check=True)


INTERRUPTED_TUNE = """
import matmux, signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
matmux.tune([(4096, 4096)], m=[16], device="cpu", output="table.csv")
"""


def test_ctrl_c_stops_tune_before_its_first_row(tmp_path):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_TUNE], cwd=tmp_path, capture_output=True)
    assert done.returncode == -signal.SIGINT, done.stderr
    assert list(tmp_path.iterdir()) == []
