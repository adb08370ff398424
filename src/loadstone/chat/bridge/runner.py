"""Run a transformers processor with its tokenizer replaced, so that it never sees the text of a message."""

import copy
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from loadstone.chat.families import known_families
from loadstone.chat.modalities import Kind
from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import MissingDependencyError, UsageError, file_error
from loadstone.extras import require
from loadstone.tensors.frameworks import Array, is_torch_tensor, to_numpy

_PACKAGES = ("transformers", "torch", "torchvision")
_SEPARATOR = "\u2400"
_NOT_INPUTS = ("attention_mask", "labels", "video_metadata", "text_replacement_offsets")


class UnbridgeableError(UsageError):
    """A model that its own processor cannot serve either."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def unbridgeable(
    name: str, cause: str, advice: str = "", kind: type[UnbridgeableError] = UnbridgeableError
) -> UnbridgeableError:
    advice = advice or f"If it takes the same inputs as a native family, pass family=. {known_families()}"
    message = (
        f"{name}: this model has no native family, and cannot go through transformers: {cause}. {advice}"
    )
    return kind(message, cause)


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]:.200}"


@dataclass(frozen=True)
class Decoded:
    """An image, the chosen frames of a video, or a clip of audio."""

    kind: Kind
    values: Array
    """(frames, height, width, 3) in uint8, or mono samples in float32."""
    times: Sequence[float] | None = None
    fps: float = 0.0
    duration: float = 0.0


def open_processor(model: Pretrained) -> Any:
    """transformers sees a copy of the settings alone, so the repository's code is not even there to run."""
    try:
        transformers, *_ = map(import_module, _PACKAGES)
    except ImportError as error:
        raise MissingDependencyError(
            f"{model.name}: a model with no native family goes through its transformers processor ({error}). "
            f"Run pip install {' '.join(_PACKAGES)}."
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        for name, path in model.files.items():
            try:
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(path.read_bytes())
            except OSError as error:
                raise file_error(path, error) from error
        try:
            return transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # Each processor raises what it likes.
            if any(section.get("auto_map") for section in (model.config, model.processor, model.image)):
                raise unbridgeable(
                    model.name,
                    "its processor is code in the repository, which is never run",
                    "Use a release of the model that transformers supports itself.",
                ) from error
            cause = f"transformers cannot open its processor ({summary(error).replace(folder, model.name)})"
            raise unbridgeable(
                model.name, cause, "Install what that names, or upgrade transformers."
            ) from error


class _Captured(BaseException):
    """Stops a processor once it has shown its text. No `except Exception` of its own can catch this."""


class _StandIn:
    """A tokenizer whose call on the prompt is `tokenize`."""

    def __init__(self, tokenizer: Any, tokenize: Callable[[str, Any], Any]) -> None:
        self._tokenizer, self._tokenize = tokenizer, tokenize

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any = None, *others: Any, **options: Any) -> Any:
        prompt = text[0] if isinstance(text, list) and len(text) == 1 else text
        if isinstance(prompt, str) and _SEPARATOR in prompt:
            return self._tokenize(prompt, options)
        return self._tokenizer(text, *others, **options)


@dataclass(frozen=True)
class Runner:
    processor: Any
    placeholders: Mapping[Kind, str]
    """What stands for each kind in the processor's text."""
    slots: tuple[str, ...] = ()
    """The tokens that the model replaces with what it sees and hears."""

    @property
    def sampling_rate(self) -> int:
        extractor = getattr(self.processor, "audio_processor", None) or self.processor.feature_extractor
        return int(extractor.sampling_rate)

    def writing(self, kind: Kind, wrapper: tuple[str, str]) -> "Runner":
        """With text before and after that kind's placeholder."""
        return replace(self, placeholders={**self.placeholders, kind: self.placeholders[kind].join(wrapper)})

    def expansions(self, media: Sequence[Decoded]) -> list[str]:
        """The text that the processor writes for each medium."""

        def capture(prompt: str, _: Any) -> Any:
            raise _Captured(prompt)

        try:
            self._with_tokenizer(capture, media)
        except _Captured as captured:
            pieces: list[str] = captured.args[0].split(_SEPARATOR)[1:-1]
            if len(pieces) == len(media):
                return pieces
        raise ValueError("it does not give its tokenizer the prompt as one text")

    def arrays(self, input_ids: Array, media: Sequence[Decoded]) -> dict[str, Array]:
        """All that the processor returns for a batch of one, if its tokenizer gives these ids."""

        def answer(prompt: str, options: Any) -> Any:
            for token in self.slots:
                planned = np.count_nonzero(input_ids == self.processor.tokenizer.convert_tokens_to_ids(token))
                if prompt.count(token) != planned:
                    raise ValueError(
                        f"it writes {token} {prompt.count(token)} times, and the plan has {planned}"
                    )
            rows = {"input_ids": [input_ids.tolist()], "attention_mask": [[1] * len(input_ids)]}
            wanted = options.get("return_token_type_ids")
            if "token_type_ids" in self.processor.tokenizer.model_input_names if wanted is None else wanted:
                rows["token_type_ids"] = [[0] * len(input_ids)]
            # Idefics3's processor measures each medium by the offsets in its own text.
            offsets = self.processor.tokenizer.backend_tokenizer.encode(prompt, add_special_tokens=False)
            encoding = require("transformers", "The bridge").BatchEncoding
            return encoding(rows, encoding=offsets, tensor_type=options.get("return_tensors"))

        return self._with_tokenizer(answer, media)

    def batch(self, texts: list[str], media: Sequence[Sequence[Decoded]], **options: Any) -> dict[str, Array]:
        """The processor's own result, to compare with."""
        return _call(self.processor, texts, media, options)

    def prompt_for(self, media: Sequence[Decoded]) -> str:
        return _SEPARATOR.join(["", *(self.placeholders[medium.kind] for medium in media), ""])

    def hears_the_end(self, samples: int) -> bool:
        """Whether the last twentieth of a second of such a clip changes what the processor returns."""
        clip, tail = np.zeros(samples, np.float32), min(self.sampling_rate // 20, samples)
        results = []
        for level in (0, 0.5):
            clip[-tail:] = np.random.default_rng(0).uniform(-level, level, tail)
            results.append(self.batch([self.placeholders["audio"]], [[Decoded("audio", clip)]]))
        return not all(np.array_equal(array, results[1][key]) for key, array in results[0].items())

    def _with_tokenizer(
        self, tokenize: Callable[[str, Any], Any], media: Sequence[Decoded]
    ) -> dict[str, Array]:
        processor = copy.copy(self.processor)  # Threads share the original.
        processor.tokenizer = _StandIn(self.processor.tokenizer, tokenize)
        return _call(processor, [self.prompt_for(media)], [media], {})


def _call(
    processor: Any, texts: list[str], media: Sequence[Sequence[Decoded]], options: dict[str, Any]
) -> dict[str, Array]:
    """With the arguments nested as apply_chat_template nests them."""
    images = [[Image.fromarray(own.values[0]) for own in row if own.kind == "image"] for row in media]
    videos = [[own for own in row if own.kind == "video"] for row in media]
    if clips := [np.array(own.values) for row in media for own in row if own.kind == "audio"]:
        options["audio"] = clips
    if any(images):
        options["images"] = images
    if any(videos):
        options["videos"] = [[np.array(own.values) for own in row] for row in videos]
        options["video_metadata"] = [_metadata(own) for row in videos for own in row]
        options |= {"do_sample_frames": False, "return_metadata": True}
    result = processor(text=texts, return_tensors="pt", **options)
    return {
        key: _as_array(key, value)
        for key, value in result.items()
        if key not in _NOT_INPUTS and value is not None
    }


def _metadata(video: Decoded) -> dict[str, Any]:
    _, height, width, _ = video.values.shape
    return {
        "total_num_frames": max(round(video.duration * video.fps), 1),
        "fps": video.fps,
        "duration": video.duration,
        "width": width,
        "height": height,
        "frames_indices": [round(time * video.fps) for time in video.times or ()],
    }


def _as_array(key: str, value: Any) -> Array:
    array = to_numpy(value) if is_torch_tensor(value) else np.asarray(value)
    array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    if array.dtype.kind in "OUS" or not array.ndim:
        raise ValueError(f"its output {key} is not an array")
    return array


def runs_of(text: str, slots: Sequence[str]) -> tuple[str, tuple[int, ...]]:
    """`text` with one token for each run of a slot token, and the lengths of the runs."""
    runs: list[int] = []

    def shorten(run: re.Match[str]) -> str:
        token = slots[(run.lastindex or 1) - 1]
        runs.append(len(run[0]) // len(token))
        return token

    return re.sub("|".join(f"((?:{re.escape(token)})++)" for token in slots), shorten, text), tuple(runs)
