"""One matrix-multiply call for LLM inference, on NumPy arrays and PyTorch tensors.

`matmux.torch` has the layers, and the calls for `torch.compile`.
"""

from typing import TYPE_CHECKING

from matmux._native import __version__, explain, matmul, prepare, quantize, tune

__all__ = ["__version__", "explain", "matmul", "prepare", "quantize", "tune"]

if TYPE_CHECKING:
    from matmux import torch as torch
else:

    def __getattr__(name: str) -> object:
        # PyTorch is optional, and slow to import.
        if name != "torch":
            raise AttributeError(f"module 'matmux' has no attribute '{name}'")
        from importlib import import_module

        return import_module("matmux.torch")
