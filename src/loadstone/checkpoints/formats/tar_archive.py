"""The members of a tar file, as byte ranges. Nothing is extracted, and no link is followed."""

import tarfile
from collections import Counter
from collections.abc import Iterator
from functools import partial

from loadstone.checkpoints.formats.base import Unread
from loadstone.errors import FormatError
from loadstone.io.blob import Blob, Window
from loadstone.tensors.storage import Storage


class TarArchive:
    """With the interface of `ZipArchive`."""

    unpacked_bytes = 0

    def __init__(self, blob: Blob) -> None:
        self.name = blob.name
        self.whole = blob
        try:
            with tarfile.open(fileobj=Window(blob, 0, blob.size), mode="r:") as tar:
                members = [member for member in _listed(tar) if not member.isdir()]
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
            raise self.damaged(f"the tar file is truncated or corrupt ({error})") from error
        for member in members:
            member.name = member.name.removeprefix("./")
        counts = Counter(member.name for member in members)
        files = [member for member in members if member.isreg() and not member.sparse]
        self.members = {member.name: member for member in files if counts[member.name] == 1}
        self.names = self.members.keys()
        self._repeated = [member for member in files if counts[member.name] > 1]
        self.rest = [
            Unread("a link or special member", member.name)
            for member in members
            if member.sparse or not member.isreg()
        ]

    def duplicates(self) -> Iterator[tuple[str, "partial[Blob]"]]:
        return ((member.name, partial(self._content, member)) for member in self._repeated)

    def storage(self, name: str) -> Storage:
        member = self.members[name]
        self.whole.check(member.offset_data, member.size)
        return Storage.at(self.whole, member.offset_data, member.size)

    def blob(self, name: str) -> Blob:
        return self._content(self.members[name])

    file = blob

    def head(self, name: str, count: int) -> bytes:
        return self.whole.read(self.members[name].offset_data, min(count, self.members[name].size))

    def _content(self, member: tarfile.TarInfo) -> Blob:
        return self.whole.section(member.offset_data, member.size)

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.name}: {cause}. Download or copy the file again.")


def _listed(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    offset = -1
    for member in tar:
        # A negative size would make tarfile loop forever.
        if member.size < 0 or member.offset <= offset:
            raise ValueError("a member has a negative size")
        offset = member.offset
        yield member
