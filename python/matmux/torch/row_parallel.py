"""A linear layer whose input features are shared out among ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from matmux.torch.fp8 import WEIGHT_SCALE_NAMES, Fp8Weight, is_fp8
from matmux.torch.linear import Linear

if TYPE_CHECKING:
    from matmux._native import Activation
    from matmux.torch.communicator import Communicator


class RowParallelLinear(Linear):
    """A `Linear` of which each rank holds the weight's `columns`, and takes that part of the input.

    Every rank gets the whole output. All hold the same bias and pass the same residual, which are added once.
    `load_state_dict` takes the whole layer's tensors or this rank's, and `state_dict` gives this rank's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        communicator: Communicator,
        activation: Activation | None = None,
        widths: Sequence[int] | None = None,
    ) -> None:
        share, rest = divmod(in_features, communicator.size)
        if rest:
            raise ValueError(
                f"in_features must be a multiple of the {communicator.size} ranks, but it is {in_features}"
            )
        device = communicator.device if device is None else device
        super().__init__(share, out_features, bias, device, dtype, activation=activation, widths=widths)
        if self.bias is not None:
            self.bias.zero_()  # random values would differ between ranks
        self.communicator = communicator
        self.columns = slice(communicator.rank * share, (communicator.rank + 1) * share)
        self.whole_in_features = in_features

    @classmethod
    def from_linear(cls, whole: nn.Linear, communicator: Communicator) -> RowParallelLinear:
        """A copy of this rank's part of an `nn.Linear` or a `Linear`, on the communicator's device."""
        layer = cls(
            whole.in_features,
            whole.out_features,
            whole.bias is not None,
            "meta",
            communicator=communicator,
            activation=whole.activation if isinstance(whole, Linear) else None,
        )
        state = whole.state_dict()
        if isinstance(whole, Linear) and whole.weight_scale is None:
            state["weight"] = whole._n_by_k(state["weight"])
        layer._keep_own_columns(state, "")
        own = {
            name: tensor.to(communicator.device, memory_format=torch.contiguous_format, copy=True)
            for name, tensor in state.items()
        }
        layer.load_state_dict(own, assign=True)
        return layer

    @classmethod
    def from_checkpoint(  # type: ignore[override]
        cls, tensors: Mapping[str, Tensor], *names: str, communicator: Communicator, **options: Any
    ) -> RowParallelLinear:
        """This rank's part of `Linear.from_checkpoint`."""
        return cls.from_linear(Linear.from_checkpoint(tensors, *names, **options), communicator)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.communicator}"

    def _keep_own_columns(self, state: dict[str, Any], prefix: str) -> None:
        weight = state.get(prefix + "weight")
        if weight is None or weight.shape != (self.out_features, self.whole_in_features):
            return
        if not is_fp8(weight.dtype):
            state[prefix + "weight"] = weight[:, self.columns].contiguous()
            return
        part = Fp8Weight.read(state, prefix, self.widths).columns(self.columns)
        for name in WEIGHT_SCALE_NAMES:
            state.pop(prefix + name, None)
        state.update({prefix + "weight": part.weight, prefix + "weight_scale": part.weight_scale})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._keep_own_columns(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)
