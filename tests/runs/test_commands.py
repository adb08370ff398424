import csv
import io
import json
import math
from html.parser import HTMLParser

import numpy as np
import pytest

from loadstone import Run
from loadstone.io.locations import Location
from loadstone.runs.reports.charts import Curve, thinned
from loadstone.runs.reports.comparison import compare
from tests.support import run_cli, run_python

MARKUP = '<script>alert("x")</script><img src=x>$\\frac$\x1b[31m'
FORMULA = "=1+1;=2"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for name, lr, accuracy in [("a", 0.1, 0.5), ("b", 0.1, 0.6), ("=c&d", 0.01, 0.9), ("nan", 1, math.nan)]:
        note = {"a": MARKUP, "b": FORMULA}.get(name, "")
        settings = {"optim": {"lr": lr}, "seed": 0, "offset": -lr, MARKUP: note}
        run = Run.create(root / "group" if name == "b" else root, name=name, settings=settings)
        for step in (1, 2):
            run.log("train", step, loss=lr / step, learning_rate=lr, **{MARKUP: 1})
            run.log("validation", step, accuracy=accuracy * step / 2, loss=1 - accuracy)
        run.log_predictions(
            "validation", 2, [0, 0, 0, 0, 1], [0, 0, 0, 1, 1], classes=["cat", MARKUP, "unseen"]
        )
        run.save(2, model={"w": np.ones(3)})
    Run.create(root, name="just-begun", settings={"seed": 0})
    return root


def test_list_ranks_and_shows_what_differs(sweep):
    result = run_cli("runs", "list", sweep)
    header, *rows = (line.split() for line in result.stdout.splitlines())
    assert result.returncode == 0 and "\x1b" not in result.stdout
    assert header[:6] == ["rank", "run", "validation/accuracy", "step", "optim.lr", "offset"]
    assert [row[:3] for row in rows[:4]] == [
        ["1", "=c&d", "0.9"],
        ["2", "group/b", "0.6"],
        ["3", "a", "0.5"],
        ["-", "nan", "nan"],
    ]
    assert "seed" not in header


def test_a_loss_ranks_lowest_first_unless_told(sweep):
    for mode, best in (([], "=c&d"), (["--mode", "max"], "nan")):
        listing = json.loads(run_cli("runs", "list", sweep, "-m", "train/loss", "--json", *mode).stdout)
        assert listing["runs"][0]["name"] == best


def test_the_csv_keeps_text_as_text_and_numbers_as_numbers(sweep):
    text = run_cli("runs", "list", sweep, "--csv").stdout
    _, first, second, *_ = csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)
    assert first[:6] == [1, "'=c&d", 0.9, 2, 0.01, -0.01]
    assert second[6] == "'" + FORMULA


def test_unusable_input_exits_2_with_the_cause(sweep, tmp_path):
    for arguments, message in [
        (["list", sweep, "-m", "acuracy"], "Choose from"),
        (["list", tmp_path], "no run folder"),
        (["show", sweep], "one of the runs in it"),
        (["report", sweep, "-o", sweep / "a/settings.json"], "not a page"),
    ]:
        result = run_cli("runs", *arguments)
        assert result.returncode == 2 and message in result.stderr, result.stderr


def test_damaged_folders_are_reported_and_the_rest_is_ranked(tmp_path):
    damage = {
        "manifest.json": b"",
        "settings.json": b"{",
        "metrics.jsonl": b"garbage\n",
        "saves/000001-step-1/model.safetensors": b"short",
    }
    for index, (file, content) in enumerate([*damage.items(), ("notes.txt", b"")]):
        run = Run.create(tmp_path, settings={"n": index})
        run.log("validation", 1, accuracy=index)
        run.save(1, model={"w": np.ones(3)})
        (run.path / file).write_bytes(content)
    result = run_cli("runs", "list", tmp_path, "--json")
    runs = json.loads(result.stdout)["runs"]
    assert result.returncode == 1 and result.stderr.count("damaged: ") == 4
    assert [(run["score"], len(run["problems"])) for run in runs] == [
        (4, 0),
        (3, 1),
        (1, 1),
        (None, 1),
        (None, 1),
    ]
    assert run_cli("runs", "report", tmp_path, "-o", tmp_path / "r.html").returncode == 1
    assert "model.safetensors" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_show_and_inspect_describe_a_run_without_torch(sweep):
    code = "import sys; sys.modules['torch'] = None; from loadstone.cli.main import main; main()"
    shown = json.loads(run_python("-c", code, "runs", "show", sweep / "a", "--json").stdout)
    assert shown["metrics"]["train"]["loss"] == {
        "count": 2,
        "last": 0.05,
        "step": 2,
        "best": 0.05,
        "best_step": 2,
    }
    assert [(save["step"], save["things"]) for save in shown["saves"]] == [(2, ["model"])]
    text = run_cli("runs", "show", sweep / "a").stdout
    assert "optim.lr" in text and "\x1b" not in text
    assert run_cli("inspect", sweep / "a").stdout == text


def test_show_verify_finds_a_flipped_bit(tmp_path):
    run = Run.create(tmp_path)
    run.save(1, model={"w": np.zeros(1, np.uint8)})
    file = next(run.path.glob("saves/*/model.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    result = run_cli("runs", "show", run.path, "--verify")
    assert result.returncode == 1 and "checksum" in result.stderr


def test_a_value_is_scored_by_its_mean_and_not_its_sum(sweep):
    scores = compare(Location.of(sweep)).value_scores("optim.lr")
    assert [(score.value, score.runs, score.mean) for score in scores] == [("0.01", 1, 0.9), ("0.1", 2, 0.55)]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())


def test_the_report_is_whole_self_contained_and_keeps_text_as_text(sweep, tmp_path):
    result = run_cli("runs", "report", sweep, "-o", tmp_path / "report.html")
    assert (result.returncode, result.stderr) == (0, "")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 5
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert {"train loss", "validation accuracy", "train learning_rate", "=c&d", shown} <= set(page.texts)
    assert f"cat|0.75|0.25|0.00|{shown}|0.00|1.00|0.00|unseen|-|-|-" in "|".join(page.texts)
    assert "optim.lr|value|mean|runs|0.01|0.9|1|0.1|0.55|2" in "|".join(page.texts)


def test_the_report_draws_no_counter_and_no_single_point(tmp_path, cli):
    run = Run.start(tmp_path / "runs/a", settings={"data": "https://ann:hunter2@host/d"})
    Run.start(tmp_path / "runs/b", settings={"data": "/home/ann/d"})
    for step in range(1, 9):
        run.log(
            "train", step, loss=1 / step, epoch=step / 3, num_tokens=step**2, reward=math.log(step), lr=step
        )
    for step in range(9, 30):
        run.log("train", step, seconds=7.5 + step * 0.3)
    run.log("summary", 8, runtime=12.5)
    assert cli("runs", "report", tmp_path / "runs", "-o", tmp_path / "report.html").returncode == 0
    page = Page(text := (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert [t for t in page.texts if t.startswith("train ")] == ["train loss", "train lr", "train reward"]
    assert "summary/runtime|12.5" in "|".join(page.texts) and "hunter2" not in text and "ann" not in text


def test_the_ranking_fits_the_page_and_scores_are_drawn_first(tmp_path, cli):
    def texts():
        assert cli("runs", "report", tmp_path / "runs", "-o", tmp_path / "report.html").returncode == 0
        return Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts

    usual = {f"option_number_{number}": 0 for number in range(20)} | {"schedule": None}
    for name, changes in {"a": {}, "b": {}, "c": {"schedule": {"patience": 2, "factor": 3}}}.items():
        run = Run.start(tmp_path / "runs" / name, settings=usual | changes)
        for step, value in enumerate([0.3, 0.1, 0.2]):
            run.log("validation", step, a_loss=value, a_runtime=value, b_loss=value)
    page = texts()
    assert '{"factor": 3, "patience": 2}' in page and "schedule.patience" not in page
    charts = [text.removeprefix("validation ") for text in page if text.startswith("validation ")]
    assert charts == ["a_loss", "b_loss", "a_runtime"]
    Run.start(tmp_path / "runs/d", settings=dict.fromkeys(usual, 1) | {"schedule": None})
    page = "|".join(texts())
    assert "step|settings that differ from most runs|1|a|" in page and "|d|option_number_0=|1|" in page


def test_a_long_curve_keeps_its_spikes_and_gaps():
    values = np.zeros(100_000)
    values[[12_345, 50_000]] = 9, math.inf
    steps, kept = thinned(Curve(range(100_000), values, "red"))
    assert len(kept) < 1000 and kept[steps == 12_345] == 9 and np.isnan(kept[steps == 50_000])


def test_listing_our_own_runs_imports_no_numpy(sweep):
    code = "import sys; sys.modules['numpy'] = None; from loadstone.cli.main import main; main()"
    result = run_python("-c", code, "runs", "list", sweep)
    assert result.returncode == 0 and "group/b" in result.stdout, result.stderr
