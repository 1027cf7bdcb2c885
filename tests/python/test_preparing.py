"""After `convert` or `prepare_calls`, no call compiles."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import tiny

import matmux.torch
from matmux import preparing

SERVER = """
import os, pathlib, sys, torch
from tiny_models import tiny
from matmux.torch import convert

def compiled():
    return {path for path in pathlib.Path(os.environ["MATMUX_CACHE_DIR"]).rglob("*") if path.is_file()}

model = tiny("deepseek_v3", torch.bfloat16, hidden_size=1024, moe_intermediate_size=256, head_dim=16).cuda()
convert(model, **eval(sys.argv[1]))
prepared = compiled()
assert prepared
with torch.no_grad():
    for tokens in (1, 2, 5, 8, 9, 16, 17, 33, 64, 65, 100, 129, 257, 500, 777, 1025, 2048, 3001):
        model(torch.randint(100, (1, tokens), device="cuda"))
        assert compiled() == prepared, tokens
"""


@pytest.mark.parametrize("form", [{}, {"fp8": "block"}, {"weights": "int4"}], ids=str)
def test_no_prompt_length_compiles_after_convert(gpu, form, tmp_path):
    """In a process of its own, since a kernel that is loaded already would not show in the cache."""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {
        "MATMUX_CACHE_DIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": paths,
    }
    done = subprocess.run(
        [sys.executable, "-c", SERVER, repr(form)], env=environment, capture_output=True, text=True
    )
    print(done.stderr)
    assert done.returncode == 0
    assert "kernels took" in done.stderr


def test_calls_are_noted_once_and_not_run(capsys, monkeypatch):
    weight, out = np.ones((8, 16), np.float32), np.zeros((99, 8), np.float32)

    def calls(rows):
        for activation in (None, None, "relu"):
            matmux.linear(np.ones((rows, 16), np.float32), weight, activation=activation, out=out[:rows])

    monkeypatch.setattr(preparing, "_QUIET_SECONDS", 0)
    assert matmux.prepare_calls(calls, device="cpu", most_rows=300) == 4
    assert not out.any()
    assert "compiling kernels, 1 of" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        matmux.prepare_calls(lambda rows: rows / 0, device="cpu")
    calls(1)
    assert (out[0] == 16).all()


@pytest.mark.parametrize("form", [{}, {"fp8": True}, {"weights": "int4", "batch_invariant": True}], ids=str)
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_a_models_real_calls_are_those_that_are_prepared(device, name, form):
    sizes = {"head_dim": 16} if name == "deepseek_v3" else {}
    model = matmux.torch.convert(tiny(name, torch.bfloat16, **sizes), **form).to(device)

    def prepared(rows):
        matmux.torch.preparing.rehearse(model, model.device, rows)

    @torch.no_grad()
    def prepared_and_real(rows):
        prepared(rows)
        model(torch.zeros(1, rows, dtype=torch.int64, device=device))

    counts = [
        matmux.prepare_calls(calls, device=device, most_rows=8) for calls in (prepared, prepared_and_real)
    ]
    assert counts[0] == counts[1] > 8
