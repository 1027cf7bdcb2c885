"""Files that are cut short, or whose headers lie."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

RUN = "run {0} {0} --device cpu -o c.npy"


@pytest.fixture(params=["m.npy", "m.safetensors"])
def sample(request, matmux):
    np.save("m.npy", np.eye(3, dtype="f4"))
    save_file({"m": np.eye(3, dtype="f4")}, "m.safetensors")
    return Path(request.param)


def test_every_truncation_is_refused(matmux, sample):
    whole = sample.read_bytes()
    for length in range(len(whole)):
        sample.write_bytes(whole[:length])
        assert ("truncated" if length else "empty") in matmux.error(RUN.format(sample))


def test_no_corruption_crashes(matmux, sample):
    whole = sample.read_bytes()
    chance = random.Random(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(70)] = chance.choice(b"\x00\xff09-,()[]{}'\" ")
        sample.write_bytes(damaged)
        done = matmux.call(RUN.format(sample), errors="replace")
        assert done.returncode == 0 or (done.returncode == 1 and sample.name in done.stderr), damaged


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((3, 4), "needs 48 bytes of data, but there are 36"),
        ((2, 2), "holds more than its header says"),
        ((10**6, 10**6), "needs 4000000000000 bytes"),
        ((2**62, 2**62), "impossible"),
        ((-3, -3), "shape"),
    ],
)
def test_a_shape_that_lies(matmux, shape, cause):
    with Path("m.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.write(bytes(36))
    write_safetensors({"m": {"dtype": "F32", "shape": shape, "data_offsets": [0, 36]}})
    assert cause in matmux.error(RUN.format("m.npy"))
    assert cause in matmux.error(RUN.format("m.safetensors"))


def write_safetensors(header, length=None):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path("m.safetensors").write_bytes(struct.pack("<Q", length or len(text)) + text + bytes(36))


@pytest.mark.parametrize(
    ("header", "length", "cause"),
    [
        ("{}", 2**63, "it claims 9223372036854775808"),
        ("{}", 10**6, "truncated"),
        ('{"m": ', None, "not valid JSON"),
        ('{"m":' + "[" * 10**6, None, "nests more than"),
        ({"m": 3}, None, "no dtype"),
        ({"m": {"dtype": "F4", "shape": [3, 3], "data_offsets": [0, 36]}}, None, "type F4"),
        ({"m": {"dtype": "F32", "shape": [3, 3], "data_offsets": [36, 0]}}, None, "not a range"),
        ({"m": {"dtype": "F32", "shape": [3, 3], "data_offsets": [2**62, 2**62 + 36]}}, None, "truncated"),
        ({"m": {}, "n": {}}, None, "name a tensor"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_safetensors_header_that_lies(matmux, header, length, cause):
    write_safetensors(header, length)
    assert cause in matmux.error(RUN.format("m.safetensors"))


def test_other_things_in_place_of_a_tensor(matmux, sample):
    np.savez("m.npz", m=np.eye(3))
    Path("m.csv").write_text("1,2,3\n4,5,6\n7,8,9\n")
    assert "zip archive" in matmux.error(RUN.format("m.npz"))
    assert "neither" in matmux.error(RUN.format("m.csv"))
    assert "not a regular file" in matmux.error(RUN.format("."))
    assert "No such file" in matmux.error(RUN.format("absent.npy"))
    assert "'other'" in matmux.error(RUN.format(f"{sample}:other"))
