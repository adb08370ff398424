"""Rescue a checkpoint whose classes are gone: convert it, and load it into a fresh model."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import loadstone

SOURCE = Path(__file__).with_name("example.ckpt")  # it names lost_project.Classifier

with loadstone.open(SOURCE) as checkpoint:
    saved = checkpoint.metadata()
print("Settings:", saved["args"])

with tempfile.TemporaryDirectory() as folder:
    result = loadstone.convert(SOURCE, Path(folder, "model.safetensors"))
    print(f"Converted {result.tensors} tensors from {result.selected!r}")

    # `loadstone inspect` shows the layers, which is enough to write the model again.
    width = saved["args"]["width"]
    model = nn.Sequential()
    model.blocks = nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(4)])
    model.head = nn.Linear(width, 3)
    model.load_state_dict(load_file(result.files[0]))

torch.testing.assert_close(model(torch.linspace(-1, 1, width)), torch.tensor(saved["probe_output"]))
print("The fresh model gives the output that the lost one gave.")
