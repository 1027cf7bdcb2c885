"""Moves a model's activations and norms into the products beside them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.layernorm import RMSNorm

from matmux.torch.functional import rms_norm
from matmux.vllm import internals
from matmux.vllm.linear import FinishedProduct, Product


class FusedNorm(RMSNorm):
    """A residual add and RMSNorm, and the product that they alone feed, if there is one.

    Unlike vLLM's norm, this one quantises for that product, and lets it load its weight meanwhile.
    """

    product: Product | None
    batch_invariant: bool

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.product is None:
            return rms_norm(
                x,
                self.weight.data,
                epsilon=self.variance_epsilon,
                residual=residual,
                batch_invariant=self.batch_invariant,
            )
        results = torch.ops.matmux.vllm_norm_linear(
            x, self.product.handle, self.product.width, self.weight.data, self.variance_epsilon, residual
        )
        return FinishedProduct(results[0]) if residual is None else (FinishedProduct(results[0]), results[1])


def fuse_activations(model: nn.Module) -> int:
    """Returns how many it fused."""
    count = 0
    for mlp in list(model.modules()):
        if internals.runs_forward_of(mlp, (*internals.MLPS, *internals.MLPS_THAT_REUSE_THEIR_INPUT)):
            product, activation = _product_of(mlp.gate_up_proj), internals.gated_activation_of(mlp.act_fn)
            if product is not None and activation is not None:
                product.fuse_activation(activation)
                mlp.act_fn = nn.Identity()
                count += 1
    return count


def fuse_norms(model: nn.Module) -> int:
    """Returns how many it fused."""
    count = 0
    layer: Any
    mlp: Any
    for layer in model.modules():
        if not internals.runs_forward_of(layer, internals.DECODER_LAYERS):
            continue
        attention, mlp = layer.self_attn, getattr(layer, "mlp", None)
        is_known_attention = internals.runs_forward_of(attention, internals.ATTENTIONS)
        is_known_mlp = internals.runs_forward_of(mlp, internals.MLPS)
        count += _fuse(layer.input_layernorm, _product_of(attention.qkv_proj) if is_known_attention else None)
        count += _fuse(
            layer.post_attention_layernorm, _product_of(mlp.gate_up_proj) if is_known_mlp else None
        )
    return count


def _fuse(norm: Any, product: Product | None) -> bool:
    if not internals.is_plain_rms_norm(norm):
        return False
    # The module itself stays, since vLLM's loaders and its record for reloading refer to it.
    norm.__class__, norm.product = FusedNorm, product
    norm.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
    return True


def _product_of(layer: Any) -> Product | None:
    """Only of a layer that adds its own bias, and keeps its result on its own rank."""
    method = getattr(layer, "quant_method", None)
    return (
        method if isinstance(method, Product) and not (layer.skip_bias_add or layer.gather_output) else None
    )
