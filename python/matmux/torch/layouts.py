"""The ways in which checkpoints lay out 4-bit and grouped weights. Each is read, and written back.

Throughout, `tensors` has names without the layer's prefix, and `prefix` serves only the messages.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from matmux.packing import Format
from matmux.torch.codes import FP4_GROUPS, LEAST_GROUP, Codes, Integers, nibbles, paired
from matmux.torch.recipes import Recipe

_WIDE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)
_FP4_FORMATS: dict[torch.dtype, Format] = {
    torch.float8_e4m3fn: "nvfp4",
    torch.float8_e8m0fnu: "mxfp4",
    torch.uint8: "mxfp4",
}


@dataclass(frozen=True)
class Reader:
    """Hands out a layer's tensors, once each has the shape and the type that its layout gives it."""

    tensors: Mapping[str, Tensor]
    prefix: str
    recipe: Recipe | None
    widths: Sequence[int] | None

    def take(self, name: str, shape: Sequence[int | None] | None, types: Collection[torch.dtype]) -> Tensor:
        """An extent of None may be anything but zero, and a shape of None anything at all."""
        if name not in self.tensors:
            raise ValueError(f"the checkpoint has {[self.prefix + n for n in self.tensors]}, but no {name}")
        tensor = self.tensors[name].detach()
        if tensor.dtype not in types:
            raise TypeError(
                f"{self.prefix}{name} must be {' or '.join(map(str, types))}, but it is {tensor.dtype}"
            )
        if shape is not None and (
            tensor.dim() != len(shape)
            or any(
                found == 0 or wanted not in (None, found)
                for wanted, found in zip(shape, tensor.shape, strict=True)
            )
        ):
            wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
            raise ValueError(f"{self.prefix}{name} must be ({wanted}), but it is {tuple(tensor.shape)}")
        if tensor.is_meta:
            raise ValueError(f"{self.prefix}{name} must be in a CPU's or GPU's memory, but it is on meta")
        is_exponent = tensor.dtype == torch.uint8 and name.endswith("scale")
        if is_exponent or tensor.is_floating_point():
            self.require(name, tensor != 255 if is_exponent else tensor.float().isfinite(), "finite")
        return tensor

    def require(self, name: str, is_good: Tensor, quality: str) -> None:
        if not is_good.all():
            found = self.tensors[name].flatten().float()[~is_good.flatten()][0].item()
            raise ValueError(f"{self.prefix}{name} must be {quality}, but it holds {found:g}")

    def group_of(self, name: str, k: int, group: int, like: Tensor) -> tuple[Tensor, int]:
        """The group of each column, which the tensor `name` may give, and how many groups there are."""
        count = -(-k // group)
        if name not in self.tensors:
            return torch.arange(k, device=like.device) // group, count
        found = self.take(name, (k,), _INDICES)
        self.require(name, (found >= 0) & (found < count), f"from 0 to {count - 1}")
        return found.to(like.device, torch.int64), count

    def for_each_row(self, name: str, like: Tensor) -> Tensor:
        """A global scale: one number, one for each row, or one for each piece of a fused weight."""
        scale, rows = self.take(name, None, _WIDE), like.shape[:-1]
        self.require(name, scale.float() >= torch.finfo(torch.float32).tiny, "positive")
        scale = scale.to(like.device, torch.float32)
        if self.widths is not None and scale.shape == (len(self.widths),) and (sum(self.widths),) == rows:
            return scale.repeat_interleave(torch.tensor(self.widths, device=like.device))
        if scale.numel() != 1 and scale.shape != rows:
            raise ValueError(
                f"{self.prefix}{name} must be one number, {tuple(rows)} or one for each of widths, but it is "
                f"{tuple(scale.shape)} and widths is {self.widths}"
            )
        return scale if scale.shape == rows else scale.reshape(()).expand(rows)

    def fp4(self, name: str) -> Codes:
        codes = self.take(name, None, [torch.uint8])
        format = _FP4_FORMATS[self.take("weight_scale", None, _FP4_FORMATS).dtype]
        group = FP4_GROUPS[format]
        scale = self.take("weight_scale", (*codes.shape[:-1], -(-2 * codes.shape[-1] // group)), _FP4_FORMATS)
        return Codes(format, codes, scale.view(torch.uint8) if format == "mxfp4" else scale, group)


class Layout:
    names: ClassVar[tuple[str, ...]]  # All that a layer may have: the codes, their scales, and then the rest.
    holds_integers: ClassVar[bool] = True

    def needs(self, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
        """The names that a layer cannot do without, as far as `tensors` show."""
        return self.names[:3]

    def names_for(self, weight: Codes | Integers) -> tuple[str, ...]:
        """The names that went into a weight that has been read."""
        return self.names

    def read(self, reader: Reader) -> Codes | Integers:
        raise NotImplementedError

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        """`like` is what was read, with the larger tensors on meta. An optional tensor that it lacks is
        written only if the weight needs it."""
        raise NotImplementedError


class Gptq(Layout):
    names = ("qweight", "scales", "qzeros", "g_idx")

    def read(self, reader: Reader) -> Integers:
        recipe = cast(Recipe, reader.recipe)
        bits, words = recipe.bits or 4, reader.take("qweight", (None, None), [torch.int32])
        k, n = len(words) * 32 // bits, words.shape[1]
        group_of, count = reader.group_of("g_idx", k, recipe.group or k, words)
        zeros = reader.take("qzeros", (count, -(-n * bits // 32)), [torch.int32])
        zero = _fields(zeros + self._ones(recipe.method, bits), bits)[:, :n]
        return Integers(
            bits, _fields(words.T, bits), reader.take("scales", (count, n), _WIDE).T, zero.T, group_of
        )

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        assert isinstance(weight, Integers)
        zeros = _words(weight.zero.T, weight.bits) - self._ones(method, weight.bits)
        tensors = {"qweight": _words(weight.values, weight.bits).T, "scales": weight.scale.T, "qzeros": zeros}
        return tensors | _scattered("g_idx", weight, like)

    @staticmethod
    def _ones(method: str, bits: int) -> int:
        """Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so that a zero
        point of 0 borrows from its neighbour, and adding to whole words undoes exactly that."""
        return 0 if method == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101


class Awq(Layout):
    """Words run along N, and hold the even columns of each eight and then the odd ones."""

    names = ("qweight", "scales", "qzeros")

    def read(self, reader: Reader) -> Integers:
        def by_row(words: Tensor) -> Tensor:
            return torch.unflatten(nibbles(words), 1, (-1, 2, 4)).transpose(2, 3).flatten(1).T

        words = reader.take("qweight", (None, None), [torch.int32])
        k, across = words.shape
        group_of, count = reader.group_of("", k, cast(Recipe, reader.recipe).group or k, words)
        scale, zeros = (
            reader.take("scales", (count, 8 * across), _WIDE),
            reader.take("qzeros", (count, across), [torch.int32]),
        )
        return Integers(4, by_row(words), scale.T, by_row(zeros), group_of)

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        def words(rows: Tensor) -> Tensor:
            return _words(rows.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

        assert isinstance(weight, Integers)
        tensors = {"qweight": words(weight.values), "scales": weight.scale.T, "qzeros": words(weight.zero)}
        return tensors | _scattered("g_idx", weight, like)


class PackedIntegers(Layout):
    """The `pack-quantized` format of compressed-tensors."""

    names = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")

    def read(self, reader: Reader) -> Integers:
        n, k = reader.take("weight_shape", (2,), _INDICES).tolist()
        words, scale = (
            reader.take("weight_packed", (n, None), [torch.int32]),
            reader.take("weight_scale", (n, None), _WIDE),
        )
        if reader.recipe is not None:
            bits, group = reader.recipe.bits or 4, reader.recipe.group or k
        else:  # That library has no partial groups, so the shapes leave no doubt.
            bits, group = (8 if words.shape[1] == -(-k // 4) else 4), max(k // scale.shape[1], 1)
        reader.take("weight_packed", (n, -(-k * bits // 32)), [torch.int32])
        group_of, count = reader.group_of("weight_g_idx", k, group, words)
        zero = words.new_full((n, count), 1 << bits - 1, dtype=torch.uint8)
        if "weight_zero_point" in reader.tensors:
            zeros = reader.take("weight_zero_point", (-(-n * bits // 32), count), [torch.int32])
            zero = _fields(zeros.T, bits)[:, :n].T
        return Integers(
            bits, _fields(words, bits)[:, :k], reader.take("weight_scale", (n, count), _WIDE), zero, group_of
        )

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        assert isinstance(weight, Integers)
        tensors = {
            "weight_packed": _words(weight.values, weight.bits),
            "weight_scale": weight.scale,
            "weight_shape": torch.tensor(weight.values.shape),
        }
        if _has_zero_points(weight, like):
            tensors["weight_zero_point"] = _words(weight.zero.T, weight.bits).T
        return tensors | _scattered("weight_g_idx", weight, like)


class SignedBytes(Layout):
    """The `naive-quantized` format of compressed-tensors, which has an int8 for each value, however small."""

    names = ("weight", "weight_scale", "weight_zero_point")

    def needs(self, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
        return self.names[:2]

    def read(self, reader: Reader) -> Integers:
        recipe = cast(Recipe, reader.recipe)
        middle = 1 << (recipe.bits or 8) - 1

        def unsigned(name: str, shape: Sequence[int | None]) -> Tensor:
            signed = reader.take(name, shape, [torch.int8])
            reader.require(
                name, (signed >= -middle) & (signed <= middle - 1), f"from {-middle} to {middle - 1}"
            )
            return signed.view(torch.uint8) + middle

        values = unsigned("weight", (None, None))
        n, k = values.shape
        group_of, count = reader.group_of("", k, recipe.group or k, values)
        has_zeros = "weight_zero_point" in reader.tensors
        zero = unsigned("weight_zero_point", (n, count)) if has_zeros else values.new_full((n, count), middle)
        return Integers(
            recipe.bits or 8, values, reader.take("weight_scale", (n, count), _WIDE), zero, group_of
        )

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        assert isinstance(weight, Integers)
        middle = 1 << weight.bits - 1
        tensors = {"weight": (weight.values - middle).view(torch.int8), "weight_scale": weight.scale}
        if _has_zero_points(weight, like):
            tensors["weight_zero_point"] = (weight.zero - middle).view(torch.int8)
        return tensors | _scattered("weight_g_idx", weight, like)


class PackedFloats(Layout):
    """NVFP4 and MXFP4 from compressed-tensors, whose global scale divides."""

    names = ("weight_packed", "weight_scale", "weight_global_scale")
    holds_integers = False

    def needs(self, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
        return self.names if _format_of(tensors) == "nvfp4" else self.names[:2]

    def names_for(self, weight: Codes | Integers) -> tuple[str, ...]:
        return self.names[:2] if cast(Codes, weight).global_scale is None else self.names

    def read(self, reader: Reader) -> Codes:
        weight = reader.fp4("weight_packed")
        if weight.format == "mxfp4":
            return weight
        return replace(weight, global_scale=1 / reader.for_each_row("weight_global_scale", weight.codes))

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        assert isinstance(weight, Codes)
        tensors = {"weight_packed": weight.codes, "weight_scale": weight.scale}
        if weight.global_scale is not None:
            factors, read = weight.global_scale.unique_consecutive(), like.get("weight_global_scale")
            # A reciprocal's reciprocal may be one bit off, so the divisor that was read is kept if it can be.
            is_as_read = (
                read is not None and not read.is_meta and torch.equal(1 / read.flatten().to(factors), factors)
            )
            tensors["weight_global_scale"] = cast(Tensor, read) if is_as_read else 1 / factors
        return tensors


class Own(Layout):
    """What `pack` takes, under ModelOpt's names for FP4 and with more for INT4. It needs no config."""

    names = (
        "weight",
        "weight_scale",
        "weight_scale_2",
        "weight_group_size",
        "weight_zero_point",
        "input_order",
    )
    holds_integers = False

    def needs(self, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
        more = {"int4": ("weight_group_size",), "nvfp4": ("weight_scale_2",)}
        return self.names[:2] + more.get(_format_of(tensors) or "", ())

    def names_for(self, weight: Codes | Integers) -> tuple[str, ...]:
        return tuple(self.write(weight, {}, ""))

    def read(self, reader: Reader) -> Codes:
        if _format_of(reader.tensors) != "int4":
            weight = reader.fp4("weight")
            if weight.format == "mxfp4":
                return weight
            return replace(weight, global_scale=reader.for_each_row("weight_scale_2", weight.codes))

        codes, size = (
            reader.take("weight", None, [torch.uint8]),
            reader.take("weight_group_size", (), _INDICES),
        )
        k = 2 * codes.shape[-1]
        reader.require(
            "weight_group_size",
            (size == k) | (size > 0) & (size % LEAST_GROUP == 0),
            "a multiple of 32, or K",
        )
        shape = (*codes.shape[:-1], -(-k // int(size)))
        weight = Codes("int4", codes, reader.take("weight_scale", shape, _WIDE), int(size))
        if "weight_zero_point" in reader.tensors:
            weight = replace(weight, zero=(zero := reader.take("weight_zero_point", shape, [torch.uint8])))
            reader.require("weight_zero_point", zero < 16, "from 0 to 15")
        if "input_order" in reader.tensors:
            weight = replace(weight, input_order=(order := reader.take("input_order", (k,), [torch.int32])))
            reader.require("input_order", (order >= 0) & (order < k), f"from 0 to {k - 1}")
        return weight

    def write(self, weight: Codes | Integers, like: Mapping[str, Tensor], method: str) -> dict[str, Tensor]:
        assert isinstance(weight, Codes)
        size = torch.tensor(weight.group) if weight.format == "int4" else None
        global_scale = weight.global_scale
        if (
            global_scale is not None
            and "weight_scale_2" in like
            and like["weight_scale_2"].shape != global_scale.shape
        ):
            global_scale = global_scale.unique_consecutive()
        parts = (weight.codes, weight.scale, global_scale, size, weight.zero, weight.input_order)
        return {name: part for name, part in zip(self.names, parts, strict=True) if part is not None}


CODE_NAMES = ("weight", "weight_packed", "qweight")
NAMES = frozenset(name for layout in Layout.__subclasses__() for name in layout.names)


def layout_of(tensors: Mapping[str, Tensor], prefix: str, recipe: Recipe | None) -> Layout | None:
    """None for a wide weight, for FP8 or INT8 that needs no packing, and where the codes are not here."""
    if "qweight" in tensors:
        if recipe is None or recipe.method not in ("gptq", "gptq_v2", "awq"):
            raise ValueError(
                f"{prefix}qweight is from GPTQ or AWQ, whose tensors do not say how they are packed; read it "
                "with Linear.from_checkpoint(..., config=) and a quantization_config that covers this layer"
            )
        return Awq() if recipe.method == "awq" else Gptq()
    if "weight_packed" in tensors:
        return PackedFloats() if tensors["weight_packed"].dtype == torch.uint8 else PackedIntegers()
    stored_type = tensors["weight"].dtype if "weight" in tensors else None
    if stored_type == torch.int8 and recipe is not None and (recipe.bits == 4 or recipe.group is not None):
        return SignedBytes()
    return Own() if stored_type == torch.uint8 else None


def _format_of(tensors: Mapping[str, Tensor]) -> Format | None:
    """Of codes in bytes, by the type of their scales."""
    return _FP4_FORMATS.get(tensors["weight_scale"].dtype, "int4") if "weight_scale" in tensors else None


def _fields(words: Tensor, bits: int) -> Tensor:
    """A byte for each 4- or 8-bit field of these 32-bit words."""
    return (
        nibbles(words) if bits == 4 else words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    )


def _words(fields: Tensor, bits: int) -> Tensor:
    whole = torch.nn.functional.pad(fields, (0, -fields.shape[1] % (32 // bits)))
    return (
        (paired(whole) if bits == 4 else whole).contiguous().flatten().view(torch.int32).view(len(fields), -1)
    )


def _has_zero_points(weight: Integers, like: Mapping[str, Tensor]) -> bool:
    return "weight_zero_point" in like or bool((weight.zero != 1 << weight.bits - 1).any())


def _scattered(name: str, weight: Integers, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.group_of.int()} if name in like or (weight.group_of.diff() < 0).any() else {}
