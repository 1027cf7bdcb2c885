"""The Blackwell kernel on its model, which needs a Hopper card. pytest-xdist can run these side by side."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
BUILD = Path(os.environ["MATMUX"]).parent
INCLUDE = HERE.parents[1] / "include"
NVCC = Path(os.environ["MATMUX_NVCC"]).resolve()
CACHE = BUILD / "sm100-model-cache"
PAIR = "sm100_persistent-128x128x128-cluster2x1"


def assembler():
    model = BUILD / "sm100_model.ptx"
    options = ["--ptxas", NVCC.with_name("ptxas"), "--model", model, "--cache", CACHE]
    CACHE.mkdir(mode=0o700, exist_ok=True)
    return [sys.executable, "-S", HERE / "model" / "assemble.py", *options]


def on_the_model(program, *arguments, sms=148, **variables):
    environment = {
        **os.environ,
        "LD_PRELOAD": str(BUILD / "libsm100_model.so"),
        "MATMUX_MODEL_ASSEMBLER": "\n".join(map(str, assembler())),
        "MATMUX_MODEL_SMS": str(sms),
        "MATMUX_CACHE_DIR": str(CACHE),
        "OMP_WAIT_POLICY": "passive",
        **variables,
    }
    command = [BUILD / program, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def hopper(nvidia_gpu):
    if ", sm_90," not in nvidia_gpu:
        pytest.skip("the model runs on a Hopper GPU")


def expect_passes(pattern, **settings):
    status, log = on_the_model("matmux_tests", f"--gtest_filter={pattern}", **settings)
    assert status == 0, log
    assert "[       OK ]" in log
    assert "SKIPPED" not in log


# The tests, and the SMs that the card claims. With few, even a small product has many tiles a block.
SUITE = {
    "every_config": ("*.EveryConfigInTheCatalogue/cuda", 148),
    "cases": ("*Correctness.*/cuda-*EveryConfig*", 148),
    "hooks": ("SourceText.*", 6),
    "pdl": ("Streams.Nothing*:Streams.TheThird*", 148),
    # The other two make 20,000 calls each.
    "streams": ("Streams.*-*.Nothing*:*.TheThird*:*.ScratchIsNotShared*:*.SplitKOnTwo*", 148),
}


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("part", SUITE)
def test_the_shared_suite(part):
    pattern, sms = SUITE[part]
    # With a thread for each config, no core is idle while the last of a batch compile.
    expect_passes(pattern, sms=sms, **({"OMP_NUM_THREADS": "40"} if part == "every_config" else {}))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("batch", range(4))
def test_random_cases(batch):
    expect_passes(f"*Random.Cases/cuda_{batch}", sms=[2, 6, 14, 148][batch], MATMUX_TEST_CASES_A_BATCH="50")


@pytest.mark.usefixtures("hopper")
def test_tune_writes_a_row_that_is_then_used(tmp_path):
    shape, table = ["16", "4096", "4096"], tmp_path / "table.csv"
    status, log = on_the_model("matmux", "tune", *shape, "--shortlist", "1", "-o", table)
    assert status == 0, log
    assert "sm100_persistent" in table.read_text()
    assert "source    table" in on_the_model("matmux", "explain", *shape, "--tuning", table)[1]


def outcome_of(directory, bug=""):
    """What goes wrong with a product of several tiles a block, and several laps of the ring a tile."""
    a, b = np.random.default_rng(1).integers(-3, 4, (2, 600, 1096)).astype(np.float16)
    files = [directory / f"{name}.npy" for name in "abc"]
    np.save(files[0], a)
    np.save(files[1], b)
    options = ["--transpose-b", "--device", "cuda", "--config", PAIR, "-o", files[2]]
    planted = {"MATMUX_MODEL_PLANT": bug, "MATMUX_CACHE_DIR": str(directory)}
    status, log = on_the_model("matmux", "run", *files[:2], *options, sms=4, **planted)
    if status != 0:
        return log
    return "right" if (np.load(files[2]) == a.astype(np.float32) @ b.T).all() else "wrong"


WRONG = r"^wrong$|but should be"
# Which rule is broken first depends on timing.
OUT_OF_STEP = r"model: (columns are used|an mma overwrites|an operand changed|.*exited|the kernel is stuck)"
BUGS = {
    "early_phase": ("wait(full(), phase())", "wait(full(), phase() ^ 1)", f"{OUT_OF_STEP}|{WRONG}"),
    "late_phase": ("wait(empty(), phase() ^ 1)", "wait(empty(), phase())", "model: the kernel is stuck"),
    "operand_swizzle": ("swizzle_128 = 2", "swizzle_128 = 4", WRONG),
    "store_swizzle": ("box + (offset ^ (offset / 128", "box + (offset ^ (offset / 256", WRONG),
    "no_version": ("version = 1", "version = 0", "model: a matrix descriptor is invalid"),
    "count_too_high": ("init(G.blocks * kStoreWarps)", "init(17)", "model: the kernel is stuck"),
    "count_too_low": ("init(G.blocks * kStoreWarps)", "init(kStoreWarps)", OUT_OF_STEP),
    "stage_freed_early": (
        "tcgen05_commit<G.blocks>(pipeline_.empty());",
        "for (u32 rank = 0; rank < G.blocks; ++rank) pipeline_.empty().arrive_at_peer(rank);",
        "model: an operand changed",
    ),
    "no_load_wait": ("    tcgen05_wait_ld();", "", "model: a thread signals before tcgen05.wait::ld"),
    "no_fence": ("parity);\n    tcgen05_fence_after_sync();", "parity);", "model: a load follows a wait"),
    "wrong_lanes": ("(first_row() << 16)", "0", "model: a warp loads from another's lanes"),
    "assumed_address": ("first_(block.signals().tmem_address)", "first_(0)", "model: columns are outside"),
    "never_freed": (
        "(warp == kAllocatingWarp) tcgen05_dealloc",
        "(false) tcgen05_dealloc",
        "model: the block exited without",
    ),
}


@pytest.mark.usefixtures("hopper")
def test_without_a_bug_the_same_product_is_right(tmp_path):
    assert outcome_of(tmp_path) == "right"


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, tmp_path):
    place, bug, symptom = BUGS[name]
    outcome = outcome_of(tmp_path, f"{place}|{bug}")
    assert re.search(symptom, outcome), outcome


@pytest.mark.usefixtures("hopper")
def test_a_card_that_gets_a_known_answer_wrong_is_declined(tmp_path):
    planted = {"MATMUX_MODEL_PLANT": "|".join(BUGS["operand_swizzle"][:2]), "MATMUX_CACHE_DIR": str(tmp_path)}
    _, log = on_the_model("matmux", "info", **planted)
    assert "device    CPU" in log
    assert re.search("not used  cuda: .* failed a small e4m3 product .* but should be", log)


def test_each_bug_has_one_place_in_the_kernel():
    source = "".join(path.read_text() for path in (INCLUDE / "matmux" / "device").rglob("*.*"))
    assert {name: source.count(place) for name, (place, _, _) in BUGS.items()} == dict.fromkeys(BUGS, 1)


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_model_takes_every_instruction_of_the_kernel(blocks, tmp_path):
    source, ptx = tmp_path / "kernel.cu", tmp_path / "kernel.ptx"
    source.write_text(f"""
        #include "matmux/device/sm100/persistent.cuh"
        using namespace matmux;
        constexpr Tiling tiling{{.m = 128, .n = 64, .k = 128, .cluster_m = {blocks}}};
        using Kernel = sm100::Persistent<KernelSpec{{tiling, {{}}, Store::staged}}>;
        __global__ __launch_bounds__(Kernel::threads) void kernel(const __grid_constant__ Kernel::Params p) {{
          Kernel::run(p, NoHooks{{}});
        }}""")
    options = ["-std=c++20", "-arch=compute_100a", "-ptx", "-I", INCLUDE]
    subprocess.run([NVCC, *options, source, "-o", ptx], check=True)
    assert f"tcgen05.mma.cta_group::{blocks}" in ptx.read_text()
    subprocess.run([*assembler(), ptx, "-o", tmp_path / "kernel.cubin"], check=True)
