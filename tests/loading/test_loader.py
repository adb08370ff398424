import random
import threading
import tracemalloc
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadstone import Loader
from loadstone.errors import UsageError
from loadstone.loading import permutation
from tests.support import run_python

Pair = namedtuple("Pair", "x y")


def listed(loader):
    return [batch.tolist() for batch in loader]


def test_the_order_never_changes_between_releases():
    assert permutation(10, seed=0, epoch=0).tolist() == [0, 4, 9, 8, 6, 1, 7, 3, 5, 2]


def test_each_seed_and_epoch_has_an_order_of_its_own():
    orders = {
        tuple(permutation(50, seed=seed, epoch=epoch)) for seed in (-1, 0, 1, 2**70) for epoch in range(4)
    }
    assert len(orders) == 16


def test_a_finished_pass_moves_to_the_next_epoch():
    loader = Loader(range(10), batch_size=4, shuffle=True, seed=7)
    passes = [listed(loader), listed(loader)]
    passes.append([batch.tolist() for _, batch in zip(range(3), loader, strict=False)])  # never exhausted
    passes.append(listed(loader))
    assert [np.concatenate(each).tolist() for each in passes] == [
        permutation(10, seed=7, epoch=epoch).tolist() for epoch in range(4)
    ]
    loader.set_epoch(1)
    assert listed(loader) == passes[1] and loader.epoch == 2


def test_a_look_at_one_batch_costs_nothing():
    loader, untouched = (Loader(range(20), batch_size=2, shuffle=True) for _ in range(2))
    for _ in range(3):
        next(iter(loader))
        assert listed(loader) == listed(untouched)


@pytest.mark.parametrize(("batches", "epochs"), [(4, [0, 1, 2, 3]), (2, [0, 1, 2, 3]), (1, [0, 0, 1, 2])])
@pytest.mark.parametrize("threads", [0, 2])
def test_a_pass_that_stops_early_is_followed_by_a_new_order(batches, epochs, threads):
    loader = Loader(range(100), batch_size=5, shuffle=True, threads=threads)
    for epoch in epochs:
        seen = np.concatenate(list(islice(loader, batches)))
        assert seen.tolist() == permutation(100, seed=0, epoch=epoch)[: 5 * batches].tolist()


@given(
    st.integers(0, 40),
    st.integers(1, 6),
    st.integers(1, 5),
    st.sampled_from(["exact", "pad", "drop"]),
    st.booleans(),
)
def test_shards(length, batch_size, world_size, uneven, drop_last):
    options = {"batch_size": batch_size, "world_size": world_size, "uneven": uneven, "drop_last": drop_last}
    loaders = [Loader(range(length), shuffle=True, rank=rank, **options) for rank in range(world_size)]
    shards = [listed(loader) for loader in loaders]
    seen = [index for shard in shards for batch in shard for index in batch]
    assert [len(shard) for shard in shards] == [len(loader) for loader in loaders]
    assert all(loader.epoch == 1 for loader in loaders)
    if uneven != "exact" or drop_last:
        assert len({tuple(map(len, shard)) for shard in shards}) == 1
    wanted = {"exact": length, "pad": length + -length % world_size, "drop": length - length % world_size}[
        uneven
    ]
    assert len(seen) == wanted - (wanted % (batch_size * world_size) if drop_last else 0)
    assert len(set(seen)) == min(len(seen), length)


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_padding_and_dropping_are_torchs(uneven):
    for rank in range(3):
        theirs = torch.utils.data.DistributedSampler(
            range(10), 3, rank, shuffle=False, drop_last=uneven == "drop"
        )
        assert listed(Loader(range(10), batch_size=9, rank=rank, world_size=3, uneven=uneven)) == [
            list(theirs)
        ]


class Whole:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        pytest.fail("a sample was fetched alone")

    def __getitems__(self, indices):
        return [f"sample {index}" for index in indices]

    def get_batch(self, indices):
        return {"index": indices}


def test_batches_are_fetched_whole_and_pass_through_each_stage():
    doubled = Loader(Whole(), batch_size=2, framework="torch", transform=lambda batch: batch["index"].mul(2))
    assert listed(doubled) == [[0, 2], [4, 6]]
    joined = Loader(Whole(), batch_size=2, collate=", ".join, transform=str.upper)
    assert list(joined) == ["SAMPLE 0, SAMPLE 1", "SAMPLE 2, SAMPLE 3"]


@pytest.mark.parametrize(
    "dataset",
    [
        np.arange(10.0).reshape(5, 2),
        torch.arange(10).bfloat16().reshape(5, 2),
        torch.utils.data.TensorDataset(torch.ones(5, 3), torch.arange(5)),
        torch.utils.data.Subset([(np.float32(n), n > 2) for n in range(9)], [8, 1, 2]),
        [{"pair": Pair(torch.full((2,), n), n / 2), "n": n} for n in range(5)],
    ],
)
def test_the_default_batches_are_torchs(dataset):
    ours = list(Loader(dataset, batch_size=2, framework="torch"))
    torch.testing.assert_close(ours, list(torch.utils.data.DataLoader(dataset, 2)), rtol=0, atol=0)


def test_tensors_keep_their_device_or_become_arrays():
    for dataset in (torch.ones(3, 2), [torch.ones(2)] * 3):
        assert type(next(iter(Loader(dataset, batch_size=2)))) is np.ndarray
    elsewhere = torch.utils.data.TensorDataset(torch.ones(3, 2, device="meta"))
    assert next(iter(Loader(elsewhere, batch_size=2, framework="torch")))[0].is_meta


def test_text_stays_a_list_and_a_list_of_numbers_is_a_row():
    (batch,) = Loader(
        [{"id": "a", "ids": [1, 2]}, {"id": "b", "ids": [3, 4]}], batch_size=2, framework="torch"
    )
    assert batch["id"] == ["a", "b"] and batch["ids"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("other", [{"x": np.zeros(3)}, {"y": np.zeros(2)}, {"x": None}, {"x": ["a", "b"]}])
def test_samples_that_do_not_stack(other):
    with pytest.raises(UsageError, match="collate="):
        list(Loader([{"x": np.zeros(2)}, other], batch_size=2))


def test_threads_work_ahead_and_keep_the_order():
    second_is_done = threading.Event()

    def first_waits_for_second(batch):
        if batch[0] == 0:
            assert second_is_done.wait(60)
        second_is_done.set()
        return batch

    loader = Loader(range(30), batch_size=2, threads=3, transform=first_waits_for_second)
    assert listed(loader) == listed(Loader(range(30), batch_size=2))


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(("raised", "caught"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_reaches_the_caller_in_its_turn(threads, raised, caught):
    def fail_at_six(batch):
        if 6 in batch:
            raise raised
        return batch

    loader, seen = Loader(range(40), batch_size=2, threads=threads, transform=fail_at_six), []
    with pytest.raises(caught) as failure:
        seen.extend(loader)
    assert len(seen) == 3 and loader.state_dict()["position"] == 6
    assert "samples 6, 7" in (failure.value.__cause__ or failure.value).__notes__[0]


def test_threads_end_with_an_abandoned_pass():
    next(iter(Loader(range(100), batch_size=1, threads=2)))
    for thread in threading.enumerate():
        if thread.name.startswith("loadstone-loader"):
            thread.join(60)
            assert not thread.is_alive()


def test_no_global_random_state_is_touched():
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    loader = Loader(torch.arange(9), batch_size=2, shuffle=True, framework="torch")
    list(loader)
    loader.load_state_dict(loader.state_dict())
    assert states() == before


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"seed": None},
        {"uneven": "even"},
        {"rank": 2, "world_size": 2},
        {"rank": 1},
        {"world_size": 2},
        {"threads": -1},
        {"framework": "jax"},
        {"collate": "pad"},
        {"dataset": iter([1])},
    ],
)
def test_unusable_arguments(options):
    with pytest.raises(UsageError):
        Loader(**{"dataset": range(4), "batch_size": 2, **options})


def test_a_random_split_is_fetched_in_whole_batches():
    class Whole:
        __len__, __getitem__ = (lambda self: 10), None

        def get_batch(self, indices):
            return indices * 10

    part = torch.utils.data.random_split(Whole(), [7, 3])[0]
    assert listed(Loader(part, batch_size=7)) == [[10 * index for index in part.indices]]
    inner = torch.utils.data.Subset(part, torch.tensor([2, 0]))
    assert listed(Loader(inner, batch_size=7)) == [[10 * part.indices[2], 10 * part.indices[0]]]


def test_a_dict_of_splits_or_columns_is_refused():
    with pytest.raises(UsageError, match="keys such as 'train'"):
        Loader({"train": range(9), "test": range(3)}, batch_size=2)
    assert listed(Loader({0: 5, 1: 6}, batch_size=2)) == [[5, 6]]


def test_an_unshuffled_billion_needs_no_memory():
    loader = Loader(range(10**9), batch_size=8, rank=1, world_size=4)
    loader.load_state_dict(loader.state_dict() | {"position": 10**9 - 64})
    tracemalloc.start()
    try:
        first, *_, last = np.concatenate(list(iter(loader)))
        again = next(iter(loader))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert (first, last, again.tolist()) == (10**9 - 63, 10**9 - 3, list(range(1, 32, 4)))


def test_threads_at_the_end_of_a_script():
    code = """if True:
        import threading, time, loadstone, torch
        left_open = iter(loadstone.Loader(range(100), batch_size=4, threads=2))
        next(left_open)

        def after_the_main_thread():
            threading.main_thread().join()
            print(sum(len(batch) for batch in loadstone.Loader(range(100), batch_size=4, threads=2)))

        threading.Thread(target=after_the_main_thread).start()
    """
    result = run_python("-c", code)
    assert (result.stdout, result.stderr, result.returncode) == ("100\n", "", 0)
