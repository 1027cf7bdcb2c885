"""Times matmux on the CPU beside NumPy and PyTorch, in turns, through the Python interface."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import matmux

SHAPES = [
    (2048, 2048, 2048),
    (1, 4096, 14336),
    (4, 4096, 14336),
    (32, 4096, 4096),
    (333, 1536, 576),
    (1, 576, 576),
]


def least_ms(*calls: Callable[[], object]) -> list[float]:
    """The least time of each call, since other programs on the machine only ever add to it."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(5):
        for call, record in zip(calls, times, strict=True):
            time.sleep(0.15)  # the other library's threads spin for a while after their work
            deadline = time.perf_counter() + 0.1
            call()
            enough = len(record) + 1
            while (start := time.perf_counter()) < deadline or len(record) < enough:
                call()
                record.append(time.perf_counter() - start)
    return [1e3 * min(record) for record in times]


def report(
    shape: tuple[int, int, int], title: str, peer: Callable[[], object], ours: Callable[[], object]
) -> None:
    theirs_ms, ours_ms = least_ms(peer, ours)
    print(
        f"{shape!s:20} {title:36} {theirs_ms:9.3f} ms {ours_ms:9.3f} ms {theirs_ms / ours_ms:6.2f}x",
        flush=True,
    )


def main() -> None:
    print(f"{'(M,N,K)':20} {'':36} {'peer':>12} {'matmux':>12}")
    for shape in SHAPES:
        m, n, k = shape
        x, weight = torch.randn(m, k), torch.randn(n, k)
        for layout, b in [("(K,N)", weight.T.contiguous().numpy()), ("(N,K)", weight.T.numpy())]:
            np.testing.assert_allclose(matmux.matmul(x.numpy(), b), x.numpy() @ b, atol=1e-4 * k**0.5)
            report(
                shape,
                f"FP32 {layout} against NumPy",
                partial(np.matmul, x.numpy(), b),
                partial(matmux.matmul, x.numpy(), b),
            )
        x, weight = x.bfloat16(), weight.bfloat16()
        linear = partial(torch.nn.functional.linear, x, weight)
        report(shape, "BF16 against PyTorch", linear, partial(matmux.matmul, x, weight.T))
        (a, scale_a), (w, scale_w) = matmux.quantize(x), matmux.quantize(weight)
        report(
            shape,
            "FP8 against PyTorch's BF16",
            linear,
            partial(matmux.matmul, a, w.T, scale_a=scale_a, scale_b=scale_w.T),
        )
        for packed in ("int4", "mxfp4", "nvfp4", "lossless"):
            ours = partial(matmux.matmul, x, matmux.pack(weight, packed).T)
            report(shape, f"{packed} against PyTorch's BF16", linear, ours)
        a, w = (matmux.quantize(wide, dtype="i8")[0] for wide in (x, weight))
        report(shape, "INT8 against PyTorch", partial(torch._int_mm, a, w.T), partial(matmux.matmul, a, w.T))


if __name__ == "__main__":
    main()
