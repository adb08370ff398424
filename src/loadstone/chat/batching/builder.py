"""Decode the media of a plan, and write them into a sample: at once, or by way of uint8 pictures."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np

from loadstone.chat.batching.arrays import Targets, allocate_pixels, arrangement_of, media_fields
from loadstone.chat.errors import locate
from loadstone.chat.families.layout import ResizedShape
from loadstone.chat.families.protocol import ConvertingFamily, Family, Sample, TokenIds
from loadstone.chat.families.settings import HALVES
from loadstone.chat.plan import MediumPlan, Plan, Probed, SampledVideo
from loadstone.chat.resized import Pictures, Resized, describe_media, read_media, sound_bytes
from loadstone.errors import FormatError, LoadstoneError
from loadstone.media.arrangement import RGB
from loadstone.media.audio import Recording, as_float, decode_audio
from loadstone.media.images import ImageInfo, decode_image
from loadstone.media.pixels import write_views
from loadstone.media.steps import View, needed_size
from loadstone.tensors.frameworks import Array


@dataclass(frozen=True)
class SampleBuilder:
    family: Family
    token_ids: TokenIds
    dtype: np.dtype[Any]
    fast_jpeg: bool
    threads: int

    def build(self, plan: Plan) -> Sample:
        if isinstance(self.family, ConvertingFamily):
            return self.finish(self.resize(plan))
        if not plan.media:
            return _tokens(plan) | self._fields(plan.input_ids, ())
        shapes = [medium._shape for medium in plan.media]
        pixels, targets = allocate_pixels(self.family, [shapes], self.dtype, as_batch=False)
        for medium, own in zip(plan.media, targets, strict=True):
            if own:
                self._fill(medium, own)
        sounds = [_decode_sound(medium) for medium in plan.media if medium._shape.samples]
        return _tokens(plan) | self._fields(plan.input_ids, shapes) | pixels | self._heard(sounds)

    def resize(self, plan: Plan) -> Resized:
        pictures: Pictures = []
        for medium in plan.media:
            pictures += self._resize(medium) if medium._shape.tiles else []
            pictures += [sound_bytes(_decode_sound(medium))] if medium._shape.samples else []
        return Resized(
            plan.input_ids, plan.labels, tuple(pictures), describe_media([m._shape for m in plan.media])
        )

    def finish(self, resized: Resized) -> Sample:
        [sample], pixels = self.finish_together([resized], as_batch=False)
        return sample | pixels

    def finish_together(self, items: Sequence[Resized], *, as_batch: bool) -> tuple[list[Sample], Sample]:
        """The samples, and pixel arrays that are joined already, which the samples then lack."""
        shapes, pictures = zip(*map(read_media, items), strict=True)
        family, rows = self.family, list(map(_tokens, items))
        if isinstance(family, ConvertingFamily):
            both = zip(rows, shapes, pictures, strict=True)
            return [
                row | family.convert(row["input_ids"], own, cut, self.dtype) for row, own, cut in both
            ], {}
        try:
            pixels, targets = allocate_pixels(family, shapes, self.dtype, as_batch=as_batch)
        except ValueError as error:
            if len(items) == 1:
                raise FormatError(f"The resized sample is not one of this processor ({error}).") from error
            # One by one, so that the error tells a foreign sample from samples that do not join.
            return list(map(self.finish, items)), {}
        for shape, own, target in zip(chain(*shapes), chain(*pictures), targets, strict=True):
            if target:
                self._write_pictures(shape, own[: len(shape.tiles)], target)
        for row, media, decoded in zip(rows, shapes, pictures, strict=True):
            sounds = [own[-1] for shape, own in zip(media, decoded, strict=True) if shape.samples]
            row |= self._fields(row["input_ids"], media) | self._heard(sounds)
        return rows, pixels

    def _heard(self, sounds: Sequence[Array]) -> Sample:
        if sounds and not self.family.audio:
            raise FormatError("The resized sample is not one of this processor, which takes no audio.")
        return self.family.audio_fields(list(map(as_float, sounds))) if sounds else {}

    def _fields(self, input_ids: Array, shapes: Sequence[ResizedShape]) -> Sample:
        return token_fields(self.family, input_ids, self.token_ids) | media_fields(self.family, shapes)

    def _fill(self, medium: MediumPlan, targets: Targets) -> None:
        """From the source to the model's layout, in one pass wherever the whole source is at hand."""
        source, shape, views = medium._source, medium._shape, medium._layout.views
        if isinstance(source, SampledVideo) and not (source.in_memory and len(shape.sizes) == shape.frames):
            self._write_pictures(shape, self._resize(medium), targets)
            return
        with _located(medium):
            if isinstance(source, SampledVideo):
                frames = source.video.decode(source.indices, lambda _, frame: frame)
            else:
                frames = [self._decode(source, views)]
            axis = self.family.input_of(shape.modality).arrangement.picture_axis
            self._write(shape, _repeated(frames, shape.copies), views, _by_view(medium, targets, axis))

    def _write_pictures(self, shape: ResizedShape, pictures: Pictures, targets: Targets) -> None:
        frames = [
            [
                list(own[at * t.number : (at + 1) * t.number])
                for t, own in zip(shape.tiles, pictures, strict=True)
            ]
            for at in range(shape.taken)
        ]
        parts = list(chain.from_iterable(_repeated(frames, shape.copies)))
        for part, target in zip(parts if len(targets) > 1 else [list(chain(*parts))], targets, strict=True):
            self._write(shape, part, [View(())], [target])

    def _write(
        self, shape: ResizedShape, frames: Sequence[Array], views: Sequence[View], outs: Targets
    ) -> None:
        arrangement = arrangement_of(self.family, shape, self.dtype)
        normalization = self.family.input_of(shape.modality).normalization
        write_views(frames, views, outs, arrangement, normalization, threads=self.threads)

    def _resize(self, medium: MediumPlan) -> Pictures:
        """Each frame is shrunk as it arrives, so that memory follows the output."""
        source, shape, views = medium._source, medium._shape, medium._layout.views
        pictures = [
            np.empty((shape.taken, n, height, width, 3), np.uint8) for n, (width, height) in shape.tiles
        ]

        def shrink(frame: Array, at: int, threads: int = 1) -> None:
            outs = _by_view(medium, [own[at] for own in pictures], 0)
            write_views([frame], views, outs, RGB, HALVES, threads=threads)  # uint8 is not normalised

        with _located(medium):
            if isinstance(source, SampledVideo):
                place = {index: at for at, index in enumerate(source.indices)}
                source.video.decode(
                    source.indices, lambda index, frame: shrink(frame, place[index]), threads=self.threads
                )
                for at, index in enumerate(source.indices):
                    for own in pictures if at != place[index] else ():
                        own[at] = own[place[index]]
            else:
                shrink(self._decode(source, views), 0, self.threads)
        return [own.reshape(-1, *own.shape[2:]) for own in pictures]

    def _decode(self, image: Probed, views: Sequence[View]) -> Array:
        needed = [needed_size(view.steps) if self.fast_jpeg else None for view in views]
        sizes = [size for size in needed if size]
        least = (max(w for w, _ in sizes), max(h for _, h in sizes)) if len(sizes) == len(needed) else None
        return decode_image(cast(ImageInfo, image), at_least=least)


def token_fields(family: Family, input_ids: Array, token_ids: TokenIds) -> Sample:
    fields = family.token_fields(input_ids, token_ids)
    return {key: np.asarray(value, family.outputs[key].dtype) for key, value in fields.items()}


def _decode_sound(medium: MediumPlan) -> Array:
    with _located(medium):
        return decode_audio(cast(Recording, medium._sound))


def _tokens(source: Plan | Resized) -> Sample:
    sample = {"input_ids": np.array(source.input_ids, np.int64)}
    if source.labels is not None:
        sample["labels"] = np.array(source.labels, np.int64)
    return sample


def _repeated(items: Sequence[Any], copies: int) -> list[Any]:
    return [item for item in items for _ in range(copies)]


def _by_view(medium: MediumPlan, targets: Targets, axis: int) -> Targets:
    """Divide the target of each size among the views that have that size."""
    views = medium._layout.views
    if len(views) == len(targets):
        return targets
    counts, outs = iter([view.pictures(medium.source_size)[0] for view in views]), []
    for tiles, target in zip(medium._shape.tiles, targets, strict=True):
        ends = []
        for end in accumulate(counts):
            if end == tiles.number:
                break
            ends.append(end * target.shape[axis] // tiles.number)
        outs += np.split(target, ends, axis)
    return outs


@contextmanager
def _located(medium: MediumPlan) -> Iterator[None]:
    try:
        yield
    except LoadstoneError as error:
        locate(error, medium.where)
        raise
