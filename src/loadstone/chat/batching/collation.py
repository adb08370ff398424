"""Join samples into a batch: padded side by side, or packed into one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loadstone.chat.batching.builder import token_fields
from loadstone.chat.families.outputs import Output, PerToken
from loadstone.chat.families.protocol import Family, Sample, Side, TokenIds
from loadstone.chat.text.prompt import IGNORED
from loadstone.errors import UsageError
from loadstone.media.finish import finish
from loadstone.tensors.frameworks import Array, is_torch_tensor, to_numpy


@dataclass(frozen=True)
class Batcher:
    family: Family
    token_ids: TokenIds
    pad_id: int

    @cached_property
    def _outputs(self) -> dict[str, Output]:
        tokens = {"input_ids": self.pad_id, "labels": IGNORED}
        return {
            key: Output(np.int64, PerToken(fill)) for key, fill in tokens.items()
        } | self.family.all_outputs

    @cached_property
    def _per_token(self) -> dict[str, PerToken]:
        return {key: out.join for key, out in self._outputs.items() if isinstance(out.join, PerToken)}

    def as_sample(self, given: Any, pixel_dtype: np.dtype[Any], where: str) -> Sample:
        """The model's inputs as arrays, also where a dataset has turned them into lists or tensors."""
        if not isinstance(given, Mapping) or given.get("input_ids") is None:
            raise UsageError(
                f"{where} has no input_ids. Give a list of what the processor returned. If the Trainer "
                "emptied your rows, set remove_unused_columns=False."
            )
        present = {key: output for key, output in self._outputs.items() if given.get(key) is not None}
        arrays = {
            key: _as_array(given[key], out, pixel_dtype, f"{where}: {key}") for key, out in present.items()
        }
        sample = {key: array for key, array in arrays.items() if array.size or key == "input_ids"}
        shape = sample["input_ids"].shape
        if len(shape) != 1 or not shape[0] or sample.get("labels", sample["input_ids"]).shape != shape:
            raise UsageError(
                f"{where}: input_ids and labels must be one row each, of one length. Give single samples."
            )
        sample |= token_fields(self.family, sample["input_ids"], self.token_ids)
        for key, rule in self._per_token.items():
            if key in sample and sample[key].shape[rule.axis : rule.axis + 1] != shape:
                raise UsageError(f"{where}: {key} and input_ids differ in length. Do not cut or edit either.")
        self._check_media(sample, where)
        return sample

    def between(self, sample: Sample, start: int, end: int) -> Sample:
        """The sample with only these of its tokens."""
        rules = {key: rule for key, rule in self._per_token.items() if key in sample}
        return sample | {key: sample[key].take(range(start, end), rule.axis) for key, rule in rules.items()}

    def collate(
        self,
        samples: Sequence[Sample],
        side: Side | None,
        multiple: int,
        positions: bool,
        dummy: Sample | None,
    ) -> Sample:
        """`dummy` is a sample of nothing but media, to hide in the padding of the shortest row."""
        usual = self.family.training_side if _trains(samples) else "left"
        left = (side or usual) == "left"
        lengths = [len(sample["input_ids"]) for sample in samples]
        hidden, host = len(dummy["input_ids"]) if dummy else 0, lengths.index(min(lengths))
        width = -(-max(*lengths, min(lengths) + hidden) // multiple) * multiple
        rules = {**self._per_token, "attention_mask": PerToken(), "position_ids": self.family.position_rule}
        placed = []
        positions = positions or self.family.needs_positions(samples, self.token_ids)
        for at, (sample, length) in enumerate(zip(samples, lengths, strict=True)):
            row = sample | {"attention_mask": np.ones(length, np.int64)}
            if positions:
                row["position_ids"] = self.family.positions(sample, self.token_ids)
            placed.append((at, slice(width - length, width) if left else slice(length), row))
        media = list(samples)
        if dummy:
            placed.append((host, slice(hidden) if left else slice(width - hidden, width), dummy))
            media[host] = samples[host] | dummy  # The row may have another kind of medium.
        batch = {}
        for key, rule in rules.items():
            own = [(at, place, row[key]) for at, place, row in placed if key in row]
            if own:
                batch[key] = _padded(own, rule, len(samples), width)
        return batch | self._join_media(media) | self.family.batch_flags(samples, self.token_ids)

    def pack(self, rows: Sequence[Sequence[Sample]], multiple: int, dummy: Sample | None) -> Sample:
        """Rows of whole samples. Flash attention looks for packed samples only in a batch of one row.

        There is no attention mask: with one, transformers ignores the restarts, and samples see each other.
        So `dummy` and the padding become further samples, of which nothing is learnt.
        """
        trains = _trains([sample for row in rows for sample in row])
        if dummy:
            unlearnt = {"labels": np.full_like(dummy["input_ids"], IGNORED)} if trains else {}
            rows = [*rows[:-1], [*rows[-1], dummy | unlearnt]]
        lengths = [sum(len(sample["input_ids"]) for sample in row) for row in rows]
        width = -(-max(lengths) // multiple) * multiple
        padded = [
            [*row, self._padding(row[0], width - length)] if length < width else row
            for row, length in zip(rows, lengths, strict=True)
        ]
        rules = {**self._per_token, "position_ids": self.family.position_rule}
        joined = [self._packed_row(row, rules) for row in padded]
        batch = {key: np.concatenate([row[key] for row in joined], rules[key].axis) for key in joined[0]}
        boundaries = _boundaries([sample for row in padded for sample in row])
        media = self._join_media([sample for row in rows for sample in row])
        return batch | media | {"boundaries": boundaries} | self.family.packing.fields(boundaries)

    def _padding(self, like: Sample, length: int) -> Sample:
        return {
            key: np.full_like(like[key].take([0] * length, rule.axis), rule.fill)
            for key, rule in self._per_token.items()
            if key in like
        }

    def _packed_row(self, samples: Sequence[Sample], rules: Mapping[str, PerToken]) -> Sample:
        placed = [
            sample | {"position_ids": self.family.packed_positions(sample, self.token_ids)}
            for sample in samples
        ]
        row = {
            key: np.expand_dims(np.concatenate([each[key] for each in placed], rule.axis), rule.axis)
            for key, rule in rules.items()
            if key in placed[0]
        }
        boundaries = _boundaries(samples)
        row["position_ids"] = self.family.row_positions(row, boundaries)
        if "labels" in row:
            row["labels"][0, boundaries[:-1]] = IGNORED  # or it would be predicted from the sample before
        return row

    def finish(self, batch: Mapping[str, Any], dtype: object) -> dict[str, Any]:
        """`batch` with its uint8 pixels normalised, on the device where they are."""
        if not isinstance(batch, Mapping):
            raise UsageError(f"finish_pixels takes a whole batch or sample, not a {type(batch).__name__}.")
        finished = dict(batch)
        for key, vision in {vision.key: vision for vision in self.family.inputs}.items():
            if key not in batch:
                continue
            if any(
                other.key == key and other.normalization != vision.normalization
                for other in self.family.inputs
            ):
                raise UsageError(
                    f"Images and frames share {key}, but their settings differ in image_mean, image_std or "
                    "rescale_factor. Make those equal, or choose a pixel_dtype of floats."
                )
            pixels, rank = batch[key], len(vision.arrangement.groups)
            stacked = pixels.shape[:2] if pixels.ndim > rank else None
            done = finish(
                pixels.reshape(-1, *pixels.shape[2:]) if stacked else pixels,
                vision.arrangement,
                vision.normalization,
                dtype=dtype,
                extents=self.family.pixel_extents(key, batch),
            )
            finished[key] = done.reshape(*stacked, *done.shape[1:]) if stacked else done
        return finished

    def has_pixels(self, sample: Sample) -> bool:
        return any(output.dtype is None and key in sample for key, output in self._outputs.items())

    def _join_media(self, samples: Sequence[Sample]) -> Sample:
        joined = {}
        for key, output in self._outputs.items():
            arrays = [sample.get(key) for sample in samples]
            dtypes = {array.dtype for array in arrays if array is not None}
            if not dtypes or not callable(output.join):
                continue
            try:
                if len(dtypes) > 1:
                    raise ValueError("the dtypes differ")
                joined[key] = output.join(arrays)
            except UsageError:
                raise
            except ValueError as error:
                raise UsageError(
                    f"The samples' {key} differ in dtype or shape. Make them all with one processor. A model "
                    "that stacks videos needs the same num_frames for all."
                ) from error
        return joined

    def _check_media(self, sample: Sample, where: str) -> None:
        """A model that gets image tokens and no pixels trains on them as text, and says nothing."""
        missing: dict[str, list[list[str]]] = {}
        for own in self.family.media_inputs:
            needed = [own.key, *(key for key, output in own.fields.items() if output.required)]
            missing.setdefault(own.token, []).append([key for key in needed if key not in sample])
        # Where images and videos have one token, the arrays of either will do.
        for token, keys in missing.items():
            if all(keys) and self.token_ids[token] in sample["input_ids"]:
                what = "audio" if self.family.audio and token == self.family.audio.token else "image or video"
                raise UsageError(
                    f"{where} has {what} tokens, but no {min(keys, key=len)[0]}. Keep every key of "
                    "a sample. Dataset.map keeps only those of the first row, so give the collator the "
                    "messages."
                )


def _padded(rows: Sequence[tuple[int, slice, Array]], rule: PerToken, count: int, width: int) -> Array:
    """Put each array at its tokens of its row. The other axes are filled to the largest."""
    largest = [max(sides) for sides in zip(*(array.shape for *_, array in rows), strict=True)]
    largest[rule.axis : rule.axis + 1] = count, width
    batch = np.full(largest, rule.fill, rows[0][2].dtype)
    for at, tokens, array in rows:
        index: list[int | slice] = [slice(side) for side in array.shape]
        index[rule.axis : rule.axis + 1] = at, tokens
        batch[tuple(index)] = array
    return batch


def _boundaries(samples: Sequence[Sample]) -> Array:
    return np.cumsum([0, *(len(sample["input_ids"]) for sample in samples)], dtype=np.int32)


def _trains(samples: Sequence[Sample]) -> bool:
    trains = {"labels" in sample for sample in samples}
    if len(trains) > 1:
        raise UsageError("Only some samples have labels. Make them all with train=True, or none.")
    return True in trains


def _as_array(value: Any, output: Output, pixel_dtype: np.dtype[Any], where: str) -> Array:
    value, dtype = to_numpy(value) if is_torch_tensor(value) else value, output.dtype
    if dtype is None and not (isinstance(value, np.ndarray) and value.itemsize <= 4):
        dtype = pixel_dtype
    try:
        array = np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{where} is not an array of numbers. Give what the processor returned.") from error
    if output.row is not None and array.size and array.shape[1:] != output.row:
        raise UsageError(
            f"{where} must have rows of the shape {output.row}. Give what the processor returned."
        )
    return array
