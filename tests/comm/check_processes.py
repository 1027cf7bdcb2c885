"""Ranks that are processes, joined by torch.distributed on loopback."""

import copy
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from matmux.torch import Communicator, Linear, RowParallelLinear, all_reduce, matmul_all_reduce

BF16 = torch.bfloat16
N, K = 192, 512


def small(*shape):
    """The same on all ranks."""
    return torch.randint(-3, 4, shape).float()


def a_layer_equals_the_unsharded_one(communicator):
    device = communicator.device
    whole = nn.Linear(K, N)
    x, residual = torch.randn(2, 5, K), torch.randn(2, 5, N)
    expected = copy.deepcopy(whole).double()(x.double()) + residual
    layer = RowParallelLinear.from_linear(whole, communicator)
    loaded = RowParallelLinear(K, N, communicator=communicator)
    loaded.load_state_dict(whole.state_dict())
    reloaded = copy.deepcopy(RowParallelLinear(K, N, communicator=communicator))
    reloaded.load_state_dict(layer.state_dict())

    assert layer.weight.shape == (N, K // communicator.size)
    own, residual = x[..., layer.columns].to(device), residual.to(device)
    y = layer(own, residual)
    torch.testing.assert_close(y.double().cpu(), expected, rtol=0, atol=1e-5)
    assert torch.equal(loaded(own, residual), y)
    assert torch.equal(reloaded(own, residual), y)
    assert torch.equal(
        matmul_all_reduce(own, layer.weight.T, communicator, bias=layer.bias, residual=residual), y
    )
    assert layer(own[:0]).shape == (0, 5, N)
    everyone = [None] * communicator.size
    dist.all_gather_object(everyone, y.tolist())
    assert everyone == [y.tolist()] * communicator.size


def an_fp8_checkpoint_is_cut_with_its_scales(communicator):
    x = small(3, K)
    x[:, ::128] = 448  # so that quantising changes nothing
    weight, bias = small(N, K), small(N)
    grid, channels = 2.0 ** torch.randint(-2, 3, (2, K // 128)), 2.0 ** torch.randint(-2, 3, (N, 1))
    blocks = grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N]
    for name, scale, full in (("weight_scale_inv", grid, blocks), ("weight_scale", channels, channels)):
        tensors = {"o.weight": weight.to(torch.float8_e4m3fn), f"o.{name}": scale, "o.bias": bias}
        layer = RowParallelLinear.from_checkpoint(tensors, "o", communicator=communicator, activation="relu")
        y = layer(x[:, layer.columns].to(communicator.device))
        assert torch.equal(y.cpu(), (x @ (weight * full).T + bias).relu())
    if communicator.size == 2:
        with pytest.raises(ValueError, match="cut only at multiples of 128"):
            RowParallelLinear.from_linear(Linear(384, 256).quantize_("block"), communicator)
        with pytest.raises(ValueError, match="multiple of the 2 ranks, but it is 7"):
            RowParallelLinear(7, N, communicator=communicator)


def sums_are_fp32_at_every_size(communicator):
    for shape in ((3,), (7, 1001), (300, 4096)):
        terms, residual = small(communicator.size, *shape), small(*shape)
        terms[0] += 252
        x = terms[communicator.rank].to(communicator.device, BF16)
        y = all_reduce(x, communicator, residual=residual.to(x), out_scale=0.5, out_dtype=torch.float32)
        assert torch.equal(y.cpu(), (terms.sum(0) + residual) / 2)
        assert all_reduce(x, communicator, out=x) is x
        assert torch.equal(x.cpu(), terms.sum(0).to(BF16))
    with pytest.raises(ValueError, match=r"all_reduce: residual must be \(300,4096\)"):
        all_reduce(x, communicator, residual=x[0])
    if x.is_cuda:
        with pytest.raises(ValueError, match="must be on the communicator's device"):
            all_reduce(x.cpu(), communicator)


def a_large_product_is_summed_in_pieces(communicator):
    a, b, residual = (
        small(*shape).to(communicator.device, BF16) for shape in ((4100, K), (K, 4096), (4100, 4096))
    )
    share = K // communicator.size
    own = slice(communicator.rank * share, (communicator.rank + 1) * share)
    y = matmul_all_reduce(a[:, own], b[own], communicator, residual=residual)
    assert torch.equal(y, (a.float() @ b.float() + residual).to(BF16))


def calls_are_traced_and_replayed(communicator):
    wide = RowParallelLinear.from_linear(nn.Linear(K, N, dtype=BF16), communicator)
    narrow = copy.deepcopy(wide).quantize_()

    def block(x):
        return all_reduce(narrow(x, wide(x)), communicator, activation="relu")

    x = torch.randn(8, K, dtype=BF16)[:, wide.columns].to(communicator.device)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = block(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(y, block(x))


def fails_with_nan(communicator, x, reason):
    def call():
        all_reduce(x, communicator, out=x)
        x.cpu()
        communicator.check()

    with pytest.raises(RuntimeError, match=reason):
        call()
    assert x.isnan().all()
    with pytest.raises(RuntimeError, match="the communicator has failed"):
        all_reduce(x, communicator)


def faults_are_errors(device, path):
    communicator = Communicator(device=device, path=path, timeout=2)
    # NCCL, given sizes that differ, may also just wait.
    fails_with_nan(
        communicator, torch.ones(8 + communicator.rank, device=device), "differ in size|did not come"
    )
    communicator = Communicator(dist.new_group(), device, path=path, timeout=0.5)
    if communicator.rank == 0:
        start = time.monotonic()
        fails_with_nan(communicator, torch.ones(8, device=device), "did not come|[Tt]imed out")
        assert time.monotonic() - start >= 0.5
    dist.barrier()


def main(store, backend, device, path, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    torch.manual_seed(0)
    if device == "cpu":
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    demanded = "nccl" if path == "nccl" else None
    with torch.inference_mode():
        communicator = Communicator(device=device or None, path=demanded, buffer_bytes=1 << 20)
        assert communicator.path == path, communicator.passed_over
        a_layer_equals_the_unsharded_one(communicator)
        an_fp8_checkpoint_is_cut_with_its_scales(communicator)
        sums_are_fp32_at_every_size(communicator)
        if device != "cpu":
            a_large_product_is_summed_in_pieces(Communicator(device=device or None, path=demanded))
        if communicator.size > 1:
            faults_are_errors(device, demanded)
        calls_are_traced_and_replayed(communicator)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("backend", "device", "path", "size"),
    [
        ("gloo", "cpu", "host", 2),
        ("gloo", "cuda:0", "peer", 2),
        ("gloo", "cuda:0", "nccl", 2),
        ("nccl", "", "nccl", 1),
    ],
)
def test_ranks(request, tmp_path, backend, device, path, size):
    if device != "cpu":
        request.getfixturevalue("nvidia_gpu")  # asking PyTorch would spoil CUDA for forks
    # Forks, so that PyTorch is imported once.
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=main, args=(tmp_path / "store", backend, device, path, rank, size))
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * size
