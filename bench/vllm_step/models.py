"""The models, as configs for vLLM's dummy loader, and the weights that they are filled with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
}
_QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}


def _quantized(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}}
    return {"quantization_config": config | {"ignore": ["lm_head", "re:.*mlp.gate$"]}}


_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8 = _quantized(
    "float-quantized", _E4M3 | {"strategy": "channel"}, _E4M3 | {"strategy": "token", "dynamic": True}
)
_INT4 = _quantized(
    "pack-quantized",
    {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
    None,
)

CONFIGS: dict[str, dict[str, Any]] = {
    "bf16": _LLAMA_8B,
    "fp8": _LLAMA_8B | _FP8,
    "int4": _LLAMA_8B | _INT4,
    "moe-int4": _QWEN3_30B_A3B | _INT4,
}


@dataclass(frozen=True)
class Side:
    """One engine: a model, with or without the plug-in."""

    config: str
    uses_matmux: bool = False
    weights: str = ""  # MATMUX_WEIGHTS

    @property
    def name(self) -> str:
        return f"{self.weights or self.config}-{'matmux' if self.uses_matmux else 'stock'}"


# Each comparison: stock vLLM, and the plug-in.
COMPARISONS = {name: (Side(name), Side(name, True)) for name in CONFIGS}
COMPARISONS["lossless"] = (Side("bf16"), Side("bf16", True, "lossless"))
