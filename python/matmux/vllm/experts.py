"""The quantisation method that takes over vLLM's routed experts. vLLM still routes, and sums over ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from matmux import _native
from matmux.packing import pack
from matmux.torch.ops import runs_directly
from matmux.torch.packed_weight import FourBitWeight
from matmux.torch.recipes import UnsupportedError
from matmux.vllm import internals, ops, weights

# The prefix of each projection's parameters, and its name in `matmux.moe`.
_PROJECTIONS = {"w13_": "gate_up", "w2_": "down"}


class MatmuxExpertsMethod(FusedMoEMethodBase):
    """Without `stacks` of its own, it reads the layer's weights in each call."""

    def __init__(
        self, layer: Any, device: torch.device, description: str, stacks: list[Any] | None, **options: Any
    ) -> None:
        super().__init__(layer.moe_config)
        self.handle = ops.new_handle(layer, device)
        self.description = f"experts in {description}"
        self.stacks = stacks
        self.options: dict[str, Any] = options | {
            "constant_b": True,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("matmux takes over layers that already have their weights")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def replaced_parameters(self, layer: Any) -> list[str]:
        prefixes = () if self.stacks is None else _PROJECTIONS
        return [prefix + name for prefix in prefixes for name in weights.parameters_of(layer, prefix)]

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM also calls this once it has refilled the layer with new weights."""
        if self.replaced_parameters(layer):
            weights.refuse_update()

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: Any) -> Any:
        """vLLM runs any shared experts itself."""
        if layer.apply_router_weight_on_input:  # There is then one expert for each token.
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if layer.expert_map is not None:  # The experts of other ranks become -1.
            topk_ids = layer.expert_map[topk_ids]
        if runs_directly(x):
            return self.multiply(layer, x, topk_ids, topk_weights)
        return torch.ops.matmux.vllm_experts(x, self.handle, topk_ids, topk_weights)

    def multiply(self, layer: Any, x: Tensor, ids: Tensor, routing_weights: Tensor) -> Any:
        gate_up, down = self.stacks or (layer.w13_weight, layer.w2_weight)
        options = self.options
        if layer.moe_config.has_bias:
            options = options | {"gate_up_bias": layer.w13_bias, "down_bias": layer.w2_bias}
        return _native.moe(x, gate_up, down, ids, routing_weights, **options)


def take_experts(layer: Any, dtype: torch.dtype, packs: bool) -> MatmuxExpertsMethod:
    options, stock = internals.expert_options(layer), internals.class_name(layer.quant_method)
    is_padded = internals.is_padded(layer)
    if is_padded and stock not in internals.ZERO_PADDING_METHODS:
        raise UnsupportedError("are padded for one of vLLM's kernels")
    tensors = [weights.parameters_of(layer, prefix) for prefix in _PROJECTIONS]
    device = next(iter(tensors[0].values())).device

    if stock in internals.UNQUANTIZED_METHODS:
        if packs and dtype == torch.bfloat16:
            stacks = [pack(part["weight"], "lossless") for part in tensors]
            return MatmuxExpertsMethod(layer, device, "lossless", stacks, **options)
        return MatmuxExpertsMethod(layer, device, str(dtype).removeprefix("torch."), None, **options)

    recipe, config = internals.recipe_of(layer), layer.moe_config
    widths = ([config.intermediate_size_per_partition] * config.w13_num_shards, [config.hidden_dim])
    if "weight" in tensors[0] and tensors[0]["weight"].is_floating_point():
        for name, part, part_widths in zip(_PROJECTIONS.values(), tensors, widths, strict=True):
            options[f"{name}_scale"] = weights.read_expert_scales(part, part_widths)
        return MatmuxExpertsMethod(layer, device, "FP8", [part["weight"] for part in tensors], **options)

    packed = []
    for part, part_widths in zip(tensors, widths, strict=True):
        codes = weights.read_expert_codes(part, recipe, dtype, part_widths)
        packed.append(
            FourBitWeight.of(weights.with_usual_scales_in_padding(codes) if is_padded else codes, dtype)
        )
    return MatmuxExpertsMethod(layer, device, packed[0].describe(), [w.packed for w in packed], **options)
