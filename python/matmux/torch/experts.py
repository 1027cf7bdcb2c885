"""The routed experts of a model as one layer, with weights that are wide or quantised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from matmux.packing import PackedWeight
from matmux.torch import checkpoint
from matmux.torch.codes import FP4_GROUPS, Codes
from matmux.torch.functional import moe
from matmux.torch.layer import Layer, autocast, without_padding
from matmux.torch.ops import GATED, SCALE_BLOCK, block_count
from matmux.torch.packed_weight import LosslessWeight, PackedTensor
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.scaled_weight import CODE_TYPES, ScaledWeight

if TYPE_CHECKING:
    from matmux._native import Activation


class Experts(Layer):
    """`matmux.moe` as a layer, which `convert` makes. It is called with the tokens, their ids and weights.

    `gate_up_proj` is always (E, 2I, H) with the gates first, as the kernels prefer, and `down_proj` is
    (E, H, I). Without a gate, `up_proj` is (E, I, H). The `state_dict` is laid out as the original's was.
    """

    def __init__(
        self,
        activation: Activation,
        limit: float | None = None,
        *,
        stored_k_by_n: bool = False,
        stored_interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.activation, self.limit = activation, limit
        self.stored_k_by_n, self.stored_interleaved = stored_k_by_n, stored_interleaved
        self.weight_names = ("gate_up_proj" if activation in GATED else "up_proj", "down_proj")
        for name in self.weight_names:
            self.register_parameter(name, None)
            self.register_parameter(f"{name}_bias", None)
        # For each 8-bit weight that came from another library's layer, the tensors that came with its codes.
        self.as_loaded: dict[str, dict[str, Tensor]] = {}
        # Parts of a quantised weight that one shard has brought, and that wait for the rest.
        self._early_parts: dict[str, dict[str, Tensor]] = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._early_parts:
            raise RuntimeError(
                f"Experts: only some tensors of {', '.join(self._early_parts)} have been loaded"
            )
        parameters: dict[str, Any] = self._parameters
        x, (first, second) = autocast(hidden_states), self.weight_names
        gate_up, gate_up_scale = _operand(parameters[first], x.dtype)
        down, down_scale = _operand(parameters[second], x.dtype)
        # The kernels take 8-bit experts only under 16 bits, which are more than those keep of an input.
        is_too_wide = x.dtype == torch.float32 and gate_up_scale is not None
        return moe(
            x.bfloat16() if is_too_wide else x,
            gate_up,
            down,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            limit=self.limit,
            gate_up_scale=gate_up_scale,
            down_scale=down_scale,
            gate_up_bias=parameters[f"{first}_bias"],
            down_bias=parameters["down_proj_bias"],
            out_dtype=x.dtype,
            constant_b=isinstance(gate_up, PackedWeight) and isinstance(down, PackedWeight),
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        weights = [getattr(self, name) for name in self.weight_names]
        stored = weights[0].describe() if isinstance(weights[0], QuantizedWeight) else None
        return ", ".join(filter(None, [str(tuple(weights[1].shape)), stored, self.activation, "by matmux"]))

    # Between this layer's layout and that of its state_dict. `name` is a weight's or a bias's.

    def own_layout(self, name: str, stored: Tensor) -> Tensor:
        return self._reorder(name, stored.mT if self.stored_k_by_n and stored.dim() == 3 else stored, (-1, 2))

    def stored_layout(self, name: str, own: Tensor) -> Tensor:
        stored = self._reorder(name, own, (2, -1))
        return stored.mT if self.stored_k_by_n and own.dim() == 3 else stored

    def _reorder(self, name: str, rows: Tensor, split: tuple[int, int]) -> Tensor:
        if not (self.stored_interleaved and name.startswith("gate_up")):
            return rows
        return torch.unflatten(rows, 1, split).transpose(1, 2).flatten(1, 2)

    def has_gpt_oss_form(self, name: str) -> bool:
        """Whether the weight is saved as `_blocks` and `_scales`."""
        weight = getattr(self, name)
        is_mxfp4 = isinstance(weight, PackedTensor) and weight.packed.format == "mxfp4"
        return is_mxfp4 and self.stored_interleaved and weight.shape[-1] % FP4_GROUPS["mxfp4"] == 0

    def read(
        self, name: str, given: Mapping[str, Tensor], prefix: str, dtype: torch.dtype
    ) -> checkpoint.Stored:
        """The weight `name`, from those tensors of a state_dict whose names start with it."""
        parts, label = _as_linear_parts(name, given), f"{prefix}{name} as "
        if "weight_blocks" in parts:
            parts["weight"], parts["weight_scale"] = (
                parts.pop("weight_blocks").flatten(2),
                parts.pop("weight_scales"),
            )
            codes = cast(Codes, checkpoint.read_weight(parts, label, dtype))
            return codes.map_rows(lambda rows: self._reorder(name, rows, (-1, 2)))
        if parts["weight"].dim() != 3:
            raise ValueError(
                f"{prefix}{name} must have three dimensions, but it is {tuple(parts['weight'].shape)}"
            )
        if parts["weight"].dtype in CODE_TYPES:
            parts.pop("weight_activation_scale", None)  # `moe` finds the scales of its inputs itself.
            return _read_scaled(parts, label, dtype)
        if len(parts) > 1 or parts["weight"].dtype == torch.uint8:
            return checkpoint.read_weight(parts, label, dtype)
        return self.own_layout(name, parts["weight"])

    def pieces(self, name: str) -> Iterator[list[checkpoint.Stored | None]]:
        """Each expert's part of a quantised weight, with the gate and up apart. None if they share scales."""
        whole, count = getattr(self, name).stored(), 2 if name == "gate_up_proj" else 1
        experts, n, _ = whole.shape
        halves = [slice(half * n // count, (half + 1) * n // count) for half in range(count)]
        for expert in range(experts):
            yield [_piece_of(whole, expert, rows) for rows in halves]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self.named_parameters(recurse=False):
            if isinstance(parameter, QuantizedWeight):
                del destination[prefix + name]
                destination.update({prefix + key: t for key, t in self._tensors_of(name, parameter).items()})
            elif not keep_vars:
                destination[prefix + name] = without_padding(self.stored_layout(name, parameter.detach()))

    def _tensors_of(self, name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        if isinstance(weight, LosslessWeight):
            return {name: self.stored_layout(name, weight.real_values()).contiguous()}
        if self.has_gpt_oss_form(name):
            codes = weight.stored().map_rows(lambda rows: self._reorder(name, rows, (2, -1)))
            return {f"{name}_blocks": codes.codes.unflatten(-1, (-1, 16)), f"{name}_scales": codes.scale}
        tensors = {name + key.removeprefix("weight"): tensor for key, tensor in weight.checkpoint().items()}
        if name in self.as_loaded:
            return {name: tensors[name]} | {
                key: t.to(weight.device) for key, t in self.as_loaded[name].items()
            }
        return tensors

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        others, loaded = checkpoint.tensors_under(state, prefix), set()
        for name in self.weight_names:
            given = {
                key: others.pop(key) for key in list(others) if key.startswith(name) and "bias" not in key
            }
            if given.keys() == {name} and given[name].is_floating_point() and given[name].itemsize > 1:
                self._early_parts.pop(name, None)
                if not isinstance(getattr(self, name), QuantizedWeight):
                    others |= given
                    continue
            if given and self._load_weight(name, given, prefix):
                loaded.add(prefix + name)
        absent: list[str] = []
        plain = {
            prefix + key: self.own_layout(key, t) if key in self._parameters else t
            for key, t in others.items()
        }
        super()._load_from_state_dict(plain, prefix, metadata, strict, absent, *rest)
        missing += [key for key in absent if key not in loaded]
        self._lay_out()

    def _load_weight(self, name: str, given: dict[str, Tensor], prefix: str) -> bool:
        """Loads a weight that is or becomes quantised, unless some of its tensors are still to come."""
        own, given = getattr(self, name), self._early_parts.get(name, {}) | given
        parts = _as_linear_parts(name, given)
        if "weight_blocks" in parts or "weight_scales" in parts:
            is_whole = {"weight_blocks", "weight_scales"} <= parts.keys()
        else:
            parts.pop("weight_activation_scale", None)
            is_whole = not checkpoint.lacking(parts, f"{prefix}{name} as ", None)
        if not is_whole:
            self._early_parts[name] = {key: tensor.detach().clone() for key, tensor in given.items()}
            return False
        weight = checkpoint.as_weight(self.read(name, given, prefix, own.dtype), own.dtype)
        if weight.shape != own.shape:
            raise ValueError(
                f"{prefix}{name} must have (E, N, K) = {tuple(own.shape)}, but it has {tuple(weight.shape)}"
            )
        if not isinstance(weight, QuantizedWeight):
            weight = own.requantize(weight if own.is_meta else weight.to(own.device))
        self._reload(name, weight)
        self._early_parts.pop(name, None)
        if self.as_loaded.pop(name, None) and f"{name}_scale_inv" in given:
            self.as_loaded[name] = {
                key: tensor.detach().clone() for key, tensor in given.items() if key != name
            }
        return True


def stacked(experts: Sequence[checkpoint.Stored], name: str) -> checkpoint.Stored:
    """One weight from those that a checkpoint holds for each expert."""
    first = experts[0]
    if any(type(each) is not type(first) for each in experts):
        raise ValueError(f"the experts of {name} must all be quantised alike, but they are not")
    if isinstance(first, Codes) and all(cast(Codes, each).input_order is None for each in experts):
        return Codes.stack(cast(Sequence[Codes], experts))
    if isinstance(first, ScaledWeight) and first.input_granularity is not None:
        weights = cast(Sequence[ScaledWeight], experts)
        codes, scales = (
            torch.stack([w.codes for w in weights]),
            torch.stack([w.weight_scale for w in weights]),
        )
        return ScaledWeight.of(codes, scales, first.dtype)
    raise ValueError(
        f"matmux cannot run {name}: its experts have act-order, or 8-bit weights under 16-bit inputs"
    )


def _operand(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor | PackedWeight, Tensor | None]:
    """A weight and its scale, as `moe` takes them."""
    if isinstance(weight, ScaledWeight):
        return weight.codes, weight.weight_scale
    if isinstance(weight, PackedTensor) and type(weight).takes(weight, dtype):
        return PackedWeight(weight.memory, weight.form), None
    return weight if weight.dtype == dtype else weight.to(dtype), None


def _as_linear_parts(name: str, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"weight" + key.removeprefix(name): tensor for key, tensor in given.items()}


def _read_scaled(parts: Mapping[str, Tensor], label: str, dtype: torch.dtype) -> ScaledWeight:
    codes, roles = parts["weight"].detach(), checkpoint.roles_of(parts, label)
    if "weight_scale" not in roles:
        raise ValueError(f"{label}weight is {codes.dtype}, but it has no scale")
    scale, (e, n, k) = parts[roles["weight_scale"]].detach().to(codes.device, torch.float32), codes.shape
    if scale.numel() == e:
        scale = scale.reshape(e)
    elif scale.shape in ((e, n), (e, n, 1)):
        scale = scale.reshape(e, n, 1)
    elif scale.shape != (e, block_count(n), block_count(k)):
        if scale.shape != (e, 2, 1) or n % 2:
            raise ValueError(
                f"{label}{roles['weight_scale']} must have a scale for each expert, channel or 128x128 "
                f"block of {(e, n, k)}, but it is {tuple(scale.shape)}"
            )
        scale = scale.repeat_interleave(n // 2, 1)  # The gate has one, and the up another.
    if not scale.is_meta and not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"{label}{roles['weight_scale']} must be finite and not negative")
    return ScaledWeight.of(codes, scale, dtype)


def _piece_of(whole: checkpoint.Stored, expert: int, rows: slice) -> checkpoint.Stored | None:
    if isinstance(whole, Codes):
        return whole.map_rows(lambda tensor: tensor[expert, rows])
    assert isinstance(whole, ScaledWeight)
    scale = whole.weight_scale[expert]
    if whole.scheme == "block":
        if any(end % SCALE_BLOCK for end in {rows.start, rows.stop} - {whole.shape[1]}):
            return None
        scale = scale[rows.start // SCALE_BLOCK : block_count(rows.stop)]
    return ScaledWeight.of(
        whole.codes[expert, rows], scale[rows] if whole.scheme == "channel" else scale, whole.dtype
    )
