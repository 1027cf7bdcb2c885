"""Compiles the kernels of a converted model's layers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from matmux.preparing import prepare_calls
from matmux.torch import expert_sources
from matmux.torch.experts import Experts
from matmux.torch.linear import Linear

_COMPILING_DEVICES = ("cuda",)


def prepare(model: nn.Module, *, most_rows: int = 16384, quiet: bool = False) -> int:
    """Compiles every kernel that the model's layers can need on their GPUs, for inputs of their own type.

    `convert` calls this, so it is for a model that was moved or cast afterwards. Returns how many different
    products there are.
    """
    devices = {p.device for p in model.parameters() if p.device.type in _COMPILING_DEVICES}
    return sum(
        prepare_calls(
            functools.partial(rehearse, model, device), device=device, most_rows=most_rows, quiet=quiet
        )
        for device in sorted(devices, key=str)
    )


@torch.no_grad()
def rehearse(model: nn.Module, device: torch.device, rows: int) -> None:
    """Runs each layer on `device` by itself. It calls the class's own `forward`, which no hook sees."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    layer: Any
    for layer in model.modules():
        is_linear = isinstance(layer, Linear) and layer.communicator is None  # Ranks would have to meet.
        is_ours = is_linear or isinstance(layer, Experts) or expert_sources.is_redirected(layer)
        if not is_ours or next(layer.parameters()).device != device:
            continue
        weight = layer.get_parameter("down_proj" if isinstance(layer, Experts) else "weight")
        zeros = functools.partial(torch.zeros, rows, device=device)
        if isinstance(layer, Experts):
            # The kernels read either type of ids and of weights, whatever they were compiled with.
            choices = zeros(_top_k(layer, parents.get(layer, layer)), dtype=torch.int64)
            Experts.forward(layer, zeros(weight.shape[1], dtype=weight.dtype), choices, choices.float())
        elif isinstance(layer, Linear):
            Linear.forward(layer, zeros(weight.shape[1], dtype=weight.dtype))
        else:
            for dtype in {weight.dtype, torch.float32}:  # Many routers widen their operands.
                expert_sources.router_product(layer, zeros(weight.shape[1], dtype=dtype))


def _top_k(experts: Experts, block: nn.Module) -> int:
    """transformers keeps it with the router, the block or the config, under one of several names."""
    holders = (*block.children(), block, getattr(experts, "config", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("top_k", "num_experts_per_tok"))
    return next((count for count in found if isinstance(count, int)), 1)
