import json
import math
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from loadstone import LoadstoneWarning, Run
from loadstone.errors import FormatError, UsageError
from loadstone.io.locations import Location
from loadstone.runs.reports.comparison import compare


@pytest.fixture
def run(tmp_path):
    return Run.create(tmp_path)


def test_every_kind_of_scalar_is_logged_as_strict_json(run):
    values = [
        1,
        0.1,
        np.float32(0.5),
        np.int8(-3),
        np.array([2.0]),
        ml_dtypes.bfloat16(1.5),
        np.longdouble(4),
    ]
    values += [torch.tensor(0.25, requires_grad=True), torch.ones(1, dtype=torch.bfloat16), True, -math.inf]
    for step, value in enumerate([*values, torch.tensor(math.nan)]):
        run.log("train", np.int64(step), loss=value)
    *found, nan = Run.open(run.path).history("train")["loss"]
    assert found == [1, 0.1, 0.5, -3, 2, 1.5, 4, 0.25, 1, 1, -math.inf] and math.isnan(nan)
    for line in (run.path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_splits_are_separate_and_metrics_have_their_own_steps(run):
    run.log("train", 1, loss=3, split=7)
    run.log("train", 2, loss=2, lr=0.1)
    run.log("validation", 2, loss=9)
    history = run.history("train")
    assert history == {"loss": [3, 2], "split": [7], "lr": [0.1]}
    assert (history["step"], history.steps("lr"), history["accuracy"]) == ([1, 2], [2], [])
    assert run.history("validation") == {"loss": [9]}


@pytest.mark.parametrize("value", ["low", 1j, ["a", 2.0], [0.0] * 10_001, torch.ones(2), np.ones((0,))])
def test_a_metric_that_is_no_number_is_refused_by_name(run, value):
    with pytest.raises(UsageError, match=r"^loss: "):
        run.log("train", 1, fine=1, loss=value)
    assert run.history("train") == {}


def test_predictions_add_up_over_batches_and_agree_with_scikit_learn(run):
    true, predicted = np.random.default_rng(0).integers(0, 3, (2, 100))
    run.log_predictions("validation", 1, ["b"], ["a"], classes=list("abcd"))
    for start in range(0, 100, 32):
        run.log_predictions("validation", 2, torch.tensor(true[start:][:32]), predicted[start:][:32])
    found = run.predictions("validation")
    assert (found.step, found.classes, found.accuracy) == (2, list("abcd"), (true == predicted).mean())
    for normalize in (None, "true"):
        expected = confusion_matrix(true, predicted, labels=range(4), normalize=normalize)
        np.testing.assert_array_equal(found.confusion_matrix(normalize=bool(normalize)), expected)
    assert run.history("validation")["accuracy"] == [0, found.accuracy]
    assert compare(Location.of(run.path)).entries[0].score == found.accuracy
    assert run.predictions("validation", step=1).true.tolist() == [1]
    with pytest.raises(UsageError, match="no predictions at step 3"):
        run.predictions("validation", step=3)


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        ([0], "pairs"),
        ([[1, 0], [0, 1]], "argmax"),
        ([0.3, 1], "whole"),
        ([0, 2], "0 to 1"),
        ([-100, 0], "-100"),
    ],
)
def test_wrong_labels_are_refused(run, predicted, message):
    with pytest.raises(UsageError, match=message):
        run.log_predictions("validation", 1, [0, 1], predicted, classes=["no", "yes"])


@pytest.mark.parametrize("restores", [False, True])
def test_a_later_jobs_predictions_replace_those_of_the_same_step(run, restores):
    run.log_predictions("test", 1, [0, 0], [1, 1])
    run.save(1)
    again = Run.open(run.path)
    if restores:
        again.restore()
    for _ in range(3):
        again.log_predictions("test", 1, [0], [0])
    assert (run.history("test")["accuracy"], len(run.predictions("test").true)) == ([1], 3)
    assert compare(Location.of(run.path), "test/accuracy").entries[0].score == 1


def test_lost_work_is_not_counted_twice(run):
    for step in range(1, 9):
        run.log("train", step, loss=step)
        if step == 5:
            run.save(5)
    resumed = Run.open(run.path)
    assert resumed.restore() == 5
    assert resumed.history("train")["loss"] == [1, 2, 3, 4, 5]
    resumed.log("train", 6, loss=60)
    assert Run.open(run.path).history("train")["loss"] == [1, 2, 3, 4, 5, 60]


def test_scoring_an_old_save_leaves_the_curves_whole(run):
    for step in (1, 2, 3):
        run.log("train", step, loss=step)
        run.save(step)
    run.restore(1)
    run.log("test", 3, accuracy=0.5)
    assert run.history("test")["accuracy"] == [0.5]
    assert Run.open(run.path).history("train")["loss"] == [1, 2, 3]


def test_restoring_an_abandoned_save_brings_its_history_back(run):
    for step in (1, 2, 3):
        run.log("train", step, loss=step)
        run.save(step)
    run.restore(1)
    run.log("train", 2, loss=20)
    run.restore(3)
    run.log("train", 4, loss=4)
    assert Run.open(run.path).history("train")["loss"] == [1, 2, 3, 4]


def job(run, start, first_step, validate_after_save):
    """A training loop that yields between any two writes. Validation counts epochs, batch by batch."""
    for step in range(start, 12):
        run.log("train", step + first_step, loss=step)
        yield
        if not validate_after_save:
            run.log_predictions("validation", step // 4, [0], [step % 2])
            yield
        if step % 3 == 2:
            run.save(step + 1)
        if validate_after_save and step % 4 == 3:
            run.log_predictions("validation", step // 4, [0], [step % 2])
        yield


@settings(max_examples=25)
@given(st.lists(st.integers(0, 14), max_size=5), st.sampled_from([0, 1]), st.booleans())
def test_any_series_of_crashes_gives_the_uninterrupted_history(crashes, first_step, validate_after_save):
    with tempfile.TemporaryDirectory() as root:
        whole, path = Run.create(root), Run.create(root).path
        list(job(whole, 0, first_step, validate_after_save))
        for lifetime in [*crashes, 1000]:
            run = Run.open(path)
            list(zip(range(lifetime), job(run, run.resume(), first_step, validate_after_save), strict=False))
        run = Run.open(path)
        for split in ("train", "validation"):
            assert run.history(split) == whole.history(split)
            assert run.history(split).steps() == whole.history(split).steps()
        assert len(run.predictions("validation").true) == len(whole.predictions("validation").true)
        assert [entry.score for entry in compare(Location.of(Path(root)), "train/loss").entries] == [11, 11]


def test_a_line_that_was_cut_off_is_ignored_and_then_dropped(run):
    run.log("train", 1, loss=1)
    run.log_predictions("train", 2, [0] * 20_000, [0] * 20_000)
    metrics = run.path / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-9])
    assert run.history("train") == {"loss": [1]}
    run.log("train", 2, loss=2)
    assert [json.loads(line)["step"] for line in metrics.read_text().splitlines()] == [1, 2]


def test_a_file_that_an_editor_saved_again_reads_the_same(run):
    run.log("train", 1, loss=1)
    run.save(1)
    run.log("train", 2, loss=2)
    metrics = run.path / "metrics.jsonl"
    lines = [json.dumps(json.loads(line)) for line in metrics.read_text().splitlines()]
    metrics.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert run.history("train")["loss"] == [1, 2]
    run.restore()
    run.log("train", 2, loss=3)
    assert Run.open(run.path).history("train")["loss"] == [1, 3]
    metrics.write_bytes("\n".join(lines).encode("utf-16"))
    with pytest.raises(FormatError, match="UTF-16"):
        run.history("train")
    with pytest.raises(FormatError, match="UTF-16"):
        run.log("train", 3, loss=3)


def test_rows_with_other_line_ends_are_reported_and_never_truncated(run):
    run.log("train", 1, loss=1)
    metrics = run.path / "metrics.jsonl"
    content = metrics.read_bytes().replace(b"\n", b"\r") * 2
    metrics.write_bytes(content)
    with pytest.warns(LoadstoneWarning, match="line 1 is damaged"):
        run.history("train")
    run.log("train", 2, loss=2)
    assert metrics.read_bytes().startswith(content)


def test_a_damaged_line_is_named_and_costs_only_itself(run):
    run.log("train", 1, loss=1)
    with open(run.path / "metrics.jsonl", "ab") as file:
        file.write(b'{"split":"train","step":2,"metrics":{"loss":[]}}\n')
    run.log("train", 3, loss=3)
    with pytest.warns(LoadstoneWarning, match="line 2 is damaged"):
        assert run.history("train")["loss"] == [1, 3]


@pytest.mark.parametrize("classes", [3, {"cat", "dog"}])
def test_classes_without_an_order_are_refused(run, classes):
    with pytest.raises(UsageError, match="in the order of their labels"):
        run.log_predictions("validation", 1, [0], [1], classes=classes)
