"""The experts and the routers of transformers' models, and how each comes to run on matmux."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from matmux import _native
from matmux.torch import checkpoint, sources
from matmux.torch.experts import Experts
from matmux.torch.functional import matmul
from matmux.torch.layer import autocast, frozen
from matmux.torch.ops import GATED, SCALE_BLOCK
from matmux.torch.recipes import UnsupportedError
from matmux.torch.saving import extend_save_pretrained

if TYPE_CHECKING:
    from matmux._native import Activation

# transformers gives these to each class that takes part in its registry of expert implementations. They are
# a promise that the class computes what those implementations do.
_PROTOCOL = ("has_gate", "has_bias", "is_transposed")
_UNGATED = ("relu", "gelu", "gelu_tanh", "silu")
_COMPANIONS = ("", "_bias", "_scale_inv", "_activation_scale")


def is_experts(module: nn.Module) -> bool:
    is_registered = all(name in vars(module) for name in _PROTOCOL) and "down_proj" in module._parameters
    return is_registered or isinstance(module, Experts) or type(module).__name__ == "Mxfp4GptOssExperts"


def reason_to_leave(module: Any, has_device_map: bool) -> str | None:
    """Why experts cannot be replaced, in words that follow "these layers"."""
    if type(module).__name__ == "Mxfp4GptOssExperts":
        return sources.own_layout_reason("Triton")
    if (reason := sources.reason_to_leave_any(module, has_device_map)) or isinstance(module, Experts):
        return reason
    if torch.version.hip is not None and module.down_proj.is_cuda:
        return "are experts, which matmux does not run on AMD's GPUs"
    tensors = sources.tensors_of(module)
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors.values()):
        return "hold a weight that is no plain tensor"
    if tuple(getattr(module, "block_size", None) or ()) not in ((), (SCALE_BLOCK, SCALE_BLOCK)):
        return f"have blocks of {module.block_size}"
    try:
        layer = empty_like(module)
    except UnsupportedError as unsupported:
        return str(unsupported)
    known = map("".join, itertools.product(layer.weight_names, _COMPANIONS))
    if extra := sorted({*module.state_dict(), *tensors} - {*known}):
        return f"also hold {', '.join(extra)}"
    try:
        for name in layer.weight_names:
            layer.read(name, parts_of(name, tensors), "", torch.float32)
    except ValueError as failure:
        return f"have scales that matmux cannot apply ({failure})"
    return None


def empty_like(module: Any) -> Experts:
    """A layer that computes what `module` does, once it has its weights. Raises UnsupportedError."""
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError("have a norm after each expert")
    activation, limit, is_interleaved = _activation_of(module)
    return Experts(activation, limit, stored_k_by_n=module.is_transposed, stored_interleaved=is_interleaved)


def replacement_for(
    old: nn.Module, name: str, dtype: torch.dtype, will_quantize: bool
) -> tuple[Experts, Callable[[], None]]:
    """As `sources.replacement_for`."""
    layer = old if isinstance(old, Experts) else empty_like(old)
    for weight in layer.weight_names:
        sources.require_usable(getattr(old, weight), f"{name}.{weight}", will_quantize)
    if layer is old:
        return layer, lambda: None
    extend_save_pretrained()
    sources.take_over(layer, old, dropping=("is_transposed", "is_concatenated"))

    def in_own_layout(key: str, stored: Tensor) -> Tensor:
        if not (layer.stored_k_by_n or layer.stored_interleaved):
            return stored
        return nn.Parameter(layer.own_layout(key, stored.detach()).contiguous(), stored.requires_grad)

    def fill() -> None:
        tensors = sources.tensors_of(old)
        for key in layer.weight_names:
            if (bias := tensors.get(f"{key}_bias")) is not None:
                layer.register_parameter(f"{key}_bias", frozen(in_own_layout(f"{key}_bias", bias)))
        for key in layer.weight_names:
            parts = parts_of(key, tensors)
            if len(parts) == 1:
                layer.hold(key, in_own_layout(key, parts[key]))
                continue
            layer.hold(key, checkpoint.as_weight(layer.read(key, parts, f"{name}.", dtype), dtype))
            layer.as_loaded[key] = {part: tensor.detach() for part, tensor in parts.items() if part != key}

    return layer, fill


def parts_of(name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        key: tensor for key, tensor in tensors.items() if key.startswith(name) and not key.endswith("_bias")
    }


def _activation_of(module: Any) -> tuple[Activation, float | None, bool]:
    """Models write their gates in many ways, so the module's is tried on numbers, and held against ours."""
    steps = 2.0 ** torch.arange(-3, 12, 0.5, device="cpu", dtype=torch.float32)
    pairs = torch.cartesian_prod(*[torch.cat([-steps, steps])] * 2)
    probe, identity = (
        torch.cat([pairs, pairs.roll(1, 0).flip(0)], 1),
        torch.eye(4, dtype=torch.float32, device="cpu"),
    )
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if any(
            True for part in module.children() for _ in itertools.chain(part.parameters(), part.buffers())
        ):
            raise UnsupportedError("have an activation with weights of its own")
        expected = module._apply_gate(probe.clone()) if module.has_gate else module.act_fn(probe.clone())

    numbers = {value for key, value in vars(module).items() if "limit" in key and type(value) in (int, float)}
    limits = [None, *sorted(number for number in numbers if number >= 0)]
    candidates: Any = (
        itertools.product(GATED, limits, (False, True))
        if module.has_gate
        else ((activation, None, False) for activation in _UNGATED)
    )
    for activation, limit, is_interleaved in candidates:
        found = _native.matmul(
            probe, identity, activation=activation, limit=limit, interleaved=is_interleaved
        )
        # The room for rounding grows with the up, which multiplies any error in the gate's activation.
        room = 1e-5 * (expected.abs() + probe.abs().amax(1, keepdim=True))
        if found.shape == expected.shape and ((found - expected).abs() <= room).all():
            return activation, limit, is_interleaved
    raise UnsupportedError("have an activation that matmux does not")


def is_router(module: nn.Module) -> bool:
    """Whether this is a router of transformers' that multiplies by its own weight, through `F.linear`."""
    weight, kind = module._parameters.get("weight"), type(module)
    return (
        kind.__module__.startswith("transformers.")
        and sources.ROUTER_CLASS.search(kind.__name__) is not None
        and type(weight) is nn.Parameter
        and weight.dim() == 2
        and "linear" in kind.forward.__code__.co_names
    )


def is_redirected(router: nn.Module) -> bool:
    return _redirection_of(router) is not None


def _redirection_of(router: nn.Module) -> functools.partial[Any] | None:
    forward = vars(router).get("_old_forward", vars(router).get("forward"))
    return forward if isinstance(forward, functools.partial) and forward.func is _route else None


def router_product(router: Any, input: Tensor) -> Tensor:
    """What a redirected router asks of matmux."""
    redirection = _redirection_of(router)
    with _ProductsOnMatmux(redirection is not None and redirection.args[1]):
        return nn.functional.linear(input, router.weight, router._parameters.get("bias"))


def redirect(router: nn.Module, batch_invariant: bool) -> None:
    """A router stays what it is, since models find their routers by class. Only its product moves."""
    name = "_old_forward" if "_old_forward" in vars(router) else "forward"  # Accelerate's hook calls that.
    setattr(router, name, functools.partial(_route, router, batch_invariant))


def _route(router: nn.Module, batch_invariant: bool, *args: Any, **kwargs: Any) -> Any:
    with _ProductsOnMatmux(batch_invariant):
        return type(router).forward(router, *args, **kwargs)


class _ProductsOnMatmux(TorchFunctionMode):
    def __init__(self, batch_invariant: bool) -> None:
        super().__init__()
        self.batch_invariant = batch_invariant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear:
            return func(*args, **(kwargs or {}))
        return self._linear(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        input = autocast(input)
        return matmul(input, weight.to(input.dtype).t(), bias=bias, batch_invariant=self.batch_invariant)
