"""What the text side needs to know of a family: the tokens that stand for its images and videos."""

from dataclasses import dataclass, field
from typing import Literal, Protocol


@dataclass(frozen=True, kw_only=True)
class MediaTokens:
    image: str = ""
    """What the template writes for an image. Empty for a model that takes only text."""
    video: str = ""
    slots: tuple[str, ...] = ()
    """The tokens that a layout repeats, where those are not `image` and `video`."""
    stock_image: str = ""
    """What the model's template writes, should the caller have chosen another image token."""
    image_wrapper: tuple[str, str] = ("", "")
    """The text that a template puts before and after an image's placeholder."""
    video_wrapper: tuple[str, str] = ("", "")
    videos: Literal["video", "image", "text"] | None = None
    """The type of part that stands for a video in the template, or None if the model takes no video."""
    control: tuple[str, ...] = ()
    """Further tokens that layouts write. The tokenizer must have them, and no message can make one."""
    tokenizer: str = field(default="", repr=False)
    """A tokenizer as JSON, which takes the place of the model's tokenizer.json."""

    @property
    def repeated(self) -> tuple[str, ...]:
        return self.slots or tuple(filter(None, (self.image, self.video)))

    @property
    def needed(self) -> list[str]:
        """The tokens that the tokenizer must have."""
        return list(dict.fromkeys(filter(None, (self.image, self.video, *self.slots, *self.control))))


class MediumText(Protocol):
    """A medium's part of the prompt."""

    @property
    def text(self) -> str:
        """What replaces the placeholder, with one slot token for each of the `runs`."""

    @property
    def runs(self) -> tuple[int, ...]:
        """How often each of those tokens is repeated."""

    @property
    def wrapped(self) -> bool:
        """Whether `text` also replaces the wrapper around the placeholder."""
