"""TRL accepts only a `datasets.Dataset`. So each trainer starts on one stand-in row, and then gets its data
and its collator through the attributes that the transformers `Trainer` makes public."""

import copy
import inspect
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import datasets
from transformers import AutoProcessor, Trainer

from loadstone.chat.data import ChatDataset, ChatStream, GroupedDataset, PackedDataset
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.messages.rows import Task
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneWarning, UsageError
from loadstone.interop.trainers.common import replaced
from loadstone.interop.trainers.data import set_epoch
from loadstone.interop.trainers.transformers_loader import TrainerLoader, stream_loader
from loadstone.interop.trl.batches import Collator, Items, sides_of, with_float_pixels
from loadstone.interop.trl.prompts import Prompts, StreamedPrompts


def as_transformers(processor: Processor, **options: Any) -> Any:
    """TRL insists on a processor of transformers, or for a model of text its tokenizer."""
    with tempfile.TemporaryDirectory(prefix="loadstone-") as folder:
        # The trainer's own saves warn of the options that transformers cannot follow.
        with warnings.catch_warnings(action="ignore", category=LoadstoneWarning):
            processor.save_pretrained(folder)
        if config := processor._parts.model.files.get("config.json"):
            shutil.copyfile(config, f"{folder}/config.json")
        return AutoProcessor.from_pretrained(folder, **options)


_BY_LENGTH = ("group_by_length", "batch_rebalance")
_STREAM_STATE = "stream_state.json"

Arguments = dict[str, Any]


def _each(data: Any, convert: Callable[[Any], Any]) -> Any:
    """Evaluation data may be missing, one set, or a dict of sets."""
    if isinstance(data, Mapping):
        return {name: convert(own) for name, own in data.items()}
    return None if data is None else convert(data)


def _source_of(data: Any) -> BaseChatDataset | ChatStream | None:
    """The dataset of single rows behind `data`, if it is one of loadstone's."""
    source = data.dataset if isinstance(data, PackedDataset | GroupedDataset) else data
    return source if isinstance(source, BaseChatDataset | ChatStream) else None


class LoadstoneTrainer(Trainer):  # type: ignore[misc]
    _task: ClassVar[Task]
    _config: ClassVar[Any]
    _refused: ClassVar[dict[str, str]] = {}
    """The arguments and settings that would have no effect, and what to do instead."""
    _tokenizer_options: ClassVar[dict[str, str]] = {}

    def __init__(
        self, *positional: Any, processor: Processor | None = None, keep: Iterable[str] = (), **named: Any
    ) -> None:
        given = inspect.signature(super().__init__).bind(*positional, **named).arguments
        settings = given["args"] = self._own_settings(given.get("args"))
        for name, instead in self._refused.items():
            if given.get(name) or getattr(settings, name, None):
                raise UsageError(f"{name} does not apply to loadstone's data. {instead}")
        train, evaluation = given.get("train_dataset"), given.get("eval_dataset")
        if train is None:
            raise UsageError("train_dataset is missing. Give a ChatDataset, or any data that one reads.")
        self.processor = self._choose_processor(processor, given)
        self._keep, self._settings = tuple(keep), copy.copy(settings)
        if isinstance(train, GroupedDataset) and settings.train_sampling_strategy not in _BY_LENGTH:
            settings.train_sampling_strategy = "group_by_length"
        train, evaluation = self._opened(train), _each(evaluation, self._opened)
        settings.remove_unused_columns = False
        # Dispatching a stream's batches from rank 0 would cut samples from their media.
        settings.accelerator_config = replace(settings.accelerator_config, dispatch_batches=False)
        if given.get("processing_class") is None:
            remote_code = getattr(settings, "trust_remote_code", False)
            given["processing_class"] = as_transformers(
                self.processor, trust_remote_code=remote_code, **self._tokenizer_options
            )
        stand_in = datasets.Dataset.from_list([self._start_on(given)])
        super().__init__(
            **given | {"train_dataset": stand_in, "eval_dataset": _each(evaluation, lambda _: stand_in)}
        )
        self.train_dataset = self._items(train, packs=self._packs(is_training=True))
        self.eval_dataset = _each(evaluation, self._for_evaluation)

    def _own_settings(self, args: Any) -> Any:
        """A copy. As in TRL, plain `TrainingArguments` will do."""
        if args is None or isinstance(args, self._config):
            return copy.copy(args) or self._config()
        return self._config(**args.to_dict() | {"hub_token": args.hub_token})

    @staticmethod
    def _choose_processor(processor: Processor | None, given: Arguments) -> Processor:
        if isinstance(given.get("processing_class"), Processor):
            named = given.pop("processing_class")
            if processor and processor.fingerprint != named.fingerprint:
                raise UsageError("processor and processing_class are different Processors. Give one of them.")
            processor = named
        source, model = _source_of(given["train_dataset"]), given["model"]
        if processor or source is not None:
            return processor or source.processor  # type: ignore[union-attr]
        options = getattr(given["args"], "model_init_kwargs", None) or {}
        name = model if isinstance(model, str) else model.name_or_path
        return Processor.from_pretrained(name, revision=options.get("revision"))

    def evaluate(self, eval_dataset: Any = None, *others: Any, **options: Any) -> Any:
        """As TRL's. `eval_dataset` is whatever the trainer itself takes."""
        if eval_dataset is None or self._names_a_set(eval_dataset):
            return super().evaluate(eval_dataset, *others, **options)
        with replaced(self, "eval_dataset", _each(eval_dataset, self._for_evaluation)):
            return super().evaluate(None, *others, **options)

    def predict(self, test_dataset: Any, *others: Any, **options: Any) -> Any:
        """As TRL's. `test_dataset` is what `evaluate` takes, and a dict of sets gives a dict of results.

        Each sample gets a row of predictions, in the dataset's order. So nothing is packed here.
        """
        if self._names_a_set(test_dataset):
            test_dataset = self.eval_dataset[test_dataset]
        predict = super().predict
        with replaced(self, "data_collator", self._unpacked_collator()):
            return _each(
                test_dataset,
                lambda data: predict(
                    self._items(_source_of(self._opened(data)), packs=False), *others, **options
                ),
            )

    def _names_a_set(self, data: Any) -> bool:
        return isinstance(data, str) and isinstance(self.eval_dataset, dict) and data in self.eval_dataset

    def _for_evaluation(self, data: Any) -> Any:
        return self._items(self._opened(data), packs=self._packs(is_training=False))

    def _opened(self, data: Any) -> Any:
        if isinstance(
            data, Items | Prompts | StreamedPrompts | GroupedDataset
        ):  # such as the trainer's own eval_dataset
            data = data.dataset
        if (source := _source_of(data)) is None:
            # TRL gives no template to a prompt and a completion that are strings.
            kind = ChatStream if isinstance(data, datasets.IterableDataset) else ChatDataset
            return kind(data, self.processor, task=self._task, keep=self._keep, plain_text=True)
        if source.task != self._task or source.train != (self._task != "prompt"):
            raise UsageError(
                f'{type(self).__name__} needs a dataset that was opened with task="{self._task}".'
            )
        if (
            source.processor is not self.processor
            and source.processor.fingerprint != self.processor.fingerprint
        ):
            raise UsageError(
                "The datasets of one trainer have different processors. Open them with the same one."
            )
        return data

    def _save(self, *given: Any, **options: Any) -> None:
        """Every checkpoint and final folder gets the processor that made the training inputs."""
        with replaced(self, "processing_class", self.processor):
            super()._save(*given, **options)

    def _run_epoch(self, *given: Any, epoch: int, **options: Any) -> None:
        set_epoch(self.train_dataset, epoch)
        super()._run_epoch(*given, epoch=epoch, **options)

    def _start_on(self, given: Arguments) -> dict[str, Any]:
        """The stand-in row. It may also turn off the settings that are followed here instead."""
        raise NotImplementedError

    def _items(self, dataset: Any, *, packs: bool) -> Any:
        raise NotImplementedError

    def _packs(self, *, is_training: bool) -> bool:
        return False

    def _unpacked_collator(self) -> Any:
        return self.data_collator


class BatchTrainer(LoadstoneTrainer):
    """A trainer whose batches loadstone builds."""

    _stream_loader: TrainerLoader | None = None

    def _items(self, dataset: Any, *, packs: bool) -> Any:
        max_length = self._settings.max_length
        if isinstance(dataset, ChatStream):
            stream = dataset.pack(max_length) if packs and not dataset.max_length else dataset
            return stream.with_items(partial(sides_of, max_length=None if stream.max_length else max_length))
        if packs and not isinstance(dataset, PackedDataset):
            dataset = PackedDataset(dataset, max_length=max_length)
        items = Items(dataset, max_length)
        items.check_lengths()
        return items

    def get_train_dataloader(self) -> Any:
        """As TRL's. Of a stream, each rank reads only its share."""
        if isinstance(self.train_dataset, ChatStream):
            self._stream_loader = stream_loader(self)
            return self._stream_loader
        return super().get_train_dataloader()

    def _save_rng_state(self, output_dir: str) -> None:
        """And a stream's place. The Trainer would read all earlier batches again, as those of one epoch."""
        super()._save_rng_state(output_dir)
        if self._stream_loader is not None and self.args.should_save:
            state = self._stream_loader.loader.state_dict()
            Path(output_dir, _STREAM_STATE).write_text(json.dumps(state), encoding="utf-8")

    def _init_training_state(
        self, max_steps: int, steps: int, epochs: int, folder: str | None, trial: Any
    ) -> Any:
        place = super()._init_training_state(max_steps, steps, epochs, folder, trial)
        path = Path(folder or "", _STREAM_STATE)
        if self._stream_loader is None or self.args.ignore_data_skip or not (folder and path.is_file()):
            return place
        if self.state.global_step >= max_steps:
            return epochs, 0
        return self._stream_loader.resume(json.loads(path.read_bytes())), 0

    def _collator(self) -> Collator:
        # On several ranks, one whose batch has no image would leave the others waiting in the vision tower.
        on_several_ranks = self.args.world_size > 1
        return Collator(
            self.processor, self.args.pad_to_multiple_of, self._settings.padding_free, on_several_ranks
        )

    def _images(self, given: Arguments) -> dict[str, Any]:
        """A column of images has TRL make its checks for vision models."""
        takes_images = any(key.startswith("pixel_values") for key in self.processor.model_input_names)
        return (
            {"images": []} if takes_images and hasattr(given["processing_class"], "image_processor") else {}
        )

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        items = self.train_dataset if train_dataset is None else train_dataset
        if self.args.train_sampling_strategy in _BY_LENGTH:  # transformers reads lengths only from a column
            items = datasets.Dataset.from_dict({self.args.length_column_name: items.lengths})
        return super()._get_train_sampler(items)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        """Grouping would shuffle the predictions."""
        with replaced(self.args, "train_sampling_strategy", "sequential"):
            return super()._get_eval_sampler(eval_dataset)

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if "position_ids" in inputs:  # DeepSpeed rounds every float, and some models' positions are floats
            prepared["position_ids"] = inputs["position_ids"].to(self.args.device)
        return with_float_pixels(self.processor, prepared, self.model.dtype)
