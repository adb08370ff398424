"""Where the media that rows name are found, and which of them may be read."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from loadstone.chat.errors import OutsideRootError, RowError
from loadstone.chat.modalities import IMAGE, Modality, kind_named
from loadstone.errors import LoadstoneError, OutageError
from loadstone.io.archives import Member
from loadstone.io.locations import Location
from loadstone.io.urls import path_of_file_url, scheme_of, without_secrets
from loadstone.limits import Limits, past_limit
from loadstone.media.video.frame_lists import frame_names

_CHAINED_URL = re.compile(r"(?:zip|tar)://(.+?)::(.+)")  # as fsspec and datasets name a file in an archive
_BARE_NAME = re.compile(r"[\w.-]+")


@dataclass(frozen=True)
class MediaRoot:
    folder: Location
    confine: bool = False
    limits: Limits = Limits()
    remote_rows: bool = False
    """Rows from elsewhere name local files only within a root that the caller has chosen."""

    @cached_property
    def _is_folder(self) -> bool:
        """And not an archive."""
        return self.folder.is_folder()

    def _outside(self, written: str, advice: str) -> OutsideRootError:
        name = without_secrets(written) if scheme_of(written) else written
        return OutsideRootError(f"{name} lies outside the media root {self.folder.name or '.'}. {advice}")

    def _local(self, written: str) -> Location:
        if self.folder.local_path:
            location = self.folder / (os.path.expanduser(written) if written.startswith("~/") else written)
            if "\\" in written and not os.path.lexists(location.path):
                return self.folder / written.replace("\\", "/")
            return location
        return Location.of(written)

    def _remote(self, written: str) -> Location:
        """Only the root's own filesystem is used, so a row cannot choose a server or its settings."""
        relative = written.replace("\\", "/")
        if scheme_of(written):
            store = "/".join(self.folder.name.split("/")[:3]) + "/"
            if not written.startswith(store):
                raise self._outside(written, "Give a media root in the bucket that holds the media.")
            relative = posixpath.relpath(f"/{written}", f"/{self.folder.name}")
        joined = self.folder / relative
        return Location(joined.name, posixpath.normpath(joined.path), joined.store)

    def _is_on_own_server(self, url: str) -> bool:
        """Such a file is read as the rows are, so that an outage of their server is not a bad row."""
        return url.split("/")[:3] == self.folder.name.split("/")[:3] and url == without_secrets(url)

    def locate(self, written: str) -> Location | None:
        """The file that a row names, or None for a data URL or web address, which the processor reads."""
        if scheme_of(written) == "data":
            return None
        if "\0" in written or not _is_text(written):
            raise RowError(f"{written[:200]!r} cannot be a file name. Fix the row.")
        if chained := _CHAINED_URL.fullmatch(written):
            written = f"{chained[2]}/{chained[1]}"
        scheme = scheme_of(written)
        if scheme in ("http", "https"):
            location = self._remote(unquote(written)) if self._is_on_own_server(written) else None
        elif scheme == "file":
            location = Location.of(path_of_file_url(written))
        elif scheme or not (self.folder.local_path or os.path.isabs(written)):
            location = self._remote(written)
        else:
            location = self._local(written)
        if self.confine and not (location and self.folder.contains(location)):
            raise self._outside(written, "Move it there, or do not confine the media.")
        is_foreign = self.remote_rows or not self.folder.local_path
        if location and location.local_path and is_foreign and not self.folder.contains(location):
            raise self._outside(
                written, "Remote rows name local files only within a folder that you pass as media_root."
            )
        return location

    def files(self, written: str, modality: Modality) -> Location | Member | list[Location | Member] | None:
        """As `locate`, but it looks into archives, and gives the frames of a video that is a folder."""
        location = self.locate(written)
        found = location and (Member.at(location) or location)
        if not (found and modality.has_frames and not kind_named(written) and found.is_folder()):
            return found
        frames = [found / name for name in frame_names(found.names(), found)]
        for frame in frames:
            if (
                (self.confine or self.remote_rows)
                and isinstance(frame, Location)
                and not self.folder.contains(frame)
            ):
                raise self._outside(frame.name, "Move it there, or do not confine the media.")
        return frames

    def pin_archives(self, names: Iterable[str]) -> None:
        """From now on, the archives that hold these media, and those beside them, must not change."""
        for written in names:
            with suppress(LoadstoneError):  # whoever reads the row meets the error again
                if (location := self.locate(written)) and (member := Member.at(location)):
                    member.pin_siblings()

    def has_file(self, written: str) -> bool:
        """Whether a path, not a URL, names a file."""
        # Ids with a dot are asked about in every row, and one system call settles those.
        is_bare = _BARE_NAME.fullmatch(written) and not self.folder.store.is_remote
        if is_bare and self._is_folder and not os.path.lexists(os.path.join(self.folder.path, written)):
            return False
        try:
            found = None if scheme_of(written) else self.files(written, IMAGE)
            return isinstance(found, Location | Member) and found.is_file()
        except OutageError:
            raise
        except LoadstoneError:
            return False

    def has_folder(self, written: str) -> bool:
        try:
            found = None if scheme_of(written) else self.locate(written)
            return bool(found and found.is_folder())
        except OutageError:
            raise
        except LoadstoneError:
            return False

    def real_path(self, written: str) -> str:
        found = self.locate(written)
        return written if found is None else str(found.resolved().local_path or found.name)

    def resolve(self, written: str, modality: Modality) -> str | bytes | list[str | bytes]:
        """What the processor needs to read the medium: a URL, a local path, or else the file's bytes."""
        found = self.files(written, modality)
        if isinstance(found, list):
            return [self._readable(frame) for frame in found]
        return written if found is None else self._readable(found)

    def _readable(self, location: Location | Member) -> str | bytes:
        if isinstance(location, Member):
            return location.read(self.limits.max_fetch_bytes)
        if path := location.local_path:
            return str(path)
        with closing(location.chunks()) as chunks:
            if (size := chunks.stat.size) > self.limits.max_fetch_bytes:
                raise past_limit(
                    location, f"it has {size:,} bytes", "max_fetch_bytes", self.limits.max_fetch_bytes
                )
            return b"".join(chunks)


def _is_text(name: str) -> bool:
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return True
