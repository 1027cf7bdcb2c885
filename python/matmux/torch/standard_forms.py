"""Describes a model's quantised layers in the terms of compressed-tensors, for readers without matmux."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from matmux.torch.codes import Codes
from matmux.torch.packed_weight import compressed_form

# A layer's scheme, and its tensors. All layers' are held at once, so they are on the CPU.
Form = tuple[dict[str, Any], dict[str, Tensor]]


def standard_forms(
    model: Any, linears: dict[str, Any], experts: dict[str, Any]
) -> tuple[dict[str, Any] | None, dict[str, dict[str, Tensor]]]:
    """A `quantization_config`, and the tensors of each layer that a reader can load with it.

    It cannot if the layer was no `nn.Linear`, or if its weight is tied. `experts` are all that the model has.
    """
    if _is_rearranged_on_loading(model, linears):
        return None, {}
    holders = Counter(layer.weight for layer in linears.values())
    dense = {
        name: _on_cpu(form)
        for name, layer in linears.items()
        if not getattr(layer, "stored_k_by_n", False)
        and holders[layer.weight] == 1
        and (form := layer.weight.as_compressed_tensors())
    }
    routed = _expert_forms(model, experts)
    if not routed and any(expert_projections(model, name) for name in experts):
        # transformers reads wide experts as if they had the dense layers' scheme, which works only for FP8.
        dense = {name: form for name, form in dense.items() if form[0]["format"] == "float-quantized"}
    if not dense and not routed:
        return None, {}
    config = _config(
        model, *({name: scheme for name, (scheme, _) in forms.items()} for forms in (dense, routed))
    )
    return config, {name: tensors for name, (_, tensors) in (dense | routed).items()}


def expert_projections(model: Any, name: str) -> dict[str, list[str]]:
    """For each stacked weight of the experts `name`, what checkpoints call the layers that make it up."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    found = {}
    for conversion in get_model_conversion_mapping(model):
        steps = [type(step).__name__ for step in getattr(conversion, "operations", ())]
        if steps not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            continue
        module, _, weight = conversion.target_patterns[0].rstrip("$").rpartition(".")
        parts = [re.search(r"\*\.(\w+)\.weight\$?$", pattern) for pattern in conversion.source_patterns]
        if name.endswith(module) and all(parts):
            found[weight] = [part[1] for part in parts if part]
    return found


def _on_cpu(form: Form) -> Form:
    return form[0], {key: tensor.to("cpu", copy=True) for key, tensor in form[1].items()}


def _expert_forms(model: Any, experts: dict[str, Any]) -> dict[str, Form]:
    """Readers take one scheme for all experts, with a linear layer for each projection of each."""
    forms: dict[str, Form] = {}
    common = None
    for name, layer in experts.items():
        projections = expert_projections(model, name)
        tensors: dict[str, Tensor] = {}
        if not hasattr(layer, "pieces") or layer.down_proj_bias is not None:
            return {}
        depth = math.gcd(*(getattr(layer, key).shape[-1] for key in layer.weight_names))
        for key in layer.weight_names:
            if key not in projections or key not in layer.rounded_weights():
                return {}
            for expert, pieces in enumerate(layer.pieces(key)):
                for projection, piece in zip(projections[key], pieces, strict=True):
                    form = (
                        compressed_form(piece, depth)
                        if isinstance(piece, Codes)
                        else piece is not None and piece.as_compressed_tensors()
                    )
                    if not form or form[0] != (common := common or form[0]) or not _is_read_right(form[0]):
                        return {}
                    tensors |= {f"{expert}.{projection}.{part}": t for part, t in _on_cpu(form)[1].items()}
        forms[name] = (common or {}, tensors)
    return forms


def _is_read_right(scheme: dict[str, Any]) -> bool:
    """transformers widens experts as it loads them, and misses zero points, global scales and blocks."""
    weights = scheme["weights"]
    return weights["symmetric"] and weights["strategy"] not in ("tensor_group", "block")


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


def _config(
    model: Any, schemes: dict[str, dict[str, Any]], of_experts: dict[str, dict[str, Any]]
) -> dict[str, Any]:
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
    if of_experts:  # transformers takes the first group that mentions experts for theirs.
        endings = sorted({name.rpartition(".")[2] for name in of_experts})
        targets = [rf"re:.*\.{ending}\.\d+\.\w+$" for ending in endings]
        groups["experts"] = {"targets": targets, **next(iter(of_experts.values()))}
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
