"""Moving arrays between NumPy and torch without a copy."""

import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.tensors.dtypes import BY_NAME, DType, dtype_for

Framework = Literal["numpy", "torch"]
Array = NDArray[Any]

# Integers that carry the bits of the dtypes which torch and NumPy cannot exchange.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def check_framework(framework: str) -> None:
    if not isinstance(framework, str) or framework not in ("numpy", "torch"):
        raise UsageError(f'framework must be "numpy" or "torch", not {framework!r}.')


def import_torch() -> Any:
    return sys.modules.get("torch") or require("torch", 'framework="torch"')


def torch_device(device: Any, framework: str) -> Any:
    """The `torch.device` that a caller asked for, or None for the host's own memory."""
    if device is None or str(device) == "cpu":
        return None
    if framework != "torch":
        raise UsageError(f'device={device!r} needs framework="torch", because NumPy arrays live on the CPU.')
    torch = import_torch()
    try:
        return torch.empty(0, device=device).device
    except Exception as error:  # torch has no one error for a device that is absent
        raise UsageError(f"Cannot use device={device!r} ({error}). Leave it out for the CPU.") from error


def is_torch_tensor(value: object) -> bool:
    """Tell a torch tensor without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_dtype(dtype: DType) -> Any:
    found = getattr(import_torch(), dtype.name, None)
    if found is None:
        raise UsageError(f'This torch has no dtype {dtype.name}. Upgrade it, or use framework="numpy".')
    return found


def to_torch(array: Array) -> Any:
    """A torch tensor on the memory of `array`, or on a copy where torch cannot share it."""
    torch = import_torch()
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = dtype_for(array.dtype)
    if not dtype.in_torch:
        raise UsageError(f"torch has no dtype for NumPy's {array.dtype}. Read this array with NumPy.")
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CARRIERS.get(array.itemsize, "complex128"))).view(torch_dtype(dtype))


def torch_storage(data: Array) -> Any:
    """An untyped torch storage on the memory of a uint8 array."""
    torch = import_torch()
    return torch.from_numpy(data).untyped_storage() if len(data) else torch.UntypedStorage()


def to_numpy(tensor: Any) -> Array:
    """The values of a dense torch tensor, on the same memory if that is on the CPU."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    if dtype.numpy.isbuiltin != 1 or dtype.numpy_name != dtype.name:
        tensor = tensor.view(getattr(import_torch(), _CARRIERS[dtype.itemsize]))
    array: Array = np.asarray(tensor.numpy()).view(dtype.numpy)
    return array


def to_framework(array: Array, framework: str) -> Any:
    return to_torch(array) if framework == "torch" else array
