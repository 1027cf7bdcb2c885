"""The plug-in's one hook: model loaders that extend vLLM's own, through `register_model_loader`."""

from __future__ import annotations

import hashlib
import logging
from typing import Any

import torch
from torch import nn
from vllm.config import LoadConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor import model_loader

import matmux
from matmux.vllm import internals
from matmux.vllm.preparation import prepare
from matmux.vllm.takeover import Takeover, packs_losslessly, take_over

# vLLM shows only the loggers under its own name.
_logger = init_logger("vllm.plugins.matmux")


def register_loaders() -> None:
    packs_losslessly()  # A mistake in the variable should stop vLLM before it loads anything.
    # Otherwise it would warn, for each format, that a loader is being replaced.
    registry_log = logging.getLogger(model_loader.__name__)
    was_disabled, registry_log.disabled = registry_log.disabled, True
    try:
        for load_format in internals.LOAD_FORMATS.split():
            stock = type(model_loader.get_model_loader(LoadConfig(load_format=load_format)))
            if not issubclass(stock, _TakingLoader):
                extended = type(f"Matmux{stock.__name__}", (_TakingLoader, stock), {})
                model_loader.register_model_loader(load_format)(extended)
    finally:
        registry_log.disabled = was_disabled


class _TakingLoader(model_loader.BaseModelLoader):
    """vLLM's `load_model` builds a model, calls `load_weights`, and then prepares each layer's kernel."""

    _loading_for: Any = None  # The engine's config, while `load_model` runs.
    _takeover: Takeover

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        # vLLM's compile cache is keyed by this dict, of which parts of a model take shallow copies.
        cache_key = vllm_config.additional_config.setdefault("matmux", [])
        self._loading_for = vllm_config
        try:
            model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        finally:
            self._loading_for = None
        takeover = self._takeover
        del self._takeover  # vLLM may keep the loader for longer than the model.
        cache_key.append(_digest(takeover))
        is_quiet = get_tensor_model_parallel_rank() > 0
        if not is_quiet:
            _logger.info("%s", takeover.summary())
        most_rows = vllm_config.scheduler_config.max_num_batched_tokens
        prepare(model, takeover.taken.values(), model_config.dtype, most_rows, is_quiet)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        if self._loading_for is None:
            return
        with torch.no_grad():
            if self.load_config.load_format == "dummy":
                _make_scales_positive(model)
            self._takeover = take_over(model, self._loading_for, model_config)


def _digest(takeover: Takeover) -> str:
    """Of all that shapes the compiled graph."""
    facts = (matmux.__version__, [*takeover.taken], takeover.fused_activations, takeover.fused_norms)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _make_scales_positive(model: nn.Module) -> None:
    """Dummy weights have scales of either sign and of any size, which no checkpoint has."""
    for name, parameter in model.named_parameters():
        is_scale = "scale" in name.rpartition(".")[2]
        if is_scale and parameter.dtype in (torch.uint8, torch.float8_e8m0fnu):
            parameter.data.view(torch.uint8).fill_(120)
        elif is_scale and parameter.is_floating_point():
            parameter.data.copy_(parameter.data.float().abs().clamp(min=1e-4))
