"""Every command that takes an input of any size, on that input and on one ten times as large.

Each is a whole process, run once, so the start of Python is in both figures.
"""

import json
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import loadstone
from benchmarks.harness import figure

HEADER = ["command", "input at 1x", "time", "at 10x", "growth", "peak memory", "at 10x", "growth"]

CHAT_OPTIONS = "--model HuggingFaceTB/SmolVLM-256M-Instruct --set split_images=false --workers 1"
COMMANDS = {
    "2,000 tensors, 66 MB": [
        "inspect a.pt --stats",
        "scan a.pt",
        "convert a.pt a.safetensors",
        "diff a.pt a.safetensors",
        "average a.pt a.safetensors -o mean.safetensors",
    ],
    "2,000 LoRA layers": ["convert adapter merged.safetensors --base a.pt"],
    "a run of 100 saves": ["runs show saved/run --verify"],
    "100 files of rows": [f"check files {CHAT_OPTIONS}"],
    "20 rows of 200 turns": [f"check turns.jsonl {CHAT_OPTIONS}"],
    "50 runs of 100 rows": ["runs list runs", "runs report runs", "runs export runs --tensorboard events"],
    "a run of 20,000 rows": ["runs show long/run"],
    "20 pickled runs": ["runs import pickled"],
    "6,000 images": ["datasets show images.idx --labels labels.idx"],
    "2,000 rows with an image": [f"check rows.jsonl --html page.html {CHAT_OPTIONS}"],
    "100 rows with an image": [f"prepare few.jsonl -o shards {CHAT_OPTIONS}"],
}
MEASURED = """
import atexit, runpy, sys
peak = lambda: open('/proc/self/status').read().split('VmHWM:')[1].split()[0]
atexit.register(lambda: print(peak(), file=sys.stderr))
runpy.run_module('loadstone', run_name='__main__')
"""


def write_run(folder: Path, name: str, steps: int) -> None:
    run = loadstone.Run.create(folder, name=name, settings={"name": name})
    for step in range(steps):
        run.log("train", step, loss=1 / (step + 1))
    run.close()


def write_text_rows(folder: Path, scale: int) -> None:
    def row(number: int, exchanges: int) -> str:
        turns = [
            {"role": role, "content": f"Turn {at} of row {number}."}
            for at, role in enumerate(["user", "assistant"] * exchanges)
        ]
        return json.dumps({"messages": turns}) + "\n"

    (folder / "files").mkdir()
    for number in range(100 * scale):
        rows = (row(10 * number + at, 1) for at in range(10))
        (folder / "files" / f"{number:05}.jsonl").write_text("".join(rows))
    (folder / "turns.jsonl").write_text("".join(row(number, 100 * scale) for number in range(20)))


def write_inputs(folder: Path, scale: int) -> None:
    folder.mkdir()
    write_text_rows(folder, scale)
    saved = loadstone.Run.create(folder / "saved", name="run", keep_last=None)
    for step in range(100 * scale):
        saved.save(step, weights={"weight": np.full(64, step)})
    saved.close()
    torch.save({f"layers.{at}.weight": torch.rand(64, 128) for at in range(2000 * scale)}, folder / "a.pt")
    (folder / "adapter").mkdir()
    shapes = {"lora_A": (4, 128), "lora_B": (64, 4)}
    lora = {f"layers.{at}.{n}.weight": torch.rand(shapes[n]) for at in range(2000 * scale) for n in shapes}
    save_file(lora, folder / "adapter" / "adapter_model.safetensors")
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    for number in range(50 * scale):
        write_run(folder / "runs", str(number), 100)
    write_run(folder / "long", "run", 20_000 * scale)
    for number in range(20 * scale):
        (pickled := folder / "pickled" / str(number)).mkdir(parents=True)
        tracker = SimpleNamespace(epochs=list(range(50)), loss=[0.5] * 50, accuracies=[50.0] * 50)
        parts = {"tracker_training": tracker, "tracker_validation": tracker, "settings": {"number": number}}
        for name, part in (parts | {"model": {"weight": np.ones((8, 8))}}).items():
            (pickled / f"{name}.pkl").write_bytes(pickle.dumps(part))
    loadstone.write_idx(folder / "images.idx", np.zeros((6000 * scale, 28, 28), np.uint8))
    loadstone.write_idx(folder / "labels.idx", (np.arange(6000 * scale) % 10).astype(np.uint8))
    Image.effect_noise((320, 240), 40).save(folder / "a.jpg")
    rows = [
        json.dumps({"image": "a.jpg", "question": f"What is {at}?", "answer": "Noise."})
        for at in range(2000 * scale)
    ]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "few.jsonl").write_text("\n".join(rows[: 100 * scale]))


def measure(command: str, folder: Path) -> tuple[float, int]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *command.split()], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{command}: {done.stdout[-500:]}{done.stderr}")
    return time.perf_counter() - start, int(done.stderr.split()[-1]) * 1024


def rows(scratch: Path) -> Iterator[list[str]]:
    for scale in (1, 10):
        write_inputs(scratch / str(scale), scale)
    for given, commands in COMMANDS.items():
        for command in commands:
            small, large = (measure(command, scratch / str(scale)) for scale in (1, 10))
            words = command.split()
            cells = [f"`{' '.join(words[: 2 if words[0] in ('runs', 'datasets') else 1])}`", given]
            for before, after, unit in zip(small, large, ("s", "bytes"), strict=True):
                cells += [figure(before, unit), figure(after, unit), f"{after / before:.1f}x"]
            yield cells
