"""The works on packed weights and on experts. Each yields, for each size, everyone's time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

import matmux
from bench.peers import engines
from bench.peers.contenders import MOST_COPIES, ROTATED_BYTES, SHORTEST_REPLAY_US
from bench.peers.engines import BF16, E4M3, Dense, Routed
from bench.peers.timing import Replay, race
from bench.peers.weights import Weight

Result = TypeVar("Result")
Times = dict[str, float]

_HUMMING: dict[str, Any] = {"Humming": engines.humming, "Humming PDL": partial(engines.humming, use_pdl=True)}
DENSE_WORKS: dict[str, dict[str, Callable[[Weight], Dense]]] = {
    "int4": {"Marlin": engines.marlin, "Machete": engines.machete, **_HUMMING},
    "mxfp4": {"Marlin": engines.marlin, **_HUMMING},
    "nvfp4": {"Marlin": engines.marlin, **_HUMMING},
    "int4-fp8": {
        "vLLM CUTLASS": engines.cutlass_w4a8,
        "Humming": partial(engines.humming, has_fp8_inputs=True),
    },
    "lossless": {"PyTorch": lambda weight: ([weight.data], lambda x: lambda own: torch.mm(x, own[0].T))},
}

# With each peer, the multiples to which it needs H and I padded.
_Peers = dict[str, tuple[Callable[[Weight, Weight, int], Routed], int, int]]
_TRITON: _Peers = {"vLLM Triton": (engines.triton_experts, 1, 1)}
_PACKED: _Peers = {"Marlin": (engines.marlin_experts, 256, 128), "Humming": (engines.humming_experts, 1, 1)}
EXPERT_WORKS: dict[str, _Peers] = {
    "moe-bf16": _TRITON,
    "moe-lossless": _TRITON,
    "moe-fp8": _TRITON | {"Humming": _PACKED["Humming"]},
    "moe-int4": _PACKED,
    "moe-mxfp4": _PACKED,
}


def _attempt(name: str, step: Callable[[], Result]) -> Result | None:
    """A peer that is absent, or that does not take a problem, is left out. Our own failures are raised."""
    try:
        return step()
    except Exception as failure:
        if name.startswith("matmux"):
            raise
        print(
            f"{name} is left out: {type(failure).__name__}: {str(failure).partition(chr(10))[0]}", flush=True
        )
        return None


def _replay(
    call: Callable[[int], Tensor], period: int, rows: Tensor, expected: Tensor, tolerance: float
) -> Replay:
    """Checks `call(0)`, and captures whole periods of the calls."""
    if not (error := float((call(0)[rows] - expected).norm() / expected.norm())) < tolerance:
        raise RuntimeError(f"its relative error is {error:.3f}")
    once = Replay(call, period)
    laps = math.ceil(SHORTEST_REPLAY_US / once.microseconds() / period)
    return once if laps == 1 else Replay(lambda index: call(index % period), laps * period)


def _race(steps: Mapping[str, Callable[[], Replay]], rounds: int) -> Times:
    replays = {name: replay for name, step in steps.items() if (replay := _attempt(name, step))}
    return dict(zip(replays, race(list(replays.values()), rounds), strict=True))


def _with_both_promises(ours: Callable[..., Any]) -> dict[str, Any]:
    return {"matmux": partial(ours, constant_b=False), "matmux constant_b": partial(ours, constant_b=True)}


def _our_product(weight: Weight, constant_b: bool) -> Dense:
    return (
        [weight.packed.memory],
        lambda x: (
            lambda own: matmux.matmul(
                x, matmux.PackedWeight(own[0], weight.packed.form).T, constant_b=constant_b
            )
        ),
    )


def dense_times(work: str, n: int, k: int, ms: Sequence[int], rounds: int) -> Iterator[tuple[int, Times]]:
    weight, input_type = Weight(work.removesuffix("-fp8"), n, k), E4M3 if work.endswith("fp8") else BF16
    ready = {}
    for name, contender in (_with_both_promises(_our_product) | DENSE_WORKS[work]).items():
        if made := _attempt(name, partial(contender, weight)):
            count = min(math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in made[0])), MOST_COPIES)
            ready[name] = [[tensor.clone() for tensor in made[0]] for _ in range(count)], made[1]
    torch.cuda.synchronize()

    def replay(x: Tensor, copies: list[list[Tensor]], bind: Callable[[Tensor], engines.Product]) -> Replay:
        product, rows = bind(x), torch.linspace(0, len(x) - 1, 8).long()
        expected = x.float()[rows] @ weight.values().T
        return _replay(
            lambda i: product(copies[i]), len(copies), rows, expected, 0.02 if input_type == BF16 else 0.08
        )

    for m in ms:
        x = torch.randn(m, k).to(input_type)
        yield m, _race({name: partial(replay, x, *made) for name, made in ready.items()}, rounds)


def _our_layer(gate_up: Weight, down: Weight, _top_k: int, constant_b: bool) -> Routed:
    stacks = [getattr(weight, "packed", weight.data) for weight in (gate_up, down)]
    scales = {"gate_up_scale": gate_up.scale, "down_scale": down.scale} if down.format == "fp8" else {}
    return lambda _: (
        lambda x, ids, weights: matmux.moe(
            x, stacks[0], stacks[1], ids, weights, constant_b=constant_b, **scales
        )
    )


def _routings(tokens: int, experts: int, top_k: int) -> list[Tensor]:
    """A single token walks through all the experts, so that it meets none again while that is in L2."""
    if tokens == 1:
        return list(torch.randperm(experts)[: experts - experts % top_k].int().view(-1, 1, top_k))
    return list(torch.rand(8 if tokens <= 128 else 2, tokens, experts).topk(top_k).indices.int())


def expert_times(
    work: str, experts: int, top_k: int, hidden: int, middle: int, counts: Sequence[int], rounds: int
) -> Iterator[tuple[int, Times]]:
    format = work.removeprefix("moe-")
    whole_groups = 128 if format in ("fp8", "int4") else 1  # No checkpoint of these has partial ones.

    @cache
    def stacks(h: int, i: int) -> tuple[Weight, Weight]:
        return Weight(format, experts, 2 * i, h), Weight(format, experts, h, i)

    ready = {}
    ours = {name: (layer, 1, 1) for name, layer in _with_both_promises(_our_layer).items()}
    for name, (contender, *multiples) in (ours | EXPERT_WORKS[work]).items():
        steps = [max(multiple, whole_groups) for multiple in multiples]
        pair = stacks(hidden + -hidden % steps[0], middle + -middle % steps[1])
        if bind := _attempt(name, partial(contender, *pair, top_k)):
            ready[name] = *pair, bind

    def replay(routings: list[Tensor], gate_up: Weight, down: Weight, bind: Routed) -> Replay:
        tokens = len(routings[0])
        x, weights = torch.randn(tokens, down.n, dtype=BF16), torch.randn(tokens, top_k).softmax(1)
        layer, rows = bind(tokens), sorted({0, tokens // 2, tokens - 1})
        expected = torch.zeros(len(rows), down.n)
        for place, row in enumerate(rows):
            for expert, share in zip(routings[0][row].tolist(), weights[row], strict=True):
                gate, up = (gate_up.values(expert) @ x[row].float()).chunk(2)
                expected[place] += share * down.values(expert) @ (torch.nn.functional.silu(gate) * up)
        tolerance = 0.08 if format == "fp8" else 0.02
        return _replay(
            lambda i: layer(x, routings[i], weights), len(routings), torch.tensor(rows), expected, tolerance
        )

    for tokens in counts:
        routings = _routings(tokens, experts, top_k)
        yield tokens, _race({name: partial(replay, routings, *made) for name, made in ready.items()}, rounds)
