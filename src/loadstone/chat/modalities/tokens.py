"""What the text side needs to know of a family: the tokens that stand for its media."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol


@dataclass(frozen=True, kw_only=True)
class MediaTokens:
    image: str = ""
    """What the template writes for an image. Empty for a model that takes none."""
    video: str = ""
    audio: str = ""
    slots: tuple[str, ...] = ()
    """The tokens that a layout repeats, where those are not the placeholders."""
    stock_image: str = ""
    """What the model's template writes, should the caller have chosen another image token."""
    image_wrapper: tuple[str, str] = ("", "")
    """The text that a template puts before and after an image's placeholder."""
    video_wrapper: tuple[str, str] = ("", "")
    audio_wrapper: tuple[str, str] = ("", "")
    videos: Literal["video", "image", "text"] | None = None
    """The type of part that stands for a video in the template, or None if the model takes no video."""
    control: tuple[str, ...] = ()
    """Further tokens that layouts write. The tokenizer must have them, and no message can make one."""
    tokenizer: str = field(default="", repr=False)
    """A tokenizer as JSON, which takes the place of the model's tokenizer.json."""
    template: str = field(default="", repr=False)
    """A chat template that takes the place of the model's, where that one writes no media."""

    @cached_property
    def by_kind(self) -> dict[str, str]:
        """The placeholder of each type of part that has one."""
        tokens = {"image": self.image, "video": self.video, "audio": self.audio}
        return {kind: token for kind, token in tokens.items() if token}

    @property
    def wrappers(self) -> tuple[str, ...]:
        return (*self.image_wrapper, *self.video_wrapper, *self.audio_wrapper)

    def wrapper_of(self, placeholder: str) -> tuple[str, str]:
        if placeholder == self.image:
            return self.image_wrapper
        return self.audio_wrapper if placeholder == self.audio else self.video_wrapper

    @property
    def repeated(self) -> tuple[str, ...]:
        return self.slots or tuple(self.by_kind.values())

    @property
    def needed(self) -> list[str]:
        """The tokens that the tokenizer must have."""
        return list(dict.fromkeys(filter(None, (*self.by_kind.values(), *self.slots, *self.control))))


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
