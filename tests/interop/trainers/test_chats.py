"""Jobs on loadstone's own datasets and streams resume exactly, and their runs keep the processor."""

import signal
from functools import partial

import datasets
import lightning.pytorch as pl
import pytest
import torch
import trl
from peft import PromptTuningConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from loadstone import ChatDataset, ChatStream, Loader, Processor, Run, convert
from loadstone.chat.data import PackedDataset
from loadstone.errors import MismatchError, UsageError
from loadstone.interop.trainers import attach
from loadstone.interop.trl import DPOTrainer, GRPOTrainer, SFTTrainer
from tests.interop.trainers.chats import llama, varied, write_shards
from tests.interop.trainers.jobs import (
    ONLY_OUR_WARNINGS,
    ROWS,
    Interrupt,
    arguments,
    assert_same_weights,
    curves,
    gpt2,
    hf_trainer,
    interrupt,
    lightning_job,
    train,
)

pytestmark = ONLY_OUR_WARNINGS
# At two batches of three a step, the first stop is at an epoch's last whole step, and the others after it.
STOPS = [(1, "signal"), (2, "signal"), (4, "kill"), (5, "signal"), (7, "kill"), (None, None)]


def job(kind, data, proc, folder, at=None, how=None, **options):
    given = {"train_dataset": data, "callbacks": [Interrupt(at, how)]}
    if kind is Trainer:
        given["data_collator"] = proc.collator()
    if kind is GRPOTrainer:
        given["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]
        options |= {"num_generations": 2, "max_completion_length": 2, "num_iterations": 2}
    config = {Trainer: TrainingArguments, SFTTrainer: trl.SFTConfig, GRPOTrainer: trl.GRPOConfig}[kind]
    return kind(
        model=llama(), args=arguments(folder, config, max_steps=8, learning_rate=0.01, **options), **given
    )


def assert_resumes(make, tmp_path):
    expected = train(make(None, None), whole := Run.start(tmp_path / "whole"))
    for at, how in STOPS:
        trainer = train(make(at, how), run := Run.start(tmp_path / "run", stop_on=[signal.SIGTERM]))
    assert_same_weights(trainer.model, expected.model)
    assert curves(run) == curves(whole) and run.steps[-1] == trainer.args.max_steps
    return expected


@pytest.mark.parametrize(
    ("kind", "opened", "rows", "options"),
    [
        (Trainer, ChatStream, 12, {}),
        (Trainer, ChatStream, 14, {"save_strategy": "epoch"}),
        (Trainer, ChatDataset, 12, {}),
        (SFTTrainer, ChatStream, 30, {"packing": True, "max_length": 99}),
        (SFTTrainer, ChatDataset, 12, {"train_sampling_strategy": "group_by_length"}),
        (GRPOTrainer, ChatStream, 7, {}),
        (GRPOTrainer, ChatDataset, 7, {}),
    ],
)
def test_a_trainer_resumes_exactly_over_several_epochs(tmp_path, proc, kind, opened, rows, options):
    shards = write_shards(tmp_path / "shards", rows)
    chosen = {"task": "prompt" if kind is GRPOTrainer else "sft", "transform": varied}
    chosen |= {"shuffle": True} if opened is ChatStream else {}
    assert_resumes(
        lambda *stop: job(kind, opened(shards, proc, **chosen), proc, tmp_path / "out", *stop, **options),
        tmp_path,
    )
    assert Processor.from_pretrained(tmp_path / "run/files").fingerprint == proc.fingerprint


@pytest.mark.parametrize("rows", [12, 14])
def test_a_stream_resumes_from_a_checkpoint_folder_too(tmp_path, proc, rows):
    def start(folder, at=None, resume=None):
        stream = ChatStream(write_shards(tmp_path / "shards", rows), proc, shuffle=True, transform=varied)
        return train(job(SFTTrainer, stream, proc, tmp_path / folder, at, save_steps=1), None, resume).model

    start("out", 3)
    for at in (4, 6, None):
        model = start("out", at, True)
    assert_same_weights(model, start("whole"))


def test_packs_of_a_transform_resume_exactly(tmp_path, proc):
    def make(*stop):
        dataset = ChatDataset(write_shards(tmp_path / "shards", 16), proc, transform=varied)
        return job(SFTTrainer, dataset, proc, tmp_path / "out", *stop, packing=True, max_length=99)

    assert_resumes(make, tmp_path)


def test_a_reference_model_that_follows_the_model_is_saved(tmp_path, proc):
    rows = [{"prompt": f"Why {at}?", "chosen": "So.", "rejected": "No."} for at in range(12)]
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 5, "learning_rate": 0.01}

    def start(name, at=None):
        args, data = (
            arguments(tmp_path / "out", trl.DPOConfig, **options),
            ChatDataset(rows, proc, task="preference"),
        )
        trainer = DPOTrainer(llama(), llama(), args, train_dataset=data, callbacks=[Interrupt(at, "kill")])
        return train(trainer, Run.start(tmp_path / name)).model

    start("run", 4)
    assert_same_weights(model := start("run"), start("whole"))
    convert(tmp_path / "run", tmp_path / "export")
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "export"), model)


@pytest.mark.parametrize("how", ["alone", "packed", "beside a stock tokenizer"])
def test_the_final_folder_has_the_collators_processor(tmp_path, proc, how):
    data, collator, stock = ChatDataset(write_shards(tmp_path / "shards", 3), proc), proc.collator(), None
    if how == "packed":
        collator = (data := PackedDataset(data)).collator()
    if "stock" in how:
        proc.save_pretrained(tmp_path / "stock")
        stock = AutoTokenizer.from_pretrained(tmp_path / "stock")
    trainer = Trainer(llama(), arguments(tmp_path / "out"), collator, data, processing_class=stock)
    if stock:
        attach(trainer, Run.start(tmp_path / "run"))
    trainer.save_model(tmp_path / "final")
    assert Processor.from_pretrained(tmp_path / "final").fingerprint == proc.fingerprint


@pytest.mark.parametrize("cause", ["prompt tuning", "code of its own", "another type"])
def test_packing_is_refused_where_the_live_model_would_leak(tmp_path, proc, cause):
    model, data = llama(), ChatDataset(write_shards(tmp_path / "shards", 3), proc)
    if cause == "prompt tuning":
        model = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    elif cause == "code of its own":
        model.__class__ = type("Own", (type(model),), {"__module__": "transformers_modules.own"})
    else:
        model = gpt2()
    with pytest.raises(UsageError, match=f"see each other.*{cause}"):
        SFTTrainer(model, arguments(tmp_path / "out", trl.SFTConfig), train_dataset=PackedDataset(data))


def test_a_trainer_resumes_exactly_on_another_librarys_stream(tmp_path):
    def make(*stop):
        rows = datasets.Dataset.from_list(ROWS[:14]).to_iterable_dataset(2).shuffle(seed=0)
        return hf_trainer(tmp_path / "out", *stop, given={"train_dataset": rows})

    assert_same_weights(assert_resumes(make, tmp_path).model, train(make(None, None)).model)


def test_a_resumed_stream_is_not_read_again(tmp_path, proc):
    def count(chat, rng):
        seen.append(chat["messages"][0]["content"])
        return chat

    shards, seen = write_shards(tmp_path / "shards", 48), []
    for at in (5, None):
        stream = ChatStream(shards, proc, transform=count, shuffle=True)
        trainer = job(Trainer, stream, proc, tmp_path / "out", at, "signal")
        train(trainer, Run.start(tmp_path / "run", stop_on=[signal.SIGTERM]))
    assert len(seen) == len(set(map(str, seen))) == 48


@pytest.mark.parametrize("opened", [ChatDataset, ChatStream])
def test_other_rows_are_refused(tmp_path, proc, opened):
    def start(rows):
        data = opened(write_shards(tmp_path / f"{rows}", rows), proc)
        train(job(SFTTrainer, data, proc, tmp_path / "out", 3), Run.start(tmp_path / "run"))

    start(24)
    with pytest.raises(MismatchError, match="other data"):
        start(9)


class Chats(pl.LightningModule):
    at = how = None

    def __init__(self):
        super().__init__()
        self.model = llama()

    def training_step(self, batch):
        if self.global_step + 1 == self.at:
            interrupt(self.how)
        self.log("train_loss", loss := self.model(**batch).loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize("loading", ["Loader", "DataLoader", "workers"])
def test_lightning_resumes_exactly_on_a_stream(tmp_path, proc, loading):
    shards = write_shards(tmp_path / "shards", 20)

    def loader():
        stream = ChatStream(shards, proc, shuffle=True, transform=varied)
        if loading == "Loader":
            return Loader(stream, batch_size=3, framework="torch")
        workers = {"num_workers": 1, "persistent_workers": True} if loading == "workers" else {}
        return DataLoader(stream, 3, collate_fn=proc.collator(), **workers)

    fit = partial(lightning_job, module=Chats, loader=loader, max_epochs=3, limit_val_batches=0)
    expected = fit(whole := Run.start(tmp_path / "whole"))
    for at, how in [*STOPS[:-1], (11, "signal"), (None, None)]:
        model = fit(run := Run.start(tmp_path / "run", stop_on=[signal.SIGTERM]), at, how)
    assert_same_weights(model, expected)
    assert curves(run) == curves(whole) and run.steps[-1] == 12
    assert_same_weights(model, fit())
