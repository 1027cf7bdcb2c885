"""Reads the parameters that vLLM has loaded, which are one rank's part of a checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from matmux.torch.checkpoint import Stored, read_weight
from matmux.torch.codes import Codes
from matmux.torch.ops import SCALE_BLOCK, block_count
from matmux.torch.recipes import Recipe, UnsupportedError

_ZERO_POINTS_OF_EIGHT = 0x88888888 - (1 << 32)
# Reading takes several times the memory of what is read.
_BYTES_READ_AT_ONCE = 1 << 28


def parameters_of(layer: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """As plain tensors. Empty ones are a kernel's placeholders."""
    return {
        name.removeprefix(prefix): parameter.data
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(prefix) and parameter.numel() > 0 and not name.endswith("bias")
    }


def read_matrix(
    tensors: Mapping[str, Tensor], recipe: Recipe, dtype: torch.dtype, widths: Sequence[int]
) -> Stored:
    """`widths` are the rows of each fused piece."""
    tensors = dict(tensors)
    if "weight_shape" in tensors:  # It describes one piece, before that was cut for this rank.
        tensors["weight_shape"] = torch.tensor([sum(widths), 8 * tensors["weight_packed"].shape[1]])
    if recipe.method == "gptq_v2":  # vLLM takes only symmetric GPTQ, and never reads its zero points.
        tensors["qzeros"] = torch.full_like(tensors["qzeros"], _ZERO_POINTS_OF_EIGHT)
    if recipe.quantizes_input is False:
        tensors.pop("input_scale", None)
    try:
        stored = read_weight(tensors, "", dtype, widths, recipe)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"cannot be read, since {error}") from None
    if getattr(stored, "scheme", None) == "block" and any(width % SCALE_BLOCK for width in widths[:-1]):
        raise UnsupportedError(f"join pieces in the middle of a block of {SCALE_BLOCK} rows")
    return stored


def read_expert_codes(
    tensors: Mapping[str, Tensor], recipe: Recipe, dtype: torch.dtype, widths: Sequence[int]
) -> Codes:
    """Many 4-bit experts are read as one tall matrix, since each read waits for the device."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("input_")}
    count = len(next(iter(tensors.values())))
    step = max(1, count * _BYTES_READ_AT_ONCE // sum(tensor.nbytes for tensor in tensors.values()))
    has_rows_last = "qweight" in tensors

    def read(first: int) -> Codes:
        parts = {name: tensor[first : first + step] for name, tensor in tensors.items()}
        for name, part in parts.items():
            if part.dim() < 3:
                parts[name] = part.flatten()
            else:
                parts[name] = part.transpose(0, 1).flatten(1) if has_rows_last else part.flatten(0, 1)
        return cast(Codes, read_matrix(parts, recipe, dtype, [*widths] * min(step, count - first)))

    tall = Codes.join([read(first) for first in range(0, count, step)])
    return tall.map_rows(lambda rows: rows.unflatten(0, (count, -1)))


def with_usual_scales_in_padding(weight: Codes) -> Codes:
    """MXFP4 padding has the scale 2^-127. So wide a range of scales would rule out the fast kernels."""
    is_padding = (weight.scale == 0) & (
        weight.codes.unflatten(-1, (weight.scale.shape[-1], -1)).amax(-1) == 0
    )
    return replace(weight, scale=torch.where(is_padding, weight.scale.max(), weight.scale))


def read_expert_scales(tensors: Mapping[str, Tensor], widths: Sequence[int]) -> Tensor:
    """Of FP8 experts, as `matmux.moe` takes them. It finds its own scales for the inputs."""
    count, n, k = tensors["weight"].shape
    scale = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"].float()
    if scale.shape == (count, len(widths)):
        return scale.repeat_interleave(widths[0], 1)
    if scale.shape in ((count,), (count, n, 1)):
        return scale.squeeze(-1) if scale.dim() == 3 else scale
    if scale.shape != (count, block_count(n), block_count(k)) or any(w % SCALE_BLOCK for w in widths[:-1]):
        raise UnsupportedError(f"are cut between ranks in the middle of a block of {SCALE_BLOCK} rows")
    return scale


def release(layer: nn.Module, names: Sequence[str]) -> None:
    """Empties parameters that matmux now holds in its own form. Models still ask them for their type."""
    for name in names:
        parameter = getattr(layer, name)
        parameter.data = parameter.data.new_empty(0)
        parameter.weight_loader = refuse_update


def refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "matmux cannot update a quantised or packed weight in a running engine; restart the engine, or unset "
        "MATMUX_VLLM"
    )
