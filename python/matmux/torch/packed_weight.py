"""The formats that `matmux.pack` lays out: INT4, MXFP4, NVFP4 and lossless BF16."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from matmux.packing import Format, PackedWeight, pack, unpack_codes
from matmux.torch import layouts
from matmux.torch.codes import LEAST_GROUP, Codes
from matmux.torch.functional import linear
from matmux.torch.ops import SCALE_BLOCK
from matmux.torch.quantized_weight import QuantizedWeight

if TYPE_CHECKING:
    from matmux.torch.linear import Linear


class PackedTensor(QuantizedWeight):
    """Holds a `matmux.PackedWeight`. Every write to it is waited for, so products set `constant_b`."""

    tensor_names = ("memory", "input_order")
    setting_names = ("form", "quantizes_input")

    memory: Tensor
    form: str
    input_order: Tensor | None  # As in Codes.
    quantizes_input: bool

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.memory, self.form)

    def finish_writing(self) -> None:
        if self.memory.is_cuda and type(self.memory) is Tensor:  # While it is traced, nothing is written.
            torch.cuda.current_stream(self.memory.device).synchronize()

    def linear(self, layer: Linear, input: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        if self.input_order is not None:
            if input.shape[-1] != layer.in_features:
                raise ValueError(f"Linear: K is {layer.in_features}, but the input is {tuple(input.shape)}")
            input = input.index_select(-1, self.input_order)
        return linear(
            input,
            PackedWeight(self.memory, self.form),
            bias,
            quantize_input=self.quantizes_input,
            residual=residual,
            activation=layer.activation,
            constant_weight=True,
            communicator=layer.communicator,
            batch_invariant=layer.batch_invariant,
        )


class FourBitWeight(PackedTensor):
    """INT4, MXFP4 or NVFP4. The input stays as it is, unless a W4AFP8 checkpoint asks for FP8."""

    @classmethod
    def of(cls, parts: Codes, dtype: torch.dtype) -> FourBitWeight:
        packed = pack(
            parts.codes,
            parts.format,
            scale=parts.scale,
            zero=parts.zero,
            global_scale=parts.global_scale,
            group=parts.group,
        )
        takes_fp8 = parts.format == "int4" and (parts.group % SCALE_BLOCK == 0 or parts.scale.shape[-1] == 1)
        return cls.wrap(
            torch.empty(parts.shape, dtype=dtype, device="meta"),
            memory=packed.memory,
            form=packed.form,
            input_order=parts.input_order,
            quantizes_input=parts.quantizes_input and takes_fp8,
        )

    @classmethod
    def quantize(
        cls, values: Tensor, format: Format, group: int | None = None, peak: float = 0
    ) -> FourBitWeight:
        """Rounds to nearest. NVFP4's global scale leaves room for a magnitude of `peak`, so that weights
        which an engine will fuse can be given the same one."""
        if format != "nvfp4":
            packed = pack(values, format, group=group)
            like = torch.empty(values.shape, dtype=values.dtype, device="meta")
            return cls.wrap(like, memory=packed.memory, form=packed.form, quantizes_input=False)
        values = values.detach()
        with_peak = torch.cat([values, values.new_full((*values.shape[:-2], 1, values.shape[-1]), peak)], -2)
        parts = _codes_of(pack(with_peak, format, group=group)).map_rows(lambda rows: rows[..., :-1, :])
        assert parts.global_scale is not None
        # compressed-tensors stores the reciprocal, and this value comes back from that unchanged.
        return cls.of(replace(parts, global_scale=1 / (1 / parts.global_scale)), values.dtype)

    def stored(self) -> Codes:
        if self.is_meta:  # Only the library knows the shapes and types, and it needs memory to read.
            blank = torch.zeros(self.memory.shape, dtype=torch.int8, device="cpu")
            parts = _codes_of(PackedWeight(blank, self.form)).map_rows(lambda tensor: tensor.to("meta"))
        else:
            parts = _codes_of(self.packed)
        return replace(parts, input_order=self.input_order, quantizes_input=self.quantizes_input)

    def dequantize(self) -> Tensor:
        values: Tensor = torch.ops.matmux.unpack(self.memory, self.form, torch.float32)
        if self.input_order is None:
            return values
        return values.new_zeros(self.shape).index_add(-1, self.input_order, values)

    def requantize(self, values: Tensor) -> FourBitWeight:
        if self.packed.shape[-1] >= 2 * self.shape[-1]:
            raise ValueError(
                "a layer with grouped 8-bit weights loads only a checkpoint's codes, not wide values"
            )
        fresh = self.quantize(values.to(self.dtype), self.packed.format, self.packed.group)
        fresh.quantizes_input = self.quantizes_input
        return fresh

    def checkpoint(self) -> dict[str, Tensor]:
        marks = {"quantizes_input": torch.tensor(True)} if self.quantizes_input else {}
        return layouts.Own().write(self.stored(), {}, "") | marks

    def columns(self, part: slice) -> FourBitWeight:
        return self.of(self.stored().columns(part), self.dtype)

    def describe(self) -> str:
        notes = [f"{self.packed.format} in groups of {self.packed.group}"]
        notes += ["with reordered inputs"] * (self.input_order is not None)
        return " ".join(notes + ["under FP8 inputs"] * self.quantizes_input)

    def as_compressed_tensors(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        return compressed_form(self.stored())


class LosslessWeight(PackedTensor):
    """BF16 in 12 bits. Its `state_dict` is that of a plain weight."""

    @classmethod
    def compress(cls, values: Tensor) -> LosslessWeight:
        packed = pack(values, "lossless")
        like = torch.empty(values.shape, dtype=torch.bfloat16, device="meta")
        return cls.wrap(like, memory=packed.memory, form=packed.form, quantizes_input=False)

    def real_values(self) -> Tensor:
        values: Tensor = torch.ops.matmux.unpack(self.memory, self.form, torch.bfloat16)
        return values

    def dequantize(self) -> Tensor:
        return self.real_values().float()

    def as_type(self, dtype: torch.dtype) -> Tensor:
        return self if dtype == torch.bfloat16 else self.real_values().to(dtype)

    def takes(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16

    def requantize(self, values: Tensor) -> LosslessWeight:
        return self.compress(values.to(torch.bfloat16))

    def checkpoint(self) -> dict[str, Tensor]:
        return {"weight": self.real_values()}

    def columns(self, part: slice) -> LosslessWeight:
        return self.compress(self.real_values()[..., part])

    def describe(self) -> str:
        return "lossless"


def packed_from(values: Tensor, format: Format, group: int | None = None, peak: float = 0) -> Tensor:
    """`values` themselves if they are meant to be lossless, and are not BF16 or do not compress."""
    if format != "lossless":
        return FourBitWeight.quantize(values, format, group, peak)
    if values.dtype != torch.bfloat16:
        return values
    weight = LosslessWeight.compress(values)
    return weight if weight.packed.is_compressed else values


def compressed_form(parts: Codes, depth: int = 0) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """The scheme and the tensors of compressed-tensors, which has neither partial groups nor act-order.

    With `depth`, INT4's group divides that too, so that weights of several K can share a scheme.
    """
    k = parts.shape[-1]
    weights: dict[str, Any] = {"num_bits": 4, "symmetric": parts.zero is None, "dynamic": False}
    if parts.format != "int4":
        tensors = layouts.PackedFloats().write(parts, {}, "")
        if k % parts.group or len(tensors.get("weight_global_scale", ())) > 1:
            return None
        weights |= {"type": "float", "group_size": parts.group, "scale_dtype": str(parts.scale.dtype)}
        weights["strategy"] = "tensor_group" if parts.format == "nvfp4" else "group"
        return {"format": f"{parts.format}-pack-quantized", "weights": weights}, tensors

    group = math.gcd(parts.group, k, depth)
    if parts.input_order is not None or ((depth or group < k) and group % LEAST_GROUP):
        return None
    weights |= {"type": "int"} | (
        {"strategy": "group", "group_size": group} if depth or group < k else {"strategy": "channel"}
    )
    scheme = {"format": "pack-quantized", "weights": weights}
    if parts.quantizes_input:
        scheme["input_activations"] = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    integers = parts.in_groups_of(group).as_integers(4)
    assert integers is not None
    return scheme, layouts.PackedIntegers().write(integers, {}, "")


def _codes_of(packed: PackedWeight) -> Codes:
    return Codes(packed.format, group=packed.group or 0, **unpack_codes(packed))
