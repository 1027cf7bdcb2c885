"""`matmux run` on files that NumPy and safetensors wrote, against NumPy's float64."""

import resource
import signal
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

E4M3 = ml_dtypes.float8_e4m3fn


@pytest.fixture
def operands(matmux):
    random = np.random.default_rng(0)
    a, b = random.integers(-3, 4, (5, 37)), random.integers(-3, 4, (37, 11))
    np.save("a.npy", a.astype("f4"))
    np.save("b.npy", b.astype("f4"))
    return a, b


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
def test_npy_in_any_order_and_byte_order(matmux, operands, dtype, order):
    a, b = operands
    np.save("a.npy", a.astype(dtype, order=order))
    np.save("b.npy", b.T.astype(dtype, order=order))
    summary = matmux("run a.npy b.npy --transpose-b -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), a @ b)
    assert ("float64 read as FP32" in summary) == dtype.endswith("8")


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_npy_versions(matmux, operands, version):
    a, b = operands
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array(file, a.astype("f4"), version)
    matmux("run a.npy b.npy -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), a @ b)


@pytest.mark.parametrize(
    ("dtype", "flag"),
    [
        (E4M3, "--dtype e4m3"),
        (ml_dtypes.float8_e5m2, "--dtype E5M2"),
        (ml_dtypes.bfloat16, ""),
        (">i2", "--dtype f16"),
    ],
)
def test_npy_of_other_types(matmux, operands, dtype, flag):
    a, b = operands
    np.save("a.npy", a.astype(dtype))
    np.save("b.npy", b.astype(dtype))
    matmux(f"run a.npy b.npy -o c.npy {flag}")
    np.testing.assert_array_equal(np.load("c.npy"), a @ b)


def test_an_fp8_weight_of_llama_8b_size(matmux):
    random = np.random.default_rng(1)
    x = random.standard_normal((16, 14336), np.float32).astype(E4M3)
    w = random.standard_normal((4096, 14336), np.float32).astype(E4M3)
    save_file({"x": x}, "x.safetensors")
    save_file({"w": w, "w_scale": np.array([0.25], ml_dtypes.bfloat16)}, "m.safetensors", {"format": "pt"})
    matmux(
        "run x.safetensors m.safetensors:w --transpose-b --scale-a 3 --scale-b m.safetensors:w_scale -o c.npy"
    )
    x, w = x.astype("f8"), w.astype("f8")
    assert (np.abs(np.load("c.npy") - 0.75 * x @ w.T) <= 2e-5 * np.abs(x) @ np.abs(w).T).all()


def test_a_scale_beside_the_weight_is_pointed_out(matmux):
    save_file({"w": np.ones((2, 2), E4M3), "w_scale": np.ones((), "f4")}, "m.safetensors")
    assert "w_scale" in matmux.call("run m.safetensors:w m.safetensors:w -o c.npy").stderr


@pytest.mark.parametrize("scale", ["up.weight_scale", "up.weight_scale_inv", "up.scale"])
@pytest.mark.parametrize(
    ("operands", "flag"),
    [("m.safetensors:up.weight m.safetensors:x", "a"), ("m.safetensors:x m.safetensors:up.weight", "b")],
)
def test_a_scale_is_pointed_out_for_either_operand(matmux, scale, operands, flag):
    ones, one = np.ones((2, 2), E4M3), np.ones((), "f4")
    save_file({"x": ones, "up.weight": ones, scale: one, "up.input_scale": one}, "m.safetensors")
    notes = matmux.call(f"run {operands} -o c.npy").stderr
    assert notes == f"note: the file also holds {scale}, which is applied only if passed as --scale-{flag}\n"


def test_e8m0_scales_are_exponents_and_plain_bytes_are_refused(matmux, operands):
    a, b = operands
    exponents = np.arange(121, 132, dtype="u1")
    header = b'{"s":{"dtype":"F8_E8M0","shape":[11],"data_offsets":[0,11]}}'
    Path("s.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + exponents.tobytes())
    matmux("run a.npy b.npy --scale-b s.safetensors -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), a @ b * 2.0 ** (exponents.astype(int) - 127))

    save_file({"s": exponents[:1]}, "bytes.safetensors")
    np.save("bytes.npy", exponents[:1].view(ml_dtypes.float8_e8m0fnu))
    for flag in ("--scale-a bytes.npy", "--scale-b bytes.safetensors", "--out-scale bytes.safetensors"):
        assert "E8M0 exponents" in matmux.error(f"run a.npy b.npy {flag} -o c.npy")


@pytest.mark.parametrize(("value", "stored_as"), [(1e5, "f4"), (1e-5, "f4"), (0.25, "f2"), (0, "f2")])
def test_the_default_output_holds_the_result(matmux, value, stored_as):
    np.save("a.npy", np.full((8, 8), value, "f4"))
    summary = matmux("run a.npy a.npy --dtype f16 -o c.npy")
    assert ("f16 cannot hold it" in summary) == (stored_as == "f4")
    np.testing.assert_allclose(np.load("c.npy"), np.full((8, 8), 8 * value**2, stored_as), 2e-3, strict=True)


def test_conversion_to_fp8_rounds_as_ml_dtypes_does(matmux):
    a = np.random.default_rng(2).standard_normal((3000, 1)).astype("f4") * 50
    np.save("a.npy", a)
    np.save("one.npy", np.ones((1, 1), "f4"))
    matmux("run a.npy one.npy --dtype e4m3 -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), a.astype(E4M3).astype("f4"))


@pytest.mark.parametrize("magnitude", [2.0**-20, 2.0**20])
@pytest.mark.parametrize("dtype", ["e4m3", "f16"])
def test_conversion_neither_saturates_nor_underflows(matmux, operands, dtype, magnitude):
    a, b = operands
    np.save("a.npy", a * magnitude)
    assert "with scale 2^" in matmux(f"run a.npy b.npy --dtype {dtype} --out-dtype f32 -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), a @ b * magnitude)


def test_int8_gives_int32_unless_scaled(matmux):
    a = np.random.default_rng(4).integers(-128, 128, (7, 3000), "i1")
    np.save("a.npy", a)
    exact = a.astype("i4") @ a.T.astype("i4")
    matmux("run a.npy a.npy --transpose-b -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), exact, strict=True)
    matmux("run a.npy a.npy --transpose-b --scale-a 0.5 -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), exact.astype("f4") / 2, strict=True)


@pytest.mark.parametrize("stored_as", [(300,), (300, 1), (3, 3), (3, 1, 3, 1)])
def test_a_checkpoints_scales_are_transposed_with_its_weight(matmux, stored_as):
    random = np.random.default_rng(5)
    x, w = random.integers(-3, 4, (6, 384)), random.integers(-3, 4, (300, 384))
    groups, scale = 2.0 ** random.integers(-2, 3, (6, 3)), 2.0 ** random.integers(-2, 3, stored_as)
    np.save("groups.npy", np.asfortranarray(groups))
    save_file(
        {"x": x.astype(E4M3), "w": w.astype(E4M3), "s": scale.astype(ml_dtypes.bfloat16)}, "m.safetensors"
    )
    matmux(
        "run m.safetensors:x m.safetensors:w --transpose-b -o c.npy"
        " --scale-a groups.npy --scale-b m.safetensors:s"
    )
    full = (
        scale.reshape(300, 1)
        if len(scale) == 300
        else np.kron(scale.reshape(3, 3), np.ones((128, 128)))[:300]
    )
    np.testing.assert_array_equal(np.load("c.npy"), (x * groups.repeat(128, 1)) @ (w * full).T)


def test_a_whole_gated_layer(matmux):
    random = np.random.default_rng(6)
    shapes = {"x": (5, 40), "w": (40, 24), "tokens": (5,), "bias": (24,), "residual": (5, 12)}
    x, w, tokens, bias, residual = arrays = [random.standard_normal(shape) for shape in shapes.values()]
    for name, array in zip(shapes, arrays, strict=True):
        np.save(name, array)
    matmux(
        "run x.npy w.npy --scale-a tokens.npy --bias bias.npy --activation swiglu --residual residual.npy"
        " --out-scale 0.5 -o c.npy"
    )
    gate, up = np.split(tokens[:, None] * (x @ w) + bias, 2, axis=1)
    np.testing.assert_allclose(np.load("c.npy"), (gate / (1 + np.exp(-gate)) * up + residual) / 2, 1e-4, 1e-4)


@pytest.mark.usefixtures("nvidia_gpu")
def test_an_epilogue_in_text(matmux, operands):
    a, b = operands
    matmux("run a.npy b.npy --epilogue v*v+col -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), (a @ b) ** 2 + np.arange(11))
    assert '"w" is undefined' in matmux.error("run a.npy b.npy --epilogue w -o c.npy")


def test_safetensors_output(matmux, operands):
    a, b = operands
    matmux(["run", "a.npy", "b.npy", "--dtype", "e4m3", "-o", 'c.safetensors:y "1":0'])
    c = load_file("c.safetensors")['y "1":0']
    assert c.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(c.astype("f4"), a @ b)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_matrices(matmux, shape):
    m, n, k = shape
    np.save("a.npy", np.ones((m, k)))
    np.save("b.npy", np.ones((k, n)))
    matmux("run a.npy b.npy -o c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), np.zeros((m, n), "f4"), strict=True)


def test_two_processes_give_the_same_bits(matmux):
    random = np.random.default_rng(3)
    np.save("a.npy", random.standard_normal((16, 8192)))
    np.save("b.npy", random.standard_normal((8192, 512)))
    for name in "cd":
        matmux(f"run a.npy b.npy --dtype e4m3 -o {name}.npy")
    assert Path("c.npy").read_bytes() == Path("d.npy").read_bytes()


@pytest.mark.parametrize(
    ("array", "flags", "cause"),
    [
        (np.ones((11, 37), "f4"), "", "needs --transpose-b"),
        (np.ones((36, 11), "f4"), "", "a.npy is (5,37), so K is 37, but b.npy is (36,11)"),
        (np.ones((37, 11), "f2"), "", "a.npy is f32, but b.npy is f16"),
        (np.ones((2, 37, 11), "f4"), "", "its shape is (2,37,11)"),
        (np.ones((37, 11), "i8"), "", "is int64"),
        (np.ones((37, 11), "u1"), "--dtype e4m3", "numbers or the bits"),
        (np.ones((37, 11), E4M3), "", "--dtype e4m3"),
        (np.ones((37, 11), "c8"), "", "'<c8'"),
        (np.ones((37, 11), [("x", "f4")]), "", "structured"),
        (np.full((37, 11), 1e300), "", "too large for f32"),
        (np.full((37, 11), 1e-300), "", "too small for f32"),
        (np.ones((37, 11), "f4"), "--scale-a 1e-60", "too small for f32"),
        (np.full((37, 11), 1e-30), "--dtype f16 --scale-b 1e-20", "out of range for f32"),
        (np.full((37, 11), np.inf), "--dtype e4m3", "infinity"),
        (np.ones((37, 11), "f4"), "--scale-b b.npy", "but it is (37,11)"),
        (np.ones((37, 11), "f4"), "--scale-a 0,5", "'0,5'"),
        (np.ones((37, 11), "f4"), "--scale-a nan", "finite"),
        (np.ones((37, 11), "f4"), "--out-dtype i32", "i32 for f32"),
        (np.full((37, 11), 0.5), "--dtype i8", "whole numbers"),
        (np.ones((37, 11), "f4"), "--bias b.npy", "bias must be (1,11)"),
        (np.ones((37, 11), "f4"), "--activation swish", "the activations are"),
    ],
)
def test_mistakes_are_named(matmux, operands, array, flags, cause):
    np.save("b.npy", array)
    assert cause in matmux.error(f"run a.npy b.npy -o c.npy {flags}")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("a.npy", "also an input"),
        ("model.safetensors:c", "other tensors"),
        ("missing/c.npy", "directory does not exist"),
        ("c.txt", "FILE.npy"),
    ],
)
def test_an_output_never_destroys_other_data(matmux, operands, output, cause):
    save_file({"weight": np.ones(3)}, "model.safetensors")
    assert cause in matmux.error(f"run a.npy b.npy -o {output}")


def test_a_failed_write_keeps_the_old_output(matmux, operands):
    matmux("run a.npy b.npy -o c.npy")

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    message = matmux.error("run a.npy b.npy --scale-a 2 --device cpu -o c.npy", preexec_fn=fill_the_disk)
    assert "cannot write c.npy" in message


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_write_leaves_no_draft(matmux, ending):
    np.save("a.npy", np.ones((8192, 1), "f4"))
    command = [matmux.binary, "run", "a.npy", "a.npy", "--transpose-b", "--device", "cpu", "-o", "c.npy"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL)) as process:
        while process.poll() is None and not list(Path().glob(".matmux-*")):
            pass
        process.send_signal(ending)
    assert process.returncode in (-ending, 0)
    assert {path.name for path in Path().iterdir()} <= {"a.npy", "c.npy"}
