"""Writes example.ckpt: a training checkpoint that torch.load refuses, and whose classes exist nowhere."""

import argparse
import sys
import types
from pathlib import Path, PurePosixPath

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(4)])
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


def main():
    # Save the class under a package that nobody has.
    Classifier.__module__ = "lost_project"
    sys.modules["lost_project"] = types.SimpleNamespace(Classifier=Classifier)
    torch.manual_seed(0)
    model = Classifier()
    probe = torch.linspace(-1, 1, 8)
    checkpoint = {
        "model": model,
        "args": argparse.Namespace(lr=0.003, width=8, data=PurePosixPath("data/train")),
        "epoch": 12,
        "probe_output": model(probe).tolist(),
    }
    torch.save(checkpoint, Path(__file__).with_name("example.ckpt"))


if __name__ == "__main__":
    main()
