"""Random weights in each format, as checkpoints hold them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import matmux

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
GROUPS = {"fp8": 128, "int4": 128, "mxfp4": 32, "nvfp4": 16}


class Weight:
    """(N, K) or (E, N, K). `data` is BF16 for "bf16" and "lossless", FP8 for "fp8", and otherwise nibbles.

    Codes are drawn directly, since quantising would need a wide copy. Scales keep a product near unit size.
    """

    def __init__(self, format: Any, *shape: int) -> None:
        *stack, n, k = shape
        self.format, self.n, self.k, self.group = format, n, k, GROUPS.get(format, k)
        self.scale: Any = None
        self.global_scale: float | None = None
        size = k**-0.5
        if format in ("bf16", "lossless"):
            self.data = torch.empty(shape, dtype=BF16).normal_(std=size)
        elif format == "fp8":
            self.data = torch.empty(shape, dtype=E4M3)
            for part in self.data.chunk(8):
                part.copy_(torch.empty_like(part, dtype=BF16).normal_(std=64).clamp_(-448, 448))
            self.scale = (torch.rand(*stack, n // self.group, k // self.group) + 0.5) * (size / 64)
        else:
            self.data = torch.randint(256, (*stack, n, k // 2), dtype=torch.uint8)
            near_one = torch.rand(*stack, n, -(-k // self.group)).add_(0.5)
            # The root mean square of a random code is 4.6 in INT4, and about 3 in E2M1.
            if format == "int4":
                self.scale = near_one.mul_(size / 4.6).to(BF16)
            elif format == "mxfp4":
                self.scale = near_one.mul_(size / 3).log2_().round_().add_(127).to(torch.uint8)
            else:
                self.scale, self.global_scale = near_one.mul_(256).to(E4M3), size / 3 / 256

    @cached_property
    def packed(self) -> matmux.PackedWeight:
        return matmux.pack(self.data, self.format, scale=self.scale, global_scale=self.global_scale)

    def values(self, expert: int | None = None) -> Tensor:
        """One matrix, in FP32."""
        index: Any = ... if expert is None else expert
        if self.scale is None:
            return self.data[index].float()
        if self.format == "fp8":
            blocks = self.data[index].float().view(-1, self.group, self.k // self.group, self.group)
            return blocks.mul_(self.scale[index][:, None, :, None]).view(self.n, self.k)
        values: Tensor = matmux.unpack(self.packed if expert is None else self.packed[expert])
        return values
