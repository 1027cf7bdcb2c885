"""matmux for PyTorch: calls that can be compiled, linear layers, and one line to convert a model."""

from matmux.torch.communicator import Communicator
from matmux.torch.conversion import convert
from matmux.torch.experts import Experts
from matmux.torch.functional import all_reduce, matmul, matmul_all_reduce, moe, quantize, rms_norm
from matmux.torch.linear import Linear
from matmux.torch.loading import from_pretrained
from matmux.torch.preparing import prepare
from matmux.torch.quantized_weight import QuantizedWeight
from matmux.torch.row_parallel import RowParallelLinear
from matmux.torch.stand_in import scaled_mm

# isort: split
# This comes last, since importing the module of the same name would replace it.
from matmux.torch.functional import linear

__all__ = [
    "Communicator",
    "Experts",
    "Linear",
    "QuantizedWeight",
    "RowParallelLinear",
    "all_reduce",
    "convert",
    "from_pretrained",
    "linear",
    "matmul",
    "matmul_all_reduce",
    "moe",
    "prepare",
    "quantize",
    "rms_norm",
    "scaled_mm",
]
