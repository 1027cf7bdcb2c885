"""The calls on NumPy arrays, and those that take shapes."""

import ast
import json
import multiprocessing
import re
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import matmux

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32).astype(dtype)


def exact(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        (np.float32, np.float32),
        (np.float16, np.float16),
        (BF16, BF16),
        (E4M3, BF16),
        (ml_dtypes.float8_e5m2, BF16),
        (ml_dtypes.float8_e4m3fnuz, BF16),
        (np.int8, np.int32),
    ],
)
def test_each_type_has_its_default_result(dtype, out_dtype):
    a, b = integers(5, 20, dtype=dtype), integers(20, 7, dtype=dtype)
    c = matmux.matmul(a, b)
    assert c.dtype == out_dtype
    np.testing.assert_array_equal(exact(c), exact(a) @ exact(b))


def test_scaled_int8_gives_bf16_and_out_dtype_takes_any_spelling():
    a, b = integers(2, 8, dtype=np.int8), integers(8, 3, dtype=np.int8)
    assert matmux.matmul(a, b, scale_a=np.float32(0.5)).dtype == BF16
    for spelling in (np.float32, np.dtype("f4"), "float32", "f32"):
        assert matmux.matmul(a, b, out_dtype=spelling).dtype == np.float32


def scrambled(random, x):
    """The same values, with the dimensions stored in any order, some reversed, and with gaps."""
    order = random.permutation(x.ndim)
    steps = tuple(slice(None, None, int(random.choice([1, 1, -1, 2]))) for _ in order)
    stored = np.zeros([2 * x.shape[i] for i in order], x.dtype)[steps].transpose(np.argsort(order))
    view = stored[tuple(map(slice, x.shape))]
    view[...] = x
    return view


@pytest.mark.parametrize("seed", range(60))
def test_any_leading_dimensions_strides_and_scales(seed):
    random = np.random.default_rng(seed)
    leading = tuple(random.integers(0 if seed % 10 == 0 else 1, 5, random.integers(0, 4)))
    n, k = int(random.integers(1, 200)), int(random.integers(1, 300))
    a, b = integers(*leading, k, dtype=E4M3, seed=seed), integers(k, n, dtype=E4M3, seed=seed + 1)
    by_block = random.random() < 0.5
    groups = -(-k // 128) if by_block else 1
    scale_a = (2.0 ** random.integers(-2, 3, (*leading, groups))).astype(np.float32)
    scale_b = (2.0 ** random.integers(-2, 3, (groups, -(-n // 128) if by_block else n))).astype(np.float32)
    bias, residual = integers(n), integers(*leading, n, seed=2)

    block = 128 if by_block else k
    scaled_a = exact(a) * scale_a.repeat(block, -1)[..., :k]
    scaled_b = exact(b) * scale_b.repeat(block, 0)[:k].repeat(128 if by_block else 1, 1)[:, :n]
    arguments = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, "residual": residual}
    c = matmux.matmul(
        scrambled(random, a),
        scrambled(random, b),
        **{name: scrambled(random, x) for name, x in arguments.items()},
        activation="relu",
        out_scale=0.5,
        out_dtype=np.float32,
    )
    assert c.shape == (*leading, n)
    np.testing.assert_array_equal(c, (np.maximum(scaled_a @ scaled_b + bias, 0) + residual) / 2)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_scales_may_have_16_bits(dtype):
    a, b, scale = integers(3, 9), integers(9, 3), np.array([1, 0.5, 3], dtype)
    c = matmux.matmul(a, b, scale_a=scale, scale_b=scale, out_scale=scale[2:], constant_b=True)
    np.testing.assert_array_equal(c, np.outer(exact(scale), exact(scale)) * (a @ b) * 3)


@pytest.mark.parametrize(("n", "k"), [(32, 4096), (2, 129), (128, 16384)])
def test_a_scale_that_fits_channels_and_blocks_must_be_named(n, k):
    a, b = integers(3, k), integers(k, n)
    scale = (2.0 ** (np.arange(n) % 3)).astype(np.float32).reshape(n, 1)
    groups, by_block = np.ones((3, n), np.float32), a @ (b * scale.repeat(128, 0)[:k])
    for scale_a in (None, groups):
        with pytest.raises(ValueError, match=rf"\({n},1\) is ambiguous .* scale_b_per='channel'"):
            matmux.matmul(a, b, scale_a=scale_a, scale_b=scale)
    np.testing.assert_array_equal(matmux.matmul(a, b, scale_b=scale, scale_b_per="channel"), a @ b * scale.T)
    np.testing.assert_array_equal(matmux.matmul(a, b, scale_b=scale, scale_b_per="block"), by_block)
    as_stored = scale.reshape(1, n)
    np.testing.assert_array_equal(matmux.matmul(a, b, scale_a=groups, scale_b=as_stored.T), by_block)
    with pytest.raises(ValueError, match="not a scale per block"):
        matmux.matmul(a, b, scale_b=as_stored, scale_b_per="block")


def test_vectors_are_scales_for_tokens_and_channels():
    a, b, scale = integers(3, 9), integers(9, 3), np.float32([1, 2, 4])
    np.testing.assert_array_equal(matmux.matmul(a, b, scale_a=scale), scale[:, None] * (a @ b))
    np.testing.assert_array_equal(matmux.matmul(a, b, scale_b=scale), scale * (a @ b))


def test_out_is_written_in_place_and_may_be_the_residual():
    a, b, whole = integers(2, 3, 9), integers(9, 4), integers(2, 3, 8)
    expected = np.concatenate([a @ b + whole[..., :4], whole[..., 4:]], -1)
    out = whole[..., :4]
    assert matmux.matmul(a, b, out=out, residual=out) is out
    np.testing.assert_array_equal(whole, expected)


def test_swiglu_halves_the_columns():
    a, b = integers(3, 9) / 4, integers(9, 8)
    gate, up = np.split(exact(a) @ b, 2, -1)
    np.testing.assert_allclose(
        matmux.matmul(a, b, activation="swiglu"), gate / (1 + np.exp(-gate)) * up, rtol=1e-5
    )


class Foreign:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_any_dlpack_array_works_with_out():
    a, b, c = integers(3, 9), integers(4, 9).T, np.empty((3, 4), np.float32)
    matmux.matmul(Foreign(a), Foreign(b), out=Foreign(c))
    np.testing.assert_array_equal(c, a @ b)
    with pytest.raises(TypeError, match="pass out="):
        matmux.matmul(Foreign(a), Foreign(b))


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"b": integers(5, 8)},
            ValueError,
            "a is (2,3,8) and b is (5,8); a weight stored (N,K) is passed as b.T",
        ),
        ({"b": integers(1, 1, 8, 5)}, ValueError, "b must have at most 3 dimension(s), but it is (1,1,8,5)"),
        ({"a": np.float32(1)}, ValueError, "a must have at least 1 dimension(s), but it is ()"),
        ({"a": np.ones((2, 3, 8))}, TypeError, "a.dtype is float64"),
        ({"a": integers(2, 3, 8).astype(">f4")}, TypeError, "a.dtype is >f4"),
        ({"a": np.ma.array(integers(2, 3, 8))}, TypeError, "a is a masked array"),
        (
            {"a": [[1.0]]},
            TypeError,
            "a must be a NumPy array, PyTorch tensor or DLPack array, but it is a list",
        ),
        ({"b": None}, TypeError, "b must be a NumPy array"),
        ({"b": integers(8, 5, dtype=np.float16)}, TypeError, "a is f32 and b is f16"),
        ({"bias": np.zeros(5, [("x", "f4"), ("y", "i1")])["x"]}, ValueError, "bias's strides must be whole"),
        ({"bias": integers(4)}, ValueError, "bias must be (1,5), but it is (1,4)"),
        (
            {"residual": integers(3, 2, 5)},
            ValueError,
            "residual must be (2,3,5), as a is (2,3,8), but it is (3,2,5)",
        ),
        ({"scale_a": integers(3, 2, 1)}, ValueError, "scale_a must be (2,3,1)"),
        ({"scale_a": integers(4)}, ValueError, "(6,1) per token or (6,1) per group, but it is (4,1)"),
        ({"scale_b": integers(5, 1)}, ValueError, "scale_b must be one number, (1,5) per channel"),
        ({"scale_b": integers(5, dtype=np.int8)}, TypeError, "scale_b must be f32, but it is i8"),
        ({"scale_b": "2"}, TypeError, "scale_b must be"),
        ({"out": integers(6, 5)}, ValueError, "out must be (2,3,5)"),
        ({"out": read_only(integers(2, 3, 5))}, ValueError, "out must be writable"),
        (
            {"out": integers(3, 2, 5).swapaxes(0, 1)},
            ValueError,
            "one stride must step through the rows of out",
        ),
        ({"out_dtype": "float16"}, TypeError, "out is f32, but out_dtype is f16"),
        ({"out_dtype": np.float64}, TypeError, "out_dtype is <class 'numpy.float64'>"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh'"),
        ({"pdl": "soon"}, ValueError, "pdl must be one of off, on, at_beginning, no_wait, but it is 'soon'"),
        ({"split_k": 0}, ValueError, "split_k must be at least 1, but it is 0"),
        ({"epilogue": "v * v"}, ValueError, "need a GPU"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(change, error, words):
    arguments = {"a": integers(2, 3, 8), "b": integers(8, 5), "out": integers(2, 3, 5)} | change
    before = arguments["out"].copy()
    with pytest.raises(error, match=re.escape(words)):
        matmux.matmul(**arguments)
    np.testing.assert_array_equal(arguments["out"], before)


@pytest.mark.parametrize(
    ("granularity", "shape"), [("tensor", ()), ("token", (2, 3, 1)), ("group", (2, 3, 3))]
)
def test_quantize_gives_what_matmul_takes(granularity, shape):
    x = np.random.default_rng(0).normal(size=(2, 3, 300)).astype(np.float32)
    q, scale = matmux.quantize(x, granularity=granularity)
    assert (q.dtype, q.shape, scale.dtype, scale.shape) == (E4M3, x.shape, np.float32, shape)
    restored = matmux.matmul(q, np.eye(300).astype(E4M3), scale_a=scale, out_dtype="f32")
    np.testing.assert_allclose(restored, x, rtol=2**-4, atol=scale.max() * 2**-10)


def test_quantize_with_a_given_scale_a_norm_and_another_type():
    x, weight = integers(4, 16) + 0.25, integers(16)
    q, _ = matmux.quantize(x, "tensor", dtype=np.int8, scale=np.array(0.125, np.float32), norm_weight=weight)
    normed = x / np.sqrt((exact(x) ** 2).mean(-1, keepdims=True) + 1e-6) * weight
    np.testing.assert_allclose(q / 8, normed, atol=0.0626)
    with pytest.raises(ValueError, match="granularity must be one of tensor, token, group, but it is 'row'"):
        matmux.quantize(x, "row")


def test_other_threads_run_during_a_product():
    a, out = np.ones((1200, 1200), np.float32), np.zeros((1200, 1200), np.float32)
    worker = threading.Thread(target=matmux.matmul, args=(a, a), kwargs={"out": out})
    corners = set()
    worker.start()
    while worker.is_alive():
        corners.add((out[0, 0], out[-1, -1]))
    assert (1200, 0) in corners, "the result was never seen half written"


def square_sum(size):
    return matmux.matmul(*np.ones((2, size, size), np.float32)).sum()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_can_multiply():
    assert square_sum(256) == 256**3
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(square_sum, [256]).get(60) == 256**3


def test_explain_agrees_with_the_command():
    command = "explain 16 4096 14336 --target h100 --scales token --bias --json"
    printed = subprocess.check_output([sys.executable, "-m", "matmux", *command.split()])
    assert matmux.explain(
        16, 4096, 14336, target="h100", dtype=E4M3, scales="token", bias=True
    ) == json.loads(printed)
    with pytest.raises(TypeError, match="there is no keyword 'dtpye'"):
        matmux.explain(1, 1, 1, dtpye="bf16")


def test_tuned_rows_are_saved_and_used_at_once(tmp_path):
    form = {"dtype": "bf16", "device": "cpu"}
    assert matmux.explain(4, 72, 136, **form)["source"] == "heuristic"
    (row,) = matmux.tune([(72, 136)], m=[4], output=tmp_path / "mine.csv", **form)
    plan = matmux.explain(4, 72, 136, **form)
    assert (plan["source"], plan["kernel"]) == ("table", row["config"])
    assert row["config"] in (tmp_path / "mine.csv").read_text()


def test_groups_and_layers_are_explained_prepared_and_tuned():
    assert (
        matmux.explain(64, 256, 512, offsets=8, weights="int4", target="h100")["kind"]
        == "bf16-int4-offsets-e8"
    )
    layer = {"experts": 6, "top_k": 2, "weights": "mxfp4", "device": "cpu"}
    matmux.prepare([(352, 512)], m=[1, 40], **layer)
    rows = matmux.tune([(352, 512)], m=[4], **layer)
    assert [(row["n"], row["k"], row["m_max"]) for row in rows] == [(704, 512, 8), (512, 352, 8)]
    plan = matmux.explain(4, 352, 512, **layer)
    assert (plan["gate_up"]["source"], plan["down"]["source"]) == ("table", "table")


def test_prepare_refuses_what_no_call_could_be():
    matmux.prepare([(64, 128)], m=range(100), device="cpu")
    with pytest.raises(ValueError, match=r"\(M,N,K\) is \(1,-64,128\)"):
        matmux.prepare([(-64, 128)], device="cpu")


def test_the_stubs_name_the_arguments_that_the_functions_take():
    stub = ast.parse(Path(matmux.__file__).with_name("_native.pyi").read_text())
    stubs = {node.name: node.args for node in stub.body if isinstance(node, ast.FunctionDef)}
    classes = {node.name for node in stub.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"}
    assert {*stubs, *classes} == {name for name in dir(matmux._native) if not name.startswith("_")}
    for name, arguments in stubs.items():
        signature = getattr(matmux._native, name).__doc__.splitlines()[0]
        real = ast.parse(f"def {signature}: ...").body[0].args
        for kind in ("args", "kwonlyargs"):
            assert [x.arg for x in getattr(arguments, kind)] == [x.arg for x in getattr(real, kind)]
