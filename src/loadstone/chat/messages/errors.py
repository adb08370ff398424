"""The reasons to refuse a row."""

from loadstone.errors import LoadstoneError
from loadstone.rows.row_file import RowError as RowError


class PlaceholderError(RowError):
    """A row's media cannot be matched with places in its turns."""


class UnreadValueError(RowError):
    """A key that is not read holds what looks like a medium, an answer or reasoning."""


class OutsideRootError(LoadstoneError):
    """A row names a file that the caller has put out of bounds."""
