"""The kernels of vLLM and Humming, called as vLLM calls them. Each import fails where its package is absent.

A dense contender takes a weight, and gives its own tensors of it and `bind`. `bind(x)` does what an engine
would do once for a batch size, and gives the product, as a function of a copy of those tensors. An expert
contender takes the two stacks and k, and gives `bind(tokens)`, which gives the layer.
"""

import json
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from bench.peers.weights import Weight

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn

Product = Callable[[Sequence[Tensor]], Tensor]
Dense = tuple[list[Tensor], Callable[[Tensor], Product]]
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, ids and weights
Routed = Callable[[int], Layer]


def _vllm(name: str) -> Any:
    return import_module(f"vllm.{name}")


def _layers(name: str) -> Any:
    return _vllm(f"model_executor.layers.{name}")


def _code_type(weight: Weight) -> Any:
    types = _vllm("scalar_type").scalar_types
    return types.uint4b8 if weight.format == "int4" else types.float4_e2m1f


def _marlin_locks() -> Tensor:
    return torch.zeros(4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)


def _marlin_layout(weight: Weight, codes: Tensor, scale: Tensor) -> list[Tensor]:
    codes = _vllm("_custom_ops").gptq_marlin_repack(
        codes.view(torch.int32).T.contiguous(), weight.k, weight.n, 4
    )
    if weight.format == "mxfp4":
        scale = (scale.float() - 127).exp2()
    scale = _layers("quantization.utils.marlin_utils").marlin_permute_scales(
        scale.to(BF16).T, weight.k, weight.n, weight.group
    )
    if weight.format == "mxfp4":
        scale = _layers("quantization.utils.marlin_utils_fp4").mxfp4_marlin_process_scales(scale)
    return [codes, scale]


def marlin(weight: Weight) -> Dense:
    (codes, scale), outer = _marlin_layout(weight, weight.data, weight.scale), None
    if weight.format == "nvfp4":
        fp4 = _layers("quantization.utils.marlin_utils_fp4")
        scale, factor = fp4.nvfp4_marlin_process_scales(scale)
        outer = (
            fp4.nvfp4_marlin_process_global_scale(torch.tensor([weight.global_scale]), a_dtype=BF16).float()
            / factor
        )
    locks, kind, n, k = _marlin_locks(), _code_type(weight).id, weight.n, weight.k
    return (
        [codes, scale],
        lambda x: (
            lambda own: torch.ops._C.marlin_gemm(
                x, None, own[0], None, own[1], outer, None, locks, kind, len(x), n, k, False, True, False
            )
        ),
    )


def machete(weight: Weight) -> Dense:
    ops, kind = _vllm("_custom_ops"), _code_type(weight)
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
    ops, channel = _vllm("_custom_ops"), weight.scale.float().amax(1) / (448 / 8)
    signed = ops.cutlass_encode_and_reorder_int4b((weight.data ^ 0x88).view(torch.int32).T)
    groups = ops.cutlass_pack_scale_fp8((weight.scale / channel[:, None]).to(E4M3).T.contiguous())

    def bind(x: Tensor) -> Product:
        token = torch.ones(len(x))
        return lambda own: ops.cutlass_w4a8_mm(x, own[0], own[1], weight.group, channel, token)

    return [signed, groups], bind


def _humming_layer(weight: Weight, inputs: dict[str, Any]) -> Any:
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


def _humming_choice(layer: Any, rows: int, gemm_type: str) -> Any:
    """Humming would otherwise compile the kernels for every number of rows."""
    ranges = import_module("humming.tune").get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    return next(choice for least, most, choice in ranges if least < rows <= most)


def humming(weight: Weight, has_fp8_inputs: bool = False, **changes: Any) -> Dense:
    calls, layer = (
        import_module("humming.forward"),
        _humming_layer(weight, {"dtype": "float8e4m3"} if has_fp8_inputs else {}),
    )
    config, fixed = (
        layer.humming_config,
        {"weight_scale_2": getattr(layer, "weight_scale_2", None), "locks": layer.locks},
    )

    def bind(x: Tensor) -> Product:
        choice = json.dumps(_humming_choice(layer, len(x), "dense") | changes)
        x, scale = calls.may_quant_input(config, x.to(BF16))
        return lambda own: calls.humming_forward(
            config, x, *own, input_scale=scale, tuning_config=choice, **fixed
        )

    return [layer.weight.data, layer.weight_scale.data], bind


def triton_experts(gate_up: Weight, down: Weight, top_k: int) -> Routed:
    configs, silu = _layers("fused_moe.config"), _layers("fused_moe.activation").MoEActivation.SILU
    quantize, count, is_fp8 = (
        _layers("fused_moe.utils").moe_kernel_quantize_input,
        len(down.data),
        down.format == "fp8",
    )
    alone = configs.FusedMoEParallelConfig.make_no_parallel()
    experts = _layers("fused_moe.experts.triton_moe").TritonExperts(
        configs.FusedMoEConfig(
            count,
            top_k,
            down.n,
            down.k,
            count,
            count,
            silu,
            "cuda",
            configs.RoutingMethodType.TopK,
            alone,
            BF16,
        ),
        configs.fp8_w8a8_moe_quant_config(gate_up.scale, down.scale, block_shape=[128, 128])
        if is_fp8
        else configs.FUSED_MOE_UNQUANTIZED_CONFIG,
    )

    def bind(tokens: int) -> Layer:
        shapes = experts.workspace_shapes(tokens, gate_up.n, down.n, top_k, count, count, None, silu)[:2]
        y, *scratch = (torch.empty(shape, dtype=BF16) for shape in ((tokens, down.n), *shapes))

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            x, scale = quantize(x, None, E4M3, False, [128, 128]) if is_fp8 else (x, None)
            experts.apply(
                y,
                x,
                gate_up.data,
                down.data,
                weights,
                ids,
                silu,
                count,
                None,
                scale,
                None,
                *scratch,
                None,
                False,
            )
            return y

        return layer

    return bind


def marlin_experts(gate_up: Weight, down: Weight, top_k: int) -> Routed:
    def stacks(weight: Weight) -> list[Tensor]:
        each = [_marlin_layout(weight, *pair) for pair in zip(weight.data, weight.scale, strict=True)]
        return [
            torch.stack([t.view(torch.uint8) for t in part]).view(part[0].dtype)
            for part in zip(*each, strict=True)
        ]

    def add_up(terms: Tensor, y: Tensor, *_: object) -> Tensor:
        ops.moe_sum(terms, y)
        return y

    ops, run = _vllm("_custom_ops"), _layers("fused_moe.experts.marlin_moe").fused_marlin_moe
    codes, scales = zip(stacks(gate_up), stacks(down), strict=True)
    kind, locks = _code_type(down).id, _marlin_locks()
    return lambda _: (
        lambda x, ids, weights: run(
            x, *codes, None, None, *scales, weights, ids, kind, workspace=locks, moe_sum=add_up
        )
    )


def humming_experts(gate_up: Weight, down: Weight, top_k: int) -> Routed:
    """Its "indexed" form, which gathers tokens as it multiplies them."""
    inputs = {"dtype": "float8e4m3", "group_size": 128} if down.format == "fp8" else {}
    first, second = (_humming_layer(weight, dict(inputs)) for weight in (gate_up, down))
    silu = _layers("fused_moe.activation").MoEActivation.SILU
    swiglu = _layers("quantization.utils.humming.activation").get_humming_activation(silu)
    process, align = (
        import_module("humming.forward").may_process_input,
        _layers("fused_moe.moe_align_block_size").moe_align_block_size,
    )
    add_up, compute = (
        _layers("fused_moe.moe_fused_mul_sum").moe_fused_mul_sum,
        json.dumps({"gemm_type": "indexed"}),
    )

    def bind(tokens: int) -> Layer:
        pairs = tokens * top_k
        choices = [_humming_choice(projection, pairs, "indexed") for projection in (first, second)]
        steps: list[Any] = list(
            zip((first, second), (gate_up.n, down.n), choices, ({}, swiglu), (top_k, 1), strict=True)
        )

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            blocks = {choice["block_shape"][0] for choice in choices}
            orders = {
                rows: align(ids, rows, len(down.data), None, ignore_invalid_experts=True) for rows in blocks
            }
            values = x
            for projection, n, choice, activation, repeats in steps:
                values, by_group, by_token = process(projection.humming_config, values, **activation)
                sorted_ids, expert_ids, padded = orders[choice["block_shape"][0]]
                values = projection(
                    values,
                    torch.empty(pairs, n, dtype=BF16),
                    by_token if by_group is None else by_group,
                    sorted_ids=sorted_ids,
                    expert_ids=expert_ids,
                    num_tokens_padded=padded,
                    top_k=repeats,
                    valid_shape_m=pairs,
                    compute_config=compute,
                    tuning_config=json.dumps(choice),
                )
            y: Tensor = add_up(values.view(tokens, top_k, -1), weights, torch.empty_like(x), ids)
            return y

        return layer

    return bind
