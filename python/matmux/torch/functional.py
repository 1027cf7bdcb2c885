"""The calls in a form that can be traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from matmux import _native
from matmux.torch.ops import runs_directly, split_weight

if TYPE_CHECKING:
    from matmux._native import Activation, Granularity, Pdl, ScaleUnit
    from matmux.packing import PackedWeight
    from matmux.torch.communicator import Communicator


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _default_out_dtype(dtype: torch.dtype, has_epilogue: bool) -> torch.dtype:
    result: torch.dtype = getattr(torch, _native.default_out_dtype(dtype, has_epilogue))
    return result


def matmul(
    a: Tensor,
    b: Tensor | PackedWeight,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    scale_b_per: ScaleUnit | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    out_scale: Tensor | float | None = None,
    split_k: int | None = None,
    pdl: Pdl | None = None,
    constant_b: bool = False,
    fast_accum: bool = False,
    tf32: bool = False,
    epilogue: str | None = None,
    communicator: Communicator | None = None,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """As `matmux.matmul`, and also under `torch.compile` and `torch.export`."""
    if runs_directly(a):
        return _native.matmul(
            a,
            b,
            out=out,
            out_dtype=out_dtype,
            scale_a=scale_a,
            scale_b=scale_b,
            scale_b_per=scale_b_per,
            bias=bias,
            residual=residual,
            activation=activation,
            out_scale=out_scale,
            split_k=split_k,
            pdl=pdl,
            constant_b=constant_b,
            fast_accum=fast_accum,
            tf32=tf32,
            epilogue=epilogue,
            offsets=offsets,
            counts=counts,
            limit=limit,
            interleaved=interleaved,
            batch_invariant=batch_invariant,
            communicator=communicator,
        )

    scales = (scale_a, scale_b, out_scale)
    if out_dtype is None:
        has_epilogue = any(op is not None for op in (*scales, bias, residual, activation, epilogue))
        out_dtype = _default_out_dtype(a.dtype, has_epilogue) if out is None else out.dtype
    tensors = [scale if isinstance(scale, Tensor) else None for scale in scales]
    numbers = [None if isinstance(scale, Tensor) else scale for scale in scales]
    options = (split_k, pdl, constant_b, fast_accum, tf32, epilogue, number_of(communicator), scale_b_per)
    b, form = split_weight(b, "matmul: b", is_transposed=True)
    groups = (offsets, counts, limit, interleaved, batch_invariant)
    result: Tensor = torch.ops.matmux.matmul(
        a, b, out_dtype, activation, *tensors, *numbers, bias, residual, *options, form, *groups
    )
    if out is not None and out.shape == result.shape and (offsets is not None or counts is not None):
        result = torch.where(_rows_of_groups(out, offsets, counts), result, out)
    return deliver("matmul", result, out)


def _rows_of_groups(out: Tensor, offsets: Tensor | None, counts: Tensor | None) -> Tensor:
    """A mask of the rows that a grouped product writes."""
    if counts is not None:
        return torch.arange(out.shape[1], device=out.device)[:, None] < counts[:, None, None]
    assert offsets is not None
    return torch.arange(out[..., 0].numel(), device=out.device).view(*out.shape[:-1], 1) < offsets.max()


def moe(
    x: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | None = "swiglu",
    limit: float | None = None,
    interleaved: bool = False,
    gate_up_scale: Tensor | float | None = None,
    down_scale: Tensor | float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """As `matmux.moe`, and also under `torch.compile` and `torch.export`."""
    if runs_directly(x):
        return _native.moe(
            x,
            gate_up,
            down,
            ids,
            weights,
            activation=activation,
            limit=limit,
            interleaved=interleaved,
            gate_up_scale=gate_up_scale,
            down_scale=down_scale,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            residual=residual,
            out=out,
            out_dtype=out_dtype,
            constant_b=constant_b,
            batch_invariant=batch_invariant,
        )
    given = (gate_up_scale, down_scale)
    scales = [x.new_full((), s, dtype=torch.float32) if isinstance(s, int | float) else s for s in given]
    # A scale that is made here is written by the previous kernel.
    promises = (constant_b and not any(isinstance(scale, int | float) for scale in given), batch_invariant)
    stored = (*split_weight(gate_up, "moe: gate_up", False), *split_weight(down, "moe: down", False))
    dtype = out_dtype or (x if out is None else out).dtype
    steps = (activation, limit, interleaved, *scales, gate_up_bias, down_bias, residual)
    return deliver("moe", torch.ops.matmux.moe(x, *stored, dtype, ids, weights, *steps, *promises), out)


def matmul_all_reduce(
    a: Tensor, b: Tensor | PackedWeight, communicator: Communicator, **options: Any
) -> Tensor:
    """As `matmul`, where each rank holds a part of K. The epilogue follows the sum."""
    if communicator is None:
        raise TypeError("matmul_all_reduce: communicator must be a Communicator, but it is None")
    return matmul(a, b, communicator=communicator, **options)


def all_reduce(
    x: Tensor,
    communicator: Communicator,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    out_scale: Tensor | float | None = None,
    pdl: Pdl | None = None,
) -> Tensor:
    """`(activation(sum of every rank's x + bias) + residual) * out_scale`, in FP32. `out` may be `x`."""
    if runs_directly(x):
        return _native.all_reduce(
            x,
            communicator,
            out=out,
            out_dtype=out_dtype,
            bias=bias,
            residual=residual,
            activation=activation,
            out_scale=out_scale,
            pdl=pdl,
        )
    if out_dtype is None:
        out_dtype = x.dtype if out is None else out.dtype
    scale = (out_scale, None) if isinstance(out_scale, Tensor) else (None, out_scale)
    result = torch.ops.matmux.all_reduce(
        x, out_dtype, activation, communicator.number, bias, residual, *scale, pdl
    )
    return deliver("all_reduce", result, out)


def number_of(communicator: Communicator | None) -> int | None:
    return None if communicator is None else communicator.number


def deliver(operation: str, result: Tensor, out: Tensor | None) -> Tensor:
    """An operator returns a new tensor, which is copied here if the caller gave `out`."""
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError(
            f"{operation}: out must be {result.shape} of {result.dtype}, but it is {out.shape} of {out.dtype}"
        )
    return out.copy_(result)


def quantize(
    x: Tensor,
    granularity: Granularity = "token",
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 1e-6,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    """As `matmux.quantize`, and also under `torch.compile` and `torch.export`."""
    if runs_directly(x):
        return _native.quantize(
            x,
            granularity,
            dtype=dtype,
            scale=scale,
            norm_weight=norm_weight,
            epsilon=epsilon,
            residual=residual,
            batch_invariant=batch_invariant,
        )
    q, *rest = torch.ops.matmux.quantize(
        x, granularity, dtype, scale, norm_weight, epsilon, residual, batch_invariant
    )
    return (q, *rest) if scale is None else (q, scale, *rest)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    epsilon: float = 1e-6,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """As `matmux.rms_norm`, and also under `torch.compile` and `torch.export`."""
    if runs_directly(x):
        return _native.rms_norm(
            x, weight, epsilon=epsilon, residual=residual, batch_invariant=batch_invariant
        )
    results = torch.ops.matmux.rms_norm(x, weight, epsilon, residual, batch_invariant)
    return results[0] if residual is None else tuple(results)


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    quantize_input: bool | None = None,
    granularity: Granularity | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
    constant_weight: bool = False,
    communicator: Communicator | None = None,
) -> Tensor:
    """As `matmux.linear`, and also under `torch.compile` and `torch.export`."""
    if runs_directly(x):
        return _native.linear(
            x,
            weight,
            bias,
            weight_scale=weight_scale,
            input_scale=input_scale,
            quantize_input=quantize_input,
            granularity=granularity,
            residual=residual,
            activation=activation,
            limit=limit,
            interleaved=interleaved,
            batch_invariant=batch_invariant,
            constant_weight=constant_weight,
            communicator=communicator,
        )
    stored = split_weight(weight, "linear: weight", is_transposed=False)
    scales = (weight_scale, input_scale, quantize_input, granularity)
    options = (constant_weight, number_of(communicator), limit, interleaved, batch_invariant)
    result: Tensor = torch.ops.matmux.linear(x, *stored, activation, bias, *scales, residual, *options)
    return result
