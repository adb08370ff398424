"""A project that pickles its runs, written under one package name and read under another."""

from tests.support import run_python

CLASSES = """
import torch
from torch import nn

class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)

class Settings(Holder): pass
class Labels(Holder): pass
class Scale(Holder): pass
class Tracker(Holder): pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_size = 4
        self.lstm, self.fc = nn.LSTM(1, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][-1])
"""

WRITE = """
import importlib, math, pathlib, pickle
import numpy as np, torch
project = importlib.import_module("old-lab")
torch.manual_seed(0)
labels = project.Labels(class_labels=["foam", "glass"])
batch = lambda *predicted: (np.array([0, 1]), np.array(predicted))
parts = {
    "model": project.Net(),
    "settings": project.Settings(
        hidden_size=4, clip=math.inf, weights={0: 1.0, 1: np.float32(2.5)}, labels=labels,
        transforms=(project.Scale(mean=np.array([0.5, 0.25])),),
    ),
    "tracker_training": project.Tracker(
        labels=labels, epochs=[1, 2], accuracies=[50.0, 75.0], loss=[math.nan, torch.tensor(0.5)],
        learning_rate=[0.1, 0.05], predictions=[[batch(0, 0)], [batch(0, 1), batch(1, 1)], []],
    ),
    "tracker_validation": project.Tracker(
        labels=labels, epochs=[1], accuracies=[50.0], loss=[], learning_rate=[], predictions=[[batch(1, 1)]]
    ),
}
folder = pathlib.Path("models/lstm_000")
folder.mkdir(parents=True)
for name, part in parts.items():
    (folder / f"{name}.pkl").write_bytes(pickle.dumps(part))
print(parts["model"](torch.ones(5, 1)).tolist())
"""


def write_project(root):
    """Leave models/lstm_000 and the renamed package `lab` in `root`. Returns the model's output as text."""
    (root / "old-lab.py").write_text(CLASSES)
    result = run_python("-B", "-c", WRITE, cwd=root)
    assert result.returncode == 0, result.stderr
    (root / "old-lab.py").rename(root / "lab.py")
    return result.stdout.strip()
