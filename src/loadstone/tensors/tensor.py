"""A tensor as a description: dtype, shape, strides and a range of bytes."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loadstone.errors import LimitError, UsageError
from loadstone.tensors.boxes import Box, as_slice, boxes_between, select
from loadstone.tensors.dtypes import DType, dtype_for
from loadstone.tensors.frameworks import Array, import_torch, to_torch, torch_dtype, torch_storage
from loadstone.tensors.storage import STREAM_CHUNK, ArraySource, ComputedStorage, FillBox, Storage

MAX_RANK = 64
_MAX_ELEMENTS = 1 << 56
# A transposed tensor costs one read for each column of a block, so its blocks are many chunks long.
_CHUNKS_PER_STRIDED_BLOCK = 16
_VALUES_PER_BLOCK = 2 << 20
_VALUES_IN_CACHE = 1 << 18


@dataclass(frozen=True, eq=False)
class Quantization:
    """The real values are (stored - zero_point) * scale, along `axis` if there is one."""

    scale: "float | Tensor"
    zero_point: "int | Tensor"
    axis: int | None
    shape: tuple[int, ...]
    """Differs from the tensor's shape where several values are packed into a byte."""


class Tensor:
    """A tensor in a file. `numpy()` and `torch()` read it, and a slice of it reads only that part."""

    # Few tensors have these, so the class holds the defaults.
    quantization: Quantization | None = None
    """The scales and zero points of a tensor that torch quantized, or else None."""
    _conjugated = False
    _negated = False
    _attributes: dict[str, Any] | None = None
    _too_large: LimitError | None = None
    """For a view that repeats its values so often that it must stay a view."""

    def __init__(
        self,
        storage: Storage | None,
        element: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
    ) -> None:
        """Strides count elements and the offset counts bytes. A meta tensor has no storage."""
        self.shape = shape
        """The length of each axis."""
        self._storage = storage
        self._element = element
        self._strides = strides
        self._offset = offset

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's dtype. bfloat16 and float8 are those of `ml_dtypes`."""
        return self._element.numpy

    @property
    def dtype_name(self) -> str:
        """torch's name for the dtype, which also tells apart those that NumPy holds as raw bits."""
        return self._element.name

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the values take once they are read."""
        return 0 if self.is_meta else self.size * self._element.itemsize

    @property
    def is_meta(self) -> bool:
        """Whether the file holds a shape only, and no values."""
        return self._storage is None

    def numpy(self) -> Array:
        """Return the values in a new array in C order. A quantized tensor gives its integers.

        Raises `FormatError` if they are damaged, and `LimitError` if they expand past `max_tensor_bytes`.
        """
        refuse_expansion(self)
        span = storage_of(self).read(self._offset, _span(self))
        return np.asarray(view_of(self, span, 0), order="C")

    def torch(self) -> Any:
        """Return the values in a new torch tensor on the CPU. Raises as `numpy` does."""
        if not self._element.in_torch:
            return to_torch(self.numpy())
        if self.is_meta:
            return torch_view_of(self, _read_for_torch)
        values = self.numpy()
        compact = Tensor(
            Storage.at(ArraySource(values), 0, 0), self._element, self.shape, c_strides(self.shape), 0
        )
        compact.quantization = self.quantization
        own = torch_storage(values.reshape(-1).view(np.uint8))
        return torch_view_of(compact, lambda held: own if held is compact._storage else _read_for_torch(held))

    def __getitem__(self, index: Any) -> "Tensor":
        """Return the part, still unread, that `index` selects: integers, slices, None and `...`, as in NumPy.

        A zip file's checksum covers a whole storage. The first part that is read of a local one checks all
        of it, unless the file was opened with `verify=False`. Parts of a remote one are not checked.
        """
        if self.quantization:
            raise UsageError(f"{self!r} is quantized, and a part would lose its scales. Read all of it.")
        selection = select(self.shape, index)
        kept = [item for item in selection if not isinstance(item, int)]
        shape = tuple(1 if item is None else len(item) for item in kept)
        if self.is_meta:
            return Tensor(None, self._element, shape, c_strides(shape), 0)

        def fill(box: Box, out: Array, checked: bool) -> None:
            wanted = iter(box)
            outer: list[range] = []
            view: list[Any] = []
            for item in selection:
                if isinstance(item, int):
                    outer.append(range(item, item + 1))
                    view.append(None)
                elif item is None:
                    next(wanted)
                    view.append(0)
                else:
                    direction = slice(None, None, 1 if item.step > 0 else -1)
                    outer.append(item[as_slice(next(wanted))][direction])
                    view.append(direction)
            read_box(self, tuple(outer), out[(*view, ...)], False)

        return computed(shape, self._element, fill, lambda: None)

    __iter__ = None  # else Python would iterate by index, and a file could pass a tensor for any list

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype_name}, shape={self.shape}{', meta' if self.is_meta else ''})"


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list) or len(shape) > MAX_RANK:
        raise ValueError("a shape is not a short tuple")
    if not all(isinstance(length, (int, np.integer)) and length >= 0 for length in shape):
        raise ValueError("a shape holds something other than lengths")
    lengths = tuple(int(length) for length in shape)
    if math.prod(length or 1 for length in lengths) > _MAX_ELEMENTS:
        raise ValueError("a shape is impossibly large")
    return lengths


def c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def holds_numbers(dtype: np.dtype[Any]) -> bool:
    """Whether arrays of `dtype` count as tensors. Text, dates and objects are metadata."""
    return not dtype.hasobject and dtype.kind not in "SUMmT" and dtype.itemsize > 0


def from_array(array: Array, element: DType | None = None) -> Tensor:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    storage = Storage(array.nbytes, lambda: (ArraySource(np.asarray(array, dtype)), 0))
    return Tensor(storage, element or dtype_for(dtype), array.shape, c_strides(array.shape), 0)


def computed(
    shape: tuple[int, ...], element: DType, fill_box: FillBox, verify_inputs: Callable[[], object]
) -> Tensor:
    """A tensor whose values `fill_box` makes on request. It streams and slices as a stored one does."""
    return Tensor(
        ComputedStorage(shape, element, fill_box, verify_inputs), element, shape, c_strides(shape), 0
    )


def computed_from(
    shape: tuple[int, ...], element: DType, fill_box: FillBox, inputs: list[Tensor], *, in_cache: bool = False
) -> Tensor:
    """As `computed`, for a `fill_box` that takes memory for its inputs. It gets a block at a time.

    With `in_cache`, blocks fit the processor's cache. That suits a pass whose files are read ahead.
    """
    refuse_expansion(*inputs)
    is_gathered = not all(map(_is_in_order, inputs))
    most = 4 * _VALUES_PER_BLOCK if is_gathered else _VALUES_IN_CACHE if in_cache else _VALUES_PER_BLOCK

    def fill(box: Box, out: Array, checked: bool) -> None:
        if out.size <= most:
            return fill_box(box, out, checked)
        row = math.prod(out.shape[1:])
        step = most - most % row if row <= most else most
        for start in range(0, out.size, step):
            for part in boxes_between(out.shape, start, min(start + step, out.size)):
                slices = tuple(map(as_slice, part))
                fill_box(tuple(box[axis][each] for axis, each in enumerate(slices)), out[slices], checked)
        return None

    made = computed(shape, element, fill, partial(verify, *inputs))
    storage_of(made).is_gathered = is_gathered
    return made


def _is_in_order(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor._strides, c_strides(tensor.shape), strict=True)
    is_gathered = tensor._storage is not None and tensor._storage.is_gathered
    return not is_gathered and all(length == 1 or stride == wanted for length, stride, wanted in axes)


def converted(tensor: Tensor, element: DType) -> Tensor:
    """`tensor` in another dtype, still unread."""
    if tensor._element is element:
        return copy.copy(tensor)
    nbytes = tensor.size * element.itemsize
    storage = Storage(nbytes, lambda: (ArraySource(tensor.numpy().astype(element.numpy)), 0))
    return Tensor(storage, element, tensor.shape, c_strides(tensor.shape), 0)


def identity(tensor: Tensor) -> object:
    """Equal for tensors that are the same view of the same bytes, as tied weights are."""
    if tensor._storage is None or not tensor.size:
        return tensor
    flags = (tensor._conjugated, tensor._negated)
    return tensor._storage, tensor._offset, tensor.shape, tensor._strides, tensor.dtype_name, flags


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """The size of the distinct storages that `tensors` view."""
    return sum(storage.nbytes for storage in {tensor._storage for tensor in tensors} if storage)


def refuse_expansion(*tensors: Tensor) -> None:
    """Call this before work that takes time or memory for each of their values."""
    for tensor in tensors:
        if tensor._too_large:
            raise LimitError(*tensor._too_large.args)


def storage_of(tensor: Tensor) -> Storage:
    if tensor._storage is None:
        raise UsageError(
            f"{tensor!r} was saved from the meta device, so the file holds no values for it. "
            "Check `is_meta` before reading, or use torch() for an empty meta tensor."
        )
    return tensor._storage


def _span(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if not tensor.size:
        return 0
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor._strides, strict=True))
    return (last + 1) * tensor.dtype.itemsize


def view_of(tensor: Tensor, data: Array, offset: int) -> Array:
    """The values of `tensor`, whose first element is at `offset` in `data`."""
    if not tensor.size:
        return np.empty(tensor.shape, tensor.dtype)
    strides = tuple(stride * tensor.dtype.itemsize for stride in tensor._strides)
    array: Array = np.ndarray(tensor.shape, tensor.dtype, data, offset, strides)
    if not (tensor._conjugated or tensor._negated):
        return array
    return _apply_flags(tensor, array.copy())


def _apply_flags(tensor: Tensor, array: Array) -> Array:
    """The stored bytes lack these operations, and NumPy has no lazy form of them."""
    real, imaginary = (array["real"], array["imag"]) if array.dtype.names else (array.real, array.imag)
    if tensor._negated:
        real[...] = -real
    if tensor._negated != tensor._conjugated and (array.dtype.names or array.dtype.kind == "c"):
        imaginary[...] = -imaginary
    return array


def _read_for_torch(storage: Storage) -> Any:
    return torch_storage(storage.read(0, storage.nbytes))


def torch_view_of(tensor: Tensor, in_torch: Callable[[Storage], Any]) -> Any:
    """The values of `tensor` as a torch tensor, on the torch storage that `in_torch` gives for its own."""
    torch, dtype, facts = import_torch(), torch_dtype(tensor._element), tensor.quantization
    if tensor.is_meta:
        return torch.empty_strided(tensor.shape, tensor._strides, dtype=dtype, device="meta")
    storage = in_torch(storage_of(tensor))
    offset, misaligned = divmod(tensor._offset, tensor.dtype.itemsize)
    if misaligned:
        storage, offset = storage[tensor._offset :], 0
    common = {"dtype": dtype, "device": storage.device}
    if facts is None:
        made = torch.empty(0, **common)
    elif isinstance(facts.scale, Tensor) and isinstance(facts.zero_point, Tensor):
        scales, zero_points = (torch_view_of(part, in_torch) for part in (facts.scale, facts.zero_point))
        made = torch._empty_per_channel_affine_quantized(
            facts.shape, scales=scales, zero_points=zero_points, axis=facts.axis, **common
        )
    else:
        made = torch._empty_affine_quantized(
            facts.shape, scale=facts.scale, zero_point=facts.zero_point, **common
        )
    if facts and facts.shape != tensor.shape:
        made.untyped_storage()[: tensor.size].copy_(storage[offset : offset + tensor.size])
        return made
    made.set_(storage, offset, tensor.shape, tensor._strides)
    made = made.conj() if tensor._conjugated else made
    return torch._neg_view(made) if tensor._negated else made


def read_box(tensor: Tensor, box: Box, out: Array, checked: bool) -> None:
    """Fill `out`, which has the shape of the ascending `box`, reading little beside its bytes."""
    if not out.size:
        return
    storage = storage_of(tensor)
    if isinstance(storage, ComputedStorage) and storage.shape == tensor.shape:
        storage.fill_box(box, out, checked)
        return
    start, strides = tensor._offset, []
    for indices, stride in zip(box, tensor._strides, strict=True):
        start += indices.start * stride * out.itemsize
        strides.append(indices.step * stride * out.itemsize if len(indices) > 1 else 0)
    storage.read_view(start, tuple(strides), out, checked)
    if tensor._conjugated or tensor._negated:
        _apply_flags(tensor, out)


def read_into(tensor: Tensor, out: Array) -> None:
    """Read the values into an array of the same shape and dtype, with any strides."""
    if (out.shape, out.dtype) != (tensor.shape, tensor.dtype):
        raise UsageError(f"{tensor!r} does not fit an array of {out.dtype} and shape {out.shape}.")
    storage = storage_of(tensor)
    is_plain = out.flags.c_contiguous and not (tensor._conjugated or tensor._negated)
    if is_plain and 0 < tensor.nbytes == storage.nbytes and tensor._strides == c_strides(tensor.shape):
        storage.fill(out.reshape(-1).view(np.uint8))  # which sums each part while it is in the cache
        return
    read_box(tensor, tuple(map(range, tensor.shape)), out, True)
    verify(tensor)


def verify(*tensors: Tensor) -> None:
    """Check the bytes of each against their checksum, if that has not been done."""
    for tensor in tensors:
        if tensor.size:
            storage_of(tensor).verify()


def stream(
    tensor: Tensor, values: int | None = None, *, buffers: int = 1, reuse: Array | None = None
) -> Iterator[Array]:
    """The values in C order, as flat chunks, in bounded memory.

    Every chunk but the last has `values` values, which by default fill a few megabytes. Only the latest
    `buffers` chunks are valid. `reuse` is a uint8 array that holds a chunk, to spare allocating one.
    """
    if not tensor.size:
        return
    itemsize = tensor._element.itemsize
    size = (values or max(1, STREAM_CHUNK // itemsize)) * itemsize
    if _is_in_order(tensor) and not (tensor._conjugated or tensor._negated):
        blocks = storage_of(tensor).chunks(tensor._offset, tensor.nbytes, size, buffers, reuse)
    else:
        gathered = ComputedStorage(
            tensor.shape, tensor._element, partial(read_box, tensor), partial(verify, tensor)
        )
        blocks = gathered.chunks(0, tensor.nbytes, size * _CHUNKS_PER_STRIDED_BLOCK, buffers)
    for block in blocks:
        for start in range(0, len(block), size):
            yield block[start : start + size].view(tensor.dtype)
