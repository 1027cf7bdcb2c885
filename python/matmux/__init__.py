"""One matrix-multiply call for LLM inference, on NumPy arrays and PyTorch tensors.

`matmux.torch` has the layers, and the calls for `torch.compile`.
"""

from typing import TYPE_CHECKING

from matmux._native import __version__, explain, linear, matmul, moe, prepare, quantize, rms_norm, tune
from matmux.packing import PackedWeight, pack, unpack, unpack_codes
from matmux.preparing import prepare_calls

__all__ = [
    "PackedWeight",
    "__version__",
    "explain",
    "linear",
    "matmul",
    "moe",
    "pack",
    "prepare",
    "prepare_calls",
    "quantize",
    "rms_norm",
    "tune",
    "unpack",
    "unpack_codes",
]

if TYPE_CHECKING:
    from matmux import torch as torch
else:

    def __getattr__(name: str) -> object:
        # PyTorch is optional, and slow to import.
        if name != "torch":
            raise AttributeError(f"module 'matmux' has no attribute '{name}'")
        from importlib import import_module

        return import_module("matmux.torch")
