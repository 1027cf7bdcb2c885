"""Checkpoints of one layer, written by the packages that define their layouts.

Each function returns the tensors, the `quantization_config`, and the values as that package reads them.
"""

import functools
import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

PACKERS = Path(sys.prefix) / "packers"  # `make test` installs them here.


@functools.cache
def imported(name, *mocked):
    """Imports one file of a packer. Its parents are not run, since they would need many more packages, and
    nothing of it stays in `sys.modules`, where other libraries would take it for installed."""
    package = name.partition(".")[0]
    if not (PACKERS / package).exists():
        pytest.skip(f"{package} is not in {PACKERS}")
    for parent in list(Path(name.replace(".", "/")).parents)[:-1]:
        stub = sys.modules[".".join(parent.parts)] = types.ModuleType(parent.name)
        stub.__path__ = [str(PACKERS / parent)]
    sys.modules.update({module: mock.MagicMock() for module in mocked})
    try:
        return importlib.import_module(name)
    finally:
        for module in [module for module in sys.modules if module.partition(".")[0] == package]:
            del sys.modules[module]


def random_integers(n, k, bits, group_of, is_symmetric=False):
    """A linear layer whose weights lie on a grid, with the grid's scales and zero points."""
    count = int(group_of.max()) + 1
    scale = 2.0 ** torch.randint(-9, -6, (n, count))
    zero = torch.full((n, count), 2 ** (bits - 1)) if is_symmetric else torch.randint(1, 2**bits, (n, count))
    linear = nn.Linear(k, n, dtype=torch.float16).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (n, k)) - zero[:, group_of]) * scale[:, group_of])
    return linear, scale, zero.float()


def gptq_layer(n, k, bits=4, group=64, desc_act=False, sym=False):
    package = imported("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    group_of = (torch.randperm(k) if desc_act else torch.arange(k)) // (k if group == -1 else group)
    linear, scale, zero = random_integers(n, k, bits, group_of, sym)
    layer = package.QuantLinear(bits, group, k, n, bias=True)
    layer.pack(linear, scale, zero, group_of.int())
    return layer, linear


def gptq(n, k, bits=4, group=64, desc_act=False, sym=False):
    layer, linear = gptq_layer(n, k, bits, group, desc_act, sym)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return layer.state_dict(), config, linear.weight.float()


def awq_layer(n, k):
    package = imported("awq.modules.linear.gemm")
    linear, scale, zero = random_integers(n, k, 4, torch.arange(k) // 64)
    return package.WQLinear_GEMM.from_linear(
        linear, 4, 64, scales=scale.T.contiguous(), zeros=zero.T
    ).cpu(), linear


def awq(n, k):
    layer, linear = awq_layer(n, k)
    config = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 64, "zero_point": True}
    return layer.state_dict(), config, linear.weight.float()


def calibrate(layer):
    """Gives a layer that compressed-tensors has prepared the scales that its weight needs."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    global_scale = (
        generate_gparam(weight.min(), weight.max()) if hasattr(layer, "weight_global_scale") else None
    )
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale=global_scale)
    found = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": global_scale}
    for name, parameter in layer.named_parameters():
        if name in found or name.startswith("input"):
            parameter.data.copy_(found.get(name, torch.tensor(name.endswith("scale"))))


def compressed(n, k, preset, format=None, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump() | {"format": format}
    scheme["weights"] |= changes
    if changes.get("type") == "float":
        scheme["weights"].pop("zp_dtype", None)
    scheme = type(preset_name_to_scheme(preset, []))(**scheme)
    layer = nn.Linear(k, n)
    initialize_module_for_quantization(layer, scheme)
    calibrate(layer)
    compress_module(layer)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme.model_dump(mode="json")}}
    return tensors, config, layer.weight.detach()


def modelopt(n, k, algorithm):
    # What is mocked serves GPU kernels and training, and takes no part in packing.
    base = "modelopt.torch.quantization"
    unused = [
        f"{base}.{part}"
        for part in (
            "backends.utils",
            "config",
            "utils.layerwise_calib",
            "utils.shared_input",
            "utils.weight_cache",
        )
    ]
    unused += ["modelopt.torch.utils", "modelopt.torch.utils.network"]
    package = imported(f"{base}.qtensor.{algorithm.lower()}_tensor", *unused)
    group = 16 if algorithm == "NVFP4" else 32
    weight, scale, *outer = getattr(package, f"{algorithm}QTensor").quantize(torch.randn(n, k), group)
    tensors = {"weight": weight._quantized_data, "weight_scale": scale.reshape(n, -1)}
    if outer:
        tensors |= {"weight_scale_2": outer[0], "input_scale": torch.tensor(0.5)}
    scales = {"scale": scale, "double_scale": outer and outer[0], "block_sizes": {-1: group}}
    return tensors, {"quantization": {"quant_algo": algorithm}}, weight.dequantize(torch.float32, **scales)
