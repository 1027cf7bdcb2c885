"""The layer, and the FP8 checkpoints that it reads."""

import copy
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
        assert torch.equal(layer.weight.cpu().view(torch.int8), checkpoint["0.weight"].view(torch.int8))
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
        ({"weight": torch.ones(N, K)}, "weight has a scale, so it must be FP8, but it is torch.float32"),
        ({"weight": torch.ones(K, N).to(E4M3)}, "(N, K) = (320, 192), but it has (192, 320)"),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(change, words):
    layer = Linear(K, N, bias=False).quantize_()
    before = layer(x := torch.randn(K))
    checkpoint = {"weight": small(N, K).to(E4M3), "weight_scale": powers(N, 1)} | change
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        layer.load_state_dict({key: value for key, value in checkpoint.items() if value is not None})
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
@torch.no_grad()
def test_a_quantised_layer_is_close_and_takes_new_wide_weights(device, scheme):
    first, second = (nn.Linear(K, N, device=device) for _ in range(2))
    second.weight[:128, 128:] *= 50
    layer, x = convert(first, fp8=scheme), torch.randn(200, K, device=device)
    for wide in (first, second):
        assert layer.weight.dtype == E4M3
        assert ((layer(x) - wide(x)).norm(dim=0) < 0.15 * wide(x).norm(dim=0)).all()
        layer.load_state_dict(second.state_dict())


def test_casting_a_model_leaves_fp8_weights_and_their_scales(device):
    layer = Linear(K, N).quantize_()
    cast = copy.deepcopy(layer).to(device, BF16)
    assert (cast.weight.dtype, cast.bias.dtype, cast.weight.device.type) == (E4M3, BF16, device)
    assert torch.equal(cast.weight_scale.cpu(), layer.weight_scale)


def test_swiglu_and_a_residual(device):
    layer, x = Linear(K, N, device=device, activation="swiglu"), torch.randn(4, K, device=device)
    gate, up = nn.functional.linear(x, layer.weight, layer.bias).chunk(2, -1)
    residual = torch.randn_like(gate)
    torch.testing.assert_close(layer(x, residual), nn.functional.silu(gate) * up + residual)


def test_autocast_casts_as_it_does_for_torch(device):
    layer, x = Linear(K, N, bias=False, device=device), torch.randn(4, K, device=device, dtype=BF16)
    with torch.autocast(device, BF16):
        torch.testing.assert_close(layer(x), nn.functional.linear(x, layer.weight), atol=1e-3, rtol=0.01)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_weight_that_was_just_written_is_the_one_read(gpu, fp8):
    """In a graph, where launches are closest, and through `.data`, which leaves no trace."""
    layers = [
        convert(nn.Linear(4096, 4096, False, gpu, BF16).requires_grad_(False), fp8=fp8) for _ in range(2)
    ]
    x, live = torch.randn(1, 4096, device=gpu, dtype=BF16), copy.deepcopy(layers[0])
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for source in layers * 20:
            for name, tensor in reversed(source.state_dict().items()):
                torch.bitwise_or(tensor.view(torch.int8), 0, out=getattr(live, name).data.view(torch.int8))
            results.append(live(x))
    for _ in range(20):
        graph.replay()
        assert all(
            torch.equal(result, source(x)) for result, source in zip(results, layers * 20, strict=True)
        )
