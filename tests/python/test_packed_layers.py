"""Layers with packed weights, and the layout of weights whose K is not aligned."""

import copy
import io

import pytest
import torch
from packers import gptq
from safetensors.torch import save
from test_quantized_weight import READS, WRITES
from tiny_models import assert_same_state, error
from torch import nn

from matmux.torch import Linear, QuantizedWeight, convert
from matmux.torch import layer as layer_module

BF16 = torch.bfloat16
N, K = 160, 256

every_format = pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4", "lossless"])


def packed(format, device="cpu", **options):
    layer = Linear(K, N, device=device, dtype=BF16, **options)
    layer.weight.normal_(std=0.05)
    assert isinstance(layer.pack_(format).weight, QuantizedWeight)
    return layer


@every_format
def test_it_reads_as_its_values_and_takes_no_write(device, format):
    weight = packed(format, device).weight
    values = weight.dequantize().to(BF16)
    for name in ("transposed", "linear", "slice", "cat", "own copy", "cpu"):
        read = READS[name] if name not in ("transposed", "linear") else lambda w: w.T @ w
        assert torch.equal(read(weight), read(values)), name
    for write in WRITES.values():
        with pytest.raises(RuntimeError, match="read-only"):
            write(weight)


@every_format
def test_a_layer_fuses_its_epilogue_and_follows_casts(device, format):
    layer, x = packed(format, device, activation="swiglu"), torch.randn(5, K, device=device, dtype=BF16)
    gate, up = (x.float() @ layer.weight.dequantize().T + layer.bias).chunk(2, -1)
    residual = torch.randn_like(gate)
    expected = nn.functional.silu(gate) * up + residual
    assert error(layer(x, residual), expected) < 0.005
    with torch.autocast(device, torch.float16):
        assert error(layer(x, residual), expected) < 0.002
    assert error(layer.float()(x.float(), residual), expected) < 1e-5


@every_format
def test_a_layer_is_copied_pickled_and_rebuilt_from_meta(device, format):
    layer, x = packed(format, device), torch.randn(3, K, device=device, dtype=BF16)
    expected = layer(x)
    torch.save(layer, file := io.BytesIO())
    rebuilt = copy.deepcopy(layer).to("meta")
    assert rebuilt.state_dict().keys() == layer.state_dict().keys()
    rebuilt.to_empty(device=device).load_state_dict(layer.state_dict())
    twins = (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False), rebuilt)
    layer.load_state_dict(wide := nn.Linear(K, N, dtype=BF16).state_dict())
    assert error(layer.weight.cpu(), wide["weight"]) <= (0 if format == "lossless" else 0.13)
    for twin in twins:
        assert twin.weight.describe() == layer.weight.describe()
        assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("format", ["int4", "lossless", "act-order", "weight-only"])
@torch.no_grad()
def test_it_compiles_whole_and_is_exported(device, format):
    if format == "act-order":
        tensors, config, _ = gptq(N, K, desc_act=True)
        layer = Linear.from_checkpoint(tensors, config=config, dtype=BF16).to(device)
    elif format == "weight-only":
        tensors = Linear(K, N, device=device).quantize_("block").state_dict()
        layer = Linear.from_checkpoint(tensors | {"quantizes_input": torch.tensor(False)}, dtype=BF16)
    else:
        layer = packed(format, device)
    x = torch.randn(3, K, device=device, dtype=BF16)
    assert error(layer(x), x.float() @ layer.weight.dequantize().T + layer.bias) < 0.005

    def model(x):
        return layer(x) @ layer.weight

    torch._dynamo.reset()
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model, fullgraph=True, **options)
    for _ in range(3):
        assert error(compiled(x), model(x)) < 0.005
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
@torch.no_grad()
def test_like_layers_share_a_compiled_graph_and_load_in_place(device, format):
    layers, x = [packed(format, device) for _ in range(3)], torch.randn(3, K, device=device, dtype=BF16)
    memory = layers[0].weight.memory
    layers[0].load_state_dict({"weight": torch.randn(N, K) / 64, "bias": torch.zeros(N)})
    assert layers[0].weight.memory is memory
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layer in layers:
            assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize("fp8", [False, True])
@torch.no_grad()
def test_a_weight_whose_k_is_not_aligned_is_laid_out_once(device, fp8, monkeypatch):
    monkeypatch.setattr(layer_module, "_ALIGNING_DEVICES", (device,))
    original, x = nn.Linear(101, 40, dtype=BF16), torch.randn(3, 101, device=device, dtype=BF16)
    layer = convert(copy.deepcopy(original), fp8=fp8).to(device)
    loaded = Linear(101, 40, device="meta")
    loaded.load_state_dict(layer.state_dict(), assign=True)
    for each in (layer, loaded, copy.deepcopy(layer), copy.deepcopy(layer).half().bfloat16()):
        stored = each.weight.codes if fp8 else each.weight
        assert stored.stride() == (112 if fp8 else 104, 1)
        assert error(each(x).cpu(), original(x.cpu())) < (0.06 if fp8 else 0.01)
    assert_same_state(loaded.state_dict(), layer.state_dict())
    assert save(layer.state_dict())

    tied = nn.Sequential(nn.Embedding(40, 101), nn.Linear(101, 40))
    tied[1].weight = tied[0].weight
    assert convert(tied).to(device)[0].weight.is_contiguous()
