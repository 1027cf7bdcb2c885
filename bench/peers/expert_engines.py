"""The routed layers of vLLM, with each of its back ends, as the kernels that vLLM would launch.

Each takes the two stacks and k, and gives `bind`. `bind(tokens)` does what an engine would do once for a
batch size, and gives the layer.
"""

import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bench.peers.engines import (
    code_type,
    humming_choice,
    humming_layer,
    marlin_layout,
    marlin_locks,
    vllm,
    vllm_layers,
)
from bench.peers.weights import BF16, E4M3, Weight

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, ids and weights
Routed = Callable[[int], Layer]

BLOCK = [128, 128]
# An engine sizes DeepGEMM's buffer once, for its largest batch.
MEGA_BUFFER_TOKENS = 4096


def _moe(name: str) -> Any:
    return vllm_layers(f"fused_moe.{name}")


def _silu() -> Any:
    return _moe("activation").MoEActivation.SILU


def _permute_scratch(stack: Weight) -> Any:
    count = len(stack.data)
    return _moe("moe_permute_unpermute").get_moe_permute_scratch(
        num_experts=count, num_local_experts=count, device=stack.data.device
    )


def _modular(kind: Any, gate_up: Weight, down: Weight, top_k: int, table: dict[int, Any]) -> Routed:
    """One of vLLM's classes of experts. `table` has Triton configs, by the number of tokens."""
    configs, silu, count, is_fp8 = _moe("config"), _silu(), len(down.data), down.format == "fp8"
    quantize, override = _moe("utils").moe_kernel_quantize_input, vllm_layers("fused_moe").override_config
    sizes = count, top_k, down.n, down.k, count, count
    alone = configs.FusedMoEParallelConfig.make_no_parallel()
    experts = kind(
        configs.FusedMoEConfig(*sizes, silu, "cuda", configs.RoutingMethodType.TopK, alone, BF16),
        configs.fp8_w8a8_moe_quant_config(gate_up.scale, down.scale, block_shape=BLOCK)
        if is_fp8
        else configs.FUSED_MOE_UNQUANTIZED_CONFIG,
    )
    stacks = gate_up.data, down.data

    def bind(tokens: int) -> Layer:
        shapes = experts.workspace_shapes(tokens, gate_up.n, down.n, top_k, count, count, None, silu)[:2]
        y, *scratch = (torch.empty(shape, dtype=BF16) for shape in ((tokens, down.n), *shapes))
        config = {"SPLIT_K": 1} | table[min(table, key=lambda size: abs(size - tokens))] if table else None

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            x, scale = quantize(x, None, E4M3, False, BLOCK) if is_fp8 else (x, None)
            with override(config):
                experts.apply(
                    y, x, *stacks, weights, ids, silu, count, None, scale, None, *scratch, None, False
                )
            return y

        return layer

    return bind


def triton(gate_up: Weight, down: Weight, top_k: int, is_tuned: bool = False) -> Routed:
    """vLLM has few tables for H100. Those for H200, which has the same SMs, are often better than none."""
    table = {}
    if is_tuned:
        form = ",dtype=fp8_w8a8,block_shape=[128,128]" if down.format == "fp8" else ""
        name = f"E={len(down.data)},N={down.k},device_name=NVIDIA_H200{form}.json"
        path = Path(_moe("config").__file__).with_name("configs") / name
        if not path.exists():
            raise LookupError("vLLM has no table for this layer")
        table = {int(size): config for size, config in json.loads(path.read_text()).items() if size.isdigit()}
    return _modular(_moe("experts.triton_moe").TritonExperts, gate_up, down, top_k, table)


def deep_gemm(gate_up: Weight, down: Weight, top_k: int) -> Routed:
    """Its contiguous form, which pads each expert's rows to whole tiles."""
    vllm("utils.deep_gemm")._lazy_init()
    return _modular(_moe("experts.deep_gemm_moe").DeepGemmExperts, gate_up, down, top_k, {})


def deep_gemm_mega(gate_up: Weight, down: Weight, top_k: int) -> Routed:
    """The whole layer in one kernel. It is made for expert parallelism, and here has a single rank."""
    stage = _moe("prepare_megamoe").prepare_megamoe_inputs
    quantization = _moe("deep_gemm_mega_moe").MEGA_MOE_MXFP4_SM90.hidden_quant
    vllm("utils.deep_gemm")._lazy_init()
    library = vllm("utils.deep_gemm")._import_deep_gemm()
    stacks = library.transform_weights_for_mega_moe(
        (gate_up.data, gate_up.scale), (down.data, down.scale), arch_major=9
    )
    ranks = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)

    def bind(tokens: int) -> Layer:
        buffer = library.get_symm_buffer_for_mega_moe(
            ranks, len(down.data), max(tokens, MEGA_BUFFER_TOKENS), top_k, down.n, down.k, mma_type="fp8xfp8"
        )
        inputs = [part[:tokens] for part in (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights)]

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            y = torch.empty_like(x)
            stage(x, weights, ids, *inputs, hidden_quant=quantization)
            library.fp8_fp4_mega_moe(y, *stacks, buffer)
            return y

        return layer

    return bind


def grouped_mm(gate_up: Weight, down: Weight, _top_k: int) -> Routed:
    """PyTorch's grouped products, between vLLM's kernels that sort, activate and sum."""
    moves = _moe("moe_permute_unpermute")

    def bind(_tokens: int) -> Layer:
        scratch = _permute_scratch(down)

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            rows, _, offsets, places, _ = moves.moe_permute(x, None, ids, len(down.data), scratch=scratch)
            ends, gated, y = offsets[1:].int(), rows.new_empty(len(rows), down.k), torch.empty_like(x)
            torch.ops._C.silu_and_mul(gated, torch._grouped_mm(rows, gate_up.data.mT, ends))
            moves.moe_unpermute(y, torch._grouped_mm(gated, down.data.mT, ends), weights, places, offsets)
            return y

        return layer

    return bind


def triton_kernels(gate_up: Weight, down: Weight, top_k: int) -> Routed:
    """The kernels of Triton's own repository. They fuse only gpt-oss's activation, which costs the same."""
    calls = _moe("experts.gpt_oss_triton_kernels_moe")
    swizzle = vllm_layers("quantization.utils.mxfp4_utils")._swizzle_mxfp4
    products = import_module("triton_kernels.matmul_ogs")  # Importing vLLM's module has made it visible.

    def lay_out(weight: Weight) -> tuple[Any, Any]:
        if weight.scale is None:
            return weight.data.mT, products.PrecisionConfig()
        codes, flex, scale = swizzle(weight.data, weight.scale)
        return codes, products.PrecisionConfig(weight_scale=scale, flex_ctx=products.FlexCtx(rhs_data=flex))

    stacks, precisions = zip(lay_out(gate_up), lay_out(down), strict=True)
    config = SimpleNamespace(
        w1_bias=None, w2_bias=None, w1_precision=precisions[0], w2_precision=precisions[1]
    )

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes = calls.make_routing_data(ids, weights, len(down.data))
        y: Tensor = calls.triton_kernel_fused_experts(
            torch.empty_like(x), x, *stacks, *routes, top_k, quant_config=config
        )
        return y

    return lambda _: layer


def marlin(gate_up: Weight, down: Weight, _top_k: int) -> Routed:
    def lay_out(weight: Weight) -> list[Tensor]:
        each = [marlin_layout(weight, *pair) for pair in zip(weight.data, weight.scale, strict=True)]
        return [
            torch.stack([t.view(torch.uint8) for t in part]).view(part[0].dtype)
            for part in zip(*each, strict=True)
        ]

    def add_up(terms: Tensor, y: Tensor, *_: object) -> Tensor:
        ops.moe_sum(terms, y)
        return y

    ops, run = vllm("_custom_ops"), _moe("experts.marlin_moe").fused_marlin_moe
    codes, scales = zip(lay_out(gate_up), lay_out(down), strict=True)
    kind, locks = code_type(down).id, marlin_locks()

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor = run(x, *codes, None, None, *scales, weights, ids, kind, workspace=locks, moe_sum=add_up)
        return y

    return lambda _: layer


def humming(gate_up: Weight, down: Weight, top_k: int, is_grouped: bool = False) -> Routed:
    """Its indexed form gathers tokens as it multiplies them, and its grouped form sorts them first."""
    inputs = {"dtype": "float8e4m3", "group_size": 128} if down.format == "fp8" else {}
    projections = [humming_layer(weight, dict(inputs)) for weight in (gate_up, down)]
    form = "grouped_contiguous" if is_grouped else "indexed"
    swiglu = vllm_layers("quantization.utils.humming.activation").get_humming_activation(_silu())
    process, moves = import_module("humming.forward").may_process_input, _moe("moe_permute_unpermute")
    align = _moe("moe_align_block_size").moe_align_block_size
    add_up = _moe("moe_fused_mul_sum").moe_fused_mul_sum

    def bind(tokens: int) -> Layer:
        pairs, scratch = tokens * top_k, _permute_scratch(down)
        choices = [humming_choice(projection, pairs, form) for projection in projections]
        tile_rows = [choice["block_shape"][0] for choice in choices]

        def project(step: int, values: Tensor, preparation: dict[str, Any], **order: Any) -> Any:
            values, by_group, by_token = process(projections[step].humming_config, values, **preparation)
            return projections[step](
                values,
                torch.empty(pairs, (gate_up, down)[step].n, dtype=BF16),
                by_token if by_group is None else by_group,
                valid_shape_m=pairs,
                compute_config=json.dumps({"gemm_type": form}),
                tuning_config=json.dumps(choices[step]),
                **order,
            )

        def indexed(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            orders = {
                rows: dict(
                    zip(
                        names,
                        align(ids, rows, len(down.data), None, ignore_invalid_experts=True),
                        strict=True,
                    )
                )
                for rows in set(tile_rows)
            }
            values = project(0, x, {}, top_k=top_k, **orders[tile_rows[0]])
            terms = project(1, values, swiglu, top_k=1, **orders[tile_rows[1]])
            y: Tensor = add_up(terms.view(tokens, top_k, -1), weights, torch.empty_like(x), ids)
            return y

        def grouped(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            offsets, places = moves.moe_prepare_scatter(ids, None, scratch)
            rows, y = torch.empty(pairs, down.n, dtype=E4M3 if inputs else BF16), torch.empty_like(x)
            valid = {"num_valid_tokens": offsets[-1:]}
            scatter = {"layout": "scatter", "scatter_idx": places, "outputs": rows}
            values = project(0, x, valid | scatter, expert_layout=offsets)
            terms = project(1, values, valid | swiglu, expert_layout=offsets)
            moves.moe_unpermute(y, terms.view(tokens, top_k, -1), weights, places.flatten(), offsets)
            return y

        return grouped if is_grouped else indexed

    return bind
