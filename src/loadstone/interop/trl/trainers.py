"""TRL's three trainers, with what each needs beside the shared data path."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import trl

from loadstone.chat.data import ChatStream
from loadstone.chat.families.packing import LANGUAGE_MODELS
from loadstone.errors import UsageError
from loadstone.interop.trainers.common import replaced
from loadstone.interop.trl.base import Arguments, BatchTrainer, LoadstoneTrainer
from loadstone.interop.trl.batches import TOKENS, is_packed
from loadstone.interop.trl.prompts import PromptReader, Prompts, StreamedPrompts
from loadstone.interop.trl.rollouts import MediaRollouts

_MASKED_ATTENTION = ("sdpa", "eager", "flex_attention")


def _types_in(config: Mapping[str, Any]) -> set[str]:
    """The model types of a config and of those inside it."""
    inner = (_types_in(value) for value in config.values() if isinstance(value, Mapping))
    return {config.get("model_type") or ""}.union(*inner) - {""}


class SFTTrainer(BatchTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, which learns the assistant's turns, and packs samples with images and video too.

    `arguments` and `options` are TRL's. A dataset is any of loadstone's, or any data that `ChatDataset`
    reads. Such data is opened with `keep`, and with `processor` or a `Processor` as `processing_class`: by
    default the model's own. Raises `UsageError` for a setting that would have no effect.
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
        self.data_collator = replace(self._collator(), separate_rows=self._takes_separate_rows()).supervised
        sets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if self._settings.padding_free or any(map(is_packed, [self.train_dataset, *sets])):
            self.processor.check_packable()
            if reason := self._packing_refusal():
                raise UsageError(
                    f"Packed samples could see each other: {reason}. Leave out packing and padding_free."
                )

    def _packing_refusal(self) -> str:
        """What the processor cannot tell from the model's folder."""
        model, parallelism = self.model, getattr(self.accelerator, "parallelism_config", None)
        if parallelism is not None and parallelism.cp_enabled:
            return "context parallelism drops the mask between them"
        if hasattr(model, "active_peft_config"):
            if model.active_peft_config.is_prompt_learning:
                return "prompt tuning drops their positions"
            model = model.get_base_model()
        if any(kind.__module__.startswith("transformers_modules.") for kind in type(model).__mro__):
            return "the model runs code of its own, and not that of transformers"
        text, types = (
            model.config.get_text_config().model_type,
            _types_in(self.processor._parts.model.config.values),
        )
        is_alike = LANGUAGE_MODELS.get(text) == self.processor._parts.family.packing
        if types and types.isdisjoint({model.config.model_type, text}) and not is_alike:
            return f"the processor is that of another type of model than {text!r}"
        return ""

    def _takes_separate_rows(self) -> bool:
        """Flash attention and the kernels of layers with a state find samples only in a batch of one row."""
        attention = self.model.config.get_text_config()._attn_implementation
        return attention in _MASKED_ATTENTION and not self.processor._parts.family.packing.needs_kernels

    def _unpacked_collator(self) -> Any:
        return replace(self._collator(), padding_free=False).supervised

    def _packs(self, *, is_training: bool) -> bool:
        settings = self._settings
        return bool(
            settings.packing if is_training or settings.eval_packing is None else settings.eval_packing
        )

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """As TRL's, which counts a packed batch's padding, and each token once for each position axis."""
        if TOKENS not in inputs:
            return super().compute_loss(model, inputs, *others, **options)
        if len(inputs["input_ids"]) > 1 and not self._takes_separate_rows():
            raise UsageError(
                "The model's attention was changed after the trainer was made, so packed samples could see "
                "each other. Set it first."
            )
        counted = self._total_train_tokens
        result = super().compute_loss(
            model, {k: v for k, v in inputs.items() if k != TOKENS}, *others, **options
        )
        if self.model.training:
            tokens = int(self.accelerator.reduce(inputs[TOKENS], "sum")) // getattr(self, "_tp_size", 1)
            self._total_train_tokens: int = counted + tokens
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return result

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """transformers takes the sum of the mask for the tokens that are not padding."""
        super()._track_num_input_tokens(
            inputs | {"attention_mask": inputs[TOKENS]} if TOKENS in inputs else inputs
        )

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
        # For a conversation, TRL adds the template's end token to those at which generation stops.
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        return {"input_ids": [0], "labels": [0], "messages": turns, **self._images(given)}


class DPOTrainer(BatchTrainer, trl.DPOTrainer):  # type: ignore[misc]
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


class GRPOTrainer(LoadstoneTrainer, MediaRollouts):
    """TRL's `GRPOTrainer`, on a dataset with task="prompt", with `arguments` and `options` as TRL's.

    Reward functions get `reference`, the answers that were held back, and each kept column. Raises
    `MismatchError` for a prompt that TRL would tokenize otherwise than loadstone.
    """

    _task = "prompt"
    _config = trl.GRPOConfig
    _tokenizer_options: ClassVar[dict[str, str]] = {"padding_side": "left", "truncation_side": "left"}

    def _start_on(self, given: Arguments) -> dict[str, Any]:
        ours, theirs = self._variables(), self._settings.chat_template_kwargs or {}
        if clashes := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            raise UsageError(
                f"chat_template_kwargs and the Processor's template_variables differ in {clashes[0]}. "
                "Give it only to the Processor."
            )
        given["args"].chat_template_kwargs = ours | theirs
        self._allow_media(given)
        return {"prompt": [{"role": "user", "content": "a"}]}

    def _variables(self) -> dict[str, Any]:
        return dict(self.processor._options.template_variables or {})

    def _items(self, dataset: Any, *, packs: bool) -> Any:
        read = PromptReader(self.processing_class, (self.args.chat_template_kwargs, self._variables()))
        if isinstance(dataset, ChatStream) and not dataset.max_length:
            self.args.dataloader_num_workers = 0  # they would part a prompt's repeats
            return StreamedPrompts(dataset, read, self.num_generations_eval)
        if not hasattr(dataset, "chat"):
            raise UsageError(
                "GRPO needs each row's messages, which a prepared folder lacks. Give a ChatDataset."
            )
        return Prompts(dataset, read)

    def get_train_dataloader(self) -> Any:
        """As TRL's, which repeats the prompts only of its own kind of stream."""
        prompts = self.train_dataset
        if isinstance(prompts, StreamedPrompts):
            prompts = replace(
                prompts,
                completions=self.num_generations,
                group_size=self.args.generation_batch_size // self.num_generations,
                uses=self.num_iterations * self.args.steps_per_generation,
            )
        with replaced(self, "train_dataset", prompts):
            return super().get_train_dataloader()
