"""Makes transformers' `save_pretrained` write a checkpoint that says how its weights are quantised.

Without a `quantization_config`, a reader would take the codes for values. The config is worked out when the
model is saved, since layers can be quantised or loaded at any time, and a layer does not know its model.
"""

from __future__ import annotations

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from matmux.torch.quantized_weight import QuantizedWeight


def extend_save_pretrained() -> None:
    """Wraps the method, once. For a model with no quantised weight of ours, the wrapper changes nothing."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.save_pretrained, "describes_matmux_weights"):
        return
    original = base.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _described(model):
            return original(model, *args, **kwargs)

    vars(save_pretrained)["describes_matmux_weights"] = True
    base.save_pretrained = save_pretrained


@contextmanager
def _described(model: Any) -> Iterator[None]:
    """While this is open, the model's config and its `state_dict` agree with each other."""
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module._parameters.get("weight"), QuantizedWeight)
    }
    has_config = getattr(model.config, "quantization_config", None) is not None
    # A model's own config describes the layers that were loaded quantised, and no others.
    as_loaded = {name for name, layer in layers.items() if has_config and _keeps_source_form(name, layer)}
    layers = {name: layer for name, layer in layers.items() if name not in as_loaded}
    forms = {} if has_config or not layers else _standard_forms(model, layers)

    def rewrite(name: str, layer: Any, state: dict[str, Tensor], prefix: str, _metadata: object) -> None:
        """It follows each layer's own `state_dict`, so that a GPU holds only one layer's copies at a time."""
        own = {
            key: state.pop(key) for key in list(state) if key.startswith(prefix) and key != f"{prefix}bias"
        }
        if name in as_loaded:
            state.update({key: tensor.cpu() for key, tensor in own.items()})
        else:
            tensors = forms[name][1] if name in forms else {"weight": _real_values(layer)}
            state.update({prefix + key: tensor for key, tensor in tensors.items()})

    with ExitStack() as stack:
        if as_loaded:
            stack.enter_context(_marked_compressed(model))
        for layer, name in {model.get_submodule(name): name for name in (*layers, *as_loaded)}.items():
            stack.enter_context(layer.register_state_dict_post_hook(functools.partial(rewrite, name)))
        if forms:
            schemes = {name: scheme for name, (scheme, _) in forms.items()}
            model.config.quantization_config = _compressed_tensors_config(model, schemes)
            stack.callback(delattr, model.config, "quantization_config")
        yield


@contextmanager
def _marked_compressed(model: Any) -> Iterator[None]:
    """Once it has widened its layers, compressed-tensors says so in the config. Ours hold codes again."""
    config: Any = getattr(model.config.quantization_config, "quantization_config", None)
    status: Any = getattr(config, "quantization_status", None)
    if getattr(status, "value", None) != "decompressed":
        yield
        return
    if wide := [
        name for name, part in model.named_modules() if vars(part).get("quantization_status") is status
    ]:
        raise ValueError(
            f"save_pretrained: compressed-tensors has widened {wide[0]}, and its config cannot describe "
            "that beside layers that hold codes; save the model before its first forward pass"
        )
    config.quantization_status = type(status).COMPRESSED
    try:
        yield
    finally:
        config.quantization_status = status


def _keeps_source_form(name: str, layer: Any) -> bool:
    form = getattr(layer, "source_form", None)
    if form is not None and form.write(layer.weight.stored()) is None:
        raise ValueError(
            f"save_pretrained: {name} now holds {layer.weight.describe()}, which the model's "
            "quantization_config does not describe; delete model.config.quantization_config to have a new "
            "one written"
        )
    return form is not None


def _real_values(layer: Any) -> Tensor:
    """How a layer is saved if no config can describe it. All are held at once, so they go to the CPU."""
    values: Tensor = layer.weight.clone().cpu()
    return values.t().contiguous() if getattr(layer, "stored_k_by_n", False) else values


def _standard_forms(
    model: Any, layers: dict[str, Any]
) -> dict[str, tuple[dict[str, Any], dict[str, Tensor]]]:
    """The compressed-tensors scheme and tensors of each layer that a reader can load in that form.

    It cannot if the layer was no `nn.Linear`, or if its weight is tied.
    """
    if _is_rearranged_on_loading(model, layers):
        return {}
    holders = Counter(layer.weight for layer in layers.values())
    return {
        name: (form[0], {key: tensor.cpu() for key, tensor in form[1].items()})
        for name, layer in layers.items()
        if not getattr(layer, "stored_k_by_n", False)
        and holders[layer.weight] == 1
        and (form := layer.weight.as_compressed_tensors())
    }


def _is_rearranged_on_loading(model: Any, layer_names: Iterable[str]) -> bool:
    """Whether transformers would fail to load this model from a compressed-tensors checkpoint of ours.

    For such a checkpoint it rebuilds a few kinds of experts, and expects other tensors for them. And where it
    splits or permutes a layer's weight between the file and the model, it cannot do the same to the scales.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    patches = (MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {}) for module in model.modules())
    if any("compressed-tensors" in patch.get("quantization_methods", ()) for patch in patches):
        return True
    patterns = [
        pattern.replace("*", ".*")
        for conversion in get_model_conversion_mapping(model)
        if isinstance(conversion, WeightConverter)
        for pattern in conversion.target_patterns
    ]
    return any(re.search(pattern, f"{name}.weight") for name in layer_names for pattern in patterns)


def _compressed_tensors_config(model: Any, schemes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    base = f"{model.base_model_prefix}."

    def pattern_of(name: str, any_index: bool) -> str:
        """It also matches in a model that has another head or none, where the base's prefix may differ."""
        parts = name.removeprefix(base).split(".")
        body = r"\.".join(r"\d+" if any_index and part.isdigit() else re.escape(part) for part in parts)
        return f"re:({re.escape(base)})?{body}$"

    # One pattern serves a projection in all blocks of the model, if they all have the same scheme.
    kinds: dict[str, set[str]] = {}
    for name, _ in model.named_modules(remove_duplicate=False):
        kinds.setdefault(pattern_of(name, True), set()).add(repr(schemes.get(name)))
    groups: dict[str, dict[str, Any]] = {}
    for name, scheme in schemes.items():
        target = pattern_of(name, any_index=len(kinds[pattern_of(name, True)]) == 1)
        targets = groups.setdefault(repr(scheme), {"targets": [], **scheme})["targets"]
        if target not in targets:
            targets.append(target)

    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups.values())},
        "ignore": [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and name not in schemes
        ],
    }
