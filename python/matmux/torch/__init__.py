"""matmux for PyTorch: calls that can be compiled, linear layers, and one line to convert a model."""

from matmux.torch.communicator import Communicator
from matmux.torch.conversion import convert
from matmux.torch.functional import all_reduce, matmul, matmul_all_reduce, quantize, scaled_mm
from matmux.torch.linear import Linear
from matmux.torch.row_parallel import RowParallelLinear

__all__ = [
    "Communicator",
    "Linear",
    "RowParallelLinear",
    "all_reduce",
    "convert",
    "matmul",
    "matmul_all_reduce",
    "quantize",
    "scaled_mm",
]
