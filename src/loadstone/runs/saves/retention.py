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

Scorer = Callable[[Goal, list[Save]], tuple[Scores, Save | None]]
"""Gives the scores of saves, and the best of them."""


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

    def prune(self, catalog: Catalog, damaged: Set[Save], kept_step: int | None, score: Scorer) -> None:
        """A damaged save does not count among the last, so it never pushes out a good one."""
        saves = catalog.saves
        count = 0 if self.keep_last is None else len(saves) - self.keep_last
        for save in sorted(damaged, reverse=True):
            count -= count > 0 and save >= saves[count] and save in saves
        if count <= 0 and not (self.goal and len(saves) <= _SAVES_TO_CHECK_THE_METRIC):
            return
        kept = set(saves[-1].manifest.branch_ends) - {save.id for save in damaged}
        if self.goal:
            scores, best = score(self.goal, saves)
            scores.store()
            if best is None:  # all stay for now: a misspelt metric must not cost the best save
                return scores.check_spelling()
            if not best.exists():  # somebody has deleted it, so another is the best now
                return catalog.forget()
            kept |= {best.id, *scores.awaited}
            if len({step for _, step in scores.by_save}) < len(scores.by_save):
                kept.add(scores.best_ever(scores.by_save.keys() - {save.id for save in damaged}) or best.id)
        catalog.remove(
            [save for save in saves[: max(count, 0)] if save.id not in kept and save.step != kept_step]
        )
