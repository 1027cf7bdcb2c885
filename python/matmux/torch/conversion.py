"""Moves a model's linear layers over to matmux."""

from __future__ import annotations

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import nn

from matmux.torch import sources
from matmux.torch.checkpoint import WIDE_TYPES
from matmux.torch.coverage import Coverage
from matmux.torch.linear import Linear
from matmux.torch.scaled_weight import SCHEMES, Scheme

Model = TypeVar("Model", bound=nn.Module)

# A router's scores pick the experts, so a rounding error in them changes the result by a whole expert.
_ROUTER_NAME = re.compile(r"(^|_)(router|gate|gating)$")
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")


@dataclass
class _Move:
    """The new layers that hold one weight, with their names in the model."""

    layers: list[tuple[Linear, list[str]]]
    stays_wide: bool


def convert(
    model: Model, *, fp8: bool | Scheme = False, skip: Iterable[str] = (), quiet: bool = False
) -> Model:
    """Replaces the linear layers of `model` by `matmux.torch.Linear`, and returns it.

    They keep their weights, or with `fp8` have them quantised: per channel, or by the scheme that is named.
    The output head and routers stay wide. `skip` names modules to leave alone, such as "layers.0.mlp".
    It prints the share of the weights that it moved, unless `quiet`, and warns of what it had to leave.
    An error leaves the model as it was.
    """
    if fp8 not in (False, True, *SCHEMES):
        raise ValueError(
            f"convert: fp8 must be True, False, 'tensor', 'channel' or 'block', but it is {fp8!r}"
        )
    moves, coverage = _plan(model, [skip] if isinstance(skip, str) else list(skip), bool(fp8))
    if warning := coverage.warning():
        warnings.warn(warning, stacklevel=2)

    result: nn.Module = model
    for move in moves:
        for layer, names in move.layers:
            for name in names:
                result = _install(result, name, layer)
    # Nothing refers to the old layers now, so each wide weight is freed as soon as it is quantised.
    for move in moves:
        (first, _), *sharers = move.layers
        if fp8 and not move.stays_wide:
            first.quantize_("channel" if fp8 is True else fp8)
        for layer, _ in sharers:
            layer.set_weight(first.weight)
    sources.drop_idle_decompression(result)
    if not quiet:
        print(coverage.summary(), file=sys.stderr)
    return cast(Model, result)


def _plan(model: nn.Module, skip: list[str], will_quantize: bool) -> tuple[list[_Move], Coverage]:
    """Makes every new layer, and so meets every error, before the model is touched."""
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    all_names = [name for names in names_of.values() for name in names]
    if unknown := [part for part in skip if not any(_is_within(name, [part]) for name in all_names)]:
        raise ValueError(f"convert: skip must name modules of the model, but it has no {unknown}")

    adapters = set(_adapter_modules(model))
    has_device_map = any(hasattr(module, "_hf_hook") for module in names_of)
    reasons: dict[nn.Module, str | None] = {}
    holders: dict[tuple[object, ...], list[nn.Module]] = defaultdict(list)
    for module, names in names_of.items():
        if module in adapters or any(_is_within(name, skip) for name in names):
            reasons[module] = None
        elif not sources.is_known_layer(module):
            continue
        elif reason := sources.reason_to_leave(module, has_device_map):
            reasons[module] = reason
        else:
            holders[_identity_of_weight(module)].append(module)

    moved = {module for modules in holders.values() for module in modules}
    precise = set(_precise_layers(model))
    # Quantising a weight that is tied to an embedding, say, would add a copy of it and cut the tie.
    held_elsewhere = {p for module in names_of.keys() - moved for p in module.parameters(recurse=False)}
    dtype, moves = _wide_type(model), []
    for modules in holders.values():
        layers = [
            (sources.replacement_for(m, names_of[m][0], dtype, will_quantize), names_of[m]) for m in modules
        ]
        moves.append(_Move(layers, any(m in precise or m.weight in held_elsewhere for m in modules)))
    return moves, Coverage.of(model, moved, reasons)


def _install(model: nn.Module, name: str, layer: Linear) -> nn.Module:
    """Returns the model, which is the layer itself if its name is empty."""
    if not name:
        return layer
    model.set_submodule(name, layer)
    parent = model.get_submodule(name.rpartition(".")[0])
    if layer.stored_k_by_n and getattr(parent, "base_layer", None) is layer:
        # PEFT noted that the old layer's weight was (K, N), and would add its update transposed.
        for module in parent.modules():
            if vars(module).get("fan_in_fan_out"):
                vars(module)["fan_in_fan_out"] = False
    return model


def _is_within(name: str, parts: Iterable[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


def _identity_of_weight(module: nn.Module) -> tuple[object, ...]:
    """A key that layers have in common if they hold the same tensors, and read them the same way."""
    tensors = [tensor for name, tensor in sources.tensors_of(module).items() if name != "bias"]
    return (*tensors, sources.is_conv1d(module))


def _wide_type(model: nn.Module) -> torch.dtype:
    """The type of the model's largest weight that is not quantised."""
    wide = [p for name, p in model.named_parameters() if name.endswith("weight") and p.dtype in WIDE_TYPES]
    return max(wide, key=torch.numel).dtype if wide else torch.get_default_dtype()


def _adapter_modules(model: nn.Module) -> Iterator[nn.Module]:
    """PEFT's own layers. They are small, and PEFT goes on to train, merge and save them."""
    for owner in model.modules():
        for name in getattr(type(owner), "adapter_layer_names", ()):
            if (adapters := owner._modules.get(name)) is not None:
                yield from adapters.modules()


def _precise_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Output heads, routers, and what a transformers model asks to have kept in FP32."""
    owner: Any
    for name, owner in model.named_modules():
        if _ROUTER_NAME.search(name.rpartition(".")[2]) or _ROUTER_CLASS.search(type(owner).__name__):
            yield from owner.modules()
        if hasattr(owner, "get_output_embeddings") and (head := owner.get_output_embeddings()) is not None:
            yield from head.modules()
        # transformers searches for these patterns in the names of parameters.
        lists = (getattr(owner, f"_keep_in_fp32_modules{kind}", None) or () for kind in ("", "_strict"))
        if patterns := "|".join(pattern.replace("*", ".*") for patterns in lists for pattern in patterns):
            for inner_name, module in owner.named_modules():
                if re.search(patterns, f"{inner_name}.weight"):
                    yield module
