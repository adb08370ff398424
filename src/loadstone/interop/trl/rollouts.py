"""GRPO on prompts with video or audio. TRL hands its model only images, so loadstone makes these batches."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import trl

from loadstone.chat.processor import Processor
from loadstone.chat.resized import Resized
from loadstone.errors import UsageError
from loadstone.interop.trainers.common import replaced
from loadstone.interop.trl.batches import with_float_pixels
from loadstone.interop.trl.prompts import BEYOND_TRL, RESIZED

_OTHER_PATHS = (
    "use_vllm",
    "use_transformers_continuous_batching",
    "use_liger_kernel",
    "tools",
    "rollout_func",
)
"""With these, TRL generates or scores without the methods below."""


class MediaRollouts(trl.GRPOTrainer):  # type: ignore[misc]
    processor: Processor
    _prompts: list[Resized] | None = None
    """One for each row of the batch at hand, if any of them has video or audio."""

    def _allow_media(self, given: dict[str, Any]) -> None:
        """Change TRL's arguments, which assume that a processor's model has images and nothing else."""
        tokens, settings = self.processor._parts.family.placeholders, given["args"]
        tokenizer = getattr(given["processing_class"], "tokenizer", given["processing_class"])
        if not tokens.image:
            given["processing_class"] = tokenizer
        if tokens.video or tokens.audio:  # In a completion, such a token would have no medium.
            banned = {"suppress_tokens": tokenizer.convert_tokens_to_ids(list(tokens.repeated))}
            settings.generation_kwargs = banned | (settings.generation_kwargs or {})

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        is_ours = any(row[BEYOND_TRL] for row in inputs)
        hidden = (RESIZED, BEYOND_TRL, "images") if is_ours else (RESIZED, BEYOND_TRL)
        rows = [{key: value for key, value in row.items() if key not in hidden} for row in inputs]
        if not is_ours:
            return super()._generate_and_score_completions(rows)
        if used := [name for name in _OTHER_PATHS if getattr(self, name, None)]:
            raise UsageError(f"With {used[0]}, TRL would leave out a prompt's video and audio. Turn it off.")
        prompts = [row[RESIZED] for row in inputs]
        with replaced(self, "_prompts", prompts):
            # TRL shuffles and splits this list along with its own tensors.
            return super()._generate_and_score_completions(rows) | {RESIZED: prompts}

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if self._prompts is None:
            return super()._tokenize_prompts(prompts)
        media = self._media(self._prompts, self.pad_to_multiple_of)
        return [prompt.input_ids.tolist() for prompt in self._prompts], None, media

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        with replaced(self, "_prompts", inputs.get(RESIZED)):
            return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, model: Any, *given: Any, **options: Any) -> Any:
        forward = model if self._prompts is None else self._with_media(model, self._prompts)
        return super()._get_per_token_logps_and_entropies(forward, *given, **options)

    def _with_media(self, model: Any, prompts: list[Resized]) -> Callable[..., Any]:
        """TRL calls the model on one slice of the rows after the other."""
        remaining = iter(prompts)

        def forward(**inputs: Any) -> Any:
            rows = inputs["input_ids"].cpu().numpy()
            pairs = zip(islice(remaining, len(rows)), rows, strict=True)
            return model(**self._media([replace(prompt, input_ids=ids) for prompt, ids in pairs]) | inputs)

        return forward

    def _media(self, samples: list[Resized], multiple: int | None = None) -> dict[str, Any]:
        """All of a batch but the ids and their mask, which TRL pads on the left by itself."""
        batch = self.processor.collate(
            samples, framework="torch", padding_side="left", pad_to_multiple_of=multiple
        )
        del batch["input_ids"], batch["attention_mask"]
        return with_float_pixels(self.processor, self._prepare_input(batch), self.model.dtype)
