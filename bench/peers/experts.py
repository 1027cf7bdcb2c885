"""The works on a routed layer, from BF16 tokens and their ids to BF16 tokens."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

import matmux
from bench.peers import expert_engines as engines
from bench.peers import routing
from bench.peers.expert_engines import Routed
from bench.peers.trials import OURS, Case, Contender, Trial
from bench.peers.weights import BF16, Weight


def _swiglu(values: Tensor) -> Tensor:
    gate, up = values.chunk(2)
    return torch.nn.functional.silu(gate) * up


def _gpt_oss_swiglu(values: Tensor) -> Tensor:
    gate, up = values[0::2].clamp(max=7), values[1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


class Engine(NamedTuple):
    lay_out: Callable[[Weight, Weight, int], Routed]
    multiples: tuple[int, int] = (1, 1)  # to which it needs H and I padded
    fewest_tokens: int = 1  # Below this it is over 3% behind the fastest on H100, and not worth compiling.
    activation: Callable[[Tensor], Tensor] = _swiglu


_TRITON = {
    "vLLM Triton": Engine(engines.triton),
    "vLLM Triton tuned": Engine(partial(engines.triton, is_tuned=True)),
}
_HUMMING = {
    "Humming": Engine(engines.humming),
    "Humming grouped": Engine(partial(engines.humming, is_grouped=True), fewest_tokens=8),
}
_BF16 = _TRITON | {
    "triton_kernels": Engine(engines.triton_kernels, fewest_tokens=512, activation=_gpt_oss_swiglu),
    "torch._grouped_mm": Engine(engines.grouped_mm, fewest_tokens=512),
}
_DEEP_GEMM = {
    "DeepGEMM": Engine(engines.deep_gemm, fewest_tokens=512),
    "DeepGEMM mega": Engine(engines.deep_gemm_mega, (256, 128), fewest_tokens=512),
}
_FOUR_BITS = _HUMMING | {"Marlin": Engine(engines.marlin, (256, 128))}
PEERS = {
    "moe-bf16": _BF16,
    "moe-lossless": _BF16,
    "moe-fp8": _TRITON | _HUMMING | _DEEP_GEMM,
    "moe-int4": _FOUR_BITS,
    "moe-mxfp4": _FOUR_BITS
    | {"triton_kernels": Engine(engines.triton_kernels, (1, 64), 32, _gpt_oss_swiglu)},
}


def _ours(gate_up: Weight, down: Weight, _top_k: int, constant_b: bool) -> Routed:
    is_fp8, is_plain = down.format == "fp8", down.format in ("bf16", "fp8")
    first, second = (weight.data if is_plain else weight.packed for weight in (gate_up, down))
    scales = {"gate_up_scale": gate_up.scale, "down_scale": down.scale} if is_fp8 else {}

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return matmux.moe(x, first, second, ids, weights, constant_b=constant_b, **scales)

    return lambda _: layer


def contenders(work: str, experts: int, top_k: int, hidden: int, middle: int) -> dict[str, Contender]:
    format = work.removeprefix("moe-")
    whole_groups = 128 if format in ("fp8", "int4") else 1  # No checkpoint of these has partial ones.
    routings = cache(lambda case: routing.sequence(case.m, experts, top_k, case.is_skewed))

    @cache
    def stacks(h: int, i: int) -> tuple[Weight, Weight]:
        return Weight(format, experts, 2 * i, h), Weight(format, experts, h, i)

    def prepare(engine: Engine) -> Callable[[Case], Trial | None]:
        h_step, i_step = (max(multiple, whole_groups) for multiple in engine.multiples)
        gate_up, down = stacks(hidden + -hidden % h_step, middle + -middle % i_step)
        bind = engine.lay_out(gate_up, down, top_k)

        def trial(case: Case) -> Trial | None:
            if case.m < engine.fewest_tokens:
                return None
            x, weights = torch.randn(case.m, down.n, dtype=BF16), torch.randn(case.m, top_k).softmax(1)
            ids, layer = routings(case), bind(case.m)

            def expected(token: int) -> Tensor:
                terms = [
                    down.values(expert) @ engine.activation(gate_up.values(expert) @ x[token].float())
                    for expert in ids[0][token].tolist()
                ]
                return weights[token] @ torch.stack(terms)

            return Trial(
                lambda i: layer(x, ids[i], weights), len(ids), expected, 0.1 if format == "fp8" else 0.02
            )

        return trial

    ours = {name: Engine(partial(_ours, constant_b=promise)) for name, promise in OURS.items()}
    return {name: partial(prepare, engine) for name, engine in (ours | PEERS[work]).items()}
