"""The linear layers of PyTorch and other libraries, and how each becomes a `Linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from matmux.torch import checkpoint
from matmux.torch.linear import Linear, frozen
from matmux.torch.ops import SCALE_BLOCK, block_count
from matmux.torch.scaled_weight import CODE_TYPES, encode

# Only known classes count, since another subclass of nn.Linear may compute something else.
_TRANSFORMERS_LAYERS = (
    "Conv1D",
    "FalconLinear",
    "FP8Linear",
    "FbgemmFp8Linear",
    "CompressedTensorsFP8Linear",
)

# Attributes with which accelerate and compressed-tensors take over a layer's forward pass.
_TAKEN_OVER = (
    "forward",
    "_old_forward",
    "_hf_hook",
    "_original_forward_func",
    "is_staged",
    "quantization_scheme",
    "quantization_status",
)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is the linear layer of GPT-2 and its kin, whose weight is (K, N)."""
    return _transformers_class(module) == "Conv1D"


def is_known_layer(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Linear) or _transformers_class(module) in _TRANSFORMERS_LAYERS


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def reason_to_leave(module: nn.Module, has_device_map: bool) -> str | None:
    """Why a known layer cannot be replaced, in words that follow "these layers"."""
    if _is_offloaded(module, has_device_map):
        return "are offloaded"
    if module._forward_hooks or module._forward_pre_hooks or _has_own_forward(module):
        return "have hooks"
    if isinstance(module, Linear):
        return None
    if (scheme := getattr(module, "quantization_scheme", None)) is not None:
        return _unsupported_part(scheme, _status_of(module))
    tensors = tensors_of(module)
    if "weight" not in tensors or type(tensors["weight"]) not in (Tensor, nn.Parameter):
        return "hold a weight that is no plain tensor"
    # A wide layer does not apply other tensors, but its model might, and they would leave the state_dict.
    extra = sorted({*tensors, *module._modules} - {"weight", "bias"})
    if extra and tensors["weight"].dtype not in CODE_TYPES:
        return f"also hold {', '.join(extra)}"
    return None


def replacement_for(old: nn.Module, name: str, dtype: torch.dtype, will_quantize: bool) -> Linear:
    """A layer that shares the memory of `old`, which is not changed. `dtype` is the model's wide type."""
    tensors, prefix = tensors_of(old), f"{name}." if name else ""
    weight = tensors["weight"]
    if weight.dtype not in (*checkpoint.WIDE_TYPES, *CODE_TYPES):
        raise TypeError(
            f"convert: {prefix}weight must be FP8, int8, bfloat16, float16 or float32, but it is "
            f"{weight.dtype}"
        )
    if weight.device.type not in (("cpu", "cuda") if will_quantize else ("cpu", "cuda", "meta")):
        raise ValueError(
            f"convert: {prefix}weight must be in a CPU's or GPU's memory, but it is on {weight.device}"
        )
    if isinstance(old, Linear):
        return old

    _normalize(old, tensors, prefix)
    weight = checkpoint.read_weight(tensors, prefix, dtype)
    if is_conv1d(old):
        weight = nn.Parameter(weight.detach().t(), weight.requires_grad)
    layer = Linear(weight.shape[1], weight.shape[0], False, "meta")
    layer.train(old.training)
    layer.stored_k_by_n = is_conv1d(old)
    if checkpoint.is_quantized(tensors):
        layer.source_form = checkpoint.SourceForm.of(tensors, old._non_persistent_buffers_set)
    # Models and libraries mark layers with attributes of their own.
    taken = {*vars(layer), *_TAKEN_OVER}
    vars(layer).update({key: value for key, value in vars(old).items() if key not in taken})

    if (hook := getattr(old, "_hf_hook", None)) is not None:
        from accelerate.hooks import add_hook_to_module

        layer.register_parameter(
            "weight", None
        )  # The hook would try to place it, and it is in place already.
        add_hook_to_module(layer, hook)
    if "bias" in tensors:
        layer.bias = frozen(tensors["bias"])
    layer.set_weight(weight)
    return layer


def drop_idle_decompression(model: nn.Module) -> None:
    """compressed-tensors widens its layers in a hook on the model, which would stop torch.compile."""
    for owner in model.modules():
        hook = vars(owner).get("ct_decompress_hook")
        if hook is not None and not any(_status_of(module) == "compressed" for module in owner.modules()):
            hook.remove()
            del owner.ct_decompress_hook


def _transformers_class(module: nn.Module) -> str:
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def _is_offloaded(module: nn.Module, has_device_map: bool) -> bool:
    """Accelerate leaves meta tensors behind. compressed-tensors makes `_parameters` a cache."""
    cache: Any = module._parameters
    if hasattr(cache, "onload_device"):
        return bool(cache.onload_device != cache.offload_device)
    return has_device_map and any(tensor.is_meta for tensor in tensors_of(module).values())


def _has_own_forward(module: nn.Module) -> bool:
    """Wrappers that only place the inputs do not count, nor does the quantisation that we take over."""
    names = ("_original_forward_func", "_old_forward", "forward")
    forward = next((vars(module)[name] for name in names if name in vars(module)), None)
    function = getattr(forward, "__func__", forward)
    if function is None or function is type(module).forward:
        return False
    defined_in: str = getattr(function, "__globals__", {}).get("__name__", "")
    return not defined_in.startswith("compressed_tensors.quantization")


def _status_of(module: nn.Module) -> str | None:
    """How far compressed-tensors has taken the layer."""
    return getattr(getattr(module, "quantization_status", None), "value", None)


def _unsupported_part(scheme: Any, status: str | None) -> str | None:
    """What matmux cannot run of a compressed-tensors scheme."""
    weights, inputs = scheme.weights, scheme.input_activations
    if status not in ("compressed", "decompressed"):
        return "only simulate their quantisation"
    if weights is None or scheme.output_activations is not None:
        return "quantise their outputs or only their inputs"
    if weights.num_bits != 8 or weights.strategy not in ("tensor", "channel", "block"):
        return f"hold {weights.num_bits}-bit weights with a scale per {weights.strategy}"
    if weights.strategy == "block" and list(weights.block_structure) != [SCALE_BLOCK, SCALE_BLOCK]:
        return f"have a block_structure of {weights.block_structure}"
    if inputs is None or (inputs.num_bits, inputs.type) != (8, weights.type):
        return "do not quantise their inputs to the type of their weights"
    return None if weights.symmetric and inputs.symmetric else "have zero points"


def _normalize(old: Any, tensors: dict[str, Tensor], prefix: str) -> None:
    """Brings `tensors` into a checkpoint's form, with what only the layer's attributes say."""
    weight = tensors["weight"]
    block_size = getattr(old, "block_size", None) if weight.dtype in CODE_TYPES else None
    if block_size is not None and tuple(block_size) != (SCALE_BLOCK, SCALE_BLOCK):
        raise ValueError(
            f"convert: {prefix}block_size must be {SCALE_BLOCK} by {SCALE_BLOCK}, but it is "
            f"{tuple(block_size)}"
        )
    if _transformers_class(old) == "CompressedTensorsFP8Linear":
        # Its scales per channel are (1, N), which for a few shapes would be read as a row of blocks.
        if tensors["weight_scale"].shape == tuple(map(block_count, weight.shape)):
            tensors["weight_scale"] = tensors["weight_scale"].t()
    elif _status_of(old) == "decompressed":
        # The first forward pass has widened the weight. Dividing by its scales gives the same codes back.
        scale = tensors["weight_scale"].detach().float()
        code_type = old.quantization_scheme.weights.pytorch_dtype()
        tensors["weight"] = encode(
            weight.detach(), scale.reshape(()) if scale.numel() == 1 else scale, code_type
        )
