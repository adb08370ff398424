"""What the samples of release ea940c6 were made from. The models and pictures are those of e63167a."""

import json
from pathlib import Path

import torch
from torch import nn

from loadstone import ChatDataset, Loader, PreparedDataset, Run
from loadstone.chat.data import GroupedDataset, PackedDataset, mix
from tests.released import cases

SAMPLES = Path(__file__).parent / "ea940c6"
FAMILY = "qwen2-vl"
PAIRS = [
    {"images": [f"{number}.png"], "prompt": "What is it?", "chosen": f"Van {number}.", "rejected": "A bird."}
    for number in range(4)
]
LABELLED = [{"prompt": f"Is it {n}?", "completion": "Yes.", "label": n % 2 == 0, "id": n} for n in range(4)]

# By the folder's name: its rows, and the options of `prepare`.
PREPARED = {
    "pixels": ("videos.jsonl", {"shard_rows": 4}),
    "source": ("videos.jsonl", {"store": "source"}),
    "prompt": ("images.jsonl", {"task": "prompt"}),
    "preference": ("pairs.jsonl", {"task": "preference"}),
    "preference-source": ("pairs.jsonl", {"task": "preference", "store": "source"}),
    "labelled": ("labelled.jsonl", {"task": "preference", "keep": ["id"]}),
}


def recorded(name):
    return json.loads((SAMPLES / f"{name}.json").read_bytes())


def copy_chats(folder):
    cases.copy_chats(folder)
    for name, rows in {"pairs": PAIRS, "labelled": LABELLED}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def prepared(name):
    return PreparedDataset(SAMPLES / "prepared" / name, cases.processor_of(FAMILY))


def digest(sample):
    """The sides of a pair are samples of their own."""
    return cases.digest(
        {key: digest(part) if isinstance(part, dict) else part for key, part in sample.items()}
    )


def loaders():
    """A new loader over each kind of dataset. The working directory is that of `copy_chats`."""
    datasets = {name: prepared(name) for name in PREPARED}
    pixels, processor = datasets["pixels"], cases.processor_of(FAMILY)
    datasets |= {
        "pairs": ChatDataset("pairs.jsonl", processor, task="preference"),
        "prompts": ChatDataset("images.jsonl", processor, task="prompt"),
        "selected": pixels.select([7, 5, 3, 1, 0]),
        "mixed": mix([pixels, datasets["source"]], weights=[2, 1], seed=1),
        "grouped": GroupedDataset(pixels, group_size=2),
        "packed": PackedDataset(datasets["source"], max_length=128),
    }
    return {
        kind: Loader(dataset, batch_size=1 if kind == "packed" else 2, shuffle=True, seed=7)
        for kind, dataset in datasets.items()
    }


class Regression(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, x):
        return {"loss": (super().forward(x) - x[:, :1]).square().mean()}


POINTS = [{"x": torch.tensor([row / 8, row % 3])} for row in range(12)]


def weights_of(model):
    return {key: tensor.tolist() for key, tensor in model.state_dict().items()}


def train_with_transformers(run, scratch, stop_at=None):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from loadstone.interop.trainers import attach

    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == stop_at:
                raise KeyboardInterrupt

    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1}
    arguments = TrainingArguments(scratch, use_cpu=True, report_to=[], disable_tqdm=True, **options)
    trainer = Trainer(Regression(), arguments, train_dataset=POINTS, callbacks=[Stop()])
    attach(trainer, Run.start(run))
    trainer.train()
    return trainer.model


def train_with_lightning(run, epochs):
    import lightning

    from loadstone.interop.trainers import attach

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regression()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

        def on_train_batch_start(self, *_):
            if self.current_epoch == epochs:
                raise InterruptedError

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer, module = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet), Module()
    attach(trainer, Run.start(run))
    trainer.fit(module, torch.utils.data.DataLoader(POINTS, 4))
    return module
