"""Random weights in each format, as checkpoints hold them."""

import functools
from typing import Any

import torch
from torch import Tensor

import matmux
from matmux.torch.scaled_weight import ScaledWeight, spread


class Weight:
    """(N, K) or (E, N, K). `data` is BF16 for "bf16" and "lossless", FP8 for "fp8", and otherwise nibbles."""

    def __init__(self, format: Any, *shape: int) -> None:
        self.format, (self.n, self.k) = format, shape[-2:]
        self.data = torch.empty(shape, dtype=torch.bfloat16).normal_(std=self.k**-0.5)
        self.scale: Any = None
        self.global_scale = 1.0
        if format == "fp8":
            scaled = ScaledWeight.quantize(self.data, "block")
            self.data, self.scale = scaled.codes, scaled.weight_scale
        elif format != "bf16":
            self.packed = matmux.pack(self.data, format)
            if format != "lossless":
                parts = matmux.unpack_codes(self.packed)
                self.data, self.scale = parts["codes"], parts["scale"]
                self.global_scale = float(parts["global_scale"].flatten()[0]) if format == "nvfp4" else 1.0

    @functools.cached_property
    def group(self) -> int:
        return self.packed.group or self.k

    def values(self, expert: int | None = None) -> Tensor:
        """One matrix, in FP32."""
        index: Any = ... if expert is None else expert
        if self.scale is None:
            return self.data[index].float()
        if self.format == "fp8":
            return self.data[index].float() * spread(self.scale[index], self.data[index].shape)
        values: Tensor = matmux.unpack(self.packed if expert is None else self.packed[expert])
        return values
