"""The reasons to refuse a conversation that a caller may want to tell apart."""

from loadstone.errors import LimitError, LoadstoneError, UsageError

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
