"""FP8 weights with their scales: made from wider ones, read from checkpoints, and joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from matmux import _native
from matmux.torch.ops import SCALE_BLOCK

Scheme = Literal["tensor", "channel", "block"]

# Despite its name, the second is multiplied by too.
WEIGHT_SCALE_NAMES = ("weight_scale", "weight_scale_inv")
INPUT_SCALE_NAMES = ("input_scale", "activation_scale")
EXTRA_NAMES = ("weight_scale", "input_scale", "input_scale_ub")


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _blocks(extent: int) -> int:
    return (extent + SCALE_BLOCK - 1) // SCALE_BLOCK


@dataclass(frozen=True)
class Fp8Weight:
    """A real value is `weight * weight_scale`. All scales are FP32."""

    weight: Tensor  # (N, K)
    weight_scale: Tensor  # (), (N, 1) or (N/128, K/128)
    input_scale: Tensor | None = None  # static; without it, each call finds its own
    input_scale_ub: Tensor | None = None  # the largest input, beyond which values saturate

    @property
    def scheme(self) -> Scheme:
        if self.weight_scale.dim() == 0:
            return "tensor"
        return "channel" if self.weight_scale.shape == (len(self.weight), 1) else "block"

    @staticmethod
    def quantize(weight: Tensor, scheme: Scheme) -> Fp8Weight:
        weight = weight.detach()
        if scheme != "block":
            return Fp8Weight(*_native.quantize(weight, "token" if scheme == "channel" else "tensor"))
        n, k = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK))
        squares = (
            padded.unflatten(0, (_blocks(n), SCALE_BLOCK))
            .unflatten(2, (_blocks(k), SCALE_BLOCK))
            .transpose(1, 2)
        )
        q, scale = _native.quantize(squares.flatten(2), "token")
        rows = q.unflatten(2, (SCALE_BLOCK, SCALE_BLOCK)).transpose(1, 2).reshape(padded.shape)
        return Fp8Weight(rows[:n, :k].contiguous(), scale.squeeze(2))

    @staticmethod
    def read(tensors: Mapping[str, Tensor], prefix: str, widths: Sequence[int] | None) -> Fp8Weight:
        """`widths` are the rows of each piece of a fused weight that has a scale for each."""
        weight = tensors[prefix + "weight"]
        names = [prefix + name for name in WEIGHT_SCALE_NAMES if prefix + name in tensors]
        if len(names) != 1:
            raise ValueError(
                f"{prefix}weight is {weight.dtype}, so it needs one of {prefix}weight_scale and "
                f"{prefix}weight_scale_inv, but the checkpoint has {'both' if names else 'neither'}"
            )

        def scale(name: str) -> Tensor:
            if not tensors[name].is_floating_point():
                raise TypeError(f"{name} must be of a floating-point type, but it is {tensors[name].dtype}")
            return tensors[name].detach().to(weight.device, torch.float32)

        def largest(*spellings: str) -> Tensor | None:
            return next((scale(prefix + name).max() for name in spellings if prefix + name in tensors), None)

        weight_scale = _shape_scale(scale(names[0]), names[0], weight, widths)
        return Fp8Weight(
            weight.detach(), weight_scale, largest(*INPUT_SCALE_NAMES), largest("input_scale_ub")
        )

    def columns(self, part: slice) -> Fp8Weight:
        """A part of K, with the scales that it has here."""
        scale = self.weight_scale
        if self.scheme == "block":
            if part.start % SCALE_BLOCK or (part.stop % SCALE_BLOCK and part.stop != self.weight.shape[1]):
                raise ValueError(
                    f"a weight with block scales is cut only at multiples of {SCALE_BLOCK} columns, but each "
                    f"rank's part has {part.stop - part.start}"
                )
            scale = scale[:, part.start // SCALE_BLOCK : _blocks(part.stop)].contiguous()
        return replace(self, weight=self.weight[:, part].contiguous(), weight_scale=scale)

    @staticmethod
    def join(pieces: Sequence[Fp8Weight]) -> Fp8Weight:
        """Stacks weights that share an input. Each keeps its own scale, so nothing is rounded again."""
        if len(pieces) == 1:
            return pieces[0]
        widths = [len(piece.weight) for piece in pieces]
        # One block may have been taken for one tensor, and one tensor can be laid out in blocks.
        if any(piece.scheme == "block" for piece in pieces):
            if any(piece.scheme == "channel" for piece in pieces) or any(
                width % SCALE_BLOCK for width in widths[:-1]
            ):
                raise ValueError(
                    f"weights with block scales fuse only with their like, at multiples of {SCALE_BLOCK} "
                    f"rows, but these have {widths} rows and {[piece.scheme for piece in pieces]} scales"
                )
            scales = [piece.weight_scale.expand(*map(_blocks, piece.weight.shape)) for piece in pieces]
        else:
            scales = [piece.weight_scale.expand(len(piece.weight), 1) for piece in pieces]
        return Fp8Weight(
            torch.cat([piece.weight for piece in pieces]),
            torch.cat(scales),
            _largest_of([piece.input_scale for piece in pieces]),
            _largest_of([piece.input_scale_ub for piece in pieces]),
        )


def _largest_of(scales: Sequence[Tensor | None]) -> Tensor | None:
    present = [scale for scale in scales if scale is not None]
    return torch.stack(present).max() if len(present) == len(scales) else None


def _shape_scale(scale: Tensor, name: str, weight: Tensor, widths: Sequence[int] | None) -> Tensor:
    n, k = weight.shape
    grid = (_blocks(n), _blocks(k))
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.shape in ((n,), (n, 1)):
        return scale.reshape(n, 1)
    if scale.shape in (grid, (grid[0], 1, grid[1], 1)):
        return scale.reshape(grid)
    if widths is not None and scale.shape == (len(widths),) and sum(widths) == n:
        return torch.cat([piece.expand(width, 1) for piece, width in zip(scale, widths, strict=True)])
    raise ValueError(
        f"{name} must be one number, ({n},) per channel, {grid} per block, or one for each of widths, "
        f"but it is {tuple(scale.shape)}, the weight is {(n, k)} and widths is {widths}"
    )
