"""matmux for PyTorch: calls that can be compiled, linear layers, and one line to convert a model."""

from matmux.torch.communicator import Communicator
from matmux.torch.conversion import convert
from matmux.torch.functional import all_reduce, matmul, matmul_all_reduce, quantize
from matmux.torch.linear import Linear
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.row_parallel import RowParallelLinear
from matmux.torch.stand_in import scaled_mm

__all__ = [
    "Communicator",
    "Linear",
    "QuantizedWeight",
    "RowParallelLinear",
    "all_reduce",
    "convert",
    "matmul",
    "matmul_all_reduce",
    "quantize",
    "scaled_mm",
]
