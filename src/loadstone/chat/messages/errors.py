"""The reasons to refuse a row."""

from loadstone.errors import LoadstoneError
from loadstone.rows.row_file import RowError as RowError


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
