"""The reasons to refuse a conversation or a row."""

from loadstone.errors import LimitError, LoadstoneError, UsageError
from loadstone.rows.row_file import RowError as RowError

__all__ = ["AspectRatioError", "NothingToLearnError", "TooLongError"]


class TooLongError(LimitError):
    """A conversation does not fit in `max_length`."""

    def __init__(self, message: str, length: int = 0, max_length: int = 0) -> None:
        super().__init__(message)
        self.length = length
        self.max_length = max_length


class NothingToLearnError(UsageError):
    """A training sample would have no labels."""


class AspectRatioError(LimitError):
    """An image or video is too narrow for the model."""


def locate(error: LoadstoneError, where: str) -> None:
    """Put the place in the conversation at the start of an error's message."""
    joint = "." if str(error.args[0]).startswith("content[") else ": "
    error.args = (f"{where}{joint}{error.args[0]}", *error.args[1:])


class PlaceholderError(RowError):
    """A row's media cannot be matched with places in its turns."""


class UnreadValueError(RowError):
    """A key that is not read holds content, which the model would never see."""

    lost: tuple[tuple[str, str], ...] = ()
    """The keys and texts that the template was given, and did not write."""


class UnknownFormatError(RowError):
    """No columns of a row are known to hold a chat."""


class OutsideRootError(LoadstoneError):
    """A row names a file that the caller has put out of bounds."""
