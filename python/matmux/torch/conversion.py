"""Moves a model's linear layers over to matmux."""

from __future__ import annotations

import math
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from matmux.packing import FORMATS, Format
from matmux.torch import expert_sources, sources
from matmux.torch.checkpoint import WIDE_TYPES
from matmux.torch.codes import LEAST_GROUP
from matmux.torch.coverage import Coverage
from matmux.torch.layer import Layer
from matmux.torch.packed_weight import packed_from
from matmux.torch.preparing import prepare
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.scaled_weight import SCHEMES, ScaledWeight, Scheme

Model = TypeVar("Model", bound=nn.Module)

# A router's scores pick the experts, so a rounding error in them changes the result by a whole expert.
_ROUTER_NAME = re.compile(r"(^|_)(router|gate|gating)$")


@dataclass(frozen=True)
class _Target:
    """What wide weights become."""

    fp8: Scheme | None
    format: Format | None
    group: int | None

    @staticmethod
    def of(fp8: bool | Scheme, weights: Format | None, group: int | None) -> _Target:
        if fp8 not in (False, True, *SCHEMES):
            raise ValueError(
                f"convert: fp8 must be True, False, 'tensor', 'channel' or 'block', but it is {fp8!r}"
            )
        if weights not in (None, *FORMATS):
            raise ValueError(f"convert: weights must be one of {', '.join(FORMATS)}, but it is {weights!r}")
        if fp8 and weights:
            raise ValueError(
                f"convert: fp8 and weights exclude each other, but they are {fp8!r} and {weights!r}"
            )
        if group is not None and (
            weights != "int4" or type(group) is not int or group < 1 or group % LEAST_GROUP
        ):
            raise ValueError(
                f"convert: group must be a multiple of {LEAST_GROUP}, and is only for weights='int4', but "
                f"they are {group!r} and {weights!r}"
            )
        return _Target("channel" if fp8 is True else fp8 or None, weights, group)

    @property
    def has_four_bits(self) -> bool:
        return self.format not in (None, "lossless")

    def applied_to(self, weight: Tensor, peak: float) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return weight
        if self.fp8:
            return ScaledWeight.quantize(weight, self.fp8)
        if self.format is None or weight.numel() == 0 or (self.has_four_bits and weight.shape[-1] % 2):
            return weight
        return packed_from(weight, self.format, self.group, peak)


@dataclass
class _Move:
    """The new layers that hold the same weights, with their names in the model."""

    layers: list[tuple[Layer, list[str]]]
    fill: Callable[[], None]  # Gives the first layer its weights.
    stays_wide: bool
    peak: float = 0  # The largest magnitude among this weight and those that an engine may fuse with it.

    def finish(self, target: _Target) -> None:
        (first, _), *sharers = self.layers
        self.fill()
        self.fill = lambda: None  # Nothing refers to the old layers now, so their memory is freed.
        for name in first.weight_names:
            if not self.stays_wide:
                first.hold(name, target.applied_to(getattr(first, name), self.peak))
            for layer, _ in sharers:
                layer.hold(name, getattr(first, name))


def convert(
    model: Model,
    *,
    fp8: bool | Scheme = False,
    weights: Format | None = None,
    group: int | None = None,
    skip: Iterable[str] = (),
    batch_invariant: bool = False,
    quiet: bool = False,
) -> Model:
    """Replaces the linear layers and the experts of `model` by matmux's, and returns it.

    They keep their weights; or with `fp8` have them quantised, per channel or by the scheme that is named; or
    with `weights` have them packed, INT4 in groups of `group`. The output head and routers are not rounded.
    `skip` names modules to leave alone, such as "layers.0.mlp". It prints the share of the weights that it
    moved, unless `quiet`, and warns of what it had to leave. An error leaves the model as it was.
    On a GPU it then compiles every kernel that the layers can need.
    """
    target = _Target.of(fp8, weights, group)
    moves, routers, coverage = _plan(model, [skip] if isinstance(skip, str) else list(skip), target)
    if warning := coverage.warning():
        warnings.warn(warning, stacklevel=2)

    result: nn.Module = model
    for move in moves:
        for layer, names in move.layers:
            layer.batch_invariant |= batch_invariant
            for name in names:
                result = _install(result, name, layer)
        move.finish(target)
    for router in routers:
        if batch_invariant or not expert_sources.is_redirected(router):
            expert_sources.redirect(router, batch_invariant)
    sources.drop_idle_decompression(result)
    if not quiet:
        print(coverage.summary(), file=sys.stderr)
    prepare(result, quiet=quiet)
    return cast(Model, result)


def _plan(
    model: nn.Module, skip: list[str], target: _Target
) -> tuple[list[_Move], list[nn.Module], Coverage]:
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
    routers: list[nn.Module] = []
    holders: dict[tuple[object, ...], list[nn.Module]] = defaultdict(list)
    for module, names in names_of.items():
        if module in adapters or any(_is_within(name, skip) for name in names):
            reasons[module] = None
        elif expert_sources.is_router(module):
            if expert_sources.is_redirected(module) or not sources.has_own_forward(module):
                routers.append(module)
        elif (kind := _sources_of(module)) is None:
            continue
        elif reason := kind.reason_to_leave(module, has_device_map):
            reasons[module] = reason
        else:
            holders[_identity_of_weight(module)].append(module)

    moved = {module for modules in holders.values() for module in modules}
    precise = set() if target.format == "lossless" else set(_precise_layers(model))
    # Quantising a weight that is tied to an embedding, say, would add a copy of it and cut the tie.
    held_elsewhere = {p for module in names_of.keys() - moved for p in module.parameters(recurse=False)}
    dtype, moves = _wide_type(model), []
    if target.format == "lossless" and not any(p.dtype == torch.bfloat16 for p in model.parameters()):
        raise TypeError(f"convert: weights='lossless' is for a model in bfloat16, but this one is in {dtype}")
    peaks: dict[str, float] = defaultdict(float)
    for modules in holders.values():
        made = [
            _sources_of(m).replacement_for(m, names_of[m][0], dtype, bool(target.fp8 or target.format))
            for m in modules
        ]
        is_tied = any(p in held_elsewhere for p in _matrices_of(modules[0]).values())
        for layer, _ in made:
            layer.is_tied = is_tied
        layers: list[tuple[Layer, list[str]]] = [
            (layer, names_of[m]) for (layer, _), m in zip(made, modules, strict=True)
        ]
        moves.append(_Move(layers, made[0][1], is_tied or not precise.isdisjoint(modules)))
        if target.has_four_bits and not moves[-1].stays_wide:
            name = names_of[modules[0]][0]
            peaks[_parent_of(name)] = max(peaks[_parent_of(name)], _peak_of(modules[0], name))
    for move in moves:
        move.peak = peaks[_parent_of(move.layers[0][1][0])]
    return moves, routers, Coverage.of(model, moved | {*routers}, reasons)


def _sources_of(module: nn.Module) -> Any:
    """The Python module that knows how to replace this kind of layer, if any does."""
    return (
        sources
        if sources.is_known_layer(module)
        else expert_sources
        if expert_sources.is_experts(module)
        else None
    )


def _parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def _matrices_of(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: p
        for name, p in module.named_parameters(recurse=False)
        if name in ("weight", "gate_up_proj", "up_proj", "down_proj")
    }


def _peak_of(module: nn.Module, name: str) -> float:
    """The largest magnitude in a layer's wide weights. Four bits cannot hold Inf or NaN."""
    peak = 0.0
    for part, weight in _matrices_of(module).items():
        if weight.dtype in WIDE_TYPES and weight.numel() and not isinstance(weight, QuantizedWeight):
            ends = [abs(end.item()) for end in weight.detach().aminmax()]
            if not all(map(math.isfinite, ends)):
                raise ValueError(f"convert: {name}.{part} holds Inf or NaN, which no 4-bit format can")
            peak = max(peak, *ends)
    return peak


def _install(model: nn.Module, name: str, layer: Layer) -> nn.Module:
    """Returns the model, which is the layer itself if its name is empty."""
    if not name:
        return layer
    model.set_submodule(name, layer)
    parent = model.get_submodule(_parent_of(name))
    if getattr(parent, "base_layer", None) is layer and layer.stored_k_by_n:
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
        if _ROUTER_NAME.search(name.rpartition(".")[2]) or sources.ROUTER_CLASS.search(type(owner).__name__):
            yield from owner.modules()
        if hasattr(owner, "get_output_embeddings") and (head := owner.get_output_embeddings()) is not None:
            yield from head.modules()
        # transformers searches for these patterns in the names of parameters.
        lists = (getattr(owner, f"_keep_in_fp32_modules{kind}", None) or () for kind in ("", "_strict"))
        if patterns := "|".join(pattern.replace("*", ".*") for patterns in lists for pattern in patterns):
            for inner_name, module in owner.named_modules():
                if re.search(patterns, f"{inner_name}.weight"):
                    yield module
