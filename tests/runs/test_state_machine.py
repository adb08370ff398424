"""Random series of start, save, log, kill, resume and prune, beside a plain model of what must survive.

LOADSTONE_SEEDS=500 tries more of them.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest

from loadstone import Run
from loadstone.errors import UsageError
from loadstone.runs.saves import retention


class Killed(BaseException):
    pass


@dataclass(eq=False)
class Saved:
    step: int
    parent: "Saved | None"
    score: float
    values: dict

    def history(self):
        return [*(self.parent.history() if self.parent else []), self.score]


class Machine:
    def __init__(self, path, seed, monkeypatch):
        self.path, self.chance, self.monkeypatch = path, random.Random(seed), monkeypatch
        self.options = {"keep_last": self.chance.randint(1, 3), "keep_best": "bpb", "mode": "min"}
        self.finished, self.steps = [], iter(range(1, 10**6))
        self.resume()

    def start(self):
        self.run = Run.start(self.path, **self.options, background=self.chance.random() < 0.3)

    def resume(self):
        self.start()
        self.at = self.finished[-1] if self.finished else None
        state = {}
        assert self.run.resume(state=state) == (self.at.step if self.at else 0)
        self.take(state)

    def go_back(self):
        if steps := self.run.steps:
            step = self.run.restore(self.chance.choice(steps), state=(state := {}))
            self.at = next(saved for saved in self.finished if saved.step == step)
            self.take(state)

    def take(self, state):
        self.values = state or {"base": np.zeros(4096), "head": np.zeros(2)}
        np.testing.assert_equal(state, self.at.values if self.at else {})
        assert self.run.history("validation")["bpb"] == (self.at.history() if self.at else [])

    def forget_to_resume(self):
        if self.finished:
            self.start()
            with pytest.raises(UsageError, match="does not go on"):
                self.run.save(self.chance.randint(0, self.finished[-1].step), state={})
            self.resume()

    def save(self, lives=None):
        step, score = next(self.steps), self.chance.random()
        self.values = self.values | {self.chance.choice(["base", "head", "head"]): None}
        self.values = {
            k: np.full(4096 if k == "base" else 2, step) if v is None else v for k, v in self.values.items()
        }
        self.run.log("validation", step, bpb=score)
        with self.monkeypatch.context() as patch, suppress(Killed):
            if lives is not None:
                die_after(lives, patch)
            self.run.save(step, state=self.values)
            self.run.wait()
        assert lives is not None or step in self.run.steps
        if step in self.run.steps:
            self.finished.append(Saved(step, self.at, score, self.values))
            self.at = self.finished[-1]

    def kill(self):
        self.save(lives=self.chance.randrange(22))
        self.resume()

    def check(self):
        reader = Run.open(self.path)
        kept = [saved for saved in self.finished if saved.step in reader.steps]
        ends = set(self.finished) - {saved.parent for saved in self.finished}
        best = min(self.finished, key=lambda saved: saved.score, default=None)
        assert {*self.finished[-self.options["keep_last"] :], *ends, best} - {None} <= set(kept)
        assert reader.best_step == (best and best.step)
        for saved in kept:
            np.testing.assert_equal(reader.state_dict("state", step=saved.step), saved.values)
        return len(kept) - len(ends)


def die_after(lives, patch):
    """From some change of the folder on, none happens: as with a killed process, nothing is cleaned up."""
    left = iter(range(lives))

    def mortal(call):
        def change(*args, **kwargs):
            if next(left, None) is None:
                raise Killed
            return call(*args, **kwargs)

        return change

    for name in ("replace", "rename", "link", "unlink", "rmdir"):
        patch.setattr(os, name, mortal(getattr(os, name)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOADSTONE_SEEDS", "8"))))
def test_no_newest_or_best_save_is_ever_lost(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if seed % 2:  # as among very many saves
        monkeypatch.setattr(retention, "_SAVES_A_USE", 1)
    machine = Machine(tmp_path / "run", seed, monkeypatch)
    moves = (
        [machine.save] * 4 + [machine.kill] * 3 + [machine.resume, machine.go_back, machine.forget_to_resume]
    )
    for _ in range(25):
        machine.chance.choice(moves)()
        machine.check()
    machine.save()
    assert machine.check() <= machine.options["keep_last"] and not list(machine.path.glob("saves/*.partial"))


@pytest.mark.parametrize("delay", [-1, 0, 1])
def test_the_best_of_many_saves_stays_whenever_its_score_is_logged(tmp_path, monkeypatch, delay):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(retention, "_SAVES_A_USE", 1)
    run, chance = Run.start(tmp_path, keep_last=4, keep_best="loss"), random.Random(delay)
    losses = {step: chance.random() - step / 60 for step in range(1, 41)}
    for step in range(41):
        if step:
            run.save(step)
        if (scored := step - delay) in losses:
            run.log("validation", scored, loss=losses[scored])
        if 2 < step < 40:
            assert run.best_step == min(range(1, min(step, scored) + 1), key=losses.get)
            assert len(run.steps) <= 5
