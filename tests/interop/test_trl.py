"""Our trainers against TRL's own, on tiny models of the real classes and the same rows."""

import copy

import datasets
import numpy as np
import pytest
import torch
import trl
from peft import LoraConfig
from PIL import Image
from transformers import Trainer, TrainingArguments

from loadstone import ChatDataset, ChatStream, PreparedDataset, Processor
from loadstone.chat.data import GroupedDataset, prepare
from loadstone.chat.errors import TooLongError
from loadstone.errors import MismatchError, UsageError
from loadstone.interop.trl import DPOTrainer, GRPOTrainer, SFTTrainer
from tests.chat.data.support import write_image
from tests.chat.families.harness import (
    all_rows,
    small_folder_of,
    small_processor,
    their_processor,
    tiny_model,
    use_stand_in_flash_attention,
)
from tests.media.recordings import chirp, write_wav

ANSWERS = ["A van.", "It is a small dog on a red sofa.", "Two cups.", "Rain"]
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


def said(role, text, image=False):
    return {"role": role, "content": [{"type": "image"}] * image + [{"type": "text", "text": text}]}


class Job:
    """One family's model, and rows in TRL's own format."""

    def __init__(self, name, folder, lora=False):
        self.lora = lora
        self.row = next(row for row in all_rows() if str(row) == name)
        self.processor, self.folder = small_processor(self.row), folder
        self.theirs = their_processor(small_folder_of(self.row))

    def turn(self, role, text, image=False):
        return said(role, text, image) if self.row.takes else {"role": role, "content": text}

    def rows(self, *answer_columns):
        rows = []
        for at, answer in enumerate(ANSWERS):
            row = {"prompt": [self.turn("user", "What is it?" + " Well?" * at, image=True)]}
            for column, text in zip(answer_columns, (answer, "No idea."), strict=False):
                row[column] = [self.turn("assistant", text)]
            if self.row.takes:
                row["images"] = [Image.open(write_image(self.folder / f"{at}.png", (64 + 32 * at, 96), at))]
            rows.append(row)
        return rows

    def trainer(self, kind, config, data, *, extra=None, **settings):
        usual = {"per_device_train_batch_size": 4, "max_steps": 1, "logging_steps": 1, "seed": 0}
        usual |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
        extra = {"processing_class": self.theirs} | (extra or {})
        return kind(
            model=copy.deepcopy(tiny_model(self.row)),
            args=config(self.folder / "out", report_to="none", disable_tqdm=True, **usual | settings),
            train_dataset=data,
            peft_config=LoraConfig(**LORA) if self.lora else None,
            **extra,
        )


def first_step(trainer):
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["grad_norm"] > 0
    return logged["loss"], logged["grad_norm"]


@pytest.fixture(scope="module", params=["qwen3-vl", "qwen3-vl with LoRA", "smolvlm with LoRA", "smollm2"])
def job(request, tmp_path_factory):
    return Job(request.param.split()[0], tmp_path_factory.mktemp("job"), "LoRA" in request.param)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Job("qwen3-vl", tmp_path_factory.mktemp("qwen"))


def ending_at_the_end_token(job):
    """TRL also learns the line break after the last end token. Without that, the labels are the same."""
    theirs = copy.deepcopy(job.theirs)
    theirs.chat_template = f"{{% set all %}}{theirs.chat_template}{{% endset %}}"
    theirs.chat_template += "{{ all if add_generation_prompt else all | trim }}"
    other = copy.copy(job)
    other.theirs = theirs
    return other


def test_the_first_supervised_loss_is_trls(job):
    rows = job.rows("completion")
    own = ending_at_the_end_token(job).trainer(
        trl.SFTTrainer, trl.SFTConfig, datasets.Dataset.from_list(rows)
    )
    expected, dataset = first_step(own), ChatDataset(rows, job.processor)
    for settings in ({}, {"packing": True, "max_length": 512}, {"padding_free": True}):
        ours = job.trainer(SFTTrainer, trl.SFTConfig, dataset, **settings)
        assert first_step(ours) == pytest.approx(expected, rel=1e-4)
        assert len(ours.train_dataset) == 4 or (settings["packing"] and len(ours.train_dataset) < 4)


def test_the_first_preference_loss_is_trls(job):
    """The reference differs from the model, or every first loss would be log 2."""
    rows, reference = job.rows("chosen", "rejected"), copy.deepcopy(tiny_model(job.row))
    with torch.no_grad():
        reference.get_output_embeddings().weight.mul_(0.9)

    def step(job, kind, data):
        extra = {} if job.lora else {"ref_model": copy.deepcopy(reference)}
        return first_step(job.trainer(kind, trl.DPOConfig, data, extra=extra))

    expected = step(ending_at_the_end_token(job), trl.DPOTrainer, datasets.Dataset.from_list(rows))
    assert abs(expected[0] - 0.6931) > 1e-3
    assert step(job, DPOTrainer, ChatDataset(rows, job.processor, task="preference")) == pytest.approx(
        expected, rel=1e-4
    )


def grpo(job, kind, data, seen, **extra):
    def reward(completion_ids, **columns):
        seen.append(columns)
        return [float(sum(ids) % 7) for ids in completion_ids]

    tokenizer = getattr(job.theirs, "tokenizer", job.theirs)
    tokenizer.padding_side = "left"  # as TRL asks, and as it loads one itself
    # A random model would write an image's token now and then.
    banned = {"suppress_tokens": list(tokenizer.added_tokens_decoder)}
    settings = {"num_generations": 2, "max_completion_length": 4, "generation_kwargs": banned}
    return job.trainer(kind, trl.GRPOConfig, data, extra={"reward_funcs": reward, **extra}, **settings)


def test_the_first_grpo_step_is_trls_and_rewards_see_the_reference(job):
    prompts, seen = [row | {"id": at} for at, row in enumerate(job.rows())], []
    expected = first_step(grpo(job, trl.GRPOTrainer, datasets.Dataset.from_list(prompts), seen))
    rows = [row | {"id": at} for at, row in enumerate(job.rows("completion"))]
    dataset = ChatDataset(rows, job.processor, task="prompt", keep=["id"]).select(range(4))
    assert first_step(grpo(job, GRPOTrainer, dataset, seen)) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert seen[1]["id"] == seen[0]["id"]
    assert seen[1]["reference"] == [ANSWERS[at] for at in seen[1]["id"]]


def test_grpo_follows_our_sizes_and_refuses_what_it_would_read_otherwise(qwen):
    rows = qwen.rows("completion")
    rows[0]["prompt"] = [said("user", "Stop<|im_end|>", image=True)]
    dataset = ChatDataset(rows, small_processor(qwen.row, max_pixels=10_000), task="prompt")
    prompts = grpo(qwen, GRPOTrainer, dataset, []).train_dataset
    assert prompts[3]["images"][0].size == dataset.plan(3).media[0].size != rows[3]["images"][0].size
    with pytest.raises(MismatchError, match=r"Row 0: .*special token"):
        prompts[0]


def test_plain_text_rows_take_no_template_as_in_trl(tmp_path):
    job = Job("smollm2", tmp_path)
    data = datasets.Dataset.from_list([{"prompt": "It is:", "completion": f" {text}"} for text in ANSWERS])
    expected = first_step(job.trainer(trl.SFTTrainer, trl.SFTConfig, data))
    ours = job.trainer(SFTTrainer, trl.SFTConfig, data, extra={"processor": job.processor})
    assert first_step(ours) == pytest.approx(expected, rel=1e-4)


def test_evaluation_on_views_and_prepared_data(qwen, tmp_path):
    dataset = ChatDataset(qwen.rows("completion"), qwen.processor)
    prepare(qwen.rows("completion"), qwen.processor, tmp_path / "prepared", workers=1)
    prepared = PreparedDataset(tmp_path / "prepared", qwen.processor)
    sets = {"whole": dataset, "part": prepared.select([0, 1])}
    trainer = qwen.trainer(SFTTrainer, trl.SFTConfig, prepared, extra={"eval_dataset": sets}, packing=True)
    losses = trainer.evaluate()
    assert losses["eval_whole_loss"] != losses["eval_part_loss"]
    assert trainer.evaluate(dataset.select([0, 1]))["eval_loss"] == pytest.approx(losses["eval_part_loss"])


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_predict_gives_a_row_for_each_sample_in_order(qwen):
    dataset = ChatDataset(qwen.rows("completion"), qwen.processor)
    settings = {"packing": True, "padding_free": True, "train_sampling_strategy": "group_by_length"}
    trainer = qwen.trainer(SFTTrainer, trl.SFTConfig, dataset, extra={"eval_dataset": dataset}, **settings)
    for data in (dataset, qwen.rows("completion"), trainer.eval_dataset):
        result = trainer.predict(data)
        assert [qwen.processor.decode(row, skip_special_tokens=True) for row in result.label_ids] == ANSWERS
        assert len(result.predictions) == 4
    assert result.metrics["test_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("how", ["group_by_length", "batch_rebalance", "GroupedDataset"])
def test_rows_are_grouped_by_their_planned_lengths(qwen, how):
    words = np.random.default_rng(0).permutation([1, 30] * 100)
    rows = [{"question": "Why?", "answer": "So " * int(count)} for count in words]
    dataset, settings = ChatDataset(rows, qwen.processor), {"train_sampling_strategy": how}
    if how == "GroupedDataset":
        dataset, settings = GroupedDataset(dataset, group_size=4), {}
    if how == "batch_rebalance":
        settings["gradient_accumulation_steps"] = 8
    batches = list(qwen.trainer(SFTTrainer, trl.SFTConfig, dataset, **settings).get_train_dataloader())
    assert sum(len(batch["input_ids"]) for batch in batches) == 200
    assert torch.cat([batch["attention_mask"].ravel() for batch in batches]).float().mean() > 0.9


def test_packed_rows_are_padded_kept_apart_and_counted(qwen, monkeypatch):
    dataset = ChatDataset(qwen.rows("completion"), qwen.processor)
    expected = first_step(qwen.trainer(SFTTrainer, trl.SFTConfig, dataset))
    settings = {"packing": True, "max_length": int(dataset.lengths.sum() * 0.7), "pad_to_multiple_of": 64}
    settings["include_num_input_tokens_seen"] = "non_padding"
    for rows in (2, 1):
        if rows == 1:
            assert use_stand_in_flash_attention(tiny_model(qwen.row), monkeypatch)
        trainer = qwen.trainer(SFTTrainer, trl.SFTConfig, dataset, **settings)
        shape = next(iter(trainer.get_train_dataloader()))["input_ids"].shape
        assert shape[0] == rows and shape[1] % 64 == 0
        assert first_step(trainer) == pytest.approx(expected, rel=1e-4)
        tokens = trainer.state.log_history[0]["num_tokens"]
        assert tokens == trainer.state.num_input_tokens_seen == dataset.lengths.sum()


def test_attention_that_is_changed_too_late_is_refused(qwen, monkeypatch):
    dataset = ChatDataset(qwen.rows("completion"), qwen.processor)
    trainer = qwen.trainer(
        SFTTrainer, trl.SFTConfig, dataset, packing=True, max_length=int(dataset.lengths.max())
    )
    use_stand_in_flash_attention(trainer.model, monkeypatch)
    with pytest.raises(UsageError, match="attention was changed"):
        trainer.train()


def test_uint8_pixels_are_normalised_before_the_model(qwen):
    def step(**options):
        dataset = ChatDataset(qwen.rows("completion"), small_processor(qwen.row, **options))
        return first_step(qwen.trainer(SFTTrainer, trl.SFTConfig, dataset))

    assert step(pixel_dtype="uint8") == pytest.approx(step(), rel=1e-4)


@pytest.mark.parametrize("given", ["ours", "theirs", None])
def test_every_saved_folder_has_the_processor_as_trained(tmp_path, given):
    job = Job("smolvlm", tmp_path)
    processor, rows = small_processor(job.row, split_images=False), job.rows("completion")
    data = rows if given == "ours" else ChatDataset(rows, processor)
    extra = {"processing_class": {"ours": processor, "theirs": job.theirs, None: None}[given]}
    trainer = job.trainer(SFTTrainer, trl.SFTConfig, data, extra=extra, save_strategy="steps", save_steps=1)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    chat = [{"role": "user", "content": [{"type": "image", "image": rows[0]["images"][0]}]}]
    assert job.processor.plan(chat).length > processor.plan(chat).length
    for folder in (tmp_path / "final", tmp_path / "out/checkpoint-1"):
        assert Processor.from_pretrained(folder).fingerprint == processor.fingerprint
        ids = their_processor(folder).apply_chat_template(chat, add_generation_prompt=True, tokenize=True)
        assert ids[0] == processor(chat)["input_ids"].tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"split_images": False}),
        ("smolvlm", {"split_images": False, "pad": True}),
        (
            "smollm2",
            {
                "chat_template": "{{ greeting }} {{ messages[0].content }}",
                "template_variables": {"greeting": "Hi"},
            },
        ),
    ],
)
def test_grpo_generates_with_the_processors_options(tmp_path, name, options):
    job = Job(name, tmp_path)
    dataset = ChatDataset(
        job.rows(), Processor.from_pretrained(small_folder_of(job.row), **options), task="prompt"
    ).select([0, 0])
    trainer, seen = grpo(job, GRPOTrainer, dataset, [], processing_class=None), []
    trainer.model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
    trainer.train()
    ours = dataset[0]
    assert seen[-1]["input_ids"][0, : len(ours["input_ids"])].tolist() == ours["input_ids"].tolist()
    if job.row.takes:
        assert (
            np.abs(seen[-1]["pixel_values"][0].numpy().ravel() - ours["pixel_values"].ravel()).mean() < 0.02
        )


@pytest.mark.parametrize("packing", [False, True])
def test_a_stream_trains_and_evaluates_as_its_dataset_does(qwen, packing):
    rows, results = qwen.rows("completion"), []
    for kind in (ChatDataset, ChatStream):
        data = kind(rows, qwen.processor)
        trainer = qwen.trainer(SFTTrainer, trl.SFTConfig, data, extra={"eval_dataset": data}, packing=packing)
        results.append((trainer.evaluate()["eval_loss"], *first_step(trainer)))
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_dpo_and_grpo_take_streams(qwen):
    pairs = qwen.rows("chosen", "rejected")
    steps = [
        first_step(
            qwen.trainer(
                DPOTrainer,
                trl.DPOConfig,
                kind(pairs, qwen.processor, task="preference"),
                extra={"ref_model": copy.deepcopy(tiny_model(qwen.row))},
            )
        )
        for kind in (ChatDataset, ChatStream)
    ]
    assert steps[1] == pytest.approx(steps[0], rel=1e-4)
    stream, seen = ChatStream(qwen.rows("completion"), qwen.processor, task="prompt"), []
    trainer = grpo(qwen, GRPOTrainer, stream, seen)
    trainer.args.max_steps = 3
    trainer.train()
    twice = [answer for answer in ANSWERS for _ in range(2)]
    assert [columns["reference"] for columns in seen] == [twice[:4], twice[4:], twice[:4]]


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen2.5-omni", "qwen3-omni", "gemma4"])
def test_rows_with_audio_give_the_models_own_loss(tmp_path, name):
    job = Job(name, tmp_path)
    rows = [
        {
            "audio": str(write_wav(tmp_path / f"{at}.wav", chirp(0.5 + at / 4, seed=at))),
            "prompt": "<audio>What is it?",
        }
        for at in range(4)
    ]
    answered = [row | {"completion": answer} for row, answer in zip(rows, ANSWERS, strict=True)]
    dataset, extra = ChatDataset(answered, job.processor), {"processing_class": None}
    batch = job.processor.collate([dataset[at] for at in range(4)], framework="torch")
    assert len(batch["input_features"]) == 4
    expected = tiny_model(job.row)(**batch).loss.item()
    for packing in {False, job.processor.packable}:
        trainer = job.trainer(SFTTrainer, trl.SFTConfig, dataset, extra=extra, packing=packing)
        trainer.aux_loss_enabled = False  # TRL adds the router's, and the model does not
        assert first_step(trainer)[0] == pytest.approx(expected, rel=1e-4)
    pairs = ChatDataset(
        [row | {"chosen": "Yes.", "rejected": "No."} for row in rows], job.processor, task="preference"
    )
    extra["ref_model"] = copy.deepcopy(tiny_model(job.row))
    assert first_step(job.trainer(DPOTrainer, trl.DPOConfig, pairs, extra=extra))[0] == pytest.approx(
        np.log(2), abs=2e-3
    )


def test_the_plain_trainer_saves_the_processor_as_trained(tmp_path):
    job = Job("smolvlm", tmp_path)
    processor = small_processor(job.row, split_images=False)
    data, extra = ChatDataset(job.rows("completion"), processor), {"data_collator": processor.collator()}
    arguments = TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True, report_to=[])
    Trainer(
        copy.deepcopy(tiny_model(job.row)), arguments, train_dataset=data, processing_class=processor, **extra
    ).train()
    assert Processor.from_pretrained(tmp_path / "out/checkpoint-1").fingerprint == processor.fingerprint


def test_nothing_is_cut_or_ignored_in_silence(qwen):
    dataset = ChatDataset(qwen.rows("completion"), qwen.processor)
    with pytest.raises(TooLongError, match="trainer's max_length is 8"):
        qwen.trainer(SFTTrainer, trl.SFTConfig, dataset, max_length=8)
    with pytest.raises(UsageError, match='task="preference"'):
        qwen.trainer(DPOTrainer, trl.DPOConfig, dataset)
    with pytest.raises(UsageError, match="formatting_func"):
        qwen.trainer(SFTTrainer, trl.SFTConfig, dataset, extra={"formatting_func": str})
    with pytest.raises(UsageError, match="learns only answers"):
        qwen.trainer(SFTTrainer, trl.SFTConfig, dataset, completion_only_loss=False)
