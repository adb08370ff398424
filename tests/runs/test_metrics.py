"""Long logs, values that are not finite, and the export for TensorBoard."""

import json
import math
import random

import numpy as np
import pytest

from loadstone import Run
from loadstone.runs.metrics import scanning
from loadstone.runs.reports.charts import Curve, fitted_range
from tests.support import run_cli

LOSSES = {"sound": [1, 0.5, 0.2, 0.1], "diverged": [1, 1e3, 1e30, math.nan], "spiked": [1, 2, math.inf, 0.05]}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for name, losses in LOSSES.items():
        run = Run.create(root, name=name)
        run.log("train", 1, loss=math.nan)  # lost work
        run.resume()
        for step, loss in enumerate(losses, 1):
            run.log("train", step, loss=loss)
    return root


def test_list_show_and_report_say_what_was_not_finite(sweep, tmp_path):
    said = "train/loss was not finite from step 3"
    listed = run_cli("runs", "list", sweep)
    assert listed.returncode == 0 and f"spiked: {said}" in listed.stdout and "sound:" not in listed.stdout
    assert said in run_cli("runs", "list", sweep, "--csv").stdout
    assert said in run_cli("runs", "show", sweep / "spiked").stdout
    runs = json.loads(run_cli("runs", "list", sweep, "--json").stdout)["runs"]
    assert [[found["step"] for found in run["not_finite"]] for run in runs] == [[3], [], [4]]
    run_cli("runs", "report", sweep, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"spiked: {said}" in page and "diverged: cut off from step 2, reaches 1e+30" in page
    assert ">1e30<" not in page and ">2.00<" in page


@pytest.mark.parametrize(
    ("curves", "is_cost", "top"),
    [
        (list(LOSSES.values()), True, 2),
        ([[1, 0.1], [1, 50]], True, 1),
        ([[1, 0.1], [1, 1e9], [1, 1e20]], True, 1),
        ([[1, 0.1], [1, 0.2], [1e30, 1e30]], True, 1),
        ([[1, 0.1], [1, -1e9]], True, 1),
        ([[2, 1, 1e9]], True, 2),
        ([[5, 2], [5, 1e6]], False, 5),
        ([[5e4, 10], [5e4, 20]], True, None),
        ([[1e-9, 1e-5], [1e-5, 0.1]], False, None),
        ([[2, 2], [2, 90]], False, None),
        ([[0, 4096, 1e12]], False, None),
        ([[0, 0], [math.nan]], True, None),
    ],
)
def test_an_axis_leaves_out_only_what_has_diverged(curves, is_cost, top):
    limits = fitted_range([Curve(range(len(values)), values, "") for values in curves], is_cost=is_cost)
    assert limits is None if top is None else top < limits[1] < 1.1 * top


def test_tensorboard_reads_back_the_export(sweep, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    run = Run.create(tmp_path / "runs/group", name="é")
    run.log("train", 2**40, **{"größe " * 30: 1e300, "lr": [0.5, 0.25]})
    run.log_predictions("validation", 300, [0, 1], [0, 0])
    for root in (sweep, sweep, tmp_path / "runs"):
        assert run_cli("runs", "export", root, "--tensorboard", tmp_path / "boards").returncode == 0
    reader = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "boards"))
    reader.Reload()
    for name, losses in LOSSES.items():
        events = reader.Scalars(name, "train/loss")
        assert [event.step for event in events] == [1, 2, 3, 4]
        np.testing.assert_array_equal([event.value for event in events], np.float32(losses))
    found = {tag: reader.Scalars("group/é", tag)[0] for tag in reader.Runs()["group/é"]["scalars"]}
    assert {tag: (event.step, event.value) for tag, event in found.items()} == {
        "train/" + "größe " * 30: (2**40, math.inf),
        "train/lr": (2**40, 0.5),
        "train/lr_1": (2**40, 0.25),
        "validation/accuracy": (300, 0.5),
    }


def test_a_save_reads_only_what_is_new_even_in_another_process(tmp_path, monkeypatch):
    run = Run.create(tmp_path, keep_best="train/loss")
    rows = ({"split": "train", "step": step, "metrics": {"loss": 1 / step}} for step in range(1, 20_001))
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run.save(20_000)
    starts, blocks = [], scanning.blocks
    monkeypatch.setattr(
        scanning, "blocks", lambda path, start, end: starts.append(start) or blocks(path, start, end)
    )
    run = Run.open(run.path)
    run.log("train", run.resume() + 1, loss=1)
    run.save(20_001)
    assert run.steps == [20_000, 20_001] and min(starts) > 1_000_000


@pytest.mark.parametrize("seed", range(5))
def test_the_kept_scores_are_those_of_the_whole_file(tmp_path, seed):
    chance, step = random.Random(seed), 0
    run = Run.create(tmp_path, keep_last=3, keep_best="validation/loss")
    for _ in range(60):
        action = chance.choice(["step", "step", "validate", "validate", "save", "save", "restore"])
        step += action == "step"
        if action == "validate":
            run.log("validation", step, loss=chance.random())
        elif action == "save":
            run.save(step)
        elif action == "restore" and run.steps:
            step = run.restore(chance.choice(run.steps))
        if (kept := run.path / ".scores.json").exists():
            best, content = run.best_step, kept.read_bytes()
            kept.write_bytes(content[:-5])
            assert run.best_step == best
            kept.write_bytes(content)


def test_long_mixed_logs_read_as_plain_json_does(tmp_path):
    run, chance, expected = Run.create(tmp_path), random.Random(0), {}
    for step in range(4000):
        split = chance.choice(["train", "train", "train2", 'é"'])
        names = ["loss"] if step < 2000 else chance.sample(["loss", "lr", "saved"], 2)
        metrics = {name: chance.choice([step, step / 7, -math.inf, 1 << 70]) for name in names}
        run.log(split, step, **metrics)
        for name, value in metrics.items():
            expected.setdefault(split, {}).setdefault(name, []).append((step, value))
    for split, columns in expected.items():
        history = run.history(split)
        assert {
            name: list(zip(history.steps(name), history[name], strict=True)) for name in history
        } == columns
