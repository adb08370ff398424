"""Saves of 1 GiB, long logs, and listing 1,000 runs.

PARTS=background,listing python -m benchmarks runs      runs only those parts
"""

import json
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Row, peak_memory, race
from loadstone import Run


def rows(scratch: Path) -> Iterator[Row]:
    parts = {part.__name__: part for part in (saving, background, logging, long_log, listing)}
    for name in os.environ.get("PARTS", ",".join(parts)).split(","):
        yield from parts[name](scratch)


def background(scratch: Path) -> Iterator[Row]:
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    weights = {f"layer{index}.weight": torch.rand(512, 1024) for index in range(512)}
    copies = [torch.zeros_like(tensor) for tensor in weights.values()]
    run, in_flight = Run.create(scratch / "background", keep_last=1, background=True), []

    def peer():
        in_flight.append(dcp.async_save(weights, checkpoint_id=scratch / "dcp"))

    def copy():
        for target, tensor in zip(copies, weights.values(), strict=True):
            target.copy_(tensor)

    def finish():
        run.wait()
        while in_flight:
            in_flight.pop().result()
        shutil.rmtree(scratch / "dcp", ignore_errors=True)
        torch._foreach_add_(list(weights.values()), 1)  # or nothing would be left to store

    def first():
        run.save(1, model=weights)

    ours, theirs, floor = race(first, peer, copy, rounds=5, before=finish)
    work = "time that a background save of 1 GiB blocks"
    yield Row(work, ours, "s", "DCP async_save", theirs, floor, 1, at_most=1.5 * floor)

    def without_memory():
        finish()
        run.close()

    ours, floor = race(
        first, lambda: [tensor.clone() for tensor in weights.values()], rounds=3, before=without_memory
    )
    yield Row("the same for a job's first save, into new memory", ours, floor=floor, at_most=1.5 * floor)
    finish()
    shutil.rmtree(run.path)


def long_log(scratch: Path) -> Iterator[Row]:
    def logged(count):
        run = Run.create(scratch / "long", keep_best="train/loss")
        with open(run.path / "metrics.jsonl", "w") as file:
            for step in range(1, count + 1):
                row = {"split": "train", "step": step, "metrics": {"loss": 1 / step, "lr": 0.001 / step}}
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
        steps = iter(range(count, 2 * count))
        run.save(next(steps), state={})

        def save():
            run.log("train", step := next(steps), loss=1.0, lr=0.001)
            run.save(step, state={"step": step})

        def resume():
            again = Run.open(run.path)
            again.log("train", again.resume(state={}), loss=1.0)

        return run, save, resume

    (run, *many), (_, *few) = logged(1_000_000), logged(10_000)
    for work, *pair in zip(
        ("`save` with `keep_best`", "`resume` and the first `log`"), many, few, strict=True
    ):
        ours, floor = race(*pair, rounds=31)
        yield Row(
            f"{work} after a million rows; the floor is after 10,000", ours, floor=floor, at_most=1.5 * floor
        )
    yield Row(
        "`history` of a million rows of two metrics",
        *race(lambda: run.history("train"), rounds=3),
        at_most=1.5,
    )
    memory = peak_memory(f"from loadstone import Run; Run.open({str(run.path)!r}).history('train')")
    yield Row("peak memory of a process that does that", memory, "bytes", at_most=200e6)


def saving(scratch: Path) -> Iterator[Row]:
    weights = {f"layer{index}.weight": torch.rand(512, 1024) for index in range(512)}
    run, peer_file, floor_file = Run.create(scratch / "save"), scratch / "peer.pt", scratch / "floor.bin"

    def bare():
        with open(floor_file, "wb", buffering=0) as file:
            for tensor in weights.values():
                start = file.tell()
                file.write(tensor.numpy())
                if hasattr(os, "posix_fadvise"):  # the disk starts at once, as it does for us
                    os.posix_fadvise(file.fileno(), start, tensor.nbytes, os.POSIX_FADV_DONTNEED)
            os.fsync(file.fileno())

    def peer():
        torch.save(weights, peer_file)  # by name, which is torch's faster way
        with open(peer_file, "rb+") as file:
            os.fsync(file.fileno())

    def clear():
        for path in (peer_file, floor_file):
            path.unlink(missing_ok=True)
        shutil.rmtree(run.path / "saves", ignore_errors=True)
        os.sync()

    ours, theirs, floor = race(lambda: run.save(1, model=weights), peer, bare, steady=True, before=clear)
    yield Row("save 1 GiB, checksummed and synced", ours, "s", "torch.save + fsync", theirs, floor, 1)

    floor_file.unlink()
    run.save(1, model=weights)
    peer()
    ours, theirs = race(lambda: run.state_dict(framework="torch"), lambda: torch.load(peer_file), steady=True)
    yield Row("read that save back, checksums checked", ours, "s", "torch.load", theirs)
    peer_file.unlink()
    shutil.rmtree(run.path)


def logging(scratch: Path) -> Iterator[Row]:
    run, count, loss = Run.create(scratch / "log"), 5000, torch.tensor(0.25, requires_grad=True)
    line = b'{"split":"train","step":1,"metrics":{"loss":0.25,"accuracy":0.9,"learning_rate":0.001}}\n'

    def ours():
        for step in range(count):
            run.log("train", step, loss=loss, accuracy=0.9, learning_rate=0.001)

    def peer():
        for step in range(count):
            row = {
                "split": "train",
                "step": step,
                "loss": loss.item(),
                "accuracy": 0.9,
                "learning_rate": 0.001,
            }
            with open(scratch / "peer.jsonl", "a") as file:
                file.write(json.dumps(row) + "\n")

    def floor():
        with open(scratch / "floor.jsonl", "ab", buffering=0) as file:
            for _ in range(count):
                file.write(line)

    mine, theirs, least = (seconds / count for seconds in race(ours, peer, floor))
    yield Row("log three metrics", mine, "s", "append json.dumps to a file", theirs, least, at_most=50e-6)


def listing(scratch: Path) -> Iterator[Row]:
    root = scratch / "many"
    first = Run.create(scratch / "first")
    labels = torch.arange(10_000) % 10
    for step in range(1, 2001):
        first.log("train", step, loss=1 / step, learning_rate=0.001)
        if step % 1000 == 0:
            first.log_predictions("validation", step, labels, labels)
    metrics = (first.path / "metrics.jsonl").read_bytes()
    for index in range(1000):
        settings = {"seed": index, "lr": 10 ** -(index % 5), **{f"option{n}": n for n in range(20)}}
        run = Run.create(root, settings=settings)
        (run.path / "metrics.jsonl").write_bytes(metrics)
        run.log_predictions("validation", 2001, labels, labels * (torch.arange(10_000) > index))
        run.save(2001, model={"weight": torch.zeros(8)})

    def command(*words):
        return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

    ours, floor = race(
        command("-m", "loadstone", "runs", "list", str(root)), command("-c", "import typer"), rounds=3
    )
    yield Row("`runs list` of 1,000 runs with 2,000 rows each, whole process", ours, floor=floor, at_most=2)
