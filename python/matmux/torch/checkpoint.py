"""Reads one layer's tensors as checkpoints name and shape them, and refuses what it would misread.

Throughout, `tensors` has names without the layer's prefix, and `prefix` serves only the messages.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from matmux.torch import layouts
from matmux.torch.codes import Codes, Integers
from matmux.torch.ops import block_count
from matmux.torch.packed_weight import FourBitWeight
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.recipes import Recipe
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
# These describe a type of input that a packed weight is not multiplied by, so it has no use for them.
_INPUT_FORMS = ("input_scale", "input_global_scale", "input_zero_point")
# Our own state_dict has this where a layer's format alone would suggest the opposite.
_MARK = "quantizes_input"
_PACKED_NAMES = layouts.NAMES - {*_ROLES, *_ZERO_POINTS} | {"input_global_scale"}

# A weight as it is read, before anything is packed.
Stored = Tensor | Codes


def tensors_under(checkpoint: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): checkpoint[name] for name in checkpoint if name.startswith(prefix)}


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are a quantised weight, or a part of one."""
    if is_packed(tensors):
        return True
    roles = set(map(_ROLES.get, tensors)) - {None}
    if "weight" not in roles:
        return bool(roles)
    return "weight_scale" in roles or tensors["weight"].dtype not in (*WIDE_TYPES, torch.float64)


def is_packed(tensors: Mapping[str, Tensor], recipe: Recipe | None = None) -> bool:
    """Whether these are a weight in one of the packed layouts, or a part of one."""
    if "weight" in tensors:
        return layouts.layout_of(tensors, "", recipe) is not None
    zero = tensors.get("weight_zero_point")
    return (zero is not None and zero.dim() > 1 and bool(zero.any())) or not _PACKED_NAMES.isdisjoint(tensors)


def has_codes(tensors: Mapping[str, Tensor]) -> bool:
    return any(name in tensors for name in layouts.CODE_NAMES)


def lacking(tensors: Mapping[str, Tensor], prefix: str, recipe: Recipe | None) -> list[str]:
    """What these tensors need before they make a weight. Another shard may hold it."""
    if not has_codes(tensors):
        if not is_packed(tensors):
            roles_of(tensors, prefix)
        return ["weight"]
    if (layout := layouts.layout_of(tensors, prefix, recipe)) is not None:
        return [name for name in layout.needs(tensors) if name not in tensors]
    is_scaled = "weight_scale" in roles_of(tensors, prefix)
    return ["weight_scale"] if tensors["weight"].dtype in CODE_TYPES and not is_scaled else []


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
        elif name not in ("bias", _MARK, *_CACHE_SCALES):
            raise ValueError(
                f"the checkpoint has {prefix}{name}, which matmux cannot apply; a layer's tensors are "
                f"{', '.join(_ROLES)} and bias"
            )
    return roles


def read_weight(
    tensors: Mapping[str, Tensor],
    prefix: str,
    dtype: torch.dtype,
    widths: Sequence[int] | None = None,
    recipe: Recipe | None = None,
) -> Stored:
    """A wide weight as it is, an 8-bit one with the logical type `dtype`, or codes for `as_weight` to pack.

    It shares their memory where it can. `widths` are the rows of each piece of a fused weight that has one
    scale for each piece.
    """
    if (layout := layouts.layout_of(tensors, prefix, recipe)) is not None:
        return _read_packed(layout, layouts.Reader(tensors, prefix, recipe, widths), dtype)
    roles, weight = roles_of(tensors, prefix), tensors["weight"]
    if weight.dim() != 2 or weight.dtype not in (*CODE_TYPES, *WIDE_TYPES, torch.float64):
        raise TypeError(
            f"{prefix}weight must be a matrix of floats or of int8, but it is {tuple(weight.shape)} of "
            f"{weight.dtype}"
        )
    if weight.dtype in CODE_TYPES:
        return _read_scaled(tensors, roles, prefix, dtype, widths, recipe)
    if "weight_scale" in roles:
        raise TypeError(f"{prefix}weight has a scale, so it must be FP8, but it is {weight.dtype}")
    return weight


def as_weight(stored: Stored, dtype: torch.dtype) -> Tensor:
    return FourBitWeight.of(stored, dtype) if isinstance(stored, Codes) else stored


def fused(pieces: Sequence[Stored]) -> Stored:
    """Concatenates weights that share an input."""
    if len(pieces) == 1:
        return pieces[0]
    kinds = [(_kind_of(piece), tuple(piece.shape)) for piece in pieces]
    if len({(kind, shape[1:]) for kind, shape in kinds}) > 1:
        raise ValueError(f"weights must share a type and K to be fused, but they are {kinds}")
    if isinstance(pieces[0], Codes):
        return Codes.join(cast(Sequence[Codes], pieces))
    if isinstance(pieces[0], ScaledWeight):
        return ScaledWeight.join(cast(Sequence[ScaledWeight], pieces))
    return torch.cat([cast(Tensor, piece).detach() for piece in pieces])


def _kind_of(stored: Stored) -> object:
    if isinstance(stored, Codes):
        return stored.format
    return stored.codes.dtype if isinstance(stored, ScaledWeight) else stored.dtype


def _read_packed(layout: layouts.Layout, reader: layouts.Reader, dtype: torch.dtype) -> Stored:
    tensors, prefix = reader.tensors, reader.prefix
    read = layout.read(reader)
    if unknown := sorted(
        {*tensors} - {*layout.names_for(read), "bias", _MARK, *_CACHE_SCALES, *_INPUT_FORMS}
    ):
        raise ValueError(
            f"the checkpoint has {prefix}{unknown[0]}, which matmux cannot apply; this layer's tensors are "
            f"{', '.join(layout.names_for(read))} and bias"
        )
    quantizes_input = _quantizes_input(tensors, reader.recipe, default=False)
    if isinstance(read, Integers):
        if read.bits == 8 and read.scale.shape[1] == 1 and (read.zero == 128).all():
            codes = (read.values - 128).view(torch.int8)
            return ScaledWeight.of(codes, read.scale.float(), dtype, quantizes_input=quantizes_input)
        read = Codes.of_integers(read)
    return replace(read, quantizes_input=quantizes_input)


def with_scales(weight: QuantizedWeight, tensors: Mapping[str, Tensor], prefix: str) -> QuantizedWeight:
    """An 8-bit `weight` with those of `tensors` that fit its codes in place of its own scales."""
    own = weight.checkpoint()
    for role, name in roles_of(tensors, prefix).items():
        if role != "weight_scale" or tensors[name].numel() == own[role].numel():
            own[role] = tensors[name]
    return _read_scaled(own, roles_of(own, prefix), prefix, weight.dtype, None, None)


def _read_scaled(
    tensors: Mapping[str, Tensor],
    roles: Mapping[str, str],
    prefix: str,
    dtype: torch.dtype,
    widths: Sequence[int] | None,
    recipe: Recipe | None,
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
    bounds = largest("input_scale"), largest("input_scale_ub")
    return ScaledWeight.of(codes, scale, dtype, *bounds, _quantizes_input(tensors, recipe, default=True))


def _quantizes_input(tensors: Mapping[str, Tensor], recipe: Recipe | None, default: bool) -> bool:
    if _MARK in tensors:
        return bool(tensors[_MARK])
    return default if recipe is None or recipe.quantizes_input is None else recipe.quantizes_input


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

    def write(self, weight: Stored) -> dict[str, Tensor] | None:
        """None if the layer has since loaded a weight that this form cannot hold."""
        if not isinstance(weight, ScaledWeight):
            return None
        own, written = weight.checkpoint(), dict(self.bystanders)
        own.pop(_MARK, None)  # The model's config says that.
        if own.keys() != self.stored_as.keys():
            return None
        for role, (name, shape, dtype) in self.stored_as.items():
            if own[role].numel() != shape.numel() or not _holds_exactly(dtype, own[role]):
                return None
            if role not in self.unsaved_roles:
                written[name] = own[role].to(dtype).reshape(shape)
        return written


@dataclass(frozen=True)
class PackedSourceForm:
    """The same for a layer that came in one of the packed layouts."""

    layout: layouts.Layout
    method: str
    bits: int | None  # Of a layout that holds integers.
    grouping: tuple[str, int] | None
    stored_as: dict[str, Tensor]  # On meta, except for global scales.
    bystanders: dict[str, Tensor]
    unsaved_roles: frozenset[str] = frozenset()

    def write(self, weight: Stored) -> dict[str, Tensor] | None:
        parts: Codes | Integers | None = None
        if isinstance(weight, Codes):
            if self.grouping == (weight.format, weight.group) and not weight.codes.is_meta:
                parts = weight if self.bits is None else weight.as_integers(self.bits)
        elif isinstance(weight, ScaledWeight) and self.grouping is None and weight.codes.dtype == torch.int8:
            values, scale = weight.codes.view(torch.uint8) + 128, weight.weight_scale.expand(len(weight), -1)
            parts = Integers(
                8,
                values,
                scale,
                torch.full_like(values[:, :1], 128),
                values.new_zeros(values.shape[1]).long(),
            )
        written = {} if parts is None else self.layout.write(parts, self.stored_as, self.method)
        if written.keys() != self.stored_as.keys():
            return None
        for name, like in self.stored_as.items():
            if written[name].numel() != like.numel() or not _holds_exactly(like.dtype, written[name]):
                return None
            written[name] = written[name].to(like.dtype).reshape(like.shape).contiguous()
        return written | self.bystanders


AnySourceForm = SourceForm | PackedSourceForm


def source_form_of(
    tensors: Mapping[str, Tensor], stored: Stored, recipe: Recipe | None, unsaved: Iterable[str] = ()
) -> AnySourceForm:
    """`stored` is what `read_weight` made of `tensors`."""
    layout = layouts.layout_of(tensors, "", recipe)
    if layout is None:
        return SourceForm.of(tensors, unsaved)
    is_split = not isinstance(stored, Codes) or stored.codes.shape[-1] == stored.shape[-1]
    kept = {name: tensor.detach() for name, tensor in tensors.items() if name not in ("bias", *unsaved)}
    return PackedSourceForm(
        layout,
        "" if recipe is None else recipe.method,
        (8 if is_split else 4) if layout.holds_integers else None,
        (stored.format, stored.group) if isinstance(stored, Codes) else None,
        {n: t if n == "weight_global_scale" else t.to("meta") for n, t in kept.items() if n in layout.names},
        {name: tensor for name, tensor in kept.items() if name not in layout.names},
    )


def _holds_exactly(dtype: torch.dtype, tensor: Tensor) -> bool:
    if tensor.dtype == dtype or (tensor.is_meta and tensor.dtype == torch.float32):
        return True
    is_comparable = tensor.is_floating_point() == dtype.is_floating_point and tensor.itemsize > 1
    return is_comparable and not tensor.is_meta and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
