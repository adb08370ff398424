"""The typed messages of a conversation. `parser` makes them, and nothing parses them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.chat.modalities import Medium as Medium

Part = str | Medium


@dataclass(frozen=True)
class Region:
    """A box or a point, as the caller gives it."""

    label: str
    coordinates: tuple[float, ...]
    image: int
    """Which of the conversation's images, from 0."""
    relative: bool = False
    """Whether it counts from 0 to 1, and not in pixels."""


@dataclass(frozen=True)
class Objects:
    """What the tags in one message's text stand for, in their order."""

    names: tuple[str, ...]
    regions: tuple[Region, ...]


# Not frozen, which would take five times as long to build. Only this package changes one, while it parses.
@dataclass(slots=True, unsafe_hash=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    where: str
    is_string: bool = False
    """Whether the content came as a string and not as a list of parts."""
    learn: bool = True
    others: tuple[tuple[str, Any], ...] = ()
    """The remaining keys, such as tool_calls, which are the template's business."""
    reasoning: str = ""
    """The thought before an answer, from a key or a part. One within <think> tags stays in the text."""
    objects: Objects | None = None

    @property
    def tool_calls(self) -> Sequence[Any]:
        return dict(self.others).get("tool_calls", ()) if self.others else ()

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def media(self) -> list[Medium]:
        return [part for part in self.parts if not isinstance(part, str)]

    def set_parts(self, parts: Sequence[Part]) -> None:
        self.parts, self.is_string = tuple(parts) or ("",), not parts

    def take(self, key: str) -> Any:
        """Remove one of the other keys, and give its value or None."""
        others = dict(self.others)
        value = others.pop(key, None)
        self.others = tuple(others.items())
        return value

    def as_dict(self) -> dict[str, Any]:
        """The message as a caller would write it. Parsing that gives this message again."""
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": part.kind, part.kind: part.source, **part.options}
            for part in self.parts
        ]
        return {
            "role": self.role,
            "content": self.parts[0] if self.is_string else parts,
            **({"reasoning_content": self.reasoning} if self.reasoning else {}),
            **dict(self.others),
            **({} if self.learn else {"weight": 0}),
        }


def media_of(messages: Sequence[Message]) -> list[Medium]:
    return [part for message in messages for part in message.parts if not isinstance(part, str)]


def label_places(messages: Sequence[Message]) -> None:
    """Tell each message and medium where it lies, once they have stopped moving."""
    for at, message in enumerate(messages):
        message.where = where = f"messages[{at}]"
        if not message.is_string:
            message.parts = tuple(
                part
                if isinstance(part, str)
                else Medium(part.kind, f"{where}.content[{number}]", part.source, part.options)
                for number, part in enumerate(message.parts)
            )
