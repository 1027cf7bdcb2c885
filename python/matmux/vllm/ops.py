"""The operators that vLLM's compiled graphs hold.

vLLM compiles each distinct piece of a model once, and keeps the result on disk under a key that ignores the
weights. So a graph must hold nothing that depends on their values, as a packed weight's form and size do. It
holds only a handle, from which the operator finds the layer when it runs.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from matmux.torch.ops import register

_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()


def new_handle(layer: nn.Module, device: torch.device) -> Tensor:
    """A tensor whose address stands for the layer. A number would become a constant of the graph."""
    handle = torch.zeros(1, dtype=torch.uint8, device=device)
    _layers[handle.data_ptr()] = layer
    return handle


def _linear(x: Tensor, handle: Tensor, _width: int, bias: Tensor | None) -> Any:
    layer = _layers[handle.data_ptr()]
    return layer.quant_method.multiply(layer, x, bias)


def _fake_linear(x: Tensor, _handle: Tensor, width: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


register("vllm_linear(Tensor x, Tensor handle, int width, Tensor? bias) -> Tensor", _linear, _fake_linear)


def _norm_linear(
    x: Tensor, handle: Tensor, _width: int, norm_weight: Tensor, epsilon: float, residual: Tensor | None
) -> list[Tensor]:
    layer = _layers[handle.data_ptr()]
    norm = {"norm_weight": norm_weight, "epsilon": epsilon, "norm_residual": residual}
    results = layer.quant_method.multiply(layer, x, layer.bias, **norm)
    return [results] if residual is None else list(results)


def _fake_norm_linear(
    x: Tensor, handle: Tensor, width: int, _norm_weight: Tensor, _epsilon: float, residual: Tensor | None
) -> list[Tensor]:
    return [_fake_linear(x, handle, width), *([] if residual is None else [residual.new_empty(x.shape)])]


register(
    "vllm_norm_linear(Tensor x, Tensor handle, int width, Tensor norm_weight, float epsilon, "
    "Tensor? residual) -> Tensor[]",
    _norm_linear,
    _fake_norm_linear,
)


def _experts(x: Tensor, handle: Tensor, ids: Tensor, weights: Tensor) -> Any:
    layer = _layers[handle.data_ptr()]
    return layer.quant_method.multiply(layer, x, ids, weights)


register(
    "vllm_experts(Tensor x, Tensor handle, Tensor ids, Tensor weights) -> Tensor",
    _experts,
    lambda x, *_: x.new_empty(x.shape),
)
