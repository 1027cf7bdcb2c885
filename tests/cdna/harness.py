"""Runs kernels on the model, through HIP's C interface, and looks into real code objects."""

import csv
import ctypes
import os
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
CHIPS = ["gfx942", "gfx950"]


def numpy_type(name, chip):
    """`name` is as opcodes have it."""
    fnuz = chip == "gfx942"
    return {
        "f32": np.float32,
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "fp8": ml_dtypes.float8_e4m3fnuz if fnuz else ml_dtypes.float8_e4m3fn,
        "bf8": ml_dtypes.float8_e5m2fnuz if fnuz else ml_dtypes.float8_e5m2,
        "i8": np.int8,
        "i32": np.int32,
    }[name]


def outside_data(name):
    """AMD's layout tables, and the like, which are not part of the project."""
    path = ROOT.parent / "shared" / "hardware" / "mfma-layouts" / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def read_table(path):
    with path.open() as file:
        return [{key: int(v) if v.isdigit() else v for key, v in row.items()} for row in csv.DictReader(file)]


def kernel(name, body):
    return f'extern "C" __attribute__((global)) void {name}(char* memory, int) {{ {body}; }}\n'


class Module:
    """Kernels made by kernel(), each run by one wave."""

    def __init__(self, text, chip):
        self.hip = ctypes.CDLL("libamdhip64.so.7")
        self.chip = chip
        self.handle = ctypes.c_void_p()
        self.call("hipSetDevice", CHIPS.index(chip))
        self.code = self.compile(text)
        self.call("hipModuleLoadData", ctypes.byref(self.handle), self.code)

    def call(self, function, *arguments):
        assert getattr(self.hip, function)(*arguments) == 0, function

    def compile(self, text):
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        self.call("hiprtcCreateProgram", ctypes.byref(program), text.encode(), b"", 0, None, None)
        flags = (ctypes.c_char_p * 1)(f"--offload-arch={self.chip}".encode())
        failed = self.hip.hiprtcCompileProgram(program, 1, flags)
        what = "hiprtcGetProgramLog" if failed else "hiprtcGetCode"
        self.call(what + "Size", program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        self.call(what, program, result)
        assert not failed, result.value.decode()
        return result

    def run(self, name, memory):
        """Returns what the kernel made of a copy of the bytes."""
        host = ctypes.create_string_buffer(bytes(memory))
        function, device, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(len(host))
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(device), ctypes.addressof(size))
        self.call("hipSetDevice", CHIPS.index(self.chip))
        self.call("hipModuleGetFunction", ctypes.byref(function), self.handle, name.encode())
        self.call("hipMalloc", ctypes.byref(device), size)
        self.call("hipMemcpyAsync", device, host, size, 4, None)
        self.call("hipModuleLaunchKernel", function, 1, 1, 1, 64, 1, 1, 0, None, arguments, None)
        self.call("hipMemcpyAsync", host, device, size, 4, None)
        self.call("hipStreamSynchronize", None)
        self.call("hipFree", device)
        return host.raw[:-1]


def clang(text, chip, *flags):
    """Compiles for the real chip."""
    command = [
        os.environ["MATMUX_CLANG"],
        "-xhip",
        f"--offload-arch={chip}",
        "--cuda-device-only",
        "-std=c++20",
    ]
    command += [
        "--no-gpu-bundle-output",
        "-nogpuinc",
        "-nogpulib",
        "-O3",
        f"-I{ROOT / 'include'}",
        *flags,
        "-",
    ]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def opcodes(code_object):
    """Each kernel's, in order."""
    listing = subprocess.check_output([os.environ["MATMUX_OBJDUMP"], "-d", code_object], text=True)
    parts = re.split(r"^\w+ <(\w+)>:$", listing, flags=re.MULTILINE)[1:]
    return {
        name: re.findall(r"^\t(\w+)", body, flags=re.MULTILINE)
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def matrix_opcodes(of_kernel):
    return [opcode for opcode in of_kernel if "mfma" in opcode]
