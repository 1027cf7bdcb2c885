"""Layers from GPTQ, AWQ, compressed-tensors and ModelOpt, held against the packages that write them."""

import copy
import itertools
import types
from functools import partial

import pytest
import torch
from packers import awq, awq_layer, compressed, gptq, gptq_layer, modelopt
from tiny_models import assert_same_state, error
from torch import nn

from matmux.torch import Linear, RowParallelLinear, convert

BF16 = torch.bfloat16
N, K = 64, 256

PACKERS = {
    "gptq": gptq,
    "gptq, symmetric": partial(gptq, sym=True, group=128),
    "gptq, one group": partial(gptq, group=-1),
    "gptq, a partial group": partial(gptq, group=96),
    "gptq, act-order": partial(gptq, desc_act=True),
    "gptq, 8 bits, act-order": partial(gptq, bits=8, desc_act=True),
    "awq": awq,
    **{
        preset: partial(compressed, preset=preset)
        for preset in ("W4A16", "W4A16_ASYM", "W4A8", "W4AFP8", "W8A16", "NVFP4", "NVFP4A16", "MXFP4A16")
    },
    "W4AFP8, packed": partial(compressed, preset="W4AFP8", format="pack-quantized"),
    "W4A16, groups of 32": partial(compressed, preset="W4A16", group_size=32),
    "W8A16 by channel": partial(compressed, preset="W8A16", strategy="channel", group_size=None),
    "FP8 weights only": partial(
        compressed, preset="W8A16", type="float", strategy="channel", group_size=None
    ),
    "ModelOpt NVFP4": partial(modelopt, algorithm="NVFP4"),
    "ModelOpt MXFP4": partial(modelopt, algorithm="MXFP4"),
}
every_packer = pytest.mark.parametrize("kind", PACKERS)


def under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def assert_holds(layer, values):
    """compressed-tensors reads FP4 into BF16, and the other packages are exact."""
    got = layer.weight.dequantize().cpu().to(values.dtype)
    torch.testing.assert_close(got, values, atol=0, rtol=2**-7 if values.dtype == BF16 else 1e-6)


@every_packer
def test_a_layer_has_the_checkpoints_numbers_and_gives_them_back(device, kind):
    tensors, config, values = PACKERS[kind](N, K)
    layer = Linear.from_checkpoint(under("proj", tensors), "proj", config=config).to(device)
    assert_holds(layer, values)
    for dtype in (BF16, torch.float16, torch.float32):
        x = torch.randn(2, 3, K).to(dtype)
        y = layer(x.to(device)).cpu()
        found = error(y, x.float() @ values.float().T + tensors.get("bias", 0))
        assert y.dtype == dtype
        assert 0.01 < found < 0.05 if "AFP8" in kind else found < 0.006

    if kind != "FP8 weights only":
        assert_same_state(layer.cpu().state_dict(), tensors)
    others, _, other_values = PACKERS[kind](N, K)
    layer.load_state_dict(others)
    assert_holds(layer, other_values)


@every_packer
def test_fused_layers_keep_their_own_scales_and_need_no_config_again(kind):
    torch.manual_seed(0)
    first, config, values = PACKERS[kind](N, K)
    torch.manual_seed(0 if "act-order" in kind else 1)  # Layers that share an input share their order.
    second, _, other_values = PACKERS[kind](32, K)
    layer = Linear.from_checkpoint(
        under("q", first) | under("k", second), "q", "k", config=config, dtype=BF16
    )
    fresh = Linear(K, N + 32, bias="bias" in first, dtype=BF16)
    fresh.load_state_dict(layer.state_dict())
    assert fresh.weight.describe() == layer.weight.describe()
    for each in (layer, fresh, copy.deepcopy(layer)):
        assert_holds(each, torch.cat([values, other_values]))


@every_packer
@pytest.mark.parametrize("ranks", [2, 8])
def test_each_rank_holds_its_columns(kind, ranks):
    tensors, config, values = PACKERS[kind](N, K)
    for rank, part in enumerate(values.chunk(ranks, 1)):
        place = types.SimpleNamespace(rank=rank, size=ranks, device="cpu")
        layer = RowParallelLinear.from_checkpoint(tensors, communicator=place, config=config)
        assert_holds(layer, part)
        layer.load_state_dict(layer.state_dict())
        layer.load_state_dict(tensors)
        layer.communicator = None
        x = torch.randn(3, K // ranks)
        assert error(layer(x), x @ part.float().T + tensors.get("bias", 0)) < (
            0.05 if "AFP8" in kind else 0.006
        )


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_a_zero_point_of_zero_as_gptqmodel_writes_it(version):
    zeros = 0x1F00_7001 - (0x11111111 if version == "gptq" else 0)
    tensors = {"qweight": torch.full((16, 8), 0x33333333), "qzeros": torch.tensor([[zeros]])}
    tensors = {name: tensor.int() for name, tensor in tensors.items()} | {"scales": torch.full((1, 8), 0.5)}
    layer = Linear.from_checkpoint(tensors, config={"quant_method": "gptq", "checkpoint_format": version})
    assert layer(torch.ones(128)).tolist() == [64 * (3 - zero) for zero in (1, 0, 0, 7, 0, 0, 15, 1)]
    assert_same_state(layer.state_dict(), tensors)


def test_a_config_is_read_for_each_layer():
    (wide, config, wide_values), (fine, _, values) = gptq(N, K, group=128), gptq(N, K, bits=8, group=32)
    config = {"quantization_config": config | {"dynamic": {r"+:.*\.down": {"bits": 8, "group_size": 32}}}}
    tensors = under("mlp.up", wide) | under("mlp.down", fine)
    assert_holds(Linear.from_checkpoint(tensors, "mlp.up", config=config), wide_values)
    assert_holds(Linear.from_checkpoint(tensors, "mlp.down", config=config), values)


@pytest.mark.parametrize("make", [partial(gptq_layer, desc_act=True), awq_layer], ids=["gptq", "awq"])
def test_convert_moves_the_packers_own_layers(make, capsys):
    original, linear = make(N, K)
    model, x = convert(nn.Sequential(original)), torch.randn(3, K).half()
    assert "moved 100.0%" in capsys.readouterr().err
    assert error(model(x), linear(x)) < 0.002
    assert_same_state(model[0].state_dict(), original.state_dict())


def test_convert_leaves_a_layer_that_another_kernel_has_repacked():
    layer = nn.Module()
    layer.register_buffer("qweight", torch.zeros(8, 8, dtype=torch.int32))
    with pytest.warns(UserWarning, match="own kernels.*from_pretrained"):
        assert convert(layer) is layer


@pytest.mark.parametrize("is_packed_before", [False, True])
def test_the_tensors_may_lie_in_different_shards(is_packed_before):
    tensors, _, values = compressed(N, K, "W4A16_ASYM")
    for order in itertools.permutations(tensors.keys() - {"bias"}):
        layer = Linear(K, N).pack_("mxfp4") if is_packed_before else Linear(K, N)
        for name in order:
            layer.load_state_dict({name: tensors[name]}, strict=False)
            if order[0] == name == "weight_packed":
                with pytest.raises(RuntimeError, match="its weight_scale, weight_shape has not"):
                    layer(torch.ones(K))
        assert_holds(layer, values)
        assert layer(torch.ones(K)).shape == (N,)


@pytest.mark.parametrize(
    ("packer", "change", "settings", "words"),
    [
        (gptq, {}, None, "tensors do not say how they are packed"),
        (gptq, {}, {"bits": 3}, "hold 3-bit weights"),
        (gptq, {}, {"group_size": 16}, "groups of 16"),
        (gptq, {}, {"group_size": 32}, r"qzeros must be \(8, 8\), but it is \(4, 8\)"),
        (gptq, {}, {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (gptq, {}, {"quant_method": "hqq"}, "quant_method 'hqq'"),
        (gptq, {"g_idx": torch.full((K,), 4)}, {}, "g_idx must be from 0 to 3, but it holds 4"),
        (gptq, {"scales": torch.full((4, N), torch.nan)}, {}, "scales must be finite"),
        (gptq, {"qzeros": None}, {}, "but no qzeros"),
        (gptq, {"lora_A": torch.ones(1)}, {}, "lora_A, which matmux cannot apply"),
        (awq, {}, {"version": "gemv"}, "version 'gemv'"),
        (PACKERS["W4AFP8"], {"weight": torch.full((N, K), 8, dtype=torch.int8)}, {}, "from -8 to 7"),
        (PACKERS["NVFP4A16"], {"weight_global_scale": None}, {}, "no weight_global_scale"),
        (PACKERS["NVFP4A16"], {"weight_global_scale": torch.zeros(1)}, {}, "must be positive"),
        (partial(compressed, preset="W3A16"), {}, {}, "hold 3-bit weights"),
        (partial(compressed, preset="W3A16"), {}, None, r"weight_packed must be \(64, 32\)"),
        (partial(compressed, preset="MXFP8A16"), {}, {}, "mxfp8-quantized"),
        (PACKERS["ModelOpt NVFP4"], {"pre_quant_scale": torch.ones(K)}, {}, "pre_quant_scale"),
        (PACKERS["ModelOpt NVFP4"], {}, {"quantization": {"quant_algo": "W4A16_AWQ"}}, "W4A16_AWQ"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(packer, change, settings, words):
    tensors, config, _ = packer(N, K)
    tensors = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    with pytest.raises((TypeError, ValueError), match=words):
        Linear.from_checkpoint(tensors, config=None if settings is None else config | settings)


def test_weights_with_different_orders_are_not_fused():
    (first, config, _), (second, _, _) = (gptq(N, K, desc_act=True) for _ in range(2))
    with pytest.raises(ValueError, match="must share their g_idx"):
        Linear.from_checkpoint(under("q", first) | under("k", second), "q", "k", config=config)
