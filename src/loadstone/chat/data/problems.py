"""What is wrong with a row, sorted by cause."""

import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from loadstone.chat.errors import (
    AspectRatioError,
    NothingToLearnError,
    OutsideRootError,
    PlaceholderError,
    RowError,
    TooLongError,
    UnreadValueError,
)
from loadstone.errors import (
    FileError,
    FormatError,
    LimitError,
    LoadstoneError,
    MissingDependencyError,
    MissingFileError,
    OutageError,
)
from loadstone.masking import mask_text

_NAME = r"[^\s/:'\"<>]+"
_ABSOLUTE = re.compile(rf"(?:file://|(?<![\w/:.~<*-]))(?:/{_NAME})*?/({_NAME}/{_NAME})(?![^\s:'\"<>])")

# Subclasses come before their bases.
_CAUSES: dict[type[LoadstoneError], str] = {
    PlaceholderError: "placeholder mismatch",
    UnreadValueError: "unread value",
    RowError: "bad row",
    OutsideRootError: "outside the media root",
    TooLongError: "too long",
    NothingToLearnError: "nothing to learn",
    AspectRatioError: "extreme aspect ratio",
    LimitError: "past a limit",
    MissingFileError: "missing file",
    FileError: "unreadable file",
    FormatError: "damaged file",
}


@dataclass(frozen=True)
class Problem:
    """One bad row."""

    file: str
    """The data file that holds it."""
    line: int
    """Where the row starts, from 1. In a table, a tar or a list, the row's number within that.

    It is 0 where a stream began to read in the middle of the file.
    """
    row: int
    """The index in the dataset, from 0. It is -1 in a stream."""
    cause: str
    """A short name, such as "missing file"."""
    message: str
    """What is wrong, and what to do."""

    def __str__(self) -> str:
        return f"{row_label(self.file, self.line, self.row)}: {self.cause}: {self.message}"

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def shareable(self, folders: Iterable[str]) -> "Problem":
        """Return a copy without credentials, and with paths from `folders`."""
        return replace(
            self, file=shareable_text(self.file, folders), message=shareable_text(self.message, folders)
        )


def shareable_text(text: str, folders: Iterable[str]) -> str:
    """For output that is passed on. A path outside `folders` keeps only its last two names."""
    for folder in folders:
        text = re.sub(rf"(?<![\w/:.~-]){re.escape(os.path.join(folder, ''))}", "", text)
    return _ABSOLUTE.sub(r".../\1", mask_text(text))


def row_label(file: object, line: int, row: int) -> str:
    return f"{file}{f':{line}' if line else ''}{f' (row {row})' if row >= 0 else ''}"


def cause_of(error: LoadstoneError) -> str:
    """The short name of what `error` says about a row. An error that is no row's fault is raised."""
    if isinstance(error, MissingDependencyError | OutageError):
        raise error
    return next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "bad row")
