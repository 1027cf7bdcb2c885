"""Batched and grouped products, and the routed layer."""

import numpy as np
import pytest
import torch
from four_bits import random_parts, values_of
from test_packing import packed_from
from test_torch import assert_same, backend_for, integers
from tiny_models import error
from torch.nn.functional import gelu, silu

import matmux.torch
from matmux.torch.scaled_weight import ScaledWeight

E4M3, BF16, F32 = torch.float8_e4m3fn, torch.bfloat16, torch.float32
E, M, N, K = 3, 5, 24, 256


def powers(*shape, device):
    return 2.0 ** torch.randint(-2, 2, shape, device=device)


def eager_and_compiled(function, device):
    return function, torch.compile(function, backend=backend_for(device), fullgraph=True)


def test_a_batch_works_as_in_torch(device):
    a, b = (
        integers(M, E, K, device=device, dtype=BF16).transpose(0, 1),
        integers(E, N, K, device=device, dtype=BF16).mT,
    )
    bias, residual = integers(E, N, device=device, dtype=BF16), integers(E, M, N, device=device, dtype=BF16)
    for multiply in eager_and_compiled(matmux.torch.matmul, device):
        for left, right in [(a, b), (a[0], b), (a[:1], b), (a, b[:1])]:
            assert_same(multiply(left, right, out_dtype=F32), left.float() @ right.float())
        y = multiply(a, b, bias=bias, residual=residual, out_dtype=F32)
        assert_same(y, a.float() @ b.float() + bias[:, None] + residual)
    assert_same(matmux.matmul(a, b, bias=bias[0], out_dtype=F32), a.float() @ b.float() + bias[0])


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [((), (E,)), ((E,), ()), ((E, M), (E, N)), ((E, M, 1), (E, 1, N)), ((E, M, 2), (E, 2, 1))],
    ids=str,
)
def test_scales_gain_a_leading_dimension(device, of_a, of_b):
    a, b = integers(E, M, K, device=device), integers(E, N, K, device=device).mT
    scale_a, scale_b = powers(*of_a, device=device), powers(*of_b, device=device)
    for_a = scale_a.reshape(*of_a, *[1] * (3 - len(of_a)))
    for_b = scale_b[:, None] if len(of_b) == 2 else scale_b.reshape(*of_b, *[1] * (3 - len(of_b)))
    for_a, for_b = (
        for_a.repeat_interleave(K // for_a.shape[2], 2),
        for_b.repeat_interleave(K // for_b.shape[1], 1),
    )
    y = matmux.matmul(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=F32)
    assert_same(y, (a.float() * for_a) @ (b.float() * for_b))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_groups_write_their_own_rows_and_no_others(device, index_type):
    parts = random_parts("int4", E, N, K, device=device)
    b, values = packed_from("int4", parts).T, values_of("int4", **parts).mT
    a, sizes = (
        integers(E, M, K, device=device, dtype=BF16),
        torch.tensor([3, 0, 5], dtype=index_type, device=device),
    )
    rows, exists = a.flatten(0, 1), (torch.arange(M, device=device) < sizes[:, None])[..., None]
    by_offsets = torch.cat(
        [rows[:3].float() @ values[0], rows[3:8].float() @ values[2], rows.new_full((7, N), 7)]
    )

    def grouped(a, **how):
        return matmux.torch.matmul(a, b, out=a.new_full((*a.shape[:-1], N), 7, dtype=F32), **how)

    for multiply in eager_and_compiled(grouped, device):
        assert_same(multiply(a.where(exists, torch.nan), counts=sizes), (a.float() @ values).where(exists, 7))
        assert_same(multiply(rows, offsets=sizes.cumsum(0, dtype=index_type)), by_offsets)


def gated(h, activation, limit=None, interleaved=False):
    if activation == "gelu":
        return gelu(h)
    gate, up = (h[..., ::2], h[..., 1::2]) if interleaved else h.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return {"swiglu": silu, "geglu": gelu}[activation](gate) * up


FORMS = [
    {"activation": "swiglu", "limit": 0.5},
    {"activation": "geglu"},
    {"activation": "swiglu_oai", "limit": 1.0, "interleaved": True},
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_dense_product_takes_the_experts_activations(device, form):
    a, b = torch.randn(M, K, device=device), torch.randn(N, K, device=device).T / 16
    for multiply in eager_and_compiled(matmux.torch.matmul, device):
        torch.testing.assert_close(multiply(a, b, **form), gated(a @ b, **form), atol=1e-4, rtol=1e-4)


def routed(x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, activation="swiglu", **form):
    """Every expert on every token, of which the chosen are then summed."""
    h = x.float() @ gate_up.float().mT + (0 if gate_up_bias is None else gate_up_bias[:, None])
    y = gated(h, activation, **form) @ down.float().mT + (0 if down_bias is None else down_bias[:, None])
    shares = (weights.float() * (ids == torch.arange(len(y), device=x.device)[:, None, None])).sum(
        -1, keepdim=True
    )
    return (shares * y).sum(0)


def routing(tokens, device):
    ids = torch.randint(-1, E + 1, (tokens, 2), device=device)
    ids[0, 0] = 1
    return ids, torch.rand(tokens, 2, device=device)


def wide_experts(device, rows=256):
    shapes = ((E, rows, K), (E, K, 128))
    return [(torch.randn(shape, device=device) / shape[2] ** 0.5).to(BF16) for shape in shapes]


@pytest.mark.parametrize("form", [*FORMS, {"activation": "gelu"}], ids=str)
@pytest.mark.parametrize("sorts", [None, True])
def test_the_routed_layer_with_its_options(device, form, sorts):
    experts = wide_experts(device, 128 if form["activation"] == "gelu" else 256)
    biases = {
        f"{name}_bias": torch.randn(w.shape[:2], device=device)
        for name, w in zip(("gate_up", "down"), experts, strict=True)
    }
    (x, residual), (ids, weights) = torch.randn(2, 6, K, device=device, dtype=BF16), routing(6, device)
    expected = routed(x, *experts, ids, weights, **biases, **form) + residual
    x, ids, weights, residual = (tensor.unflatten(0, (2, 3)) for tensor in (x, ids.int(), weights, residual))
    y = matmux.moe(x, *experts, ids, weights, residual=residual, out=residual, sorts=sorts, **biases, **form)
    assert y is residual
    assert error(y.flatten(0, 1), expected) < 0.008


@pytest.mark.parametrize("kind", ["tensor", "channel", "block", "int4", "mxfp4", "nvfp4", "lossless"])
def test_quantised_experts_eagerly_and_in_one_graph(device, kind):

    if kind in ("tensor", "channel", "block"):
        weights = [ScaledWeight.quantize(wide, kind) for wide in wide_experts(device)]
        experts, values = [w.codes for w in weights], [w.dequantize() for w in weights]
        scales = [w.weight_scale[..., 0] if kind == "channel" else w.weight_scale for w in weights]
    else:
        experts, scales = [matmux.pack(wide, kind) for wide in wide_experts(device)], [None, None]
        values = map(matmux.unpack, experts)
    values, backend = list(values), backend_for(device)

    def layer(x, ids, weights):
        return matmux.torch.moe(x, *experts, ids, weights, gate_up_scale=scales[0], down_scale=scales[1])

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (7, 90):
        x, choices = torch.randn(tokens, K, device=device, dtype=BF16), routing(tokens, device)
        assert error(layer(x, *choices), routed(x, *values, *choices)) < (
            0.008 if scales[0] is None else 0.07
        )
        assert torch.equal(compiled(x, *choices), layer(x, *choices))
    assert backend.frame_count == 1


def test_a_batch_invariant_row_has_the_same_bits_in_any_company(device):
    experts, x, (ids, weights) = (
        wide_experts(device),
        torch.randn(70, K, device=device, dtype=BF16),
        routing(70, device),
    )
    for call in (
        lambda rows: matmux.moe(
            x[rows], *experts, ids[rows], weights[rows], batch_invariant=True, out_dtype=F32
        ),
        lambda rows: matmux.matmul(x[rows], experts[0][0].T, batch_invariant=True, out_dtype=F32),
    ):
        whole = call(slice(None))
        for rows in (slice(0, 1), slice(5, 22)):
            assert torch.equal(call(rows), whole[rows])


def test_a_graph_replays_with_new_routing(gpu):
    experts, x, (ids, weights) = (
        wide_experts(gpu),
        torch.randn(40, K, device=gpu, dtype=BF16),
        routing(40, gpu),
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = matmux.moe(x, *experts, ids, weights)
    for _ in range(3):
        ids.copy_(routing(40, gpu)[0])
        graph.replay()
        assert torch.equal(y, matmux.moe(x, *experts, ids, weights))


def test_numpy_arrays_and_ids_that_are_elsewhere():
    gate_up, down = np.ones((2, 1, 1), np.float32), np.float32([1, 2]).reshape(2, 1, 1)
    x, ids = np.ones((2, 1), np.float32), np.array([[1, -1], [-1, 2**40]])
    assert matmux.moe(x, gate_up, down, ids, np.full((2, 2), 0.5, np.float32), activation=None).tolist() == [
        [1],
        [0],
    ]
    assert matmux.matmul(x, down, offsets=np.array([1, 2])).tolist() == [[1], [2]]


def test_mistakes_are_named():
    (gate_up, down), x, (ids, weights) = wide_experts("cpu"), torch.ones(M, K, dtype=BF16), routing(M, "cpu")
    for mistake, message in [
        (lambda: matmux.moe(x, gate_up[0], down, ids, weights), r"gate_up must be \(E,N,K\)"),
        (lambda: matmux.moe(x, gate_up, down, ids.float(), weights), "ids must be int32 or int64"),
        (lambda: matmux.moe(x, gate_up, down, ids[1:], weights), r"ids must be \(5,2\)"),
        (lambda: matmux.moe(x, gate_up, down, ids, weights[:, :1]), r"weights must be \(5,2\)"),
        (lambda: matmux.moe(x, gate_up, down[..., :64], ids, weights), "its down"),
        (lambda: matmux.moe(x, gate_up, down, ids, weights, down_config="nonsense"), "nonsense"),
        (lambda: matmux.matmul(x, gate_up.mT, offsets=ids), "offsets must have exactly 1 dimension"),
        (lambda: matmux.matmul(x, gate_up.mT, offsets=ids[:, 0]), r"offsets must be \(1,3\)"),
        (lambda: matmux.matmul(x.expand(2, M, K), gate_up.mT), "b must be a batch of 2"),
        (lambda: matmux.matmul(x[None, None], gate_up.mT), "a must have at most 3"),
        (lambda: matmux.matmul(x, gate_up.mT, out=x), r"out must be \(3,5,256\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()
