"""What a row holds, once its schema has read it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from loadstone.chat.messages.conversation import Message
from loadstone.chat.modalities import IMAGE, Medium, Modality

Task = Literal["sft", "preference", "prompt"]
SAMPLE = "sample"


# Not frozen, which would cost a tenth of the time that a row of text takes to read.
@dataclass(slots=True)
class Conversation:
    """What a row holds. Each of its keys has gone into one of these fields."""

    sides: dict[str, list[Message]]
    """The turns, under `SAMPLE`. A preference row has them under "chosen", "rejected" or both."""
    train: bool = True
    tools: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """What the row sets of the processor's call options."""
    kept: dict[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    reference: Any = None
    """The answer that task="prompt" holds back."""
    offered: tuple[tuple[str, str], ...] = ()
    """Texts that only the template can place, each after its key. The prompt must turn out to hold them."""

    @property
    def messages(self) -> list[Message]:
        """Those of the first side."""
        return next(iter(self.sides.values()))

    @property
    def media(self) -> list[Medium]:
        """Those of every side, in order."""
        return [
            part
            for messages in self.sides.values()
            for message in messages
            if not message.is_string
            for part in message.parts
            if not isinstance(part, str)
        ]

    @property
    def keywords(self) -> dict[str, Any]:
        """For `processor(messages, **keywords)`."""
        return {**({"tools": self.tools} if self.tools else {}), **self.options}

    def arguments_of(self, side: str) -> dict[str, Any]:
        """Plain data for `processor(**arguments, train=train)`."""
        return {"messages": [message.as_dict() for message in self.sides[side]], **self.keywords}

    def with_sources(self, change: Callable[[Medium], Any]) -> "Conversation":
        """A copy in which each medium has the source `change(medium)`."""

        def changed(message: Message) -> Message:
            parts = (p if isinstance(p, str) else replace(p, source=change(p)) for p in message.parts)
            return replace(message, parts=tuple(parts)) if message.media else message

        sides = {side: list(map(changed, messages)) for side, messages in self.sides.items()}
        return replace(self, sides=sides)

    def named_media(self) -> Iterator[tuple[str, Modality]]:
        """Each path or URL, and what it names."""
        for medium in self.media:
            if isinstance(medium.source, str):
                yield medium.source, medium.modality
            elif isinstance(medium.source, list):
                yield from ((frame, IMAGE) for frame in medium.source if isinstance(frame, str))
