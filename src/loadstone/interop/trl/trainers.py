"""TRL accepts only a `datasets.Dataset`. So each trainer starts on one stand-in row, and then gets its data
and its collator through the attributes that the transformers `Trainer` makes public."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from loadstone.chat.data import ChatDataset, PackedDataset
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.messages.rows import Task
from loadstone.chat.processor import Processor
from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.interop.trl.batches import Collator, Items
from loadstone.interop.trl.prompts import Prompts

trl = require("trl", "loadstone.interop.trl")

Arguments = dict[str, Any]


def _each(data: Any, convert: Callable[[Any], Any]) -> Any:
    """Evaluation data may be missing, one set, or a dict of sets."""
    if isinstance(data, Mapping):
        return {name: convert(own) for name, own in data.items()}
    return None if data is None else convert(data)


def _examples(dataset: BaseChatDataset | PackedDataset) -> BaseChatDataset:
    return dataset.dataset if isinstance(dataset, PackedDataset) else dataset


class _FedByLoadstone:
    _task: ClassVar[Task]
    _config: ClassVar[Any]
    _refused: ClassVar[dict[str, str]]
    """The arguments and settings that would have no effect, and what to do instead."""

    args: Any
    processing_class: Any

    def __init__(
        self, *positional: Any, processor: Processor | None = None, keep: Iterable[str] = (), **named: Any
    ) -> None:
        given = inspect.signature(super().__init__).bind(*positional, **named).arguments
        settings = given["args"] = copy.copy(given.get("args")) or self._config()
        for name, instead in self._refused.items():
            if given.get(name) or getattr(settings, name, None):
                raise UsageError(f"{name} does not apply to loadstone's data. {instead}")
        train, evaluation = given.get("train_dataset"), given.get("eval_dataset")
        if train is None:
            raise UsageError("train_dataset is missing. Give a ChatDataset, or any data that one reads.")
        if isinstance(train, BaseChatDataset | PackedDataset):
            processor = processor or _examples(train).processor
        model = given["model"]
        self._processor = processor or Processor.from_pretrained(getattr(model, "name_or_path", model))
        self._keep, self._settings = tuple(keep), copy.copy(settings)
        train, evaluation = self._opened(train), _each(evaluation, self._opened)
        settings.remove_unused_columns = False
        stand_in = require("datasets", "loadstone.interop.trl").Dataset.from_list([self._start_on(given)])
        super().__init__(
            **given | {"train_dataset": stand_in, "eval_dataset": _each(evaluation, lambda _: stand_in)}
        )
        self.train_dataset = self._items(train, is_training=True)
        self.eval_dataset = _each(evaluation, lambda dataset: self._items(dataset, is_training=False))

    def evaluate(self, eval_dataset: Any = None, *others: Any, **options: Any) -> Any:
        """As TRL's. `eval_dataset` is whatever the trainer itself takes."""
        evaluate = super().evaluate  # type: ignore[misc]
        if eval_dataset is None or (isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict)):
            return evaluate(eval_dataset, *others, **options)
        own = self.eval_dataset
        self.eval_dataset = _each(
            eval_dataset, lambda data: self._items(self._opened(data), is_training=False)
        )
        try:
            return evaluate(None, *others, **options)
        finally:
            self.eval_dataset = own

    def _opened(self, data: Any) -> Any:
        if not isinstance(data, BaseChatDataset | PackedDataset):
            # TRL gives no template to a prompt and a completion that are strings.
            return ChatDataset(data, self._processor, task=self._task, keep=self._keep, plain_text=True)
        dataset = _examples(data)
        if dataset.task != self._task or dataset.train != (self._task != "prompt"):
            raise UsageError(
                f'{type(self).__name__} needs a dataset that was opened with task="{self._task}".'
            )
        if (
            dataset.processor is not self._processor
            and dataset.processor.fingerprint != self._processor.fingerprint
        ):
            raise UsageError(
                "The datasets of one trainer have different processors. Open them with the same one."
            )
        return data

    def _start_on(self, given: Arguments) -> dict[str, Any]:
        """The stand-in row. It may also turn off the settings that are followed here instead."""
        raise NotImplementedError

    def _items(self, dataset: Any, *, is_training: bool) -> Any:
        return Items(dataset, self._settings.max_length)

    def _collator(self) -> Collator:
        # On several ranks, one whose batch has no image would leave the others waiting in the vision tower.
        on_several_ranks = self.args.world_size > 1
        return Collator(
            self._processor, self.args.pad_to_multiple_of, self._settings.padding_free, on_several_ranks
        )

    def _images(self, given: Arguments) -> dict[str, Any]:
        """A column of images has TRL make its checks for vision models."""
        theirs = given.get("processing_class")
        takes_images = any(key.startswith("pixel_values") for key in self._processor.model_input_names)
        return (
            {"images": []} if takes_images and (theirs is None or hasattr(theirs, "image_processor")) else {}
        )


class SFTTrainer(_FedByLoadstone, trl.SFTTrainer):  # type: ignore[name-defined,misc]
    """TRL's `SFTTrainer`, which learns the assistant's turns, and packs samples with images and video too.

    `arguments` and `options` are TRL's. A dataset is a `ChatDataset`, a `PreparedDataset`, a view or a
    `PackedDataset`, or any data that `ChatDataset` reads. Such data is opened with `processor`, by default
    the model's own, and with `keep`. Raises `UsageError` for a setting that would have no effect.
    """

    _task = "sft"
    _config = trl.SFTConfig
    _refused: ClassVar[dict[str, str]] = {
        "data_collator": "Leave it out.",
        "formatting_func": "Map the columns with columns= on the ChatDataset.",
        "chat_template_path": "Pass chat_template= to the Processor.",
        "eos_token": "The chat template decides what ends a turn.",
    }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.data_collator = self._collator().supervised

    def _start_on(self, given: Arguments) -> dict[str, Any]:
        settings = given["args"]
        if settings.completion_only_loss is False or (
            settings.packing and settings.packing_strategy != "bfd"
        ):
            raise UsageError(
                "loadstone learns only answers, and packs whole samples. Leave out "
                "completion_only_loss=False and packing_strategy."
            )
        settings.packing = settings.eval_packing = settings.padding_free = settings.assistant_only_loss = (
            False
        )
        settings.dataset_kwargs = {"skip_prepare_dataset": True}
        return {"input_ids": [0], "labels": [0], **self._images(given)}

    def _items(self, dataset: Any, *, is_training: bool) -> Any:
        settings = self._settings
        packs = settings.packing if is_training or settings.eval_packing is None else settings.eval_packing
        if packs and not isinstance(dataset, PackedDataset):
            dataset = PackedDataset(dataset, max_length=settings.max_length)
        return Items(dataset, settings.max_length)


class DPOTrainer(_FedByLoadstone, trl.DPOTrainer):  # type: ignore[name-defined,misc]
    """TRL's `DPOTrainer`, on a dataset with task="preference".

    `arguments` and `options` are as for `SFTTrainer`, and it raises as that does.
    """

    _task = "preference"
    _config = trl.DPOConfig
    _refused: ClassVar[dict[str, str]] = {
        "data_collator": "Leave it out.",
        "precompute_ref_log_probs": "Leave it out, as TRL itself asks for images.",
    }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.data_collator = self._collator().preference

    def _start_on(self, given: Arguments) -> dict[str, Any]:
        return {"prompt": "a", "chosen": " b", "rejected": " c", **self._images(given)}


class GRPOTrainer(_FedByLoadstone, trl.GRPOTrainer):  # type: ignore[name-defined,misc]
    """TRL's `GRPOTrainer`, on a dataset with task="prompt", with `arguments` and `options` as TRL's.

    Reward functions get `reference`, the answers that were held back, and each kept column. Raises
    `MismatchError` for a prompt that TRL would tokenize otherwise than loadstone.
    """

    _task = "prompt"
    _config = trl.GRPOConfig
    _refused: ClassVar[dict[str, str]] = {}

    def _start_on(self, given: Arguments) -> dict[str, Any]:
        return {"prompt": [{"role": "user", "content": "a"}]}

    def _items(self, dataset: Any, *, is_training: bool) -> Any:
        if not hasattr(dataset, "chat"):
            raise UsageError(
                "GRPO needs each row's messages, which a prepared folder lacks. Give a ChatDataset."
            )
        return Prompts(dataset, self.processing_class, self._settings.chat_template_kwargs or {})
