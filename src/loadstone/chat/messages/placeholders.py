"""Put the media from a row's columns at their places in its turns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

from loadstone.chat.errors import PlaceholderError
from loadstone.chat.families import all_spellings
from loadstone.chat.messages.conversation import Message, Part, media_of
from loadstone.chat.messages.row_values import same
from loadstone.chat.modalities import MODALITIES, Kind, Medium, kind_named

Pattern = re.Pattern[str]


def _unquoted(*patterns: str) -> Pattern:
    """In quotes, a placeholder is something that the text speaks of."""
    return re.compile(rf"(?=[<(\[])(?:(?<![`'\"])|(?!\S{{1,80}}?[>\]][`'\"]))(?:{'|'.join(patterns)})")


class _Tags(NamedTuple):
    """The ways to mark the place of one kind of medium. The first four are tried in this order."""

    of_models: Pattern
    """As the scripts and templates of each model write it, with the tokens around it."""
    plain: Pattern
    numbered: Pattern
    """These stand for a medium, or refer to one that has its place already."""
    any_case: Pattern
    lost: Pattern
    """Where dataset writers put a medium. Nobody who writes about the tag opens or ends a turn like this."""


@cache
def _tags(kind: str) -> _Tags:
    start, end = r"(?=(?![ \t,.:;?])|[ \t]+[A-Z\r\n<])", r"(?<=[\n.?!\u3002\uff1f\uff01]) ?"
    after_a_tag = r"|(?<=[\n>])<audio>(?![ ,.])" if kind == "audio" else ""
    return _Tags(
        _unquoted(*all_spellings().tags[MODALITIES[kind]]),
        re.compile(f"<{kind}>"),
        _unquoted(rf"<{kind}[ _-]?\d{{1,4}}>"),
        _unquoted(f"(?i:<{kind} ?/?>)"),
        re.compile(rf"\A\s*<{kind}>{start}|{end}<{kind}>(?=\s*\Z){after_a_tag}"),
    )


@cache
def _inline_paths() -> list[Pattern]:
    """Each has a medium's path as its one group."""
    named = [rf"<{name}>([^<>\n]+\.(?i:{each.suffixes}))</{name}>" for name, each in MODALITIES.items()]
    return [*map(re.compile, all_spellings().inline_paths), *map(_unquoted, named)]


@cache
def _leftover() -> Pattern:
    return _unquoted(*all_spellings().marks)


_INLINE_IMAGE = re.compile(r"<img>[^<>\n]+\.(?:jpe?g|png|webp|bmp|gif|tiff?)</img>", re.IGNORECASE)
_TAG_NUMBER = re.compile(r"\d+(?=\|?>\Z)")
_RUN = re.compile(r"(<[^<>]+>)\1*")
_BRACKETED = re.compile(r"\[[A-Z_]+\]")
_SPEAKERS = (("user",), ("user", "system", "tool"))


def may_have_tag(part: Part) -> bool:
    return isinstance(part, str) and ("<" in part or ("[" in part and bool(_BRACKETED.search(part))))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _tags_in(messages: Sequence[Message], tag: Pattern) -> list[str]:
    return [found for message in messages for text in message.texts for found in tag.findall(text)]


def _fill_slots(messages: Sequence[Message], slots: list[Medium], media: list[Medium]) -> None:
    kind = slots[0].kind
    if len(slots) != len(media):
        raise PlaceholderError(
            f"the row has {_count(len(media), kind)} and {_count(len(slots), f'{kind} part')} "
            "with no source. Make the counts equal."
        )
    indices: list[Any] = [slot.options.get("index") for slot in slots]
    if all(index is None for index in indices) or len(slots) == 1:
        indices = list(range(len(media)))
    elif not (all(type(index) is int for index in indices) and sorted(indices) == list(range(len(media)))):
        raise PlaceholderError(
            f'the row has {_count(len(media), kind)}, and its parts have the "index" values {indices}. '
            "Number them from 0, each once."
        )
    filled: dict[Part, Part] = {}
    for slot, index in zip(slots, indices, strict=True):
        own = {key: value for key, value in slot.options.items() if key != "index"}
        filled[slot] = replace(media[index], options={**own, **media[index].options})
    for message in messages:
        message.parts = tuple(
            part if isinstance(part, str) else filled.get(part, part) for part in message.parts
        )


def _split(text: str, tag: Pattern, media: Iterator[Medium]) -> Iterator[Part]:
    """Replace each tag by the next medium. The one line break that sets a tag apart goes with it."""
    done = 0
    for found in tag.finditer(text):
        before = text[done : found.start()]
        done = found.end() + next(
            (len(end) for end in ("\n", "\r\n") if text.startswith(end, found.end())), 0
        )
        if done == len(text):
            before = before.removesuffix("\r\n" if before.endswith("\r\n") else "\n")
        if before:
            yield before
        yield next(media)
    if done < len(text):
        yield text[done:]


def _replace_tags(messages: Sequence[Message], tag: Pattern, media: list[Medium]) -> None:
    queue = iter(media)
    for message in messages:
        if any(map(tag.search, message.texts)):
            message.set_parts(
                [new for p in message.parts for new in (_split(p, tag, queue) if isinstance(p, str) else [p])]
            )


def _matched(found: list[str], tag: Pattern, media: list[Medium]) -> tuple[Pattern, list[Medium]] | None:
    """The pattern to replace and the medium for each match, or None. A tag may hold its medium's number."""
    if len(found) < len(media):
        # A run of one token is one medium's place, unless there are as many media as tokens.
        runs = [run for run in map(_RUN.fullmatch, found) if run]
        if len(runs) == len(found) and sum(len(run[0]) // len(run[1]) for run in runs) == len(media):
            return _unquoted(*{re.escape(run[1]) for run in runs}), media
    numbers = [int(own[0]) for each in found if (own := _TAG_NUMBER.search(each))] or list(range(len(found)))
    first = min(numbers, default=0)
    if len(found) != len(media) or sorted(numbers) != list(range(first, first + len(media))):
        return None
    return tag, [media[number - first] for number in numbers]


def _place_at_tags(messages: Sequence[Message], media: list[Medium], tags: list[Pattern]) -> bool:
    """Whether the prompts have tags for the media. Beside those, tags in answers are text."""
    prompts = [message for message in messages if message.role != "assistant"]
    tag = next((tag for tag in tags if _tags_in(prompts, tag)), None)
    if tag is None:
        answers = [message for message in messages if message.role == "assistant"]
        if found := next(filter(None, (_tags_in(answers, tag) for tag in tags if tag not in _plain())), None):
            raise PlaceholderError(
                f"the row has {_count(len(media), media[0].kind)}, and its only placeholder {found[0]:.60} "
                "is in an answer, where a medium cannot be learned. Put a placeholder in the question."
            )
        return False
    for roles in _SPEAKERS:
        spoken = [message for message in prompts if message.role in roles]
        if matched := _matched(_tags_in(spoken, tag), tag, media):
            _replace_tags(spoken, *matched)
            return True
    raise _mismatch(media[0].kind, len(media), _tags_in(prompts, tag))


def _plain() -> list[Pattern]:
    """These also match in quotes, where an answer only speaks of the tag."""
    return [_tags(kind).plain for kind in MODALITIES]


def _mismatch(kind: str, media: int, tags: list[str]) -> PlaceholderError:
    placeholders = _count(len(tags), f"{tags[0].strip() if tags else f'<{kind}>':.60} placeholder")
    return PlaceholderError(
        f"the row has {_count(media, kind)} and {placeholders} outside its answers. "
        f"Make the counts equal, or write the turn as typed parts, in which <{kind}> stays text."
    )


def _move_to_tags(message: Message, kind: str) -> None:
    """XTuner's turns, and those converted from LLaVA's, have a medium as a part and also a tag for it."""
    media = [medium for medium in message.media if medium.kind == kind]
    for tag in (_tags(kind).of_models, _tags(kind).lost) if media else ():
        found = _tags_in([message], tag)
        if found and tag is _tags(kind).lost:
            found = _tags_in([message], tag := _tags(kind).plain)
        if found and (matched := _matched(found, tag, media)):
            message.set_parts([part for part in message.parts if part not in media])
            _replace_tags([message], *matched)
            return
        if found:
            raise _mismatch(kind, len(media), found)


def _read_inline_paths(message: Message) -> None:
    for pattern in _inline_paths():
        if paths := [path.strip() for path in _tags_in([message], pattern)]:
            media = [Medium(cast(Kind, kind_named(path) or "image"), "", path, {}) for path in paths]
            _replace_tags([message], pattern, media)


def _refuse_leftovers(message: Message, row_media: list[Medium]) -> None:
    is_question = message.role == "user" and (message.is_string or not row_media)
    for text in message.texts:
        if not row_media and (found := _INLINE_IMAGE.search(text)):
            raise PlaceholderError(
                f"the text names an image, as {found[0]:.80}. "
                'Write <image> there, and the path under "images".'
            )
        for kind in MODALITIES:
            # A video's sound is often dropped from a set, and its tag left behind.
            is_open = is_question or (kind == "audio" and message.role == "user")
            if is_open and _tags(kind).lost.search(text) and all(each.kind != kind for each in row_media):
                raise _mismatch(kind, 0, _tags(kind).plain.findall(text))
        tags = [_leftover(), *(_tags(kind).of_models for kind in MODALITIES)]
        tags += [] if row_media else [_tags(kind).numbered for kind in MODALITIES]
        if found := next(filter(None, (tag.search(text) for tag in reversed(tags))), None):
            raise PlaceholderError(
                f"the text has the placeholder {found[0].strip():.60}, and the row has no medium for it. "
                "Add the medium, or put the placeholder in `backticks` if it is meant as text."
            )


def has_tags(messages: Sequence[Message], kind: str) -> bool:
    return bool(_tags_in([message for message in messages if message.role != "assistant"], _tags(kind).plain))


def place_media(messages: Sequence[Message], given: Mapping[str, list[Medium]]) -> None:
    """Change `messages` in place. Media that nothing points to open the first user turn."""
    present = media_of(messages)
    for kind in MODALITIES if given or present else ():
        media, parts = given.get(kind, []), [medium for medium in present if medium.kind == kind]
        if slots := [part for part in parts if part.source is None]:
            _fill_slots(messages, slots, media)
            continue
        if not media or same([part.source for part in parts], [part.source for part in media]):
            continue
        # LLaVA's video sets mark a video with <image>.
        kinds = ["video", "image"] if kind == "video" and not given.get("image") else [kind]
        if _place_at_tags(messages, media, [tag for each in kinds for tag in _tags(each)[:4]]):
            continue
        first = next((message for message in messages if message.role == "user"), None)
        if parts or first is None or (kind != "audio" and given.get("image") and given.get("video")):
            raise _mismatch(kind, len(media), [])
        # A sound follows the pictures that it goes with.
        ends = [at for at, part in enumerate(first.parts, 1) if kind == "audio" and not isinstance(part, str)]
        start = max(ends, default=0)
        first.set_parts([*first.parts[:start], *media, *filter(None, first.parts[start:])])


def settle_tags(messages: Sequence[Message]) -> None:
    """Once the columns' media are placed, give each remaining placeholder its medium or refuse the row."""
    tagged = [
        message
        for message in messages
        if message.role != "assistant" and any(map(may_have_tag, message.texts))
    ]
    for message in tagged:
        _read_inline_paths(message)
        for kind in MODALITIES:
            _move_to_tags(message, kind)
    for message in tagged:
        _refuse_leftovers(message, media_of(messages))
