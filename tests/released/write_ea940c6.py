"""Write the samples in ea940c6/. They stand for users' stored data, so only that release may write them.

git worktree add ../release ea940c6
PYTHONPATH=../release/src python -m tests.released.write_ea940c6
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

from loadstone import Run
from loadstone.chat.data import prepare
from tests.released import cases_ea940c6 as cases
from tests.released.cases import processor_of
from tests.released.cases_ea940c6 import SAMPLES


def record(name, value):
    (SAMPLES / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def write_prepared():
    for name, (rows, options) in cases.PREPARED.items():
        prepare(rows, processor_of(cases.FAMILY), SAMPLES / "prepared" / name, workers=1, **options)
    record("samples", {name: list(map(cases.digest, cases.prepared(name))) for name in cases.PREPARED})
    saved = {}
    for kind, loader in cases.loaders().items():
        batches = iter(loader)
        next(batches)
        saved[kind] = {
            "state": loader.state_dict(),
            "rest of the epoch": list(map(cases.digest, batches)),
            "next epoch": list(map(cases.digest, loader)),
        }
    record("loader-states", saved)


def write_pieces(rank, scratch):
    torch.distributed.init_process_group("gloo", f"file://{scratch}/group", rank=rank, world_size=2)
    run, model = Run.start(SAMPLES / "runs" / "pieces", settings={"rate": 0.1}), cases.Regression()
    fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    model(torch.ones(3, 2) * (rank + 1))["loss"].backward()
    optimizer.step()
    run.save(1, model=model, optimizer=optimizer)
    whole = {
        key: [each.full_tensor().tolist() for each in (weight, optimizer.state[weight]["exp_avg"])]
        for key, weight in model.named_parameters()
    }
    if rank == 0:
        record("pieces", whole)
    torch.distributed.destroy_process_group()


def write_trainers():
    """Each job is stopped halfway. What is recorded comes from one that was not."""
    with contextlib.suppress(KeyboardInterrupt):
        cases.train_with_transformers(SAMPLES / "runs" / "transformers", "out", stop_at=2)
    with contextlib.suppress(InterruptedError):
        cases.train_with_lightning(SAMPLES / "runs" / "lightning", 1)
    trained = {
        "transformers": cases.train_with_transformers("whole-1", "out"),
        "lightning": cases.train_with_lightning("whole-2", 2),
    }
    record("trained", {name: cases.weights_of(model) for name, model in trained.items()})


if __name__ == "__main__":
    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(write_pieces, (scratch,), nprocs=2)
        # Relative paths keep this machine's folders out of the samples.
        with contextlib.chdir(cases.copy_chats(Path(scratch) / "chats")):
            write_prepared()
            write_trainers()
