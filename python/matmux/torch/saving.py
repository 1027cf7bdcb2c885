"""Makes transformers' `save_pretrained` write a checkpoint that says how its weights are quantised.

Without a `quantization_config`, a reader would take the codes for values. The config is worked out when the
model is saved, since layers can be quantised or loaded at any time, and a layer does not know its model.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from matmux.torch.recipes import as_dict
from matmux.torch.standard_forms import standard_forms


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
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if _saves_copies(module)}
    rounded = {name: layer for name, layer in layers.items() if layer.rounded_weights()}
    config = getattr(model.config, "quantization_config", None)
    new_config: dict[str, Any] | None = None
    forms: dict[str, dict[str, Tensor]] = {}
    if config is not None:  # It describes the layers that were loaded quantised, and no others.
        as_they_are = {name for name, layer in rounded.items() if _keeps_source_form(name, layer, config)}
    else:
        # Whatever has a `down_proj` of its own is a stack of experts, be it ours or not.
        experts = {name: module for name, module in modules.items() if "down_proj" in module._parameters}
        as_they_are = set(experts) if all(map(_has_gpt_oss_form, experts.values())) else set()
        if as_they_are:
            new_config = {"quant_method": "mxfp4"}
        elif rounded:
            linears = {name: layer for name, layer in rounded.items() if name not in experts}
            new_config, forms = standard_forms(model, linears, experts)

    def rewrite(name: str, layer: Any, state: dict[str, Tensor], prefix: str, _metadata: object) -> None:
        """It follows each layer's own `state_dict`, so that a GPU holds only one layer's copies at a time."""
        keys = [key for key in state if key.startswith(prefix) and not key.endswith("bias")]
        own = {key.removeprefix(prefix): state.pop(key) for key in keys}
        if name in rounded and name not in as_they_are:
            own = forms.get(name) or {key: layer.wide_tensor(key) for key in layer.weight_names}
        state.update({prefix + key: tensor.cpu() for key, tensor in own.items()})

    with ExitStack() as stack:
        if as_they_are and config is not None:
            stack.enter_context(_marked_compressed(model))
        for layer, name in {layer: name for name, layer in layers.items()}.items():
            stack.enter_context(layer.register_state_dict_post_hook(functools.partial(rewrite, name)))
        if new_config is not None:
            model.config.quantization_config = new_config
            stack.callback(delattr, model.config, "quantization_config")
        yield


def _saves_copies(module: Any) -> bool:
    """Whether this is a layer of ours whose `state_dict` may not be its own memory."""
    if not hasattr(type(module), "quantized_weights"):
        return False
    return bool(module.quantized_weights()) or ("down_proj" in module.weight_names and module.stored_k_by_n)


def _has_gpt_oss_form(experts: Any) -> bool:
    return hasattr(type(experts), "has_gpt_oss_form") and all(
        map(experts.has_gpt_oss_form, experts.weight_names)
    )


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


def _keeps_source_form(name: str, layer: Any, config: Any) -> bool:
    if "weight" not in layer.weight_names:
        is_gpt_oss = "mxfp4" in str(as_dict(config).get("quant_method")).lower() and _has_gpt_oss_form(layer)
        return is_gpt_oss or layer.as_loaded.keys() == set(layer.weight_names)
    form = getattr(layer, "source_form", None)
    if form is not None and form.write(layer.weight.stored()) is None:
        raise ValueError(
            f"save_pretrained: {name} now holds {layer.weight.describe()}, which the model's "
            "quantization_config does not describe; delete model.config.quantization_config to have a new "
            "one written"
        )
    return form is not None
