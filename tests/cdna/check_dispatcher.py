import functools
from pathlib import Path

import numpy as np
import pytest
from harness import (
    CHIPS,
    Module,
    clang,
    kernel,
    matrix_opcodes,
    numpy_type,
    opcodes,
    outside_data,
    read_table,
)
from rows import FURTHER_ROWS, ROWS, SCALED_ROWS, Row

PRELUDE = Path(__file__).with_name("row.cuh").read_text()
PART_BYTES = 8192


def source(chip):
    text = PRELUDE + "".join(row.kernel() for row in ROWS + FURTHER_ROWS)
    if chip == "gfx950":
        text += "".join(row.kernel(scales) for row in SCALED_ROWS for scales in ("stored", "constant_zeros"))
    return text


@functools.cache
def module(chip):
    return Module(source(chip), chip)


def draw(row):
    """Integers that every type holds. The two FP8 formats give them different bits."""
    random = np.random.default_rng(row[2:])
    a, b, c = (random.integers(-7, 8, shape) for shape in [(row.m, row.k), (row.k, row.n), (row.m, row.n)])
    if row.sparse:
        patterns = np.array(
            [[bits >> i & 1 for i in range(4)] for bits in range(16) if bits.bit_count() <= 2]
        )
        a *= patterns[random.permutation(a.size // 4) % len(patterns)].reshape(a.shape)
    return a, b, c


def run(row, chip, a, b, c, scales=None):
    parts = [x.astype(numpy_type(t, chip)) for x, t in zip((a, b, c), (row.a, row.b, row.sum), strict=True)]
    parts += [] if scales is None else [scales.astype(np.uint8)]
    memory = b"".join(part.tobytes().ljust(PART_BYTES, b"\xff") for part in parts)
    after = module(chip).run(f"{row.name}_{'none' if scales is None else 'stored'}", memory)
    return np.frombuffer(after, parts[2].dtype, c.size, 2 * PART_BYTES).reshape(c.shape)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("row", ROWS + FURTHER_ROWS, ids=lambda row: row.name)
def test_each_row_is_exact(row, chip):
    a, b, c = draw(row)
    np.testing.assert_array_equal(run(row, chip, a, b, c), c + a @ b)


@pytest.mark.parametrize("row", SCALED_ROWS, ids=lambda row: row.name)
def test_mx_scales_meet_their_own_blocks(row):
    a, b, c = draw(row)
    exponents = np.random.default_rng(2).integers(-2, 3, (2, row.k // 32, row.m))
    of_a, of_b = 2.0 ** exponents.repeat(32, axis=1)
    np.testing.assert_array_equal(run(row, "gfx950", a, b, c, exponents + 127), c + (a * of_a.T) @ (b * of_b))


def test_a_row_that_is_not_sparse_shows_as_nan():
    row = Row("f16", "f16", 16, 16, 32, sparse=1)
    a, b, c = draw(row)
    a[5, 20:24] = [1, 0, 2, 3]
    wanted = (c + a @ b).astype(np.float32)
    wanted[5] = np.nan
    np.testing.assert_array_equal(run(row, "gfx942", a, b, c), wanted)


@pytest.mark.parametrize("chip", CHIPS)
def test_each_row_compiles_to_its_opcodes_and_does_not_spill(chip, tmp_path):
    done = clang(source(chip), chip, "-o", tmp_path / "rows")
    assert done.returncode == 0, done.stderr
    kernels = opcodes(tmp_path / "rows")
    for row in ROWS + FURTHER_ROWS:
        assert matrix_opcodes(kernels[f"{row.name}_none"]) == row.opcodes(chip), row
    for row in SCALED_ROWS if chip == "gfx950" else []:
        wanted = [row.opcodes(chip)[0].replace("mfma", "mfma_scale")]
        assert matrix_opcodes(kernels[f"{row.name}_stored"]) == wanted
        assert matrix_opcodes(kernels[f"{row.name}_constant_zeros"]) == wanted
    assert not [opcode for of_kernel in kernels.values() for opcode in of_kernel if "scratch" in opcode]


def test_the_rows_are_composable_kernels():
    assert len(set(ROWS)) == 68
    keys = ["a_type", "b_type", "m", "n", "k", "transpose_c", "swizzle_a", "sparse", "num_access"]
    theirs = {Row(*map(entry.get, keys)): entry for entry in read_table(outside_data("dispatcher-rows.csv"))}
    assert set(theirs) == set(ROWS)
    for chip in CHIPS:
        for row, entry in theirs.items():
            issued = [entry[f"{chip}_instruction"]] * entry[f"{chip}_repeat"]
            does_nothing = not issued
            misreads = row.transpose_c and row.a != row.b
            is_shallower = chip == "gfx950" and row.swizzle_a and row.k == 16
            assert (row.opcodes(chip) != issued) == bool(does_nothing or misreads or is_shallower), (
                row,
                chip,
            )


def test_the_layouts_are_composable_kernels():
    table = read_table(outside_data("ck-f16-warp-layouts.csv"))
    rows = [Row("f16", "f16", e["m"], e["m"], e["k"], e["transpose_c"], e["swizzle_a"]) for e in table]
    text = PRELUDE + "".join(kernel(row.name, f"list_places<{row.gemm}>(memory)") for row in set(rows))
    listing = Module(text, "gfx942")
    places = {row: np.frombuffer(listing.run(row.name, bytes(3 * PART_BYTES)), np.int32) for row in set(rows)}
    assert len(places) == 10
    for row, entry in zip(rows, table, strict=True):
        size = row.m * (row.n if entry["operand"] == "C" else row.k) // 64
        place = places[row].reshape(3, -1, 2)[
            "ABC".index(entry["operand"]), entry["lane"] * size + entry["element"]
        ]
        assert list(place[::-1] if entry["operand"] == "B" else place) == [entry["x0"], entry["x1"]]


@pytest.mark.parametrize(
    ("chip", "arguments", "reason"),
    [
        ("gfx90a", "F16, F16, float, 16, 16, 16", "must be gfx942 or gfx950"),
        ("gfx942", "F16, Bf16, float, 16, 16, 16", "both be FP8, or have one type"),
        ("gfx942", "E4m3, E4m3, float, 16, 16, 32", "would misread"),
        ("gfx950", "E4m3, E5m2Fnuz, float, 16, 16, 32", "would misread"),
        ("gfx942", "Int8, Int8, float, 16, 16, 32", "accumulator must be"),
        ("gfx942", "F16, F16, float, 16, 32, 16", "M x N must be"),
        ("gfx942", "Int8, Int8, int, 4, 64, 16", "no instruction of this M x N"),
        ("gfx942", "F16, F16, float, 16, 16, 24", "K must be a multiple"),
        ("gfx942", "Bf16, Bf16, float, 16, 16, 32, false, false, true", "sparsity needs F16"),
        ("gfx942", "F16, F16, float, 16, 16, 16, false, true", "SwizzleA needs a 32x32"),
        ("gfx942", "F16, F16, float, 16, 16, 16, false, false, false, 3", "access count"),
        ("gfx942", "Fp8, Fp8, float, 16, 16, 128, false, false, false, 2", "MX scales need gfx950"),
        ("gfx950", "Fp8, Fp8, float, 16, 16, 128", "own lane order"),
    ],
)
def test_the_first_error_says_why(chip, arguments, reason):
    use = kernel("wrong", f"multiply<WarpGemm<{arguments}>, 16, 16, Scales::stored>(memory)")
    errors = [
        line for line in clang(PRELUDE + use, chip, "-fsyntax-only").stderr.splitlines() if "error:" in line
    ]
    assert reason in errors[0]


def test_a_single_source_build_passes_on_the_host_too():
    text = PRELUDE + "__attribute__((device)) void use(char* memory) {"
    text += "multiply<WarpGemm<E4m3Fnuz, E4m3Fnuz, float, 16, 16, 128>, 16, 128>(memory);"
    text += f"multiply<{SCALED_ROWS[0].gemm}, 16, 128, Scales::stored>(memory); }}"
    done = clang(text, "gfx950", "--cuda-host-only", "-fsyntax-only")
    assert done.returncode == 0, done.stderr
