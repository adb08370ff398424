"""Tiny jobs for the real trainers. Each stops where it is told to, as if it were killed or signalled."""

import logging
import signal
from contextlib import suppress

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from loadstone.interop.trainers import attach

TOKENS = torch.randint(1, 20, (24, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
ONLY_OUR_WARNINGS = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "error::loadstone.errors.LoadstoneWarning"
)

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Killed(Exception):
    pass


def interrupt(how):
    if how == "signal":
        signal.raise_signal(signal.SIGTERM)
    else:
        raise Killed


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def curves(run):
    histories = {split: run.history(split) for split in ("train", "validation")}
    return {
        (split, name): (history.steps(name), values)
        for split, history in histories.items()
        for name, values in history.items()
        if not name.endswith(("runtime", "per_second", "time"))
    }


class Interrupt(TrainerCallback):
    def __init__(self, at, how):
        self.at, self.how = at, how

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.at:
            interrupt(self.how)


def gpt2():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config)


def arguments(folder, kind=TrainingArguments, **options):
    usual = {"max_steps": 10, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    usual |= {"logging_steps": 3, "save_steps": 2, "learning_rate": 0.1}
    usual |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False}
    return kind(str(folder), **usual | options)


def hf_trainer(folder, at=None, how=None, *, given=None, kind=Trainer, **options):
    """`given` goes to the trainer, and `options` to its arguments."""
    args = arguments(folder, **{"eval_steps": 2, "eval_strategy": "steps"} | options)
    given = {"model": gpt2(), "train_dataset": ROWS, "eval_dataset": ROWS[:4]} | (given or {})
    trainer = kind(args=args, **given)
    trainer.add_callback(Interrupt(at, how))
    return trainer


def train(trainer, run=None, *given, **options):
    if run:
        attach(trainer, run, **options)
    with suppress(Killed):
        trainer.train(*given)
    if run:
        run.close()
    return trainer


class Regression(pl.LightningModule):
    at = how = None

    def __init__(self, rate=0.1, activation=nn.ReLU, **more):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(5, 8), activation(), nn.Dropout(), nn.Linear(8, 1))

    def training_step(self, batch, index):
        if self.global_step + 1 == self.at:
            interrupt(self.how)
        self.log("train_loss", loss := (self.net(batch[:, 1:])[:, 0] - batch[:, 0]).square().mean())
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.net(batch[:, 1:]).square().mean(), sync_dist=True)

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def shuffled(rows=TOKENS, **options):
    return DataLoader(rows.float() if torch.is_tensor(rows) else rows, 3, shuffle=True, **options)


def lightning_job(run=None, at=None, how=None, *, module=Regression, loader=shuffled, given=None, **options):
    """`given` goes to `attach`, and `options` to the trainer."""
    torch.manual_seed(0)
    options = {"max_epochs": 4, "accumulate_grad_batches": 2, "log_every_n_steps": 1} | QUIET | options
    options["callbacks"] = [make() for make in options.get("callbacks", ())]
    model, trainer = module(), pl.Trainer(accelerator="cpu", enable_model_summary=False, **options)
    model.at, model.how = at, how
    if run:
        attach(trainer, run, every_n_steps=3, **given or {})
    training = loader()
    workers = {name: getattr(training, name, 0) for name in ("num_workers", "persistent_workers")}
    try:
        with suppress(Killed, SystemExit):
            trainer.fit(model, training, DataLoader(TOKENS.float(), 12, **workers))
    finally:
        if run:
            run.close()
    return model
