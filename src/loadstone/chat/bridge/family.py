"""The family that asks a transformers processor for its values."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loadstone.chat.bridge.join_rules import without_batch_axis
from loadstone.chat.bridge.runner import Decoded, Runner, runs_of, summary
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, ResizedShape, Sampling
from loadstone.chat.families.outputs import PerToken
from loadstone.chat.families.protocol import ConvertingFamily, Sample, TokenIds
from loadstone.chat.modalities import AUDIO, VIDEO
from loadstone.chat.text.renderer import remembered
from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.media.audio import as_float
from loadstone.media.steps import Resize, Size, View, size_after
from loadstone.tensors.frameworks import Array


@dataclass(frozen=True, kw_only=True)
class Bridge(ConvertingFamily):
    runner: Runner
    model_settings: Mapping[str, Any]
    converts_text: bool = False
    """Whether a sample without media has arrays beside its ids."""
    video_refusal: str = ""
    _texts: dict[object, list[tuple[str, tuple[int, ...]]]] = field(
        default_factory=dict, init=False, repr=False
    )
    _hears: dict[int, bool] = field(default_factory=dict, init=False, repr=False)
    """The lengths of clips that were tried, and whether the processor left them whole."""

    def lay_out_all(self, media: Sequence[MediumShape]) -> Iterator[Layout]:
        """The processor runs on black or silence of the same sizes, since only headers are known."""
        if self.video_refusal and any(medium.modality is VIDEO for medium in media):
            raise UsageError(f"video cannot go through this model's processor: {self.video_refusal}.")
        views = [() if medium.modality is AUDIO else (View(_steps_within(medium)),) for medium in media]
        shapes = tuple(
            (size_after(medium.size, own[0].steps) if own else medium.size, _notes(medium), medium.samples)
            for medium, own in zip(media, views, strict=True)
        )
        texts = remembered(self._texts, shapes, lambda: self._expand([_blank(*shape) for shape in shapes]))
        for own, (_, notes, _), (text, runs) in zip(views, shapes, texts, strict=True):
            yield Layout(own, text, runs, wrapped=True, notes=notes, audio_tokens=0 if own else sum(runs))

    def _expand(self, media: Sequence[Decoded]) -> list[tuple[str, tuple[int, ...]]]:
        try:
            texts = [runs_of(text, self.placeholders.slots) for text in self.runner.expansions(media)]
        except Exception as error:  # Each processor raises what it likes.
            raise _refused(error) from error
        if not all(runs for _, runs in texts):
            raise UsageError("the model's processor gives one of these media no tokens. Give a larger one.")
        return texts

    def longest_clip(self, samples: int) -> int | None:
        """Processors cut long clips in silence, and no setting says where. So lengths are tried."""
        if self._is_heard(samples):
            return None
        step = self.runner.sampling_rate // 2
        lengths = range(step, samples, step)
        return step * max(bisect_left(lengths, True, key=lambda length: not self._is_heard(length)), 1)

    def _is_heard(self, samples: int) -> bool:
        for length, is_heard in list(self._hears.items()):
            if length >= samples if is_heard else length <= samples:
                return is_heard
        try:
            return self._hears.setdefault(samples, self.runner.hears_the_end(samples))
        except Exception as error:
            raise _refused(error) from error

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        """As the processor would, on the stretch of the video."""
        sampler, window = getattr(self.runner.processor, "video_processor", None), sampling.window
        indices: Sequence[int] = range(len(window))
        if sampling.fps:
            indices = _spread(len(window), round(sampling.seconds * sampling.fps))
        elif sampler is not None and sampler.do_sample_frames:
            kind = require("transformers.video_utils", "The bridge").VideoMetadata
            metadata = kind(total_num_frames=len(window), fps=sampling.source_fps, duration=sampling.seconds)
            try:
                # Some samplers have no defaults, and count on being passed the processor's settings.
                settings = {key: getattr(sampler, key, None) for key in sampler.valid_kwargs.__annotations__}
                chosen = sampler.sample_frames(metadata=metadata, **settings)
                indices = [min(int(index), len(window) - 1) for index in chosen]
            except Exception as error:
                raise _refused(error) from error
        count = min(max(len(indices), sampling.min_frames or 1), sampling.max_frames or math.inf)
        return [window[at] for at in (indices if count == len(indices) else _spread(len(window), int(count)))]

    def convert(
        self,
        input_ids: Array,
        media: Sequence[ResizedShape],
        pictures: Sequence[Sequence[Array]],
        pixel_dtype: np.dtype[Any],
    ) -> Sample:
        if not media and not self.converts_text:
            return {}
        if pixel_dtype == np.uint8 and any(medium.tiles for medium in media):
            raise UsageError(
                'A transformers processor normalises its pixels itself. Leave out pixel_dtype="uint8".'
            )
        decoded = [
            _decoded(own.repeat(medium.copies, 0) if medium.copies > 1 else own, medium.notes)
            for medium, (own,) in zip(media, pictures, strict=True)
        ]
        try:
            arrays = self.runner.arrays(input_ids, decoded)
        except Exception as error:
            raise _refused(error) from error
        with suppress(KeyError, ValueError):
            if np.array_equal(arrays.pop("input_ids")[0], input_ids):
                outputs = {key: self.outputs[key] for key in arrays}
                return {
                    key: without_batch_axis(arrays[key], own.join).astype(
                        pixel_dtype if own.dtype is None else own.dtype, copy=False
                    )
                    for key, own in outputs.items()
                }
        raise UsageError(
            "The model's processor treats this conversation unlike those that it was tried on, so the "
            "sample cannot be trusted. Leave it out."
        )

    def positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        if not isinstance(getattr(self.outputs.get("position_ids"), "join", None), PerToken):
            raise UsageError(
                "How this model counts positions is not known. Leave out positions=True, and "
                "it counts them itself."
            )
        return sample["position_ids"]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "settings": self.model_settings}


def _refused(error: Exception) -> UsageError:
    return UsageError(
        f"the model's processor refuses these media ({summary(error)}). Change them, or leave them out."
    )


def _notes(medium: MediumShape) -> tuple[float, ...]:
    return () if medium.times is None else (medium.fps, medium.duration, *medium.times)


def _decoded(values: Array, notes: Sequence[float]) -> Decoded:
    if values.ndim == 1:
        return Decoded("audio", as_float(values))
    return Decoded("video", values, notes[2:], *notes[:2]) if notes else Decoded("image", values)


def _blank(size: Size, notes: Sequence[float], samples: int) -> Decoded:
    pixels = np.broadcast_to(np.uint8(0), (len(notes[2:]) or 1, size[1], size[0], 3))
    return _decoded(np.zeros(samples, np.float32) if samples else pixels, notes)


def _steps_within(medium: MediumShape) -> tuple[Resize, ...]:
    """The caller's bounds on area apply before the processor, which may resize the picture again."""
    bounds: Bounds = medium.bounds
    (width, height), area = medium.size, math.prod(medium.size)
    ceiling = bounds.ceiling(steps=len(medium.times or (0,))) or math.inf
    wanted = min(max(area, bounds.min_pixels or 0), ceiling)
    if wanted == area:
        return ()
    scale, whole = math.sqrt(wanted / area), math.floor if wanted == ceiling else math.ceil
    return (Resize(max(whole(width * scale), 1), max(whole(height * scale), 1)),)


def _spread(available: int, count: int) -> list[int]:
    count = min(max(count, 1), available)
    return [at * available // count for at in range(count)]
