"""`matmux run` on 4-bit layers, in the forms that checkpoints store them in."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

N, K = 24, 256
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, 16, (N, K))


def words(nibbles):
    """Packs along the last axis, from the lowest nibble up."""
    return (nibbles.reshape(len(nibbles), -1, 8) << 4 * np.arange(8)).sum(-1).astype("u4").view("i4")


def pairs(nibbles):
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype("u1")


def powers(groups):
    return 2.0 ** RANDOM.integers(-2, 2, (N, groups))


def compressed_integers(group=64, k=K, asymmetric=True):
    scale, codes = powers(-(-k // group)), CODES[:, :k]
    zero = RANDOM.integers(0, 16, scale.shape) if asymmetric else np.full(scale.shape, 8)
    tensors = {
        "weight_packed": words(codes),
        "weight_scale": scale.astype(ml_dtypes.bfloat16),
        "weight_shape": np.array([N, k]),
    }
    if asymmetric:
        tensors["weight_zero_point"] = words(zero.T).T
    index = np.arange(k) // group
    return tensors, (codes - zero[:, index]) * scale[:, index]


def gptq(stored_zero=7, act_order=False):
    scale, index = powers(K // 32), np.arange(K) // 32
    if act_order:
        index = RANDOM.permutation(index)
    tensors = {
        "qweight": words(CODES).T,
        "qzeros": words(np.full(scale.T.shape, stored_zero)),
        "scales": scale.T.astype("f2"),
        "g_idx": index.astype("i4"),
    }
    return tensors, (CODES - 8) * scale[:, index]


def awq():
    scale, zero = powers(2), RANDOM.integers(0, 16, (N, 2))
    order = np.arange(N).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    tensors = {
        "qweight": words(CODES[order].T),
        "qzeros": words(zero[order].T),
        "scales": scale.T.astype("f2"),
    }
    return tensors, (CODES - zero.repeat(128, 1)) * scale.repeat(128, 1)


def nvfp4(name="weight_packed"):
    scale = powers(K // 16)
    tensors = {name: pairs(CODES), "weight_scale": scale.astype(ml_dtypes.float8_e4m3fn)}
    if name == "weight":
        tensors |= {"weight_scale_2": np.array(0.25, "f4"), "input_scale": np.array(3, "f4")}
    else:
        tensors["weight_global_scale"] = np.array([4], "f4")
    return tensors, E2M1[CODES] * scale.repeat(16, 1) / 4


def mxfp4():
    scale = powers(K // 32)
    tensors = {"weight_packed": pairs(CODES), "weight_scale": (np.log2(scale) + 127).astype("u1")}
    return tensors, E2M1[CODES] * scale.repeat(32, 1)


def gpt_oss():
    one, values = mxfp4()
    blocks, scales = one["weight_packed"].reshape(N, -1, 16), one["weight_scale"]
    return {"up_blocks": np.stack([~blocks, blocks]), "up_scales": np.stack([scales + 1, scales])}, values


def command_for(tensors, k, dtype="f2"):
    """Saves the layer beside another, and an input. The layer's first tensor is its codes."""
    named = {f"mlp.{key}": np.array(value, order="C") for key, value in tensors.items() if value is not None}
    save_file(named | {"mlp_2.pre_quant_scale": np.ones(1)}, "model.safetensors")
    np.save("x.npy", RANDOM.integers(-3, 4, (5, k)).astype(dtype))
    return f"run x.npy model.safetensors:{next(iter(named))} --out-dtype f32 -o y.npy "


@pytest.mark.parametrize(
    ("layer", "flags", "summary"),
    [
        (compressed_integers(), "", "x int4"),
        (compressed_integers(K, asymmetric=False), "--transpose-b", "compressed-tensors"),
        (compressed_integers(128, 160), "", "groups of 128"),
        (compressed_integers(96, 192), "--group 96", "groups of 96"),
        (gptq(), "", "GPTQ"),
        (gptq(8, act_order=True), "", "GPTQ"),
        (awq(), "--dtype bf16", "AWQ"),
        (nvfp4(), "", "x nvfp4"),
        (nvfp4("weight"), "", "ModelOpt"),
        (mxfp4(), "", "x mxfp4"),
        (gpt_oss(), "--expert 1", "gpt-oss"),
    ],
)
def test_a_layer_is_multiplied_with_its_numbers_unchanged(matmux, layer, flags, summary):
    tensors, values = layer
    assert summary in matmux(command_for(tensors, values.shape[1]) + flags)
    np.testing.assert_array_equal(np.load("y.npy"), np.load("x.npy").astype("f8") @ values.T)


def test_act_order_with_an_input_in_fortran_order(matmux):
    tensors, values = gptq(act_order=True)
    command = command_for(tensors, K, "f4")
    np.save("x.npy", x := np.asfortranarray(np.load("x.npy")))
    matmux(command)
    np.testing.assert_array_equal(np.load("y.npy"), x @ values.T)


@pytest.mark.parametrize(
    ("layer", "change", "flags", "cause"),
    [
        (gptq(3), {}, "", "version 1 or 2"),
        (gptq(), {"g_idx": np.zeros(K, "i4")}, "", "g_idx does not make 8 groups"),
        (gptq(), {"g_idx": np.full(K, -1, "i4")}, "", "g_idx does not make 8 groups"),
        (gptq(), {"qzeros": np.zeros((8, N // 4), "i4")}, "", "neither 4-bit GPTQ nor AWQ"),
        (gptq(), {}, "--group 64", "groups are of 32"),
        (awq(), {"scales": None}, "", "needs mlp.scales"),
        (awq(), {}, "--scale-b 2", "takes no --scale-b"),
        (awq(), {}, "--expert 0", "one matrix"),
        (compressed_integers(128, 192), {}, "", "give it with --group"),
        (compressed_integers(), {}, "--group 0", "does not fit --group 0"),
        (compressed_integers(), {"weight_shape": np.array([N, K // 2])}, "", "other widths"),
        (compressed_integers(), {"weight_g_idx": np.zeros(K, "i4")}, "", "mlp.weight_g_idx"),
        (compressed_integers(16), {}, "", "multiple of 32"),
        (nvfp4("weight"), {"pre_quant_scale": np.ones(K, "f4")}, "", "mlp.pre_quant_scale"),
        (nvfp4(), {"weight_global_scale": np.zeros(1, "f4")}, "", "not zero"),
        (mxfp4(), {"weight_scale": np.ones((N, 2), "f4")}, "", "neither E4M3"),
        (mxfp4(), {"weight_scale": np.ones((N, 2), "u1")}, "", "should then be (24,8)"),
        (gpt_oss(), {}, "", "--expert, from 0 to 1"),
    ],
)
def test_what_is_ambiguous_or_unknown_is_refused_by_name(matmux, layer, change, flags, cause):
    tensors, values = layer
    assert cause in matmux.error(command_for(tensors | change, values.shape[1]) + flags)


def test_the_input_must_fit_and_must_not_be_packed(matmux):
    assert "K is 200" in matmux.error(command_for(awq()[0], 200))
    assert "only B" in matmux.error("run model.safetensors:mlp.qweight x.npy -o y.npy --dtype f16")


def test_an_8_bit_weight_takes_a_16_bit_input(matmux):
    weight = CODES - 8
    command = command_for({"weight": weight.astype("i1")}, K)
    assert "f16 x i8" in matmux(command + "--transpose-b --scale-b 0.5")
    np.testing.assert_array_equal(np.load("y.npy"), np.load("x.npy").astype("f8") @ weight.T / 2)
