"""Every command but `run`."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("arguments", "backend", "source"),
    [
        ("16 4096 4096 --target h100", "sm90", "table"),
        ("16 5120 3584 --target H200", "sm90", "heuristic"),
        ("16 4096 4096 --target a100", "sm80", "heuristic"),
        ("16 4096 4096 --target cpu", "cpu", "heuristic"),
    ],
)
def test_explain(matmux, arguments, backend, source):
    plan = json.loads(matmux(f"explain {arguments} --dtype e4m3 --json"))
    assert (plan["backend"], plan["source"]) == (backend, source)
    assert plan["split_k"] >= 1
    text = matmux(f"explain {arguments}")
    assert plan["kernel"] in text
    assert plan["candidates"][0]["kernel"] in text


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("explain 1 1 1 --target h1000", "the targets are cpu, a100"),
        ("explain 1 1 3000000000", "3000000000"),
        ("explain 1 1 1 --dtype int4", "'int4'"),
        ("explain 1 1 1 --tuning absent.csv", "absent.csv"),
        ("bench --shape 4096", "NxK"),
        ("bench 0 16 16", "(0,16,16)"),
        ("tune 1 16 16 -o absent/table.csv", "absent/table.csv"),
        ("explain 1 16 128 --weights int3", "or an 8-bit type, but it is 'int3'"),
        ("explain 1 16 128 --weights f16", "or an 8-bit type, but it is 'f16'"),
        ("explain 1 16 128 --group 32", "only with packed weights"),
        ("explain 1 16 128 --weights int4 --group 48", "multiple of 32"),
        ("explain 1 16 128 --weights mxfp4 --zero-points", "only with int4"),
        ("explain 1 16 128 --weights int4 --b-kn", "(K,N)"),
        ("bench 1 16 128 --weights lossless --dtype f16", "takes a in bf16"),
        ("precompile --target mi300x --dir d --weights int4", "no packed weights"),
        ("explain 1 16 128 --batch 2 --counts 2", "only one of"),
        ("explain 1 16 128 --offsets 0", "at least one"),
        ("explain 1 16 128 --experts 4", "top-k"),
        ("explain 1 16 128 --experts 4 --top-k 5", "top-k"),
        ("explain 1 16 128 --top-k 2", "only with experts"),
        ("explain 1 16 128 --experts 4 --top-k 2 --dtype e4m3", "as the weights"),
        ("bench --experts 4 --top-k 2", "no default shapes"),
        ("bench 0 16 16 --experts 4 --top-k 2", "from 1 to 2^36"),
        ("frobnicate", "frobnicate"),
        ("", "Usage"),
    ],
)
def test_mistakes_are_named(matmux, command, cause):
    assert cause in matmux.error(command)


def test_a_tuned_table_steers_the_next_run(matmux):
    assert "[2/2]" in matmux("tune --m 40,8 --shape 96x256 -o table.csv --log log.csv")
    rows = rows_of("table.csv")
    assert [(row["m_min"], row["m_max"]) for row in rows] == [("1", "8"), ("21", "40")]
    assert rows[1]["config"] == next(row["config"] for row in rows_of("log.csv") if row["m"] == "40")
    plan = json.loads(matmux("explain 33 96 256 --json", env={**os.environ, "MATMUX_TUNING": "table.csv"}))
    assert (plan["source"], plan["kernel"]) == ("table", rows[1]["config"])


@pytest.mark.parametrize("log", ["t.csv", "./t.csv", "folder/../t.csv"])
def test_the_log_cannot_be_the_table(matmux, log):
    Path("folder").mkdir()
    assert "would be lost" in matmux.error(f"tune 1 16 16 -o t.csv --log {log}")


@pytest.mark.parametrize("command", ["tune 1 16 16 -o other.csv --log", "bench 1 16 16 --csv"])
@pytest.mark.parametrize("path", ["t.csv", "link.csv"])
def test_times_never_replace_a_table(matmux, command, path):
    Path("t.csv").write_text("format,device,compiler,dtype,n,k,m_min,m_max,config,us\n")
    Path("link.csv").symlink_to("t.csv")
    assert "would be lost" in matmux.error(f"{command} {path}")


def test_tune_keeps_remarks_columns_and_the_rows_of_another_kind(matmux):
    before = (
        'format,device,compiler,dtype,n,k,m_min,m_max,config,us,note\n# old,"slow\n'
        "1,CPU,,e4m3,16,16,1,1,cpu_blocked-64x64x256,1,\n1,CPU,,bf16-int4,16,16,1,1,later,1,mine\n"
    )
    Path("t.csv").write_text(before)
    matmux("tune 1 16 16 --fast-accum --device cpu -o t.csv")
    after = Path("t.csv").read_text()
    assert after.startswith(before)
    assert ",e4m3-fast_accum,16,16," in after.removeprefix(before)


def test_a_killed_tune_keeps_its_rows_and_those_before(matmux):
    matmux("tune 4 64 64 -o table.csv")
    command = [
        matmux.binary,
        "tune",
        "--shape",
        "128x256",
        "--m",
        ",".join(map(str, range(1, 200))),
        "-o",
        "table.csv",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert [row["n"] for row in rows_of("table.csv")][:2] == ["64", "128"]
    assert json.loads(matmux("explain 4 64 64 --tuning table.csv --json"))["source"] == "table"


def test_bench(matmux):
    assert "[2/2]" in matmux("bench --m 1,20 --shape 128x256 --csv times.csv")
    assert [
        row["m"] for row in rows_of("times.csv") if row["contender"] == "plain" and float(row["us"]) > 0
    ] == ["1", "20"]


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("--weights int4 --group 32 --zero-points --scale-dtype f16", "bf16-int4-g32"),
        ("--weights int4 --dtype e4m3 --scales token", "e4m3-int4"),
        ("--weights NVFP4 --dtype f16 --activation swiglu --bias", "f16-nvfp4"),
        ("--weights lossless", "bf16-lossless"),
        ("--weights e4m3 --scales block", "bf16-e4m3-block"),
        ("--batch 5 --dtype bf16 --b-kn --residual", "bf16-batched-e5"),
        ("--counts 5 --scales token", "e4m3-counts-e5"),
        (
            "--offsets 5 --weights mxfp4 --activation swiglu_oai --limit 7 --interleaved",
            "bf16-mxfp4-offsets-e5",
        ),
    ],
)
def test_every_kind_of_product_is_timed_tuned_and_explained(matmux, flags, kind):
    matmux(f"bench 20 256 512 {flags} --seconds 0 --csv times.csv")
    assert {row["dtype"] for row in rows_of("times.csv")} == {kind}
    matmux(f"tune 20 256 512 {flags} --shortlist 2 -o table.csv")
    [row] = rows_of("table.csv")
    plan = json.loads(matmux(f"explain 20 256 512 {flags} --tuning table.csv --json"))
    assert (row["dtype"], plan["kind"], plan["source"], plan["kernel"]) == (
        kind,
        kind,
        "table",
        row["config"],
    )


@pytest.mark.parametrize("flags", ["", "--weights e4m3 --scales block", "--weights int4 --bias --residual"])
def test_a_routed_layer_is_timed_tuned_and_explained(matmux, flags):
    layer = f"--experts 6 --top-k 2 {flags}"
    assert "[1/1]" in matmux(f"bench 9 384 512 {layer} --seconds 0")
    assert "[2/2]" in matmux(f"tune 9 384 512 {layer} --shortlist 2 -o table.csv")
    plan = json.loads(matmux(f"explain 9 384 512 {layer} --tuning table.csv --json"))
    products = [(plan[name]["source"], plan[name]["kernel"]) for name in ("gate_up", "down")]
    assert products == [("table", row["config"]) for row in rows_of("table.csv")]


def test_a_layer_sorts_all_but_a_few_tokens(matmux):
    layer = "768 2048 --experts 128 --top-k 8 --target h100"
    assert "with no sort" in matmux(f"explain 1 {layer}")
    assert "sort the tokens" in matmux(f"explain 512 {layer}")
    assert "sort the tokens" in matmux(f"explain 1 {layer} --batch-invariant")


def test_precompile_takes_a_layer_with_its_passes(matmux):
    text = matmux("precompile --target a100 --dir kernels --experts 8 --top-k 2 --weights mxfp4")
    assert "bf16-mxfp4" in text
    kernels = b"".join(path.read_bytes() for path in Path("kernels").iterdir())
    assert all(name in kernels for name in (b"sm80_general", b"route", b"combine"))


def test_precompile_needs_no_gpu_and_does_not_repeat_itself(matmux):
    assert "holds 9 kernels" in matmux("precompile --strict --target a100 --dir kernels")
    entries = {path: path.stat().st_ino for path in Path("kernels").iterdir()}
    assert len(entries) == 9  # four tiles, whole and with K split, and the reducer
    matmux("precompile --target a100 --dir kernels")
    assert {path: path.stat().st_ino for path in Path("kernels").iterdir()} == entries


def test_info_says_why_a_gpu_is_not_used(matmux):
    text = matmux("info --device auto", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert "device    CPU" in text
    assert "not used  cuda: " in text


def test_selftest(matmux):
    assert "passed, 0 failed" in matmux("selftest --small")
    assert "(1 calls)" in matmux("selftest --device cpu --weights lossless")
    assert "FAIL" in matmux.call("selftest --small --device cpu --config sm80_general-64x64x64").stdout
