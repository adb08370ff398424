"""Try a question both ways: through the bridge, and with the model's processor alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from loadstone.chat.bridge.family import Bridge
from loadstone.chat.bridge.runner import Decoded, UnbridgeableError, summary, unbridgeable
from loadstone.chat.families.layout import MediumShape
from loadstone.chat.messages.conversation import Medium, Message, media_of
from loadstone.chat.text import marks
from loadstone.chat.text.prompt import Prompter
from loadstone.chat.text.renderer import Chat
from loadstone.errors import UsageError
from loadstone.tensors.frameworks import Array


class NotTakenError(UnbridgeableError):
    """The model's own template or processor does not take such a question."""


@dataclass(frozen=True)
class Trial:
    text: str
    media: list[Decoded]
    arrays: dict[str, Array]
    """What the processor makes of them, as a batch of one."""


def noise(width: int, height: int, frames: int = 0) -> Decoded:
    """An image, or a video of every second frame of four a second."""
    pixels = np.random.default_rng(width).integers(0, 256, (frames or 1, height, width, 3), np.uint8)
    times = [at / 2 for at in range(frames)]
    return Decoded("video", pixels, times, 4.0, frames / 2) if frames else Decoded("image", pixels)


def hiss(seconds: float, rate: int) -> Decoded:
    """It ends in silence, so that its last features are the same alone and before padding."""
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, round(seconds * rate)).astype(np.float32)
    samples[-rate // 5 :] = 0
    return Decoded("audio", samples)


@contextmanager
def trying(name: str, what: str, kind: type[UnbridgeableError] = UnbridgeableError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each processor raises what it likes.
        said = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
        raise unbridgeable(name, f"its processor fails on {what} ({summary(said)})", kind=kind) from error


def try_question(bridge: Bridge, prompter: Prompter, name: str, what: str, *parts: str | Decoded) -> Trial:
    """Raises unless both ways give the same ids and arrays."""
    media = [part for part in parts if isinstance(part, Decoded)]
    shown = (part if isinstance(part, str) else Medium(part.kind, what, None, {}) for part in parts)
    chat, runner = Chat([Message("user", tuple(shown), what)]), bridge.runner
    try:
        text = marks.ANY.sub("", prompter.render(chat, add_generation_prompt=True))
    except UsageError as error:
        cause = f"its chat template does not write {what} as its processor expects"
        raise unbridgeable(name, cause, f"The attempt ended so: {error}", NotTakenError) from error
    bos = runner.processor.tokenizer.bos_token
    with trying(name, what, NotTakenError):
        theirs = runner.batch(
            [text], [media], **{"add_special_tokens": False} if bos and text.startswith(bos) else {}
        )
    with trying(name, what):
        layouts = dict(
            zip(media_of(chat.messages), bridge.lay_out_all(list(map(_shape, media))), strict=False)
        )
        ids = prompter.for_generation(chat, layouts).ids.tolist()
    if theirs["input_ids"][0].tolist() not in (ids, ids + prompter.renderer.tokenizer.suffix):
        black = [replace(own, values=np.zeros_like(own.values)) for own in media]
        if runner.expansions(media) != runner.expansions(black):
            raise unbridgeable(name, f"the tokens of {what} depend on its content, so no plan can count them")
        raise unbridgeable(name, "its processor also changes the text around the media")
    with trying(name, what):
        ours = runner.arrays(theirs["input_ids"][0], media)
    for key, array in theirs.items():
        if not np.array_equal(array, ours.get(key, ())):
            raise unbridgeable(name, f"its processor makes {key} from more than the ids and the media")
    return Trial(text, media, theirs)


def _shape(medium: Decoded) -> MediumShape:
    if medium.kind == "audio":
        return MediumShape((0, 0), samples=len(medium.values))
    _, height, width, _ = medium.values.shape
    return MediumShape((width, height), times=medium.times, duration=medium.duration, fps=medium.fps)
