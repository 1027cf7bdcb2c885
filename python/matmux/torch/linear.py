"""A linear layer for inference, with a weight in a wide type or in FP8."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from matmux import _native
from matmux.torch.fp8 import EXTRA_NAMES, INPUT_SCALE_NAMES, WEIGHT_SCALE_NAMES, Fp8Weight, Scheme, is_fp8
from matmux.torch.functional import matmul, number_of
from matmux.torch.ops import runs_directly

if TYPE_CHECKING:
    from matmux._native import Activation, Granularity
    from matmux.torch.communicator import Communicator


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Linear):
    """`activation(input @ weight.T + bias) + residual` in one kernel. An FP8 layer first quantises its input.

    `load_state_dict` takes wide weights and FP8 checkpoints alike. For a fused weight that has one scale
    for each of its pieces, `widths` gives their rows.
    """

    weight_scale: Tensor | None
    input_scale: Tensor | None
    input_scale_ub: Tensor | None
    communicator: Communicator | None = None  # of a RowParallelLinear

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
        self.stored_k_by_n = False  # of a wide weight, as GPT-2 has it
        self._granularity: Granularity = "token"
        for name in EXTRA_NAMES:
            self.register_buffer(name, None)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        *names: str,
        activation: Activation | None = None,
        widths: Sequence[int] | None = None,
    ) -> Linear:
        """The layer whose tensors are NAME.weight and so on, or have bare names if there is no NAME.

        Several names are fused, with their outputs side by side. A single one shares the checkpoint's memory.
        """
        prefixes = [f"{name.rstrip('.')}." if name else "" for name in names] or [""]
        weights = [_weight_in(tensors, prefix) for prefix in prefixes]
        if len({(weight.dtype, weight.shape[1]) for weight in weights}) > 1:
            found = [(weight.dtype, tuple(weight.shape)) for weight in weights]
            raise ValueError(
                f"the weights of {names} must share a type and K to be fused, but they are {found}"
            )

        rows = sum(map(len, weights))
        layer = cls(weights[0].shape[1], rows, False, "meta", activation=activation, widths=widths)
        if is_fp8(weights[0].dtype):
            layer._adopt(Fp8Weight.join([Fp8Weight.read(tensors, prefix, widths) for prefix in prefixes]))
        else:
            layer.weight = _frozen(_stacked(weights))
        biases = [tensors.get(prefix + "bias") for prefix in prefixes]
        if (some := next((bias for bias in biases if bias is not None), None)) is not None:
            filled = [
                some.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)
            ]
            layer.bias = _frozen(_stacked(filled))
        return layer

    def quantize_(self, scheme: Scheme = "channel") -> Linear:
        """Replaces a wide weight by FP8, with a scale for the tensor, each channel or each 128x128 block."""
        if scheme not in ("tensor", "channel", "block"):
            raise ValueError(f"the FP8 scheme must be 'tensor', 'channel' or 'block', but it is {scheme!r}")
        if self.weight_scale is None:
            self._adopt(Fp8Weight.quantize(self._n_by_k(self.weight), scheme))
        return self

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        # Module.__getattr__ would take as long as a launch.
        weight: Tensor | None = self._parameters["weight"]
        bias = self._parameters["bias"]
        weight_scale, input_scale, bound = map(self._buffers.get, EXTRA_NAMES)
        assert weight is not None
        is_direct = runs_directly(input)

        if weight_scale is None:
            if input.dtype != weight.dtype and torch.is_autocast_enabled(device := input.device.type):
                input, weight = (x.to(torch.get_autocast_dtype(device)) for x in (input, weight))
            b = weight if self.stored_k_by_n else weight.t()
            # No constant_b: the previous kernel may be writing the weight, which `.data` would hide from us.
            multiply = _native.matmul if is_direct else matmul
            return multiply(
                input,
                b,
                bias=bias,
                residual=residual,
                activation=self.activation,
                communicator=self.communicator,
            )

        if bound is not None:
            input = input.clamp(-bound, bound)
        arguments = (
            input,
            weight,
            weight_scale,
            self._granularity,
            input_scale,
            bias,
            residual,
            self.activation,
        )
        if is_direct:
            return _native.quantized_linear(*arguments, self.communicator)
        result: Tensor = torch.ops.matmux.quantized_linear(*arguments, number_of(self.communicator))
        return result

    def extra_repr(self) -> str:
        fp8 = "" if self.weight_scale is None else f", fp8={Fp8Weight(self.weight, self.weight_scale).scheme}"
        return f"{super().extra_repr()}{fp8}{f', {self.activation}' if self.activation else ''}, by matmux"

    def _n_by_k(self, wide: Tensor) -> Tensor:
        return wide.t() if self.stored_k_by_n else wide

    def _adopt(self, fp8: Fp8Weight) -> None:
        """Writes over the layer's tensors where they have the right form, so that graphs stay good."""
        device = fp8.weight.device if self.weight.is_meta else self.weight.device
        for name, new in vars(fp8).items():
            old = getattr(self, name)
            if new is None:
                setattr(self, name, None)
            elif old is not None and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, device):
                with torch.inference_mode(old.is_inference()), torch.no_grad():
                    old.copy_(new)
            else:
                placed = new.to(device, copy=not self.weight.is_meta)
                setattr(self, name, _frozen(placed.contiguous()) if name == "weight" else placed)
        if self.bias is not None and self.bias.requires_grad:
            self.bias = _frozen(self.bias.detach())
        is_static = fp8.input_scale is not None
        self._granularity = "tensor" if is_static else "group" if fp8.scheme == "block" else "token"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = _weight_in(state, prefix) if prefix + "weight" in state else None
        if weight is None or not (is_fp8(weight.dtype) or self.weight_scale is not None):
            return super()._load_from_state_dict(state, prefix, *rest)

        shape = (weight if is_fp8(weight.dtype) else self._n_by_k(weight)).shape
        if shape != (wanted := (self.out_features, self.in_features)):
            raise ValueError(f"{prefix}weight must have (N, K) = {wanted}, but it has {tuple(shape)}")
        if is_fp8(weight.dtype):
            self._adopt(Fp8Weight.read(state, prefix, self.widths))
        elif self.weight_scale is not None:
            fresh = Fp8Weight.quantize(self._n_by_k(weight), Fp8Weight(self.weight, self.weight_scale).scheme)
            self._adopt(replace(fresh, input_scale=self.input_scale, input_scale_ub=self.input_scale_ub))
        # The bias, and the report of unexpected keys, are left to PyTorch.
        for name in (*WEIGHT_SCALE_NAMES, *INPUT_SCALE_NAMES):
            state.pop(prefix + name, None)
        state.update(
            {
                prefix + name: own
                for name in ("weight", *EXTRA_NAMES)
                if (own := getattr(self, name)) is not None
            }
        )
        return super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """`.half()` and the like convert all floating-point tensors, so FP8 and scales pass as integers."""
        kept = [] if self.weight_scale is None else [self.weight, *self._buffers.values()]

        def keeping_type(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in kept):
                return fn(tensor)
            return fn(tensor.view(torch.int8 if tensor.itemsize == 1 else torch.int32)).view(tensor.dtype)

        super()._apply(keeping_type, recurse)  # type: ignore[no-untyped-call]
        return self


def _weight_in(tensors: Mapping[str, Tensor], prefix: str) -> Tensor:
    weight = tensors.get(prefix + "weight")
    if weight is None:
        raise ValueError(f"the checkpoint has no {prefix}weight; its first names are {list(tensors)[:5]}")
    if weight.dim() != 2 or not weight.is_floating_point():
        raise TypeError(
            f"{prefix}weight must be a matrix of floats, but it is {tuple(weight.shape)} of {weight.dtype}"
        )
    if not is_fp8(weight.dtype) and any(prefix + name in tensors for name in WEIGHT_SCALE_NAMES):
        raise TypeError(f"{prefix}weight has a scale, so it must be FP8, but it is {weight.dtype}")
    return weight


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.detach() for tensor in tensors])
