"""Trainer jobs that are interrupted and resumed end as uninterrupted ones without a run do."""

import signal
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import RandomSampler
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, default_data_collator

from loadstone import LoadstoneWarning, Run, convert
from loadstone.errors import MismatchError, UsageError
from loadstone.interop.trainers import attach
from tests.interop.trainers.jobs import (
    ONLY_OUR_WARNINGS,
    ROWS,
    assert_same_weights,
    curves,
    gpt2,
    hf_trainer,
    train,
)

pytestmark = ONLY_OUR_WARNINGS


class OwnGenerator(Trainer):
    def _get_train_sampler(self, dataset=None):
        return RandomSampler(self.train_dataset, generator=torch.Generator().manual_seed(3))


class OwnFile(Trainer):
    """It keeps a number in its checkpoints' folders, as TRL's GRPOTrainer does."""

    weight = 1.0

    def compute_loss(self, *given, **options):
        self.weight *= 0.9 if self.model.training else 1
        loss = super().compute_loss(*given, **options)
        return loss * self.weight if self.model.training else loss

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "w").write_text(repr(self.weight))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.weight = float(Path(checkpoint, "w").read_text())


class Freeze(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.transformer.wpe.requires_grad_(False)


def masking(rows):
    batch = default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.3)}


CASES = {
    "usual": {},
    "a sampler's generator": {"kind": OwnGenerator},
    "an order from the global generator": {"train_sampling_strategy": "group_by_length"},
    "a random collator": {"given": {"data_collator": masking}},
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "evaluation after each epoch": {"eval_strategy": "epoch"},
    "evaluation at each start": {"eval_on_start": True},
    "a callback that freezes a layer": {"given": {"callbacks": [Freeze]}},
    "a subclass with a file of its own": {"kind": OwnFile},
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_exactly(tmp_path, case):
    options = CASES[case]
    plain = train(hf_trainer(tmp_path / "plain", **options))
    train(hf_trainer(tmp_path / "out", **options), whole := Run.start(tmp_path / "whole"))
    stops = [(1, "signal", 1), (4, "kill", 2), (5, "kill", 4), (7, "signal", 7), *[(None, None, 10)] * 2]
    for at, how, saved in stops:
        run = Run.start(tmp_path / "run", settings={"own": 1}, stop_on=[signal.SIGTERM], background=True)
        trainer = train(hf_trainer(tmp_path / "out", at, how, **options), run)
        assert run.steps[-1] == saved
    assert_same_weights(trainer.model, plain.model)
    if case == "evaluation at each start":  # which also scores the steps where the job stopped
        assert run.history("validation").steps() == [0, 1, 2, 4, 6, 7, 8, 10]
        return
    assert curves(run) == curves(whole) and run.history("train").steps("loss") == [3, 6, 9]
    assert (run.settings["own"], run.settings["trainer"]["learning_rate"]) == (1, 0.1)
    assert not list(tmp_path.glob("out/*"))


def test_random_numbers_of_workers_get_a_warning(tmp_path):
    options = {"given": {"data_collator": masking}, "dataloader_num_workers": 1, "max_steps": 3}
    train(hf_trainer(tmp_path / "out", 3, **options), Run.start(tmp_path / "run"))
    with pytest.warns(LoadstoneWarning, match="will not repeat"):
        train(hf_trainer(tmp_path / "out", **options), Run.start(tmp_path / "run"))


@pytest.mark.parametrize("rows", [ROWS[:9], ROWS[::-1]], ids=["fewer", "reversed"])
@pytest.mark.parametrize("at", [3, None], ids=["stopped", "finished"])
def test_other_data_is_refused(tmp_path, rows, at):
    train(hf_trainer(tmp_path / "out", at, max_steps=3), Run.start(tmp_path / "run"))
    trainer = hf_trainer(tmp_path / "out", max_steps=3, given={"train_dataset": rows})
    with pytest.raises(MismatchError, match=r"other data: 24 samples.*check_data=False"):
        train(trainer, Run.start(tmp_path / "run"))
    assert_same_weights(trainer.model, gpt2())
    trainer = hf_trainer(tmp_path / "out", max_steps=3, given={"train_dataset": rows})
    assert train(trainer, Run.start(tmp_path / "run"), check_data=False).state.global_step == 3


@pytest.mark.parametrize("change", [{"learning_rate": 0.001}, {"weight_decay": 0.5}, {"seed": 1}], ids=str)
def test_a_change_that_the_restore_would_undo_is_refused(tmp_path, change):
    train(hf_trainer(tmp_path / "out", 3), Run.start(tmp_path / "run"))
    with pytest.raises(MismatchError, match=next(iter(change))):
        train(trainer := hf_trainer(tmp_path / "out", **change), Run.start(tmp_path / "run"))
    assert_same_weights(trainer.model, gpt2())
    assert train(hf_trainer(tmp_path / "out"), Run.start(tmp_path / "run")).state.global_step == 10


def test_another_number_of_samples_a_step_is_refused(tmp_path):
    train(hf_trainer(tmp_path / "out", 3), Run.start(tmp_path / "run"))
    with pytest.raises(MismatchError, match="6 samples a step, and this job takes 4"):
        train(hf_trainer(tmp_path / "out", per_device_train_batch_size=2), Run.start(tmp_path / "run"))
    same = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
    with pytest.warns(LoadstoneWarning, match="gradient_accumulation_steps: 2 -> 1"):
        assert (
            train(hf_trainer(tmp_path / "out", **same), Run.start(tmp_path / "run")).state.global_step == 10
        )


def test_more_steps_and_other_intervals_take_effect(tmp_path):
    train(hf_trainer(tmp_path / "out", max_steps=4), Run.start(tmp_path / "run"))
    with pytest.warns(LoadstoneWarning, match=r"trainer\.max_steps: 4 -> 11"):
        train(hf_trainer(tmp_path / "out", max_steps=11, save_steps=5), run := Run.start(tmp_path / "run"))
    assert run.steps == [2, 4, 5, 10, 11]


def test_the_adapters_config_is_recorded_and_a_change_is_reported(tmp_path):
    def job(at, alpha):
        config = LoraConfig(r=2, lora_alpha=alpha, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        trainer = hf_trainer(tmp_path / "out", at, given={"model": get_peft_model(gpt2(), config)})
        train(trainer, Run.start(tmp_path / "run"))

    job(3, 8)
    job(5, 8)
    adapter = Run.open(tmp_path / "run").settings["adapter"]
    assert (adapter["r"], adapter["lora_alpha"], adapter["target_modules"]) == (2, 8, ["c_attn", "c_fc"])
    with pytest.warns(LoadstoneWarning, match=r"adapter\.lora_alpha: 8 -> 64"):
        job(None, 64)
    for step, alpha in ((2, 8), (4, 8), (6, 64)):
        convert(next(tmp_path.glob(f"run/saves/*-step-{step}")), export := tmp_path / f"{step}")
        assert LoraConfig.from_pretrained(export).lora_alpha == alpha


@pytest.mark.parametrize(
    ("limit", "retention"), [(1, {}), (None, {"keep_last": 1})], ids=["its own", "the run's"]
)
def test_the_best_model_is_kept_and_loaded(tmp_path, limit, retention):
    options = {"save_total_limit": limit, "load_best_model_at_end": True, "greater_is_better": True}
    plain = train(hf_trainer(tmp_path / "plain", **options))
    for at in (7, None):
        run = Run.start(tmp_path / "run", background=True, **retention)
        trainer = train(hf_trainer(tmp_path / "out", at, **options), run)
    assert run.steps == [plain.state.best_global_step, 10] and run.steps[0] < 6
    assert_same_weights(trainer.model, plain.model)
    assert run.history("validation").steps() == [2, 4, 6, 8, 10]


def test_the_model_that_the_job_ended_on_is_exported(tmp_path):
    def exported_after(name, **options):
        trainer = hf_trainer(tmp_path / "out", greater_is_better=True, **options)
        train(trainer, Run.start(tmp_path / "run"))
        notes = convert(tmp_path / "run", tmp_path / name).notes
        assert_same_weights(type(trainer.model).from_pretrained(tmp_path / name), trainer.model)
        return notes[0]

    assert "which the job ended on" in exported_after("best", load_best_model_at_end=True)
    with pytest.warns(LoadstoneWarning, match="load_best_model_at_end"):
        assert "newest save, of step 10" in exported_after("last")
        assert "which the job ended on" in exported_after("again", load_best_model_at_end=True)
    (run := Run.start(tmp_path / "run")).restore(model=(model := gpt2()))
    run.save(11, model=model)
    assert "newest save, of step 11" in convert(tmp_path / "run", tmp_path / "later").notes[0]


def test_a_damaged_save_is_passed_over_whole(tmp_path):
    train(hf_trainer(tmp_path / "out", 6), Run.start(tmp_path / "run"))
    newest = max((tmp_path / "run/saves").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    weights = max(newest.rglob("*model*.safetensors"), key=lambda path: path.stat().st_size)
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    with pytest.warns(LoadstoneWarning, match="step 4 is damaged"):
        resumed = train(hf_trainer(tmp_path / "out"), Run.start(tmp_path / "run"))
    assert_same_weights(resumed.model, train(hf_trainer(tmp_path / "plain")).model)


def test_patience_goes_on_running_out(tmp_path):
    def job(at, run):
        options = {"metric_for_best_model": "loss", "greater_is_better": True}
        given = {"callbacks": [EarlyStoppingCallback(3, 100)]}
        return train(hf_trainer(tmp_path / "out", at, given=given, **options), run).state.global_step

    job(7, Run.start(tmp_path / "run"))
    assert job(None, Run.start(tmp_path / "run")) == job(None, None) == 8
    assert job(None, Run.start(tmp_path / "run")) == 8


def test_another_order_is_refused_within_an_epoch(tmp_path):
    train(hf_trainer(tmp_path / "out", 3), Run.start(tmp_path / "run"))
    with pytest.raises(MismatchError, match="data_seed=None"):
        train(hf_trainer(tmp_path / "out", data_seed=1), Run.start(tmp_path / "run"))


def test_evaluations_before_and_after_training_leave_the_curves_true(tmp_path):
    options = {"load_best_model_at_end": True, "greater_is_better": True}
    for at in (7, None):
        attach(trainer := hf_trainer(tmp_path / "out", at, **options), run := Run.start(tmp_path / "run"))
        trainer.evaluate()
        train(trainer)
    before = curves(run)
    scores = trainer.evaluate(ROWS[4:])
    assert curves(run) == before and run.history("validation").steps() == [0, 2, 4, 6, 8, 10]
    summary = run.history("summary")
    assert summary["eval_loss"] == [scores["eval_loss"]]
    assert summary.steps("eval_loss") == [trainer.state.best_global_step] != [10]


def test_the_trials_of_a_search_are_refused(tmp_path):
    attach(trainer := hf_trainer(tmp_path / "out"), Run.start(tmp_path / "run"))
    with pytest.raises(UsageError, match="Each trial"):
        trainer.train(trial={"learning_rate": 0.5})


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    class Odd(nn.Module):
        def get_extra_state(self):
            return object()

    class OddState(torch.optim.SGD):
        def step(self, closure=None):
            self.state[self.param_groups[0]["params"][0]]["projector"] = object()

    first, second = gpt2(), gpt2()
    first.odd = Odd()
    for given in ({"model": first}, {"model": second, "optimizers": (OddState(second.parameters()), None)}):
        with pytest.raises(UsageError, match="cannot be saved"):
            train(trainer := hf_trainer(tmp_path / "out", given=given), Run.start(tmp_path / "run"))
        assert trainer.state.global_step == 0


@pytest.mark.parametrize("name", ["_init_training_state", "_load_rng_state", "_save_scaler"])
def test_a_version_that_lacks_a_private_name_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(UsageError, match=name):
        attach(hf_trainer(tmp_path / "out"), Run.start(tmp_path / "run"))


def test_other_objects_are_refused(tmp_path):
    with pytest.raises(UsageError, match="not Linear"):
        attach(nn.Linear(1, 1), Run.start(tmp_path))
    with pytest.raises(UsageError, match="takes a Run"):
        attach(None, tmp_path)
