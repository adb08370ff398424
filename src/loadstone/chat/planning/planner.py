"""Lay out the media of a conversation and tokenise it: a plan, before it is held to max_length."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from loadstone.chat.errors import TooLongError, locate
from loadstone.chat.families.grounding import required
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, ResizedShape, Tiles
from loadstone.chat.families.protocol import Family
from loadstone.chat.messages.conversation import Medium, Region, media_of
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO, Modality
from loadstone.chat.options import Options, pixel_range
from loadstone.chat.plan import MediumPlan, Plan, Probed, SampledVideo, sound_of
from loadstone.chat.planning.boxes import BoxWriter, box_of
from loadstone.chat.text.prompt import Prompt, Prompter
from loadstone.chat.text.renderer import Chat
from loadstone.errors import LoadstoneError, UsageError
from loadstone.limits import Limits, past_limit
from loadstone.media.audio import Recording
from loadstone.media.images import ImageInfo
from loadstone.media.steps import (
    Resize,
    Size,
    Step,
    View,
    crop_to_4_3,
    pad_to_square,
    size_after,
    stretch_to_square,
)
from loadstone.media.video import Video


@dataclass(slots=True)
class Draft:
    prompt: Prompt
    media: Mapping[Medium, MediumPlan]

    @property
    def length(self) -> int:
        return len(self.prompt.ids)

    def to_plan(self, **overflow: Any) -> Plan:
        ids, labels = self.prompt.ids, self.prompt.labels
        ids.setflags(write=False)
        if labels is not None:
            labels.setflags(write=False)
        media = tuple(map(self.media.__getitem__, self.prompt.media))
        return Plan(input_ids=ids, labels=labels, length=len(ids), media=media, **overflow)


@dataclass(slots=True)
class Planner:
    """Everything that stays the same while one conversation is made to fit."""

    family: Family
    prompter: Prompter
    options: Options
    limits: Limits
    probed: Mapping[Medium, Probed]
    train: bool
    regions: Sequence[Region] = ()
    """The conversation's boxes and points."""

    def draft(self, chat: Chat, *, most_pixels: int | None = None, most_frames: int | None = None) -> Draft:
        media = self._plan_media(chat, most_pixels, most_frames) if self.probed else {}
        if self.regions or any(message.objects for message in chat.messages):
            chat, media = self._with_boxes(chat, media)
        layouts = {medium: plan._layout for medium, plan in media.items()}
        if self.train:
            return Draft(self.prompter.for_training(chat, layouts, self.options.last_turn_only), media)
        return Draft(self.prompter.for_generation(chat, layouts), media)

    def _plan_media(
        self, chat: Chat, most_pixels: int | None, most_frames: int | None
    ) -> dict[Medium, MediumPlan]:
        sources = {
            medium: _with_fewer(self.probed[medium], most_frames) for medium in media_of(chat.messages)
        }
        frames = sum(self._counted_frames(medium, source) for medium, source in sources.items())
        budget = max(self.options.pixel_budget // frames, 1) if self.options.pixel_budget and frames else None
        counts, seen, shapes, first = Counter(medium.kind for medium in sources), Counter[str](), [], {}
        for medium, source in sources.items():
            sound, size = sound_of(source), _size_of(source)
            first[medium] = [] if medium.modality is AUDIO else self._reshape(size, medium.options)
            timing = dict[str, Any]()
            if medium.modality is VIDEO and isinstance(source, SampledVideo):
                times = [source.video.times[index] for index in source.indices for _ in range(self._copies)]
                timing = {
                    "times": times,
                    "duration": source.duration,
                    "fps": source.video.fps,
                    "seconds": source.seconds,
                }
            shapes.append(
                MediumShape(
                    size_after(size, first[medium]),
                    self._bounds(medium, budget, most_pixels),
                    number=seen[medium.kind],
                    count=counts[medium.kind],
                    samples=len(sound.span) if sound else 0,
                    **timing,
                )
            )
            seen[medium.kind] += 1
        laid_out, media = self.family.lay_out_all(shapes), {}
        for medium, source in sources.items():
            try:
                media[medium] = self._plan_medium(medium, source, first[medium], next(laid_out))
            except LoadstoneError as error:
                locate(error, f"{medium.where}: {_header(source).name}")
                raise
        return media

    def _with_boxes(
        self, chat: Chat, media: Mapping[Medium, MediumPlan]
    ) -> tuple[Chat, dict[Medium, MediumPlan]]:
        """The text with its tags filled, and each image's plan with the boxes that lie in it."""
        images, plans = {at: medium for at, medium in enumerate(self.images) if medium in media}, dict(media)
        for at, medium in images.items():
            boxes = (
                box_of(region, media[medium].source_size) for region in self.regions if region.image == at
            )
            plans[medium] = replace(media[medium], boxes=tuple(boxes))
        form = required(self.family.box_format or self.family.name)
        writer = BoxWriter({at: media[m] for at, m in images.items()}, form, self.prompter.renderer.tokenizer)
        return replace(chat, messages=list(map(writer.written, chat.messages))), plans

    @property
    def images(self) -> list[Medium]:
        """Those of the whole conversation, by which its boxes count."""
        return [medium for medium in self.probed if medium.kind == "image"]

    def frames_a_step(self, modality: Modality) -> int:
        vision = self.family.vision.get(modality)
        return vision.arrangement.temporal if vision else 1

    @property
    def _copies(self) -> int:
        return 2 if self.options.double_frames else 1

    def _counted_frames(self, medium: Medium, source: Probed) -> int:
        if medium.kind == "video" and isinstance(source, SampledVideo):
            return len(source.indices) * self._copies
        return 0 if medium.modality is AUDIO else self.frames_a_step(IMAGE)

    def _bounds(self, medium: Medium, budget: int | None, shrink_to: int | None) -> Bounds:
        own = medium.options
        low, high = pixel_range(own, self.options.min_pixels, self.options.max_pixels)
        if "resized_width" in own:
            # A size that the part states is not enlarged again, unless the part says that too.
            low = own.get("min_pixels", 0)
        return Bounds(low, high, own.get("total_pixels"), budget, shrink_to)

    def _reshape(self, size: Size, own: Mapping[str, Any]) -> list[Step]:
        steps: list[Step] = []
        for name, step_for in (("crop", crop_to_4_3), ("pad", pad_to_square), ("stretch", stretch_to_square)):
            if own.get(name, getattr(self.options, name)):
                steps.append(step_for(*size_after(size, steps)))
        return (
            [*steps, Resize(own["resized_width"], own["resized_height"])] if "resized_width" in own else steps
        )

    def _plan_medium(
        self, medium: Medium, source: Probed, first: Sequence[Step], layout: Layout
    ) -> MediumPlan:
        size, sound = _size_of(source), sound_of(source)
        if sound:
            self._check_length(sound, layout)
        if first:
            layout = replace(layout, views=tuple(_after(first, view, medium) for view in layout.views))
        for step in (step for view in layout.views for step in view.steps):
            if step.width * step.height > self.limits.max_image_pixels:
                what = f"it would be enlarged to {step.width}x{step.height} pixels"
                raise past_limit("", what, "max_image_pixels", self.limits.max_image_pixels)
        runs = groupby((view.pictures(size) for view in layout.views), lambda pictures: pictures[1])
        tiles = tuple(Tiles(sum(number for number, _ in run), tile) for tile, run in runs)
        shape, timing = ResizedShape(IMAGE if tiles else AUDIO, tiles, notes=layout.notes), dict[str, Any]()
        if isinstance(source, SampledVideo):
            timing = {
                "indices": source.indices,
                "times": tuple(source.video.times[at] for at in source.indices),
            }
            if medium.kind == "video":
                shape = ResizedShape(
                    VIDEO, tiles, len(source.indices), self._copies, source.seconds, layout.notes
                )
        return MediumPlan(
            kind=medium.kind,
            where=medium.where,
            source_size=size,
            size=size_after(size, layout.views[layout.main].steps) if layout.views else size,
            tokens=layout.tokens,
            _box_format=self.family.box_format or self.family.name,
            _layout=layout,
            _source=source,
            _shape=replace(shape, samples=len(sound.span)) if sound else shape,
            **timing,
        )

    def _check_length(self, sound: Recording, layout: Layout) -> None:
        """No kind of overflow cuts a clip, since the text would still speak of all of it."""
        most = self.family.longest_clip(len(sound.span))
        if most and len(sound.span) > most:
            raise TooLongError(
                f"the audio has {sound.seconds:,.2f} seconds, and this model hears {most / sound.rate:g} at "
                'most. Choose a span with "start" and "end", or give several clips, with text to match.',
                layout.audio_tokens,
                next(self.family.lay_out_all([MediumShape((0, 0), samples=most)])).tokens,
            )
        if not layout.audio_tokens:
            raise UsageError(f"{sound.seconds:g} seconds of audio are too short for one token. Give more.")


def _after(first: Sequence[Step], view: View, medium: Medium) -> View:
    """A view that starts with a resize of its own reaches a stated size in that one resize."""
    if "resized_width" in medium.options and view.steps and isinstance(view.steps[0], Resize):
        first = first[:-1]
    return View((*first, *view.steps), view.tile)


def _size_of(source: Probed) -> Size:
    header = _header(source)
    return (0, 0) if isinstance(header, Recording) else (header.width, header.height)


def _header(source: Probed) -> ImageInfo | Video | Recording:
    return source.video if isinstance(source, SampledVideo) else source


def _with_fewer(source: Probed, most_frames: int | None) -> Probed:
    return source.fewer(most_frames) if most_frames and isinstance(source, SampledVideo) else source
