"""A small real training job. Arguments: the run's folder, and the step at which to die (0 for never).

With RANK set, it is one of two ranks, and a third argument names the file where they meet.
"""

import hashlib
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from loadstone import Loader, Run
from loadstone.errors import UsageError

LAST_STEP = 20


def train(path, die_at, rank=0):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank + 100 * path.exists())  # a resumed job must not get by on its seed
    data = np.random.default_rng(0).normal(size=(60, 7)).astype(np.float32)
    loader = Loader(
        data, batch_size=4 if torch.distributed.is_initialized() else 8, shuffle=True, framework="torch"
    )
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 1))
    wrapped = nn.parallel.DistributedDataParallel(model) if torch.distributed.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, LAST_STEP)
    own = {"seen": 0.0}
    things = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "own": own}
    run = Run.open(path) if path.exists() else Run.create(path.parent, name=path.name, keep_last=1)
    step = run.resume(**things)
    while step < LAST_STEP:
        for batch in loader:
            noisy = batch[:, :6] + 0.1 * random.gauss(0, 1) + 0.1 * np.random.randn()
            loss = (wrapped(noisy)[:, 0] - batch[:, 6]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            own["seen"] += noisy.sum().item()
            run.log("train", step, loss=loss)
            if step % 5 == 0:
                run.save(step, **things)
            if step == die_at:
                return run
            if step == LAST_STEP:
                break
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(hashlib.sha256(weights).hexdigest(), own["seen"], torch.rand(1).item())
    return run


def main():
    path, die_at = Path(sys.argv[1]), int(sys.argv[2])
    rank = int(os.environ.get("RANK", "-1"))
    if rank >= 0:
        torch.distributed.init_process_group("gloo", Path(sys.argv[3]).as_uri(), rank=rank, world_size=2)
    if die_at:
        train(path.with_name("whole"), 0, max(rank, 0))
    run = train(path, die_at, max(rank, 0))
    if rank >= 0:
        try:
            run.save(99, extra={"bad": print if rank else 1})
        except UsageError as error:
            print(error, file=sys.stderr)
        torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
