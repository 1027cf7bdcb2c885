"""Multiplies tokens by an FP8 weight of Llama 8B size with `matmux run`, and checks the result with NumPy."""

import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

TOKENS, OUTPUTS, INPUTS = 16, 4096, 14336
E4M3_MAX = 448


def quantize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.array(np.abs(values).max() / E4M3_MAX, np.float32)
    return (values / scale).astype(ml_dtypes.float8_e4m3fn), scale


def main(matmux: Path, folder: Path) -> int:
    def show(command: str) -> None:
        print(f"\n$ matmux {command}", flush=True)
        subprocess.run([matmux, *command.split()], cwd=folder, check=True)

    random = np.random.default_rng(0)
    x, x_scale = quantize(random.standard_normal((TOKENS, INPUTS), np.float32))
    w, w_scale = quantize(random.standard_normal((OUTPUTS, INPUTS), np.float32) / 50)
    save_file({"x": x, "x_scale": x_scale}, folder / "tokens.safetensors")
    save_file({"down.weight": w, "down.weight_scale": w_scale}, folder / "model.safetensors")

    show("info")
    show(
        "run tokens.safetensors:x model.safetensors:down.weight --transpose-b -o y.npy"
        " --scale-a tokens.safetensors:x_scale --scale-b model.safetensors:down.weight_scale"
    )
    exact_x, exact_w = x.astype(np.float64) * x_scale, w.astype(np.float64) * w_scale
    error = np.abs(np.load(folder / "y.npy") - exact_x @ exact_w.T) / (np.abs(exact_x) @ np.abs(exact_w).T)
    right = bool(error.max() < 1e-4)
    print(
        f"{'right' if right else 'WRONG'}: the worst element is {error.max():.1e} of sum |a||b| from float64"
    )

    show(f"bench {TOKENS} {OUTPUTS} {INPUTS}")
    return 0 if right else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(scratch)))
