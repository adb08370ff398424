"""A transform draws anew in each epoch and a stream takes a new order, whoever runs the loop."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from transformers import Trainer

from loadstone import ChatDataset, ChatStream, Loader
from loadstone.chat.data import PackedDataset
from tests.interop.trainers.chats import llama, write_shards
from tests.interop.trainers.jobs import ONLY_OUR_WARNINGS, QUIET, arguments

pytestmark = ONLY_OUR_WARNINGS
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def longer(chat, rng):
    chat["messages"][0]["content"] += "!" * rng.integers(30)
    return chat


def ids_of(samples):
    flat = (each for sample in samples for each in (sample if isinstance(sample, list) else [sample]))
    return [tuple(each["input_ids"].tolist()) for each in flat]


@pytest.fixture
def opened(tmp_path, proc):
    shards = write_shards(tmp_path / "shards", 12)
    return lambda kind=ChatDataset: kind(shards, proc, transform=longer)


@pytest.fixture
def epochs(opened):
    """The samples of each epoch, as a `Loader` gives them."""
    loader = Loader(opened(), batch_size=12, collate=ids_of)
    found = [sorted(*loader) for _ in range(3)]
    assert found[0] != found[1] != found[2]
    return found


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", ["dataset", "subset", "packed", "stream"])
def test_each_pass_of_a_dataloader_is_an_epoch(opened, epochs, kind, workers):
    data = opened(ChatStream if kind == "stream" else ChatDataset)
    if kind in ("subset", "packed"):
        data = Subset(data, range(12)) if kind == "subset" else PackedDataset(data, max_length=300)
    loader = DataLoader(data, 2, collate_fn=ids_of, **WORKERS[workers])
    assert [sorted(ids for batch in loader for ids in batch) for _ in range(3)] == epochs


def test_an_epoch_that_is_set_stays(opened, epochs):
    (dataset := opened()).set_epoch(2)
    loader = DataLoader(dataset, 12, collate_fn=ids_of)
    assert sorted(*loader) == sorted(*loader) == epochs[2]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", [ChatDataset, ChatStream])
def test_lightning_without_a_run(tmp_path, opened, epochs, kind, workers):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            seen[self.current_epoch] += map(tuple, batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])

    seen, checkpoint = [[], [], []], tmp_path / "last.ckpt"
    for count, start in ((1, None), (3, checkpoint)):
        trainer = pl.Trainer(accelerator="cpu", max_epochs=count, enable_model_summary=False, **QUIET)
        trainer.fit(
            Module(), DataLoader(opened(kind), 3, collate_fn=ids_of, **WORKERS[workers]), ckpt_path=start
        )
        trainer.save_checkpoint(checkpoint)
    assert list(map(sorted, seen)) == epochs


@pytest.mark.parametrize("kind", ["view", "subset"])
def test_the_trainer_without_a_run(tmp_path, opened, epochs, proc, kind):
    """The Trainer cannot tell a Subset the epoch, as on several ranks it tells no dataset."""

    class Recording(Trainer):
        def training_step(self, model, inputs, *others):
            rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
            seen[self.state.global_step // 4] += [tuple(ids[mask].tolist()) for ids, mask in rows]
            return super().training_step(model, inputs, *others)

    seen = [[], [], []]
    for steps, start in ((5, None), (12, True)):
        dataset = opened()
        options = {"max_steps": steps, "gradient_accumulation_steps": 1, "eval_strategy": "steps"}
        Recording(
            llama(),
            arguments(tmp_path / "out", eval_steps=1, save_steps=5, **options),
            proc.collator(),
            dataset if kind == "view" else Subset(dataset, range(12)),
            dataset.select([0]),
        ).train(start)
    assert list(map(sorted, seen)) == epochs


def test_packed_rows_are_as_many_in_every_epoch(proc):
    rows = [{"question": f"{at}?", "answer": "So."} for at in range(300)]
    packed = PackedDataset(ChatDataset(rows, proc, transform=longer), max_length=200)
    counts = {len(packed.in_epoch(epoch)) for epoch in range(4)}
    assert len(counts) > 1 and max(counts) <= len(packed) < 1.35 * min(counts)
    for epoch in range(4):
        packed.set_epoch(epoch)
        members = [packed.indices(row) for row in range(len(packed))]
        assert sorted(np.concatenate(members)) == list(range(300)) and all(members)
        assert max(packed.dataset.lengths[row].sum() for row in members) <= 200
