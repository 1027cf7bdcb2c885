"""Whoever reads a quantised layer's `weight` gets its real values, or an error."""

import copy
import io

import pytest
import torch
from torch import nn

import matmux
from matmux.torch import Linear, QuantizedWeight
from matmux.torch.scaled_weight import ScaledWeight

BF16 = torch.bfloat16
N, K = 160, 144

READS = {
    "float": lambda w: w.float(),
    "double": lambda w: w.data.double(),
    "type": lambda w: w.type(torch.float16),
    "cpu": lambda w: w.detach().cpu() + 0,
    "linear": lambda w: nn.functional.linear(w.new_ones(2, K), w),
    "transposed": lambda w: w.new_ones(2, K) @ w.T,
    "contiguous": lambda w: w.t().contiguous(),
    "slice": lambda w: w[3:9, ::2][1].float(),
    "gather": lambda w: w[[1, 5]],
    "split": lambda w: w.reshape(4, -1, K).split([1, 3])[1].sum(1),
    "cat": lambda w: torch.cat([w, w]),
    "einsum": lambda w: torch.einsum("nk,mk->nm", w, w),
    "embedding": lambda w: nn.functional.embedding(torch.tensor([2], device=w.device), w),
    "copy from": lambda w: torch.zeros_like(w).copy_(w),
    "own copy": lambda w: w.clone().mul_(2),
    "tolist": lambda w: torch.tensor(w[0].tolist()),
    "numpy": lambda w: torch.tensor(w.cpu().float().numpy()),
}

WRITES = {
    "add": lambda w: w.data.add_(1),
    "copy": lambda w: w.copy_(torch.ones_like(w)),
    "item": lambda w: w.__setitem__(0, 1),
    "view": lambda w: w.T[2:].mul_(2),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "out": lambda w: torch.add(w, 1, out=w),
    "list": lambda w: torch._foreach_zero_([w]),
    "init": nn.init.normal_,
    "data": lambda w: setattr(w, "data", torch.ones_like(w)),
}


def real_values(layer):
    state = layer.state_dict()
    scale = state["weight_scale"]
    if scale.shape == (2, 2):
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]
    return state["weight"].float() * scale


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_every_read_sees_the_real_values(device, scheme, mode):
    layer = Linear(K, N, device=device).quantize_(scheme)
    weight, values = layer.weight, real_values(layer)
    assert (weight.shape, weight.dtype, weight.device.type) == ((N, K), torch.float32, device)
    assert dict(layer.named_parameters())["weight"] is weight
    with mode():
        for name, read in READS.items():
            got, expected = read(weight), read(values)
            assert got.dtype == expected.dtype, name
            assert torch.equal(got, expected), name


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_is_lost(write, mode):
    layer = Linear(K, N).quantize_()
    before = real_values(layer)
    with mode(), pytest.raises(RuntimeError, match="read-only"):
        WRITES[write](layer.weight)
    assert torch.equal(layer.weight, before)


def test_a_plain_tensor_cannot_take_over_its_memory():
    plain = nn.Parameter(torch.zeros(N, K))
    plain.data = Linear(K, N).quantize_().weight.data
    with pytest.raises(RuntimeError, match="no memory that holds its values"):
        plain.sum()


def test_the_raw_call_does_not_read_its_memory():
    weight, x = Linear(K, N).quantize_().weight, torch.ones(2, K)
    for b in (weight.T, weight[8:].T, weight[:K]):
        with pytest.raises((TypeError, ValueError), match=r"matmul: b .*_View"):
            matmux.matmul(x, b)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda layer: layer.float(), torch.float32),
        (lambda layer: layer.type(torch.float32), torch.float32),
        (lambda layer: layer.half(), torch.float16),
        (lambda layer: layer.share_memory(), BF16),
    ],
)
def test_a_cast_changes_only_the_logical_type(device, cast, dtype):
    layer = Linear(K, N, dtype=BF16).quantize_()
    before = real_values(layer)
    cast(layer).to(device)
    assert (layer.weight.dtype, layer.bias.dtype, layer.weight.device.type) == (dtype, dtype, device)
    assert torch.equal(real_values(layer).cpu(), before)
    assert torch.equal(layer.weight.cpu(), before.to(dtype))
    with pytest.raises(TypeError, match=r"not in torch\.int8"):
        layer.type(torch.int8)


def test_a_layer_is_copied_pickled_and_rebuilt_from_meta(device):
    layer, x = Linear(K, N, device=device).quantize_("block"), torch.randn(3, K, device=device)
    expected = layer(x)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    rebuilt = copy.deepcopy(layer).to("meta").to_empty(device=device)
    rebuilt.load_state_dict(layer.state_dict())
    from_parameters = Linear(K, N, device=device)
    from_parameters.load_state_dict(dict(layer.named_parameters()))
    twins = (copy.deepcopy(layer), torch.load(file, weights_only=False), rebuilt, from_parameters)
    layer.load_state_dict(nn.Linear(K, N).state_dict())
    for twin in twins:
        assert isinstance(twin.weight, QuantizedWeight)
        assert isinstance(twin.weight, nn.Parameter)
        assert torch.equal(twin(x), expected)


class Reader(nn.Module):
    """Calls one layer, and reads the weight of another."""

    def __init__(self, device):
        super().__init__()
        self.called, self.read = (
            Linear(K, N, device=device).quantize_(),
            Linear(N, 8, device=device).quantize_(),
        )

    def forward(self, x):
        return self.called(x) @ self.read.weight.T.float()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_compiles_whole_and_follows_new_weights(device, mode):
    model, x = Reader(device), torch.randn(3, K, device=device)
    torch._dynamo.reset()
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model, fullgraph=True, **options)
    for _ in range(4):
        with mode():
            torch.testing.assert_close(compiled(x), model(x))
        model.load_state_dict(Reader(device).state_dict())
    model.half().float()
    with mode():
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_it_is_exported(strict):
    model, x = Reader("cpu"), torch.randn(3, K)
    exported = torch.export.export(model, (x,), strict=strict)
    assert "matmux.linear" in exported.graph_module.code
    torch.testing.assert_close(exported.module()(2 * x), model(2 * x))


def test_a_graph_replays_with_a_weight_that_is_loaded_later(gpu):
    layer, x = Linear(K, N, device=gpu).quantize_(), torch.randn(3, K, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    other = Linear(K, N, device=gpu).quantize_()
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_quantising_rounds_to_nearest_also_for_stacked_experts(device, scheme, dtype):
    sizes = torch.tensor([0, 1e-5, 1, 1e3], device=device)[:, None, None]
    values = (torch.randn(4, N, K, device=device) * sizes).to(dtype)
    weight = ScaledWeight.quantize(values, scheme)
    assert (weight.shape, weight.dtype) == (values.shape, dtype)
    assert torch.equal(weight.weight_scale.to(dtype).float(), weight.weight_scale)
    for got, expected, scale in zip(weight.dequantize(), values.float(), weight.weight_scale, strict=True):
        torch.testing.assert_close(got, expected, rtol=2**-4 + 1e-6, atol=scale.max().item() * 2**-10)
