import os
import subprocess
from pathlib import Path

import pytest


class Matmux:
    """Runs the command line in a directory of the test's own."""

    binary = Path(os.environ.get("MATMUX", Path(__file__).parents[1] / "build" / "matmux")).resolve()

    def __init__(self, directory):
        self.directory = directory

    def call(self, command, **options):
        words = command.split() if isinstance(command, str) else command
        return subprocess.run([self.binary, *words], capture_output=True, text=True, timeout=300, **options)

    def __call__(self, command, **options):
        done = self.call(command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def error(self, command, **options):
        """The message of a command that must fail cleanly, and leave every file as it was."""
        before = self.files()
        done = self.call(command, **options)
        assert done.returncode in (1, 2), done
        assert self.files() == before
        return done.stderr

    def files(self):
        return {path: path.read_bytes() for path in self.directory.rglob("*") if path.is_file()}


@pytest.fixture
def matmux(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Matmux(tmp_path)


@pytest.fixture(scope="session")
def nvidia_gpu():
    """What `matmux info` says of the GPU. It skips the test only where there is none."""
    script = Path(__file__).with_name("with_nvidia_gpu")
    command = [script, Matmux.binary, Matmux.binary, "info", "--device", "cuda"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(done.stdout.strip())
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
