import hashlib
import importlib
import json
import math
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from loadstone import LoadstoneError, LoadstoneWarning, Run, Stub
from loadstone.errors import LimitError, UsageError
from loadstone.io.locations import Location
from loadstone.runs import importing
from loadstone.runs.layout import PICKLED_PARTS
from loadstone.runs.reports.comparison import compare
from tests.runs.pickled_project import write_project
from tests.support import run_cli, run_python, shared


def import_run(source, parent):
    return importing.import_run(Location.of(source), parent and Location.of(parent))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    return root, write_project(root)


@pytest.fixture
def folder(project, tmp_path):
    return Path(shutil.copytree(project[0] / "models/lstm_000", tmp_path / "lstm_000"))


@pytest.fixture
def lab(project, monkeypatch):
    monkeypatch.syspath_prepend(project[0])
    yield importlib.import_module("lab")
    del sys.modules["lab"]


def as_plain(value):
    """The notation of expected.json in ours."""
    if isinstance(value, list):
        return [as_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "numpy_scalar" in value:
        return value["value"]
    return {
        "__class__": value["class"].replace(":", "."),
        **{k: as_plain(v) for k, v in value["state"].items()},
    }


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("which", ["old", "new"])
def test_the_real_folders_give_the_expected_values(tmp_path, which, imported):
    expected = json.loads(shared("data/runs/expected.json").read_text())[which]
    path = shared("data/runs") / expected["folder"]
    run = Run.open(import_run(path, tmp_path).destination if imported else path)
    assert run.settings == {key: as_plain(value) for key, value in expected["settings"]["state"].items()}
    for split, name in (("train", "tracker_training"), ("validation", "tracker_validation")):
        tracker, history = expected["trackers"][name], run.history(split)
        wanted = {
            "accuracy": tracker["accuracies"],
            "loss": tracker["loss"],
            "learning_rate": tracker["learning_rate"],
        }
        assert history == wanted and history.steps() == tracker["epochs"]
        predictions = run.predictions(split)
        assert predictions.confusion_matrix().tolist() == tracker["confusion_last_epoch_true_by_predicted"]
        assert predictions.classes == ["foam", "glass", "kapton"]
    found = {
        key: (list(array.shape), f"torch.{array.dtype}", hashlib.sha256(array.tobytes()).hexdigest())
        for key, array in run.state_dict().items()
    }
    parameters = expected["model"]["parameters"]
    assert list(found.items()) == [
        (key, (p["shape"], p["dtype"], p["sha256"])) for key, p in parameters.items()
    ]
    if imported:
        origin = json.loads((run.path / "manifest.json").read_text())["imported"]
        assert origin["sha256"] == {name: file["sha256"] for name, file in expected["files"].items()}
        assert origin["model"].items() >= expected["model"]["attrs"].items()
        assert len(origin["times"]["train"]) == expected["trackers"]["tracker_training"]["n_times"]


def test_reading_and_importing_need_neither_torch_nor_the_package(folder):
    before = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}
    code = "import sys; sys.modules['torch'] = None; from loadstone.cli.main import main; main()"
    for ending in ("-imported\n", "(already there)\n"):
        result = run_python("-c", code, "runs", "import", folder.parent)
        assert result.returncode == 0 and result.stdout.endswith(ending), result.stderr
    assert {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()} == before
    for run in map(Run.open, (folder, folder.with_name("lstm_000-imported"))):
        assert run.settings == {
            "hidden_size": 4,
            "clip": math.inf,
            "weights": {0: 1.0, 1: 2.5},
            "labels": {"__class__": "old-lab.Labels", "class_labels": ["foam", "glass"]},
            "transforms": [{"__class__": "old-lab.Scale", "mean": [0.5, 0.25]}],
        }
        assert repr(run.history("train")["loss"]) == "[nan, 0.5]"
        assert run.predictions("train").confusion_matrix().tolist() == [[1, 1], [0, 2]]
    assert [entry.name for entry in compare(Location.of(folder).parent).entries] == ["lstm_000-imported"]


def test_weights_restore_into_a_fresh_model_before_and_after_import(project, folder, lab):
    for path in (folder, import_run(folder, None).destination):
        model = lab.Net()
        assert Run.open(path).restore(model=model) == 2
        assert str(model(torch.ones(5, 1)).tolist()) == project[1]


def test_rename_and_trust_give_the_live_objects_back(project, folder, lab):
    assert isinstance(Run.open(folder).load("model"), Stub)
    classes = [lab.Net, lab.Settings, lab.Labels, lab.Scale, lab.Tracker]
    rename = {"old-lab.Net": "lab.Net", "old-lab": "lab"}  # the first matches in one file only
    run = Run.open(folder, rename=rename, trust=iter([*classes, "torch.nn"]))
    assert str(run.load("model")(torch.ones(5, 1)).tolist()) == project[1]
    assert type(run.load("settings").transforms[0]) is lab.Scale
    assert type(run.load("tracker_training")) is type(run.load("tracker_validation")) is lab.Tracker
    with pytest.warns(LoadstoneWarning, match="matched nothing"):
        Run.open(folder, rename={"old": "lab"}).load("settings")


READERS = {
    "model": lambda run: run.state_dict()["fc.bias"].tolist(),
    "settings": lambda run: run.settings,
    "tracker_training": lambda run: run.history("train")["accuracy"],
    "tracker_validation": lambda run: run.history("validation")["accuracy"],
}


@pytest.mark.parametrize("damage", ["missing", "empty", "cut off", "something else"])
@pytest.mark.parametrize("part", PICKLED_PARTS)
def test_a_damaged_file_costs_only_its_own_part(folder, part, damage):
    whole = {name: read(Run.open(folder)) for name, read in READERS.items()}
    file = folder / f"{part}.pkl"
    content = {"empty": b"", "cut off": file.read_bytes()[:-40], "something else": pickle.dumps(7)}
    file.unlink() if damage == "missing" else file.write_bytes(content[damage])
    with pytest.raises(LoadstoneError, match=f"{part}.pkl"):
        READERS[part](Run.open(folder))
    assert compare(Location.of(folder)).entries[0].problems or damage == "something else"
    imported = import_run(folder, None)
    assert len(imported.problems) == 1 and f"{part}.pkl" in imported.problems[0]
    for run in (Run.open(folder), Run.open(imported.destination)):
        assert all(read(run) == whole[name] for name, read in READERS.items() if name != part)


def test_a_pickle_that_would_run_code_does_not(folder):
    marker = folder.parent / "marker"
    for part in PICKLED_PARTS:
        (folder / f"{part}.pkl").write_bytes(b"cos\nmkdir\n(V%s\ntR." % marker.as_posix().encode())
    for command in ("list", "show", "import"):
        assert "Traceback" not in run_cli("runs", command, folder).stderr
    assert isinstance(Run.open(folder).load("model"), Stub) and not marker.exists()


def test_settings_that_loop_or_explode_end_quickly(folder):
    loop, wide = {}, [0]
    loop["self"] = loop
    (folder / "settings.pkl").write_bytes(pickle.dumps(loop))
    assert Run.open(folder).settings == {"self": "<cycle>"}
    for _ in range(30):
        wide = [wide, wide, "x" * 10_000]
    (folder / "settings.pkl").write_bytes(pickle.dumps({"wide": wide}))
    with pytest.raises(LimitError, match="values for settings"):
        _ = Run.open(folder).settings


def test_a_pickled_folder_is_never_written_to(folder):
    run = Run.open(folder)
    for write in (lambda: run.log("train", 1, loss=1), lambda: run.save(1)):
        with pytest.raises(UsageError, match="runs import"):
            write()
    with pytest.raises(UsageError, match="inside the original"):
        import_run(folder, folder)
    folder.with_name("lstm_000-imported").mkdir()
    with pytest.raises(UsageError, match="not an import of these files"):
        import_run(folder, None)


def test_percentages_do_not_beat_fractions(folder):
    Run.create(folder.parent, name="ours").log_predictions("validation", 1, [0, 1], [0, 1])
    assert [(e.name, e.score) for e in compare(Location.of(folder).parent).entries] == [
        ("ours", 1),
        ("lstm_000", 0.5),
    ]


def with_tracker(folder, **changes):
    """The folder before and after its import, with a training tracker that differs from the usual one."""
    tracker = {"epochs": [1, 2], "accuracies": [50.0, 100.0], "loss": [2.0, 1.0], "learning_rate": []}
    tracker["predictions"] = [[([0, 1], [0, 0])], [([0, 1], [0, 1])]]
    (folder / "tracker_training.pkl").write_bytes(pickle.dumps(tracker | changes))
    imported = import_run(folder, None)
    return Run.open(folder), Run.open(imported.destination), imported.problems


@pytest.mark.parametrize(
    ("changes", "history", "classes"),
    [
        ({"learning_rate": [[0.2], [0.1]]}, {"learning_rate": [0.2, 0.1]}, ["0", "1"]),
        (
            {"learning_rate": [[4, 2], [2, 1]]},
            {"learning_rate": [4, 2], "learning_rate_1": [2, 1]},
            ["0", "1"],
        ),
        ({"loss": None, "epochs": [1.0, 2.0], "labels": ["a", "b"]}, {"loss": []}, ["a", "b"]),
        ({"accuracies": [50.0], "labels": {"class_labels": ["a"]}}, {}, ["a", "1"]),
        ({"accuracies": []}, {}, ["0", "1"]),
    ],
)
def test_trackers_as_other_scripts_fill_them(folder, changes, history, classes):
    *runs, problems = with_tracker(folder, **changes)
    assert not problems
    for run in runs:
        assert run.history("train") == {"accuracy": [50, 100], "loss": [2, 1], "learning_rate": []} | history
        assert run.history("train").steps("accuracy") == [1, 2]
        assert run.predictions("train").classes == classes


def test_unreadable_predictions_do_not_cost_the_curves(folder):
    *runs, problems = with_tracker(folder, predictions=[[([0.5], [0.25])]])
    assert len(problems) == 1 and "its predictions cannot be read" in problems[0]
    assert [run.history("train")["loss"] for run in runs] == [[2, 1], [2, 1]]


def test_a_pickle_beside_runs_does_not_hide_them(folder):
    Run.create(folder / "tuned", name="ours").log("validation", 1, accuracy=60)
    shutil.copy(folder / "model.pkl", folder.parent)
    assert [entry.name for entry in compare(Location.of(folder).parent).entries] == [
        "lstm_000/tuned/ours",
        "lstm_000",
    ]
