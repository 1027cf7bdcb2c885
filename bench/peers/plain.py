"""The works on plain weights: one problem's operands, and everyone's way of multiplying them."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import matmux
from bench.peers.read_limit import read
from bench.peers.report import READ_LIMIT
from bench.peers.suite import PLAIN
from bench.peers.timing import SHORTEST_REPLAY_US, Replay, race, rotation
from matmux import _native

E4M3 = torch.float8_e4m3fn
WORKS = {
    "fp8-tensor": E4M3,
    "fp8-token": E4M3,
    "fp8-block": E4M3,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "int8": torch.int8,
}
BLOCK = 128
# vLLM keeps FP8 sums in Hopper's short accumulator. Engines run it so, and so it is still timed.
LOOSER = {"vLLM CUTLASS": 8}

Product = Callable[[Tensor], object]  # of b


def normal(dtype: torch.dtype, *shape: int) -> Tensor:
    values = torch.randn(shape, device="cuda", dtype=torch.float16)
    return (values.mul_(32).round_().clamp_(-128, 127) if dtype == torch.int8 else values).to(dtype)


def scales(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda").add_(0.5).div_(8)


def spread(scale: Tensor | None, rows: int, cols: int) -> Tensor | int:
    """Repeats a scale along each side where it stands for blocks."""
    if scale is None:
        return 1
    for dimension, extent in enumerate((rows, cols)):
        if 1 < scale.shape[dimension] < extent:
            scale = scale.repeat_interleave(BLOCK, dimension).narrow(dimension, 0, extent)
    return scale


class Weights:
    """So many copies that none stays in L2. Each side has its own, since reads that ask to be evicted first
    would leave the other side's in L2, and then hit them."""

    def __init__(self, work: str, n: int, k: int) -> None:
        self.work, self.n, self.k = work, n, k
        weight = normal(WORKS[work], n, k)
        self.ours, self.theirs = ([own[0].T for own in rotation([weight])] for _ in range(2))
        self.copies = len(self.ours)
        stored = {"fp8-tensor": (1, 1), "fp8-token": (n, 1), "fp8-block": (-(-n // BLOCK), -(-k // BLOCK))}
        self.scale = scales(*stored[work]).T if work in stored else None
        self.real = weight.T.float() * spread(self.scale, k, n)

    def replay(self, product: Product, copies: list[Tensor], about_us: float) -> Replay:
        laps = math.ceil(SHORTEST_REPLAY_US / about_us / self.copies)
        return Replay(lambda index: product(copies[index % self.copies]), laps * self.copies)

    def read_limit_us(self) -> float:
        read(self.ours[0])
        return race([self.replay(read, self.ours, self.ours[0].nbytes / 5e6)], 7)[0]


class Point:
    def __init__(self, weights: Weights, m: int) -> None:
        self.weights = weights
        work, n, k = weights.work, weights.n, weights.k
        self.a = normal(WORKS[work], m, k)
        self.scale = {
            "fp8-tensor": scales(1, 1),
            "fp8-token": scales(m, 1),
            "fp8-block": scales(-(-k // BLOCK), m + -m % 4).T[:m],  # as the peers need it laid out
        }.get(work)
        out_dtype = getattr(torch, _native.default_out_dtype(WORKS[work], False))
        self.out = torch.empty(m, n, device="cuda", dtype=out_dtype)
        self.rows = torch.linspace(0, m - 1, 8, device="cuda").long()
        self.expected = (self.a.float() * spread(self.scale, m, k))[self.rows] @ weights.real
        self.bound = self.expected.abs() / 128 + self.expected.square().mean().sqrt() / 200
        self.about_us = matmux.explain(m, n, k, dtype=WORKS[work])["estimated_us"]

    def is_right(self, product: Product, looseness: float = 1) -> bool:
        self.out.view(torch.uint8).fill_(0x7F)
        product(self.weights.ours[0])
        return bool(((self.out[self.rows].float() - self.expected).abs() <= looseness * self.bound).all())

    def ours(self) -> dict[str, Product]:
        call = partial(matmux.matmul, self.a, out=self.out, scale_a=self.scale, scale_b=self.weights.scale)
        return {"matmux": call, "matmux constant_b": partial(call, constant_b=True)}

    def peers(self) -> dict[str, Product]:
        """Those that take this problem."""
        a, out, scale_a, scale_b, work = self.a, self.out, self.scale, self.weights.scale, self.weights.work
        peers: dict[str, Product] = {}
        if scale_a is None or scale_b is None:
            if work != "int8" or len(a) > 16:
                peers["PyTorch"] = partial(torch._int_mm if work == "int8" else torch.mm, a, out=out)
        elif work != "fp8-block":
            peers["PyTorch"] = lambda b: torch._scaled_mm(
                a, b, scale_a, scale_b, out_dtype=out.dtype, out=out
            )
        elif importlib.util.find_spec("deep_gemm"):
            multiply = importlib.import_module("deep_gemm").fp8_gemm_nt
            peers["DeepGEMM"] = lambda b: multiply((a, scale_a), (b.T, scale_b.T), out)

        if scale_a is not None and importlib.util.find_spec("vllm"):
            try:
                importlib.import_module("vllm._custom_ops")  # That registers the operator.
                cutlass = partial(torch.ops._C.cutlass_scaled_mm, out, a)
                cutlass(self.weights.theirs[0], scale_a, scale_b, None)
                peers["vLLM CUTLASS"] = lambda b: cutlass(b, scale_a, scale_b, None)
            except (ImportError, AttributeError, RuntimeError) as failure:
                print(f"vLLM CUTLASS is left out: {failure}")

        def bound(proposal: Callable[[Tensor, Tensor, Tensor], None]) -> Product:
            return lambda b: proposal(a, b, out)

        offered = _native.cublaslt_proposals(a, self.weights.theirs[0], out, scale_a, scale_b)
        if proposals := list(filter(self.is_right, map(bound, offered))):
            times = race([self.weights.replay(p, self.weights.theirs, self.about_us) for p in proposals], 2)
            peers["cuBLASLt"] = proposals[times.index(min(times))]
        return peers

    def microseconds(self, rounds: int) -> dict[str, float]:
        ours = self.ours()
        replays = {}
        for name, product in (ours | self.peers()).items():
            if not self.is_right(product, LOOSER.get(name, 1)):
                problem = f"{self.weights.work} {(*self.out.shape, self.weights.k)}"
                if name in ours:
                    raise RuntimeError(f"{name} gave a wrong result at {problem}")
                print(f"{name} is left out of {problem}, where it is less accurate than the others")
                continue
            replays[name] = self.weights.replay(
                product, self.weights.ours if name in ours else self.weights.theirs, self.about_us
            )
        return dict(zip(replays, race(list(replays.values()), rounds), strict=True))


def warm_up(work: str, shape: Sequence[int], ms: Sequence[int]) -> None:
    matmux.prepare([shape], ms, dtype=WORKS[work], scales=work.partition("-")[2] or "tensor")  # type: ignore[arg-type]
    weights = Weights(work, *shape)
    for m in ms:
        point = Point(weights, m)
        for product in (point.ours() | point.peers()).values():
            product(weights.ours[0])


def times(
    work: str, shape: Sequence[int], ms: Sequence[int], rounds: int
) -> Iterator[tuple[int, dict[str, float]]]:
    weights = Weights(work, *shape)
    limit = {READ_LIMIT: weights.read_limit_us()}
    for m in ms:
        yield m, Point(weights, m).microseconds(rounds) | (limit if m <= PLAIN.range_ends[0] else {})
