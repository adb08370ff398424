"""Which saves to keep: the last N, the best by a metric, and the end of each history."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadstone.errors import UsageError
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.scores import Scores
from loadstone.runs.saves.save import Save, list_saves, remove_save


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

    def prune(self, run: Path, damaged: Set[Save], kept_step: int | None) -> None:
        """A damaged save does not count among the last, so it never pushes out a good one."""
        saves, best = list_saves(run), None
        if self.goal:
            scores, best = scores_and_best(run, self.goal, damaged)
            scores.store()
            if best is None:  # all stay for now: a misspelt metric must not cost the best save
                scores.check_spelling()
                return
        if self.keep_last is not None:
            oldest_kept = [save for save in saves if save not in damaged][-self.keep_last :][0]
            ends = saves[-1].manifest.branch_ends
            for save in saves:
                is_end = (save.number, save.step) in ends and save not in damaged
                if save < oldest_kept and save != best and save.step != kept_step and not is_end:
                    remove_save(save)


def scores_and_best(run: Path, goal: Goal, damaged: Set[Save]) -> tuple[Scores, Save | None]:
    goal.require_mode()
    saves = {(save.number, save.step): save for save in list_saves(run)}
    scores = Scores(run, goal, saves.keys())
    best = scores.best({key for key, save in saves.items() if save not in damaged})
    return scores, saves[best] if best else None
