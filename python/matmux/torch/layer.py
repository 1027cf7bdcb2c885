"""What `Linear` and `Experts` share: parameters that may be quantised, and how those move and load."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from matmux.torch.checkpoint import WIDE_TYPES
from matmux.torch.packed_weight import LosslessWeight
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.saving import extend_save_pretrained
from matmux.torch.scaled_weight import ScaledWeight

Self = TypeVar("Self", bound="Layer")

# The fastest kernels need each row of a weight to start at a multiple of so many bytes.
_ROW_ALIGNMENT = 16
_ALIGNING_DEVICES = ("cuda",)


def frozen(tensor: Tensor) -> nn.Parameter:
    """`tensor` itself if it is a parameter already, so that it stays shared."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


def autocast(input: Tensor) -> Tensor:
    """`input` in the type that autocast would give it for `torch.nn.functional.linear`."""
    is_on = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type)
    return (
        input.to(torch.get_autocast_dtype(input.device.type))
        if is_on and input.dtype in WIDE_TYPES
        else input
    )


def has_aligned_rows(weight: Tensor) -> bool:
    steps = [stride for extent, stride in zip(weight.shape[:-1], weight.stride(), strict=False) if extent > 1]
    is_aligned = all(
        step * weight.itemsize % _ROW_ALIGNMENT == 0 for step in (*steps, weight.storage_offset())
    )
    return is_aligned and (weight.stride(-1) == 1 or weight.shape[-1] <= 1)


def with_aligned_rows(weight: Tensor) -> Tensor:
    """`weight`, or a copy with room after each row. Otherwise a GPU would make that copy in every call."""
    if weight.device.type not in _ALIGNING_DEVICES or has_aligned_rows(weight):
        return weight
    k = weight.shape[-1]
    roomy = weight.new_zeros((*weight.shape[:-1], k + -k % (_ROW_ALIGNMENT // weight.itemsize)))
    return roomy[..., :k].copy_(weight.detach())


def without_padding(weight: Tensor) -> Tensor:
    """Files take only tensors that fill their memory."""
    return weight if weight.is_contiguous() or weight.is_meta else weight.contiguous()


class Layer(nn.Module):
    weight_names: tuple[str, ...] = ("weight",)  # The parameters that are multiplied.
    batch_invariant = False
    is_tied = False  # Another kind of module holds the weight too, so its memory must stay as it is.

    def hold(self, name: str, weight: Tensor) -> None:
        """Makes `weight` the parameter `name`. A quantised one also freezes the others."""
        self.register_parameter(name, held := frozen(weight))
        if isinstance(held, QuantizedWeight):
            # Otherwise transformers would take the weight for one that has yet to be initialised.
            vars(held)["_is_hf_initialized"] = True
            for other, parameter in list(self.named_parameters(recurse=False)):
                if parameter.requires_grad:
                    self.register_parameter(other, frozen(parameter.detach()))
            extend_save_pretrained()
        self._lay_out()

    def _lay_out(self) -> None:
        """Called whenever a weight may have new memory. The parameters stay the same objects."""
        for weight in map(self._parameters.get, () if self.is_tied else self.weight_names):
            if isinstance(weight, ScaledWeight):
                weight.codes = with_aligned_rows(weight.codes)
            elif type(weight) is nn.Parameter:
                with torch.inference_mode(weight.is_inference()):
                    if (aligned := with_aligned_rows(weight)) is not weight:
                        weight.data = aligned

    def quantized_weights(self) -> dict[str, QuantizedWeight]:
        parameters: dict[str, Any] = self._parameters
        return {name: p for name, p in parameters.items() if isinstance(p, QuantizedWeight)}

    def rounded_weights(self) -> list[str]:
        """The names of the weights whose `state_dict` is not that of a wide one."""
        return [name for name, w in self.quantized_weights().items() if not isinstance(w, LosslessWeight)]

    def stored_layout(self, name: str, own: Tensor) -> Tensor:
        """Wide values of the parameter `name`, as a `state_dict` has them."""
        return own

    def wide_tensor(self, name: str) -> Tensor:
        """How a weight is saved if no config can describe it."""
        return self.stored_layout(name, getattr(self, name).detach().clone()).contiguous()

    def _reload(self, name: str, new: QuantizedWeight) -> None:
        """Gives a parameter a copy of `new`, in its own memory if that fits."""
        own: Tensor = getattr(self, name)
        if not own.is_meta:
            new = new.on_device(own.device)
        if not (isinstance(own, QuantizedWeight) and own.overwrite(new)):
            self.hold(name, new)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for weight in self.quantized_weights().values():
            weight.finish_writing()
            extend_save_pretrained()
        self._lay_out()

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and the like move a quantised weight, and cast only its logical type."""
        weights = self.quantized_weights()
        converted = {name: _applied(fn, weight) for name, weight in weights.items()}
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(cast(dict[str, nn.Parameter], weights))
        for name, new in converted.items():
            if type(new) is type(weights[name]) and new.is_meta == weights[name].is_meta:
                weights[name].data = new  # Layers that share the weight keep sharing it.
            else:
                self.hold(name, new)
        self._lay_out()
        return self


def _applied(fn: Callable[[Tensor], Tensor], weight: QuantizedWeight) -> Tensor:
    """`Module._apply` gives only a function, so what it does is found by trying it on an empty tensor."""
    target = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if target.dtype not in (*WIDE_TYPES, torch.float64):
        raise TypeError(f"a quantised weight shows its values in a wide type, not in {target.dtype}")
    if target.device != weight.device and not weight.is_meta:
        return weight.on_device(target.device).as_type(target.dtype)

    def unless_it_casts(tensor: Tensor) -> Tensor:  # `to_empty` and `share_memory` do not.
        result = fn(tensor) if fn(tensor.new_empty(0)).dtype == tensor.dtype else tensor
        # Packed memory holds offsets, which must never be garbage.
        return result.zero_() if tensor.is_meta else result

    result = weight.map_tensors(unless_it_casts)
    result.finish_writing()
    return result.as_type(target.dtype)
