"""A stand-in for `torch._scaled_mm`, with each pair of scales that it takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmux import _native
from matmux.torch.functional import deliver
from matmux.torch.ops import SCALE_BLOCK, block_count, register, runs_directly


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Takes the arguments of `torch._scaled_mm`, for any size and layout.

    As PyTorch documents it, `scale_result` counts only for an FP8 result, which it multiplies.
    """
    if out_dtype is None:
        out_dtype = input.dtype if out is None else out.dtype
    if scale_result is not None and out_dtype.itemsize != 1:
        scale_result = None
    if not is_dynamo_compiling():
        result = _native.try_scaled_mm(
            input, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out
        )
        if result is not None:
            return result
    arguments = (input, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum)
    if runs_directly(input):
        return _scaled_mm(*arguments, out)
    return deliver("scaled_mm", torch.ops.matmux.scaled_mm(*arguments), out)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_scale: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    out: Tensor | None = None,
) -> Tensor:
    """As in PyTorch, the shapes of the two scales together say what they mean."""
    options: dict[str, Any] = {"out_scale": out_scale, "out_dtype": out_dtype, "fast_accum": fast_accum}
    if a.ndim == b.ndim == 2 and isinstance(scale_a, Tensor) and isinstance(scale_b, Tensor):
        (m, k), n = a.shape, b.shape[1]
        groups, shapes = block_count(k), (scale_a.shape, scale_b.shape)
        if shapes == ((m, groups), (groups, block_count(n))):
            options["scale_b_per"] = "block"
        elif shapes == ((block_count(m), groups), (groups, n)):
            return deliver("scaled_mm", _blocks_by_groups(a, b, scale_a, scale_b, bias, options), out)
        elif shapes == ((m, groups), (groups, n)) and groups > 1:
            return deliver("scaled_mm", _groups_by_groups(a, b, scale_a, scale_b, bias, options), out)
    return _native.matmul(a, b, out=out, scale_a=scale_a, scale_b=scale_b, bias=bias, **options)


def _blocks_by_groups(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """The transposed product has groups by blocks, which the kernels take. Its bias is one for each row."""
    residual = None if bias is None else bias.reshape(-1, 1).expand(b.shape[1], len(a))
    transposed = _native.matmul(
        b.T, a.T, scale_a=scale_b.T, scale_b=scale_a.T, scale_b_per="block", residual=residual, **options
    )
    return transposed.T.contiguous()


def _groups_by_groups(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """Within one group of K these are scales per token and channel, so the groups are added up in FP32."""
    if a.shape[1] != len(b):
        raise ValueError(f"scaled_mm: input and mat2 must share K, but they are {a.shape} and {b.shape}")

    def add_group(group: int, **rest: Any) -> Tensor:
        part = slice(group * SCALE_BLOCK, (group + 1) * SCALE_BLOCK)
        return _native.matmul(a[:, part], b[part], scale_a=scale_a[:, group], scale_b=scale_b[group], **rest)

    last = len(scale_b) - 1
    sums = add_group(0, bias=bias, out_dtype=torch.float32)
    for group in range(1, last):
        add_group(group, residual=sums, out=sums)
    return add_group(last, residual=sums, **options)


def _fake_scaled_mm(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=rest[4])


register(
    "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? out_scale, "
    "ScalarType out_dtype, bool fast_accum) -> Tensor",
    _scaled_mm,
    _fake_scaled_mm,
)
