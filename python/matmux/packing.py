"""Packed weights: INT4, MXFP4, NVFP4 and lossless BF16, in NumPy's or PyTorch's memory."""

from __future__ import annotations

import sys
from typing import Any, Literal

from matmux import _native

Format = Literal["int4", "mxfp4", "nvfp4", "lossless"]
FORMATS = ("int4", "mxfp4", "nvfp4", "lossless")

_BYTE_TYPES = ("uint8", "float4_e2m1fn_x2", "float8_e8m0fnu")


class PackedWeight:
    """What `pack` returns: an (N, K) or (E, N, K) weight, whose `.T` is a `b` for `matmul`.

    It is the array `memory`, of the library and on the device of what was packed, and the text `form`, which
    says how to read it. `PackedWeight(memory, form)` puts them together again, also with a copy of the array.
    The layout belongs to this release, so neither is for storing; a pickle holds a checkpoint's numbers.
    """

    __slots__ = ("form", "is_transposed", "memory")

    def __init__(self, memory: Any, form: str, is_transposed: bool = False) -> None:
        self.memory = memory  # int8, with a row for each matrix of a stack
        self.form = form
        self.is_transposed = is_transposed

    @property
    def T(self) -> PackedWeight:
        """With its last two dimensions swapped, in the same memory."""
        return PackedWeight(self.memory, self.form, not self.is_transposed)

    mT = T

    @property
    def shape(self) -> tuple[int, ...]:
        _, n, k, _ = self.form.split(" ", 3)
        matrix = (int(k), int(n)) if self.is_transposed else (int(n), int(k))
        return (*self.memory.shape[:-1], *matrix)

    @property
    def nbytes(self) -> int:
        return int(self.memory.nbytes)

    @property
    def format(self) -> Format:
        return self.form.split(" ")[0] if self.is_compressed else "lossless"  # type: ignore[return-value]

    @property
    def is_compressed(self) -> bool:
        """False for a lossless weight that stayed plain BF16."""
        return not self.form.startswith("plain")

    @property
    def group(self) -> int | None:
        """How many weights along K share a scale."""
        return None if self.format == "lossless" else int(self.form.split(" ")[3])

    def __getitem__(self, experts: int | slice) -> PackedWeight:
        """One or a range of a stack's matrices, in the same memory."""
        if self.memory.ndim == 1 or isinstance(experts, tuple):
            raise IndexError(
                f"a packed weight is cut only between the matrices of a stack, but this is {self}"
            )
        return PackedWeight(self.memory[experts], self.form, self.is_transposed)

    def __reduce__(self) -> tuple[Any, ...]:
        stored = _as_stored(self, "pickle")
        parts = {"codes": unpack(stored)} if self.format == "lossless" else unpack_codes(stored)
        return _unpickle, (self.format, self.group, parts, self.is_transposed)

    def __repr__(self) -> str:
        groups = "" if self.group is None else f" in groups of {self.group}"
        return f"PackedWeight({self.shape}, {self.format}{groups}, {self.nbytes} bytes)"


def pack(
    weight: Any,
    format: Format,
    *,
    scale: Any = None,
    zero: Any = None,
    global_scale: Any = None,
    group: int | None = None,
) -> PackedWeight:
    """Packs an (N, K) or (E, N, K) weight, and returns when its device has finished.

    A wide weight is rounded to the nearest values of the format; "lossless" takes BF16 and keeps every bit.
    With `scale`, the weight is a checkpoint's codes, whose numbers stay unchanged: (..., N, K/2) uint8, with
    even k in the low nibble. `scale` and `zero` are (..., N, ceil(K / group)), and `global_scale` is a number
    or (..., N).
    """
    if _type_name(weight) is None:
        raise TypeError(
            f"pack: the weight must be a NumPy array or a PyTorch tensor, but it is a {type(weight).__name__}"
        )
    if scale is None:
        if zero is not None or global_scale is not None or _type_name(weight) in _BYTE_TYPES:
            raise ValueError("pack: a checkpoint's codes need their scale, but scale is None")
        return PackedWeight(*_native.pack(_detached(weight), format, None, None, None, group))

    codes = _as_int8("codes", weight, "uint8", "float4_e2m1fn_x2")
    if format == "mxfp4":
        scale = _as_int8("scale", scale, "uint8", "float8_e8m0fnu")
    elif format == "int4" and (_type_name(scale) or "").startswith(("float8", "float64")):
        scale = _cast(scale, "float32")
    if zero is not None:
        zero = _as_int8("zero", zero, "uint8")
    if global_scale is not None:
        global_scale = _for_each_row(global_scale, codes)
    return PackedWeight(*_native.pack(codes, format, _detached(scale), zero, global_scale, group))


def unpack(weight: PackedWeight, dtype: Any = None) -> Any:
    """The values of a packed weight, in FP32 unless `dtype` is given. A lossless one's are its own BF16."""
    stored = _as_stored(weight, "unpack")
    if dtype is None:
        dtype = "bfloat16" if weight.format == "lossless" else "float32"
    values = _native.unpack(stored, dtype)
    return values.swapaxes(-1, -2) if weight.is_transposed else values


def unpack_codes(weight: PackedWeight) -> dict[str, Any]:
    """What `pack` takes for a 4-bit weight: `codes`, `scale`, and any `zero` or `global_scale`."""
    stored = _as_stored(weight, "unpack_codes")
    if weight.format == "lossless":
        raise ValueError("unpack_codes: only a 4-bit weight has codes, but this one is lossless")
    parts = _native.unpack_codes(stored)
    if "global_scale" in parts:
        parts["global_scale"] = parts["global_scale"][..., 0, :]
    return {
        name: _view(part, "uint8") if _type_name(part) == "int8" else part for name, part in parts.items()
    }


def _unpickle(format: Format, group: int | None, parts: dict[str, Any], is_transposed: bool) -> PackedWeight:
    weight = pack(parts.pop("codes"), format, group=group, **parts)
    return weight.T if is_transposed else weight


def _as_stored(weight: PackedWeight, operation: str) -> PackedWeight:
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"{operation}: the weight must come from pack(), but it is a {type(weight).__name__}")
    return weight.T if weight.is_transposed else weight


def _for_each_row(global_scale: Any, codes: Any) -> Any:
    """As (..., 1, N) in FP32, which is how the library reads it."""
    rows = tuple(codes.shape[:-1])
    if _is_tensor(codes):
        library = sys.modules["torch"]
        scale = library.as_tensor(global_scale, dtype=library.float32, device=codes.device).detach()
    else:
        library = sys.modules["numpy"]
        scale = library.asarray(global_scale, dtype=library.float32)
    if set(scale.shape) <= {1}:
        scale = scale.reshape(())
    elif tuple(scale.shape) not in (rows, (*rows[:-1], 1)):
        raise ValueError(
            f"pack: global_scale must be a number, {rows} or {(*rows[:-1], 1)}, but it is "
            f"{tuple(scale.shape)}"
        )
    return library.broadcast_to(scale, rows)[..., None, :]


def _as_int8(name: str, array: Any, *types: str) -> Any:
    """The library knows bytes as int8."""
    if _type_name(array) not in types:
        found = _type_name(array) or f"a {type(array).__name__}"
        raise TypeError(f"pack: {name} must be an array of {' or '.join(types)}, but it is {found}")
    return _view(_detached(array), "int8")


# NumPy's and PyTorch's words for the same things.


def _is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _type_name(array: Any) -> str | None:
    is_array = _is_tensor(array) or hasattr(type(array), "__array_struct__")
    return str(array.dtype).removeprefix("torch.") if is_array else None


def _detached(array: Any) -> Any:
    return array.detach() if _is_tensor(array) else array


def _view(array: Any, type_name: str) -> Any:
    return array.view(getattr(sys.modules["torch"], type_name) if _is_tensor(array) else type_name)


def _cast(array: Any, type_name: str) -> Any:
    return (
        array.to(getattr(sys.modules["torch"], type_name)) if _is_tensor(array) else array.astype(type_name)
    )
