"""Verify a copy against the hashes of the published file."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from loadstone.datasets.catalogue import File, owners
from loadstone.datasets.copies import Copy, unpacked_name
from loadstone.datasets.idx import IdxInfo, unpack
from loadstone.errors import MismatchError
from loadstone.limits import MIB, Limits


class OtherFileError(MismatchError):
    """A copy is a valid file of another dataset or split. It is misplaced, not damaged."""


class UnverifiableError(MismatchError):
    """A copy is unpacked and has the right shape, but the hash of the unpacked file is not known."""


@dataclass
class CheckedStream:
    info: IdxInfo
    chunks: Iterator[bytes]
    """The unpacked file. A wrong hash is raised after the last chunk."""
    raw_sha256: str = ""
    """Set once all chunks are read."""


def hash_stream(stream: IO[bytes], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    while chunk := stream.read(MIB):
        digest.update(chunk)
    stream.seek(0)
    return digest.hexdigest()


def _refuse_other_file(name: object, file: File, digest: str) -> None:
    known = list(owners(digest))
    if known and all(other.digest != file.digest for _, other in known):
        entry, other = known[0]
        raise OtherFileError(
            f"{name}: this is {entry.name}'s {other.name}, not the file that was asked for. "
            "Check the dataset's name, and keep each dataset in a folder of its own."
        )


def wrong_hash(name: object, file: File, found: str) -> MismatchError:
    return MismatchError(
        f"{name}: wrong hash: its {file.algorithm} is {found}, and that of {file.name} is {file.digest}. "
        "It is damaged, changed, or another release."
    )


@contextmanager
def read_checked(copy: Copy, file: File, *, name: object = None) -> Iterator[CheckedStream]:
    """Open `copy` for one pass, which raises unless it has the content of `file`."""
    name = name or copy
    with copy.open() as (stream, size):
        stored = hash_stream(stream, file.algorithm)
        is_published = stored in (file.digest, file.raw_sha256)
        if not is_published:
            _refuse_other_file(name, file, stored)
        # The published file is no decompression bomb, and a known shape already bounds the size.
        limits = Limits(max_decompressed_bytes=1 << 62) if is_published or file.shape else Limits()
        info, chunks = unpack(stream, size, name, limits)
        if file.shape not in (None, info.shape):
            raise MismatchError(
                f"{name}: it holds an array of shape {info.shape}, and {file.name} has {file.shape}. "
                "It is another split or another dataset."
            )
        was_unpacked = info.compression is None and unpacked_name(file.name) != file.name
        if was_unpacked and not (is_published or file.raw_sha256):
            raise UnverifiableError(
                f"{name}: only its shape could be checked, because the known hash is that of the packed "
                f"{file.name}. Put that file beside it to verify the content."
            )
        checked = CheckedStream(info, chunks)

        def hashed() -> Iterator[bytes]:
            digest = hashlib.sha256()
            for chunk in chunks:
                digest.update(chunk)
                yield chunk
            checked.raw_sha256 = digest.hexdigest()
            if not is_published and checked.raw_sha256 not in (file.sha256, file.raw_sha256):
                _refuse_other_file(name, file, checked.raw_sha256)
                raise wrong_hash(name, file, stored)

        checked.chunks = hashed()
        yield checked


def check(copy: Copy, file: File, *, name: object = None) -> CheckedStream:
    """Read all of `copy` and keep none of it."""
    with read_checked(copy, file, name=name) as checked:
        for _ in checked.chunks:
            pass
    return checked
