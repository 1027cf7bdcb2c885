"""Installs the package as a user does, and uses it from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]

PROGRAM = """
import importlib.util, pathlib, matmux, numpy as np

assert importlib.util.find_spec("torch") is None
package = pathlib.Path(matmux.__file__).parent
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
q, scale = matmux.quantize(np.full((2, 3), 7, np.float32))
print(matmux.matmul(q, q.T, scale_a=scale, scale_b=scale.T, out_dtype=np.float32).tolist())
"""


def test_a_wheel_brings_the_library_the_command_and_the_stubs(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT)
    run(sys.executable, "-m", "venv", "--without-pip", "clean")
    programs = tmp_path / "clean" / "bin"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        programs / "python",
        "install",
        "--no-compile",
        *tmp_path.glob("matmux-*.whl"),
    )

    assert run(programs / "python", "-c", PROGRAM) == "[[147.0, 147.0], [147.0, 147.0]]\n"
    assert "sm90" in run(programs / "matmux", "explain", "16", "4096", "4096", "--target", "h100")
    (module,) = tmp_path.glob("clean/lib/*/site-packages/matmux/_native*.so")
    for line in run("ldd", module).splitlines():
        if any(name in line for name in ("libmatmux", "libfmt", "libhwy")):
            assert str(module.parent) in line
