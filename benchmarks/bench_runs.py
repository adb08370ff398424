"""Saving and restoring 1 GiB, logging, and listing 1,000 runs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Row, race
from loadstone import Run


def rows(scratch: Path) -> Iterator[Row]:
    yield from saving(scratch)
    yield logging(scratch)
    yield listing(scratch)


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


def logging(scratch: Path) -> Row:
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
    return Row("log three metrics", mine, "s", "append json.dumps to a file", theirs, least, at_most=50e-6)


def listing(scratch: Path) -> Row:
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
    return Row("`runs list` of 1,000 runs with 2,000 rows each, whole process", ours, floor=floor, at_most=2)
