"""The packed products of vLLM and Humming, called as vLLM calls them. Each needs its package only when used.

Each takes a weight, and gives its own tensors of it and `bind`. `bind(x)` does what an engine would do once
for a batch size, and gives the product, as a function of a copy of those tensors.
"""

import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from bench.peers.weights import BF16, E4M3, Weight

Product = Callable[[list[Tensor]], Tensor]
Dense = tuple[list[Tensor], Callable[[Tensor], Product]]


def vllm(name: str) -> Any:
    return import_module(f"vllm.{name}")


def vllm_layers(name: str) -> Any:
    return vllm(f"model_executor.layers.{name}")


def code_type(weight: Weight) -> Any:
    types = vllm("scalar_type").scalar_types
    return types.uint4b8 if weight.format == "int4" else types.float4_e2m1f


def marlin_locks() -> Tensor:
    return torch.zeros(4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)


def marlin_layout(weight: Weight, codes: Tensor, scale: Tensor) -> list[Tensor]:
    codes = vllm("_custom_ops").gptq_marlin_repack(
        codes.view(torch.int32).T.contiguous(), weight.k, weight.n, 4
    )
    if weight.format == "mxfp4":
        scale = (scale.float() - 127).exp2()
    scale = vllm_layers("quantization.utils.marlin_utils").marlin_permute_scales(
        scale.to(BF16).T, weight.k, weight.n, weight.group
    )
    if weight.format == "mxfp4":
        scale = vllm_layers("quantization.utils.marlin_utils_fp4").mxfp4_marlin_process_scales(scale)
    return [codes, scale]


def marlin(weight: Weight) -> Dense:
    (codes, scale), outer = marlin_layout(weight, weight.data, weight.scale), None
    if weight.format == "nvfp4":
        fp4 = vllm_layers("quantization.utils.marlin_utils_fp4")
        scale, factor = fp4.nvfp4_marlin_process_scales(scale)
        outer = (
            fp4.nvfp4_marlin_process_global_scale(torch.tensor([weight.global_scale]), a_dtype=BF16).float()
            / factor
        )
    locks, kind, n, k = marlin_locks(), code_type(weight).id, weight.n, weight.k
    return (
        [codes, scale],
        lambda x: (
            lambda own: torch.ops._C.marlin_gemm(
                x, None, own[0], None, own[1], outer, None, locks, kind, len(x), n, k, False, True, False
            )
        ),
    )


def machete(weight: Weight) -> Dense:
    ops, kind = vllm("_custom_ops"), code_type(weight)
    tensors = [
        ops.machete_prepack_B(weight.data.view(torch.int32).T, BF16, kind, BF16),
        weight.scale.T.contiguous(),
    ]
    return (
        tensors,
        lambda x: (
            lambda own: ops.machete_mm(x, own[0], kind, b_group_scales=own[1], b_group_size=weight.group)
        ),
    )


def cutlass_w4a8(weight: Weight) -> Dense:
    """Its group scales are FP8, under a scale for each channel, and leave room for a code of -8."""
    ops, channel = vllm("_custom_ops"), weight.scale.float().amax(1) / (448 / 8)
    signed = ops.cutlass_encode_and_reorder_int4b((weight.data ^ 0x88).view(torch.int32).T)
    groups = ops.cutlass_pack_scale_fp8((weight.scale / channel[:, None]).to(E4M3).T.contiguous())

    def bind(x: Tensor) -> Product:
        token = torch.ones(len(x))
        return lambda own: ops.cutlass_w4a8_mm(x, own[0], own[1], weight.group, channel, token)

    return [signed, groups], bind


def humming_layer(weight: Weight, inputs: dict[str, Any]) -> Any:
    formats: dict[str, dict[str, Any]] = {
        "int4": {"dtype": "uint4", "group_size": 128},
        "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
        "nvfp4": {
            "dtype": "float4e2m1",
            "group_size": 16,
            "scale_dtype": "float8e4m3",
            "scale_2_type": "tensor",
        },
        "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    }
    layer = import_module("humming.layer").HummingLayer(
        shape_n=weight.n,
        shape_k=weight.k,
        weight_config=formats[weight.format],
        input_config=inputs,
        num_experts=len(weight.data) if weight.data.dim() == 3 else None,
        torch_dtype=BF16,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    )
    layer.weight.data.copy_(weight.data.view(torch.int32))
    layer.weight_scale.data.view(weight.scale.dtype).copy_(weight.scale)
    if weight.format == "nvfp4":
        layer.weight_scale_2.data.fill_(weight.global_scale)
    layer.transform()
    return layer


def humming_choice(layer: Any, rows: int, gemm_type: str) -> Any:
    """Humming would otherwise compile the kernels for every number of rows."""
    ranges = import_module("humming.tune").get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    return next(choice for least, most, choice in ranges if least < rows <= most)


def humming(weight: Weight, has_fp8_inputs: bool = False, **changes: Any) -> Dense:
    calls, layer = (
        import_module("humming.forward"),
        humming_layer(weight, {"dtype": "float8e4m3"} if has_fp8_inputs else {}),
    )
    config, fixed = (
        layer.humming_config,
        {"weight_scale_2": getattr(layer, "weight_scale_2", None), "locks": layer.locks},
    )

    def bind(x: Tensor) -> Product:
        choice = json.dumps(humming_choice(layer, len(x), "dense") | changes)
        x, scale = calls.may_quant_input(config, x.to(BF16))
        return lambda own: calls.humming_forward(
            config, x, *own, input_scale=scale, tuning_config=choice, **fixed
        )

    return [layer.weight.data, layer.weight_scale.data], bind
