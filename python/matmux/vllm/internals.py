"""What the plug-in knows of vLLM beyond its public base classes. Check this file against each new version.

Classes are matched by name, so that a module which moves breaks nothing, and a class which is renamed or new
is left to vLLM.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

from matmux.torch.recipes import Recipe, UnsupportedError

if TYPE_CHECKING:
    from matmux._native import Activation

# The formats whose loaders fill a layer with its checkpoint's own tensors.
LOAD_FORMATS = "auto hf safetensors fastsafetensors instanttensor mistral pt npcache runai_streamer dummy"

UNQUANTIZED_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "UnquantizedFusedMoEMethod")
# These pad their experts with zeros. Others may pad them with anything.
ZERO_PADDING_METHODS = ("GptOssMxfp4MoEMethod", "Mxfp4MoEMethod")
_SELF_DESCRIBING_METHODS = (
    *ZERO_PADDING_METHODS,
    "Fp8LinearMethod",
    "Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "ModelOptNvFp4FusedMoE",
    "CompressedTensorsW8A8Fp8",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW4A4Fp4",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
)
_PLAIN_MODELOPT_FORMATS = ("FormatScheme", "_DropInputScale", "_Fp8PbWoPartialBlock")

LINEAR_LAYERS = (
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "QKVParallelLinear",
    "RowParallelLinear",
)
# Routers and other small layers, whose weights models often read for themselves.
REPLICATED_LAYERS = ("ReplicatedLinear", "GateLinear")
EXPERT_LAYERS = ("RoutedExperts", "GptOssRoutedExperts")
# Attention and convolutions read these layers' weights, in the layout that vLLM's own kernels give them.
LAYERS_THAT_OTHERS_READ = ("kv_b_proj", "wo_a", "conv1d", "conv")

# What may be fused. In each `forward`, the first layer's result goes to the second and nowhere else.
# The MLPs: gate_up_proj to act_fn, and, in all but those of the last line, their input to gate_up_proj.
MLPS = (
    "LlamaMLP",
    "MistralMLP",
    "Qwen2MLP",
    "Qwen3MLP",
    "DeepseekV2MLP",
    "Glm4MoeMLP",
    "Gemma2MLP",
    "Gemma3MLP",
)
MLPS_THAT_REUSE_THEIR_INPUT = ("Qwen2MoeMLP", "Qwen3MoeMLP")
# The decoder layers: input_layernorm to self_attn, and post_attention_layernorm to the MLP or the experts.
DECODER_LAYERS = tuple(f"{name}DecoderLayer" for name in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mixtral"))
# The attention layers: their input to qkv_proj.
ATTENTIONS = tuple(f"{name}Attention" for name in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mixtral"))

_EXPERT_ACTIVATIONS: dict[str, Activation] = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
}


def class_name(instance: object) -> str:
    """Empty for a class that is not vLLM's own, such as another plug-in's."""
    kind = type(instance)
    return kind.__name__ if kind.__module__.startswith("vllm.") else ""


def runs_forward_of(module: object, classes: tuple[str, ...]) -> bool:
    forward = getattr(module, "forward", None)
    is_vllms = getattr(forward, "__module__", "").startswith("vllm.model_executor.models.")
    return is_vllms and getattr(forward, "__qualname__", "").removesuffix(".forward") in classes


def has_kernels_of_its_own(model: nn.Module) -> bool:
    """The models under `vllm.models` hand their layers' weights to kernels that were written for them."""
    return any(type(module).__module__.startswith("vllm.models.") for module in model.modules())


def method_of(layer: Any) -> Any:
    """What knows the layer's format. Under compressed-tensors, that is its scheme."""
    method = layer.quant_method
    return layer.scheme if class_name(method) == "CompressedTensorsLinearMethod" else method


def recipe_of(layer: Any) -> Recipe:
    """How a quantised layer's tensors are to be read."""
    method = method_of(layer)
    name = class_name(method)
    if getattr(method, "weight_block_size", None) not in (None, [128, 128], (128, 128)):
        raise UnsupportedError(f"have scales in blocks of {method.weight_block_size}")
    if name in _SELF_DESCRIBING_METHODS or (name == "CompressedTensorsW8A8Int8" and method.input_symmetric):
        return Recipe("fp8")
    if name == "CompressedTensorsW8A16Fp8":
        return Recipe("fp8", quantizes_input=False)
    if name == "ModelOptLinearMethod" and class_name(method.fmt) in _PLAIN_MODELOPT_FORMATS:
        if layer.weight.is_floating_point():
            return Recipe("modelopt", quantizes_input=method.spec.activation is not None)
        if hasattr(layer, "weight_scale_2") and not hasattr(layer, "_retain_weight_for_gather"):
            return Recipe("modelopt")
    if name in ("CompressedTensorsWNA16", "CompressedTensorsWNA16MoEMethod"):
        return _four_bits("compressed-tensors", method.num_bits, method.group_size)
    if name in ("AutoGPTQLinearMethod", "AutoGPTQMoEMethod"):
        return _four_bits("gptq_v2", method.quant_config.quant_type.size_bits, method.quant_config.group_size)
    if name in ("AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "AutoAWQMoEMethod"):
        return _four_bits("awq", method.quant_config.weight_bits, method.quant_config.group_size)
    raise UnsupportedError(f"use {type(method).__name__}")


def _four_bits(method: str, bits: int, group: int) -> Recipe:
    if bits != 4 or (group > 0 and group % 32):
        raise UnsupportedError(f"hold {bits}-bit integers in groups of {group}")
    return Recipe(method, bits, group if group > 0 else None)


def forget_stock_kernel(layer: nn.Module) -> None:
    """Otherwise the layer before this one might quantise its result for that kernel."""
    vars(layer).pop("_input_quant_key", None)
    vars(layer).pop("scheme", None)


def gated_activation_of(module: Any) -> Activation | None:
    if class_name(module) == "GeluAndMul":
        return "geglu_tanh" if module.approximate == "tanh" else "geglu"
    return "swiglu" if class_name(module) == "SiluAndMul" else None


def is_plain_rms_norm(module: Any) -> bool:
    return class_name(module) == "RMSNorm" and module.has_weight and module.variance_size_override is None


def expert_options(layer: Any) -> dict[str, Any]:
    """The keywords of `matmux.moe` that describe the activation."""
    parallel, activation = layer.moe_config.moe_parallel_config, layer.activation.value
    if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1 or parallel.enable_eplb:
        raise UnsupportedError("send tokens or weights between ranks")
    if layer.moe_config.is_lora_enabled:
        raise UnsupportedError("take LoRA adapters")
    if activation == "swigluoai":
        return {"activation": "swiglu_oai", "limit": 7.0, "interleaved": True}
    is_altered = layer.swiglu_alpha is not None or layer.swiglu_beta is not None
    if activation not in _EXPERT_ACTIVATIONS or is_altered or (layer.swiglu_limit and activation != "silu"):
        raise UnsupportedError(f"have a form of the activation {activation} that matmux lacks")
    return {"activation": _EXPERT_ACTIVATIONS[activation], "limit": layer.swiglu_limit or None}


def is_padded(experts: Any) -> bool:
    config = experts.moe_config
    unpadded = (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded)
    return bool((config.hidden_dim, config.intermediate_size_per_partition) != unpadded)


def offloads_weights(vllm_config: Any) -> bool:
    offload = vllm_config.offload_config
    return bool(offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0)
