"""Decides which of a loaded model's layers matmux serves, and takes them over."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.platforms import current_platform

from matmux.torch.recipes import UnsupportedError
from matmux.vllm import experts, fusions, internals, linear, weights


def packs_losslessly() -> bool:
    value = os.environ.get("MATMUX_WEIGHTS", "")
    if value not in ("", "lossless"):
        raise ValueError(f"MATMUX_WEIGHTS must be lossless or empty, but it is {value!r}")
    return value == "lossless"


@dataclass
class Takeover:
    """What became of each layer, by its name."""

    taken: dict[str, Any] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # The reasons.
    fused_activations: int = 0
    fused_norms: int = 0

    def summary(self) -> str:
        formats = Counter(layer.quant_method.description for layer in self.taken.values())
        text = f"matmux serves {len(self.taken)} of {len(self.taken) + len(self.left)} layers"
        if formats:
            text += f" ({', '.join(f'{count} x {form}' for form, count in formats.items())})"
            text += f", with {self.fused_activations} activations and {self.fused_norms} norms fused"
        for reason, count in Counter(self.left.values()).items():
            example = next(name for name in self.left if self.left[name] == reason)
            text += f". vLLM keeps {count}, such as {example}, which {reason}"
        return text + "."


def take_over(model: nn.Module, vllm_config: Any, model_config: Any) -> Takeover:
    """Call this once the weights are loaded, and before vLLM rearranges them for its own kernels."""
    policy = _Policy(model, vllm_config, model_config)
    outcome = Takeover()
    for name, layer in _candidates(model).items():
        try:
            method = policy.method_for(name, layer)
        except UnsupportedError as reason:
            outcome.left[name] = str(reason)
            continue
        del layer.quant_method  # It may be a submodule, whose place only another could take.
        layer.quant_method = method
        internals.forget_stock_kernel(layer)
        weights.release(layer, method.replaced_parameters(layer))
        outcome.taken[name] = layer

    # An adapter adds to a product's result, so nothing may be applied to that result first.
    if outcome.taken and policy.may_rearrange and vllm_config.lora_config is None:
        outcome.fused_activations = fusions.fuse_activations(model)
        # With several ranks, vLLM fuses its norms into its all-reduce.
        if vllm_config.parallel_config.tensor_parallel_size == 1:
            outcome.fused_norms = fusions.fuse_norms(model)
    return outcome


def _candidates(model: nn.Module) -> dict[str, Any]:
    """A model that has logits but no head multiplies by its embedding table."""
    has_logits, has_head = (
        any(isinstance(module, kind) for module in model.modules())
        for kind in (LogitsProcessor, ParallelLMHead)
    )
    kinds = (
        LinearBase,
        RoutedExperts,
        VocabParallelEmbedding if has_logits and not has_head else ParallelLMHead,
    )
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


class _Policy:
    def __init__(self, model: nn.Module, vllm_config: Any, model_config: Any) -> None:
        self.dtype: torch.dtype = model_config.dtype
        self.packs = packs_losslessly()
        self.is_offloaded = internals.offloads_weights(vllm_config)
        # Draft models build fused weights from their layers', and read the main model's head.
        is_draft = model_config is not vllm_config.model_config
        self.may_rearrange = not (is_draft or internals.has_kernels_of_its_own(model))
        self.head_is_read = (
            vllm_config.speculative_config is not None or model_config.head_dtype != self.dtype
        )
        self.owners = Counter(id(own) for layer in model.modules() for own in layer.parameters(recurse=False))

    def method_for(self, name: str, layer: Any) -> Any:
        kind = internals.class_name(layer)
        self._require_served(name, kind, layer)
        if isinstance(layer, RoutedExperts):
            if not self.may_rearrange:
                raise UnsupportedError("belong to a model that reads their weights itself")
            return experts.take_experts(layer, self.dtype, self.packs)

        is_shared = any(self.owners[id(parameter)] > 1 for parameter in layer.parameters(recurse=False))
        is_head = isinstance(layer, VocabParallelEmbedding)
        is_read = is_shared or (is_head and (self.head_is_read or kind != "ParallelLMHead"))
        may_replace = self.may_rearrange and not is_read
        if internals.class_name(layer.quant_method) in internals.UNQUANTIZED_METHODS:
            is_small = kind in internals.REPLICATED_LAYERS
            return linear.take_wide(layer, self.dtype, self.packs and may_replace and not is_small)
        if not may_replace or kind == "GateLinear":
            raise UnsupportedError("have quantised weights that the model reads itself")
        return linear.take_quantized(layer, self.dtype)

    def _require_served(self, name: str, kind: str, layer: Any) -> None:
        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            raise UnsupportedError("are neither on an NVIDIA GPU nor on the CPU")
        places = {parameter.device.type for parameter in layer.parameters()}
        if self.is_offloaded or places != {current_platform.device_type}:
            raise UnsupportedError("may not have their weights on the device")
        heads = ("ParallelLMHead", "VocabParallelEmbedding")
        if kind not in (
            *internals.LINEAR_LAYERS,
            *internals.REPLICATED_LAYERS,
            *internals.EXPERT_LAYERS,
            *heads,
        ):
            raise UnsupportedError(f"are of the class {type(layer).__name__}")
        if name.rpartition(".")[2] in internals.LAYERS_THAT_OTHERS_READ:
            raise UnsupportedError("have weights that other layers read")
