"""Turn the ways to name a medium into something readable."""

import base64
import io
import os
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes

from loadstone.arguments import flag
from loadstone.errors import FormatError, UsageError
from loadstone.io.locations import Location
from loadstone.io.sources import open_source
from loadstone.io.urls import path_of_file_url, scheme_of, without_secrets
from loadstone.limits import Limits

_LONGEST_PATH = 4096


@dataclass(frozen=True)
class EncodedMedia:
    """Encoded media, in a file or in memory."""

    name: str
    """What messages call it."""
    path: str | None = None
    data: bytes | None = field(default=None, repr=False)

    def open(self) -> BinaryIO:
        return io.BytesIO(self.data or b"") if self.path is None else Location(self.name, self.path).open()

    def read(self) -> bytes:
        return (self.data or b"") if self.path is None else Location(self.name, self.path).read()


def resolve_source(source: object, *, allow_urls: bool = False, limits: Limits = Limits()) -> EncodedMedia:
    """Make an `EncodedMedia` of a path, URL, bytes or binary file. An allowed http(s) URL is fetched now."""
    if isinstance(source, EncodedMedia):
        return source
    if isinstance(source, str):
        return _from_text(source, allow_urls, limits)
    if isinstance(source, os.PathLike):
        return _from_path(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return EncodedMedia(f"<{len(data):,} bytes>", data=data)
    if hasattr(source, "read"):
        return _from_file(source)
    kind = type(source).__name__
    raise UsageError(f"The type {kind} is not an image, a video or audio. Give a path, bytes or a URL.")


def _from_text(text: str, allow_urls: bool, limits: Limits) -> EncodedMedia:
    scheme = scheme_of(text)
    if scheme is None:
        return _from_path(text)
    url = text.strip()
    if scheme == "data":
        return _from_data_url(url)
    if scheme == "file":
        return _from_path(path_of_file_url(url))
    name = without_secrets(url)[:200]
    if scheme not in ("http", "https"):
        raise UsageError(f"{name}: {scheme}:// URLs cannot be read. Download the file and give its path.")
    if not flag("allow_urls", allow_urls):
        raise UsageError(f"{name}: URLs are not fetched by default. Pass allow_urls=True, or give a path.")
    from loadstone.io.http import fetch_bytes

    return EncodedMedia(name, data=fetch_bytes(url, limits=limits))


def _from_path(path: str) -> EncodedMedia:
    if not path:
        raise UsageError("The path of a medium is empty. Give a path, bytes or a URL.")
    if len(path) > _LONGEST_PATH:
        raise UsageError(
            f"{path[:40]}...: {len(path):,} characters are too many for a path. "
            'If this is base64, put "data:;base64," in front of it.'
        )
    return EncodedMedia(path, path=os.path.expanduser(path) if path.startswith("~") else path)


def _from_data_url(url: str) -> EncodedMedia:
    header, comma, payload = url.partition(",")
    name = f"<{header[:40]} URL>"
    if not comma:
        raise FormatError(f'{name}: it has no comma. Write it as "data:image/png;base64,...".')
    try:
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        if header.rstrip().lower().endswith(";base64"):
            digits = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise FormatError(f"{name}: its base64 is damaged ({error}). Encode the file again.") from error
    return EncodedMedia(name, data=data)


def _from_file(file: Any) -> EncodedMedia:
    """Read all of a file and leave its position, so that planning and then processing both see it."""
    with ExitStack() as stack:
        with suppress(AttributeError, OSError, ValueError):
            position = file.tell()
            file.seek(0)
            stack.callback(file.seek, position)
        blob = stack.enter_context(closing(open_source(file)))
        return EncodedMedia(blob.name, data=blob.read(0, blob.size))
