"""The quantisation methods that take over vLLM's linear layers and its output head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from matmux import _native
from matmux.packing import PackedWeight, pack
from matmux.torch.checkpoint import as_weight
from matmux.torch.ops import runs_directly
from matmux.torch.packed_weight import PackedTensor
from matmux.torch.recipes import UnsupportedError
from matmux.torch.scaled_weight import ScaledWeight
from matmux.vllm import internals, ops, weights


@dataclass
class FinishedProduct:
    """What a fused norm hands on: the result of the layer that it feeds, which only unwraps it."""

    result: Tensor
    ndim: int = 2  # vLLM flattens an input that has more.


class Product:
    """What the methods share. Without a `weight` of its own, a method reads the layer's in each call."""

    supports_pre_processed_weights = False

    def __init__(
        self, layer: Any, like: Tensor, description: str, weight: Tensor | PackedWeight | None, **options: Any
    ) -> None:
        self.handle = ops.new_handle(layer, like.device)
        self.description = description
        self.weight = weight
        self.width, self.depth = like.shape
        # Nothing writes a weight just before its product: even an update is followed by the embedding.
        self.options: dict[str, Any] = options | {
            "constant_weight": True,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }

    def fuse_activation(self, activation: _native.Activation) -> None:
        self.options["activation"] = activation
        self.width //= 2

    def replaced_parameters(self, layer: Any) -> list[str]:
        return [] if self.weight is None else [*weights.parameters_of(layer)]

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM also calls this once it has refilled the layer with new weights."""
        if self.replaced_parameters(layer):
            weights.refuse_update()

    def apply(self, layer: Any, x: Tensor | FinishedProduct, bias: Tensor | None = None) -> Any:
        if isinstance(x, FinishedProduct):
            return x.result
        if runs_directly(x):
            return self.multiply(layer, x, bias)
        return torch.ops.matmux.vllm_linear(x, self.handle, self.width, bias)

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None, **norm: Any) -> Any:
        weight = layer.weight.data if self.weight is None else self.weight
        return _native.linear(x, weight, bias, **self.options, **norm)


# Models ask whether a method is an unquantised one before they read its layer's weight.


class MatmuxLinearMethod(Product, UnquantizedLinearMethod):
    pass


class MatmuxHeadMethod(Product, UnquantizedEmbeddingMethod):
    pass


class MatmuxPackedMethod(Product, LinearMethodBase):
    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("matmux takes over layers that already have their weights")


def take_wide(layer: Any, dtype: torch.dtype, packs: bool) -> Product:
    weight = layer.weight.data
    if weight.dim() != 2 or weight.dtype != dtype:
        raise UnsupportedError(f"have a weight that is not a matrix of {dtype}")
    if packs and dtype == torch.bfloat16 and (packed := pack(weight, "lossless")).is_compressed:
        return MatmuxPackedMethod(layer, weight, "lossless", packed)
    is_head = isinstance(layer.quant_method, UnquantizedEmbeddingMethod)
    method = MatmuxHeadMethod if is_head else MatmuxLinearMethod
    return method(layer, weight, str(dtype).removeprefix("torch."), None)


def take_quantized(layer: Any, dtype: torch.dtype) -> Product:
    widths = getattr(layer, "output_partition_sizes", None) or [layer.num_embeddings_per_partition]
    recipe = internals.recipe_of(layer)
    weight = as_weight(weights.read_matrix(weights.parameters_of(layer), recipe, dtype, widths), dtype)
    if isinstance(weight, PackedTensor) and weight.input_order is None:
        return MatmuxPackedMethod(layer, weight, weight.describe(), weight.packed)
    if not isinstance(weight, ScaledWeight) or not weight.takes(dtype):
        raise UnsupportedError(f"have a weight that matmux does not multiply by {dtype}")
    return MatmuxPackedMethod(
        layer,
        weight,
        weight.describe(),
        weight.codes,
        weight_scale=weight.weight_scale,
        input_scale=weight.input_scale if weight.input_granularity == "tensor" else None,
        quantize_input=weight.input_granularity is not None,
    )
