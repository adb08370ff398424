import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadstone import Loader
from loadstone.errors import FormatError, MismatchError, UsageError
from loadstone.loading import Sampler, permutation

SAMPLE = Path(__file__).with_name("state-v1.json")


class Packed:
    """Another number of rows in each epoch."""

    fingerprint = "packed"

    def __len__(self):
        return 11

    def __getitem__(self, index):
        pytest.fail("the arrangement was not used")

    def arranged(self, *, seed, epoch, shuffle):
        return permutation(11 + epoch, seed=seed, epoch=epoch) if shuffle else range(11)


def train(loader, *, set_epoch):
    for epoch in range(loader.epoch, 3):
        if set_epoch:
            loader.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch.tolist()


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("dataset", [range(11), Packed()], ids=["plain", "arranged"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"threads": 2},
        {"drop_last": True},
        *({"rank": 2, "world_size": 3, "uneven": uneven} for uneven in ("exact", "pad", "drop")),
    ],
    ids=str,
)
def test_restoring_at_every_step_gives_the_identical_remainder(dataset, options, set_epoch):
    loader = Loader(dataset, batch_size=3, shuffle=True, seed=5, **options)
    steps, states = [], [json.dumps(loader.state_dict())]
    for step in train(loader, set_epoch=set_epoch):
        steps.append(step)
        states.append(json.dumps(loader.state_dict()))
    assert {epoch for epoch, _ in steps} == {0, 1, 2}
    for done, state in enumerate(states):
        restored = Loader(dataset, batch_size=3, shuffle=True, seed=99, **options)
        restored.load_state_dict(json.loads(state))
        assert json.dumps(restored.state_dict()) == state and len(state) < 256
        assert list(train(restored, set_epoch=set_epoch)) == steps[done:]


@given(
    st.integers(1, 60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3)), max_size=4),
)
def test_other_world_and_batch_sizes_lose_and_repeat_nothing(length, legs):
    seen, state = [], Loader(range(length), batch_size=1, shuffle=True).state_dict()
    for world_size, batch_size, steps in [*legs, (2, 3, None)]:
        states = []
        for rank in range(world_size):
            loader = Loader(
                range(length), batch_size=batch_size, shuffle=True, rank=rank, world_size=world_size
            )
            loader.load_state_dict(state)
            seen += [index for batch in islice(loader, steps) for index in batch]
            states.append(loader.state_dict())
        state = states[0]
        if state["epoch"]:
            break
        assert all(other == state for other in states if not other["epoch"])
    assert sorted(seen) == list(range(length))


def test_the_stored_sample_still_restores():
    loader, sampler = Loader(range(10), batch_size=4, shuffle=True), Sampler(range(10), shuffle=True)
    for each in (loader, sampler):
        each.load_state_dict(json.loads(SAMPLE.read_text()))
    assert [batch.tolist() for batch in loader] == [[6, 1, 7, 3], [5, 2]]
    assert list(sampler) == [6, 1, 7, 3, 5, 2]


class Holder:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        pytest.fail("a fingerprint fetched a sample")


def hugging_face(numbers):
    import datasets

    return datasets.Dataset.from_dict({"n": numbers})


@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        torch.tensor,
        Holder,
        hugging_face,
        lambda numbers: [{"text": f"row {n}", "x": np.full(3, n)} for n in numbers],
        lambda numbers: torch.utils.data.TensorDataset(torch.tensor(numbers)),
        lambda numbers: torch.utils.data.Subset(range(100), numbers),
        lambda numbers: torch.utils.data.ConcatDataset([[0], numbers]),
    ],
)
def test_a_state_from_other_data_is_refused(make):
    state = Loader(make([1, 2, 3]), batch_size=2).state_dict() | {"epoch": 4}
    Loader(make([1, 2, 3]), batch_size=2).load_state_dict(state)
    for numbers in ([1, 2, 3, 4], [1, 5, 3]):
        other = Loader(make(numbers), batch_size=2)
        with pytest.raises(MismatchError, match="other data"):
            other.load_state_dict(state)
        assert other.epoch == 0
    other.load_state_dict(state | {"fingerprint": None})
    assert other.epoch == 4


def test_a_dataset_of_paths_may_move(tmp_path):
    here, there = (Loader(Holder([tmp_path / folder / "a.png"]), batch_size=1) for folder in "xy")
    assert here.state_dict() == there.state_dict()


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"version": 2}, FormatError, "Upgrade"),
        ({"format": "other"}, FormatError, "not a loader state"),
        ({"position": 11}, FormatError, "damaged"),
        ({"epoch": "1"}, FormatError, "damaged"),
        ({"shuffle": False}, MismatchError, "shuffle=False"),
    ],
)
def test_unusable_states(change, error, cause):
    with pytest.raises(error, match=cause):
        Loader(range(10), batch_size=4, shuffle=True).load_state_dict(json.loads(SAMPLE.read_text()) | change)


def test_a_pass_from_before_a_restore_cannot_go_on():
    loader = Loader(range(10), batch_size=2)
    state, batches = loader.state_dict(), iter(loader)
    next(batches)
    loader.load_state_dict(state)
    with pytest.raises(UsageError, match="new loop"):
        next(batches)
    assert loader.state_dict() == state
