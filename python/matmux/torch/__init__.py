"""matmux for PyTorch: calls that can be compiled, a linear layer, and one line to convert a model."""

from matmux.torch.conversion import convert
from matmux.torch.functional import matmul, quantize, scaled_mm
from matmux.torch.linear import Linear

__all__ = ["Linear", "convert", "matmul", "quantize", "scaled_mm"]
