"""Reads from a `quantization_config` what a layer's tensors do not say for themselves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from matmux.torch.codes import FP4_GROUPS, LEAST_GROUP
from matmux.torch.ops import SCALE_BLOCK

# The tensors of these methods describe themselves.
_PLAIN_METHODS = ("fp8", "fbgemm_fp8", "mxfp4")
_MODELOPT_ALGORITHMS = (
    "FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO W8A16 MIXED_PRECISION "
    "NVFP4 W4A16_NVFP4 W4A8_NVFP4_FP8 MXFP4 W4A16_MXFP4 W4A8_MXFP4_FP8"
)
_COMPRESSED_FORMATS = (
    "dense mixed-precision naive-quantized int-quantized float-quantized pack-quantized "
    "nvfp4-pack-quantized mxfp4-pack-quantized"
)


class UnsupportedError(ValueError):
    """Its message is in words that follow "these layers"."""


@dataclass(frozen=True)
class Recipe:
    """How one layer was quantised. None stands for what the tensors decide."""

    method: str
    bits: int | None = None
    group: int | None = None  # Of integers. A row with one scale has none.
    quantizes_input: bool | None = None


def recipe_for(config: Any, name: str) -> Recipe | None:
    """`config` is a `quantization_config`, as a dict or an object, or a model's config that holds one."""
    if config is None:
        return None
    try:
        return _recipe_for(as_dict(config), name)
    except UnsupportedError as reason:
        raise ValueError(f"matmux cannot run {name or 'this layer'}: such layers {reason}") from None


def as_dict(config: Any) -> Mapping[str, Any]:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise TypeError(
            f"config must be a quantization_config or its dict, but it is a {type(config).__name__}"
        )
    return as_dict(settings["quantization_config"]) if settings.get("quantization_config") else settings


def _word(value: Any) -> str:
    return str(getattr(value, "value", value)).lower()


def _recipe_for(config: Mapping[str, Any], name: str) -> Recipe | None:
    method = _word(config.get("quant_method"))
    if method == "none":  # The packers' own files, such as quantize_config.json, do not name their method.
        marks = {
            "desc_act": "gptq",
            "w_bit": "awq",
            "quantization": "modelopt",
            "config_groups": "compressed-tensors",
        }
        method = next((marks[key] for key in marks if key in config), "")
    if method == "gptq":
        return _gptq(config, name)
    if method == "awq":
        return _awq(config)
    if method == "compressed-tensors":
        return _compressed_tensors(config, name)
    if method == "modelopt":
        algorithm = _word(config.get("quantization", config).get("quant_algo")).upper()
        if algorithm not in _MODELOPT_ALGORITHMS.split():
            raise UnsupportedError(f"have ModelOpt's quant_algo {algorithm}")
        return Recipe(method, quantizes_input=False if algorithm == "W8A16" else None)
    if method not in _PLAIN_METHODS:
        raise UnsupportedError(
            f"have the quant_method {method!r}, and not gptq, awq, compressed-tensors, modelopt, "
            f"{', '.join(_PLAIN_METHODS)}"
        )
    _require_blocks(config.get("weight_block_size"))
    return Recipe(method)


def integer_recipe(method: str, bits: int, group: int | None, quantizes_input: bool = False) -> Recipe:
    if bits not in (4, 8) or (method == "awq" and bits != 4):
        raise UnsupportedError(f"hold {bits}-bit weights")
    if group is not None and group != -1 and (group < 1 or group % LEAST_GROUP):
        raise UnsupportedError(f"have groups of {group}, which is no multiple of {LEAST_GROUP}")
    return Recipe(method, bits, None if group == -1 else group, quantizes_input)


def _gptq(config: Mapping[str, Any], name: str) -> Recipe | None:
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), name):
            if pattern.startswith("-:"):
                return None
            config = {**config, **overrides}
            break
    version = _word(config.get("checkpoint_format") or config.get("format") or "gptq")
    if config.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f"have the checkpoint_format {version!r}, and not gptq or gptq_v2")
    if config.get("rotation") or config.get("adapter"):
        raise UnsupportedError("come with a rotation or an adapter")
    return integer_recipe(version, config.get("bits", 4), config.get("group_size", 128))


def _awq(config: Mapping[str, Any]) -> Recipe:
    version = _word(config.get("version") or config.get("format") or "gemm")
    if version != "gemm" or _word(config.get("backend")) == "llm-awq":
        raise UnsupportedError(f"have AWQ's version {version!r} from {config.get('backend', 'autoawq')}")
    bits, group = (
        config.get("bits", config.get("w_bit", 4)),
        config.get("group_size", config.get("q_group_size", 128)),
    )
    return integer_recipe("awq", bits, group)


def _compressed_tensors(config: Mapping[str, Any], name: str) -> Recipe | None:
    def rank(target: str) -> int | None:
        """A name takes precedence over a pattern, and that over the class."""
        if target.startswith("re:"):
            return 1 if re.match(target.removeprefix("re:"), name) else None
        return 0 if target == name else 2 if target == "Linear" else None

    transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
    if any(not _word(use["location"]).startswith("weight") for each in transforms for use in each["apply"]):
        raise UnsupportedError("have transforms that are applied at run time")
    if any(rank(target) is not None for target in config.get("ignore") or ()):
        return None
    schemes = list((config.get("config_groups") or {}).values())
    matches = [
        (place, number)
        for number, scheme in enumerate(schemes)
        for place in map(rank, scheme["targets"])
        if place is not None
    ]
    if not matches and (name or len(schemes) != 1):
        return None
    scheme = schemes[min(matches)[1] if matches else 0]
    return compressed_recipe({**scheme, "format": scheme.get("format") or config.get("format")})


def compressed_recipe(scheme: Mapping[str, Any]) -> Recipe:
    """From one of the `config_groups` of compressed-tensors."""
    weights, inputs = scheme.get("weights"), scheme.get("input_activations")
    if weights is None or scheme.get("output_activations") is not None:
        raise UnsupportedError("quantise their outputs or only their inputs")
    if _word(scheme.get("format") or "dense") not in _COMPRESSED_FORMATS.split():
        raise UnsupportedError(f"have the format {_word(scheme['format'])!r}")
    bits, kind = weights.get("num_bits", 8), _word(weights.get("type", "int"))
    group, is_symmetric = weights.get("group_size"), weights.get("symmetric", True)
    strategy = _word(weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group"))
    input_type = inputs and (inputs.get("num_bits", 8), _word(inputs.get("type", "int")))

    if bits == 8 and strategy in ("tensor", "channel", "block"):
        _require_blocks(weights.get("block_structure"))
        if inputs is not None and input_type != (8, kind):
            raise UnsupportedError("quantise their inputs to another type than their weights")
        if not is_symmetric or not (inputs or {}).get("symmetric", True):
            raise UnsupportedError("have zero points")
        return Recipe("compressed-tensors", 8, quantizes_input=inputs is not None)
    # The inputs of the rest stay in 16 bits, unless the kernels have the very product that is asked for.
    if kind == "int" and strategy in ("group", "channel"):
        return integer_recipe("compressed-tensors", bits, group, bits == 4 and input_type == (8, "float"))
    if (bits, kind) == (4, "float") and is_symmetric and group in FP4_GROUPS.values():
        return Recipe("compressed-tensors", 4, quantizes_input=False)
    raise UnsupportedError(f"hold {bits}-bit {kind} weights with a scale per {strategy}")


def _require_blocks(size: Any) -> None:
    if size is not None and list(size) != [SCALE_BLOCK, SCALE_BLOCK]:
        raise UnsupportedError(f"have blocks of {list(size)}")
