"""The linear layers of PyTorch and other libraries, and how each becomes a `Linear`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from matmux.torch import checkpoint
from matmux.torch.layer import frozen
from matmux.torch.linear import Linear
from matmux.torch.ops import SCALE_BLOCK, block_count
from matmux.torch.recipes import Recipe, UnsupportedError, compressed_recipe, integer_recipe
from matmux.torch.scaled_weight import CODE_TYPES, encode

# Only known classes count, since another subclass of nn.Linear may compute something else.
_TRANSFORMERS_LAYERS = (
    "Conv1D",
    "FalconLinear",
    "FP8Linear",
    "FbgemmFp8Linear",
    "CompressedTensorsFP8Linear",
)

# The classes that keep a checkpoint's tensors as they are. Others repack them for their kernels.
_GPTQ_AND_AWQ = {
    r"auto_gptq\..*\.qlinear_(cuda|cuda_old|triton|tritonv2)\.QuantLinear": "gptq",
    r"gptqmodel\..*\.(Torch|TritonV2)(Quant)?Linear": "gptq",
    r"gptqmodel\..*\.AwqTorch(Quant)?Linear": "awq",
    r"awq\..*\.WQLinear_GEMM": "awq",
}

_GPTQMODEL_EXTRAS = ("adapter", "online_full_had", "online_partial_had")

ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")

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
    is_linear = type(module) in (nn.Linear, Linear) or _transformers_class(module) in _TRANSFORMERS_LAYERS
    return is_linear or "qweight" in tensors_of(module)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def own_layout_reason(package: str) -> str:
    return f"are laid out for {package}'s own kernels (matmux.torch.from_pretrained reads the files)"


def reason_to_leave_any(module: nn.Module, has_device_map: bool) -> str | None:
    """Why no kind of layer could take this one's place, in words that follow "these layers"."""
    if _is_offloaded(module, has_device_map):
        return "are offloaded"
    if module._forward_hooks or module._forward_pre_hooks or has_own_forward(module):
        return "have hooks"
    return None


def reason_to_leave(module: nn.Module, has_device_map: bool) -> str | None:
    """Why a known linear layer cannot be replaced."""
    if reason := reason_to_leave_any(module, has_device_map):
        return reason
    if isinstance(module, Linear):
        return None
    try:
        if _recipe_of(module) is not None:
            return (
                "have an adapter or a transform"
                if module._modules or any(getattr(module, name, None) for name in _GPTQMODEL_EXTRAS)
                else None
            )
    except UnsupportedError as unsupported:
        return str(unsupported)
    tensors = tensors_of(module)
    if "weight" not in tensors or type(tensors["weight"]) not in (Tensor, nn.Parameter):
        return "hold a weight that is no plain tensor"
    # A wide layer does not apply other tensors, but its model might, and they would leave the state_dict.
    extra = sorted({*tensors, *module._modules} - {"weight", "bias"})
    if extra and tensors["weight"].dtype not in CODE_TYPES:
        return f"also hold {', '.join(extra)}"
    return None


def replacement_for(
    old: nn.Module, name: str, dtype: torch.dtype, will_quantize: bool
) -> tuple[Linear, Callable[[], None]]:
    """A layer, and the function that gives it its weight. That cannot fail, and only it needs new memory.

    The layer shares what it can of `old`, which is not changed. `dtype` is the model's wide type.
    """
    tensors, prefix, recipe = tensors_of(old), f"{name}." if name else "", _recipe_of(old)
    if not checkpoint.is_packed(tensors, recipe):
        require_usable(tensors["weight"], f"{prefix}weight", will_quantize)
    if isinstance(old, Linear):
        return old, lambda: None

    def read() -> tuple[dict[str, Tensor], checkpoint.Stored]:
        parts = tensors_of(old)
        _normalize(old, parts, prefix)
        return parts, checkpoint.read_weight(parts, prefix, dtype, recipe=recipe)

    def fill() -> None:
        weight = checkpoint.as_weight(read()[1], dtype)
        layer.set_weight(
            nn.Parameter(weight.detach().t(), weight.requires_grad) if is_conv1d(old) else weight
        )

    tensors, stored = read()
    n, k = reversed(stored.shape) if is_conv1d(old) else stored.shape
    layer = Linear(k, n, False, "meta")
    layer.stored_k_by_n, layer.recipe = is_conv1d(old), recipe
    if checkpoint.is_quantized(tensors):
        layer.source_form = checkpoint.source_form_of(
            tensors, stored, recipe, old._non_persistent_buffers_set
        )
    take_over(layer, old, keeps_marks="qweight" not in tensors)
    if "bias" in tensors:
        layer.bias = frozen(tensors["bias"])
    return layer, fill


def require_usable(weight: Tensor, name: str, will_quantize: bool) -> None:
    if weight.dtype not in (*checkpoint.WIDE_TYPES, *CODE_TYPES):
        raise TypeError(
            f"convert: {name} must be FP8, int8, bfloat16, float16 or float32, but it is {weight.dtype}"
        )
    if weight.device.type not in (("cpu", "cuda") if will_quantize else ("cpu", "cuda", "meta")):
        raise ValueError(f"convert: {name} must be in a CPU's or GPU's memory, but it is on {weight.device}")


def take_over(
    layer: nn.Module, old: nn.Module, keeps_marks: bool = True, dropping: Iterable[str] = ()
) -> None:
    """Gives a layer the mode, the attributes and the placement hook of `old`."""
    layer.train(old.training)
    if keeps_marks:  # Models and libraries mark layers with attributes of their own.
        taken = {*dir(layer), *_TAKEN_OVER, *dropping}
        vars(layer).update({key: value for key, value in vars(old).items() if key not in taken})
    if (hook := getattr(old, "_hf_hook", None)) is not None:
        from accelerate.hooks import add_hook_to_module

        held = dict(layer._parameters)
        layer._parameters.update(dict.fromkeys(held))  # The hook would try to place them.
        add_hook_to_module(layer, hook)
        layer._parameters.update(held)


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


def has_own_forward(module: nn.Module) -> bool:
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


def _recipe_of(module: Any) -> Recipe | None:
    """Raises UnsupportedError."""
    if (scheme := getattr(module, "quantization_scheme", None)) is not None:
        if _status_of(module) not in ("compressed", "decompressed"):
            raise UnsupportedError("only simulate their quantisation")
        return compressed_recipe(scheme.model_dump())
    if "qweight" not in tensors_of(module):
        return None
    package = type(module).__module__.partition(".")[0]
    path = f"{type(module).__module__}.{type(module).__name__}"
    if not (
        method := next((_GPTQ_AND_AWQ[kind] for kind in _GPTQ_AND_AWQ if re.fullmatch(kind, path)), None)
    ):
        raise UnsupportedError(own_layout_reason(package))
    if method == "gptq" and package == "gptqmodel" and module.qzero_format() == 2:
        method = "gptq_v2"
    has_one_group = len(module.scales) == 1
    return integer_recipe(
        method, getattr(module, "w_bit", None) or module.bits, -1 if has_one_group else module.group_size
    )


def _normalize(old: Any, tensors: dict[str, Tensor], prefix: str) -> None:
    """Brings `tensors` into a checkpoint's form, with what only the layer's attributes say."""
    if (scheme := getattr(old, "quantization_scheme", None)) is not None and _status_of(
        old
    ) == "decompressed":
        return _compress_again(scheme, tensors)
    if "qweight" in tensors:  # GPTQModel keeps constants for its kernels beside the checkpoint's tensors.
        for name in [name for name in tensors if name.startswith("wf")]:
            del tensors[name]
    if "weight" not in tensors:
        return
    weight = tensors["weight"]
    block_size = getattr(old, "block_size", None) if weight.dtype in CODE_TYPES else None
    if block_size is not None and tuple(block_size) != (SCALE_BLOCK, SCALE_BLOCK):
        raise ValueError(
            f"convert: {prefix}block_size must be {SCALE_BLOCK} by {SCALE_BLOCK}, but it is "
            f"{tuple(block_size)}"
        )
    # This class's scales per channel are (1, N), which for a few shapes would be read as a row of blocks.
    has_row_of_scales = _transformers_class(old) == "CompressedTensorsFP8Linear"
    if has_row_of_scales and tensors["weight_scale"].shape == tuple(map(block_count, weight.shape)):
        tensors["weight_scale"] = tensors["weight_scale"].t()


def _compress_again(scheme: Any, tensors: dict[str, Tensor]) -> None:
    """The first forward pass has widened the weight. Dividing by its scales gives the same codes back."""
    weight, scale = tensors["weight"].detach().float(), tensors["weight_scale"].detach()
    if scheme.weights.num_bits == 8 and scheme.weights.group_size is None and scheme.input_activations:
        scale = scale.float().reshape(() if scale.numel() == 1 else scale.shape)
        tensors["weight"] = encode(weight, scale, scheme.weights.pytorch_dtype())
        return
    from compressed_tensors.compressors import BaseCompressor

    wide = {name: tensor.detach() for name, tensor in tensors.items()} | {"weight": weight}
    compressed = BaseCompressor.get_value_from_registry(scheme.format).compress(wide, scheme)
    del tensors["weight"]
    tensors.update({name: tensor for name, tensor in compressed.items() if name != "bias"})
