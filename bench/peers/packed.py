"""The works on packed weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import matmux
from bench.peers import engines
from bench.peers.engines import Dense, Product
from bench.peers.timing import Replay, race, rotation
from bench.peers.trials import OURS, Case, Contender, Trial
from bench.peers.weights import BF16, E4M3, Weight
from matmux import _native


def _ours(weight: Weight, constant_b: bool) -> Dense:
    def bind(x: Tensor) -> Product:
        return lambda own: matmux.matmul(x, matmux.PackedWeight(own[0], form).T, constant_b=constant_b)

    form = weight.packed.form
    return [weight.packed.memory], bind


def _torch_mm(weight: Weight) -> Dense:
    return [weight.data], lambda x: lambda own: torch.mm(x, own[0].T)


def _cublaslt(weight: Weight) -> Dense:
    """The fastest, by measurement, of the algorithms that its heuristic proposes."""
    copies = rotation([weight.data])

    def bind(x: Tensor) -> Product:
        out = torch.empty(len(x), weight.n, dtype=BF16)

        def product_of(proposal: Callable[[Tensor, Tensor, Tensor], None]) -> Product:
            def product(own: list[Tensor]) -> Tensor:
                proposal(x, own[0].T, out)
                return out

            return product

        def replay(product: Product) -> Replay:
            product(copies[0])
            return Replay(lambda index: product(copies[index]), len(copies))

        products = list(map(product_of, _native.cublaslt_proposals(x, weight.data.T, out, None, None)))
        times = race(list(map(replay, products)), 2)
        return products[times.index(min(times))]

    return [weight.data], bind


def _torch_int4(weight: Weight) -> Dense:
    """It wants even k in the high nibble, and an offset beside each scale."""
    codes = torch._convert_weight_to_int4pack(weight.data << 4 | weight.data >> 4, 8)
    scales = torch.stack([weight.scale.T, torch.zeros_like(weight.scale.T)], -1).contiguous()
    return [codes, scales], lambda x: lambda own: torch._weight_int4pack_mm(x, own[0], weight.group, own[1])


_Peers = dict[str, Callable[[Weight], Dense]]
_FP4: _Peers = {
    "Marlin": engines.marlin,
    "Humming": engines.humming,
    "Humming PDL": partial(engines.humming, use_pdl=True),
}
PEERS: dict[str, _Peers] = {
    "int4": _FP4 | {"Machete": engines.machete, "PyTorch INT4": _torch_int4},
    "mxfp4": _FP4,
    "nvfp4": _FP4,
    "int4-fp8": {
        "vLLM CUTLASS": engines.cutlass_w4a8,
        "Humming": partial(engines.humming, has_fp8_inputs=True),
        "Humming PDL": partial(engines.humming, has_fp8_inputs=True, use_pdl=True),
    },
    "lossless": {"PyTorch": _torch_mm, "cuBLASLt": _cublaslt},
}
# It reads the whole weight again for every 16 rows.
LARGEST_M = {"PyTorch INT4": 32}


def contenders(work: str, n: int, k: int) -> dict[str, Contender]:
    weight = Weight(work.removesuffix("-fp8"), n, k)
    values = weight.values()
    input_type, tolerance = (E4M3, 0.08) if work.endswith("fp8") else (BF16, 0.02)

    def prepare(name: str, lay_out: Callable[[Weight], Dense]) -> Callable[[Case], Trial | None]:
        tensors, bind = lay_out(weight)
        copies = rotation(tensors)

        def trial(case: Case) -> Trial | None:
            if case.m > LARGEST_M.get(name, case.m):
                return None
            x = torch.randn(case.m, k).to(input_type)
            product = bind(x)
            return Trial(
                lambda i: product(copies[i]), len(copies), lambda r: values @ x[r].float(), tolerance
            )

        return trial

    ours: _Peers = {name: partial(_ours, constant_b=promise) for name, promise in OURS.items()}
    return {name: partial(prepare, name, lay_out) for name, lay_out in (ours | PEERS[work]).items()}
