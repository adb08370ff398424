"""The processor: validate, plan, decode, fill."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from loadstone.arguments import check_limits, flag, whole_number
from loadstone.chat.assembly import assemble, with_saved
from loadstone.chat.batching.builder import SampleBuilder
from loadstone.chat.collating import Collating, as_items
from loadstone.chat.families.layout import Overrides
from loadstone.chat.families.protocol import Sample
from loadstone.chat.families.released import unhashed_settings
from loadstone.chat.messages.conversation import media_of
from loadstone.chat.messages.objects import with_objects
from loadstone.chat.messages.parser import parse_messages, parse_tools
from loadstone.chat.model.pretrained import open_pretrained
from loadstone.chat.options import CallOptions, Options, Overflow
from loadstone.chat.plan import Plan
from loadstone.chat.planning.headers import probe_media
from loadstone.chat.planning.overflow import fit
from loadstone.chat.planning.planner import Planner
from loadstone.chat.resized import Resized
from loadstone.chat.saving import save_processor
from loadstone.chat.text.renderer import Chat
from loadstone.chat.text.template import NOW
from loadstone.errors import UsageError
from loadstone.limits import Limits
from loadstone.media import pixels

__all__ = ["Processor"]

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True, repr=False, eq=False)
class Processor(Collating):
    """Turns a conversation into the inputs of a vision-language model. Make one with `from_pretrained`.

    It never changes, so threads can share it. It can be pickled.
    """

    _allow_urls: bool
    _dates_rows: bool = False
    """Whether `plan_row` too prints today's date, as in a collator that makes prompts."""

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        family: str | None = None,
        max_pixels: int | None = None,
        min_pixels: int | None = None,
        crop: bool | None = None,
        pad: bool | None = None,
        stretch: bool | None = None,
        pixel_budget: int | bool | None = None,
        double_frames: bool | None = None,
        max_length: int | None = None,
        overflow: Overflow | None = None,
        last_turn_only: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        image_token: str | None = None,
        control_tokens: Sequence[str] | None = None,
        patch_size: int | None = None,
        merge_size: int | None = None,
        temporal_patch_size: int | None = None,
        split_images: bool | None = None,
        pixel_dtype: object = "float32",
        fast_jpeg: bool | None = None,
        allow_urls: bool = False,
        threads: int | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        subfolder: str = "",
        local_files_only: bool = False,
        limits: Limits = Limits(),
    ) -> "Processor":
        """Read a model's tokenizer, chat template and settings. No code of its repository runs.

        The options from `max_pixels` to `template_variables` can also be given to a single call. One that is
        None takes the value that `save_pretrained` has stored in the folder, or else its default.

        Args:
            name_or_folder: A name on the hub, or a folder. No weights are fetched.
            family: By default the config's. "transformers" uses the model's own processor.
            max_pixels: The largest area of an image or a frame. By default the model's.
            min_pixels: The smallest.
            crop: Keep the centre of a picture, at most 4:3.
            pad: Centre it on a black square, after any crop.
            stretch: Stretch it to a square, after any padding.
            pixel_budget: Pixels that all frames of a sample share. True is 128 x 384 x 384.
            double_frames: Give each frame of a video twice.
            max_length: The most tokens in a sample.
            overflow: Past that: "error" (the default), "shrink", "truncate" or "drop_turns".
            last_turn_only: Label only the last answer.
            template_variables: Further variables for the template.
            chat_template: Jinja text, its file, or the name of one of the model's templates.
            image_token: In place of the model's.
            control_tokens: Special tokens that messages may hold as tokens.
            patch_size: Of the vision tower, in place of the model's.
            merge_size: The same.
            temporal_patch_size: The same.
            split_images: Turn tiles on or off.
            pixel_dtype: "float32", "bfloat16", "float16", or "uint8" for `finish_pixels`.
            fast_jpeg: Decode large JPEGs at a reduced size, which changes the pixels.
            allow_urls: Fetch media that are http(s) URLs.
            threads: For the pixels of one call. The result is the same.
            revision: A branch, tag or commit on the hub.
            token: For the hub. By default the saved one, and False sends none.
            cache_dir: The hub's cache.
            subfolder: The folder within the repository that holds the model.
            local_files_only: Use only the cache.
            limits: Bounds on the work that the input can cause.

        Returns:
            The processor.

        Raises:
            MissingFileError: The model, or a file that it needs, is missing.
            DownloadError: The hub cannot be reached.
            FormatError: A file is damaged.
            UsageError: The model or one of its settings is not supported.
        """
        chosen: dict[str, Any] = {
            "max_pixels": max_pixels,
            "min_pixels": min_pixels,
            "pixel_budget": pixel_budget,
            "crop": crop,
            "pad": pad,
            "stretch": stretch,
            "double_frames": double_frames,
            "max_length": max_length,
            "overflow": overflow,
            "last_turn_only": last_turn_only,
            "template_variables": template_variables,
        }
        Options().changed(chosen)  # A wrong option is refused before anything is downloaded.
        dtype = pixels.pixel_dtype(pixel_dtype)
        threads = 1 if threads is None else whole_number("threads", threads)
        check_limits(limits)
        others: dict[str, Any] = {
            "family": family,
            "fast_jpeg": fast_jpeg,
            "image_token": image_token,
            "patch_size": patch_size,
            "merge_size": merge_size,
            "temporal_patch_size": temporal_patch_size,
            "split_images": split_images,
            "control_tokens": control_tokens,
        }
        model = open_pretrained(
            name_or_folder,
            revision,
            token=token,
            cache_dir=cache_dir,
            subfolder=subfolder,
            local_files_only=local_files_only,
        )
        model, saved, others = with_saved(model, others)
        fast_jpeg = flag("fast_jpeg", others.pop("fast_jpeg", False))
        parts = assemble(model, others.pop("family", None), chat_template, Overrides(**others))
        if template_variables and "template_variables" in saved:
            chosen["template_variables"] = {**saved["template_variables"], **template_variables}
        options = Options(**parts.family.default_options).changed(saved).changed(chosen)
        builder = SampleBuilder(parts.family, parts.batcher.token_ids, dtype, fast_jpeg, threads)
        return cls(parts, options, builder, limits, flag("allow_urls", allow_urls))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer, the template, the settings and your options into `folder`.

        `from_pretrained` reopens it with the same fingerprint. transformers' `AutoProcessor` follows each
        option that its files can express, and a warning names the others. The files of another processor in
        `folder` are replaced, and the model's own are left alone. Raises `FileError` if the write fails.
        """
        save_processor(self._parts, self._options, self._builder.fast_jpeg, folder)

    def load_tokenizer(self) -> None:
        """Build the tokenizer now and not on first use, so that forked workers share it."""
        self._parts.tokenizer.load()

    def __repr__(self) -> str:
        return f"Processor({self._parts.model.name!r}, family={self.family!r})"

    @property
    def family(self) -> str:
        """The name of the model's family, such as "qwen3-vl"."""
        return self._parts.family.name

    @property
    def max_length(self) -> int | None:
        """The most tokens in a sample, or None."""
        return self._options.max_length

    @property
    def overflow(self) -> Overflow:
        """What is done with a longer one."""
        return self._options.overflow

    @property
    def chat_template(self) -> str:
        """The text of the template in use."""
        return self._parts.prompter.renderer.template.source

    @cached_property
    def template_inputs(self) -> frozenset[str]:
        """The variables that the model's templates read. A column with such a name sets one."""
        return frozenset().union(*(template.variables for template in self._parts.prompter.templates))

    @property
    def pad_token_id(self) -> int:
        """The id that batches are padded with."""
        return self._parts.batcher.pad_id

    @property
    def options(self) -> dict[str, Any]:
        """The options of `from_pretrained` that enter the fingerprint, apart from the template."""
        overrides = self._parts.overrides.describe()
        return self._options.describe() | overrides | {"fast_jpeg": self._builder.fast_jpeg}

    @property
    def unhashed_settings(self) -> dict[str, Any]:
        """The few settings of the model's files that `fingerprint` lacks. Prepared folders record them."""
        return unhashed_settings(self._parts.family)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids, the labels and the resized pixels."""
        return self._parts.fingerprint(self._options, self._builder.fast_jpeg)

    @property
    def model_input_names(self) -> list[str]:
        """The keys that a batch can have, apart from labels and position_ids."""
        outputs = self._parts.family.all_outputs
        return ["input_ids", "attention_mask", *(key for key, output in outputs.items() if output.join)]

    def __call__(
        self,
        messages: Messages,
        *,
        train: bool = False,
        tools: Tools = None,
        objects: Any = None,
        plain_text: bool = False,
        **options: Unpack[CallOptions],
    ) -> Sample:
        """Turn one conversation into a sample.

        Args:
            messages: Dicts with a "role" and a "content", which is text or a list of typed parts.
            train: Add labels for the answers. Without it, the sample is a prompt.
            tools: The schemas of the tools that the model may call.
            objects: The boxes and points that tags in the text stand for.
            plain_text: Join the texts with no chat template.
            **options: Those of `from_pretrained` from `max_pixels` to `template_variables`.

        Returns:
            NumPy arrays with no batch axis: input_ids, pixels, grids, and with `train`, labels.

        Raises:
            UsageError: A message is malformed, or the template would drop a part of it.
            TooLongError: It does not fit in `max_length`.
            NothingToLearnError: With `train`, no token has a label.
            LoadstoneError: Whatever `read_image`, `read_video` or `read_audio` raises for a medium.
        """
        return self.build(
            self.plan(messages, train=train, tools=tools, objects=objects, plain_text=plain_text, **options)
        )

    def plan(
        self,
        messages: Messages,
        *,
        train: bool = False,
        tools: Tools = None,
        objects: Any = None,
        plain_text: bool = False,
        **options: Unpack[CallOptions],
    ) -> Plan:
        """Return the exact tokens and sizes that a call would give, from the media's headers alone.

        `messages`, `train`, `tools`, `objects`, `plain_text` and `options` are as in a call. Raises as that
        does, except for damage past a header.
        """
        options = options if train else self._with_today(options)
        return self.plan_row(
            messages, train=train, tools=tools, objects=objects, plain_text=plain_text, **options
        )

    def _with_today(self, options: Any) -> Any:
        if not self._parts.prompter.prints_date:
            return options
        today, given = datetime.now().isoformat(timespec="minutes"), self._options.changed(options)
        return options | {"template_variables": {NOW: today, **(given.template_variables or {})}}

    def plan_row(
        self,
        messages: Any,
        *,
        train: bool = False,
        tools: Tools = None,
        objects: Any = None,
        plain_text: bool = False,
        **options: Any,
    ) -> Plan:
        """As `plan`, for datasets. A template that prints the date prints the same one on every day."""
        options = self._with_today(options) if self._dates_rows else options
        parts, chosen, train = self._parts, self._options.changed(options), flag("train", train)
        turns, regions = with_objects(parse_messages(messages), objects, train=train)
        chat = Chat(
            turns,
            parse_tools(tools),
            chosen.template_variables,
            flag("plain_text", plain_text),
        )
        probed = probe_media(media_of(chat.messages), parts.family, self._allow_urls, self.limits)
        return fit(Planner(parts.family, parts.prompter, chosen, self.limits, probed, train, regions), chat)

    def build(self, plan: Plan) -> Sample:
        """Decode the media of `plan`, and return its sample. Raises `FormatError` if one is damaged."""
        return self._builder.build(_checked(plan))

    def resize(self, plan: Plan) -> Resized:
        """The first half of `build`: return the media of `plan` in uint8. Raises as `build` does."""
        return self._builder.resize(_checked(plan))

    def finish(self, resized: Resized) -> Sample:
        """The second half of `build`: return the sample of `resized`."""
        return self._builder.finish(resized)

    def decode(self, ids: Any, *, skip_special_tokens: bool = False) -> str:
        """Return the text of `ids`, without special tokens if `skip_special_tokens`. -100 gives none."""
        row = np.atleast_1d(ids.tolist() if hasattr(ids, "tolist") else ids)
        if row.ndim != 1 or (row.size and (row.dtype.kind not in "iu" or row.max() >= 2**32)):
            raise UsageError("decode takes one row of token ids. For several rows, call batch_decode.")
        return self._parts.tokenizer.decode(row, skip_special_tokens)

    def spelled_tokens(self, text: str) -> list[str]:
        """The model's special tokens in `text`, which a message would give as plain text."""
        return self._parts.tokenizer.spelled_tokens(text)

    def batch_decode(
        self,
        rows: Iterable[Any],
        *,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool = False,
    ) -> list[str]:
        """Return the text of each of `rows`, with `skip_special_tokens` as in `decode`.

        Model cards pass `clean_up_tokenization_spaces=False`, which is accepted.
        """
        if flag("clean_up_tokenization_spaces", clean_up_tokenization_spaces):
            raise UsageError("The text is always given as written. Leave out clean_up_tokenization_spaces.")
        return [self.decode(row, skip_special_tokens=skip_special_tokens) for row in as_items("rows", rows)]


def _checked(plan: Plan) -> Plan:
    if not isinstance(plan, Plan):
        raise UsageError(f"A {type(plan).__name__} is not a plan. Give what proc.plan(messages) returned.")
    return plan
