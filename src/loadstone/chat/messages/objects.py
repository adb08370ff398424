"""The boxes and points of a conversation, and the tags in its text that stand for them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral, Real
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.conversation import Message, Objects, Region, media_of
from loadstone.chat.messages.row_values import describe_value, is_empty, parsed, without_nulls

NAME, BOX, ALL = "<ref-object>", "<bbox>", "<objects>"
TAG = re.compile(f"{NAME}|{BOX}|{ALL}")

_LISTS = ("ref", "bbox", "image_id", "bbox_type")
_PLAIN_KEYS = ("label", "box", "point", "image")


def with_objects(
    messages: Sequence[Message], given: Any, *, train: bool
) -> tuple[list[Message], list[Region]]:
    """The messages, each with what its tags stand for, and all the boxes and points that are `given`.

    Without `train`, the answer that would take the last of them may be missing.
    """
    if given is None:
        return list(messages), []
    given = parsed(given.tolist() if hasattr(given, "tolist") else given, '"objects"')
    tags = [[tag for text in texts_in(message) for tag in TAG.findall(text)] for message in messages]
    every = [tag for own in tags for tag in own]
    is_plain = not isinstance(given, Mapping) or without_nulls(given).keys().isdisjoint(("bbox", "ref"))
    names, regions = _read_plain(given) if is_plain else _read_lists(given, every)
    images = sum(medium.kind == "image" for medium in media_of(messages))
    if last := [region.image for region in regions if region.image >= images]:
        raise RowError(
            f'"objects" has a box in image {last[0]}, and the conversation has {images}. Count them from 0. '
            "A video takes no boxes."
        )
    if BOX in every and ALL in every:
        raise RowError(f"the text has both {BOX} and {ALL}, which would write a box twice. Use one of them.")
    for tag, items, what in ((NAME, names, "names"), (BOX, regions, "boxes")):
        # A rejected answer may point at nothing at all.
        may_be_left = not train or ALL in every or tag not in every or (is_plain and tag == NAME)
        if every.count(tag) > len(items) or (every.count(tag) < len(items) and not may_be_left):
            raise RowError(
                f'the text has {every.count(tag)} {tag} tags, and "objects" has {len(items)} {what}. '
                "Make the counts equal."
            )
    if ALL in every:
        _check_listing(names[every.count(NAME) :], regions)
    if is_plain and "" in names[: every.count(NAME)]:
        raise RowError(f'a {NAME} stands for an entry of "objects" that has no "label". Give it one.')
    next_name, next_region, filled = iter(names), iter(regions), []
    for message, own in zip(messages, tags, strict=True):
        if found := message.tool_calls and TAG.search(repr(message.tool_calls)):
            raise RowError(
                f"{message.where}: {found[0]} is not filled in a tool call. Write the numbers there."
            )
        taken = regions if ALL in own else islice(next_region, own.count(BOX))
        objects = Objects(tuple(islice(next_name, own.count(NAME))), tuple(taken))
        filled.append(replace(message, objects=objects) if own else message)
    return filled, regions


def _check_listing(unwritten: Sequence[str], regions: Sequence[Region]) -> None:
    if len({region.image for region in regions}) > 1:
        raise RowError(f"{ALL} cannot say which image each box is in. Write a {BOX} for each, with words.")
    if regions and not {*unwritten} <= {region.label for region in regions}:
        raise RowError(f'{ALL} cannot tell which "ref" names which of {len(regions)} boxes. Give one each.')


def has_tags_for(objects: Any, texts: Iterable[str]) -> bool:
    """Whether a row's `texts` have a place for its "objects". Even none can be listed.

    Raises where the objects are lost. Other datasets write <bbox> as text, but not ms-swift's other tag.
    """
    if objects is None:
        if any(NAME in text.replace(f"`{NAME}`", "") for text in texts):
            raise RowError(f'the text has {NAME}, and the row has no "objects". Add them, or fix the text.')
        return False
    tags = [tag for text in texts for tag in TAG.findall(text)]
    return ALL in tags or (bool(tags) and not is_empty(objects))


def texts_in(message: Message) -> list[str]:
    return [message.reasoning, *(part for part in message.parts if isinstance(part, str))]


def without_cut_tag(text: str, length: int) -> str:
    """The first characters of `text`, less a tag that they would end within."""
    return text[: next((t.start() for t in TAG.finditer(text) if t.start() < length < t.end()), length)]


def _read_plain(given: Any) -> tuple[list[str], list[Region]]:
    if not isinstance(given, Mapping | list):
        raise RowError(f'"objects" is {describe_value(given)}. Give a list of objects, or "ref" and "bbox".')
    if isinstance(given, Mapping):  # Hugging Face's Sequence feature stores one list for each key.
        columns = {key: _items(values, key) for key, values in without_nulls(given).items()}
        if len(set(map(len, columns.values()))) > 1:
            raise RowError('the lists in "objects" differ in length. Give each object every key.')
        given = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    regions = []
    for written in given:
        keys = without_nulls(written) if isinstance(written, Mapping) else {}
        kinds = [kind for kind in ("box", "point") if not is_empty(keys.get(kind))]
        if len(kinds) != 1:
            raise RowError(
                f'{describe_value(written)} in "objects" needs either "box": [left, top, right, bottom] or '
                '"point": [x, y].'
            )
        _refuse_other_keys(keys, _PLAIN_KEYS)
        numbers = _coordinates(keys[kinds[0]], (4 if kinds == ["box"] else 2,))
        if numbers != _ordered(numbers):
            raise RowError(
                f"the box {list(numbers)} ends before it starts. Give [left, top, right, bottom], not a "
                "width and a height."
            )
        regions.append(Region(_label(keys.get("label", "")), numbers, _image(keys.get("image", 0))))
    _refuse_fractions(regions)
    return [found.label for found in regions], regions


def _read_lists(given: Any, tags: Sequence[str]) -> tuple[list[str], list[Region]]:
    keys = without_nulls(given)
    _refuse_other_keys(keys, _LISTS)
    names, boxes, images = (_items(keys.get(key, []), key) for key in _LISTS[:3])
    unit = keys.get("bbox_type") or "real"
    if unit not in ("real", "norm1"):
        raise RowError(f'"bbox_type" is {describe_value(unit)}. Give "real" for pixels, or "norm1".')
    if len(images) > len(boxes):
        raise RowError(f'"objects" has {len(images)} of "image_id" for {len(boxes)} boxes. Give one each.')
    names = list(map(_label, names))
    labels = names if len(names) == len(boxes) else _latest_names(names, tags, len(boxes))
    # As in ms-swift, a box without an image_id is in the first image, and its corners come in any order.
    images, labels = [*images, *[0] * len(boxes)], [*labels, *[""] * len(boxes)]
    regions = [
        Region(label, _ordered(_coordinates(box, (2, 4))), _image(image), unit == "norm1")
        for box, image, label in zip(boxes, images, labels, strict=False)
    ]
    if not keys.get("bbox_type"):
        _refuse_fractions(regions)
    return names, regions


def _refuse_fractions(regions: Sequence[Region]) -> None:
    numbers = [number for region in regions for number in region.coordinates]
    if any(0 < number < 1 for number in numbers) and max(numbers) <= 1:
        raise RowError(
            'all of "objects" lie within the first pixel, so they seem to count from 0 to 1. Give pixels, '
            'or "ref" and "bbox" with "bbox_type": "norm1".'
        )


def _latest_names(names: Sequence[str], tags: Sequence[str], boxes: int) -> list[str]:
    """For each box, the name that the text has given last. One without a tag gets the only name."""
    following, latest, labels = iter(names), "", []
    for tag in tags:
        if tag == NAME:
            latest = next(following, "")
        elif tag == BOX:
            labels.append(latest)
    return labels + (list(names[:1]) * boxes if len(names) == 1 else [])


def _refuse_other_keys(keys: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in keys:
        if key not in known and not is_empty(keys[key]):
            raise RowError(
                f'"objects" has {describe_value(key)}, and takes only {", ".join(known)}. Remove it.'
            )


def _items(value: Any, name: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise RowError(f'{describe_value(name)} in "objects" is {describe_value(value)}. Give a list.')
    return list(value)


def _coordinates(value: Any, counts: tuple[int, ...]) -> tuple[float, ...]:
    numbers = value.tolist() if hasattr(value, "tolist") else value
    if not (
        isinstance(numbers, list | tuple)
        and len(numbers) in counts
        and all(_is_coordinate(n) for n in numbers)
    ):
        raise RowError(
            f'{describe_value(value)} in "objects" is not {" or ".join(map(str, counts))} numbers.'
        )
    return tuple(map(float, numbers))


def _is_coordinate(value: Any) -> bool:
    """NaN fails the comparison."""
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(abs(value) < 2**53)


def _ordered(numbers: tuple[float, ...]) -> tuple[float, ...]:
    xs, ys = sorted(numbers[::2]), sorted(numbers[1::2])
    return tuple(number for corner in zip(xs, ys, strict=True) for number in corner)


def _label(value: Any) -> str:
    if not isinstance(value, str):
        raise RowError(f'the name {describe_value(value)} in "objects" is not text. Put it in quotes.')
    return value


def _image(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise RowError(f'{describe_value(value)} in "objects" is not the number of an image. Count from 0.')
    return int(value)
