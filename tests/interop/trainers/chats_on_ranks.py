"""Chat jobs on two ranks. `matrix.py` runs them, since it has paid for the imports."""

import re
import signal
from itertools import chain

import torch.distributed as dist
import trl
from transformers import Trainer, TrainingArguments

from loadstone import ChatDataset, ChatStream, Run
from loadstone.interop.trl import SFTTrainer
from tests.interop.trainers.chats import llama, varied, write_processor, write_shards
from tests.interop.trainers.jobs import Interrupt, arguments, assert_same_weights, curves, train

ROWS = 12
JOBS = {
    "Trainer": (Trainer, ChatDataset, {}),
    "Trainer on a stream": (Trainer, ChatStream, {}),
    "packed": (SFTTrainer, ChatDataset, {"packing": True, "max_length": 99}),
    "stream": (SFTTrainer, ChatStream, {}),
}


def check(name, folder):
    kind, opened, options = JOBS[name]
    proc = write_processor(folder / f"model-{dist.get_rank()}")
    shards = write_shards(folder / f"shards-{dist.get_rank()}", ROWS)
    seen = []

    def start(run, at=None):
        data = opened(shards, proc, transform=varied, **({"shuffle": True} if opened is ChatStream else {}))
        config = TrainingArguments if kind is Trainer else trl.SFTConfig
        settings = {"max_steps": 6, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 2}
        args = arguments(folder / "out", config, ddp_backend="gloo", **settings | options)
        given = {"data_collator": proc.collator()} if kind is Trainer else {}
        trainer = kind(llama(), args, train_dataset=data, callbacks=[Interrupt(at, "signal")], **given)
        trainer.model.register_forward_pre_hook(
            lambda _, __, inputs: seen.extend(proc.decode(row) for row in inputs["input_ids"]),
            with_kwargs=True,
        )
        return train(trainer, run and Run.start(folder / run, stop_on=[signal.SIGTERM]))

    def questions():
        dist.all_gather_object(of_ranks := [None, None], re.findall(r"Why \d+", " ".join(seen)))
        seen.clear()
        return sorted(chain(*of_ranks))

    expected, asked = start("whole"), questions()
    if not options:  # two epochs, and the draws of no row come twice
        assert len(asked) == len(set(asked)) == 2 * ROWS
    if (kind, opened) != (Trainer, ChatStream):
        assert_same_weights(start(None).model, expected.model)
        assert questions() == asked
    for at in (2, 4, None):
        trainer = start("run", at)
    assert questions() == asked
    assert_same_weights(trainer.model, expected.model)
    assert curves(Run.open(folder / "run")) == curves(Run.open(folder / "whole"))
    if kind is SFTTrainer:
        held_out = ChatDataset(shards, proc).select(range(5))
        assert len(trainer.predict(held_out).predictions) == 5
        assert trainer.evaluate(ChatStream(shards, proc))["eval_loss"] > 0
