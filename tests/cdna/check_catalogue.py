"""Compiles the product for the real chips, by the command line. `--strict` fails on a spill."""

import json
import os
from pathlib import Path

import pytest
from harness import matrix_opcodes, opcodes

TILES = ["256x256x128", "128x128x128", "64x64x256", "16x64x256"]

# FP8 that the chip cannot read goes through FP16.
OPCODES = {
    "e4m3": ("f32_16x16x32_fp8_fp8", "f32_16x16x128_f8f6f4"),
    "e5m2": ("f32_16x16x16_f16", "f32_16x16x128_f8f6f4"),
    "e4m3fnuz": ("f32_16x16x32_fp8_fp8", "f32_16x16x32_f16"),
    "e5m2fnuz": ("f32_16x16x32_bf8_bf8", "f32_16x16x32_f16"),
    "bf16": ("f32_16x16x16_bf16", "f32_16x16x32_bf16"),
    "f16": ("f32_16x16x16_f16", "f32_16x16x32_f16"),
    "f32": ("f32_16x16x4_f32", "f32_16x16x4_f32"),
    "i8": ("i32_16x16x32_i8", "i32_16x16x64_i8"),
}
TARGETS = ["mi300x", "mi355x"]


@pytest.fixture(autouse=True)
def _without_the_model(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")


def kernels_in(cache):
    """An entry ends with its code object."""
    found = {}
    for entry in cache.glob("*.kernel"):
        contents = entry.read_bytes()
        Path("object").write_bytes(contents[contents.index(b"\x7fELF") :])
        found |= opcodes("object")
    return found


@pytest.mark.parametrize("target", TARGETS)
def test_each_tile_and_type_has_its_opcode_and_wide_lds_accesses(matmux, target):
    cache = Path("cache")
    sums = {dtype: "i32" if dtype == "i8" else "f32" for dtype in OPCODES}
    for dtype, out in sums.items():
        matmux(f"precompile --strict --target {target} --dir {cache} --dtype {dtype} --out-dtype {out}")
    kernels = kernels_in(cache)
    for dtype, out in sums.items():
        for tile in TILES:
            code = kernels[f"matmux_cdna_tiled_{tile}_stages{1 if tile == TILES[0] else 2}_{dtype}_{out}"]
            assert set(matrix_opcodes(code)) == {"v_mfma_" + OPCODES[dtype][TARGETS.index(target)]}
            assert {opcode for opcode in code if opcode.startswith("ds_")} == {
                "ds_read_b128",
                "ds_write_b128",
            }


@pytest.mark.parametrize("target", TARGETS)
def test_explain_plans_for_the_chip(matmux, target):
    def plan(shape):
        return json.loads(matmux(f"explain {shape} --dtype e4m3 --target {target} --json"))

    decode, prefill = plan("8 4096 14336"), plan("8192 8192 8192")
    assert decode["backend"] == prefill["backend"] == "cdna"
    assert (decode["tile"][0], prefill["tile"][0]) == (16, 256)
    assert decode["split_k"] > prefill["split_k"] == 1


def test_a_missing_compiler_is_named(matmux):
    if list(Path(os.environ.get("ROCM_PATH", "/opt/rocm")).glob("lib/libhiprtc.so.7")):
        pytest.skip("hipRTC is present")
    message = matmux.error("precompile --target mi355x --dir cache", env={"MATMUX_CLANG": "/no/such/clang"})
    assert "hipRTC was not found" in message
    assert "MATMUX_CLANG is '/no/such/clang'" in message
