"""The arrays of a sample or a batch, and each medium's share of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loadstone.chat.families.layout import ResizedShape
from loadstone.chat.families.outputs import Concatenate, Placement, Shape, zero_around
from loadstone.chat.families.protocol import Family, Sample
from loadstone.chat.modalities import IMAGE
from loadstone.media.arrangement import Arrangement
from loadstone.media.pixels import empty_pixels
from loadstone.tensors.frameworks import Array

Targets = list[Array]
"""Where one medium's pixels go: one array, or with pictures of several sizes, one a size in each frame."""


def arrangement_of(family: Family, medium: ResizedShape, dtype: np.dtype[Any]) -> Arrangement:
    """As uint8, an array that holds only stills has each once. Finishing it repeats them."""
    own = family.input_of(medium.modality)
    once = (
        dtype == np.uint8 and medium.modality is IMAGE and not (family.video and family.video.key == own.key)
    )
    return replace(own.arrangement, temporal=1) if once else own.arrangement


def allocate_pixels(
    family: Family, samples: Sequence[Sequence[ResizedShape]], dtype: np.dtype[Any], *, as_batch: bool
) -> tuple[Sample, list[Targets]]:
    """The pixel arrays of one sample or of a batch, still to be written, and each medium's part in order."""
    arrays: Sample = {}
    targets: dict[tuple[int, int], Targets] = {}
    for key, join in {vision.key: vision.join for vision in family.inputs}.items():
        # Pictures join into a medium, media into a sample, and samples into the batch.
        media = [
            {
                at: _place_pictures(family, medium, dtype)
                for at, medium in enumerate(own)
                if medium.tiles and family.input_of(medium.modality).key == key
            }
            for own in samples
        ]
        placed = {
            row: join.within_sample.place([shape for shape, *_ in own.values()])
            for row, own in enumerate(media)
            if own
        }
        if not placed:
            continue
        rule = join if as_batch else Concatenate()
        shape, places = rule.place([placed[row][0] if row in placed else None for row in range(len(samples))])
        whole = arrays[key] = empty_pixels(shape, dtype)
        is_padded = sum(size for own in media for *_, size in own.values()) < whole.size
        parts = [(whole, places)]
        for (row, (_, in_sample)), in_batch in zip(placed.items(), places, strict=True):
            parts.append((whole[in_batch], in_sample))
            for (at, (_, pictures, _)), index in zip(media[row].items(), in_sample, strict=True):
                parts.append((whole[in_batch][index], pictures))
                targets[row, at] = [whole[in_batch][index][picture] for picture in pictures]
        for part, indices in parts if is_padded else ():
            zero_around(part, indices)
    return arrays, [targets.get((row, at), []) for row, own in enumerate(samples) for at in range(len(own))]


def _place_pictures(
    family: Family, medium: ResizedShape, dtype: np.dtype[Any]
) -> tuple[Shape, list[Any], int]:
    """A medium's shape, the index of each of its targets, and how many values those hold."""
    arrangement, least = arrangement_of(family, medium, dtype), family.input_of(medium.modality).pad_to
    if len(medium.tiles) == 1:
        shapes = [arrangement.shape(medium.frames * medium.tiles[0].number, medium.tiles[0].size)]
    else:
        shapes = [arrangement.shape(*tiles) for tiles in medium.tiles] * medium.frames
    shape, indices = Concatenate(arrangement.picture_axis, pad=True).place(shapes)
    return (*map(max, shape, least), *shape[len(least) :]), indices, sum(map(math.prod, shapes))


def media_fields(family: Family, media: Sequence[ResizedShape]) -> Sample:
    """The arrays of a sample that follow from the shapes of its media."""
    if not media and not family.sample_fields(media):
        return {}
    rows: dict[str, list[Array]] = {}
    outputs, fields = family.all_outputs, {}
    for medium in (medium for medium in media if medium.tiles):
        for key, value in family.medium_fields(medium).items():
            rows.setdefault(key, []).append(np.asarray(value, outputs[key].dtype))
    for key, arrays in rows.items():
        join = outputs[key].join
        fields[key] = (join.within_sample if isinstance(join, Placement) else Concatenate())(arrays)
    return fields | {
        key: np.asarray(value, outputs[key].dtype) for key, value in family.sample_fields(media).items()
    }
