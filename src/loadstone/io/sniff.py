"""Tell what a file holds from its first bytes."""

import html
import re
from typing import Literal

HEAD_BYTES = 4096
"""How much of a file's start the functions here want to see."""

Kind = Literal[
    "gzip", "bz2", "xz", "lzma", "lz4", "zlib", "zstd", "zip", "tar", "npy", "parquet", "safetensors", "idx"
]
COMPRESSIONS = frozenset({"gzip", "bz2", "xz", "lzma", "lz4", "zlib", "zstd"})

_MAGIC: dict[bytes, Kind] = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\x00": "xz",
    b"\x5d\x00\x00": "lzma",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd starts with a skippable frame
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    b"\x93NUMPY": "npy",
    b"PAR1": "parquet",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
    **{bytes([0x78, flags]): "zlib" for flags in (0x01, 0x5E, 0x9C, 0xDA)},
}


def _has_tar_checksum(head: bytes) -> bool:
    """The oldest form of tar has no signature. Its checksum counts its own field as spaces."""
    field = re.fullmatch(rb" *([0-7]+)[ \0]+", head[148:156])
    return bool(field and int(field[1], 8) == sum(head[:148] + b" " * 8 + head[156:512]) and 0 in head[:512])


def sniff(head: bytes) -> Kind | None:
    """The format that `head` starts, or None. Pickles and text have no signature."""
    # First, because a safetensors file starts with a length, which can spell any short signature.
    if head[4:9] == b"\0\0\0\0{" and head[9:].lstrip()[:1] in (b'"', b"}"):
        return "safetensors"
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    if head[257:265] in (b"ustar\x0000", b"ustar  \x00") or _has_tar_checksum(head):
        return "tar"
    if len(head) >= 4 and head[:2] == b"\0\0" and head[2] in b"\x08\x09\x0b\x0c\x0d\x0e":
        return "idx"
    return None


def explain_impostor(head: bytes) -> str | None:
    """The cause and next step when `head` starts what a failed download leaves, else None."""
    if not head:
        return "the file is empty (0 bytes). Download or save it again."
    is_utf16 = head[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = head.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    start = text.lstrip().lower()
    if start.startswith(("version https://git-lfs", "version https://hawser")):
        size = re.search(r"^size (\d{1,20})", text, re.MULTILINE)
        promised = f" to a file of {int(size[1]):,} bytes" if size else ""
        return f"this is a Git LFS pointer{promised}, not the data. Run `git lfs pull` in its repository."
    if re.match(r"(<!--.*?-->\s*)?<(!doctype html|html|head|body|title|meta|script)", start, re.DOTALL):
        title = re.search(r"<title[^>]*>([^<]{1,200})", text, re.IGNORECASE)
        titled = f' titled "{" ".join(html.unescape(title[1]).split())}"' if title else ""
        return f"this is a web page (HTML){titled}, not the data. Download it again from a direct link."
    if len(head) < 1024 and re.match(
        r"[45]\d\d\b:? [a-z]|(entry |repository )?not found|access denied|(<\?xml[^>]*>\s*)?<error>", start
    ):
        said = " ".join(text.split())[:120]
        return f'this is a server\'s error message ("{said}"), not the data. Download it again.'
    looks_binary = text.startswith(("\x1f", "PK\x03\x04", "\0\0\x08", "\x80", "€"))
    if (is_utf16 and looks_binary) or head.startswith((b"\x1f\xef\xbf\xbd", b"\xef\xbf\xbd")):
        encoding = "UTF-16" if is_utf16 else "UTF-8"
        return (
            f"this is a binary file that was saved again as {encoding} text, which destroys it. "
            "Download or copy it again in binary mode."
        )
    return None
