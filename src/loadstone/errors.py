"""Every error and warning that loadstone raises.

A message reads "where: what is wrong. What to do next."
"""

import errno
import os
import sys
import warnings
from types import FrameType

from loadstone.masking import mask_message

__all__ = [
    "DownloadError",
    "FileError",
    "FormatError",
    "LimitError",
    "LoadstoneError",
    "LoadstoneWarning",
    "MismatchError",
    "MissingDependencyError",
    "MissingFileError",
    "OutageError",
    "ReplacedError",
    "StubError",
    "UntrustedError",
    "UsageError",
]


class _Lines(str):
    """Text whose line breaks are our own."""


def lines(*parts: object) -> str:
    """A message of several lines. In any other, a line break comes from a name, and is escaped."""
    texts = (
        str(part) if isinstance(part, _Lines | LoadstoneError) else printable(str(part)) for part in parts
    )
    return _Lines("\n".join(texts))


def _shown(message: object) -> str:
    text = mask_message(str(message))
    return text if isinstance(message, _Lines) else printable(text)


class LoadstoneError(Exception):
    """The base of all errors. In the message, credentials are masked and control characters escaped."""

    def __str__(self) -> str:
        return _shown(self.args[0] if len(self.args) == 1 else super().__str__())


class FormatError(LoadstoneError):
    """The content is damaged, cut off, or not of the expected kind."""


class LimitError(LoadstoneError):
    """The input goes past a limit."""


class UsageError(LoadstoneError, ValueError):
    """The arguments of a call cannot be used."""


class MismatchError(LoadstoneError):
    """Stored data does not belong to the model, dataset or processor that it was given to."""


class UntrustedError(LoadstoneError):
    """A file names code that the caller has not trusted."""


class StubError(LoadstoneError, TypeError):
    """A stand-in was used as if it were the real object."""


class FileError(LoadstoneError, OSError):
    """The operating system refused a read or a write."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder does not exist."""


class DownloadError(LoadstoneError):
    """A transfer failed."""


class OutageError(DownloadError):
    """A store cannot give a file's bytes now. That says nothing of them, so no row is skipped for it."""


class ReplacedError(OutageError, MismatchError):
    """A file was replaced or removed after it was opened."""


class AccessError(OutageError, FileError):
    """A store refused the credentials, or a file system failed."""


class MissingDependencyError(LoadstoneError, ImportError):
    """An optional package is needed and not installed."""


class LoadstoneWarning(UserWarning):
    """The category of all warnings."""


def printable(text: str, *, keep: str = "") -> str:
    """Escape whatever a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """Warn at the first calling line outside loadstone."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(_shown(message), LoadstoneWarning, stacklevel=level)


OUTAGE_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE, errno.ENFILE}
"""Failures of the machine or a mount, whatever the file."""


def file_error(path: object, error: OSError, *, doing: str = "read") -> FileError:
    """Turn an operating system error into ours, with the same errno."""
    if isinstance(error, FileError):
        return error
    cause = error.strerror or str(error)
    if isinstance(error, FileNotFoundError):
        ours: FileError = MissingFileError(f"{path}: no such file or folder. Check the path.")
    elif error.errno in OUTAGE_ERRNOS:
        ours = AccessError(
            f"{path}: cannot {doing} it ({cause}). Check the machine and its disk, and try again."
        )
    elif doing == "read":
        ours = FileError(f"{path}: cannot read it ({cause}). Check the path and its permissions.")
    else:
        ours = FileError(f"{path}: cannot {doing} it ({cause}). Check the free space and permissions.")
    ours.errno = error.errno
    return ours
