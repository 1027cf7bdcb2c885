"""Moves a model's linear layers over to matmux."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar, cast

import torch
from torch import nn

from matmux.torch.fp8 import Scheme, is_fp8
from matmux.torch.linear import Linear

Model = TypeVar("Model", bound=nn.Module)

_WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def convert(model: Model, *, fp8: bool | Scheme = False, skip: Iterable[str] = ()) -> Model:
    """Replaces the linear layers of `model` by `matmux.torch.Linear`, and returns it.

    They keep their weights, or with `fp8` have them quantised: per channel, or by the scheme that is named.
    The output head is not quantised. `skip` names modules to leave alone, such as "layers.0.mlp".
    An error leaves the model as it was.
    """
    if fp8 not in (False, True, "tensor", "channel", "block"):
        raise ValueError(
            f"convert: fp8 must be True, False, 'tensor', 'channel' or 'block', but it is {fp8!r}"
        )
    skipped = [skip] if isinstance(skip, str) else list(skip)
    modules = list(model.named_modules(remove_duplicate=False))
    if unknown := [part for part in skipped if not any(_is_within(name, [part]) for name, _ in modules)]:
        raise ValueError(f"convert: skip must name modules of the model, but it has no {unknown}")

    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in modules:
        if _is_linear(module):
            names_of[module].append(name)
    names_of = {
        old: names for old, names in names_of.items() if not any(_is_within(name, skipped) for name in names)
    }
    if hooked := [names[0] for old, names in names_of.items() if _has_hooks(old)]:
        warnings.warn(f"convert: these layers have hooks, and are left as they are: {hooked}", stacklevel=2)

    precise = _precise_layers(model) if fp8 else set()
    layers = [
        (_replacement(old, names[0], bool(fp8)), names, old not in precise)
        for old, names in names_of.items()
        if not _has_hooks(old)
    ]
    del modules, names_of, precise  # so that each wide weight is freed as soon as it is quantised
    for layer, names, _ in layers:
        for name in filter(None, names):
            model.set_submodule(name, layer)
    for layer, _, may_quantize in layers:
        if fp8 and may_quantize:
            layer.quantize_("channel" if fp8 is True else fp8)
    return next((cast(Model, layer) for layer, names, _ in layers if "" in names), model)


def _is_within(name: str, parts: Iterable[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


def _transformers_class(module: nn.Module) -> str:
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def _is_conv1d(module: nn.Module) -> bool:
    """The linear layer of GPT-2 and its kin, whose weight is (K, N)."""
    return _transformers_class(module) == "Conv1D"


def _is_linear(module: nn.Module) -> bool:
    """Only known classes count, since a subclass may compute something else."""
    if _transformers_class(module) in ("FP8Linear", "FbgemmFp8Linear"):
        return is_fp8(module.get_parameter("weight").dtype)
    return type(module) in (nn.Linear, Linear) or _is_conv1d(module)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def _precise_layers(model: nn.Module) -> set[nn.Module]:
    """Output heads, and what a transformers model asks to have kept in FP32."""
    precise = set()
    for owner in model.modules():
        if hasattr(owner, "get_output_embeddings"):
            precise.add(cast(nn.Module, owner.get_output_embeddings()))  # type: ignore[operator]
        if parts := getattr(owner, "_keep_in_fp32_modules", None):
            precise.update(module for name, module in owner.named_modules() if _is_within(name, parts))
    return precise


def _replacement(old: nn.Module, name: str, will_quantize: bool) -> Linear:
    tensors = {**dict(old.named_parameters(recurse=False)), **dict(old.named_buffers(recurse=False))}
    weight = tensors["weight"]
    if not (weight.dtype in _WIDE_TYPES or is_fp8(weight.dtype)):
        raise TypeError(
            f"convert: {name}.weight must be FP8, bfloat16, float16 or float32, but it is {weight.dtype}"
        )
    if weight.device.type not in (("cpu", "cuda") if will_quantize else ("cpu", "cuda", "meta")):
        raise ValueError(
            f"convert: {name}.weight must be in a CPU's or GPU's memory, but it is on {weight.device}"
        )
    if isinstance(old, Linear):
        return old
    layer = Linear.from_checkpoint(
        {f"{name}.{key}".lstrip("."): value for key, value in tensors.items()}, name
    )
    if _is_conv1d(old):
        layer.stored_k_by_n = True
        layer.in_features, layer.out_features = weight.shape
    return layer.train(old.training)
