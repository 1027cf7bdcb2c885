"""Compiles every kernel that the layers can need, so that no request waits for one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import RowParallelLinear

from matmux.preparing import prepare_calls
from matmux.vllm.experts import MatmuxExpertsMethod
from matmux.vllm.fusions import FusedNorm

# Beyond this, only powers of two are prepared, since the choice of kernel has long since settled.
_MOST_ROWS_PLANNED = 16384


def prepare(
    model: nn.Module, layers: Collection[Any], dtype: torch.dtype, most_rows: int, quiet: bool
) -> None:
    if not layers:
        return
    device = next(iter(layers)).quant_method.handle.device

    @torch.no_grad()
    def run_each_layer(rows: int) -> None:
        def zeros(width: int, dtype: torch.dtype = dtype) -> torch.Tensor:
            return torch.zeros(rows, width, dtype=dtype, device=device)

        for layer in layers:
            method = layer.quant_method
            if isinstance(method, MatmuxExpertsMethod):
                routing = zeros(layer.top_k, torch.int32), zeros(layer.top_k, torch.float32)
                method.multiply(layer, zeros(layer.moe_config.hidden_dim), *routing)
            else:
                method.multiply(layer, zeros(method.depth), _bias_of(layer))
        for norm in model.modules():
            if isinstance(norm, FusedNorm):
                norm(zeros(norm.hidden_size))
                norm(zeros(norm.hidden_size), zeros(norm.hidden_size))

    prepare_calls(run_each_layer, device=device, most_rows=min(most_rows, _MOST_ROWS_PLANNED), quiet=quiet)


def _bias_of(layer: Any) -> Any:
    """The one that the layer gives its product. Where ranks add up their results, only the first has one."""
    is_later_rank = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    return None if is_later_rank or getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)
