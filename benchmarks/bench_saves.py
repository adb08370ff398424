"""Saves under FSDP2, of a LoRA job, in a bucket, and among many saves and ranks.

PARTS=lora,bucket python -m benchmarks saves      runs only those parts
MIB=128 python -m benchmarks saves                with a smaller model than 1 GiB
"""

import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, race
from loadstone import Run
from loadstone.checkpoints.saves.manifest import json_checksum
from loadstone.io.locations import Location
from loadstone.runs.objects.state_tree import pack
from loadstone.runs.saves.plan import make_plan, offer, share_out
from loadstone.runs.sharding.shards import Part, Shards, dtype_of
from tests.io.s3_server import Proxy, S3Server, new_bucket, s3_options

MIB = int(os.environ.get("MIB", "1024"))
SIZE = "1 GiB" if MIB == 1024 else f"{MIB} MiB"


def rows(scratch: Path) -> Iterator[Row]:
    parts = {part.__name__: part for part in (sharded, lora, bucket, many_saves, many_ranks)}
    for name in os.environ.get("PARTS", ",".join(parts)).split(","):
        yield from parts[name](scratch)


def sharded(scratch: Path) -> Iterator[Row]:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        (save, peer_save, restore, peer_restore), _ = pool.map(partial(one_rank, scratch), range(2))
    work = f"{SIZE} under FSDP2 on two ranks"
    yield Row(
        f"save and restore {work}, synced", save + restore, "s", "DCP", peer_save + peer_restore, None, 1.3
    )
    yield Row("of that, the save", save, "s", "DCP", peer_save)
    yield Row("of that, the restore, checksums checked", restore, "s", "DCP", peer_restore)


def one_rank(scratch: Path, rank: int) -> list[float]:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", (scratch / "meet").as_uri(), rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    layers = (fully_shard(torch.nn.Linear(2048, 2048, bias=False), mesh=mesh) for _ in range(MIB // 16))
    model, run = torch.nn.Sequential(*layers), Run.start(scratch / "sharded")

    def on_both(work):
        return lambda: (work(), dist.barrier())

    def peer_save():
        dcp.save(
            get_model_state_dict(model), storage_writer=dcp.FileSystemWriter(scratch / "dcp", sync_files=True)
        )

    def peer_restore():
        dcp.load(state := get_model_state_dict(model), checkpoint_id=scratch / "dcp")
        set_model_state_dict(model, state)

    def clear():
        for folder in (scratch / "dcp", *run.path.glob("saves/*-step-*")) if rank == 0 else ():
            shutil.rmtree(folder, ignore_errors=True)
        os.sync()
        dist.barrier()

    saves = [on_both(partial(run.save, 1, model=model)), on_both(peer_save)]
    seconds = race(*saves, rounds=3, steady=True, before=clear)
    saves[0]()
    seconds += race(on_both(partial(run.restore, model=model)), on_both(peer_restore), rounds=5, steady=True)
    clear()
    return seconds


def layers() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(MIB // 4)))


def lora(scratch: Path) -> Iterator[Row]:
    """Two of every seven matrices have an adapter, as with PEFT's default for Llama."""
    base = layers().requires_grad_(False)
    adapters = torch.nn.ParameterList(torch.rand(8, 1024) for _ in range(4 * len(base) // 7))
    model, optimizer = torch.nn.ModuleList([base, adapters]), torch.optim.AdamW(adapters.parameters())
    run, steps = Run.start(scratch / "lora", keep_last=1), itertools.count(1)

    def train():
        sum(adapter.sum() for adapter in adapters).backward()
        optimizer.step()
        shutil.rmtree(scratch / "full", ignore_errors=True)
        os.sync()

    def save(to):
        to.save(next(steps), model=model, optimizer=optimizer)

    train()
    save(run)
    later, full = race(lambda: save(run), lambda: save(Run.start(scratch / "full")), rounds=5, before=train)
    yield Row(f"a later save of a LoRA job on a {SIZE} base", later, "s", "its first save", full, None, 5)
    stored = sum(path.stat().st_size for path in run.path.rglob("*") if path.is_file())
    yield Row("the room that this run takes", stored, "bytes", floor=MIB << 20)


def serve_slowly(endpoint, pipe):
    with Proxy(endpoint, 0.02) as proxy:
        pipe.send(proxy.url)
        pipe.recv()


def bucket(scratch: Path) -> Iterator[Row]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    model, numbers, (pipe, its_pipe) = layers(), itertools.count(), multiprocessing.Pipe()
    (scratch / "minio").mkdir()
    with S3Server(scratch / "minio") as server:
        multiprocessing.Process(target=serve_slowly, args=(server.url, its_pipe), daemon=True).start()
        options, top = s3_options(pipe.recv()), f"s3://{new_bucket(server.url)}"
        run, direct = (
            Run.start(f"{top}/run", storage_options=options),
            Location.of(top, s3_options(server.url)),
        )

        def clear():
            for name in (run.steps and (direct / "run/saves").folders()) or ():
                (direct / "run/saves" / name).remove_tree()
            (direct / "dcp").remove_tree()
            os.sync()

        def save():
            run.save(next(numbers), model=model)

        def peer_save():
            writer = FsspecWriter(f"{top}/dcp", sync_files=False, **options, use_listings_cache=False)
            dcp.save(model.state_dict(), storage_writer=writer)

        def peer_restore():
            dcp.load(model.state_dict(), storage_reader=FsspecReader(f"{top}/dcp", **options))

        ours, theirs = race(save, peer_save, rounds=2, before=clear)
        save()
        back, their_back = race(lambda: run.restore(model=model), peer_restore, rounds=2)
        run.close()
        pipe.send(None)
    peer, work = "DCP over fsspec", f"{SIZE} in a bucket with 20 ms of delay"
    yield Row(f"save and restore {work}", ours + back, "s", peer, theirs + their_back, None, 2)
    yield Row("of that, the save", ours, "s", peer, theirs)
    yield Row("of that, the restore, checksums checked", back, "s", peer, their_back)


def copy_first_save(run: Path, count: int) -> None:
    """As if the job had gone on to `count` saves, which would take minutes."""
    first = run / "saves/000001-step-1"
    manifest = json.loads((first / "manifest.json").read_text())
    with open(run / "metrics.jsonl", "a") as metrics:
        for step in range(2, count + 1):
            (folder := run / f"saves/{step:06d}-step-{step}").mkdir()
            for name in manifest["files"]:
                os.link(first / name, folder / name)
            manifest |= {"step": step, "crc32": ""}
            (folder / "manifest.json").write_text(json.dumps(manifest | {"crc32": json_checksum(manifest)}))
            metrics.write(f'{{"split":"validation","step":{step},"metrics":{{"loss":{1 / step}}}}}\n')
            metrics.write(f'{{"saved":{step},"step":{step}}}\n')
    os.sync()


def many_saves(scratch: Path) -> Iterator[Row]:
    def keeping(count, **options):
        run, steps = Run.create(scratch / "many", keep_last=count, **options), itertools.count(count + 1)
        run.save(1, state={"step": 1})
        run.close()
        copy_first_save(run.path, count)
        (run := Run.start(run.path)).resume(state={})

        def save():
            run.log("validation", step := next(steps), loss=1 / step)
            run.save(step, state={"step": step})

        return save

    for label, options in [("", {}), (" and `keep_best`", {"keep_best": "loss"})]:
        ours, floor = race(keeping(10_000, **options), keeping(100, **options), rounds=31)
        yield Row(
            f"a save with 10,000 kept saves{label}; the floor has 100", ours, floor=floor, at_most=2 * floor
        )


def many_ranks(scratch: Path) -> Iterator[Row]:
    """What each rank does with the others' messages. The ranks themselves are not started."""

    def planning(count):
        values, group, messages = np.zeros((1, 4), np.float32), tuple(range(count)), []
        for rank in group:
            state = {
                f"layer{index}": Shards(
                    (count, 4), dtype_of(values), [Part((rank, 0), values)], tuple(range(count)), False
                )
                for index in range(100)
            }
            messages.append(
                pickle.dumps({"model": offer("model", pack(state, "model"), set(), set(), compare=True)})
            )
        return lambda: share_out(make_plan(list(map(pickle.loads, messages)))["model"].pieces, count)

    ours, floor = race(planning(1000), planning(100), rounds=1)
    yield Row(
        "plan a save of 100 tensors on 1,000 ranks; the floor is on 100",
        ours,
        floor=floor,
        at_most=15 * floor,
    )
