"""What makes a valid row suspect. Each rule is one entry of `RULES`."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from loadstone.chat.messages.conversation import Message
from loadstone.chat.plan import MediumPlan, Plan
from loadstone.chat.processor import Processor
from loadstone.chat.resized import Pictures
from loadstone.errors import LoadstoneError
from loadstone.media.audio import stored_samples
from loadstone.media.images import ImageInfo, decode_image
from loadstone.media.sources import EncodedMedia
from loadstone.tensors.frameworks import Array

_TINY_SIDE = 32
_HEAVY_SHRINKING = 4
_BLANK_LEVELS = 4
"""Lossy formats leave a few levels of noise on one colour."""
_BLANK_BYTES, _BLANK_BYTES_A_PIXEL = 700, 0.03
"""A JPEG of one colour takes at most this. Photos take several times more."""
_SILENT = 0.001
"""60 dB below full scale."""
_FULL_SCALE, _CLIPPED_SHARE = 0.99, 0.005

_MEDIUM = r"(?:image|picture|photo|photograph|screenshot|video)s?"
_NOUNS = ("image", "picture", "photo", "screenshot", "video", "图", "视频")
_SPEAKS_OF_MEDIUM = re.compile(
    rf"\b(?:(?:this|these|attached|above|following|provided|uploaded) {_MEDIUM}"
    rf"|(?:in|from|at|describe|caption|does) the {_MEDIUM})\b(?! (?:of|game|format|file|url|link)s?\b)"
    "|这张图|这幅图|图片中|图中|视频中",
    re.IGNORECASE,
)
_DANGLING = re.compile(r"(?:[,(]|\b(?:a|an|the|and|or|but|because|which|whose|of|into|than))\Z")
_PROSE_LEFT_OPEN = re.compile(r"(?:\A|\n)[A-Z][^\n]{20,}[a-z][.!?] [A-Z][^\n.!?]* [a-z]+\Z")
_WORDS_IN_A_SENTENCE = 5


@dataclass
class PlannedRow:
    """One sample of a row, as the rules see it."""

    processor: Processor
    turns: list[Message]
    plan: Plan
    pictures: Sequence[Pictures] | None
    """For each medium, if they were decoded."""

    def __post_init__(self) -> None:
        learned = self.turns if self.plan.labels is not None else []
        self.answers = [
            (turn, "".join(turn.texts)) for turn in learned if turn.role == "assistant" and turn.learn
        ]

    @cached_property
    def levels(self) -> list[tuple[MediumPlan, float, float]]:
        """Each medium whose sound is at hand, its peak, and the share of its samples at full scale."""
        found = []
        for at, medium in enumerate(self.plan.media):
            if (sound := medium._sound) is None:
                continue
            samples, is_mixed = stored_samples(sound), False
            if samples is None and self.pictures:
                samples, is_mixed = self.pictures[at][-1], sound.channels > 1
            if samples is not None:
                peak, share = _level(samples)
                # Mixing channels raises the level, so the mix cannot show what was clipped.
                found.append((medium, peak, 0 if is_mixed else share))
        return found


def _level(samples: Array) -> tuple[float, float]:
    """The peak, where 1 is full scale, and the share of the samples that are cut off there."""
    if samples.dtype.kind == "u":  # 8-bit WAV
        samples = (samples ^ 0x80).view(np.int8)
    scale = np.iinfo(samples.dtype).max if samples.dtype.kind == "i" else 1
    high, low = samples.max(), samples.min()
    peak = max(float(high), -float(low)) / scale
    if peak < _FULL_SCALE:
        return peak, 0
    # A loud wave touches its peak, and a clipped one stays there.
    at_peak = (samples == high) | (samples == low)
    return peak, np.count_nonzero(at_peak[2:] & (samples[2:] == samples[:-2])) / samples.size


def _size(medium: MediumPlan) -> str:
    return f"the {medium.kind} at {medium.where} is {medium.source_size[0]}x{medium.source_size[1]}"


def _empty_answers(row: PlannedRow) -> Iterator[str]:
    for turn, text in row.answers:
        if not (text.rpartition("</think>")[2].strip() or turn.media or turn.tool_calls):
            yield "an answer has no text"


def _cut_answers(row: PlannedRow) -> Iterator[str]:
    if row.plan.cut_tokens and row.answers:
        yield f"max_length cuts off its last {row.plan.cut_tokens:,} tokens"
    for _, whole in row.answers:
        text = whole.rstrip()
        end = text[-400:]
        is_open = text.count("```") % 2 or text.count("<think>") > text.count("</think>")
        may_stop_early = not end.endswith((".", "?", "!")) and end.count(" ") >= _WORDS_IN_A_SENTENCE - 1
        if is_open or (may_stop_early and (_DANGLING.search(end[-12:]) or _PROSE_LEFT_OPEN.search(end))):
            yield f"an answer ends with {text[-40:]!r}"


def _spelled_tokens(row: PlannedRow) -> Iterator[str]:
    text = "\0".join(
        [part for turn in row.turns for part in (*turn.parts, turn.reasoning) if isinstance(part, str)]
    )
    if tokens := row.processor.spelled_tokens(text):
        yield f"its text has {', '.join(list(dict.fromkeys(tokens))[:5])}"


def _missing_media(row: PlannedRow) -> Iterator[str]:
    for turn in () if row.plan.media else row.turns:
        text = "\n".join(turn.texts) if turn.role == "user" else ""
        # The pattern takes ten times as long as a search for its nouns.
        if any(map(text.lower().__contains__, _NOUNS)) and (found := _SPEAKS_OF_MEDIUM.search(text)):
            yield f"the question says {found[0]!r}, and the row has no image or video"


def _answered_prompts(row: PlannedRow) -> Iterator[str]:
    if row.plan.labels is None and row.turns[-1].role == "assistant" and any(row.turns[-1].parts):
        yield "the model would continue the answer"


def _tiny_media(row: PlannedRow) -> Iterator[str]:
    return (_size(medium) for medium in row.plan.media if 0 < min(medium.source_size) < _TINY_SIDE)


def _shrunk_images(row: PlannedRow) -> Iterator[str]:
    for medium in row.plan.media:
        # Without a crop, the sizes alone tell, and mapping a box would cost a tenth of a row's time.
        if (
            medium.kind == "image"
            and math.prod(medium.source_size) > math.prod(medium.size) * _HEAVY_SHRINKING
        ):
            left, top, right, bottom = medium.to_resized((0, 0, 1, 1))
            if min(right - left, bottom - top) * _HEAVY_SHRINKING < 1:
                yield f"{_size(medium)}, and the model sees {medium.size[0]}x{medium.size[1]}"


def _stray_boxes(row: PlannedRow) -> Iterator[str]:
    for medium in row.plan.media:
        for label, coordinates in medium.boxes:
            seen = medium.to_resized(coordinates).reshape(-1, 2)
            if not _lies_within(np.reshape(coordinates, (-1, 2)), medium.source_size):
                yield f"{label!r} is at {list(coordinates)}, and {_size(medium)}"
            elif not _lies_within(seen, medium.size):
                yield f"{label!r} is at {list(coordinates)}, partly in what the model's crop takes away"


def _lies_within(points: Array, size: tuple[int, int]) -> bool:
    """Labelling tools round, so one pixel too far is no fault."""
    return bool((points >= -1).all() and (points <= np.add(size, 1)).all())


def _is_blank(pixels: Array) -> bool:
    # A sparse look settles it for nearly every picture.
    looks = (pixels[..., ::16, ::16, :], pixels)
    return all(np.ptp(look[..., channel]) <= _BLANK_LEVELS for look in looks for channel in range(3))


def _is_blank_file(image: ImageInfo) -> bool:
    """Only a file that is small enough to be blank is decoded."""
    content = image.content
    with suppress(LoadstoneError, OSError):
        if isinstance(content, EncodedMedia):
            status = os.stat(content.path) if content.path else None
            size = status.st_size if status else len(content.data or b"")
            if size <= _BLANK_BYTES + _BLANK_BYTES_A_PIXEL * image.width * image.height:
                return _decodes_blank(image, status and status.st_mtime_ns, None if status else content)
    return False


@lru_cache(maxsize=256)
def _decodes_blank(image: ImageInfo, *_version: object) -> bool:
    return _is_blank(decode_image(image, at_least=(256, 256)))


def _blank_media(row: PlannedRow) -> Iterator[str]:
    for at, medium in enumerate(row.plan.media):
        is_blank = isinstance(medium._source, ImageInfo) and _is_blank_file(medium._source)
        pictures = [own for own in row.pictures[at] if own.ndim > 1] if row.pictures else []
        if is_blank or (pictures and all(map(_is_blank, pictures))):
            yield f"the {medium.kind} at {medium.where} has only one colour"


def _silent_sounds(row: PlannedRow) -> Iterator[str]:
    return (
        f"the {medium.kind} at {medium.where} is silent" for medium, peak, _ in row.levels if peak < _SILENT
    )


def _clipped_sounds(row: PlannedRow) -> Iterator[str]:
    for medium, _, share in row.levels:
        if share >= _CLIPPED_SHARE:
            yield f"the {medium.kind} at {medium.where} has {share:.1%} of its samples at full scale"


@dataclass(frozen=True)
class Rule:
    cause: str
    advice: str
    find: Callable[[PlannedRow], Iterator[str]]
    """Yields what it has found. Only the first is reported."""
    needs_media: bool = False


RULES = (
    Rule("empty answer", "The model would learn to say nothing. Fix or remove these rows.", _empty_answers),
    Rule(
        "cut answer",
        "The model would learn to stop early. Fix these rows, or raise max_length.",
        _cut_answers,
    ),
    Rule(
        "special token as text",
        "It is spelled out, and is not that token. If the token is meant, list it in control_tokens.",
        _spelled_tokens,
    ),
    Rule("missing image", "The model would learn to make things up. Add the medium.", _missing_media),
    Rule("answer in the prompt", 'To hold it back as the reference, pass task="prompt".', _answered_prompts),
    Rule(
        "box outside its image",
        "Its numbers may be in another unit, or for another size of the image.",
        _stray_boxes,
        needs_media=True,
    ),
    Rule(
        "tiny image",
        "It may be a thumbnail or a placeholder. Look at the file.",
        _tiny_media,
        needs_media=True,
    ),
    Rule(
        "blank image",
        "It may be a failed download or render. Look at the file.",
        _blank_media,
        needs_media=True,
    ),
    Rule(
        "heavy downscaling",
        f"A side shrinks more than {_HEAVY_SHRINKING} times, so small print is lost. Raise max_pixels.",
        _shrunk_images,
        needs_media=True,
    ),
    Rule(
        "silent recording",
        "It may be a failed recording. Listen to the file.",
        _silent_sounds,
        needs_media=True,
    ),
    Rule(
        "clipped recording", "It was recorded too loud, and is distorted.", _clipped_sounds, needs_media=True
    ),
)
TEXT_RULES = tuple(rule for rule in RULES if not rule.needs_media)
