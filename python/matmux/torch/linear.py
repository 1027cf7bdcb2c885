"""A linear layer for inference, with a weight that is wide (16 or 32 bits) or quantised."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from matmux import _native
from matmux.torch import checkpoint
from matmux.torch.functional import matmul
from matmux.torch.layer import Layer, autocast, frozen, has_aligned_rows, without_padding
from matmux.torch.ops import runs_directly
from matmux.torch.packed_weight import LosslessWeight, packed_from
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.recipes import Recipe, recipe_for
from matmux.torch.scaled_weight import CODE_TYPES, SCHEMES, ScaledWeight, Scheme

if TYPE_CHECKING:
    from matmux._native import Activation
    from matmux.packing import Format
    from matmux.torch.communicator import Communicator


class Linear(Layer, nn.Linear):
    """`activation(input @ weight.T + bias) + residual` in one kernel. An 8-bit layer quantises its input.

    `weight` is always (N, K) and always reads as the real values; see `QuantizedWeight`. `load_state_dict`
    takes wide weights and quantised checkpoints alike. For a fused weight that has one scale for each of its
    pieces, `widths` gives their rows.
    """

    communicator: Communicator | None = None  # Only a RowParallelLinear has one.
    recipe: Recipe | None = None  # How the checkpoints that this layer loads were quantised.
    _last_form: checkpoint.AnySourceForm | None = None  # Of the packed tensors that were last loaded.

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
        self.source_form: checkpoint.AnySourceForm | None = None
        # Parts of a quantised weight that one shard has brought, and that wait for the rest.
        self._early_parts: dict[str, Tensor] = {}
        self._awaited = ""  # What must still be loaded before the layer can run.
        self._lay_out()

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        *names: str,
        config: Any = None,
        activation: Activation | None = None,
        widths: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Linear:
        """The layer whose tensors are NAME.weight and so on, or have bare names if there is no NAME.

        Several names are fused, with their outputs side by side. A single one shares the checkpoint's memory,
        unless it must be packed. `config` is the checkpoint's `quantization_config`, which GPTQ and AWQ need.
        `dtype` is the type in which a quantised weight shows its values: by default the bias's, or PyTorch's.
        """
        prefixes = [f"{name.rstrip('.')}." if name else "" for name in names] or [""]
        pieces = [checkpoint.tensors_under(tensors, prefix) for prefix in prefixes]
        for prefix, piece in zip(prefixes, pieces, strict=True):
            if not checkpoint.has_codes(piece):
                raise ValueError(
                    f"the checkpoint has no {prefix}weight; its first names are {list(tensors)[:5]}"
                )
        recipes = [recipe_for(config, prefix.rstrip(".")) for prefix in prefixes]
        biases = [piece.get("bias") for piece in pieces]
        some_bias = next((bias for bias in biases if bias is not None), None)
        dtype = dtype or (torch.get_default_dtype() if some_bias is None else some_bias.dtype)
        weights = [
            checkpoint.read_weight(piece, prefix, dtype, widths, recipe)
            for piece, prefix, recipe in zip(pieces, prefixes, recipes, strict=True)
        ]
        whole = checkpoint.fused(weights)
        if len(whole.shape) != 2:
            raise ValueError(f"{prefixes[0]}weight must be a matrix, but it is {tuple(whole.shape)}")

        layer = cls(whole.shape[1], whole.shape[0], False, "meta", activation=activation, widths=widths)
        layer.recipe = recipes[0]
        if len(pieces) == 1 and checkpoint.is_packed(pieces[0], recipes[0]):
            layer.source_form = checkpoint.source_form_of(pieces[0], whole, recipes[0])
        layer.set_weight(checkpoint.as_weight(whole, dtype))
        if some_bias is not None:
            pairs = zip(weights, biases, strict=True)
            filled = [
                some_bias.new_zeros(weight.shape[0]) if bias is None else bias for weight, bias in pairs
            ]
            layer.bias = frozen(cast(Tensor, checkpoint.fused(filled)))
        return layer

    @property
    def weight_scale(self) -> Tensor | None:
        return getattr(self.weight, "weight_scale", None)

    @property
    def input_scale(self) -> Tensor | None:
        return getattr(self.weight, "input_scale", None)

    def set_weight(self, weight: Tensor) -> None:
        """Makes `weight` the layer's own, without a copy. A quantised one also freezes the bias."""
        self.hold("weight", weight)

    def quantize_(self, scheme: Scheme = "channel") -> Linear:
        """Replaces a wide weight by FP8, with a scale for the tensor, each channel or each 128x128 block."""
        if scheme not in SCHEMES:
            raise ValueError(f"the FP8 scheme must be 'tensor', 'channel' or 'block', but it is {scheme!r}")
        if not isinstance(self.weight, QuantizedWeight):
            self.set_weight(ScaledWeight.quantize(self.weight, scheme))
        return self

    def pack_(self, format: Format, group: int | None = None) -> Linear:
        """Replaces a wide weight by INT4, MXFP4 or NVFP4; or by lossless BF16, if that makes it smaller."""
        if not isinstance(self.weight, QuantizedWeight):
            self.set_weight(packed_from(self.weight, format, group))
        return self

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        # Going through Module.__getattr__ would take as long as a kernel launch.
        weight: Any = self._parameters["weight"]
        bias = self._parameters["bias"]
        if self._awaited:
            raise RuntimeError(
                f"Linear: part of a quantised weight has been loaded, but its {self._awaited} has not"
            )
        input = autocast(input)
        if isinstance(weight, QuantizedWeight):
            # Called through the class, since torch.compile does not trace into a tensor's own methods.
            format = type(weight)
            if format.takes(weight, input.dtype):
                return format.linear(weight, self, input, bias, residual)
            weight = weight.clone().to(input.dtype)
        elif weight.dtype != input.dtype and torch.is_autocast_enabled(input.device.type):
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
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        stored = self.weight.describe() if isinstance(self.weight, QuantizedWeight) else None
        return ", ".join(filter(None, [super().extra_repr(), stored, self.activation, "by matmux"]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, QuantizedWeight):
            form = self.source_form
            tensors = (form and form.write(self.weight.stored())) or self.weight.checkpoint()
            if "weight" not in tensors:
                del destination[prefix + "weight"]
            destination.update({prefix + name: tensor for name, tensor in tensors.items()})
            if not isinstance(self.weight, LosslessWeight):
                return
        weight = self.stored_layout("weight", destination[prefix + "weight"])
        destination[prefix + "weight"] = weight if keep_vars else without_padding(weight)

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
                state[prefix + "weight"] = self._own_part(self.stored_layout("weight", parts["weight"]))
                self._early_parts, self._awaited = {}, ""
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
            return self._lay_out()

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
        lacking = checkpoint.lacking(parts, prefix, self.recipe)
        if lacking and not (is_whole and checkpoint.has_codes(parts)):
            if given and not is_whole:
                if checkpoint.has_codes(parts):
                    self._awaited = ", ".join(lacking)
                elif isinstance(own, QuantizedWeight):
                    self._load_scales(own, given, prefix)
                self._early_parts |= {name: tensor.detach().clone() for name, tensor in given.items()}
            return list(dict.fromkeys(["weight", *lacking]))

        if self.source_form is not None and self.source_form.unsaved_roles and isinstance(own, ScaledWeight):
            unsaved = self.source_form.unsaved_roles
            parts = {role: tensor for role, tensor in own.checkpoint().items() if role in unsaved} | parts
        self._load_whole(parts, prefix)
        self._early_parts, self._awaited = {}, ""
        return []

    def _load_scales(self, own: QuantizedWeight, given: dict[str, Tensor], prefix: str) -> None:
        """Applies tensors that have come without codes, if they fit the codes that the layer has."""
        if isinstance(own, ScaledWeight) and not checkpoint.is_packed(given):
            return self._reload("weight", checkpoint.with_scales(own, given, prefix))
        form = self._last_form or self.source_form
        try:
            self._load_whole(((form and form.write(own.stored())) or own.checkpoint()) | given, prefix)
        except (ValueError, TypeError):  # They wait for codes of their own, and any fault is reported then.
            self._awaited = "weight"

    def _load_whole(self, parts: dict[str, Tensor], prefix: str) -> None:
        own: Tensor = self.weight
        is_packed = checkpoint.is_packed(parts, self.recipe)
        stored: checkpoint.Stored
        if not is_packed and parts["weight"].dtype not in CODE_TYPES:
            stored = self.stored_layout(
                "weight", cast(Tensor, checkpoint.read_weight(parts, prefix, own.dtype))
            )
        elif is_packed or parts["weight"].shape[:1] == own.shape[:1]:
            stored = checkpoint.read_weight(parts, prefix, own.dtype, self.widths, self.recipe)
        else:  # Its scales would be blamed for its shape.
            stored = parts["weight"]
        weight = self._own_part(checkpoint.as_weight(stored, own.dtype))
        if weight.shape != own.shape:
            raise ValueError(
                f"{prefix}weight must have (N, K) = {tuple(own.shape)}, but it has {tuple(weight.shape)}"
            )
        if not isinstance(weight, QuantizedWeight):
            weight = cast(QuantizedWeight, own).requantize(weight if own.is_meta else weight.to(own.device))
        self._reload("weight", weight)
        self._last_form = checkpoint.source_form_of(parts, stored, self.recipe) if is_packed else None

    def _lay_out(self) -> None:
        weight = self._parameters.get("weight")
        # The kernels also read a weight that is stored (K, N) where it lies.
        if weight is not None and (isinstance(weight, QuantizedWeight) or not has_aligned_rows(weight.t())):
            super()._lay_out()

    def stored_layout(self, name: str, own: Tensor) -> Tensor:
        """It is its own reverse."""
        return own.t() if self.stored_k_by_n else own

    def _own_part(self, weight: Tensor) -> Tensor:
        """The part of a checkpoint's weight that this layer holds."""
        return weight


def _is_strict(default: bool) -> bool:
    """The `strict` that the user gave `load_state_dict`. PyTorch tells each layer True, whatever that was."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return default if frame is None else bool(frame.f_locals["strict"])
