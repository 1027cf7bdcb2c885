"""The calls on PyTorch tensors: eagerly, compiled, in graphs and on side streams."""

import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import matmux.torch

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def integers(*shape, device, dtype=E4M3):
    return torch.randint(-3, 4, shape, device=device).float().to(dtype)


def assert_same(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, check_device=False)


def backend_for(device):
    """On the CPU, Inductor would spend most of the tests' time in a C++ compiler."""
    torch._dynamo.reset()
    return CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


@pytest.mark.parametrize(
    "dtype", [E4M3, torch.float8_e5m2, BF16, torch.float16, torch.float32, torch.int8], ids=str
)
def test_batches_work_as_in_linear(device, dtype):
    weight, bias = integers(40, 96, device=device, dtype=dtype), integers(40, device=device, dtype=BF16)
    whole = integers(3, 5, 96, device=device, dtype=dtype)
    for x in (whole, whole[0, 0], whole[:, -1:], whole[:, 1:3], whole.transpose(0, 1), whole[:0]):
        y = matmux.matmul(x, weight.T, bias=bias, out_dtype=torch.float32)
        assert (y.dtype, y.device, y.is_contiguous()) == (torch.float32, x.device, True)
        assert_same(y, torch.nn.functional.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_mm_stands_in(device, by_row):
    a, b = integers(32, 64, device=device), integers(48, 64, device=device).T
    shapes = ((32, 1), (1, 48)) if by_row else ((), ())
    scale_a, scale_b = (2.0 ** torch.randint(-2, 2, shape, device=device) for shape in shapes)
    bias = integers(48, device=device, dtype=BF16)
    for options in [
        {"out_dtype": BF16},
        {"out_dtype": BF16, "bias": bias, "use_fast_accum": True},
        *([] if by_row else [{}]),
    ]:
        ours = matmux.torch.scaled_mm(a, b, scale_a, scale_b, **options)
        if by_row and device == "cpu":  # PyTorch 2.11 has no such kernel.
            theirs = (a.float() @ b.float() * scale_a * scale_b + options.get("bias", 0)).to(BF16)
        else:
            theirs = torch._scaled_mm(a, b, scale_a, scale_b, **options)
        assert ours.dtype == theirs.dtype
        assert_same(ours, theirs)


@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (1, 1), (128, 1)])
@pytest.mark.parametrize(("m", "n", "k"), [(200, 144, 400), (32, 32, 4096), (130, 16, 128), (1, 48, 256)])
def test_scaled_mm_takes_groups_and_blocks(device, rows, columns, m, n, k):
    """`rows` of a, and `columns` of b, share a scale in each 128 of K."""
    a, b = integers(m, k, device=device), integers(n, k, device=device).T
    bias, groups = integers(n, device=device, dtype=BF16), -(-k // 128)
    scale_a = 2.0 ** torch.randint(-2, 2, (groups, -(-m // rows)), device=device).T
    scale_b = 2.0 ** torch.randint(-2, 2, (groups, -(-n // columns)), device=device)
    real_a = a.double() * scale_a.repeat_interleave(rows, 0).repeat_interleave(128, 1)[:m, :k]
    real_b = b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(columns, 1)[:k, :n]
    expected, out = real_a @ real_b + bias, torch.empty(m, n, device=device)

    def product(*operands):
        return matmux.torch.scaled_mm(*operands, bias, out_dtype=torch.float32)

    for call in (
        product,
        make_fx(product, tracing_mode="fake", _allow_non_fake_inputs=True)(a, b, scale_a, scale_b),
    ):
        assert_same(call(a, b, scale_a, scale_b), expected)
    assert matmux.torch.scaled_mm(a, b, scale_a, scale_b, bias, out=out) is out
    assert_same(out, expected)


def test_a_bf16_scale_is_read_after_it_is_widened(device):
    a, b = integers(4, 256, device=device), integers(64, 256, device=device).T
    for power in range(8):
        scale = torch.full((1, 64), 2.0**power, device=device, dtype=BF16)
        y = matmux.matmul(a, b, scale_b=scale, out_dtype=torch.float32, constant_b=True)
        assert_same(y, a.double() @ b.double() * 2**power)


def test_scaled_mm_applies_scale_result(device):
    eights, one = torch.full((16, 16), 8.0, device=device).to(E4M3), torch.ones((), device=device)
    assert matmux.torch.scaled_mm(eights, eights.T, one, one, scale_result=one / 4).float().unique() == 256
    assert matmux.torch.scaled_mm(eights, eights.T, one, one, None, one / 4, BF16).unique() == 1024


def layer(x, weight, scale, bias):
    q, token_scales = matmux.torch.quantize(x + 1)
    y = matmux.torch.matmul(
        q, weight.T, scale_a=token_scales, scale_b=scale, bias=bias, activation="swiglu", out_scale=0.5
    )
    return matmux.torch.scaled_mm(*(q, weight.T, token_scales, scale), out_dtype=BF16), y * 2


def layer_arguments(device, n=64, k=256):
    return (
        integers(n, k, device=device),
        torch.rand(1, n, device=device),
        integers(n, device=device, dtype=BF16),
    )


def test_one_compiled_graph_serves_every_m(device):
    backend, arguments = backend_for(device), layer_arguments(device)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for m in (7, 2, 1, 64, 300):
        x = integers(m, 256, device=device, dtype=BF16)
        torch._dynamo.decorators.mark_unbacked(x, 0)  # unlike mark_dynamic, it does not set M = 1 apart
        for got, expected in zip(compiled(x, *arguments), layer(x, *arguments), strict=True):
            assert got.dtype == expected.dtype
            assert_same(got, expected)
    assert backend.frame_count == 1


def test_group_scales_keep_their_layout_when_compiled(device):
    def product(x, weight, scale):
        q, groups = matmux.torch.quantize(x, "group")
        return matmux.torch.matmul(q, weight.T, scale_a=groups, scale_b=scale), groups + 1

    backend, weight, scale = (
        backend_for(device),
        integers(256, 384, device=device),
        torch.rand(3, 2, device=device),
    )
    compiled = torch.compile(product, backend=backend, fullgraph=True)
    for m in (7, 1, 130):
        x = torch.randn(m, 384, device=device)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        q, groups = matmux.quantize(x, "group")
        result, more = compiled(x, weight, scale)
        assert_same(result, matmux.matmul(q, weight.T, scale_a=groups.contiguous(), scale_b=scale))
        assert_same(more, groups + 1)
    assert backend.frame_count == 1


def test_compiled_with_dynamic_shapes_and_out(device):
    def accumulate(x, b, out):
        return matmux.torch.matmul(x, b, out=out, residual=out, scale_a=2.0)

    backend, b = backend_for(device), integers(24, 16, device=device, dtype=BF16)
    compiled = torch.compile(accumulate, backend=backend, fullgraph=True, dynamic=True)
    for m in (5, 9, 130):
        x, out = integers(2, m, 24, device=device, dtype=BF16), torch.ones(2, m, 16, device=device)
        compiled(x, b, out)
        assert_same(out, 2 * x.double() @ b.double() + 1)
    assert backend.frame_count == 1


def test_the_fake_kernels_match_the_real_ones(device):
    x, (weight, scale, bias) = integers(2, 3, 256, device=device, dtype=BF16), layer_arguments(device)
    ops, given = torch.ops.matmux, torch.ones((), device=device)
    for op, arguments in [
        (
            ops.matmul,
            (x, weight.T.to(BF16), torch.float32, "swiglu", *[None] * 10, False, False, False, None),
        ),
        *(
            (ops.quantize, (x, granularity, torch.int8, None, None, 0.0))
            for granularity in ("tensor", "token", "group")
        ),
        (ops.quantize, (x, "tensor", torch.int8, given, None, 0.0)),
        (ops.quantize, (x, "token", torch.int8, None, None, 0.0, x.float())),
        (ops.rms_norm, (x, x.new_ones(x.shape[-1]), 1e-6, x.float())),
        (ops.linear, (x, weight, None, "swiglu", bias, scale.T, None, None, None, None, False, None)),
    ]:
        assert torch.library.opcheck(op.default, arguments, test_utils="test_faketensor") == {
            "test_faketensor": "SUCCESS"
        }


@pytest.mark.parametrize("granularity", ["tensor", "token", "group"])
def test_a_prefetch_changes_no_result(device, granularity):
    x, weight = torch.randn(5, 400, device=device), integers(3000, 400, device=device)
    for b in (weight.T, weight[:, 1:].T, weight[:1].T, weight[:0].T, weight):
        for got, expected in zip(
            matmux.quantize(x, granularity, prefetch=b), matmux.quantize(x, granularity), strict=True
        ):
            assert_same(got, expected)


def test_a_gradient_is_refused_and_never_dropped(device):
    x, b = torch.ones(2, 8, device=device), torch.ones(8, 4, device=device, requires_grad=True)
    for call in (matmux.matmul, matmux.torch.matmul):
        with pytest.raises(ValueError, match="b requires a gradient"):
            call(x, b)
    with pytest.raises(ValueError, match="x requires a gradient"):
        torch.ops.matmux.quantize(b, "token", E4M3, None, None, 0.0)
    with pytest.raises(Exception, match="requires a gradient"):
        torch.compile(matmux.torch.matmul, backend=backend_for(device), fullgraph=True)(x, b)
    with torch.no_grad():
        assert_same(matmux.matmul(x, b), x @ b)


def test_autograd_notices_an_overwritten_tensor():
    x, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (x * saved).sum()
    matmux.matmul(torch.ones(2, 2), torch.ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: x.double(), "b.dtype is torch.float64"),
        (lambda x: x.to_sparse(), "layout torch.sparse_coo"),
        (lambda x: x.to("meta"), "on meta"),
        (lambda x: torch.complex(x, x).conj().imag, "b is a lazily negated view"),
        (torch._neg_view, "b is a lazily negated view"),
        (lambda x: torch._efficientzerotensor(x.shape), "its storage does not hold"),
    ],
)
def test_a_tensor_that_is_not_plain_memory_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        matmux.matmul(torch.ones(2, 2), make(torch.ones(2, 2)))


@pytest.mark.parametrize("elements_left", [0, 23])
@pytest.mark.parametrize("name", ["a", "b", "residual", "out"])
def test_a_view_of_a_freed_storage_is_refused(device, name, elements_left):
    arguments = {key: torch.ones(6, 4, device=device)[2:] for key in ("a", "b", "residual", "out")}
    arguments[name].untyped_storage().resize_(4 * elements_left)
    with pytest.raises(ValueError, match=f"{name} is a .* its storage does not hold"):
        matmux.matmul(**arguments)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(
            lambda f, x: torch.jit.trace(f, x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace"),
        ),
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: make_fx(f, tracing_mode="fake")(x),
    ],
    ids=["jit", "make_fx", "pre_dispatch", "fake"],
)
def test_a_tracer_records_a_call_or_is_told_why_not(device, trace):
    x, other = (integers(8, 8, device=device, dtype=torch.float32) for _ in range(2))
    with pytest.raises(ValueError, match=r"call matmux\.torch\.matmul"):
        trace(lambda x: matmux.matmul(x, x), x)
    with pytest.raises(ValueError, match=r"call matmux\.torch\.quantize"):
        trace(lambda x: matmux.quantize(x)[1], x)

    def recorded(x):
        q, scale = matmux.torch.quantize(matmux.torch.matmul(x, x))
        return matmux.torch.scaled_mm(q, q.t(), scale, scale.t(), out_dtype=torch.float32)

    assert_same(trace(recorded, x)(other), recorded(other))


def test_a_mode_that_builds_no_graph_lets_a_call_run():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert_same(matmux.matmul(x, x), 2 * x)


def test_devices_must_agree(gpu):
    x = torch.ones(2, 2, device=gpu)
    with pytest.raises(ValueError, match="scale_b is on cpu and a is on cuda:0"):
        matmux.matmul(x, x, scale_b=torch.ones(1))


def test_calls_follow_the_current_stream(gpu):
    a, b = torch.zeros(16, 256, device=gpu, dtype=BF16), torch.ones(256, 64, device=gpu, dtype=BF16)
    matmux.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        a.fill_(1)
        assert matmux.matmul(a, b).unique() == 256


def test_graphs_replay_with_new_values_and_their_own_scratch(gpu):
    n, k = 24, 16383
    x, arguments = integers(13, k, device=gpu, dtype=BF16), layer_arguments(gpu, n, k)
    assert matmux.explain(13, n, k, scales="token")["scratch_bytes"] > 0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(x, *arguments)
    layer(integers(900, k, device=gpu, dtype=BF16), *arguments)
    canaries = [
        torch.ones(size, device=gpu) for size in (1 << 8, 1 << 14, 1 << 18, 1 << 22) for _ in range(8)
    ]
    x.neg_()
    arguments[1].mul_(2)
    graph.replay()
    for got, expected in zip(replayed, layer(x, *arguments), strict=True):
        assert_same(got, expected)
    assert all(canary.unique() == 1 for canary in canaries)


def test_scratch_comes_from_pytorch(gpu):
    a, b, out = (
        integers(512, 4095, device=gpu),
        integers(512, 4095, device=gpu).T,
        torch.empty(512, 512, device=gpu),
    )
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    matmux.matmul(a, b, out=out)
    assert (
        torch.cuda.max_memory_allocated() - before
        >= matmux.explain(512, 512, 4095, out_dtype="f32")["scratch_bytes"]
        > 0
    )
    assert torch.cuda.memory_allocated() == before
    assert_same(out, a.double() @ b.double())


def test_hooks_as_text(gpu):
    a, b, gain = integers(5, 64, device=gpu), integers(32, 64, device=gpu).T, torch.arange(32.0, device=gpu)
    expected = a.double() @ b.double()
    assert_same(
        matmux.matmul(a, b, out_dtype="f32", epilogue="v * gain[col]", buffers={"gain": gain}),
        expected * gain,
    )
    flipped = torch.empty(32, 5, device=gpu)
    assert matmux.matmul(a, b, sink="to(col, row) = v", buffers={"to": flipped}) is None
    assert_same(flipped, expected.T)


def test_another_librarys_gpu_arrays(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a, out = cupy.ones((2048, 2048), "float32"), cupy.zeros((2048, 2048), "float32")
        matmux.matmul(a, a, out=out)
        assert out.min() == 2048
