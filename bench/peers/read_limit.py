"""Compiles and launches read_limit.cu, with the CUDA bindings that PyTorch brings."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

RING_BYTES = 96 << 10


def checked(results: tuple[Any, ...]) -> Any:
    if int(results[0]) != 0:
        raise RuntimeError(f"the read limit could not be measured: {results[0]!r}")
    return results[-1]


@cache
def kernel() -> Any:
    source = Path(__file__).with_suffix(".cu")
    program = checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"]))
    binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, binary))
    function = checked(
        driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(bytes(binary))), b"read_limit")
    )
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, RING_BYTES))
    return function


def read(weight: Tensor) -> None:
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX = torch.cuda.get_device_properties().multi_processor_count
    config.gridDimY = config.gridDimZ = config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = RING_BYTES
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    config.attrs, config.numAttrs = [overlap], 1
    arguments = ((weight.data_ptr(), weight.nbytes), (ctypes.c_void_p, ctypes.c_uint64))
    checked(driver.cuLaunchKernelEx(config, kernel(), arguments, 0))
