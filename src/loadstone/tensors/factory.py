"""What a described tensor becomes: itself, or a NumPy array. `torch_factory` has the third choice."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.tensors.composite import Composite
from loadstone.tensors.frameworks import Array
from loadstone.tensors.memory import Memory
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Quantization, Tensor, storage_of, view_of


class TensorFactory:
    """Leaves tensors unread, and torch's own small values as plain Python ones."""

    def dense(self, tensor: Tensor, requires_grad: bool = False, serial: int = -1) -> Any:
        """`serial` counts the tensors of a file, and is the same in each pass over it."""
        return tensor

    def storage(self, flat: Tensor) -> Any:
        return self.dense(flat)

    def array(self, tensor: Tensor) -> Any:
        """For data that was a NumPy array when it was saved."""
        return tensor

    def composite(self, composite: Composite) -> Any:
        return composite

    def parameter(self, value: Any, requires_grad: bool) -> Any:
        return value

    def with_attributes(self, value: Any, attributes: dict[str, Any]) -> Any:
        if isinstance(value, Tensor):
            value._attributes = {**(value._attributes or {}), **attributes}
        return value

    def constant(self, name: str) -> Any:
        """A dtype, layout or the like, by its name in `torch`."""
        return f"torch.{name}"

    def torch_class(self, name: str) -> Any:
        """One of torch's own classes by its dotted name, or None for a stand-in."""
        return None

    def size(self, lengths: tuple[int, ...]) -> Any:
        return lengths

    def device(self, name: str) -> Any:
        return name


class TaggedArray(np.ndarray[Any, Any]):
    """An array that does what a plain one cannot: be a dict key, hold attributes, or be dequantized."""

    quantization: Quantization | None = None

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.quantization:
            raise UsageError(
                'A quantized array would be saved without its scale. Use dequantize(), or framework="torch".'
            )
        is_only_a_key = vars(self).keys() <= {"quantization"}  # a plain array could not be one
        return np.ndarray.__reduce_ex__(self if is_only_a_key else np.asarray(self), protocol)

    def dequantize(self) -> Array:
        """The float32 values that the stored integers stand for."""
        facts = self.quantization
        if facts is None or facts.shape != self.shape:
            raise UsageError("Only a whole quantized tensor of 8 or 32 bits can be dequantized.")
        along = [-1 if axis == facts.axis else 1 for axis in range(self.ndim)]
        scale, zero_point = (np.asarray(each).reshape(along) for each in (facts.scale, facts.zero_point))
        values: Array = (np.asarray(self) - zero_point).astype(np.float32) * scale.astype(np.float32)
        return values


class NumpyFactory(TensorFactory):
    used_as_keys: Container[int] = ()
    """The serial numbers of the tensors that are keys of a dict."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def preload(self, storages: Iterable[Storage]) -> None:
        """Read these together, which is faster than each when its first tensor is made."""
        self._memory.preload(storages)

    def dense(self, tensor: Tensor, requires_grad: bool = False, serial: int = -1) -> Any:
        if tensor.is_meta:
            return tensor
        array = self.array(tensor)
        facts = tensor.quantization
        if facts is None and serial not in self.used_as_keys:
            return array
        tagged = array.view(TaggedArray)
        if facts and isinstance(facts.scale, Tensor) and isinstance(facts.zero_point, Tensor):
            facts = replace(facts, scale=self.array(facts.scale), zero_point=self.array(facts.zero_point))
        tagged.quantization = facts
        return tagged

    def array(self, tensor: Tensor) -> Any:
        return view_of(tensor, self._memory.bytes_of(storage_of(tensor)), tensor._offset)

    def composite(self, composite: Composite) -> Any:
        return replace(composite, parts={name: self.dense(part) for name, part in composite.parts.items()})

    def with_attributes(self, value: Any, attributes: dict[str, Any]) -> Any:
        if not isinstance(value, np.ndarray):
            return super().with_attributes(value, attributes)
        tagged = value if isinstance(value, TaggedArray) else value.view(TaggedArray)
        add_attributes(tagged, attributes)
        return tagged


def add_attributes(target: object, attributes: dict[str, Any]) -> None:
    """Set attributes without running a setter, and without hiding a method."""
    kind = type(target)
    vars(target).update({name: value for name, value in attributes.items() if not hasattr(kind, name)})
