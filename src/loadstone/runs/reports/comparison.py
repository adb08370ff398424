"""Many runs side by side: a ranking, the settings that differ, and what each value scored."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.errors import UsageError
from loadstone.io.locations import Location
from loadstone.limits import Limits
from loadstone.progress import progress
from loadstone.runs.folder import Folder
from loadstone.runs.layout import find_runs
from loadstone.runs.metrics.goal import Goal, Mode
from loadstone.runs.metrics.history import history_of
from loadstone.runs.reports.entry import Entry, last_point, read_entry, splits_of
from loadstone.runs.settings.differences import ABSENT, flatten, identity, inside, show_value

# Tried in turn when no metric is named.
_USUAL_METRICS = [
    f"{split}/{metric}"
    for split in ("validation", "val", "valid", "eval", "test", "train")
    for metric in ("accuracy", "acc", "loss")
]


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

    @property
    def problems(self) -> list[str]:
        return [problem for entry in self.entries for problem in entry.problems]

    def ranked(self) -> Iterator[tuple[int | None, Entry, list[Any]]]:
        """Each entry with its rank, and its values of the settings that differ."""
        for index, entry in enumerate(self.entries):
            rank = index + 1 if entry.has_score and self.goal.mode else None
            yield rank, entry, [values[index] for values in self.varied.values()]

    def value_scores(self, setting: str) -> list[ValueScore]:
        """The mean and not the sum, so that a value does not win by being tried often. Best first."""
        groups: dict[str, list[float]] = {}
        for entry, value in zip(self.entries, self.varied[setting], strict=True):
            if entry.score is not None and math.isfinite(entry.score) and entry.has_known_settings:
                groups.setdefault(identity(value), []).append(entry.score)
        shown = {identity(value): show_value(value, "(not set)") for value in self.varied[setting]}
        scores = [
            ValueScore(shown[key], len(group), statistics.fmean(group)) for key, group in groups.items()
        ]
        return sorted(scores, key=lambda score: self.goal.sort_key(score.mean))


def read_entries(root: Location, limits: Limits) -> list[Entry]:
    paths = list(find_runs(root))
    if not paths:
        raise UsageError(f"{root}: there is no run folder in it. Give the folder that holds the runs.")
    entries = []
    with progress("Reading runs", len(paths)) as advance:
        for name, path in paths:
            entries.append(read_entry(path, name or root.base_name, limits))
            advance(1)
    return _without_imported_originals(entries)


def compare(
    root: Location, metric: str | None = None, mode: Mode | None = None, limits: Limits = Limits()
) -> Comparison:
    """Rank the runs under `root` by the last value of a metric."""
    goals = [Goal.parse(name, mode) for name in (_USUAL_METRICS if metric is None else [metric])]
    entries = read_entries(root, limits)
    goal = next((goal for goal in goals if _score(entries, goal)), None)
    if goal is None and metric is not None and (known := _known_metrics(entries)):
        raise UsageError(f"{root}: no run has the metric {goals[0]}. Choose from {', '.join(known)}.")
    if goal and metric is not None:
        goal.require_mode("Add --mode min or --mode max.")
    if goal is None and (known := _known_metrics(entries)):
        goal = min((Goal.parse(name, mode) for name in known), key=lambda each: each.mode is None)
        _score(entries, goal)
    chosen = goal or goals[0]
    rescaled = chosen.metric == "accuracy" and _rescale_percentages(entries)
    entries.sort(key=lambda entry: chosen.sort_key(entry.score))
    return Comparison(chosen, entries, _varied(entries), rescaled)


def _without_imported_originals(entries: list[Entry]) -> list[Entry]:
    """A pickled folder and its import are one run."""
    originals = {
        entry.path.parent / str(imported.get("folder"))
        for entry in entries
        if isinstance(entry.folder, Folder) and (imported := entry.folder.manifest.imported)
    }
    return [e for e in entries if isinstance(e.folder, Folder) or e.path not in originals]


def _score(entries: Sequence[Entry], goal: Goal) -> bool:
    for entry in entries:
        with entry.noting_problems():
            if entry.folder is not None and (point := last_point(entry.folder, goal)):
                entry.step, entry.score = point
    return any(entry.score is not None for entry in entries)


def _known_metrics(entries: Sequence[Entry]) -> list[str]:
    """The metrics of the first run that has any."""
    for entry in entries:
        known = []
        for split in splits_of(entry):
            with entry.noting_problems():
                history = history_of(entry.folder.series(split)) if entry.folder else {}
                known += [f"{split}/{metric}" for metric in history]
        if known:
            return known
    return []


def _rescale_percentages(entries: Sequence[Entry]) -> bool:
    """Pickled trackers count in percent. Beside runs that count from 0 to 1 they would always win."""
    scored = [entry for entry in entries if entry.has_score]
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
        key: [settings[key] if key in settings else inside(settings, key) or ABSENT for settings in flat]
        for key in dict.fromkeys(key for settings in flat for key in settings)
        if len({identity(settings.get(key, ABSENT)) for settings in readable}) > 1
    }
