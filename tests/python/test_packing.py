"""pack, unpack, and products on packed weights."""

import copy
import io

import ml_dtypes
import numpy as np
import pytest
import torch
from four_bits import random_parts, values_of
from test_torch import assert_same, backend_for, integers

import matmux.torch

BF16 = torch.bfloat16
FORMS = [
    ("int4", {}),
    ("int4", {"group": 32, "has_zeros": True}),
    ("int4", {"group": 288}),
    ("mxfp4", {}),
    ("nvfp4", {}),
]


def packed_from(format, parts):
    return matmux.pack(parts["codes"], format, **{name: p for name, p in parts.items() if name != "codes"})


@pytest.mark.parametrize(("format", "form"), FORMS, ids=str)
@pytest.mark.parametrize("shape", [(40, 288), (3, 17, 288)], ids=str)
def test_a_checkpoints_numbers_stay_unchanged(device, format, form, shape):
    parts = random_parts(format, *shape, device=device, **form)
    weight, values = packed_from(format, parts), values_of(format, **parts)
    assert (weight.shape, weight.T.shape) == (values.shape, values.mT.shape)
    assert (weight.format, weight.group, weight.memory.device) == (format, parts["group"], values.device)
    assert_same(matmux.unpack(weight), values)
    assert_same(matmux.unpack(weight.T, BF16), values.mT)
    for name, part in matmux.unpack_codes(weight).items():
        assert part.dtype == parts[name].dtype
        assert_same(part, parts[name])
    torch.save(weight.T, file := io.BytesIO())
    for copied in (copy.deepcopy(weight.T), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same(matmux.unpack(copied), values.mT)

    if len(shape) == 3:
        assert_same(matmux.unpack(weight[1:]), values[1:])
        weight, values = weight[2], values[2]
    x, bias = integers(2, 3, 288, device=device, dtype=BF16), integers(len(values), device=device, dtype=BF16)
    y = matmux.matmul(x, weight.T, bias=bias, scale_a=0.5, out_dtype=torch.float32)
    assert_same(y, 0.5 * x.float() @ values.T + bias)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_wide_weight_is_rounded(device, format):
    wide = torch.nn.Parameter(torch.randn(64, 512, device=device, dtype=BF16))
    weight = matmux.pack(wide, format)
    assert weight.nbytes < 0.29 * wide.nbytes
    assert (matmux.unpack(weight) - wide).norm() < 0.13 * wide.norm()


@pytest.mark.parametrize("compresses", [True, False])
def test_lossless_returns_every_bit(device, compresses):
    wide = torch.randn(2, 64, 512, device=device).to(BF16)
    wide[0, 0, :3] = torch.tensor([0, torch.inf, torch.nan])
    if not compresses:
        wide[..., ::2] = 0
    weight = matmux.pack(wide, "lossless")
    assert (weight.format, weight.is_compressed) == ("lossless", compresses)
    assert weight.nbytes <= (0.76 if compresses else 1) * wide.nbytes
    assert torch.equal(matmux.unpack(weight).view(torch.int16), wide.view(torch.int16))
    assert_same(matmux.matmul(torch.eye(512, device=device, dtype=BF16), weight[1].T), wide[1].T)


def test_numpy_arrays_are_packed_in_numpys_memory():
    codes = np.full((3, 64), 0x33, np.uint8)
    weight = matmux.pack(codes, "int4", scale=np.full((3, 1), 0.5), zero=np.zeros((3, 1), np.uint8))
    assert isinstance(weight.memory, np.ndarray)
    assert matmux.matmul(np.ones(128, np.float16), weight.T).tolist() == [192] * 3
    scale = np.full((3, 8), 8, ml_dtypes.float8_e4m3fn)
    assert (matmux.unpack(matmux.pack(codes, "nvfp4", scale=scale, global_scale=0.25)) == 3).all()
    scale = np.full((3, 4), 4, ml_dtypes.float8_e8m0fnu)
    assert (matmux.unpack(matmux.pack(codes, "mxfp4", scale=scale)) == 6).all()


def test_mistakes_are_named():
    parts = random_parts("int4", 16, 256)
    codes, scale, weight, x = parts["codes"], parts["scale"], packed_from("int4", parts), torch.ones(1, 256)
    stale = matmux.PackedWeight(weight.memory, weight.form + "1", True)
    for mistake, message in [
        (lambda: matmux.pack([[1.0]], "int4"), "must be a NumPy array or a PyTorch tensor"),
        (lambda: matmux.pack(x, "int3"), "int3"),
        (lambda: matmux.pack(x[0], "int4"), "at least 2 dimension"),
        (lambda: matmux.pack(x, "lossless"), "must be bf16"),
        (lambda: matmux.pack(codes, "int4"), "need their scale"),
        (lambda: matmux.pack(codes.int(), "int4", scale=scale), "codes must be an array of uint8"),
        (lambda: matmux.pack(codes, "int4", scale=scale, group=64), r"scale must be \(16,4\)"),
        (
            lambda: matmux.pack(codes, "nvfp4", scale=scale, global_scale=x[0]),
            "global_scale must be a number",
        ),
        (lambda: matmux.unpack(x), "must come from pack"),
        (lambda: weight[0], "only between the matrices"),
        (lambda: matmux.matmul(x, weight), r"passed as b\.T"),
        (lambda: matmux.matmul(x, weight.T, scale_b=2), "has its own scales"),
        (lambda: matmux.matmul(x, stale), "not packed by this release"),
        (lambda: matmux.matmul(x, matmux.PackedWeight(weight.memory[:64], weight.form).T), "at least"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            mistake()


def test_one_compiled_graph_serves_every_m(device):
    parts = random_parts("int4", 48, 256, device=device)
    weight, backend = packed_from("int4", parts), backend_for(device)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def layer(x):
        return matmux.torch.matmul(x, weight.T, activation="relu", out_dtype=torch.float32) + 1

    for m in (3, 70):
        x = integers(m, 256, device=device, dtype=BF16)
        assert_same(layer(x), (x.float() @ values_of("int4", **parts).T).relu() + 1)
    assert backend.frame_count == 1


def test_pytorch_counts_the_memory_and_a_graph_replays(gpu):
    parts, x = random_parts("mxfp4", 256, 512, device=gpu), integers(4, 512, device=gpu, dtype=BF16)
    before = torch.cuda.memory_allocated()
    weight = packed_from("mxfp4", parts)
    assert 0 <= torch.cuda.memory_allocated() - before - weight.nbytes < 512
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = matmux.matmul(x, weight.T, out_dtype=torch.float32)
    x.neg_()
    graph.replay()
    assert_same(y, x.float() @ values_of("mxfp4", **parts).T)
