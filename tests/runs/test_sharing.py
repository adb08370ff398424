"""Tensors that did not change are stored once, and stay for as long as a save needs them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import loadstone
from loadstone import LoadstoneWarning, Run
from loadstone.errors import FormatError, MissingFileError
from tests.runs.test_saves import assert_same, flip_a_bit, save_folder
from tests.support import run_python

BASE_BYTES = 4 * 512 * 512


def adapted():
    return nn.Sequential(nn.Linear(512, 512, bias=False).requires_grad_(False), nn.Linear(512, 2))


def bases_stored(run):
    return sum(path.stat().st_size for path in run.path.rglob("*") if path.is_file()) // BASE_BYTES


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "given", [lambda model: model, lambda model: dict(model.state_dict())], ids=["frozen", "dict"]
)
@pytest.mark.parametrize("keep_last", [None, 2])
def test_a_base_is_stored_once_across_saves_and_jobs(tmp_path, background, given, keep_last):
    model, expected = adapted(), {}
    for step in range(1, 7):
        if step % 3 == 1:
            run = Run.start(tmp_path, keep_last=keep_last, background=background)
            run.resume(model={}) if step == 1 or background else None
        nn.init.constant_(model[1].weight, step)
        run.save(step, model=given(model))
        run.wait()
        expected[step] = {key: value.clone() for key, value in model.state_dict().items()}
        assert bases_stored(run) == 1
    for step in run.steps:
        assert_same(dict(run.state_dict(step=step, framework="torch")), expected[step])
        assert_same(dict(loadstone.load(save_folder(run, step), framework="torch")["model"]), expected[step])


def test_a_frozen_weight_that_changes_anywhere_is_stored_again_and_the_old_one_freed(tmp_path):
    run, model = Run.start(tmp_path, keep_last=2), adapted()
    for step, stored in enumerate([1, 1, 2, 1, 1]):
        model[0].weight.data[-1, -1] = step > 1  # which neither torch's version counter nor a probe sees
        run.save(step, model=model)
        assert bases_stored(run) == stored
        assert run.state_dict()["0.weight"][-1, -1] == (step > 1)


def test_equal_tensors_come_back_as_two(tmp_path):
    run, state = Run.start(tmp_path), {}
    for step in (1, 2):
        run.save(
            step, state={"a": torch.zeros(10_000), "b": torch.zeros(10_000), "c": torch.zeros(100, 100).int()}
        )
    run.restore(state=state)
    state["a"] += 1
    assert not state["b"].any() and (state["c"].dtype, state["c"].shape) == (torch.int32, (100, 100))


@pytest.mark.parametrize("harm", [flip_a_bit, os.remove])
def test_a_damaged_shared_file_is_not_used_again(tmp_path, harm):
    run, model = Run.start(tmp_path), adapted()
    run.save(1, model=model)
    harm(next(tmp_path.glob("shared/*/*")))
    with pytest.raises(FormatError, match="every save is damaged"):
        Run.open(tmp_path).restore(model=adapted())
    with pytest.warns(LoadstoneWarning, match="stored again"):
        run.save(2, model=model)
    run.restore(model=(fresh := adapted()))
    assert_same(fresh.state_dict(), model.state_dict())


def test_deleting_a_save_by_hand_costs_no_other(tmp_path):
    run, base = Run.start(tmp_path, keep_best="loss", keep_last=2), np.arange(50_000)
    for step, loss in enumerate([1, 2, 3, 4, 5]):
        if step == 3:
            shutil.rmtree(save_folder(run, 0))
        run.log("validation", step, loss=loss)
        run.save(step, model={"base": base})
    assert run.steps == [1, 3, 4] and (run.state_dict(step=1)["base"] == base).all()


def test_a_save_that_was_copied_alone_says_what_it_lacks(tmp_path):
    (run := Run.start(tmp_path / "run")).save(1, model=adapted())
    with pytest.raises(MissingFileError, match="copy the whole run"):
        loadstone.load(shutil.copytree(save_folder(run, 1), tmp_path / "a/b/copy"))
    (run.path / "files").mkdir()
    (run.path / "files/config.json").write_text("{}")
    run._copy_save(1, tmp_path / "one")
    assert (
        Run.open(tmp_path / "one").restore(model=adapted()) == 1
        and (tmp_path / "one/files/config.json").exists()
    )


def test_a_save_does_not_look_at_all_earlier_ones(tmp_path, monkeypatch):
    run, listed, scandir = Run.start(tmp_path, keep_last=3), [], os.scandir
    run.save(0)
    monkeypatch.setattr(os, "scandir", lambda path: (listed.append(path), scandir(path))[1])
    for step in range(1, 6):
        run.save(step, state={"step": step})
    assert str(tmp_path / "saves") not in listed and run.steps == [3, 4, 5]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_of_each_version_resumes_and_goes_on(tmp_path, version):
    run = Run.start(
        shutil.copytree(Path(__file__).parent / f"sample-v{version}", tmp_path / "run"), keep_last=1
    )
    model = {}
    step = run.restore(model=model)
    run.save(step + 1, model=model)
    assert run.steps == [step + 1]
    assert_same(dict(run.state_dict(framework="torch")), dict(model))


def test_a_save_of_version_3_reads_without_torch():
    code = """
import sys
sys.modules["torch"] = None
from loadstone import Run
run = Run.open(sys.argv[1])
for step in run.steps:
    model, table = run.state_dict(step=step), run.state_dict("table", step=step)
    print(step, model["0.weight"].sum(), model["1.bias"].tolist(), table["rows"].sum())
print(run.state_dict("optimizer")["state"][0]["exp_avg"].shape, run.history("validation"))
"""
    result = run_python("-c", code, Path(__file__).parent / "sample-v3")
    assert result.stdout.splitlines() == [
        "1 4096.0 [1.0] 4096",
        "2 4096.0 [2.0] 4096",
        "(1, 64) {'accuracy': [0.5, 0.5]}",
    ], result.stderr
