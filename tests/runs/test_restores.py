"""A restore gives what was saved, or raises and changes nothing."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

from loadstone import LoadstoneWarning, Run
from loadstone.errors import MismatchError, UsageError
from tests.runs.test_saves import assert_same


@pytest.fixture
def run(tmp_path):
    return Run.start(tmp_path / "run")


def layers(*names, dtype=torch.float32):
    return nn.ModuleDict({name: nn.Linear(4, 4, dtype=dtype) for name in names})


def train(model, optimizer, scheduler=None, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        hidden = torch.randn(5, 4).to(model["a"].weight.dtype)
        model["b"](model["a"](hidden).tanh()).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {key: value.clone() for key, value in sorted(model.state_dict().items())}


def assert_goes_on(run, first, second):
    train(**first)
    run.save(3, **first)
    expected = train(**first)
    assert Run.open(run.path).resume(**second) == 3
    assert_same(train(**second), expected)


@pytest.mark.parametrize("listed", [nn.Module.parameters, nn.Module.named_parameters])
@pytest.mark.parametrize(("order", "turn"), [("ba", 1), ("ab", -1)])
def test_moments_follow_their_parameter_by_name(run, listed, order, turn):
    def build(order, turn):
        model = layers(*order)
        return {"model": model, "optimizer": torch.optim.Adam(list(listed(model))[::turn], 0.1)}

    assert_goes_on(run, build("ab", 1), build(order, turn))


def test_a_parameter_in_another_group_is_refused(run):
    def build(order):
        model = layers("a", "b")
        return {
            "model": model,
            "optimizer": torch.optim.Adam([{"params": model[n].parameters()} for n in order]),
        }

    train(**(first := build("ab")))
    run.save(3, **first)
    with pytest.raises(MismatchError, match=r"param_groups\.0: the save has model\.a\.weight here"):
        run.resume(**build("ba"))


class WithMasters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.float())
            parameter.copy_(master.sub_(parameter.grad, alpha=1e-3))


def test_state_keeps_its_dtype_whatever_the_parameters_is(run):
    def build():
        model = layers("a", "b", dtype=torch.bfloat16)
        return {"model": model, "optimizer": WithMasters(model.parameters())}

    assert_goes_on(run, first := build(), second := build())
    assert_same(second["optimizer"].state_dict()["state"], first["optimizer"].state_dict()["state"])


def test_untied_weights_are_refused_by_a_tied_model_unless_they_are_equal(run):
    run.save(1, model=(saved := layers("a", "b")))
    tied, extra = layers("a", "b"), {"old": 1}
    tied["b"].weight = tied["a"].weight
    before = copy.deepcopy(tied.state_dict())
    with pytest.raises(MismatchError, match=r"(?s)share their memory.*model\.a\.weight, model\.b\.weight"):
        run.restore(model=tied)
    assert_same(tied.state_dict(), before)
    saved["b"].weight.data.copy_(saved["a"].weight)
    run.save(2, model=saved, extra={})
    run.restore(model=tied, extra=extra)
    assert tied["a"].weight.equal(saved["b"].weight) and not extra


def test_meta_parameters_are_refused_and_a_default_device_does_no_harm(run):
    run.save(1, model=(saved := layers("a")))
    with torch.device("meta"):
        model = layers("a")
        with pytest.raises(MismatchError, match="to_empty"):
            run.restore(model=model)
        run.restore(model=model.to_empty(device="cpu"))
        run.save(2, model=model)
    assert_same(model.state_dict(), saved.state_dict())


def test_resume_leaves_no_saved_object_out(run):
    model = layers("a", "b")
    optimizers = {name: torch.optim.Adam(model[name].parameters()) for name in "ab"}
    run.save(1, model=model, optimizers=optimizers)
    with pytest.raises(MismatchError, match="also holds optimizers, which"):
        run.resume(model=model)
    with pytest.raises(MismatchError, match=r"also holds optimizers\.b, which"):
        run.resume(model=model, optimizers={"a": optimizers["a"]})
    assert run.restore(model=model) == run.resume(model=model, optimizers=optimizers) == 1


def job(path, settings, **options):
    with warnings.catch_warnings(action="ignore"):
        run = Run.start(path, settings=settings)
    model, options = layers("a", "b"), {"lr": 0.1, "weight_decay": 0.01, "gamma": 0.5} | options
    optimizer = torch.optim.AdamW(model.parameters(), options["lr"], weight_decay=options["weight_decay"])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, options["gamma"])
    return run, {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.parametrize("change", [{"lr": 0.001}, {"weight_decay": 0.0}, {"gamma": 0.9}])
@pytest.mark.parametrize("is_setting", [False, True])
def test_a_change_that_the_save_would_undo_is_refused(tmp_path, change, is_setting):
    settings = {"lr": 0.1, "weight_decay": 0.01, "gamma": 0.5} if is_setting else {}
    run, objects = job(tmp_path, settings)
    run.resume(**objects)
    train(**objects)
    run.save(3, **objects)
    run, objects = job(tmp_path, settings and settings | change, **change)
    before = copy.deepcopy({name: each.state_dict() for name, each in objects.items()})
    with pytest.raises(MismatchError, match=f"(?s)would undo.*{next(iter(change))}: "):
        run.resume(**objects)
    assert_same({name: each.state_dict() for name, each in objects.items()}, before)
    assert not (tmp_path / "changes.json").exists()


def test_other_changes_are_recorded_with_their_step(tmp_path, cli):
    for steps in (3, 6, 6):
        run, objects = job(tmp_path, {"steps": steps, "hub_token": f"hf_secret{steps}"})
        step = run.resume(**objects)
        train(**objects)
        run.log("validation", step + 3, loss=1)
        run.save(step + 3, **objects)
    (listed,) = json.loads(cli("runs", "list", tmp_path, "--json").stdout)["runs"]
    assert listed["settings"] == {"steps": 6, "hub_token": "***"} and run.settings["steps"] == 3
    assert listed["changes"] == [{"step": 3, "changed": ["steps: 3 -> 6"]}]
    assert "steps: 3 -> 6" in cli("runs", "show", tmp_path).stdout
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*.json"))


def test_an_object_that_fails_as_it_loads_leaves_all_as_they_were(run):
    class Fussy(nn.Linear):
        def _load_from_state_dict(self, state, *args):
            super()._load_from_state_dict(state, *args)
            if state["bias"][0] == 7:
                raise RuntimeError("unlucky")

    def build():
        model = layers("a", "b")
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "fussy": Fussy(2, 2)}

    first, second = build(), build()
    train(first["model"], first["optimizer"])
    nn.init.constant_(first["fussy"].bias, 7)
    run.save(1, **first)
    before = copy.deepcopy({name: each.state_dict() for name, each in second.items()})
    with pytest.raises(MismatchError, match="fussy refused the saved state: unlucky"):
        run.resume(**second)
    assert_same({name: each.state_dict() for name, each in second.items()}, before)


def nf4(model):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32)
    model[0] = layer.to("cpu").requires_grad_(False)
    return torch.optim.Adam(model[1].parameters())


def int8_weights(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model[0].requires_grad_(False), quantization.Int8WeightOnlyConfig())
    return torch.optim.Adam(model[1].parameters())


def torchao_moments(model):
    return pytest.importorskip("torchao.optim").AdamW8bit(model.parameters())


def bitsandbytes_moments(model):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantize", [nf4, int8_weights, torchao_moments, bitsandbytes_moments])
def test_quantized_training_resumes_exactly(run, quantize):
    def build(seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 128))
        nn.init.constant_(model[1].bias, seed)
        return {"model": model, "optimizer": quantize(model)}

    @torch.compiler.set_stance("force_eager")
    def steps(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 64)).square().mean().backward()
            optimizer.step()
        return model(torch.ones(2, 64)).tolist()

    steps(**(first := build(0)))
    run.save(2, **first)
    expected, second = steps(**first), build(1)
    Run.open(run.path).resume(**second)
    assert steps(**second) == expected


@pytest.mark.parametrize(
    "name", ["bpb", "cross_entropy", "lpips", "nrmse", "loss_scale", "neg_log_loss", "accuracy_drop", "1-acc"]
)
def test_a_metric_of_unknown_direction_needs_a_mode(tmp_path, name, cli):
    with pytest.raises(UsageError, match="Pass mode="):
        Run.start(tmp_path / "a", keep_best=name)
    run = Run.start(tmp_path / "a", keep_best=name, mode="min")
    for step, score in enumerate([3, 1, 2]):
        run.log("validation", step, **{name: score})
        run.save(step)
    assert run.steps == [1, 2]
    assert "--mode" in cli("runs", "list", tmp_path, "--metric", name).stderr
    assert json.loads(cli("runs", "list", tmp_path, "--json").stdout)["runs"][0]["rank"] is None
    assert (
        json.loads(cli("runs", "show", run.path, "--json").stdout)["metrics"]["validation"][name]["best"]
        is None
    )


def test_an_older_run_whose_mode_was_a_guess_opens_and_keeps_its_saves(tmp_path):
    path = Run.start(tmp_path, keep_best="bpb", mode="min").path / "manifest.json"
    path.write_text(path.read_text().replace('"min"', "null"))
    run = Run.open(tmp_path)
    with pytest.warns(LoadstoneWarning, match="No older save was removed"):
        for step in range(3):
            run.log("validation", step, bpb=step)
            run.save(step)
    assert run.steps == [0, 1, 2] and Run.open(tmp_path, mode="min").best_step == 0


def test_a_job_that_forgets_to_resume_cannot_push_saves_out(tmp_path):
    run = Run.start(tmp_path, keep_last=2)
    run.save(900)
    run.save(1000)
    for again in (run, Run.start(tmp_path, keep_last=2)):
        with pytest.raises(UsageError, match=r"save of step 1000.*resume\(\)"):
            again.save(1)
    with pytest.raises(UsageError, match="save of step 1000"):
        again.save(1000)
    assert run.steps == [900, 1000]


def test_the_end_of_a_history_that_was_left_stays(tmp_path):
    run = Run.start(tmp_path, keep_last=2)
    run.save(900)
    run.save(1000)
    run.restore(900)
    for step in (910, 920, 1100):
        run.save(step)
        run = Run.open(tmp_path)
        run.resume()
    assert run.steps == [1000, 920, 1100]


def test_a_job_that_forgets_to_resume_and_saves_a_later_step_is_another_history(tmp_path):
    Run.start(tmp_path, keep_last=1).save(1000)
    again = Run.start(tmp_path)
    again.save(2000)
    again.save(4000)
    assert again.steps == [1000, 4000]


def test_the_rows_of_a_job_that_forgot_to_resume_change_no_curve_and_no_score(tmp_path):
    run = Run.start(tmp_path, keep_best="loss")
    for step, loss in [(1, 3), (2, 1)]:
        run.log("validation", step, loss=loss)
        run.save(step)
    run = Run.start(tmp_path)
    for step in (1, 2):
        run.log("validation", step, loss=9)
    (run := Run.start(tmp_path)).resume()
    run.log("validation", 3, loss=2)
    run.save(3)
    assert (run.steps, run.best_step, run.history("validation")["loss"]) == ([2, 3], 2, [3, 1, 2])


def test_the_best_save_stays_when_its_step_is_done_again_with_a_worse_score(tmp_path):
    run = Run.start(tmp_path, keep_best="loss", keep_last=3)
    for losses in ([3, 0.1, 2], [2.5, 2.4, 2.3, 2.2]):
        for step, loss in enumerate(losses, run.restore(1) + 1 if run.steps else 1):
            run.log("validation", step, loss=loss)
            run.save(step)
    assert (tmp_path / "saves/000002-step-2").is_dir() and not (tmp_path / "saves/000004-step-2").exists()


@pytest.mark.parametrize("name", ["drop_in_accuracy", "reduction_in_loss", "std_accuracy", "delta_loss"])
def test_a_number_derived_from_a_standard_metric_needs_a_mode(tmp_path, name):
    with pytest.raises(UsageError, match="mode"):
        Run.start(tmp_path, keep_best=name)


def test_a_dict_of_a_models_own_tensors_reaches_the_model(run):
    def head(model):
        return {"epoch": 0, "weights": {k: v for k, v in model.state_dict().items() if k.startswith("b.")}}

    saved, model = layers("a", "b"), layers("a", "b")
    run.save(1, head=head(saved))
    run.resume(head=(kept := head(model)))
    assert_same(model["b"].state_dict(), saved["b"].state_dict())
    nn.init.zeros_(model["b"].weight)
    assert not kept["weights"]["b.weight"].any()
    with pytest.raises(UsageError, match="Pass the optimizer"):
        run.restore(head=torch.optim.Adam(model.parameters()).state_dict())


def test_a_dict_that_starts_as_the_models_state_does_not_overwrite_it(run):
    saved, best, model = layers("a"), layers("a"), layers("a")
    run.save(1, model=saved, progress={"best": best.state_dict()})
    run.resume(model=model, progress=(progress := {"best": model.state_dict()}))
    assert_same([model.state_dict(), progress["best"]], [saved.state_dict(), best.state_dict()])


def test_a_switch_of_the_method_is_refused_and_one_of_the_implementation_stays(run):
    def build(**options):
        model = layers("a", "b")
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), **options)}

    train(**(first := build(fused=False)))
    run.save(3, **first)
    with pytest.raises(MismatchError, match="amsgrad: False -> True"):
        Run.open(run.path).resume(**build(amsgrad=True))
    Run.open(run.path).resume(**(second := build(fused=True)))
    train(**second)
    assert second["optimizer"].param_groups[0]["fused"] is True


def test_an_optimizer_of_another_method_is_refused_and_a_renamed_one_is_not(run):
    class Lion(torch.optim.Optimizer):
        pass

    class Renamed(torch.optim.Adam):
        pass

    model = layers("a")
    run.save(1, optimizer=torch.optim.Adam(model.parameters()))
    with pytest.raises(MismatchError, match="state of Lion, found that of Adam"):
        run.resume(optimizer=Lion(model.parameters(), {"lr": 1e-3, "betas": (0.9, 0.999)}))
    assert run.resume(optimizer=Renamed(model.parameters())) == 1


def test_the_advice_for_a_meta_model_names_the_buffers_that_no_save_has(run):
    run.save(1, model=(model := layers("a")))
    model.register_buffer("inv_freq", torch.ones(2), persistent=False)
    with pytest.raises(MismatchError, match=r"to_empty.*compute model\.inv_freq again"):
        run.restore(model=model.to("meta"))


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_score_that_comes_after_the_next_save_is_that_of_its_own(tmp_path, has_cache):
    run, losses = Run.start(tmp_path, keep_best="loss"), {100: 3, 200: 2, 300: 0.1, 400: 5, 500: 4}
    for step in range(100, 800, 100):
        if not has_cache:
            (tmp_path / ".scores.json").unlink(missing_ok=True)
        run.save(step)
        if step - 200 in losses:
            run.log("validation", step - 200, loss=losses[step - 200])
    assert (run.steps, run.best_step) == ([300, 500, 600, 700], 300)


def test_other_milestones_are_refused(run):
    def build(milestones):
        optimizer = torch.optim.SGD(layers("a").parameters())
        return {"optimizer": optimizer, "plan": torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)}

    run.save(1, **build([30, 60]))
    with pytest.raises(MismatchError, match=r"milestones: \[30, 60\] -> \[30, 90\]"):
        Run.open(run.path).resume(**build([30, 90]))


def test_moments_have_the_layout_of_their_parameter(run):
    def build():
        model = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1, fused=True)}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(1, 4, 5, 5)).square().sum().backward()
        optimizer.step()
        return model.weight.tolist()

    step(**(first := build()))
    run.save(1, **first)
    expected = step(**first)
    run.resume(**(second := build()))
    assert step(**second) == expected
