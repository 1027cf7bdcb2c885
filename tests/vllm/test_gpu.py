"""The plug-in in a compiled vLLM with CUDA graphs, against stock vLLM, on small models with saved weights."""

import os

import pytest
import torch
from harness import IS_CPU_BUILD, PLUGIN, STOCK, assert_close, random_prompts

pytestmark = pytest.mark.skipif(
    os.environ.get("MATMUX_REQUIRE_GPU") != "1" and (IS_CPU_BUILD or not torch.cuda.is_available()),
    reason="needs a GPU, and a vLLM that is built for it",
)

# For each process of the plug-in: a model, a format, MATMUX_WEIGHTS, and what stock vLLM runs.
CASES = {
    "bf16": ("dense", "bf16", "", "bf16"),
    "lossless": ("dense", "bf16", "lossless", "bf16"),
    "fp8": ("dense", "fp8", "", "fp8"),
    "int4": ("dense", "int4", "", "int4"),
    "int4_experts": ("experts", "int4", "", "twin of int4"),
}
LENGTHS = [1, 2, 3, 5, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 257, 300]


@pytest.fixture(scope="module")
def engines(harness):
    twins = dict.fromkeys((model, twin) for model, _, _, twin in CASES.values())
    processes = {"stock": (STOCK, [harness.job(*twin, options={"enforce_eager": True}) for twin in twins])}
    for name, (model, format, weights, _) in CASES.items():
        processes[name] = (
            PLUGIN,
            [harness.job(model, format, weights=weights, alone=random_prompts(*LENGTHS))],
        )
    processes["int4"][1].append(harness.job("dense", "int4", " again"))
    invariant = harness.job("experts", "int4", options={"enforce_eager": True})
    processes["invariant"] = (
        PLUGIN | {"VLLM_BATCH_INVARIANT": "1"},
        [invariant | {"alone": invariant["prompts"]}],
    )
    harness.run(**processes)
    return harness


@pytest.mark.parametrize("name", CASES)
def test_it_matches_stock_vllm(engines, name):
    model, format, _, twin = CASES[name]
    ours = engines.result(name, f"{model} {format}")
    assert "matmux serves 9 of 9 layers" in ours["log"]
    assert_close(ours["batch"], engines.result("stock", f"{model} {twin}")["batch"], format)


@pytest.mark.parametrize("name", CASES)
def test_no_call_compiles_once_the_engine_has_started(engines, name):
    model, format, *_ = CASES[name]
    at_start, at_end = engines.result(name, f"{model} {format}")["kernels"]
    assert 0 < at_start == at_end


def test_a_second_start_takes_its_graph_from_vllms_cache(engines):
    again = engines.result("int4", "dense int4 again")
    assert "Directly load AOT compilation" in again["log"]
    assert_close(again["batch"], engines.result("stock", "dense int4")["batch"], "int4")


def test_a_request_gets_the_same_bits_alone_and_in_a_batch(engines):
    ours = engines.result("invariant", "experts int4")
    assert_close(ours["batch"], engines.result("stock", "experts twin of int4")["batch"], "int4")
    assert ours["alone"] == ours["batch"]
