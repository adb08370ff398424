"""One of several real ranks. It writes what each of its loops received."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

from loadstone import ChatStream, Loader, Processor
from tests.chat.data.shards import ids_of


def keeps(row):
    return row["id"] < 30 or row["id"] % 3 == 0


def loader_of(folder, processor, **options):
    stream = ChatStream(folder, processor, keep=["id"]).filter(keeps).pack(200)
    return Loader(stream, batch_size=1, shuffle=True, seed=3, **options)


def in_step(batches):
    for batch in batches:
        dist.all_reduce(torch.ones(1))
        yield batch


if __name__ == "__main__":
    model, folder, out, rank = sys.argv[1:]
    dist.init_process_group("gloo", init_method=Path(out, "store").as_uri(), rank=int(rank), world_size=4)
    processor = Processor.from_pretrained(model)
    found = {"whole": ids_of(in_step(loader_of(folder, processor, uneven="pad")))}
    found["dropped"] = ids_of(in_step(loader_of(folder, processor, uneven="drop")))
    halves = {"rank": int(rank) // 2, "world_size": 2}  # as under tensor parallelism
    found["shared"] = ids_of(in_step(loader_of(folder, processor, uneven="pad", **halves)))
    stopped, resumed = (loader_of(folder, processor, uneven="pad") for _ in range(2))
    found["first"] = ids_of(in_step(islice(stopped, 2)))
    found["state"] = stopped.state_dict()
    resumed.load_state_dict(found["state"])
    found["rest"] = ids_of(in_step(resumed))
    stream = ChatStream(folder, processor, keep=["id"], shuffle=True, uneven="pad").filter(keeps)
    workers = torch.utils.data.DataLoader(
        stream, 2, collate_fn=processor.collator(keep=["id"]), num_workers=2
    )
    found["workers"] = ids_of(in_step(workers))
    Path(out, f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
