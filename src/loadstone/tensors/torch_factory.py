"""Makes torch tensors from described ones."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from loadstone.limits import MIB
from loadstone.tensors.composite import Composite
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.factory import NumpyFactory, add_attributes
from loadstone.tensors.frameworks import import_torch, torch_dtype, torch_storage
from loadstone.tensors.memory import Memory
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Tensor, storage_of, torch_view_of

StoragePlacer = Callable[[Any, str], Any]
"""Takes a torch storage on the CPU and the device it was saved from, and gives the storage to use."""

_TRANSFER_BYTES = 16 * MIB


class TorchFactory(NumpyFactory):
    def __init__(self, memory: Memory, place: StoragePlacer | None = None) -> None:
        super().__init__(memory)
        self._torch = import_torch()
        self._place = place
        self._storages: dict[Storage, Any] = {}

    def dense(self, tensor: Tensor, requires_grad: bool = False, serial: int = -1) -> Any:
        if not tensor._element.in_torch:
            return self.array(tensor)
        made = torch_view_of(tensor, self._storage)
        return made.requires_grad_() if requires_grad else made

    def storage(self, flat: Tensor) -> Any:
        whole = self._storage(storage_of(flat))
        part = whole if flat.nbytes == whole.nbytes() else whole[flat._offset : flat._offset + flat.nbytes]
        dtype = torch_dtype(BY_NAME[flat.dtype_name])
        return self._torch.storage.TypedStorage(wrap_storage=part, dtype=dtype, _internal=True)

    def _storage(self, storage: Storage) -> Any:
        if storage not in self._storages:
            made = torch_storage(self._memory.bytes_of(storage))
            self._storages[storage] = self._place(made, storage.location) if self._place else made
        return self._storages[storage]

    def composite(self, composite: Composite) -> Any:
        if composite.decode:
            return super().composite(composite)
        torch = self._torch
        parts = [self.dense(part) for part in composite.parts.values()]
        if composite.layout == "nested":
            _check_nested(*parts)
            return torch._nested_view_from_buffer(parts[0], *(part.cpu() for part in parts[1:]))
        if composite.layout == "jagged":
            _check_jagged(composite.ragged_axis, *parts)
            return torch.nested.nested_tensor_from_jagged(*parts, jagged_dim=composite.ragged_axis)
        # Unchecked indices would let a later operation write outside the tensor.
        checked = {"check_invariants": not parts[0].is_meta}
        if composite.layout == "sparse_coo":
            return torch.sparse_coo_tensor(
                *parts, composite.shape, is_coalesced=composite.is_coalesced, **checked
            )
        layout = getattr(torch, composite.layout)
        return torch.sparse_compressed_tensor(*parts, composite.shape, layout=layout, **checked)

    def parameter(self, value: Any, requires_grad: bool) -> Any:
        if not isinstance(value, self._torch.Tensor):
            return value
        return self._torch.nn.Parameter(value, requires_grad)

    def with_attributes(self, value: Any, attributes: dict[str, Any]) -> Any:
        if isinstance(value, self._torch.Tensor):
            add_attributes(value, attributes)
        return value

    def constant(self, name: str) -> Any:
        if name in BY_NAME:
            return torch_dtype(BY_NAME[name])
        return getattr(self._torch, name)

    def torch_class(self, name: str) -> Any:
        found = self._torch
        for part in name.split(".")[1:]:
            found = getattr(found, part, None)
        return found

    def size(self, lengths: tuple[int, ...]) -> Any:
        return self._torch.Size(lengths)

    def device(self, name: str) -> Any:
        return self._torch.device(name)


class DeviceFactory(TorchFactory):
    """Fills each storage on its device through one small buffer. For the meta device nothing is read."""

    def __init__(self, memory: Memory, device: Any) -> None:
        super().__init__(memory)
        self._device = self._torch.device(device)
        self._buffer = np.empty(_TRANSFER_BYTES, np.uint8)

    def preload(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            self._storage(storage)

    def _storage(self, storage: Storage) -> Any:
        if storage not in self._storages:
            data = self._torch.empty(storage.nbytes, dtype=self._torch.uint8, device=self._device)
            if not data.is_meta:
                self._fill(data, storage)
            self._storages[storage] = data.untyped_storage()
        return self._storages[storage]

    def _fill(self, data: Any, storage: Storage) -> None:
        for start in range(0, storage.nbytes, _TRANSFER_BYTES):
            part = self._buffer[: storage.nbytes - start]
            storage.read_part(start, part, self._memory.verify)
            data[start : start + len(part)].copy_(self._torch.from_numpy(part))
        if self._memory.verify:
            storage.verify()


def factory_for(framework: str, memory: Memory, device: Any) -> NumpyFactory:
    if device is not None:
        return DeviceFactory(memory, device)
    return TorchFactory(memory) if framework == "torch" else NumpyFactory(memory)


def _check_jagged(axis: int, values: Any, offsets: Any, lengths: Any = None) -> None:
    if not 1 <= axis <= values.ndim or offsets.ndim != 1 or offsets.is_floating_point():
        raise ValueError("a jagged tensor has no valid axis and offsets")
    if not offsets.is_meta:
        starts = offsets[:-1]
        ends = offsets[1:] if lengths is None else starts + lengths
        if ((starts < 0) | (ends < starts) | (ends > values.shape[axis - 1])).any():
            raise ValueError("a jagged tensor reaches outside its values")


def _check_nested(buffer: Any, sizes: Any, strides: Any, offsets: Any) -> None:
    for lengths, steps, offset in zip(sizes.tolist(), strides.tolist(), offsets.tolist(), strict=True):
        last = offset + sum((length - 1) * step for length, step in zip(lengths, steps, strict=True))
        if min([offset, *lengths, *steps]) < 0 or (all(lengths) and last >= buffer.numel()):
            raise ValueError("a nested tensor reaches outside its buffer")
