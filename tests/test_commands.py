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
    assert "FAIL" in matmux.call("selftest --small --device cpu --config sm80_general-64x64x64").stdout
