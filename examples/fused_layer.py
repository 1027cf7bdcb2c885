"""The linear part of a Llama 8B layer in FP8, in seven kernels, timed against torch.compile.

Two RMSNorms, four projections with static per-tensor scales, SwiGLU and two residual adds. Attention is
left out: the queries stand in for its output. Needs a Hopper GPU.
"""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import matmux

WIDTH, HIDDEN, QKV = 4096, 14336, 6144
LAYERS = 4  # far more weights than L2 holds
E4M3 = torch.float8_e4m3fn


class Projection:
    def __init__(self, n: int, k: int) -> None:
        weight, self.weight_scale = matmux.quantize(torch.randn(n, k, device="cuda") / k**0.5, "tensor")
        self.b = weight.T
        self.input_scale = torch.tensor(1 / 16, device="cuda")
        self.inverse_input_scale = 1 / self.input_scale

    def quantize(self, x: Tensor, norm_weight: Tensor | None = None) -> Tensor:
        return matmux.quantize(x, "tensor", scale=self.input_scale, norm_weight=norm_weight, prefetch=self.b)[
            0
        ]

    def multiply(self, q: Tensor, residual: Tensor | None = None) -> Tensor:
        return matmux.matmul(
            q, self.b, scale_a=self.input_scale, scale_b=self.weight_scale, residual=residual, constant_b=True
        )

    def swiglu(self, q: Tensor, consumer: "Projection") -> Tensor:
        """Its result is already quantised for the next projection."""
        return matmux.matmul(
            q,
            self.b,
            scale_a=self.input_scale,
            scale_b=self.weight_scale,
            activation="swiglu",
            out_scale=consumer.inverse_input_scale,
            out_dtype=E4M3,
            constant_b=True,
        )

    def by_torch(self, x: Tensor) -> Tensor:
        q = (x.float() * self.inverse_input_scale).clamp(-448, 448).to(E4M3)
        return torch._scaled_mm(q, self.b, self.input_scale, self.weight_scale, out_dtype=torch.bfloat16)


class Layer:
    def __init__(self) -> None:
        self.norms = [1 + torch.randn(WIDTH, device="cuda", dtype=torch.bfloat16) / 8 for _ in range(2)]
        self.qkv, self.o = Projection(QKV, WIDTH), Projection(WIDTH, WIDTH)
        self.gate_up, self.down = Projection(2 * HIDDEN, WIDTH), Projection(WIDTH, HIDDEN)

    def by_matmux(self, x: Tensor) -> Tensor:
        queries = self.qkv.multiply(self.qkv.quantize(x, self.norms[0]))[:, :WIDTH]
        x = self.o.multiply(self.o.quantize(queries), residual=x)
        hidden = self.gate_up.swiglu(self.gate_up.quantize(x, self.norms[1]), self.down)
        return self.down.multiply(hidden, residual=x)

    def by_torch(self, x: Tensor) -> Tensor:
        queries = self.qkv.by_torch(rms_norm(x, [WIDTH], self.norms[0], 1e-6))[:, :WIDTH]
        x = x + self.o.by_torch(queries)
        gate, up = self.gate_up.by_torch(rms_norm(x, [WIDTH], self.norms[1], 1e-6)).chunk(2, -1)
        return x + self.down.by_torch(silu(gate) * up)


def capture(
    forward: Callable[[Layer, Tensor], Tensor], layers: list[Layer], x: Tensor
) -> torch.cuda.CUDAGraph:
    forward(layers[0], x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers * LAYERS:
            x = forward(layer, x)
    return graph


def microseconds_a_layer(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # hides the launch of the one that is timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end)) / LAYERS**2


def main() -> None:
    torch.manual_seed(0)
    layers = [Layer() for _ in range(LAYERS)]
    compiled = torch.compile(Layer.by_torch, fullgraph=True, dynamic=False)
    print(f"{torch.cuda.get_device_name()}, us a layer\n{'M':>6}{'torch.compile':>15}{'matmux':>10}")
    for m in (1, 16, 64, 256, 2048):
        x = torch.randn(m, WIDTH, device="cuda", dtype=torch.bfloat16)
        expected = compiled(layers[0], x)
        assert (layers[0].by_matmux(x) - expected).norm() < 0.05 * expected.norm()
        graphs = [capture(forward, layers, x) for forward in (compiled, Layer.by_matmux)]
        rounds = [[microseconds_a_layer(graph) for graph in graphs] for _ in range(15)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"{m:6}{theirs:15.1f}{ours:10.1f}{theirs / ours:8.2f}x", flush=True)


if __name__ == "__main__":
    main()
