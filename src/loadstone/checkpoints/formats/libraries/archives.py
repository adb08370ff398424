"""Zip and tar archives that hold checkpoints. Each is read in place, and nothing is extracted."""

import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

from loadstone.checkpoints.formats.base import (
    CHECKPOINT_NAME,
    Archive,
    Container,
    NotACheckpoint,
    other_format,
    other_model_among,
    unread_members,
)
from loadstone.checkpoints.formats.opener import Opener
from loadstone.checkpoints.formats.sharded import USUAL_WEIGHTS
from loadstone.checkpoints.formats.tar_archive import TarArchive
from loadstone.errors import FormatError
from loadstone.pickles.context import Context

# torch.export wrote the last two until version 2.7. Both are files of torch.save.
_WEIGHT_NAMES = (*USUAL_WEIGHTS, "serialized_state_dict.pt", "serialized_state_dict.json")
_TORCH_FILE = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl", re.DOTALL)
_MAX_MEMBERS_SNIFFED = 64
_ONE_OF_SEVERAL = re.compile(r".*(\.index\.json|\.distcp|-\d{5}-of-\d{5}\.\w+|_rank_\d+[\w/]*\.(pt|ckpt))")


class CheckpointArchive(Container):
    """The base of the formats that are an archive of checkpoints. What they do not read is `unread`."""

    def __init__(self, archive: Archive, opener: Opener) -> None:
        super().__init__([])
        self.archive = archive
        self.used: set[str] = set()
        self._opener = opener
        self._is_described = False

    def read_members(self, context: Context) -> Any:
        raise NotImplementedError

    def read(self, context: Context) -> Any:
        try:
            return self.read_members(context)
        finally:
            # Also after an error, so that a damaged member hides no other from a scan.
            if not self._is_described:
                self._is_described = True
                self.unread += unread_members(
                    self.archive, [n for n in self.archive.names if n not in self.used]
                )

    def read_checkpoint(self, context: Context, name: str) -> Any:
        if (part := self.parts.get(name)) is None:
            blob = self.archive.file(name)
            blob.name, blob.location = f"{self.archive.name}: {name}", None
            part = self._opener.member_within(blob, context)
        value = self.read_part(context, name, part)
        # A storage has its member checked when it is read. Without any, the values have been read already.
        for blob in () if part.storages else part.blobs:
            if blob.file_checksum:
                blob.file_checksum.content.verify()
        self.used.add(name)
        return value

    def read_bytes(self, context: Context, name: str) -> bytes:
        context.spend_bytes(self.archive.storage(name).nbytes)
        self.used.add(name)
        return self.archive.blob(name).read(0, self.archive.storage(name).nbytes)


class OtherArchive(CheckpointArchive):
    """One checkpoint stands for the archive. Several come as a dict, by their names."""

    def __init__(self, archive: Archive, opener: Opener) -> None:
        super().__init__(archive, opener)
        self.format = "tar" if isinstance(archive, TarArchive) else "zip"

    def read_members(self, context: Context) -> Any:
        archive = self.archive
        if shard := next(filter(_ONE_OF_SEVERAL.fullmatch, archive.names), None):
            raise FormatError(
                f"{archive.name}: this {self.format} archive holds a checkpoint of many files, such as "
                f"{shard}. Unpack it, and open that folder."
            )
        found = {}
        for name in archive.names:
            if self._may_be_checkpoint(name):
                try:
                    found[name] = self.read_checkpoint(context, name)
                except NotACheckpoint:
                    self.parts.pop(name, None)
        if not found and (kind := other_model_among([archive.name, *archive.names])):
            raise other_format(archive.name, kind)
        if not found:
            raise (NotACheckpoint if self.format == "tar" else FormatError)(
                f"{archive.name}: this is a {self.format} archive (of {_some(archive.names)}) with no "
                "checkpoint in it. Unpack it, and open the file that you meant."
            )
        others = [name for name in archive.names if name not in found and not name.endswith("/")]
        self.notes = (
            [f"this archive has other members, which were not read: {_some(others)}."] if others else []
        )
        if len(found) == 1:
            only = self.parts[next(iter(found))]
            self.header, self.incomplete = only.header, only.incomplete
            return next(iter(found.values()))
        usual = [name for name in found if posixpath.basename(name) in _WEIGHT_NAMES]
        self.weights_path = usual[0] if len(usual) == 1 else None
        return found

    def _may_be_checkpoint(self, name: str) -> bool:
        if CHECKPOINT_NAME.search(name):
            return not posixpath.basename(name).startswith("._")
        with suppress(FormatError):
            is_small = len(self.archive.names) <= _MAX_MEMBERS_SNIFFED
            return is_small and _TORCH_FILE.match(self.archive.head(name, 300)) is not None
        return False


def _some(names: Collection[str]) -> str:
    return (
        ", ".join(islice(names, 5)) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "") or "nothing"
    )
