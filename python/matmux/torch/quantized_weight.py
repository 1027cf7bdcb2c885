"""The tensor that a quantised layer has as its `weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from matmux.torch.linear import Linear

Weight = TypeVar("Weight", bound="QuantizedWeight")

_aten = torch.ops.aten

_READ_ONLY = (
    "a quantised weight is read-only, because rounding it again would lose most of a small update. Merge "
    "adapters before convert(), or load new values with load_state_dict()"
)
_NO_MEMORY = "a quantised weight has no memory that holds its values; weight.clone() does"


class QuantizedWeight(Tensor):
    """A weight that is stored in few bits, and that other code sees as a read-only tensor of its real values.

    It has the weight's logical type and shape: (N, K), or (E, N, K) for stacked experts. A PyTorch operator
    that reads it is given the dequantised values, and one that would write to it raises. Only a layer's
    forward pass uses the codes, which it reads as plain attributes, without entering the dispatcher.

    Each storage format is a subclass. It lists its attributes in `tensor_names` and `setting_names`, and
    implements the methods of the first section below. The rest serves every format.
    """

    tensor_names: ClassVar[tuple[str, ...]] = ()  # Each of these attributes is a tensor or None.
    setting_names: ClassVar[tuple[str, ...]] = ()  # Each of these is a plain, hashable value.

    # What a format implements.

    def dequantize(self) -> Tensor:
        """The real values, as a contiguous FP32 tensor."""
        raise NotImplementedError

    def requantize(self: Weight, values: Tensor) -> Weight:
        """Other values, in this weight's format."""
        raise NotImplementedError

    def linear(self, layer: Linear, input: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """The forward pass of `layer`. It must be traceable by torch.compile."""
        raise NotImplementedError

    def checkpoint(self) -> dict[str, Tensor]:
        """The plain tensors that a `state_dict` holds. They do not depend on the device."""
        raise NotImplementedError

    def columns(self: Weight, part: slice) -> Weight:
        """A range of K, for one rank of a row-parallel layer."""
        raise NotImplementedError

    def describe(self) -> str:
        """The format in a few words."""
        raise NotImplementedError

    def as_compressed_tensors(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        """The scheme and the tensors of a compressed-tensors checkpoint, if it has a form for this weight."""
        return None

    def stored(self) -> Any:
        """What `checkpoint.read_weight` gives for this weight."""
        return self

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether the kernels multiply this format by an input of that type."""
        return True

    def real_values(self) -> Tensor:
        """In the weight's logical type."""
        return self.dequantize().to(self.dtype)

    def as_type(self, dtype: torch.dtype) -> Tensor:
        """The same numbers, shown in another type."""
        return self.map_tensors(lambda tensor: tensor, dtype)

    def finish_writing(self) -> None:
        """Called whenever the stored tensors have been written."""

    def on_device(self: Weight, device: torch.device) -> Weight:
        """A copy on `device`. A format whose layout depends on the device overrides this to pack anew."""
        copied = self.map_tensors(lambda tensor: tensor.to(device, copy=True))
        copied.finish_writing()
        return copied

    # What all formats share.

    @classmethod
    def wrap(cls: type[Weight], like: Tensor, **attributes: Any) -> Weight:
        """The weight with these attributes, and the type, shape and strides of `like`, which may be meta."""
        first = attributes[cls.tensor_names[0]]
        weight: Weight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=first.device
        )
        # The wrapper's storage is a null pointer, which `other.data = weight` would hand to a kernel.
        torch._C._set_storage_data_ptr_access_error_msg(weight.untyped_storage()._cdata, _NO_MEMORY)
        vars(weight).update(dict.fromkeys(cls.tensor_names), **attributes)
        return weight

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in self.tensor_names if (tensor := getattr(self, name)) is not None}

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.setting_names}

    def map_tensors(
        self: Weight, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> Weight:
        """This weight with `change` applied to each stored tensor, and with the logical type `dtype`."""
        like = self if dtype is None else torch.empty(self.shape, dtype=dtype, device="meta")
        return self.wrap(like, **{name: change(t) for name, t in self.tensors.items()}, **self.settings)

    def overwrite(self, other: QuantizedWeight) -> bool:
        """Copies `other` into this weight's memory, if it is stored alike, so that CUDA graphs stay valid."""

        def form(weight: QuantizedWeight) -> object:
            layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in weight.tensors.items()}
            return type(weight), weight.device, weight.settings, layouts

        if form(self) != form(other):
            return False
        for name, tensor in self.tensors.items():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(getattr(other, name))
        self.finish_writing()
        return True

    # How PyTorch and the libraries around it see the weight.

    def __new__(cls: type[Weight], data: Weight, requires_grad: bool = False) -> Weight:
        """As `nn.Parameter(data)`. Accelerate moves a parameter by calling its class in this way."""
        if not isinstance(data, cls):
            raise TypeError(
                "a quantised weight cannot be rebuilt from a plain tensor, as offloading would; call "
                "convert() after the model has been dispatched to its devices"
            )
        return torch.nn.Parameter(data, requires_grad)  # type: ignore[return-value]

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, QuantizedWeight) for tensor in _written_by(func, args, kwargs)):
            raise RuntimeError(f"{func}: {_READ_ONLY}")
        # Operators such as `to` and `reshape` arrive whole in inference mode, and otherwise in parts.
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed

        first = args[0]
        if func is _aten.detach.default or func is _aten.alias.default:
            with torch.inference_mode(first.is_inference()):  # A view must agree with its base on this.
                return first.map_tensors(lambda tensor: tensor)
        if func is _aten._to_copy.default:
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if dtype == first.dtype and not isinstance(first, _View):
                return first.on_device(device)
            return func(first.dequantize(), **kwargs | {"dtype": dtype})

        args, kwargs = tree_map_only(QuantizedWeight, lambda w: w.real_values(), (args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        with torch.inference_mode(first.is_inference()):
            return tree_map_only(Tensor, lambda values: _View.wrap(values, shown=values), result)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.tensors), (self.dtype, tuple(self.settings.items()))

    @classmethod
    def __tensor_unflatten__(
        cls: type[Weight], tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> Weight:
        dtype, settings = context
        like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return cls.wrap(like, **tensors, **dict(settings))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """PyTorch's own setter would keep the old codes."""
        if not isinstance(other, type(self)):
            raise RuntimeError(f"assigning to .data: {_READ_ONLY}")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update({name: getattr(other, name) for name in (*self.tensor_names, *self.setting_names)})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.on_device(self.device)
        vars(copied).update({name: value for name, value in vars(self).items() if name not in vars(copied)})
        return copied

    def data_ptr(self) -> int:
        """Zero, as for a meta tensor. Accelerate asks every parameter."""
        return 0

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False
        return values

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.describe()}, on {self.device})"
        )


class _View(QuantizedWeight):
    """A view of a weight, such as `weight.T`. It holds a copy of the values, so it is read-only too."""

    tensor_names = ("shown",)
    shown: Tensor

    def dequantize(self) -> Tensor:
        return self.shown

    def describe(self) -> str:
        return "a view of a quantised weight"


def _written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    written = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return tree_leaves(written)
