"""The layer, and the 8-bit checkpoints that it reads."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn

from matmux.torch import Linear, convert

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
N, K = 320, 192  # the last block is partial both ways


def small(*shape):
    return torch.randint(-3, 4, shape).float()


def powers(*shape):
    return 2.0 ** torch.randint(-2, 3, shape)


def lossless_input(device, k=K):
    """Every group's peak is 448, so that quantising it changes nothing."""
    x = small(2, 3, k)
    x[..., ::128] = 448
    return x.to(device)


def blocks(grid, n=N):
    return grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :K]


def conventions():
    one, channel, grid = powers(), powers(N, 1), powers(3, 2)
    return {
        "native, static": ({"weight_scale": one, "input_scale": torch.tensor([1.0])}, one),
        "native, dynamic": ({"weight_scale": one.reshape(1)}, one),
        "native, block": ({"weight_scale_inv": grid}, blocks(grid)),
        "compressed-tensors, channel": ({"weight_scale": channel.to(BF16)}, channel),
        "compressed-tensors, block": ({"weight_scale": grid.to(BF16)}, blocks(grid)),
        "ModelOpt, channel": ({"weight_scale": channel[:, 0]}, channel),
        "ModelOpt, block": ({"weight_scale": grid[:, None, :, None]}, blocks(grid)),
        "FBGEMM": ({"weight_scale": channel, "input_scale_ub": torch.tensor([1200.0])}, channel),
        "DeepSeek's own": ({"scale": grid}, blocks(grid)),
        "zero points of zero": (
            {"weight_scale": one, "weight_zero_point": torch.zeros(1), "k_scale": one},
            one,
        ),
        "UE8M0": ({"weight_scale_inv": grid.to(torch.float8_e8m0fnu)}, blocks(grid)),
    }


def assert_computes(layer, weight, device, bias=0):
    x = lossless_input(device)
    expected = x.cpu().double() @ weight.double().T + bias
    # Hopper's FP8 accumulator holds about 14 bits.
    torch.testing.assert_close(layer(x).cpu().double(), expected, rtol=0, atol=0 if device == "cpu" else 4)


@pytest.mark.parametrize("name", list(conventions()))
def test_checkpoints_load_with_no_requantising(device, name):
    scales, factor = conventions()[name]
    stored, bias = small(N, K), small(N)
    checkpoint = {
        f"0.{key}": value for key, value in (scales | {"weight": stored.to(E4M3), "bias": bias}).items()
    }
    model = convert(nn.Sequential(nn.Linear(K, N, device=device)))
    model.load_state_dict(checkpoint)
    reloaded = Linear(K, N, device=device)
    reloaded.load_state_dict(model[0].state_dict())
    for layer in (Linear.from_checkpoint(checkpoint, "0").to(device), model[0], reloaded):
        assert torch.equal(layer.state_dict()["weight"].cpu().float(), stored)
        assert torch.equal(layer.weight.cpu(), stored * factor)
        assert_computes(layer, stored * factor, device, bias)


def test_qkv_keeps_its_three_scales(device):
    widths, scales, input_scales = (
        (192, 64, 64),
        torch.tensor([0.25, 4.0, 1.0]),
        torch.tensor([0.5, 1.0, 0.25]),
    )
    stored = small(N, K)
    real = stored * scales.repeat_interleave(torch.tensor(widths))[:, None]
    fused = {"weight": stored.to(E4M3), "weight_scale": scales, "input_scale": input_scales}
    apart = {
        f"{name}.{key}": value
        for name, *values in zip("qkv", stored.to(E4M3).split(widths), scales, input_scales, strict=True)
        for key, value in zip(fused, values, strict=True)
    }
    loaded = Linear(K, N, bias=False, widths=widths)
    loaded.load_state_dict(fused)
    for layer in (
        Linear.from_checkpoint(apart, *"qkv"),
        Linear.from_checkpoint(fused, widths=widths),
        loaded,
    ):
        assert layer.input_scale == 1
        assert_computes(layer.to(device), real, device)
    with pytest.raises(
        ValueError, match=re.escape("it is (3,), the weight is (320, 192) and widths is None")
    ):
        Linear.from_checkpoint(fused)


def test_block_scales_fuse_only_at_whole_blocks(device):
    stored, grid = small(N, K), powers(3, 2)
    checkpoint = {"a.weight": stored[:128].to(E4M3), "a.weight_scale": grid[:1], "b.bias": torch.ones(192)}
    checkpoint |= {"b.weight": stored[128:].to(E4M3), "b.weight_scale": grid[1:]}
    layer = Linear.from_checkpoint(checkpoint, "a", "b").to(device)
    assert_computes(layer, stored * blocks(grid), device, (torch.arange(N) >= 128).double())
    with pytest.raises(ValueError, match=re.escape("multiples of 128 rows, but these have [192, 128] rows")):
        Linear.from_checkpoint(checkpoint, "b", "a")


def test_the_input_saturates_at_its_bound():
    checkpoint = {
        "weight": torch.eye(2).to(E4M3),
        "weight_scale": torch.ones(2, 1),
        "input_scale_ub": torch.tensor(448.0),
    }
    assert Linear.from_checkpoint(checkpoint)(torch.tensor([1e6, 2.0])).tolist() == [448, 2]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weight_scale": None}, "the checkpoint has neither"),
        ({"weight_scale_inv": torch.ones(())}, "the checkpoint has both"),
        (
            {"weight_scale": torch.ones(2, 3)},
            "(3, 2) per block, or one for each of widths, but it is (2, 3)",
        ),
        (
            {"weight_scale": torch.ones(3, 2, dtype=torch.int32)},
            "weight_scale must be of a floating-point type",
        ),
        ({"pre_quant_scale": torch.ones(K)}, "has pre_quant_scale, which matmux cannot apply"),
        ({"weight.absmax": torch.ones(N)}, "has weight.absmax, which matmux cannot apply"),
        ({"weight_zero_point": torch.ones(N, 1)}, "weight_zero_point must be zero"),
        ({"input_scale": torch.tensor(0.0)}, "input_scale must be positive and finite, but it holds 0"),
        ({"input_scale": torch.tensor([1, -3.4e38])}, "input_scale must be positive and finite"),
        ({"activation_scale": torch.tensor(torch.inf)}, "activation_scale must be positive and finite"),
        ({"input_scale_ub": torch.tensor(0.0)}, "input_scale_ub must be positive and finite"),
        *(
            (
                {"weight_scale": torch.ones(N).index_fill(0, torch.tensor(7), bad)},
                "weight_scale must be positive",
            )
            for bad in (torch.nan, torch.inf, -3.4e38, 0)
        ),
        ({"weight": torch.ones(N, K)}, "weight has a scale, so it must be FP8, but it is torch.float32"),
        ({"weight": torch.ones(K, N).to(E4M3)}, "(N, K) = (320, 192), but it has (192, 320)"),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(change, words):
    layer = Linear(K, N, bias=False).quantize_()
    before = layer(x := torch.randn(K))
    checkpoint = {"weight": small(N, K).to(E4M3), "weight_scale": powers(N, 1)} | change
    checkpoint = {key: value for key, value in checkpoint.items() if value is not None}
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        layer.load_state_dict(checkpoint)
    assert torch.equal(layer(x), before)
    if checkpoint["weight"].shape == (N, K):
        with pytest.raises((TypeError, ValueError), match=re.escape(words)):
            Linear.from_checkpoint(checkpoint)


def test_an_unknown_tensor_is_refused_also_when_loading_is_not_strict():
    checkpoint = Linear(K, N).quantize_().state_dict() | {"pre_quant_scale": torch.ones(K)}
    with pytest.raises(ValueError, match="pre_quant_scale"):
        Linear(K, N).load_state_dict(checkpoint, strict=False)


def test_a_subclass_loads_tensors_of_its_own():
    first, second = (Linear(K, N).quantize_() for _ in range(2))
    for layer in (first, second):
        layer.register_buffer("gain", torch.rand(N))
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.gain, first.gain)
    assert torch.equal(second.weight, first.weight)


def test_a_quantised_layer_on_meta_takes_a_wide_weight():
    layer, wide = Linear(K, N, device="meta").quantize_(), Linear(K, N)
    layer.load_state_dict(wide.state_dict(), assign=True)
    assert torch.equal(layer.weight, wide.quantize_().weight)


def test_a_row_of_zeros_may_have_a_scale_of_zero():
    tensors = {"weight": torch.tensor([[0.0], [3]]).to(E4M3), "weight_scale": torch.tensor([0.0, 2])}
    assert Linear.from_checkpoint(tensors)(torch.tensor([448.0])).tolist() == [0, 6 * 448]


@pytest.mark.parametrize("largest_code", [448, 57344])
def test_a_static_scale_beside_an_e5m2_weight_may_be_for_either_type(device, largest_code):
    stored, x = small(N, K), torch.randn(5, K)
    tensors = {"weight": stored.to(torch.float8_e5m2), "weight_scale": torch.tensor(0.5)}
    layer = Linear.from_checkpoint(tensors | {"input_scale": x.abs().max() / largest_code}).to(device)
    expected = x @ stored.T / 2
    assert (layer(x.to(device)).cpu() - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("scale_shape", [(), (N, 1), (3, 2)])
def test_an_int8_checkpoint(device, scale_shape, static):
    stored, scale, x = torch.randint(-128, 128, (N, K), dtype=torch.int8), powers(*scale_shape), small(4, K)
    x[:, ::128] = 127
    tensors = {"weight": stored, "weight_scale": scale} | ({"input_scale": torch.ones(1)} if static else {})
    loaded = Linear(K, N, bias=False)
    loaded.load_state_dict(tensors)
    expected = x @ (stored * (blocks(scale) if scale_shape == (3, 2) else scale)).T
    for layer in (Linear.from_checkpoint(tensors), loaded):
        assert torch.equal(layer.to(device)(x.to(device)).cpu(), expected)


def test_one_row_of_block_scales_is_not_taken_for_channels(device):
    stored, grid, x = small(32, 4096), powers(1, 32), lossless_input(device, 4096)
    layer = Linear.from_checkpoint({"weight": stored.to(E4M3), "weight_scale_inv": grid}).to(device)
    expected = x.cpu() @ (stored * grid.repeat_interleave(128, 1)).T
    torch.testing.assert_close(layer(x).cpu(), expected, rtol=0, atol=0 if device == "cpu" else 16)


@pytest.mark.parametrize("quantized_before", [None, "channel", "block"])
@pytest.mark.parametrize("order", list(itertools.permutations(["weight", "weight_scale", "input_scale"])))
def test_a_layers_tensors_may_lie_in_different_shards(order, quantized_before):
    stored, scale = small(N, K), powers(N, 1)
    tensors = {"weight": stored.to(E4M3), "weight_scale": scale, "input_scale": torch.tensor(1.0)}
    model = nn.Sequential(layer := Linear(K, N, bias=False))
    if quantized_before:
        layer.quantize_(quantized_before)
    for count, name in enumerate(order, 1):
        assert not model.load_state_dict({f"0.{name}": tensors[name]}, strict=False).unexpected_keys
        if "weight" in order[:count] and "weight_scale" not in order[:count]:
            with pytest.raises(RuntimeError, match="its weight_scale has not"):
                layer(torch.ones(K))
    assert layer.input_scale == 1
    assert_computes(layer, stored * scale, "cpu")


@pytest.mark.parametrize("scale_shape", [(), (N, 1), (3, 2)])
@pytest.mark.parametrize("start", ["wide", "quantised", "meta"])
def test_the_released_state_dict_loads_and_is_saved_again(device, start, scale_shape):
    """These are the names, types and shapes that the first release wrote."""
    stored, scale, bias = small(N, K), powers(*scale_shape), small(N)
    released = {"weight": stored.to(E4M3), "bias": bias, "weight_scale": scale}
    released |= {"input_scale": torch.tensor(1.0), "input_scale_ub": torch.tensor(1200.0)}
    layer = Linear(K, N, device="meta" if start == "meta" else device)
    if start == "quantised":
        layer.quantize_()
    layer.load_state_dict(released, assign=start == "meta")
    assert_computes(
        layer.to(device), stored * (blocks(scale) if scale_shape == (3, 2) else scale), device, bias
    )
    saved = layer.state_dict()
    assert list(saved) == list(released)
    for name, tensor in released.items():
        assert saved[name].dtype == tensor.dtype
        assert torch.equal(saved[name].cpu().float(), tensor.float())


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
@torch.no_grad()
def test_a_quantised_layer_is_close_and_takes_new_wide_weights(device, scheme):
    first, second = (nn.Linear(K, N, device=device) for _ in range(2))
    second.weight[:128, 128:] *= 50
    layer, x = convert(first, fp8=scheme), torch.randn(200, K, device=device)
    for wide in (first, second):
        assert layer.state_dict()["weight"].dtype == E4M3
        assert ((layer(x) - wide(x)).norm(dim=0) < 0.15 * wide(x).norm(dim=0)).all()
        layer.load_state_dict(second.state_dict())


def test_swiglu_and_a_residual(device):
    layer, x = Linear(K, N, device=device, activation="swiglu"), torch.randn(4, K, device=device)
    gate, up = nn.functional.linear(x, layer.weight, layer.bias).chunk(2, -1)
    residual = torch.randn_like(gate)
    torch.testing.assert_close(layer(x, residual), nn.functional.silu(gate) * up + residual)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("input_type", [torch.float32, torch.float16, BF16], ids=str)
@torch.no_grad()
def test_autocast_casts_as_it_does_for_torch(device, input_type, fp8):
    original, x = nn.Linear(K, N, device=device), torch.randn(4, K, device=device, dtype=input_type)
    layer = convert(original, fp8=fp8)
    torch._dynamo.reset()
    with torch.autocast(device, BF16):
        for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(call(x), original(x), atol=0.1 if fp8 else 0.01, rtol=0.01)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_weight_that_was_just_written_is_the_one_read(gpu, fp8):
    """In a graph, where launches are closest, and through `.data`, which leaves no trace."""
    layers = [
        convert(nn.Linear(4096, 4096, False, gpu, BF16).requires_grad_(False), fp8=fp8) for _ in range(2)
    ]
    x, live = torch.randn(1, 4096, device=gpu, dtype=BF16), copy.deepcopy(layers[0])
    graph, results, targets = torch.cuda.CUDAGraph(), [], live.state_dict()
    with torch.cuda.graph(graph):
        for source in layers * 20:
            for name, tensor in reversed(source.state_dict().items()):
                torch.bitwise_or(tensor.view(torch.int8), 0, out=targets[name].data.view(torch.int8))
            results.append(live(x))
    for _ in range(20):
        graph.replay()
        assert all(
            torch.equal(result, source(x)) for result, source in zip(results, layers * 20, strict=True)
        )
