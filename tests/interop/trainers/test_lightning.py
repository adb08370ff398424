"""Lightning jobs that are interrupted and resumed end as uninterrupted ones without a run do."""

import signal
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from loadstone import Loader, LoadstoneWarning, Run
from loadstone.errors import MismatchError, UsageError
from loadstone.interop.trainers import attach
from loadstone.loading import Sampler
from tests.interop.trainers.jobs import (
    ONLY_OUR_WARNINGS,
    QUIET,
    TOKENS,
    Regression,
    assert_same_weights,
    curves,
    lightning_job,
    shuffled,
)

pytestmark = ONLY_OUR_WARNINGS
DATA = TOKENS.float()


class Noisy:
    def __init__(self, generator=None):
        self.generator = generator

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + (self.generator.random() if self.generator else torch.rand(()))


class Cosine(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Unfreeze(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Simple(Regression):
    def __init__(self, rate=0.01):
        super().__init__(rate)
        self.hparams.pop("activation", None)  # Lightning cannot load a class from its own checkpoints

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.hparams.rate)


def seeded():
    return torch.Generator().manual_seed(3)


def ours():
    return Loader(DATA, batch_size=3, shuffle=True, framework="torch")


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(DATA, 3, shuffle=True)


CASES = {
    "shuffled": {},
    "max_steps": {"max_steps": 14, "val_check_interval": 4},
    "Loader": {"loader": ours},
    "Loader in short epochs": {"loader": ours, "limit_train_batches": 6, "max_epochs": 5},
    "Loader that is measured early": {"loader": ours, "module": Cosine},
    "torchdata": {"loader": stateful},
    "Sampler": {"loader": lambda: DataLoader(DATA, 3, sampler=Sampler(DATA, shuffle=True), num_workers=1)},
    "loader's generator": {"loader": lambda: shuffled(generator=seeded())},
    "sampler's generator": {
        "loader": lambda: DataLoader(
            DATA, 3, sampler=WeightedRandomSampler(DATA[:, 0], 24, generator=seeded())
        )
    },
    "dataset's generator": {"loader": lambda: shuffled(Noisy(np.random.default_rng(0)))},
    "random workers": {"loader": lambda: shuffled(Noisy(), num_workers=1)},
    "persistent workers": {"loader": lambda: shuffled(num_workers=1, persistent_workers=True)},
    "weight averaging": {"callbacks": [pl.callbacks.EMAWeightAveraging]},
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_exactly(tmp_path, case):
    options = CASES[case]
    plain = lightning_job(**options)
    lightning_job(whole := Run.start(tmp_path / "whole"), **options)
    stops = [(2, "signal"), (4, "kill"), (5, "kill"), (8, "kill"), (10, "signal"), (12, "signal")]
    saved = []
    for at, how in [*stops, (None, None), (None, None)]:
        run = Run.start(tmp_path / "run", keep_best="validation/loss", stop_on=[signal.SIGTERM])
        model = lightning_job(run, at, how, **options)
        saved.append(run.steps[-1])
    last = plain.global_step
    assert saved == [2, 3, 3 if "short" in case else 4, 6, 10, 12, last, last]
    assert_same_weights(model, plain)
    assert curves(run) == curves(whole) and run.history("train").steps("loss") == list(range(1, last + 1))
    assert run.settings["model"]["activation"] == "<ReLU>" and run.best_step is not None


def test_random_numbers_of_persistent_workers_get_a_warning(tmp_path):
    loader = partial(shuffled, Noisy(), num_workers=1, persistent_workers=True)
    lightning_job(Run.start(tmp_path), 7, loader=loader)
    with pytest.warns(LoadstoneWarning, match="will not repeat"):
        lightning_job(Run.start(tmp_path), 7, loader=loader)


@pytest.mark.parametrize("rows", [TOKENS[:9], TOKENS.flip(0)], ids=["fewer", "reversed"])
@pytest.mark.parametrize("at", [4, None], ids=["stopped", "finished"])
def test_other_data_is_refused(tmp_path, rows, at):
    lightning_job(Run.start(tmp_path), at, max_epochs=1)
    with pytest.raises(MismatchError, match=r"other data: 24 samples.*check_data=False"):
        lightning_job(Run.start(tmp_path), loader=lambda: shuffled(rows), max_epochs=1)
    lightning_job(
        Run.start(tmp_path), loader=lambda: shuffled(rows), max_epochs=1, given={"check_data": False}
    )


def test_another_batch_size_is_refused_within_an_epoch(tmp_path):
    lightning_job(Run.start(tmp_path), 4)
    with pytest.raises(MismatchError, match="epoch of 8 batches, and this job's has 12"):
        lightning_job(Run.start(tmp_path), loader=lambda: DataLoader(DATA, 2))


def test_a_changed_rate_is_refused_and_more_epochs_are_recorded(tmp_path):
    lightning_job(Run.start(tmp_path), max_epochs=1)
    with pytest.raises(MismatchError, match=r"lr.*0\.001"):
        lightning_job(Run.start(tmp_path), module=partial(Regression, 0.001), max_epochs=1)
    with pytest.warns(LoadstoneWarning, match=r"trainer\.max_epochs: 1 -> 4") as caught:
        model = lightning_job(Run.start(tmp_path))
    assert "model.rate" not in str([str(each.message) for each in caught])
    assert_same_weights(model, lightning_job())


def test_a_job_that_stopped_early_stays_stopped(tmp_path):
    options = {"callbacks": [partial(pl.callbacks.EarlyStopping, "val_loss", 1e9, patience=1)]}
    first = lightning_job(Run.start(tmp_path), **options)
    assert_same_weights(lightning_job(run := Run.start(tmp_path), **options), first)
    assert run.steps[-1] == first.global_step == 8


def test_layers_that_were_unfrozen_stay_so(tmp_path):
    options = {"module": Simple, "callbacks": [Unfreeze]}
    for at in (7, 11, None):
        model = lightning_job(Run.start(tmp_path), at, **options)
    assert_same_weights(model, lightning_job(**options))


def test_averaging_that_cannot_resume_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Use Lightning's WeightAveraging"):
        lightning_job(Run.start(tmp_path), callbacks=[partial(pl.callbacks.StochasticWeightAveraging, 0.01)])


def test_the_steps_of_a_tuner_are_not_saved(tmp_path):
    trainer = pl.Trainer(max_epochs=1, limit_val_batches=0, default_root_dir=tmp_path, **QUIET)
    attach(trainer, run := Run.start(tmp_path / "run"), every_n_steps=5)

    Tuner(trainer).lr_find(module := Simple(), shuffled(), num_training=20, max_lr=1e-3, attr_name="rate")
    assert run.steps == []
    trainer.fit(module, shuffled())
    assert run.steps == [5, 8]
    with pytest.raises(UsageError, match="Tuner"):
        lightning_job(Run.start(tmp_path / "other"), callbacks=[pl.callbacks.LearningRateFinder])


def test_moments_follow_their_parameters_by_name(tmp_path):
    class Square(Regression):
        order = 1

        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))

        def configure_optimizers(self):
            return torch.optim.Adam(
                [p for layer in list(self.net)[:: self.order] for p in layer.parameters()]
            )

    plain = lightning_job(module=Square)
    lightning_job(Run.start(tmp_path), 8, module=Square)
    Square.order = -1
    assert_same_weights(lightning_job(Run.start(tmp_path), module=Square), plain)


def test_hooks_that_leave_weights_out_get_their_checkpoint_back(tmp_path):
    class Partial(Regression):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["net.0.weight"]

        def on_load_checkpoint(self, checkpoint):
            assert set(checkpoint["state_dict"]) == {"net.0.bias", "net.3.weight", "net.3.bias"}

    lightning_job(Run.start(tmp_path), 8, module=Partial)
    assert_same_weights(lightning_job(Run.start(tmp_path), module=Partial), lightning_job(module=Partial))


def test_secrets_among_hyperparameters_stay_out_of_the_run(tmp_path):
    def job(secret):
        more = {"hf_token": f"hf_{secret}", "data": f"https://me:{secret}@example.com/d", "max_tokens": 7}
        lightning_job(Run.start(tmp_path), module=partial(Regression, **more), max_epochs=1)

    job("FirstSecret")
    job("SecondSecret")  # a new token is no change of the job
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"Secret" in path.read_bytes()]
    assert Run.open(tmp_path).settings["model"]["max_tokens"] == 7


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    class Odd(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["odd"] = object()

        def training_step(self, batch, index):
            pytest.fail("a step was taken")

    with pytest.raises(UsageError, match="odd"):
        lightning_job(Run.start(tmp_path), module=Odd)


def test_a_version_that_lacks_a_private_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(pl.loops._TrainingEpochLoop, "_should_accumulate")
    with pytest.raises(UsageError, match="_should_accumulate"):
        attach(pl.Trainer(logger=False), Run.start(tmp_path))
