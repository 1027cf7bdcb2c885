"""Loads a quantised model of transformers' straight into matmux's layers.

transformers itself needs other packages for most 4-bit checkpoints, and widens the experts of the rest.
Here it builds the model and loads all that is wide, and we read the quantised layers afterwards.
"""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from matmux.torch import checkpoint, expert_sources, sources
from matmux.torch.conversion import convert
from matmux.torch.experts import stacked
from matmux.torch.layer import Layer, frozen
from matmux.torch.linear import Linear
from matmux.torch.recipes import Recipe, UnsupportedError, as_dict, recipe_for
from matmux.torch.standard_forms import expert_projections

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_CONVERT_OPTIONS = ("fp8", "weights", "group", "skip", "batch_invariant", "quiet")
# A module is quantised if the checkpoint has one of these for it.
_SIGNS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "down_proj_blocks")


def from_pretrained(name: str | PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """A model of transformers', converted, with its quantised weights as the checkpoint has them.

    `model_class` is `AutoModelForCausalLM` by default. `options` are those of `convert` and of its
    `from_pretrained`.
    """
    import transformers

    conversion = {key: options.pop(key) for key in _CONVERT_OPTIONS if key in options}
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = options.pop("config", None) or transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=options.get("trust_remote_code"), **hub
    )
    config = type(config).from_dict(config.to_dict()) if _settings_in(config) else config
    if settings := _settings_in(config) or _modelopt_settings(name, hub):
        _register_with_transformers()
        vars(config.get_text_config()).pop("quantization_config", None)
        config.quantization_config = {"quant_method": "matmux"}
    model = (model_class or transformers.AutoModelForCausalLM).from_pretrained(name, config=config, **options)
    if settings:
        _fill(model, settings)
    return convert(model, **conversion)


def _settings_in(config: Any) -> Mapping[str, Any] | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next((as_dict(settings) for settings in found if settings), None)


def _modelopt_settings(name: str | PathLike[str], hub: dict[str, Any]) -> Mapping[str, Any] | None:
    from transformers.utils import cached_file

    path = cached_file(name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub)
    return path and {"quant_method": "modelopt", **json.loads(Path(path).read_text())["quantization"]}


@functools.cache
def _register_with_transformers() -> None:
    """Only a quantiser can change a model between its construction and the loading of its weights."""
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    class Config(QuantizationConfigMixin):  # type: ignore[misc]
        def __init__(self, **_: Any) -> None:
            self.quant_method = "matmux"

    class Quantizer(HfQuantizer):  # type: ignore[misc]
        is_trainable = False

        def is_serializable(self) -> bool:
            return False

        def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
            _make_room(model, options["checkpoint_files"])

    register_quantization_config("matmux")(Config)
    register_quantizer("matmux")(Quantizer)


@dataclass
class _Source:
    """Where the tensors of one module of the checkpoint lie."""

    name: str
    files: dict[str, str] = field(default_factory=dict)  # For each tensor, by its name within the module.
    size: int = 0


class _Room(nn.Module):
    """Stands in for a quantised layer. Its buffer claims the layer's memory, for a `device_map` to count."""

    def __init__(self, old: nn.Module, parts: dict[str, _Source]) -> None:
        super().__init__()
        self.parts = parts  # For stacked experts, by names such as "0.down_proj"; otherwise by "".
        vars(self)["old"] = old  # It is no submodule, or transformers would load it.
        size = sum(part.size for part in parts.values())
        self.register_buffer("memory", torch.empty(size, dtype=torch.int8, device="meta"), persistent=False)


def _quantized_sources(files: Iterable[str]) -> list[_Source]:
    from safetensors import safe_open

    modules: dict[str, _Source] = {}
    for file in map(str, files):
        if not file.endswith(".safetensors"):
            raise ValueError(
                f"from_pretrained: a quantised model must be in safetensors files, but it has {file}"
            )
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                name, _, part = key.rpartition(".")
                source, stored = modules.setdefault(name, _Source(name)), opened.get_slice(key)
                source.files[part] = file
                bits = re.search(r"\d+", stored.get_dtype())
                source.size += torch.Size(stored.get_shape()).numel() * (int(bits[0]) if bits else 8) // 8
    return [source for source in modules.values() if any(sign in source.files for sign in _SIGNS)]


def _make_room(model: Any, files: Sequence[str]) -> None:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings, converters = (
        [c for c in conversions if isinstance(c, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    modules, base = dict(model.named_modules()), f"{model.base_model_prefix}."
    found: dict[str, dict[str, _Source]] = defaultdict(dict)
    for source in _quantized_sources(files):
        renamed = rename_source_key(f"{source.name}.weight", renamings, [])[0].removesuffix(".weight")
        of_expert = re.fullmatch(r"(.*)\.(\d+\.\w+)", renamed)
        places = [(renamed, ""), *([(of_expert[1], of_expert[2])] if of_expert else [])]
        for name, part in (
            (way, part) for at, part in places for way in (at, base + at, at.removeprefix(base))
        ):
            if name in modules and _can_take(modules[name], part, f"{renamed}.weight", converters):
                found[name][part] = source
                break
        else:
            raise ValueError(
                f"from_pretrained: the checkpoint has quantised {source.name}, which is no linear layer or "
                f"expert of {type(model).__name__} that matmux can load"
            )
    for name, parts in found.items():
        model.set_submodule(name, _Room(modules[name], parts))
    ours = {
        *found,
        *(re.sub(r"\.\d+\.\w+$", "", s.name) if p else s.name for f in found.values() for p, s in f.items()),
    }
    ignored = model._keys_to_ignore_on_load_unexpected or set()
    model._keys_to_ignore_on_load_unexpected = type(ignored)(
        [*ignored, *(rf"{re.escape(name)}\." for name in ours)]
    )


def _can_take(module: nn.Module, part: str, key: str, converters: list[Any]) -> bool:
    """A linear layer cannot if transformers would split or permute its weight on the way from the file."""
    from transformers.core_model_loading import rename_source_key

    if expert_sources.is_experts(module):
        return True
    return not part and type(module) is nn.Linear and rename_source_key(key, [], converters)[1] is None


def _fill(model: Any, settings: Mapping[str, Any]) -> None:
    for name in ("hf_quantizer", "quantization_method", "is_quantized"):
        vars(model).pop(name, None)
    rooms = {name: module for name, module in model.named_modules() if isinstance(module, _Room)}
    reader = _Files(settings, model.dtype)
    for name, room in rooms.items():
        if (device := room.get_buffer("memory").device).type == "meta" or getattr(
            vars(room).get("_hf_hook"), "offload", False
        ):
            raise ValueError(
                f"from_pretrained: the device_map offloads {name}, which a quantised layer cannot be"
            )
        del room.memory
        old: Any = room.old
        if type(old) is nn.Linear:
            layer = _linear(reader, old, name, room.parts[""], device)
        else:
            layer = _experts(reader, old, name, room.parts, device, expert_projections(model, name))
        sources.take_over(layer, room, keeps_marks=False)
        model.set_submodule(name, layer)
    # Experts that were read one by one are not written in their source's form, so they need a new config.
    del model.config.quantization_config
    if all("" in room.parts for room in rooms.values()):
        model.config.quantization_config = dict(settings)


@dataclass
class _Files:
    settings: Mapping[str, Any]
    dtype: torch.dtype
    opened: dict[str, Any] = field(default_factory=dict)

    def tensors(self, source: _Source, device: torch.device) -> dict[str, Tensor]:
        from safetensors import safe_open

        for file in set(source.files.values()) - self.opened.keys():
            self.opened[file] = safe_open(file, "pt")
        return {
            part: self.opened[file].get_tensor(f"{source.name}.{part}").to(device, copy=True)
            for part, file in source.files.items()
        }

    def recipe(self, source: _Source, name: str) -> Recipe | None:
        """A config may know a layer by its name in the files or by that in the model."""
        return recipe_for(self.settings, source.name) or recipe_for(self.settings, name)


def _require_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise ValueError(
            f"from_pretrained: {name} must be {tuple(wanted)}, but the checkpoint's is {tuple(found)}"
        )


def _linear(files: _Files, old: nn.Linear, name: str, source: _Source, device: torch.device) -> Layer:
    tensors, recipe = files.tensors(source, device), files.recipe(source, name)
    if not checkpoint.has_codes(tensors):
        raise ValueError(f"from_pretrained: the checkpoint has {list(tensors)} for {name}, but no weight")
    stored = checkpoint.read_weight(tensors, f"{name}.", files.dtype, recipe=recipe)
    _require_shape(f"{name}.weight", stored.shape, old.weight.shape)
    layer = Linear(old.in_features, old.out_features, False, "meta")
    layer.recipe, layer.source_form = recipe, checkpoint.source_form_of(tensors, stored, recipe)
    layer.set_weight(checkpoint.as_weight(stored, files.dtype))
    if "bias" in tensors:
        layer.bias = frozen(tensors["bias"])
    elif old.bias is not None:
        raise ValueError(f"from_pretrained: the checkpoint has no {name}.bias")
    return layer


def _experts(
    files: _Files,
    old: Any,
    name: str,
    parts: dict[str, _Source],
    device: torch.device,
    projections: dict[str, list[str]],
) -> Layer:
    try:
        layer = expert_sources.empty_like(old)
    except UnsupportedError as reason:
        raise ValueError(f"matmux cannot run {name}: such layers {reason}") from None

    def one(part: str) -> checkpoint.Stored:
        if part not in parts:
            raise ValueError(f"from_pretrained: the checkpoint has no quantised {name}.{part}")
        tensors = files.tensors(parts[part], device)
        if "bias" in tensors and tensors["bias"].any():
            raise ValueError(f"from_pretrained: the checkpoint has {name}.{part}.bias, which the model lacks")
        recipe = files.recipe(parts[part], f"{name}.{part}")
        return checkpoint.read_weight(tensors, f"{name}.{part}.", files.dtype, recipe=recipe)

    whole = files.tensors(parts[""], device) if "" in parts else {}
    for key in layer.weight_names:
        wanted = layer.own_layout(key, getattr(old, key)).shape
        if whole:
            stored = layer.read(key, expert_sources.parts_of(key, whole), f"{name}.", files.dtype)
        elif key in projections:
            each = [
                checkpoint.fused([one(f"{e}.{part}") for part in projections[key]]) for e in range(wanted[0])
            ]
            stored = stacked(each, name)
        else:
            raise ValueError(f"from_pretrained: transformers does not say which tensors make up {name}.{key}")
        _require_shape(f"{name}.{key}", stored.shape, wanted)
        layer.hold(key, checkpoint.as_weight(stored, files.dtype))
        if (bias := f"{key}_bias") in whole:
            layer.register_parameter(bias, frozen(layer.own_layout(bias, whole[bias]).contiguous()))
        elif old.has_bias:
            raise ValueError(f"from_pretrained: the checkpoint has no {name}.{bias}")
    return layer
