"""The half of `Processor` that joins samples into batches."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from loadstone.arguments import check_choice, flag, whole_number
from loadstone.chat.assembly import Components
from loadstone.chat.batching.builder import SampleBuilder
from loadstone.chat.examples import collate_rows
from loadstone.chat.families.protocol import Family, Sample, Side
from loadstone.chat.messages.conversation import media_of
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.parser import parse_messages
from loadstone.chat.messages.rows import Task
from loadstone.chat.messages.schema import Schema
from loadstone.chat.options import Options
from loadstone.chat.plan import Plan
from loadstone.chat.planning.headers import probe_media
from loadstone.chat.planning.planner import Planner
from loadstone.chat.resized import Resized
from loadstone.chat.text.prompt import Prompter
from loadstone.chat.text.renderer import Chat
from loadstone.errors import UsageError
from loadstone.io.locations import Location
from loadstone.limits import Limits
from loadstone.tensors.frameworks import Framework, check_framework, to_framework


def plan_dummies(
    family: Family, prompter: Prompter, variables: Mapping[str, Any] | None, *, image: bool, audio: bool
) -> tuple[Plan, tuple[int, int]]:
    """A plan with only a black image or a silence, and where its media tokens start and end."""
    parts, side = list[dict[str, Any]](), family.dummy_side() if image else 0
    if image:
        parts.append({"type": "image", "image": np.zeros((side, side, 3), np.uint8)})
    if audio:
        parts.append({"type": "audio", "audio": np.zeros(4_000, np.float32), "sampling_rate": 16_000})
    chat = Chat(parse_messages([{"role": "user", "content": parts}]), (), variables)
    probed = probe_media(media_of(chat.messages), family, False, Limits())
    draft = Planner(family, prompter, Options(), Limits(), probed, False).draft(chat, most_pixels=side**2)
    starts, ends = zip(*draft.prompt.media.values(), strict=True)
    return draft.to_plan(), (min(starts), max(ends))


@dataclass(frozen=True, repr=False, eq=False)
class Collating:
    _parts: Components
    _options: Options
    _builder: SampleBuilder
    limits: Limits
    """Bounds on the work that a medium can cause."""

    @property
    def packable(self) -> bool:
        """Whether something keeps the samples of a packed row apart in this model."""
        return not self._parts.family.packing.refusal

    def check_packable(self) -> None:
        """Raises `UsageError`, which says why, unless the processor is `packable`."""
        if reason := self._parts.family.packing.refusal:
            raise UsageError(
                f"The {self._parts.family.name} family cannot be packed: {reason}, so samples in a row "
                "could see each other. Use GroupedDataset."
            )

    def collate(
        self,
        samples: Iterable[Mapping[str, Any] | Resized],
        *,
        framework: Framework = "numpy",
        padding_side: Side | None = None,
        pad_to_multiple_of: int | None = None,
        positions: bool = False,
        dummy_image: bool = False,
    ) -> dict[str, Any]:
        """Pad samples into a batch.

        Args:
            samples: Results of a call, or of `resize`, which are written straight into the batch.
            framework: "numpy" or "torch".
            padding_side: By default "right" if they have labels, else "left".
            pad_to_multiple_of: Round the length up to this.
            positions: Add position_ids.
            dummy_image: Give a batch without media one small image that no token attends to, so that the
                vision tower runs on every rank. A model that hears gets a short silence in the same way.

        Returns:
            A dict for `model(**batch)`.

        Raises:
            UsageError: The samples cannot share a batch.
        """
        check_framework(framework)
        multiple = _check_padding(padding_side, pad_to_multiple_of)
        rows, written, dummy = self._samples(samples, dummy_image)
        batch = self._parts.batcher.collate(rows, padding_side, multiple, flag("positions", positions), dummy)
        return {
            key: to_framework(own, framework) if isinstance(own, np.ndarray) else own
            for key, own in (batch | written).items()
        }

    def pack(
        self,
        samples: Iterable[Mapping[str, Any] | Resized],
        *,
        framework: Framework = "numpy",
        pad_to_multiple_of: int | None = None,
        dummy_image: bool = False,
    ) -> dict[str, Any]:
        """Return `samples` as one row for `model(**batch)`, in which none sees another.

        `framework` is "numpy" or "torch". `pad_to_multiple_of` rounds the length up, with padding that is a
        sample of its own. `dummy_image` ends a row without media with one small image, of which nothing is
        learnt. Raises `UsageError` unless the processor is `packable`.
        """
        return self._pack_rows([as_items("samples", samples)], framework, pad_to_multiple_of, dummy_image)

    def _pack_rows(
        self, rows: Sequence[Sequence[Any]], framework: Framework, multiple: int | None, dummy_image: bool
    ) -> dict[str, Any]:
        """Several rows suit only attention that builds a mask, so they are for callers that see the model."""
        check_framework(framework)
        self.check_packable()
        samples, written, dummy = self._samples([sample for row in rows for sample in row], dummy_image)
        left = iter(samples)
        grouped = [[next(left) for _ in row] for row in rows]
        batch = self._parts.batcher.pack(grouped, _check_padding(None, multiple), dummy) | written
        # With a cache, transformers ignores the restarts of the positions.
        return {
            key: to_framework(own, framework) if isinstance(own, np.ndarray) else own
            for key, own in batch.items()
        } | {"use_cache": False}

    def collator(
        self: Any,
        *,
        train: bool = True,
        padding_side: Side | None = None,
        pad_to_multiple_of: int | None = None,
        positions: bool = False,
        dummy_image: bool = False,
        task: Task = "sft",
        columns: Mapping[str, str | None] | None = None,
        keep: Iterable[str] = (),
        plain_text: bool = False,
        media_root: str | os.PathLike[str] | None = None,
    ) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """Return a picklable function that gives torch batches, for the Trainer and for DataLoader.

        It takes samples, and also conversations and rows, which it reads as `ChatDataset` does with the same
        `task`, `train`, `columns`, `keep`, `plain_text` and `media_root`. `padding_side`,
        `pad_to_multiple_of`, `positions` and `dummy_image` are as in `collate`. The batch has a list for each
        kept column. Preference rows give a batch under "chosen" and one under "rejected".
        """
        _check_padding(padding_side, pad_to_multiple_of)
        padding: dict[str, Any] = {"padding_side": padding_side, "pad_to_multiple_of": pad_to_multiple_of}
        self._parts.tokenizer.load()  # Once, for all of a DataLoader's forked workers.
        schema = Schema.of(self, task=task, train=train, columns=columns, keep=keep, plain_text=plain_text)
        schema = replace(schema, root=MediaRoot(Location.of(media_root or ""), limits=self.limits))
        collator: Any = partial(
            self._collate_rows, schema=schema, positions=positions, dummy_image=dummy_image, **padding
        )
        collator.tokenizer = self  # what a Trainer without a processing_class saves
        return collator  # type: ignore[no-any-return]

    def finish_pixels(self, batch: Mapping[str, Any], *, dtype: object = "float32") -> dict[str, Any]:
        """Return a uint8 `batch` or sample normalised to `dtype`, on the device where its pixels are."""
        return self._parts.batcher.finish(batch, dtype)

    def _samples(
        self, samples: Iterable[Mapping[str, Any] | Resized], dummy_image: bool
    ) -> tuple[list[Sample], Sample, Sample | None]:
        """The samples as arrays, the pixels that are joined already, and the dummy image if one is due."""
        items, batcher = as_items("samples", samples), self._parts.batcher
        if not items:
            raise UsageError("There are no samples to collate. Give at least one.")
        if all(isinstance(item, Resized) for item in items):
            rows, written = self._builder.finish_together(items, as_batch=True)
        else:
            whole = (self._builder.finish(item) if isinstance(item, Resized) else item for item in items)
            dtype, written = self._builder.dtype, {}
            rows = [batcher.as_sample(item, dtype, f"samples[{at}]") for at, item in enumerate(whole)]
        if not flag("dummy_image", dummy_image):
            return rows, written, None
        family = self._parts.family
        image = bool(family.placeholders.image) and not any(map(batcher.has_pixels, (written, *rows)))
        audio = family.audio is not None and not any(family.audio.key in row for row in rows)
        return rows, written, self._dummies(image=image, audio=audio) if image or audio else None

    def _collate_rows(self: Any, rows: Sequence[Any], *, schema: Schema, **options: Any) -> dict[str, Any]:
        collate = partial(self.collate, framework="torch", **options)
        processor = self if schema.train else replace(self, _dates_rows=True)
        return collate_rows(as_items("rows", rows), schema, processor, collate)

    def _dummies(self, *, image: bool, audio: bool) -> Sample:
        """A sample that holds only the tokens of a small black image, of a short silence, or of both."""
        parts = self._parts
        variables = self._options.template_variables
        plan, span = plan_dummies(parts.family, parts.prompter, variables, image=image, audio=audio)
        return parts.batcher.between(self._builder.build(plan), *span)


def as_items(name: str, given: object) -> list[Any]:
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise UsageError(f"{name} is a {type(given).__name__}. Give a list, even of one.")
    return list(given)


def _check_padding(side: object, multiple: object) -> int:
    if side is not None:
        check_choice("padding_side", side, ("left", "right"))
    return 1 if multiple is None else whole_number("pad_to_multiple_of", multiple)
