"""linear, rms_norm and quantize's residual: what an engine calls on tensors of its own."""

import ml_dtypes
import numpy as np
import pytest
import torch

import matmux
import matmux.torch

N, K = 136, 264
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-2, 2, shape)


def operands(device):
    """Every group of x peaks at the largest E4M3, so that quantising it loses nothing."""
    x = torch.randint(-3, 4, (2, 3, K)).to(device, BF16)
    x[..., ::128] = 448
    return x, torch.randint(-3, 4, (N, K)).to(device, BF16).to(E4M3)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("shape", [(), (1,), (N,), (N, 1), (2, 3), (2, 1, 3, 1)])
def test_linear_takes_scales_as_checkpoints_hold_them(device, shape, dtype):
    x, codes = operands(device)
    scale = powers_of_two(*shape).to(device)
    if scale.numel() == 6:
        spread = scale.reshape(2, 3).repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]
    else:
        spread = scale.reshape(-1, 1)
    out = torch.empty(2, 3, N, device=device)
    assert matmux.linear(x, codes, weight_scale=scale.to(dtype), out=out) is out
    torch.testing.assert_close(out, x.float() @ (codes.float() * spread).T, rtol=2e-3, atol=0.5)


def test_linear_takes_numpy_arrays_and_packed_weights():
    random = np.random.default_rng(0)
    x, weight = (random.integers(-3, 4, (rows, 128)).astype(ml_dtypes.bfloat16) for rows in (2, 8))
    bias = np.arange(8, dtype=np.float32)
    wanted = np.maximum(x.astype(np.float32) @ weight.astype(np.float32).T + bias, 0)
    for stored in (weight, matmux.pack(weight, "lossless")):
        np.testing.assert_array_equal(matmux.linear(x, stored, bias, activation="relu"), wanted)


def test_a_block_compiles_whole_and_gives_the_same_bits(device):
    x, codes = operands(device)
    scale, norm, residual = powers_of_two(N, 1).to(device), torch.randn(K).to(x), torch.randn_like(x)
    packed = matmux.pack(codes.to(BF16), "int4")

    def block(x, residual):
        normed, stream = matmux.torch.rms_norm(x, norm, residual=residual)
        q, found, stream_again = matmux.torch.quantize(x, norm_weight=norm, residual=residual)
        gated = matmux.torch.linear(normed, codes, weight_scale=scale, activation="swiglu")
        return normed, stream, q.float() * found, stream_again, gated, matmux.torch.linear(x, packed)

    eager = block(x, residual)
    torch.testing.assert_close(
        torch.compile(block, fullgraph=True, backend="aot_eager")(x, residual), eager, rtol=0, atol=0
    )
    normed, stream, restored, stream_again, *_ = eager
    assert torch.equal(stream, x + residual)
    assert torch.equal(stream_again, stream)
    wanted = torch.nn.functional.rms_norm(stream.float(), (K,), norm.float(), 1e-6)
    torch.testing.assert_close(normed.float(), wanted, rtol=2**-8, atol=1e-6)
    torch.testing.assert_close(restored, wanted, rtol=2**-4, atol=1e-3)


@pytest.mark.parametrize("scale_shape", [None, (N, 1), (2, 3)])
def test_a_norm_in_linear_equals_the_separate_calls(device, scale_shape):
    x, codes = operands(device)
    norm, residual = torch.randn(K).to(x), torch.randn_like(x)
    if scale_shape is None:
        weight, scale = codes.to(BF16), None
        wanted = matmux.matmul(matmux.rms_norm(x, norm, residual=residual, epsilon=9)[0], weight.T)
    else:
        weight, scale = codes, powers_of_two(*scale_shape).to(device)
        granularity = "token" if scale_shape == (N, 1) else "group"
        q, found, _ = matmux.quantize(x, granularity, norm_weight=norm, residual=residual, epsilon=9)
        wanted = matmux.matmul(q, weight.T, scale_a=found, scale_b=scale.T)
    y, stream = matmux.linear(
        x, weight, weight_scale=scale, norm_weight=norm, epsilon=9, norm_residual=residual
    )
    assert torch.equal(stream, x + residual)
    torch.testing.assert_close(y, wanted, rtol=2**-7, atol=0.01)


def test_a_normalised_row_keeps_its_bits_in_any_batch(device):
    x, norm = torch.randn(600, 4096, device=device), torch.randn(4096, device=device)
    weight = torch.randn(16, 4096, device=device)
    many, few = (matmux.linear(rows, weight, norm_weight=norm, batch_invariant=True) for rows in (x, x[:3]))
    assert torch.equal(many[:3], few)
    with pytest.raises(ValueError, match="cannot be batch-invariant"):
        matmux.quantize(x, "tensor", batch_invariant=True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_norm_gives_a_row_the_same_codes_and_scale_in_any_batch(device, is_compiled):
    x, norm = torch.randn(600, 4096, device=device), torch.randn(4096, device=device)

    def normalise(rows, granularity="token"):
        codes, scale = matmux.torch.quantize(rows, granularity, norm_weight=norm, batch_invariant=True)
        return codes.view(torch.uint8), scale, matmux.torch.rms_norm(rows, norm, batch_invariant=True)

    if is_compiled:
        normalise = torch.compile(normalise, fullgraph=True, backend="aot_eager")
    for many, few in zip(normalise(x), normalise(x[:100]), strict=True):
        assert torch.equal(many[:100], few)
    with pytest.raises(ValueError, match="cannot be batch-invariant"):
        normalise(x, "tensor")


def test_mistakes_are_named():
    x, codes = operands("cpu")
    with pytest.raises(ValueError, match="needs its weight_scale"):
        matmux.linear(x, codes)
    with pytest.raises(ValueError, match=r"they are \(2,3,264\) and \(264,136\)"):
        matmux.linear(x, codes.T, weight_scale=torch.ones(1))
    with pytest.raises(ValueError, match=r"per block, but it is \(3,1\)"):
        matmux.linear(x, codes, weight_scale=torch.ones(3))
    with pytest.raises(ValueError, match=r"residual must be \(2,3,264\)"):
        matmux.rms_norm(x, torch.ones(K), residual=x[0])
