"""Decompression with a cap on the output."""

import bz2
import lzma
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from isal import igzip_lib

from loadstone.errors import FormatError
from loadstone.extras import require
from loadstone.limits import MIB, past_limit

_CHUNK = MIB
_LZMA_MEMORY = 256 * MIB  # the strongest preset needs 65 MiB; a damaged header can ask for 4 GiB
_ISAL_FLAGS = {
    "gzip": igzip_lib.DECOMP_GZIP,
    "zlib": igzip_lib.DECOMP_ZLIB,
    "deflate": igzip_lib.DECOMP_DEFLATE,
}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def _decompressor(kind: str) -> Any:
    if kind in _ISAL_FLAGS:
        return igzip_lib.IgzipDecompressor(flag=_ISAL_FLAGS[kind])
    if kind == "bz2":
        return bz2.BZ2Decompressor()
    if kind == "zstd":
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        return require(module, "Reading zstd data").ZstdDecompressor()
    if kind == "lz4":
        return require("lz4.frame", "Reading an lz4 file").LZ4FrameDecompressor()
    return lzma.LZMADecompressor(memlimit=_LZMA_MEMORY)


def decompress_chunks(stream: Readable, kind: str, *, name: object, max_bytes: int) -> Iterator[bytes]:
    """Yield the content of `stream` in pieces. Streams joined end to end count as one.

    `kind` is one of `sniff.COMPRESSIONS`, or "deflate" for a bare stream.
    """
    produced = 0
    pending = stream.read(_CHUNK)
    while True:
        decompressor = _decompressor(kind)
        while not decompressor.eof:
            try:
                chunk = decompressor.decompress(pending, _CHUNK)
            except MemoryError:
                raise
            except Exception as error:  # each library has its own kinds
                raise FormatError(
                    f"{name}: the {kind} data is damaged ({error}). Download or copy the file again."
                ) from error
            pending = b""
            produced += len(chunk)
            if produced > max_bytes:
                raise past_limit(name, "it unpacks to too many bytes", "max_decompressed_bytes", max_bytes)
            if chunk:
                yield chunk
            elif not decompressor.eof and not (pending := stream.read(_CHUNK)):
                raise FormatError(
                    f"{name}: the {kind} data is cut off, as after an incomplete download. "
                    "Download or copy the file again."
                )
        # Tapes and some servers pad a stream with zeros.
        pending = (decompressor.unused_data or b"").lstrip(b"\0")
        while not pending:
            if not (more := stream.read(_CHUNK)):
                return
            pending = more.lstrip(b"\0")


def decompress(stream: Readable, kind: str, *, name: object, max_bytes: int) -> bytearray:
    """The whole content of `stream`."""
    content = bytearray()
    for chunk in decompress_chunks(stream, kind, name=name, max_bytes=max_bytes):
        content += chunk
    return content
