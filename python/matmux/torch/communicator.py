"""A Communicator that is set up over torch.distributed."""

from __future__ import annotations

import itertools
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import torch
import torch.distributed as dist

from matmux import _native
from matmux.torch.ops import communicators

if TYPE_CHECKING:
    from matmux._native import Path

_numbers = itertools.count()


class Communicator(_native.Communicator):
    """The buffers that the ranks of a process group share. All make theirs together, with the same options.

    `device` is by default the current GPU if the group has NCCL, and otherwise the CPU. `timeout` is in
    seconds. GPUs use the group only to set up, so it may have any back end.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        *,
        path: Path | None = None,
        timeout: float = 600,
        buffer_bytes: int = 64 << 20,
        narrow_products: bool = False,
    ) -> None:
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        has_nccl = "nccl" in dist.get_backend_config(group)
        if device is None:
            device = "cuda" if has_nccl and torch.cuda.is_available() else "cpu"
        like = torch.empty(1, dtype=torch.float32, device=device)
        self.device = like.device
        gather = partial(_all_gather, group, self.device if has_nccl else torch.device("cpu"))
        reduce = partial(_all_reduce, group, timeout)
        super().__init__(like, rank, size, gather, reduce, path, timeout, buffer_bytes, narrow_products)
        self.number = next(_numbers)
        communicators[self.number] = self

    def __repr__(self) -> str:
        return f"Communicator(rank {self.rank} of {self.size}, on {self.device}, by {self.path})"

    def __deepcopy__(self, memo: object) -> Communicator:
        """Copies of a model share it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to its process, and cannot be pickled; save a state_dict")


# A back end's own threads write these tensors, and are not in inference mode.
@torch.inference_mode(False)
def _all_gather(group: dist.ProcessGroup | None, device: torch.device, own: bytes) -> bytes:
    sent = torch.frombuffer(bytearray(own), dtype=torch.uint8).to(device)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, sent, group)
    return torch.cat(received).cpu().numpy().tobytes()


@torch.inference_mode(False)
def _all_reduce(group: dist.ProcessGroup | None, timeout: float, memory: memoryview) -> None:
    values = torch.frombuffer(memory, dtype=torch.float32)
    sums = values.clone()  # which the back end may still hold after a timeout
    dist.all_reduce(sums, group=group, async_op=True).wait(timedelta(seconds=timeout))
    values.copy_(sums)
