"""Batched and grouped products in BF16. For groups, M is the mean number of rows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import matmux
from bench.peers import routing
from bench.peers.timing import rotation
from bench.peers.trials import OURS, Case, Contender, Trial
from bench.peers.weights import BF16, Weight

TOLERANCE = 0.02


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offsets)


def contenders(work: str, count: int, m: int, n: int, k: int) -> dict[str, Contender]:
    weight = Weight("bf16", count, n, k)

    def prepare(multiply: Callable[..., Tensor]) -> Callable[[Case], Trial]:
        copies = [own[0].mT for own in rotation([weight.data])]

        def batched(_: Case) -> Trial:
            a = torch.randn(count, m, k, dtype=BF16)
            return Trial(
                lambda i: multiply(a, copies[i]),
                len(copies),
                lambda matrix: a[matrix].float() @ weight.values(matrix).T,
                TOLERANCE,
            )

        def grouped(case: Case) -> Trial:
            a = torch.randn(count * m, k, dtype=BF16)
            groups = routing.draw(len(a), count, 1, case.is_skewed, 0).flatten().sort().values
            ends = groups.bincount(minlength=count).cumsum(0).int().to(a.device)
            return Trial(
                lambda i: multiply(a, copies[i], offsets=ends),
                len(copies),
                lambda row: weight.values(int(groups[row])) @ a[row].float(),
                TOLERANCE,
            )

        return batched if work == "batched" else grouped

    products: dict[str, Callable[..., Tensor]] = {
        name: partial(matmux.matmul, constant_b=promise) for name, promise in OURS.items()
    }
    products |= {"torch.bmm": torch.bmm} if work == "batched" else {"torch._grouped_mm": _grouped_mm}
    return {name: partial(prepare, multiply) for name, multiply in products.items()}
