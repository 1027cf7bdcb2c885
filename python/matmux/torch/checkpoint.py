"""Reads one layer's tensors as checkpoints name and shape them, and refuses what it would misread.

Throughout, `tensors` has names without the layer's prefix, and `prefix` serves only the messages.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from matmux.torch.ops import block_count
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.scaled_weight import CODE_TYPES, ScaledWeight, spread

WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)

# Each name that checkpoints use, and the name that our own state_dict has for the same thing.
_ROLES = {
    "weight": "weight",
    "weight_scale": "weight_scale",
    "weight_scale_inv": "weight_scale",  # Despite its name, it multiplies too.
    "scale": "weight_scale",
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "input_scale_ub": "input_scale_ub",
}
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# These are filed under a projection, but describe the KV cache that it feeds.
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "output_scale")


def tensors_under(checkpoint: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): checkpoint[name] for name in checkpoint if name.startswith(prefix)}


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are a quantised weight, or a part of one."""
    roles = set(map(_ROLES.get, tensors)) - {None}
    if "weight" not in roles:
        return bool(roles)
    return "weight_scale" in roles or tensors["weight"].dtype not in (*WIDE_TYPES, torch.float64)


def lacks_scale(tensors: Mapping[str, Tensor]) -> bool:
    """Whether codes are here without their scale, which another shard may hold."""
    has_codes = "weight" in tensors and tensors["weight"].dtype in CODE_TYPES
    return has_codes and "weight_scale" not in map(_ROLES.get, tensors)


def roles_of(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, str]:
    """The name under which each role is stored. A tensor that might change the layer's result is refused."""
    roles: dict[str, str] = {}
    for name, tensor in tensors.items():
        if name in _ROLES:
            if (other := roles.setdefault(_ROLES[name], name)) != name:
                raise ValueError(
                    f"{prefix}{other} and {prefix}{name} exclude each other, but the checkpoint has both"
                )
        elif name in _ZERO_POINTS:
            if not tensor.is_meta and tensor.float().any():
                raise ValueError(
                    f"{prefix}{name} must be zero, since matmux takes only symmetric 8-bit codes"
                )
        elif name != "bias" and name not in _CACHE_SCALES:
            raise ValueError(
                f"the checkpoint has {prefix}{name}, which matmux cannot apply; a layer's tensors are "
                f"{', '.join(_ROLES)} and bias"
            )
    return roles


def read_weight(
    tensors: Mapping[str, Tensor], prefix: str, dtype: torch.dtype, widths: Sequence[int] | None = None
) -> Tensor:
    """A wide weight as it is, or a quantised one with the logical type `dtype`. It shares their memory.

    `widths` are the rows of each piece of a fused weight that has one scale for each piece.
    """
    roles, weight = roles_of(tensors, prefix), tensors["weight"]
    if weight.dim() != 2 or weight.dtype not in (*CODE_TYPES, *WIDE_TYPES, torch.float64):
        raise TypeError(
            f"{prefix}weight must be a matrix of floats or of int8, but it is {tuple(weight.shape)} of "
            f"{weight.dtype}"
        )
    if weight.dtype in CODE_TYPES:
        return _read_scaled(tensors, roles, prefix, dtype, widths)
    if "weight_scale" in roles:
        raise TypeError(f"{prefix}weight has a scale, so it must be FP8, but it is {weight.dtype}")
    return weight


def with_scales(weight: QuantizedWeight, tensors: Mapping[str, Tensor], prefix: str) -> QuantizedWeight:
    """`weight` with those of `tensors` that fit its codes in place of its own scales."""
    own = weight.checkpoint()
    for role, name in roles_of(tensors, prefix).items():
        if role != "weight_scale" or tensors[name].numel() == own[role].numel():
            own[role] = tensors[name]
    return _read_scaled(own, roles_of(own, prefix), prefix, weight.dtype, None)


def _read_scaled(
    tensors: Mapping[str, Tensor],
    roles: Mapping[str, str],
    prefix: str,
    dtype: torch.dtype,
    widths: Sequence[int] | None,
) -> ScaledWeight:
    codes = tensors["weight"].detach()
    if "weight_scale" not in roles:
        raise ValueError(
            f"{prefix}weight is {codes.dtype}, so it needs one of {prefix}weight_scale and "
            f"{prefix}weight_scale_inv, but the checkpoint has neither"
        )

    def in_fp32(role: str) -> Tensor:
        tensor = tensors[roles[role]]
        if not tensor.is_floating_point():
            raise TypeError(
                f"{prefix}{roles[role]} must be of a floating-point type, but it is {tensor.dtype}"
            )
        return tensor.detach().to(codes.device, torch.float32)

    def largest(role: str) -> Tensor | None:
        if role not in roles:
            return None
        scale = in_fp32(role)
        _require(_is_usable(scale), scale, prefix + roles[role])
        return scale.max()

    name = prefix + roles["weight_scale"]
    scale = _shape_scale(in_fp32("weight_scale"), name, codes, widths)
    _require(scale.isfinite() & (scale >= 0), scale, name)
    if not scale.is_meta and not scale.all():  # Rows of zeros may have a scale of zero.
        scale_of_each = spread(scale, codes.shape).expand(codes.shape)
        _require((scale_of_each > 0) | (codes.float() == 0), scale_of_each, name)
    return ScaledWeight.of(codes, scale, dtype, largest("input_scale"), largest("input_scale_ub"))


def _is_usable(divisor: Tensor) -> Tensor:
    return divisor.isfinite() & (divisor >= torch.finfo(torch.float32).tiny)


def _require(is_good: Tensor, scale: Tensor, name: str) -> None:
    if not scale.is_meta and not is_good.all():
        raise ValueError(f"{name} must be positive and finite, but it holds {scale[~is_good][0].item():g}")


def _shape_scale(scale: Tensor, name: str, codes: Tensor, widths: Sequence[int] | None) -> Tensor:
    n, k = codes.shape
    grid = (block_count(n), block_count(k))
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.shape in (grid, (grid[0], 1, grid[1], 1)):
        return scale.reshape(grid)
    if scale.shape in ((n,), (n, 1), (1, n)):
        return scale.reshape(n, 1)
    if widths is not None and scale.shape == (len(widths),) and sum(widths) == n:
        return torch.cat([piece.expand(width, 1) for piece, width in zip(scale, widths, strict=True)])
    raise ValueError(
        f"{name} must be one number, ({n},) per channel, {grid} per block, or one for each of widths, "
        f"but it is {tuple(scale.shape)}, the weight is {(n, k)} and widths is {widths}"
    )


@dataclass(frozen=True)
class SourceForm:
    """How another library's layer named, shaped and typed its tensors, which its `state_dict` keeps."""

    stored_as: dict[str, tuple[str, torch.Size, torch.dtype]]  # For each role, the name, shape and type.
    unsaved_roles: frozenset[str]  # These were not part of the state_dict.
    bystanders: dict[str, Tensor]  # These do not affect the layer, such as zero points that are zero.

    @staticmethod
    def of(tensors: Mapping[str, Tensor], unsaved: Iterable[str]) -> SourceForm:
        roles = roles_of(tensors, "")
        return SourceForm(
            {role: (name, tensors[name].shape, tensors[name].dtype) for role, name in roles.items()},
            frozenset(_ROLES[name] for name in unsaved if name in _ROLES),
            {name: t.detach() for name, t in tensors.items() if name in (*_ZERO_POINTS, *_CACHE_SCALES)},
        )

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor] | None:
        """None if the layer has since loaded a weight that this form cannot hold."""
        own, written = weight.checkpoint(), dict(self.bystanders)
        if own.keys() != self.stored_as.keys():
            return None
        for role, (name, shape, dtype) in self.stored_as.items():
            if own[role].numel() != shape.numel() or not _holds_exactly(dtype, own[role]):
                return None
            if role not in self.unsaved_roles:
                written[name] = own[role].to(dtype).reshape(shape)
        return written


def _holds_exactly(dtype: torch.dtype, tensor: Tensor) -> bool:
    if tensor.dtype != torch.float32 or dtype == torch.float32:
        return tensor.dtype == dtype
    return tensor.is_meta or torch.equal(tensor.to(dtype).float(), tensor)
