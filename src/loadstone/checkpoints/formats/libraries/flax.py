"""What `flax.serialization` writes: msgpack, with arrays as extensions.

A msgpack library would copy every array while it parses, and gives no byte ranges.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from loadstone.checkpoints.formats.base import Container, not_a_checkpoint, other_format
from loadstone.checkpoints.formats.numpy_files import ArrayLayout, make_array
from loadstone.checkpoints.formats.opener import File, Opener
from loadstone.checkpoints.formats.trainers.merged import listed
from loadstone.errors import FormatError
from loadstone.io.blob import Blob
from loadstone.limits import past_limit
from loadstone.pickles.context import Context
from loadstone.pickles.cursor import Cursor
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.pieces import concatenate
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Tensor, checked_shape, storage_of

# There is no signature: the file is a map, and its first key is text.
_START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]", re.DOTALL)
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_COUNTED = {
    first + step: (kind, layout)
    for kind, first, layouts in (
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    )
    for step, layout in enumerate(layouts)
}
_SHORT = {
    **{0x80 + count: ("map", count) for count in range(16)},
    **{0x90 + count: ("list", count) for count in range(16)},
    **{0xA0 + count: ("text", count) for count in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
_ELSEWHERE = ("PLACEHOLDER://", "//GDAPlaceholder:")
"""What Orbax and flax.training write in the place of an array that is stored outside the file."""
_MAX_DEPTH = 100  # this reader recurses


class Flax(Container):
    format = "flax"

    def __init__(self, blob: Blob) -> None:
        super().__init__([blob])
        self._blob = blob
        self._tree: Any = None
        self._has_arrays = False

    def read(self, context: Context) -> Any:
        if self._tree is None:
            cursor = Cursor(self._blob)
            try:
                self._tree = self._value(context, cursor, 0)
            except (FormatError, ValueError) as error:
                if not self._has_arrays:
                    raise not_a_checkpoint(
                        self._blob.name,
                        "it starts as a Flax file does, but is damaged, truncated or not a checkpoint at "
                        "all. Check that it is the file you meant.",
                    ) from error
                if isinstance(error, FormatError):
                    raise
                raise FormatError(
                    f"{self._blob.name}: the Flax file is damaged before byte {cursor.position}: {error}. "
                    "Download or save it again."
                ) from error
            self.note_rest(self._blob, cursor.position)
            self._check_content()
        return self._made(context, self._tree)

    def _check_content(self) -> None:
        leaves = list(_leaves(self._tree, ""))
        is_burn = self._tree.keys() == {"metadata", "item"} if type(self._tree) is dict else False
        if is_burn and not self._has_arrays:
            raise other_format(self._blob.name, "Burn")
        if absent := [path for path, leaf in leaves if type(leaf) is str and leaf.startswith(_ELSEWHERE)]:
            self.incomplete = (
                f"this part of an Orbax checkpoint lacks the arrays {listed(absent, len(absent))}, "
                "which lie in the folders beside it. Restore it with Orbax, and save all of it to one file."
            )
        elif any(path.endswith(".kvstore.driver") for path, _ in leaves):
            self.incomplete = (
                "this is one part of a checkpoint whose large arrays TensorStore keeps beside it. Restore it "
                "with the library that wrote it, and save all of it to one file."
            )

    def _made(self, context: Context, value: Any) -> Any:
        if type(value) is Tensor:
            self.storages[id(value)] = storage_of(value)
            return make_array(context, value, as_tensor=True)
        if type(value) is dict:
            return {key: self._made(context, item) for key, item in value.items()}
        return [self._made(context, item) for item in value] if type(value) is list else value

    def _value(self, context: Context, cursor: Cursor, depth: int) -> Any:
        context.spend(1)
        if depth > (limit := min(_MAX_DEPTH, context.limits.max_depth)):
            raise past_limit(self._blob.name, "its values are nested too deeply", "max_depth", limit)
        kind, operand = _token(cursor)
        if kind == "value":
            return operand
        if kind in ("text", "bytes"):
            return cursor.read(operand).decode() if kind == "text" else cursor.read(operand)
        if kind == "extension":
            return self._extension(context, cursor, operand, depth + 1)
        items = [
            self._value(context, cursor, depth + 1) for _ in range(operand * (2 if kind == "map" else 1))
        ]
        if kind == "list":
            return items
        if not all(type(key) in (str, bytes, int) for key in items[::2]):
            raise ValueError("a key is not text")
        mapping = dict(zip(items[::2], items[1::2], strict=True))
        if len(mapping) != operand:
            raise ValueError("a key occurs twice")
        return self._joined(mapping) if _CHUNKED in mapping else mapping

    def _extension(self, context: Context, cursor: Cursor, size: int, depth: int) -> Any:
        code = cursor.number("b")
        end = cursor.position + size
        value: Any
        if code == _COMPLEX:
            match self._value(context, cursor, depth):
                case [float(real), float(imaginary)]:
                    value = complex(real, imaginary)
                case _:
                    raise ValueError("a complex number does not have two parts")
        elif code in (_ARRAY, _SCALAR) and _token(cursor) == ("list", 3):
            shape, dtype_name = (self._value(context, cursor, depth) for _ in range(2))
            layout = ArrayLayout(_dtype(dtype_name), checked_shape(shape), fortran=False)
            self._has_arrays = True
            if _token(cursor) != ("bytes", layout.nbytes):
                raise ValueError("an array's bytes do not fit its shape")
            value = layout.over(Storage.at(self._blob, cursor.take(layout.nbytes), layout.nbytes))
            value = value.numpy()[()] if code == _SCALAR and not layout.shape else value
        else:
            raise ValueError(f"the extension {code} is not one of Flax's")
        if cursor.position != end:
            raise ValueError("an extension does not end where its content does")
        return value

    def _joined(self, mapping: dict[Any, Any]) -> Tensor:
        """An array of more than 1 GiB is stored as flat chunks. Flax writes its lists as maps."""
        shape, chunks = mapping.get("shape"), mapping.get("chunks")
        if type(shape) is not dict or type(chunks) is not dict:
            raise ValueError("a chunked array has no shape or no chunks")
        lengths, runs = ([part.get(str(index)) for index in range(len(part))] for part in (shape, chunks))
        flat = [run for run in runs if type(run) is Tensor and len(run.shape) == 1]
        if len(flat) != len(runs):
            raise ValueError("a chunk is missing, or is not a flat array")
        return concatenate(f"{self._blob.name}: a chunked array", checked_shape(lengths), flat)


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if type(node) not in (dict, list):
        yield path, node
        return
    for key, child in node.items() if type(node) is dict else enumerate(node):
        yield from _leaves(child, f"{path[-200:]}.{key}" if path else str(key))


def _token(cursor: Cursor) -> tuple[str, Any]:
    """The next value if it is a number or a constant, and otherwise its kind and length."""
    first = cursor.read(1)[0]
    if first in _SHORT:
        return _SHORT[first]
    if first in _COUNTED:
        return _COUNTED[first][0], cursor.number(f">{_COUNTED[first][1]}")
    if first in _NUMBERS:
        return "value", cursor.number(f">{_NUMBERS[first]}")
    if first == 0xC1:
        raise ValueError("0xc1 starts no value")
    return "value", _CONSTANTS.get(first, first if first < 0x80 else first - 0x100)


def _dtype(name: object) -> np.dtype[Any]:
    """Flax gives NumPy's name for it."""
    if not isinstance(name, str) or name not in BY_NAME or BY_NAME[name].numpy_name != name:
        raise ValueError(f"the dtype {str(name)[:40]} is not known" if isinstance(name, str) else "no dtype")
    return BY_NAME[name].numpy


def open_file(file: File, opener: Opener) -> Container | None:
    return Flax(file.blob) if _START.match(file.head) else None
