"""The format of FP8 and INT8 weights: a code for each value, times a scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from matmux.torch.functional import linear
from matmux.torch.ops import SCALE_BLOCK, block_count
from matmux.torch.quantized_weight import QuantizedWeight

if TYPE_CHECKING:
    from matmux._native import Granularity
    from matmux.torch.linear import Linear

Scheme = Literal["tensor", "channel", "block"]
SCHEMES = ("tensor", "channel", "block")

_E5M2_TYPES = (torch.float8_e5m2, torch.float8_e5m2fnuz)
CODE_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, *_E5M2_TYPES, torch.int8)


class ScaledWeight(QuantizedWeight):
    """A real value is `codes * weight_scale`. Unless it is weight-only, a layer also quantises its input."""

    tensor_names = ("codes", "weight_scale", "input_scale", "input_scale_ub")
    setting_names = ("scheme", "input_granularity")

    codes: Tensor  # (..., N, K)
    weight_scale: Tensor  # FP32, like the others: (...), (..., N, 1) or (..., N/128, K/128), by the scheme
    input_scale: Tensor | None  # A static scale. Without one, each call finds its own.
    input_scale_ub: Tensor | None  # The magnitude at which inputs saturate.
    scheme: Scheme
    input_granularity: Granularity | None  # None leaves the input in 16 bits.

    @classmethod
    def of(
        cls,
        codes: Tensor,
        weight_scale: Tensor,
        dtype: torch.dtype,
        input_scale: Tensor | None = None,
        input_scale_ub: Tensor | None = None,
        quantizes_input: bool = True,
    ) -> ScaledWeight:
        if codes.dim() == 2 and weight_scale.numel() == 1:  # A single block or channel is the whole tensor.
            weight_scale = weight_scale.reshape(())
        scheme = _scheme_of(weight_scale, codes.shape)
        # Beside an E5M2 weight, a static scale may have been calibrated for E5M2 inputs or for E4M3 ones,
        # whose range is 128 times smaller. The tensors do not say which, and a dynamic scale suits both.
        is_static = input_scale is not None and codes.dtype not in _E5M2_TYPES
        granularity = "tensor" if is_static else "group" if scheme == "block" else "token"
        return cls.wrap(
            torch.empty(codes.shape, dtype=dtype, device="meta"),
            codes=codes,
            weight_scale=weight_scale,
            input_scale=input_scale,
            input_scale_ub=input_scale_ub,
            scheme=scheme,
            input_granularity=granularity if quantizes_input else None,
        )

    @classmethod
    def quantize(
        cls, values: Tensor, scheme: Scheme, code_type: torch.dtype = torch.float8_e4m3fn
    ) -> ScaledWeight:
        """Rounds to nearest.

        Each scale is rounded up to a value of the weight's own type. Readers of a checkpoint cast scales to
        that type, and so they lose nothing.
        """
        values = values.detach()
        largest_code = 127 if code_type == torch.int8 else torch.finfo(code_type).max
        exact = (_peaks(values, scheme).float() / largest_code).clamp(min=torch.finfo(torch.float32).tiny)
        nearest = exact.to(values.dtype)
        scale = torch.where(
            nearest < exact, nearest.nextafter(nearest.new_tensor(torch.inf)), nearest
        ).float()
        return cls.of(encode(values, scale, code_type), scale, values.dtype)

    @classmethod
    def join(cls, pieces: Sequence[ScaledWeight]) -> ScaledWeight:
        """Concatenates weights that share an input. Each keeps its own scale, so nothing is rounded again."""
        if len(pieces) == 1:
            return pieces[0]
        widths, schemes = [len(piece) for piece in pieces], [piece.scheme for piece in pieces]
        # A weight of one block has one scale, and a scale for a whole tensor can be repeated for each block.
        if "block" in schemes:
            if "channel" in schemes or any(width % SCALE_BLOCK for width in widths[:-1]):
                raise ValueError(
                    f"weights with block scales fuse only with their like, at multiples of {SCALE_BLOCK} "
                    f"rows, but these have {widths} rows and {schemes} scales"
                )
            scales = [piece.weight_scale.expand(*map(block_count, piece.shape)) for piece in pieces]
        else:
            scales = [piece.weight_scale.expand(len(piece), 1) for piece in pieces]
        return cls.of(
            torch.cat([piece.codes for piece in pieces]),
            torch.cat(scales),
            pieces[0].dtype,
            _largest_of([piece.input_scale for piece in pieces]),
            _largest_of([piece.input_scale_ub for piece in pieces]),
            all(piece.input_granularity for piece in pieces),
        )

    def dequantize(self) -> Tensor:
        return (self.codes.float() * spread(self.weight_scale, self.shape)).contiguous()

    def requantize(self, values: Tensor) -> ScaledWeight:
        fresh = self.quantize(values.to(self.dtype), self.scheme, self.codes.dtype)
        return self._with(fresh.codes, fresh.weight_scale)

    def takes(self, dtype: torch.dtype) -> bool:
        return self.input_granularity is not None or dtype != torch.float32

    def linear(self, layer: Linear, input: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        if (bound := self.input_scale_ub) is not None:
            input = input.clamp(-bound, bound)
        granularity = self.input_granularity
        static_scale = self.input_scale if granularity == "tensor" else None
        return linear(
            input,
            self.codes,
            bias,
            weight_scale=self.weight_scale,
            input_scale=static_scale,
            quantize_input=granularity is not None,
            granularity=granularity,
            residual=residual,
            activation=layer.activation,
            communicator=layer.communicator,
            batch_invariant=layer.batch_invariant,
        )

    def checkpoint(self) -> dict[str, Tensor]:
        stored = {name: tensor.detach() for name, tensor in self.tensors.items()}
        tensors = {"weight": stored.pop("codes").contiguous()} | stored
        return tensors if self.input_granularity else tensors | {"quantizes_input": torch.tensor(False)}

    def columns(self, part: slice) -> ScaledWeight:
        scale = self.weight_scale
        if self.scheme == "block":
            if part.start % SCALE_BLOCK or (part.stop % SCALE_BLOCK and part.stop != self.shape[-1]):
                raise ValueError(
                    f"a weight with block scales is cut only at multiples of {SCALE_BLOCK} columns, but each "
                    f"rank's part has {part.stop - part.start}"
                )
            scale = scale[..., part.start // SCALE_BLOCK : block_count(part.stop)].contiguous()
        return self._with(self.codes[..., part].contiguous(), scale)

    def describe(self) -> str:
        only = "" if self.input_granularity else ", weight-only"
        return f"{str(self.codes.dtype).removeprefix('torch.')} per {self.scheme}{only}"

    def as_compressed_tensors(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        is_int8 = self.codes.dtype == torch.int8
        if not (is_int8 or self.codes.dtype == torch.float8_e4m3fn) or self.input_scale_ub is not None:
            return None
        number: dict[str, Any] = {"num_bits": 8, "type": "int" if is_int8 else "float", "symmetric": True}
        weights = number | {"strategy": self.scheme, "dynamic": False}
        inputs = number | {"strategy": self.input_granularity, "dynamic": self.input_scale is None}
        if self.scheme == "block":
            weights["block_structure"] = [SCALE_BLOCK, SCALE_BLOCK]
        if self.input_granularity == "group":
            # That library has no partial groups.
            has_whole_groups = self.shape[-1] % SCALE_BLOCK == 0
            inputs |= {"group_size": SCALE_BLOCK} if has_whole_groups else {"strategy": "token"}
        form = "int-quantized" if is_int8 else "float-quantized"
        tensors = {name: torch.atleast_1d(tensor) for name, tensor in self.checkpoint().items()}
        if tensors.pop("quantizes_input", None) is not None:
            return {"format": "naive-quantized", "weights": weights}, tensors
        return {"format": form, "weights": weights, "input_activations": inputs}, tensors

    def _with(self, codes: Tensor, weight_scale: Tensor) -> ScaledWeight:
        quantizes_input = self.input_granularity is not None
        return self.of(
            codes, weight_scale, self.dtype, self.input_scale, self.input_scale_ub, quantizes_input
        )


def spread(scale: Tensor, shape: torch.Size) -> Tensor:
    """A weight's scales, in a shape that broadcasts to the weight's."""
    scheme = _scheme_of(scale, shape)
    if scheme != "block":
        return scale[..., None, None] if scheme == "tensor" else scale
    repeated = scale.repeat_interleave(SCALE_BLOCK, -2).repeat_interleave(SCALE_BLOCK, -1)
    return repeated[..., : shape[-2], : shape[-1]]


def encode(values: Tensor, scale: Tensor, code_type: torch.dtype) -> Tensor:
    quotients = values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    quotients /= spread(scale, values.shape)
    return (quotients.round_().clamp_(-128, 127) if code_type == torch.int8 else quotients).to(code_type)


def _scheme_of(scale: Tensor, shape: torch.Size) -> Scheme:
    if scale.dim() < len(shape):
        return "tensor"
    return "channel" if scale.shape[-2:] == (shape[-2], 1) else "block"


def _peaks(values: Tensor, scheme: Scheme) -> Tensor:
    """The largest finite magnitude under each scale."""
    n, k = values.shape[-2:]
    magnitudes = values.abs().nan_to_num_(0, 0)
    if scheme == "block" or n == 0 or k == 0:
        padding = (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK) if scheme == "block" else (0, 1, 0, int(n == 0))
        magnitudes = torch.nn.functional.pad(magnitudes, padding)
    if scheme == "tensor":
        return magnitudes.amax((-2, -1))
    if scheme == "channel":
        return magnitudes.amax(-1, keepdim=True)[..., :n, :]
    blocks: Tensor = magnitudes.unflatten(-1, (block_count(k), SCALE_BLOCK)).unflatten(
        -3, (block_count(n), SCALE_BLOCK)
    )
    return blocks.amax((-3, -1))


def _largest_of(scales: Sequence[Tensor | None]) -> Tensor | None:
    present = [scale for scale in scales if scale is not None]
    return torch.stack(present).max() if len(present) == len(scales) else None
