"""Files that are written and read with a checksum."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from loadstone.errors import FormatError, file_error
from loadstone.files.atomic import synced_file
from loadstone.limits import MIB
from loadstone.progress import Advance
from loadstone.runs.packing import dtype_of
from loadstone.tensors.frameworks import to_numpy
from loadstone.tensors.safetensors_header import build_header

_CHUNK_BYTES = MIB  # stays in the processor's cache between the checksum and the write
_WRITE_BACK_BYTES = 16 * MIB


def safetensors_parts(arrays: Mapping[str, Any]) -> Iterator[Any]:
    """The buffers of a safetensors file. At most one tensor at a time is copied, as from a GPU."""
    layout = {key: (dtype, tuple(array.shape)) for key, array in arrays.items() if (dtype := dtype_of(array))}
    header, order = build_header(layout, {"format": "pt"})
    yield header
    for key in order:
        array = arrays[key] if isinstance(arrays[key], np.ndarray) else to_numpy(arrays[key])
        yield np.ascontiguousarray(array, dtype=layout[key][0].numpy).reshape(-1).view(np.uint8)


def write_checked(path: Path, parts: Iterable[Any], advance: Advance) -> dict[str, Any]:
    """Write and sync a new file, and return its entry for the manifest."""
    checksum = size = handed_over = 0
    with synced_file(path) as file:
        for part in parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                chunk = memoryview(part)[start : start + _CHUNK_BYTES]
                checksum = crc32(chunk, checksum)
                size += file.write(chunk)
                advance(len(chunk))
                if size - handed_over >= _WRITE_BACK_BYTES:
                    _start_write_back(file.fileno(), handed_over, size - handed_over)
                    handed_over = size
    return {"bytes": size, "crc32": f"{checksum:08x}"}


def _start_write_back(descriptor: int, start: int, length: int) -> None:
    """Have the disk work while we do, which leaves little for the final fsync."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def check_size(path: Path, entry: Mapping[str, Any]) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise file_error(path, error) from error
    if size != entry.get("bytes"):
        raise _damaged(path, f"expected {entry.get('bytes')} bytes, found {size}")


def check_content(path: Path, entry: Mapping[str, Any]) -> None:
    check_size(path, entry)
    checksum = 0
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    try:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                checksum = crc32(buffer[:count], checksum)
    except OSError as error:
        raise file_error(path, error) from error
    if f"{checksum:08x}" != entry.get("crc32"):
        raise _damaged(path, f"expected the checksum {entry.get('crc32')}, found {checksum:08x}")


def _damaged(path: Path, detail: str) -> FormatError:
    return FormatError(f"{path}: the file is damaged ({detail}). Copy it again, or use another save.")
