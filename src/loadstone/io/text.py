"""Text and JSON files. `json.detect_encoding` knows the encodings that editors and shells save them in."""

import json
from pathlib import Path
from typing import Any

from loadstone.errors import FormatError, file_error
from loadstone.io.sniff import HEAD_BYTES, explain_impostor


def is_utf8(head: bytes) -> bool:
    return json.detect_encoding(head).startswith("utf-8")


def decode_text(content: bytes, name: object) -> str:
    if not content.startswith(b"{") and (cause := explain_impostor(content[:HEAD_BYTES])):
        raise FormatError(f"{name}: {cause}")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise FormatError(f"{name}: byte {error.start} is not valid text. Save the file as UTF-8.") from error


def parse_json(content: bytes | str, name: object) -> Any:
    try:
        return json.loads(content if isinstance(content, str) else decode_text(content, name))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name}: not valid JSON ({error}). Fix the file or restore it.") from error


def read_text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return decode_text(file.read(), path)
    except OSError as error:
        raise file_error(path, error) from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)
