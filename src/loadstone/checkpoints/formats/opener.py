"""What the rows of the table of formats are asked about, and the search through them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.folders import file_inside
from loadstone.errors import LimitError
from loadstone.io.blob import Blob
from loadstone.io.locations import Location
from loadstone.io.sniff import HEAD_BYTES, sniff
from loadstone.io.sources import open_source
from loadstone.limits import Limits
from loadstone.pickles.budget import Budget

_MAX_NESTED_FILES = 4
_COST_OF_A_MEMBER = 200


class File:
    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.head = blob.head(HEAD_BYTES)
        self.kind = sniff(self.head)


class Folder:
    """Listed once, since each question to a remote folder is a request."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.names = location.names()

    @cached_property
    def subfolders(self) -> list[str]:
        return self.location.folders()

    def has(self, name: str) -> bool:
        if self.names:
            return name in self.names
        return (self.location / name).is_file()  # a web server may not list its folders

    def file(self, name: str) -> Location:
        return file_inside(self.location, name, self.location)


Row = tuple[type, Callable[[Any, "Opener"], Container | None]]
"""What a format is found in, and a function that opens it, or gives None if it is not there."""


@dataclass(frozen=True)
class Opener:
    formats: Sequence[Row]
    limits: Limits
    depth: int = 0
    """0 for the caller's own source. Only that may be an index of other files."""

    def open(self, subject: object) -> Container:
        """Open a `File`, a `Folder` or an archive with the first row that knows it."""
        found = (open_as(subject, self) for kind, open_as in self.formats if isinstance(subject, kind))
        return next(container for container in found if container is not None)

    def blob(self, blob: Blob) -> Container:
        try:
            return self.open(File(blob))
        except BaseException:
            blob.close()
            raise

    def file(self, location: Location) -> Container:
        """Open a file that stands for the whole source, such as the weights in a model's folder."""
        return self.blob(open_source(location))

    def shard(self, location: Location) -> Container:
        """Open one of several files that make up the source."""
        return self.member(open_source(location), self.limits)

    def member(self, blob: Blob, limits: Limits) -> Container:
        """Open a file that lies inside the source."""
        if self.depth >= _MAX_NESTED_FILES:
            raise LimitError(f"{blob.name}: it is nested in {self.depth} other files. Unpack it first.")
        return replace(self, limits=limits, depth=self.depth + 1).blob(blob)

    def member_within(self, blob: Blob, budget: Budget) -> Container:
        """As `member`, for one of any number. All that they unpack counts against one budget."""
        budget.spend(_COST_OF_A_MEMBER)
        container = self.member(blob, budget.remaining_limits())
        budget.spend_bytes(container.unpacked_bytes)
        return container
