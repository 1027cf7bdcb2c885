"""The registered operators and their fake kernels. None branches on M, so one graph serves every M."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmux import _native
from matmux.packing import PackedWeight

if TYPE_CHECKING:
    from matmux._native import Activation, Granularity, Pdl, ScaleUnit

SCALE_BLOCK = 128
GATED = ("swiglu", "geglu", "geglu_tanh", "swiglu_oai")

_library = torch.library.Library("matmux", "DEF")

# An operator takes only tensors and plain values, so it is given a communicator's number.
communicators: WeakValueDictionary[int, _native.Communicator] = WeakValueDictionary()


def communicator_numbered(number: int | None) -> _native.Communicator | None:
    return None if number is None else communicators[number]


def runs_directly(first: Tensor) -> bool:
    """Whether nothing is recording, so that a call may skip the dispatcher, which costs microseconds."""
    return not is_dynamo_compiling() and _native.runs_directly(first)


def split_weight(weight: Tensor | PackedWeight, name: str, is_transposed: bool) -> tuple[Tensor, str | None]:
    """A weight as an operator takes it. A packed one becomes its memory and its form."""
    if not isinstance(weight, PackedWeight):
        return weight, None
    if weight.is_transposed != is_transposed:
        raise ValueError(
            f"{name} is packed as (N,K), and must {'' if is_transposed else 'not '}be passed transposed"
        )
    return weight.memory, weight.form


def joined_weight(tensor: Tensor, form: str | None, is_transposed: bool) -> Tensor | PackedWeight:
    return tensor if form is None else PackedWeight(tensor, form, is_transposed)


def block_count(extent: int) -> int:
    return (extent + SCALE_BLOCK - 1) // SCALE_BLOCK


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)

    def fake_for_inference(*arguments: Any) -> Any:
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments):
            raise ValueError(
                f"{name}: an input requires a gradient, but matmux is for inference and computes none; "
                "call it under torch.inference_mode() or torch.no_grad()"
            )
        return fake(*arguments)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"matmux::{name}", fake_for_inference, lib=_library)


def _result_like(a: Tensor, n: int, activation: Activation | None, dtype: torch.dtype) -> Tensor:
    return a.new_empty((*a.shape[:-1], n // 2 if activation in GATED else n), dtype=dtype)


def _matmul(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    activation: Activation | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    out_scale: Tensor | None,
    number_a: float | None,
    number_b: float | None,
    out_number: float | None,
    bias: Tensor | None,
    residual: Tensor | None,
    split_k: int | None,
    pdl: Pdl | None,
    constant_b: bool,
    fast_accum: bool,
    tf32: bool,
    epilogue: str | None,
    communicator: int | None = None,
    scale_b_per: ScaleUnit | None = None,
    form: str | None = None,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    return _native.matmul(
        a,
        joined_weight(b, form, True),
        out_dtype=out_dtype,
        activation=activation,
        scale_a=number_a if scale_a is None else scale_a,
        scale_b=number_b if scale_b is None else scale_b,
        scale_b_per=scale_b_per,
        out_scale=out_number if out_scale is None else out_scale,
        bias=bias,
        residual=residual,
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
        communicator=communicator_numbered(communicator),
    )


def _fake_matmul(
    a: Tensor, b: Tensor, out_dtype: torch.dtype, activation: Activation | None, *rest: Any
) -> Tensor:
    form, offsets, counts = (*rest[16:], None, None, None)[:3]  # The dispatcher leaves out trailing defaults.
    *stack, _, n = joined_weight(b, form, True).shape
    if offsets is None and (stack or counts is not None) and (a.dim() == 2 or a.shape[0] == 1):
        a = a.expand(stack[0] if stack else 1, -1, -1)
    return _result_like(a, n, activation, out_dtype)


register(
    "matmul(Tensor a, Tensor b, ScalarType out_dtype, str? activation, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? out_scale, float? number_a, float? number_b, float? out_number, Tensor? bias, Tensor? residual, "
    "int? split_k, str? pdl, bool constant_b, bool fast_accum, bool tf32, str? epilogue, "
    "int? communicator=None, str? scale_b_per=None, str? form=None, Tensor? offsets=None, "
    "Tensor? counts=None, float? limit=None, bool interleaved=False, bool batch_invariant=False) -> Tensor",
    _matmul,
    _fake_matmul,
)


def _moe(
    x: Tensor,
    gate_up: Tensor,
    gate_up_form: str | None,
    down: Tensor,
    down_form: str | None,
    out_dtype: torch.dtype,
    ids: Tensor,
    weights: Tensor,
    activation: Activation | None,
    limit: float | None,
    interleaved: bool,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    constant_b: bool,
    batch_invariant: bool,
) -> Tensor:
    return _native.moe(
        x,
        joined_weight(gate_up, gate_up_form, False),
        joined_weight(down, down_form, False),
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
        out_dtype=out_dtype,
        constant_b=constant_b,
        batch_invariant=batch_invariant,
    )


def _fake_moe(
    x: Tensor,
    _gate_up: Tensor,
    _form: str | None,
    down: Tensor,
    form: str | None,
    dtype: torch.dtype,
    *_: Any,
) -> Tensor:
    return _result_like(x, joined_weight(down, form, False).shape[-2], None, dtype)


register(
    "moe(Tensor x, Tensor gate_up, str? gate_up_form, Tensor down, str? down_form, ScalarType out_dtype, "
    "Tensor ids, Tensor weights, str? activation, float? limit, bool interleaved, Tensor? gate_up_scale, "
    "Tensor? down_scale, Tensor? gate_up_bias, Tensor? down_bias, Tensor? residual, bool constant_b, "
    "bool batch_invariant) -> Tensor",
    _moe,
    _fake_moe,
)


def _unpack(memory: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    values: Tensor = _native.unpack(PackedWeight(memory, form), dtype)
    return values


def _fake_unpack(memory: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    return memory.new_empty(PackedWeight(memory, form).shape, dtype=dtype)


register("unpack(Tensor memory, str form, ScalarType dtype) -> Tensor", _unpack, _fake_unpack)


def _quantize(
    x: Tensor,
    granularity: Granularity,
    dtype: torch.dtype,
    scale: Tensor | None,
    norm_weight: Tensor | None,
    epsilon: float,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
) -> list[Tensor]:
    results = list(
        _native.quantize(
            x,
            granularity,
            dtype=dtype,
            scale=scale,
            norm_weight=norm_weight,
            epsilon=epsilon,
            residual=residual,
            batch_invariant=batch_invariant,
        )
    )
    if scale is not None:
        del results[1]  # An operator may not return its own argument.
    return results


def scales_like(x: Tensor, granularity: Granularity) -> Tensor:
    """An empty tensor in the shape and layout of the scales that `quantize` finds."""
    if granularity != "group":
        return x.new_empty(() if granularity == "tensor" else (*x.shape[:-1], 1), dtype=torch.float32)
    found = x.new_empty((*x.shape[:-1], block_count(x.shape[-1])), dtype=torch.float32)
    if x.is_cuda:  # M-major, as the kernel writes them, with M padded to a multiple of four
        tokens = x.new_empty(x.shape[:-1])
        found = found.new_empty_strided(found.shape, (*tokens.stride(), (tokens.numel() + 3) // 4 * 4))
    return found


def _fake_quantize(
    x: Tensor,
    granularity: Granularity,
    dtype: torch.dtype,
    scale: Tensor | None,
    _norm_weight: Tensor | None,
    _epsilon: float,
    residual: Tensor | None = None,
    _batch_invariant: bool = False,
) -> list[Tensor]:
    found = [scales_like(x, granularity)] if scale is None else []
    sums = [] if residual is None else [residual.new_empty(x.shape)]
    return [x.new_empty(x.shape, dtype=dtype), *found, *sums]


register(
    "quantize(Tensor x, str granularity, ScalarType dtype, Tensor? scale, Tensor? norm_weight, "
    "float epsilon, Tensor? residual=None, bool batch_invariant=False) -> Tensor[]",
    _quantize,
    _fake_quantize,
)


def _rms_norm(
    x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None, batch_invariant: bool = False
) -> list[Tensor]:
    if residual is None:
        return [_native.rms_norm(x, weight, epsilon=epsilon, batch_invariant=batch_invariant)]
    return list(
        _native.rms_norm(x, weight, epsilon=epsilon, residual=residual, batch_invariant=batch_invariant)
    )


def _fake_rms_norm(
    x: Tensor, _weight: Tensor, _epsilon: float, residual: Tensor | None, *_: Any
) -> list[Tensor]:
    return [like.new_empty(x.shape) for like in (x, residual) if like is not None]


register(
    "rms_norm(Tensor x, Tensor weight, float epsilon, Tensor? residual, "
    "bool batch_invariant=False) -> Tensor[]",
    _rms_norm,
    _fake_rms_norm,
)


def _linear(
    x: Tensor,
    weight: Tensor,
    form: str | None,
    activation: Activation | None,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    quantize_input: bool | None,
    granularity: Granularity | None,
    residual: Tensor | None,
    constant_weight: bool,
    communicator: int | None,
    limit: float | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    return _native.linear(
        x,
        joined_weight(weight, form, False),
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
        communicator=communicator_numbered(communicator),
    )


def _fake_linear(
    x: Tensor, weight: Tensor, form: str | None, activation: Activation | None, *_: Any
) -> Tensor:
    return _result_like(x, joined_weight(weight, form, False).shape[0], activation, x.dtype)


# One operator for the quantiser and the product, so that a compiler can put nothing between them.
register(
    "linear(Tensor x, Tensor weight, str? form, str? activation, Tensor? bias, Tensor? weight_scale, "
    "Tensor? input_scale, bool? quantize_input, str? granularity, Tensor? residual, bool constant_weight, "
    "int? communicator, float? limit=None, bool interleaved=False, bool batch_invariant=False) -> Tensor",
    _linear,
    _fake_linear,
)


def _all_reduce(
    x: Tensor,
    out_dtype: torch.dtype,
    activation: Activation | None,
    communicator: int,
    bias: Tensor | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    out_number: float | None,
    pdl: Pdl | None,
) -> Tensor:
    return _native.all_reduce(
        x,
        communicators[communicator],
        out_dtype=out_dtype,
        bias=bias,
        residual=residual,
        activation=activation,
        out_scale=out_number if out_scale is None else out_scale,
        pdl=pdl,
    )


def _fake_all_reduce(x: Tensor, out_dtype: torch.dtype, activation: Activation | None, *_: Any) -> Tensor:
    return _result_like(x, x.shape[-1], activation, out_dtype)


register(
    "all_reduce(Tensor x, ScalarType out_dtype, str? activation, int communicator, Tensor? bias, "
    "Tensor? residual, Tensor? out_scale, float? out_number, str? pdl) -> Tensor",
    _all_reduce,
    _fake_all_reduce,
)
