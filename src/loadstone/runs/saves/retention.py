"""Which saves to keep: the last N, the best by a metric, and the end of each history."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from loadstone.errors import UsageError
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.scores import Scores
from loadstone.runs.saves.catalog import Catalog
from loadstone.runs.saves.save import Save

_SAVES_TO_CHECK_THE_METRIC = 10
"""These are scored even if none is due to go, so that a misspelt metric is noticed early."""

_SAVES_A_USE = 100
"""A ranking of 10,000 saves serves for the next 100."""

Scorer = Callable[[Goal, list[Save]], tuple[Scores, Save | None]]
"""Gives the scores of saves, and the best of them."""


@dataclass
class _Ranked:
    goal: Goal
    saves: list[Save]
    """The catalog's own list, which it replaces if another job may have changed the folder."""
    newest: Save
    scores: Scores
    best: Save
    uses_left: int


class Ranking:
    """Among many saves, all are ranked only now and then. In between, each new score meets the best one."""

    def __init__(self, score: Scorer) -> None:
        self._score = score
        self._last: _Ranked | None = None

    def update(self, goal: Goal, saves: list[Save], damaged: Set[Save]) -> tuple[Scores, list[Save]]:
        """The scores, and the best save if there is one. A better one whose step was done again follows."""
        last, self._last = self._last, None
        if last and last.goal == goal and last.saves is saves and not damaged and _add_newest(last):
            self._last = last
            return last.scores, [last.best]
        scores, best = self._score(goal, saves)
        scores.store()
        if best is None:
            return scores, []
        if len({save.step for save in saves}) == len(saves):
            newest = max(saves, key=lambda save: save.step)
            self._last = _Ranked(goal, saves, newest, scores, best, len(saves) // _SAVES_A_USE)
            return scores, [best]
        best_ever = scores.best_ever(scores.by_save.keys() - {save.id for save in damaged})
        return scores, [best, *(save for save in saves if save.id == best_ever)]


def _add_newest(last: _Ranked) -> bool:
    """False if all saves must be ranked again."""
    before, newest = last.saves[-2:][0], last.saves[-1]
    if not last.uses_left or before != last.newest or newest.step <= before.step:
        return False
    new = last.scores.add(newest.id)
    if new is None or not new.keys() <= {before.id, newest.id} - {last.best.id}:
        return False
    best = last.scores.first_of([last.best.id, *sorted(new)])
    last.best = next(save for save in (last.best, before, newest) if save.id == best)
    last.newest, last.uses_left = newest, last.uses_left - 1
    return True


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = None
    goal: Goal | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], *, is_stored: bool = False) -> "Retention":
        """A stored metric may lack its mode. The run then opens, and keeps all its saves."""
        keep_last, keep_best, mode = (options.get(key) for key in ("keep_last", "keep_best", "mode"))
        if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
            raise UsageError(f"keep_last must be an integer of 1 or more, not {keep_last!r}.")
        if keep_best is None:
            if mode is not None:
                raise UsageError("mode says which way the metric of keep_best is better. Give keep_best too.")
            return cls(keep_last)
        goal = Goal.parse(keep_best, mode)
        if not is_stored:
            goal.require_mode()
        return cls(keep_last or 1, goal)

    def prune(self, catalog: Catalog, damaged: Set[Save], kept_step: int | None, ranking: Ranking) -> None:
        """A damaged save does not count among the last, so it never pushes out a good one."""
        saves = catalog.saves
        count = 0 if self.keep_last is None else len(saves) - self.keep_last
        for save in sorted(damaged, reverse=True):
            count -= count > 0 and save >= saves[count] and save in saves
        if count <= 0 and not (self.goal and len(saves) <= _SAVES_TO_CHECK_THE_METRIC):
            return
        kept = set(saves[-1].manifest.branch_ends) - {save.id for save in damaged}
        if self.goal:
            scores, best = ranking.update(self.goal, saves, damaged)
            if not best:  # all stay for now: a misspelt metric must not cost the best save
                return scores.check_spelling()
            if not best[0].exists():  # somebody has deleted it, so another is the best now
                return catalog.forget()
            kept |= {*(save.id for save in best), *scores.awaited}
        catalog.remove(
            [save for save in saves[: max(count, 0)] if save.id not in kept and save.step != kept_step]
        )
