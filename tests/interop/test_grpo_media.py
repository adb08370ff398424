"""GRPO on prompts with audio and video, against the model's own results for each prompt alone."""

import copy

import pytest
import torch
import trl

from loadstone import ChatDataset
from loadstone.errors import UsageError
from loadstone.interop.trl import GRPOTrainer
from tests.chat.families.conversations import film, picture
from tests.chat.families.harness import tiny_model
from tests.chat.families.test_audio import talkie, tone
from tests.chat.support import user, video
from tests.interop.test_trl import Job


class Watched(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        self.batches.append(inputs)
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, model, *given, **options):
        result = super()._get_per_token_logps_and_entropies(model, *given, **options)
        self.batches[-1:] = [b | {"logps": result[0]} if "logps" not in b else b for b in self.batches[-1:]]
        return result


def trainer_of(job, chats, seen, **settings):
    def reward(completion_ids, **columns):
        seen.append(columns)
        return [float(sum(ids) % 7) for ids in completion_ids]

    banned = list(getattr(job.theirs, "tokenizer", job.theirs).added_tokens_decoder)
    settings |= {"num_generations": 2, "max_completion_length": 3, "learning_rate": 0.0}
    data = ChatDataset([{"prompt": chat, "answer": "7"} for chat in chats], job.processor, task="prompt")
    extra = {"reward_funcs": reward, "processing_class": None}
    trainer = job.trainer(
        Watched, trl.GRPOConfig, data, extra=extra, generation_kwargs={"suppress_tokens": banned}, **settings
    )
    trainer.batches = []
    return trainer


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen2.5-omni", "qwen3-omni", "gemma4", "qwen3-vl"])
def test_each_completion_is_drawn_and_scored_with_its_own_media(name, tmp_path):
    job, seen = Job(name, tmp_path), []
    row, proc, model = job.row, job.processor, copy.deepcopy(tiny_model(job.row))
    parts = [[], picture(row, 64, 64), film(row), [tone(9_000), tone(4_000, 1)] * row.hears]
    if "omni" in name:
        parts[0] = [video(talkie(), audio=True, max_pixels=4096)]
    chats = [[user(*own, "Well?" + " Well?" * at)] for at, own in enumerate(parts)]
    settings = {"gradient_accumulation_steps": 2, "num_iterations": 2, "top_k": 1, "pad_to_multiple_of": 8}
    trainer = trainer_of(job, chats, seen, steps_per_generation=2, **settings)
    trainer.train()
    assert seen[0]["reference"] == ["7"] * 8 and not any("loadstone" in key for key in seen[0])
    samples = {tuple(sample["input_ids"]): sample for sample in map(proc, chats)}
    assert len(trainer.batches) == 2
    for batch in trainer.batches:
        for at, logps in enumerate(batch["logps"]):
            prompt, answer = (
                batch[f"{key}_ids"][at][batch[f"{key}_mask"][at].bool()] for key in ("prompt", "completion")
            )
            alone = samples[tuple(prompt.tolist())] | {"input_ids": torch.cat([prompt, answer]).numpy()}
            with torch.no_grad():
                logits = model(**proc.collate([alone], framework="torch")).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1).gather(1, answer[:, None])[:, 0]
            torch.testing.assert_close(logps[: len(answer)], expected, rtol=0, atol=1e-3)
            logits[:, trainer.generation_kwargs["suppress_tokens"]] = -torch.inf
            assert torch.equal(logits.argmax(-1), answer)


def test_a_path_that_would_drop_the_sound_is_refused(tmp_path):
    trainer = trainer_of(Job("qwen2-audio", tmp_path), [[user(tone(4_000), "Well?")]] * 2, [])
    trainer.rollout_func = lambda prompts, trainer: {}
    with pytest.raises(UsageError, match="With rollout_func, TRL would leave out"):
        trainer.train()
