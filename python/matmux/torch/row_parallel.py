"""A linear layer whose input features are shared out among ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from matmux.torch.layer import frozen
from matmux.torch.linear import Linear
from matmux.torch.quantized_weight import QuantizedWeight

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
        layer.recipe = getattr(whole, "recipe", None)
        layer.set_weight(layer._own_part(whole.weight.detach()).to(communicator.device, copy=True))
        if whole.bias is not None:
            layer.bias = frozen(whole.bias.detach().to(communicator.device, copy=True))
        return layer

    @classmethod
    def from_checkpoint(  # type: ignore[override]
        cls, tensors: Mapping[str, Tensor], *names: str, communicator: Communicator, **options: Any
    ) -> RowParallelLinear:
        """This rank's part of `Linear.from_checkpoint`."""
        return cls.from_linear(Linear.from_checkpoint(tensors, *names, **options), communicator)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.communicator}"

    def _own_part(self, weight: Tensor) -> Tensor:
        if weight.shape != (self.out_features, self.whole_in_features):
            return weight
        if isinstance(weight, QuantizedWeight):
            return weight.columns(self.columns)
        return weight[:, self.columns].contiguous()
