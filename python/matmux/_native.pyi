from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, overload

from typing_extensions import Unpack

_Array = TypeVar("_Array")
_DType: TypeAlias = Any  # a name, or a dtype of NumPy's or PyTorch's
Activation: TypeAlias = Literal[
    "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh", "swiglu_oai"
]
Granularity: TypeAlias = Literal["tensor", "token", "group"]
ScaleUnit: TypeAlias = Literal["channel", "block"]
Path: TypeAlias = Literal["multimem", "peer", "nccl", "host"]
Pdl: TypeAlias = Literal["off", "on", "at_beginning", "no_wait"]

class _Form(TypedDict, total=False):
    dtype: _DType
    out_dtype: _DType
    scales: Literal["tensor", "channel", "token", "block"]
    bias: bool
    residual: bool
    activation: Activation | None
    weights: str | None  # a packed format, or the name of an 8-bit type
    group: int | None
    b_kn: bool
    fast_accum: bool
    tf32: bool
    split_k: int | None
    config: str | None
    limit: float | None
    interleaved: bool
    batch_invariant: bool
    zero_points: bool
    scale_dtype: _DType
    batch: int | None  # each of these three counts the matrices of b
    offsets: int | None
    counts: int | None
    experts: int | None  # a routed layer, whose (M, N, K) are its tokens, intermediate and hidden size
    top_k: int | None
    sorts: bool | None
    down_config: str | None

__version__: str

class Communicator:
    def __init__(
        self,
        like: object,
        rank: int,
        size: int,
        all_gather: Callable[[bytes], bytes],
        all_reduce: Callable[[memoryview], None],
        path: Path | None,
        timeout: float,
        buffer_bytes: int,
        narrow_products: bool,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def path(self) -> Path: ...
    @property
    def passed_over(self) -> list[str]: ...
    def check(self) -> None: ...

def matmul(
    a: _Array,
    b: object,
    *,
    out: _Array | None = None,
    out_dtype: _DType = None,
    scale_a: object = None,
    scale_b: object = None,
    scale_b_per: ScaleUnit | None = None,
    bias: object = None,
    residual: object = None,
    activation: Activation | None = None,
    out_scale: object = None,
    split_k: int | None = None,
    pdl: Pdl | None = None,
    constant_b: bool = False,
    fast_accum: bool = False,
    tf32: bool = False,
    epilogue: str | None = None,
    sink: str | None = None,
    buffers: dict[str, Any] | None = None,
    config: str | None = None,
    offsets: object = None,
    counts: object = None,
    limit: float | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
    communicator: Communicator | None = None,
) -> _Array: ...
def moe(
    x: _Array,
    gate_up: object,
    down: object,
    ids: object,
    weights: object,
    *,
    activation: Activation | None = "swiglu",
    limit: float | None = None,
    interleaved: bool = False,
    gate_up_scale: object = None,
    down_scale: object = None,
    gate_up_bias: object = None,
    down_bias: object = None,
    residual: object = None,
    out: _Array | None = None,
    out_dtype: _DType = None,
    pdl: Pdl | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    sorts: bool | None = None,
    gate_up_config: str | None = None,
    down_config: str | None = None,
) -> _Array: ...
def all_reduce(
    x: _Array,
    communicator: Communicator,
    *,
    out: _Array | None = None,
    out_dtype: _DType = None,
    bias: object = None,
    residual: object = None,
    activation: Activation | None = None,
    out_scale: object = None,
    pdl: Pdl | None = None,
) -> _Array: ...
@overload
def quantize(
    x: _Array,
    granularity: Granularity = "token",
    *,
    dtype: _DType = None,
    scale: _Array | None = None,
    norm_weight: object = None,
    epsilon: float = 1e-6,
    pdl: Pdl | None = None,
    prefetch: object = None,
    residual: None = None,
    batch_invariant: bool = False,
) -> tuple[_Array, _Array]: ...
@overload
def quantize(
    x: _Array,
    granularity: Granularity = "token",
    *,
    dtype: _DType = None,
    scale: _Array | None = None,
    norm_weight: object = None,
    epsilon: float = 1e-6,
    pdl: Pdl | None = None,
    prefetch: object = None,
    residual: _Array,
    batch_invariant: bool = False,
) -> tuple[_Array, _Array, _Array]: ...
@overload
def rms_norm(
    x: _Array,
    weight: object,
    *,
    epsilon: float = 1e-6,
    pdl: Pdl | None = None,
    prefetch: object = None,
    residual: None = None,
    batch_invariant: bool = False,
) -> _Array: ...
@overload
def rms_norm(
    x: _Array,
    weight: object,
    *,
    epsilon: float = 1e-6,
    pdl: Pdl | None = None,
    prefetch: object = None,
    residual: _Array,
    batch_invariant: bool = False,
) -> tuple[_Array, _Array]: ...
def linear(
    x: _Array,
    weight: object,
    bias: object = None,
    *,
    weight_scale: object = None,
    input_scale: object = None,
    quantize_input: bool | None = None,
    granularity: Granularity | None = None,
    norm_weight: object = None,
    epsilon: float = 1e-6,
    norm_residual: object = None,
    residual: object = None,
    activation: Activation | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    batch_invariant: bool = False,
    out: _Array | None = None,
    pdl: Pdl | None = None,
    constant_weight: bool = False,
    communicator: Communicator | None = None,
) -> _Array | Any: ...
def pack(
    weight: _Array, format: str, scale: object, zero: object, global_scale: object, group: int | None
) -> tuple[_Array, str]: ...
def unpack(weight: object, dtype: _DType) -> Any: ...
def unpack_codes(weight: object) -> dict[str, Any]: ...
def explain(
    m: int, n: int, k: int, *, target: str | None = None, device: object = None, **form: Unpack[_Form]
) -> dict[str, Any]: ...
def prepare(
    shapes: Sequence[Sequence[int]],
    m: Sequence[int] | None = None,
    *,
    device: object = None,
    **form: Unpack[_Form],
) -> None: ...
def prepare_calls(
    rehearse: Callable[[], object],
    device: object,
    sample_rows: int,
    most_rows: int,
    show: Callable[[int, int], object] | None,
) -> int: ...
def tune(
    shapes: Sequence[Sequence[int]],
    m: Sequence[int] | None = None,
    *,
    output: str | PathLike[str] | None = None,
    device: object = None,
    **form: Unpack[_Form],
) -> list[dict[str, Any]]: ...
def runs_directly(first: object) -> bool: ...
def try_scaled_mm(
    a: _Array,
    b: _Array,
    scale_a: _Array,
    scale_b: _Array,
    bias: _Array | None,
    out_scale: _Array | None,
    out_dtype: _DType,
    fast_accum: bool,
    out: _Array | None,
) -> _Array | None: ...
def cublaslt_proposals(
    a: _Array, b: _Array, out: _Array, scale_a: _Array | None, scale_b: _Array | None
) -> list[Callable[[_Array, _Array, _Array], None]]: ...
def default_out_dtype(dtype: _DType, has_epilogue: bool) -> str: ...
