"""Many runs side by side: a ranking, the settings that differ, and what each value scored."""

import json
import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadstone.errors import FormatError, LoadstoneError, LoadstoneWarning, UsageError
from loadstone.limits import Limits
from loadstone.progress import progress
from loadstone.runs import journal
from loadstone.runs.folder import Folder
from loadstone.runs.history import history_of, series_of
from loadstone.runs.layout import PICKLED_PARTS, find_runs
from loadstone.runs.opening import open_folder
from loadstone.runs.retention import Goal, Mode
from loadstone.runs.saves import list_saves

if TYPE_CHECKING:
    from loadstone.runs.pickled import PickledFolder

# Tried in turn when no metric is named.
_USUAL_METRICS = [
    f"{split}/{metric}"
    for split in ("validation", "val", "valid", "eval", "test", "train")
    for metric in ("accuracy", "acc", "loss")
]


@dataclass
class Entry:
    """What is known of one run. Whatever could not be read is among the problems."""

    name: str
    path: Path
    folder: "Folder | PickledFolder | None" = None
    settings: dict[Any, Any] = field(default_factory=dict)
    score: float | None = None
    step: int | None = None
    """The step of the score."""
    problems: list[str] = field(default_factory=list)

    @property
    def from_pickles(self) -> bool:
        return self.folder is not None and self.folder.from_pickles

    @property
    def has_known_settings(self) -> bool:
        """Settings that could not be read say nothing about what differs."""
        return bool(self.settings) or not self.problems

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LoadstoneWarning)
            found = []
            try:
                yield
            except LoadstoneError as error:
                found.append(str(error))
        found += [str(warning.message) for warning in caught if warning.category is LoadstoneWarning]
        self.problems += [problem for problem in dict.fromkeys(found) if problem not in self.problems]


@dataclass(frozen=True)
class ValueScore:
    value: str
    runs: int
    mean: float


@dataclass(frozen=True)
class Comparison:
    goal: Goal
    entries: list[Entry]
    """Best first. Runs without a score come last."""
    varied: dict[str, list[Any]]
    """For each setting that differs, its value in each entry, or ABSENT."""
    percent_as_fraction: bool
    """Whether pickled runs' accuracies were divided by 100 to match the other runs."""

    def ranks(self) -> list[int | None]:
        return [rank if has_score(entry) else None for rank, entry in enumerate(self.entries, 1)]

    def value_scores(self, setting: str) -> list[ValueScore]:
        """The mean and not the sum, so that a value does not win by being tried often. Best first."""
        groups: dict[str, list[float]] = {}
        for entry, value in zip(self.entries, self.varied[setting], strict=True):
            if entry.score is not None and math.isfinite(entry.score) and entry.has_known_settings:
                groups.setdefault(_identity(value), []).append(entry.score)
        shown = {_identity(value): show_value(value, "(not set)") for value in self.varied[setting]}
        scores = [
            ValueScore(shown[key], len(group), statistics.fmean(group)) for key, group in groups.items()
        ]
        return sorted(scores, key=lambda score: self.goal.sort_key(score.mean))


ABSENT = object()


def has_score(entry: Entry) -> bool:
    return entry.score is not None and not math.isnan(entry.score)


def show_number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def show_value(value: object, absent: str = "") -> str:
    """A setting on one line. Objects from pickles read like the calls that would make them."""
    if value is ABSENT:
        return absent
    return value if isinstance(value, str) else _nested(value)


def _nested(value: object) -> str:
    if isinstance(value, dict) and isinstance(name := value.get("__class__"), str):
        fields = ", ".join(f"{key}={_nested(item)}" for key, item in value.items() if key != "__class__")
        return f"{name.rpartition('.')[2]}({fields})"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(sorted(f"{_nested(key)}: {_nested(item)}" for key, item in value.items())) + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_nested, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _identity(value: object) -> str:
    """1 and 1.0 are one value, and so is a class before and after its package was renamed."""
    if type(value) in (int, str, bool):
        return repr(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is ABSENT else _nested(value)


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "__class__":
            inner = {prefix[:-1]: str(value).rpartition(".")[2]} if prefix else {}
        elif isinstance(value, dict) and value:
            inner = flatten(value, f"{prefix}{key}.")
        else:
            inner = {f"{prefix}{key}": value}
        for path, item in inner.items():
            while path in flat:
                path += "~"
            flat[path] = item
    return flat


def read_entry(path: Path, name: str, limits: Limits) -> Entry:
    """Open a run and make the checks that need no tensor data and little of the metrics."""
    entry = Entry(name, path)
    with entry.noting_problems():
        folder = entry.folder = open_folder(path, limits=limits)
    if entry.folder is None:
        return entry
    with entry.noting_problems():
        entry.settings = folder.settings()
        if isinstance(folder, Folder) and (problem := folder.settings_problem()):
            raise FormatError(problem)
    if not isinstance(folder, Folder):
        for part in PICKLED_PARTS:
            with entry.noting_problems():
                folder.check_whole(part)
        return entry
    with entry.noting_problems():
        if journal.ends_damaged(folder.metrics):
            folder.records(None, labels=False)
    with entry.noting_problems():
        for save in list_saves(path)[-1:]:
            save.check_sizes()
    return entry


def last_point(folder: "Folder | PickledFolder", goal: Goal) -> tuple[int, float] | None:
    records = _last_rows(folder.metrics, goal) if isinstance(folder, Folder) else None
    if records is None:
        records = folder.records(goal.split, labels=False)
    history = history_of(series_of(records, goal.split))
    return (history.steps(goal.metric)[-1], history[goal.metric][-1]) if history[goal.metric] else None


def _last_rows(metrics: Path, goal: Goal) -> list[journal.Record] | None:
    """The rows of the metric's last step, from the file's end. None if a restore calls for the whole file."""
    rows: list[journal.Record] = []
    for record in journal.records_backwards(metrics, journal.quoted(goal.split), b'"restored"'):
        if not journal.concerns(record, goal.split) or "saved" in record:
            continue
        if rows and record["step"] != rows[0]["step"] and "split" in record:
            break
        if "restored" in record:
            return None
        if goal.metric in record.get("metrics", ("accuracy",)):
            rows.append(record)
    return rows[::-1]


def compare(
    root: Path, metric: str | None = None, mode: Mode | None = None, limits: Limits = Limits()
) -> Comparison:
    """Rank the runs under `root` by the last value of a metric."""
    goals = [Goal.parse(name, mode) for name in (_USUAL_METRICS if metric is None else [metric])]
    paths = list(find_runs(root))
    if not paths:
        raise UsageError(f"{root}: there is no run folder in it. Give the folder that holds the runs.")
    entries = []
    with progress("Reading runs", len(paths)) as advance:
        for path in paths:
            name = path.relative_to(root).as_posix() if path != root else root.resolve().name
            entries.append(read_entry(path, name, limits))
            advance(1)
    entries = _without_imported_originals(entries)
    goal = next((goal for goal in goals if _score(entries, goal)), None)
    if goal is None and metric is not None and (known := _known_metrics(entries)):
        raise UsageError(f"{root}: no run has the metric {goals[0]}. Choose from {', '.join(known)}.")
    if goal is None and (known := _known_metrics(entries)):
        goal = Goal.parse(known[0], mode)
        _score(entries, goal)
    chosen = goal or goals[0]
    rescaled = chosen.metric == "accuracy" and _rescale_percentages(entries)
    entries.sort(key=lambda entry: chosen.sort_key(entry.score))
    return Comparison(chosen, entries, _varied(entries), rescaled)


def _without_imported_originals(entries: list[Entry]) -> list[Entry]:
    """A pickled folder and its import are one run."""
    originals = {
        entry.path.parent / str(entry.folder.manifest["imported"].get("folder"))
        for entry in entries
        if isinstance(entry.folder, Folder) and entry.folder.from_pickles
    }
    return [e for e in entries if isinstance(e.folder, Folder) or e.path not in originals]


def _score(entries: Sequence[Entry], goal: Goal) -> bool:
    for entry in entries:
        with entry.noting_problems():
            if entry.folder is not None and (point := last_point(entry.folder, goal)):
                entry.step, entry.score = point
    return any(entry.score is not None for entry in entries)


def splits_of(entry: Entry) -> list[str]:
    splits = []
    with entry.noting_problems():
        if isinstance(entry.folder, Folder):
            splits = [row["split"] for row in entry.folder.records(None, labels=False) if "split" in row]
    if entry.from_pickles:
        splits = ["train", "validation", *splits]
    return list(dict.fromkeys(splits))


def _known_metrics(entries: Sequence[Entry]) -> list[str]:
    """The metrics of the first run that has any."""
    for entry in entries:
        known = []
        for split in splits_of(entry):
            with entry.noting_problems():
                records = entry.folder.records(split, labels=False) if entry.folder else []
                known += [f"{split}/{metric}" for metric in history_of(series_of(records, split))]
        if known:
            return known
    return []


def _rescale_percentages(entries: Sequence[Entry]) -> bool:
    """Pickled trackers count in percent. Beside runs that count from 0 to 1 they would always win."""
    scored = [entry for entry in entries if has_score(entry)]
    percent = [entry for entry in scored if entry.from_pickles]
    others = [entry.score or 0 for entry in scored if not entry.from_pickles]
    if not percent or not others or max(others) > 1:
        return False
    for entry in percent:
        entry.score = (entry.score or 0) / 100
    return True


def _varied(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    flat = [flatten(entry.settings) for entry in entries]
    readable = [settings for settings, entry in zip(flat, entries, strict=True) if entry.has_known_settings]
    return {
        key: [settings.get(key, ABSENT) for settings in flat]
        for key in dict.fromkeys(key for settings in flat for key in settings)
        if len({_identity(settings.get(key, ABSENT)) for settings in readable}) > 1
    }
