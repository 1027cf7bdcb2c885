"""A 4-bit weight in the form that `matmux.pack` takes, and the ways to cut and join such weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from matmux.packing import Format

LEAST_GROUP = 32  # Of INT4. Every other group is a multiple of it.
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}


def nibbles(packed: Tensor) -> Tensor:
    """Bytes or words as a byte for each of their nibbles, the lowest first."""
    pairs = packed.contiguous().flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*packed.shape[:-1], -1)


def paired(values: Tensor) -> Tensor:
    return values[..., 0::2] | values[..., 1::2] << 4


@dataclass(frozen=True)
class Integers:
    """A weight of `(values - zero) * scale`, with one unsigned byte for each of its 4- or 8-bit values."""

    bits: int
    values: Tensor  # (N, K)
    scale: Tensor  # (N, groups)
    zero: Tensor  # (N, groups)
    group_of: Tensor  # (K): the group of each column. Act-order scatters them.


@dataclass(frozen=True)
class Codes:
    """The arguments of `matmux.pack`, and which input each column meets."""

    format: Format
    codes: Tensor  # (..., N, K/2)
    scale: Tensor  # (..., N, groups)
    group: int
    zero: Tensor | None = None  # (..., N, groups)
    global_scale: Tensor | None = None  # (..., N)
    # For each column, the input that it multiplies. An input may occur more than once.
    input_order: Tensor | None = None
    quantizes_input: bool = False

    @property
    def shape(self) -> torch.Size:
        k = 2 * self.codes.shape[-1] if self.input_order is None else int(self.input_order.max()) + 1
        return torch.Size((*self.codes.shape[:-1], k))

    @staticmethod
    def of_integers(weight: Integers) -> Codes:
        """An 8-bit value is 16 times its high nibble plus its low one, so it becomes two INT4 columns."""
        values, scale, zero, group_of = weight.values, weight.scale, weight.zero, weight.group_of
        inputs = torch.arange(values.shape[1], device=values.device)
        if weight.bits == 8:
            group_of, inputs = torch.cat([group_of, group_of + scale.shape[1]]), inputs.repeat(2)
            values, zero = (torch.cat([both >> 4, both & 15], 1) for both in (values, zero))
            scale = torch.cat([16 * scale, scale], 1)
        return _in_whole_groups(values, scale, zero, group_of, inputs)

    def as_integers(self, bits: int) -> Integers | None:
        """The reverse of `of_integers`, unless the columns have since been cut or padded."""
        values, zero, k = nibbles(self.codes), self._zeros(), self.shape[-1]
        if self.format != "int4" or values.shape[1] != k * bits // 4:
            return None
        scale, group_of = self.scale, torch.arange(k, device=values.device) // self.group
        if bits == 8:
            values, zero = (high << 4 | low for high, low in (values.chunk(2, 1), zero.chunk(2, 1)))
            scale = scale.chunk(2, 1)[1]
        if self.input_order is not None:
            place = self.input_order[:k].argsort()
            values, group_of = values[:, place], group_of[place]
        return Integers(bits, values, scale, zero, group_of)

    def in_groups_of(self, group: int) -> Codes:
        """The same weight with its scales repeated. `group` must divide the present one, or K."""
        of_each = torch.arange(0, 2 * self.codes.shape[-1], group, device=self.codes.device) // self.group
        zero = None if self.zero is None else self.zero[..., of_each]
        return replace(self, group=group, scale=self.scale[..., of_each], zero=zero)

    def columns(self, part: slice) -> Codes:
        if self.format == "int4":
            places = torch.arange(2 * self.codes.shape[-1], device=self.codes.device)
            inputs = places if self.input_order is None else self.input_order.long()
            kept = places[(inputs >= part.start) & (inputs < part.stop)]
            values, group_of = nibbles(self.codes)[:, kept], kept // self.group
            cut = _in_whole_groups(values, self.scale, self._zeros(), group_of, inputs[kept] - part.start)
            return replace(cut, quantizes_input=self.quantizes_input)
        if part.start % self.group or (part.stop % self.group and part.stop != self.shape[-1]):
            raise ValueError(
                f"an {self.format} weight is cut only at multiples of {self.group} columns, but each rank's "
                f"part has {part.stop - part.start}"
            )
        scale = self.scale[:, part.start // self.group : -(-part.stop // self.group)]
        return replace(self, codes=self.codes[:, part.start // 2 : part.stop // 2], scale=scale)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Codes:
        """`change` takes and gives tensors of (..., N, anything)."""
        return _combined([self], lambda tensors: change(tensors[0]))

    @staticmethod
    def join(pieces: Sequence[Codes]) -> Codes:
        """Concatenates weights that share an input. Each keeps its own scales."""
        return _combined(pieces, lambda tensors: torch.cat(tensors, -2))

    @staticmethod
    def stack(experts: Sequence[Codes]) -> Codes:
        return _combined(experts, torch.stack)

    def _zeros(self) -> Tensor:
        return self.codes.new_full(self.scale.shape, 8) if self.zero is None else self.zero


def _combined(pieces: Sequence[Codes], combine: Callable[[list[Tensor]], Tensor]) -> Codes:
    first = pieces[0]
    forms = {(piece.format, piece.group, piece.shape[-1]) for piece in pieces}
    if len(forms) > 1:
        raise ValueError(
            f"weights must share a format, a group and K to be fused, but they have {sorted(forms)}"
        )
    for piece in pieces[1:]:
        ours, theirs = first.input_order, piece.input_order
        if ours is not theirs and (ours is None or theirs is None or not torch.equal(ours, theirs)):
            raise ValueError("act-order weights must share their g_idx to be fused, but these do not")
    has_zeros = any(piece.zero is not None for piece in pieces)
    global_scales = [piece.global_scale[..., None] for piece in pieces if piece.global_scale is not None]
    return replace(
        first,
        codes=combine([piece.codes for piece in pieces]),
        scale=combine([piece.scale for piece in pieces]),
        zero=combine([piece._zeros() for piece in pieces]) if has_zeros else None,
        global_scale=combine(global_scales)[..., 0] if global_scales else None,
    )


def _in_whole_groups(values: Tensor, scale: Tensor, zero: Tensor, group_of: Tensor, inputs: Tensor) -> Codes:
    """Sorts the columns by group. Groups whose sizes do not suit the kernels get extra columns of zeros."""
    used, sizes = group_of.unique(return_counts=True)
    *whole, last = sizes.tolist()
    group = math.gcd(*whole) if whole else last + last % 2
    if whole and group % LEAST_GROUP:
        group = LEAST_GROUP
    padded = (sizes + group - 1) // group * group
    padded[-1] = last + last % 2

    # Each new column belongs to a group, and is one of that group's old columns or else padding.
    owner = torch.repeat_interleave(padded)
    rank = torch.arange(len(owner), device=owner.device) - (padded.cumsum(0) - padded)[owner]
    source = group_of.argsort(stable=True)[(sizes.cumsum(0) - sizes)[owner] + rank.minimum(sizes[owner] - 1)]
    in_place = torch.arange(len(source), device=source.device)
    if not torch.equal(source, in_place):
        values = torch.where(rank < sizes[owner], values[:, source], zero[:, used[owner]])
    groups, inputs = used[owner[::group]], inputs[source]
    return Codes(
        "int4",
        paired(values),
        scale[:, groups],
        group,
        zero=zero[:, groups] if (zero != 8).any() else None,
        input_order=None if torch.equal(inputs, in_place) else inputs.int(),
    )
