"""A linear layer for inference, with a weight that is wide (16 or 32 bits) or quantised."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from matmux import _native
from matmux.torch import checkpoint
from matmux.torch.functional import matmul
from matmux.torch.ops import runs_directly
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.saving import extend_save_pretrained
from matmux.torch.scaled_weight import CODE_TYPES, SCHEMES, ScaledWeight, Scheme

if TYPE_CHECKING:
    from matmux._native import Activation
    from matmux.torch.communicator import Communicator


def frozen(tensor: Tensor) -> nn.Parameter:
    """`tensor` itself if it is a parameter already, so that it stays shared."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Linear):
    """`activation(input @ weight.T + bias) + residual` in one kernel. An 8-bit layer quantises its input.

    `weight` is always (N, K) and always reads as the real values; see `QuantizedWeight`. `load_state_dict`
    takes wide weights and 8-bit checkpoints alike. For a fused weight that has one scale for each of its
    pieces, `widths` gives their rows.
    """

    communicator: Communicator | None = None  # Only a RowParallelLinear has one.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        widths: Sequence[int] | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.requires_grad_(False)
        self.activation = activation
        self.widths = widths
        # These two keep the state_dict of a layer that `convert` has replaced.
        self.stored_k_by_n = False  # GPT-2's checkpoints hold a wide weight transposed.
        self.source_form: checkpoint.SourceForm | None = None
        # Parts of a quantised weight that one shard has brought, and that wait for the rest.
        self._early_parts: dict[str, Tensor] = {}

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        *names: str,
        activation: Activation | None = None,
        widths: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Linear:
        """The layer whose tensors are NAME.weight and so on, or have bare names if there is no NAME.

        Several names are fused, with their outputs side by side. A single one shares the checkpoint's memory.
        `dtype` is the type in which a quantised weight shows its values: by default the bias's, or PyTorch's.
        """
        prefixes = [f"{name.rstrip('.')}." if name else "" for name in names] or [""]
        if absent := [f"{prefix}weight" for prefix in prefixes if f"{prefix}weight" not in tensors]:
            raise ValueError(f"the checkpoint has no {absent[0]}; its first names are {list(tensors)[:5]}")
        biases = [tensors.get(f"{prefix}bias") for prefix in prefixes]
        some_bias = next((bias for bias in biases if bias is not None), None)
        dtype = dtype or (torch.get_default_dtype() if some_bias is None else some_bias.dtype)
        weights = [
            checkpoint.read_weight(checkpoint.tensors_under(tensors, prefix), prefix, dtype, widths)
            for prefix in prefixes
        ]
        stored = [tensors[f"{prefix}weight"] for prefix in prefixes]
        if len({(weight.dtype, weight.shape[1]) for weight in stored}) > 1:
            found = [(weight.dtype, tuple(weight.shape)) for weight in stored]
            raise ValueError(
                f"the weights of {names} must share a type and K to be fused, but they are {found}"
            )

        rows = sum(map(len, weights))
        layer = cls(weights[0].shape[1], rows, False, "meta", activation=activation, widths=widths)
        layer.set_weight(_fused(weights))
        if some_bias is not None:
            pairs = zip(weights, biases, strict=True)
            layer.bias = frozen(_fused([some_bias.new_zeros(len(w)) if b is None else b for w, b in pairs]))
        return layer

    @property
    def weight_scale(self) -> Tensor | None:
        return getattr(self.weight, "weight_scale", None)

    @property
    def input_scale(self) -> Tensor | None:
        return getattr(self.weight, "input_scale", None)

    def set_weight(self, weight: Tensor) -> None:
        """Makes `weight` the layer's own, without a copy. A quantised one also freezes the bias."""
        self.weight = frozen(weight)
        if isinstance(weight, QuantizedWeight):
            # Otherwise transformers would take the weight for one that has yet to be initialised.
            vars(self.weight)["_is_hf_initialized"] = True
            if self.bias is not None and self.bias.requires_grad:
                self.bias = frozen(self.bias.detach())
            extend_save_pretrained()

    def quantize_(self, scheme: Scheme = "channel") -> Linear:
        """Replaces a wide weight by FP8, with a scale for the tensor, each channel or each 128x128 block."""
        if scheme not in SCHEMES:
            raise ValueError(f"the FP8 scheme must be 'tensor', 'channel' or 'block', but it is {scheme!r}")
        if not isinstance(self.weight, QuantizedWeight):
            self.set_weight(ScaledWeight.quantize(self.weight, scheme))
        return self

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        # Going through Module.__getattr__ would take as long as a kernel launch.
        weight: Any = self._parameters["weight"]
        bias = self._parameters["bias"]
        if "weight" in self._early_parts:
            raise RuntimeError("Linear: a quantised weight has been loaded, but its weight_scale has not")
        autocasts = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type)
        if autocasts and input.dtype in checkpoint.WIDE_TYPES:
            input = input.to(torch.get_autocast_dtype(input.device.type))

        if isinstance(weight, QuantizedWeight):
            # Called through the class, since torch.compile does not trace into a tensor's own methods.
            return type(weight).linear(weight, input, bias, residual, self.activation, self.communicator)

        if autocasts:
            weight = weight.to(input.dtype)
        # No constant_b: the previous kernel may be writing the weight, and we could not tell.
        multiply = _native.matmul if runs_directly(input) else matmul
        return multiply(
            input,
            weight.t(),
            bias=bias,
            residual=residual,
            activation=self.activation,
            communicator=self.communicator,
        )

    def extra_repr(self) -> str:
        stored = self.weight.describe() if isinstance(self.weight, QuantizedWeight) else None
        return ", ".join(filter(None, [super().extra_repr(), stored, self.activation, "by matmux"]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if isinstance(self.weight, QuantizedWeight):
            extend_save_pretrained()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """`.to()`, `.half()` and the like move a quantised weight, and cast only its logical type."""
        weight: Tensor = self.weight
        if not isinstance(weight, QuantizedWeight):
            return cast(Linear, super()._apply(fn, recurse))  # type: ignore[no-untyped-call]
        converted = _applied(fn, weight)
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = cast(nn.Parameter, weight)
        if converted.is_meta == weight.is_meta:
            weight.data = converted  # Layers that share the weight keep sharing it.
        else:
            self.set_weight(converted)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, QuantizedWeight):
            tensors = (self.source_form and self.source_form.write(self.weight)) or self.weight.checkpoint()
            if "weight" not in tensors:
                del destination[prefix + "weight"]
            destination.update({prefix + name: tensor for name, tensor in tensors.items()})
        elif self.stored_k_by_n:
            destination[prefix + "weight"] = destination[prefix + "weight"].t()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        # PyTorch loads the bias, and whatever a subclass has added.
        registered = {*self._parameters, *self._buffers, *self._modules, "bias", "_extra_state"} - {"weight"}
        given = checkpoint.tensors_under(state, prefix)
        parts = {name: tensor for name, tensor in given.items() if name.partition(".")[0] not in registered}
        others = {prefix + name: tensor for name, tensor in given.items() if name not in parts}
        if isinstance(parts.get("weight"), QuantizedWeight):  # It comes from another layer's parameters.
            parts |= cast(QuantizedWeight, parts.pop("weight")).checkpoint()

        if not (isinstance(self.weight, QuantizedWeight) or checkpoint.is_quantized(parts)):
            if "weight" in parts:
                state[prefix + "weight"] = self._own_part(self._n_by_k(parts["weight"]))
                self._early_parts = {}
            return super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

        lacking = self._load_parts(parts, prefix, is_whole=_is_strict(strict))
        absent: list[str] = []
        super()._load_from_state_dict(others, prefix, metadata, strict, absent, *rest)
        missing += [prefix + name for name in lacking] + [
            name for name in absent if name != prefix + "weight"
        ]

    def _load_parts(self, given: dict[str, Tensor], prefix: str, is_whole: bool) -> list[str]:
        """Loads a weight that is or becomes quantised, and returns the names that are still missing."""
        own: Tensor = self.weight
        parts = given if is_whole else self._early_parts | given
        checkpoint.roles_of(parts, prefix)
        if "weight" not in parts or (checkpoint.lacks_scale(parts) and not is_whole):
            if given and not is_whole:
                if "weight" not in parts and isinstance(own, QuantizedWeight):
                    self._replace_weight(checkpoint.with_scales(own, given, prefix))
                self._early_parts |= {name: tensor.detach().clone() for name, tensor in given.items()}
            return ["weight", "weight_scale"] if "weight" in parts else ["weight"]

        if self.source_form is not None and isinstance(own, QuantizedWeight):
            unsaved = self.source_form.unsaved_roles
            parts = {role: tensor for role, tensor in own.checkpoint().items() if role in unsaved} | parts
        weight = parts["weight"]
        if weight.dtype not in CODE_TYPES:
            weight = self._n_by_k(checkpoint.read_weight(parts, prefix, own.dtype))
        elif weight.shape[:1] == own.shape[:1]:  # Otherwise its scales would be blamed for its shape.
            weight = checkpoint.read_weight(parts, prefix, own.dtype, self.widths)
        weight = self._own_part(weight)
        if weight.shape != own.shape:
            raise ValueError(
                f"{prefix}weight must have (N, K) = {tuple(own.shape)}, but it has {tuple(weight.shape)}"
            )
        if not isinstance(weight, QuantizedWeight):
            weight = cast(QuantizedWeight, own).requantize(weight if own.is_meta else weight.to(own.device))
        self._replace_weight(weight)
        self._early_parts = {}
        return []

    def _replace_weight(self, new: QuantizedWeight) -> None:
        own: Tensor = self.weight
        if not own.is_meta:
            new = new.on_device(own.device)
        if not (isinstance(own, QuantizedWeight) and own.overwrite(new)):
            self.set_weight(new)

    def _n_by_k(self, stored: Tensor) -> Tensor:
        return stored.t() if self.stored_k_by_n else stored

    def _own_part(self, weight: Tensor) -> Tensor:
        """The part of a checkpoint's weight that this layer holds."""
        return weight


def _fused(pieces: Sequence[Tensor]) -> Tensor:
    if isinstance(pieces[0], ScaledWeight):
        return ScaledWeight.join(cast(Sequence[ScaledWeight], pieces))
    return pieces[0] if len(pieces) == 1 else torch.cat([piece.detach() for piece in pieces])


def _applied(fn: Callable[[Tensor], Tensor], weight: QuantizedWeight) -> QuantizedWeight:
    """`Module._apply` gives only a function, so what it does is found by trying it on an empty tensor."""
    target = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if target.dtype not in (*checkpoint.WIDE_TYPES, torch.float64):
        raise TypeError(f"a quantised weight shows its values in a wide type, not in {target.dtype}")
    if target.device != weight.device and not weight.is_meta:
        return weight.on_device(target.device).map_tensors(lambda tensor: tensor, target.dtype)

    def unless_it_casts(tensor: Tensor) -> Tensor:  # `to_empty` and `share_memory` do not.
        return fn(tensor) if fn(tensor.new_empty(0)).dtype == tensor.dtype else tensor

    return weight.map_tensors(unless_it_casts, target.dtype)


def _is_strict(default: bool) -> bool:
    """The `strict` that the user gave `load_state_dict`. PyTorch tells each layer True, whatever that was."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return default if frame is None else bool(frame.f_locals["strict"])
