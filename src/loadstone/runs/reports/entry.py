"""One run among many, read so that damage is noted and does not stop the reading."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadstone.errors import FormatError, LoadstoneError, LoadstoneWarning
from loadstone.io.locations import Location
from loadstone.limits import Limits
from loadstone.masking import mask
from loadstone.runs.detection import open_folder
from loadstone.runs.folder import Folder
from loadstone.runs.layout import PICKLED_PARTS
from loadstone.runs.metrics import journal
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.history import history_of
from loadstone.runs.metrics.reading import splits_not_finite, warn_of_damage
from loadstone.runs.metrics.scanning import lines_backwards
from loadstone.runs.saves.save import list_saves
from loadstone.runs.settings.differences import differences

if TYPE_CHECKING:
    from loadstone.runs.pickled.folder import PickledFolder


@dataclass(frozen=True)
class NotFinite:
    """A metric that was NaN or infinite, `count` times from `step` on."""

    metric: str
    step: int
    count: int

    def __str__(self) -> str:
        values = "1 value" if self.count == 1 else f"{self.count:,} values"
        return f"{self.metric} was not finite from step {self.step} ({values})"


@dataclass
class Entry:
    """What is known of one run. Whatever could not be read is among the problems."""

    name: str
    path: Location
    folder: "Folder | PickledFolder | None" = None
    settings: dict[Any, Any] = field(default_factory=dict)
    """Those in force now."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Each step at which settings changed, with the lines that say how."""
    score: float | None = None
    step: int | None = None
    """The step of the score."""
    problems: list[str] = field(default_factory=list)
    not_finite: list[NotFinite] = field(default_factory=list)

    @property
    def from_pickles(self) -> bool:
        return self.folder is not None and self.folder.from_pickles

    @property
    def has_score(self) -> bool:
        return self.score is not None and not math.isnan(self.score)

    @property
    def has_known_settings(self) -> bool:
        """Settings that could not be read say nothing about what differs."""
        return bool(self.settings) or not self.problems

    @property
    def late_changes(self) -> list[str]:
        """Those that came in the middle of the training, so that no one value stands for all of it."""
        return [
            f"after step {change['step']}, {line}"
            for change in self.changes
            for line in change["changed"]
            if change["step"]
        ]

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


def read_entry(path: Location, name: str, limits: Limits) -> Entry:
    """Open a run and make the checks that need no tensor data and little parsing."""
    entry = Entry(name, path)
    with entry.noting_problems():
        folder = entry.folder = open_folder(path, limits=limits)
    if entry.folder is None:
        return entry
    with entry.noting_problems():
        entry.settings = mask(folder.settings())
        for step, settings in folder.changes() if isinstance(folder, Folder) else ():
            entry.changes.append({"step": step, "changed": differences(entry.settings, settings)})
            entry.settings = settings
        if isinstance(folder, Folder) and (problem := folder.settings_problem()):
            raise FormatError(problem)
    with Entry(name, path).noting_problems():  # damage is reported by whatever needs that part
        entry.not_finite.extend(_not_finite(folder))
    if not isinstance(folder, Folder):
        for part in PICKLED_PARTS:
            with entry.noting_problems():
                folder.check_whole(part)
        return entry
    with entry.noting_problems():
        if journal.ends_damaged(folder.metrics):
            warn_of_damage(folder.metrics)
    with entry.noting_problems():
        for save in list_saves(path)[-1:]:
            save.check_sizes()
    return entry


def last_point(folder: "Folder | PickledFolder", goal: Goal) -> tuple[int, float] | None:
    if isinstance(folder, Folder) and (rows := _last_rows(folder.metrics, goal)) is not None:
        history = history_of(folder.series_from(rows, goal.split))
    else:
        history = history_of(folder.series(goal.split))
    return (history.steps(goal.metric)[-1], history[goal.metric][-1]) if history[goal.metric] else None


def _last_rows(metrics: Path, goal: Goal) -> list[journal.Record] | None:
    """The rows of the metric's last step, from the file's end. None if a restore calls for the whole file."""
    rows: list[journal.Record] = []
    for record in journal.records_in(lines_backwards(metrics, journal.quoted(goal.split), b'"restored"')):
        if not journal.concerns(record, goal.split) or "saved" in record:
            continue
        if rows and record["step"] != rows[0]["step"] and "split" in record:
            break
        if "restored" in record:
            return None
        if goal.metric in record.get("metrics", ("accuracy",)):
            rows.append(record)
    return rows[::-1]


def splits_of(entry: Entry) -> list[str]:
    splits = ["train", "validation"] if entry.from_pickles else []
    with entry.noting_problems():
        splits += entry.folder.splits() if entry.folder else []
    return list(dict.fromkeys(splits))


def _not_finite(folder: "Folder | PickledFolder") -> Iterator[NotFinite]:
    """Lost work does not count, so each split with a suspect line is read in full."""
    for split in splits_not_finite(folder.metrics) if isinstance(folder, Folder) else folder.splits():
        for metric, (steps, values) in folder.series(split).items():
            at = [
                i for i, value in enumerate(values) if isinstance(value, float) and not math.isfinite(value)
            ]
            if at:
                yield NotFinite(f"{split}/{metric}", steps[at[0]], len(at))
