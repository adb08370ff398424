"""A Sampler on two ranks, in a DataLoader that another library shards.

python -m tests.loading.wrapped_jobs
"""

import os
from itertools import islice

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from loadstone import Loader
from loadstone.errors import UsageError
from loadstone.loading import Sampler
from tests.runs.ranks import on_ranks

ROWS = torch.arange(16)


def of_all_ranks(batches):
    dist.all_gather_object(shards := [None, None], torch.cat(list(batches)).tolist())
    return shards[0] + shards[1]


def check_epochs(wrap, **options):
    loader = wrap(DataLoader(ROWS, 2, sampler=Sampler(ROWS, shuffle=True), **options))
    first, second = of_all_ranks(loader), of_all_ranks(loader)
    assert len(loader) == 4 and sorted(first) == sorted(second) == ROWS.tolist() and first != second
    assert of_all_ranks(islice(loader, 2)) != of_all_ranks(islice(loader, 2))


def check_resume(wrap, **options):
    first, second = (Sampler(ROWS, shuffle=True) for _ in range(2))
    loader, resumed = (wrap(DataLoader(ROWS, 2, sampler=each, **options)) for each in (first, second))
    list(loader)
    batches = iter(loader)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert of_all_ranks(resumed) == of_all_ranks(batches)
    assert of_all_ranks(resumed) == of_all_ranks(loader)


def fit(loader, **options):
    seen = [[], []]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen[self.current_epoch].append(batch)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, barebones=True, **options).fit(
        Module(), loader
    )
    return [of_all_ranks(epoch) for epoch in seen]


def job(rank):
    # The group is formed already, so nothing listens at this address.
    launcher = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
    }
    os.environ.update({key: str(value) for key, value in launcher.items()})
    accelerator, fabric = (
        Accelerator(cpu=True),
        lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2),
    )
    fabric.launch()
    for options in ({}, {"num_workers": 1}):
        check_epochs(accelerator.prepare, **options)
        check_epochs(fabric.setup_dataloaders, **options)
        check_resume(accelerator.prepare, **options)
        check_resume(
            lambda loader: fabric.setup_dataloaders(loader, use_distributed_sampler=False), **options
        )
    check_epochs(lambda loader: prepare_data_loader(loader, put_on_device=True, dispatch_batches=True))
    with pytest.raises(UsageError, match="use_distributed_sampler=False"):
        check_resume(fabric.setup_dataloaders)
    with pytest.raises(UsageError, match="world_size=1"):
        list(accelerator.prepare(DataLoader(ROWS, 2, sampler=Sampler(ROWS, world_size=2))))
    for size in (None, 1):
        first, second = fit(DataLoader(ROWS, 2, sampler=Sampler(ROWS, shuffle=True, world_size=size)))
        assert sorted(first) == sorted(second) == ROWS.tolist() and first != second
    first, second = fit(Loader(ROWS, batch_size=2, shuffle=True, framework="torch"), limit_train_batches=2)
    assert len(first) == 8 and set(first) != set(second)


if __name__ == "__main__":
    assert on_ranks(2, job) == [0, 0]
