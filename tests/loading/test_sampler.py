"""The sampler in torch's DataLoader, alone and under the libraries that wrap one."""

import multiprocessing
import pickle
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from loadstone import Loader
from loadstone.errors import UsageError
from loadstone.loading import Sampler, permutation
from tests.support import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
ROWS = range(14)
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


def epochs(counter, loader):
    for epoch in range(counter.epoch, 2):
        for batch in loader:
            yield epoch, batch.tolist(), counter.state_dict()


@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("shard", [{}, {"rank": 1, "world_size": 2}], ids=str)
def test_the_state_is_the_loaders_at_every_step(options, shard):
    loader = Loader(ROWS, batch_size=3, shuffle=True, **shard)
    expected = list(epochs(loader, loader))
    sampler = Sampler(ROWS, shuffle=True, **shard)
    theirs = DataLoader(ROWS, 3, sampler=sampler, **options)
    assert list(epochs(sampler, theirs)) == expected and sampler.epoch == 2
    for done in (0, len(expected) // 2 - 1):
        sampler.load_state_dict(expected[done][2])
        assert list(epochs(sampler, theirs)) == expected[done + 1 :]


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_look_is_free_and_short_epochs_get_new_orders(options):
    loader = DataLoader(ROWS, 2, sampler=(sampler := Sampler(ROWS, shuffle=True)), **options)
    before = len(multiprocessing.active_children())
    next(iter(loader))
    assert pickle.loads(pickle.dumps(sampler)).state_dict()["position"] == 2
    assert len(multiprocessing.active_children()) <= before + ("persistent_workers" in options)
    for epoch in range(3):
        seen = [index for batch in islice(loader, 2) for index in batch.tolist()]
        assert seen == permutation(len(ROWS), seed=0, epoch=epoch)[:4].tolist()


class Buckets:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        order = sorted(self.sampler)
        yield from (order[at : at + 2] for at in range(0, len(order), 2))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda sampler: DataLoader(ROWS, batch_sampler=Buckets(sampler)), "Buckets"),
        (lambda sampler: DataLoader(ROWS, 2, sampler=sampler, num_workers=1, in_order=False), "in_order"),
    ],
)
def test_a_position_that_is_not_known_is_refused(make, cause):
    for _ in make(sampler := Sampler(ROWS, shuffle=True)):
        with pytest.raises(UsageError, match=cause):
            sampler.state_dict()
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["position"]) == (1, 0)


def test_accelerate_lightning_and_fabric_shard_once():
    result = run_python("-m", "tests.loading.wrapped_jobs", cwd=ROOT)
    assert result.returncode == 0, result.stderr[-4000:]
