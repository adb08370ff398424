"""The IDX format: a type, a shape, and big-endian values."""

import lzma
import math
import os
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from isal import igzip

from loadstone.errors import FormatError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.compression import decompress_chunks
from loadstone.io.locations import Location
from loadstone.io.sniff import COMPRESSIONS, HEAD_BYTES, explain_impostor, sniff
from loadstone.io.sources import Source, open_source
from loadstone.limits import MIB, Limits, past_limit
from loadstone.tensors.frameworks import (
    Array,
    Framework,
    check_framework,
    is_torch_tensor,
    to_framework,
    to_numpy,
)

_DTYPES = {0x08: "uint8", 0x09: "int8", 0x0B: "int16", 0x0C: "int32", 0x0D: "float32", 0x0E: "float64"}
_CODES = {name: code for code, name in _DTYPES.items()}
_AGAIN = "Download or copy the file again."


@dataclass(frozen=True)
class IdxInfo:
    shape: tuple[int, ...]
    dtype: str
    """NumPy's name for the element type."""
    compression: str | None = None

    @property
    def nbytes(self) -> int:
        """The size of the values."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def header_bytes(self) -> int:
        return 4 + 4 * len(self.shape)

    @property
    def file_bytes(self) -> int:
        """The size of the whole file, unpacked."""
        return self.header_bytes + self.nbytes


def _parse_header(head: bytes, compression: str | None, name: object) -> IdxInfo:
    kind = sniff(head)
    if kind != "idx" and (cause := explain_impostor(head)):
        raise FormatError(f"{name}: {cause}")
    if kind in COMPRESSIONS:
        raise FormatError(f"{name}: it is compressed twice ({kind} inside {compression}). Unpack it once.")
    if kind in ("zip", "tar"):
        raise FormatError(f"{name}: this is a {kind} archive, not an IDX file. Unpack it first.")
    if head[:2].strip(b"\0"):
        found = f"it holds {kind} data" if kind else f"it starts with the bytes {head[:4].hex(' ')}"
        raise FormatError(
            f"{name}: not an IDX file, which starts with two zero bytes: {found}. Check the path."
        )
    if len(head) >= 3 and head[2] not in _DTYPES:
        raise FormatError(f"{name}: not an IDX file, since 0x{head[2]:02X} is none of its types. {_AGAIN}")
    if len(head) < 4 or len(head) < 4 + 4 * head[3]:
        raise FormatError(f"{name}: the file is cut off inside its header, after {len(head)} bytes. {_AGAIN}")
    info = IdxInfo(struct.unpack_from(f">{head[3]}I", head, 4), _DTYPES[head[2]], compression)
    try:
        np.broadcast_to(np.empty((), info.dtype), info.shape)
        np.empty((0, *info.shape[1:]), info.dtype)
    except ValueError as error:
        raise FormatError(f"{name}: no array can have the shape in its header ({error}). {_AGAIN}") from error
    return info


def _check_size(info: IdxInfo, size: int, name: object, *, at_least: bool = False) -> None:
    if size != info.file_bytes:
        fault = "is cut off" if size < info.file_bytes else "is too long"
        found = f"at least {size:,}" if at_least else f"{size:,}"
        raise FormatError(
            f"{name}: the file {fault}: its header promises {info.dtype} values of shape {info.shape}, "
            f"{info.file_bytes:,} bytes in all, and it holds {found}. {_AGAIN}"
        )


def _checked(chunks: Iterator[bytes], info: IdxInfo, name: object) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > info.file_bytes:
            _check_size(info, size, name, at_least=True)
        yield chunk
    _check_size(info, size, name)


def unpack(stream: IO[bytes], size: int, name: object, limits: Limits) -> tuple[IdxInfo, Iterator[bytes]]:
    """The header of a seekable stream of `size` bytes, and the whole unpacked file in pieces.

    A raw file's size is checked at once, and a compressed one's as the pieces are read.
    """
    origin = stream.tell()
    head = stream.read(HEAD_BYTES)
    stream.seek(origin)
    kind = sniff(head)
    if kind not in COMPRESSIONS:
        info = _parse_header(head, None, name)
        _check_size(info, size, name)
        return info, _checked(iter(lambda: stream.read(MIB), b""), info, name)
    allowed = limits.decompressed_bytes_for(size)
    chunks = decompress_chunks(stream, str(kind), name=name, max_bytes=allowed)
    start = b""
    while len(start) < HEAD_BYTES and (chunk := next(chunks, b"")):
        start += chunk
    info = _parse_header(start[:HEAD_BYTES], kind, name)
    if len(start) < HEAD_BYTES:
        _check_size(info, len(start), name)
    if info.file_bytes > allowed:
        raise past_limit(
            name, f"its header promises {info.file_bytes:,} bytes", "max_decompressed_bytes", allowed
        )
    return info, _checked(chain([start], chunks), info, name)


def describe_idx(path: Source, *, limits: Limits = Limits()) -> IdxInfo:
    """The shape, dtype and compression of an IDX file, checked against its real size."""
    with closing(open_source(path)) as blob:
        info, chunks = unpack(blob.stream(), blob.size, blob.name, limits)
        if info.compression:
            for _ in chunks:
                pass
        return info


def _native(buffer: Any, shape: tuple[int, ...], dtype: str, offset: int = 0) -> Array:
    stored = np.dtype(dtype).newbyteorder(">")
    values = np.frombuffer(buffer, stored, math.prod(shape), offset)
    if not stored.isnative:
        values = values.byteswap(inplace=True)
    return values.view(dtype).reshape(shape)


def gather(info: IdxInfo, chunks: Iterator[bytes], rows: range | None = None) -> Array:
    """The array in the pieces that `unpack` gave, or some of its rows. All pieces are read."""
    shape = info.shape if rows is None else (len(rows), *info.shape[1:])
    skipped = IdxInfo((rows.start, *info.shape[1:]), info.dtype).nbytes if rows else 0
    buffer = np.empty(IdxInfo(shape, info.dtype).nbytes, np.uint8)
    at = -info.header_bytes - skipped
    for chunk in chunks:
        first, last = max(at, 0), min(at + len(chunk), len(buffer))
        if first < last:
            buffer[first:last] = np.frombuffer(chunk, np.uint8, last - first, first - at)
        at += len(chunk)
    return _native(buffer, shape, info.dtype)


def _rows(info: IdxInfo, start: int | None, stop: int | None, name: object) -> range | None:
    if start is None and stop is None:
        return None
    if not info.shape:
        raise UsageError(f"{name}: it holds a single value, and no rows. Leave out start and stop.")
    try:
        return range(info.shape[0])[start:stop]
    except TypeError as error:
        raise UsageError(f"start and stop must be whole numbers, not {start!r} and {stop!r}.") from error


def read_idx(
    source: Source,
    *,
    start: int | None = None,
    stop: int | None = None,
    framework: Framework = "numpy",
    limits: Limits = Limits(),
) -> Any:
    """Read an IDX file. Compression is told from the content.

    Args:
        source: A path, bytes or a binary file.
        start: The first row, as in a slice. Only the chosen rows are held in memory.
        stop: The row after the last.
        framework: "numpy" or "torch".
        limits: Bounds on the work that the input can cause.

    Returns:
        The array, native-endian and writable.

    Raises:
        FormatError: The file is damaged, cut off or not IDX.
        LimitError: It unpacks past `limits`.
        FileError: It is missing or cannot be read.
    """
    check_framework(framework)
    with closing(open_source(source)) as blob:
        info, chunks = unpack(blob.stream(), blob.size, blob.name, limits)
        rows = _rows(info, start, stop, blob.name)
        if rows is None or info.compression:
            return to_framework(gather(info, chunks, rows), framework)
        part = IdxInfo((len(rows), *info.shape[1:]), info.dtype)
        skipped = IdxInfo((rows.start, *info.shape[1:]), info.dtype)
        content = bytearray(blob.read(skipped.file_bytes, part.nbytes) if rows else b"")
        return to_framework(_native(content, part.shape, part.dtype), framework)


def map_idx(path: Path) -> Array:
    """A raw IDX file as a private memory map: it is writable, and writes never reach the file."""
    with closing(open_source(path)) as blob:
        info = _parse_header(blob.head(HEAD_BYTES), None, blob.name)
        _check_size(info, blob.size, blob.name)
        mapped = blob.private_map()
    return _native(mapped, info.shape, info.dtype, info.header_bytes)


@contextmanager
def _compressing(file: IO[bytes], compression: str | None) -> Iterator[Any]:
    if compression == "gzip":
        # No name and no time in the header, so that equal arrays give equal files.
        with igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as packed:  # type: ignore[no-untyped-call]
            yield packed
    elif compression == "xz":
        with lzma.LZMAFile(file, "wb") as squeezed:
            yield squeezed
    else:
        yield file


def write_idx(
    path: StrPath, array: Any, *, compression: Literal["auto", "gzip", "xz"] | None = "auto"
) -> None:
    """Write `array`, which may be a tensor, as an IDX file at `path`, atomically.

    `compression` is "gzip", "xz", None, or "auto" to follow the suffix. Raises `UsageError` for a dtype that
    IDX lacks, such as int64, and `FileError` if the write fails.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"write_idx takes the path first and then the array, not a {type(path).__name__}.")
    values = to_numpy(array) if is_torch_tensor(array) else np.asarray(array)
    if values.dtype.name not in _CODES:
        raise UsageError(
            f"{path}: IDX cannot hold {values.dtype.name}. "
            f"Convert the array with astype() to one of {', '.join(_CODES)}."
        )
    if max(values.shape, default=0) >= 1 << 32:
        raise UsageError(f"{path}: IDX cannot hold an axis of {max(values.shape):,}. Split the array.")
    if compression not in ("auto", "gzip", "xz", None):
        raise UsageError(f'compression must be "auto", "gzip", "xz" or None, not {compression!r}.')
    location = Location.of(path)
    by_suffix = {".gz": "gzip", ".xz": "xz"}.get(Path(location.base_name).suffix.lower())
    stored = values.dtype.newbyteorder(">")
    with (
        location.create() as file,
        _compressing(file, by_suffix if compression == "auto" else compression) as output,
    ):
        output.write(
            struct.pack(f">HBB{values.ndim}I", 0, _CODES[values.dtype.name], values.ndim, *values.shape)
        )
        flat = values.reshape(-1)
        for at in range(0, flat.size, MIB):
            output.write(flat[at : at + MIB].astype(stored, copy=False).tobytes())
