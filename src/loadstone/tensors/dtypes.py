"""One table of element types, with their names in torch, NumPy and safetensors."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    """The attribute of `torch`."""
    numpy: np.dtype[Any]
    """The equal NumPy dtype, or one that holds the raw bits where NumPy has none."""
    safetensors: str | None = None
    storage: str | None = None
    """The name of torch's typed storage class, without "Storage"."""

    def __repr__(self) -> str:
        return f"torch.{self.name}"


def _pair(component: Any) -> list[tuple[str, Any]]:
    return [("real", component), ("imag", component)]


_ROWS: list[tuple[str, Any, str | None, str | None]] = [
    ("float64", np.float64, "F64", "Double"),
    ("float32", np.float32, "F32", "Float"),
    ("float16", np.float16, "F16", "Half"),
    ("bfloat16", ml_dtypes.bfloat16, "BF16", "BFloat16"),
    ("int64", np.int64, "I64", "Long"),
    ("int32", np.int32, "I32", "Int"),
    ("int16", np.int16, "I16", "Short"),
    ("int8", np.int8, "I8", "Char"),
    ("uint8", np.uint8, "U8", "Byte"),
    ("uint16", np.uint16, "U16", None),
    ("uint32", np.uint32, "U32", None),
    ("uint64", np.uint64, "U64", None),
    ("bool", np.bool_, "BOOL", "Bool"),
    ("complex64", np.complex64, "C64", "ComplexFloat"),
    ("complex128", np.complex128, None, "ComplexDouble"),
    ("complex32", _pair(np.float16), None, None),
    ("bcomplex32", _pair(ml_dtypes.bfloat16), None, None),
    ("float8_e5m2", ml_dtypes.float8_e5m2, "F8_E5M2", None),
    ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, "F8_E4M3", None),
    ("float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, "F8_E5M2FNUZ", None),
    ("float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, "F8_E4M3FNUZ", None),
    ("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu, "F8_E8M0", None),
    ("float4_e2m1fn_x2", np.uint8, "F4", None),
    ("qint8", np.int8, None, "QInt8"),
    ("quint8", np.uint8, None, "QUInt8"),
    ("qint32", np.int32, None, "QInt32"),
    ("quint4x2", np.uint8, None, "QUInt4x2"),
    ("quint2x4", np.uint8, None, "QUInt2x4"),
    ("bits16", np.uint16, None, None),
    *[(f"bits{shape}", np.uint8, None, None) for shape in ("8", "1x8", "2x4", "4x2")],
    *[(f"{sign}int{bits}", np.uint8, None, None) for sign in ("", "u") for bits in range(1, 8)],
]

BY_NAME = {name: DType(name, np.dtype(held), code, storage) for name, held, code, storage in _ROWS}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in BY_NAME.values() if dtype.safetensors}
# Reversed, so that a NumPy dtype maps to the first row that uses it, which is the exact one.
BY_NUMPY = {dtype.numpy: dtype for dtype in reversed(BY_NAME.values())}


def number_width(dtype: np.dtype[Any]) -> int:
    """The bytes that a change of byte order reverses at a time: a complex value is two numbers."""
    return dtype.itemsize // 2 if dtype.kind == "c" or dtype.names else dtype.itemsize
