"""`transform=`, and the random transforms of `datasets`."""

import random
from itertools import islice

import datasets
import pytest
import torch
from PIL import Image, ImageDraw

from loadstone import ChatDataset, ChatStream, Loader, PreparedDataset
from loadstone.chat.data import PackedDataset, prepare
from loadstone.errors import MismatchError, UsageError
from loadstone.loading import Sampler
from loadstone.media import read_image
from tests.chat.data.shards import picture, text_row, write_shards
from tests.chat.data.support import assert_same, write_image


def vary(chat, rng):
    chat["messages"][-1]["content"] += "!" * rng.integers(40)
    return chat


def resize(chat, rng):
    part, side = chat["messages"][0]["content"][0], int(rng.choice([56, 112, 224]))
    part["image"] = Image.fromarray(read_image(part["image"])).resize((side, side))
    return chat


def lengths(batches):
    return {
        int(n): int(mask.sum()) for b in batches for n, mask in zip(b["id"], b["attention_mask"], strict=True)
    }


def test_the_draws_follow_seed_epoch_and_row_alone(tmp_path, processor):
    options = {"keep": ["id"], "transform": vary}
    dataset = ChatDataset(write_shards(tmp_path, [7, 5]), processor, **options)
    loader = Loader(dataset, batch_size=5, seed=2)
    epochs = [lengths(loader), lengths(loader)]
    assert epochs[0] != epochs[1] != lengths(Loader(dataset.in_epoch(1), batch_size=5, seed=3))
    sampler, collate = Sampler(dataset, shuffle=True, seed=2), processor.collator(keep=["id"])
    for other in (
        Loader(ChatStream(tmp_path, processor, **options), batch_size=3, seed=2, shuffle=True, threads=2),
        Loader(dataset.select(range(11, -1, -1)), batch_size=2, seed=2, shuffle=True),
        torch.utils.data.DataLoader(
            dataset, 2, sampler=sampler, collate_fn=collate, num_workers=2, persistent_workers=True
        ),
    ):
        assert [lengths(other), lengths(other)] == epochs


@pytest.mark.parametrize("kind", ["dataset", "stream", "prepared"])
def test_packed_rows_fit_and_resume(processor, tmp_path, kind):
    rows = [text_row(n) | {"image": picture(n)} for n in range(16)]
    prepare(rows, processor, tmp_path, store="source", workers=1)

    def loader_of():
        if kind == "stream":
            packed = ChatStream(rows, processor, transform=resize).pack(200)
        else:
            opened = ChatDataset if kind == "dataset" else PreparedDataset
            source = opened(rows if kind == "dataset" else tmp_path, processor, transform=resize)
            packed = PackedDataset(source, max_length=200)
        return Loader(packed, batch_size=1, shuffle=True)

    loader, stopped, resumed = loader_of(), loader_of(), loader_of()
    first, second = list(loader), list(loader)
    assert max(batch["input_ids"].size for batch in first + second) <= 200
    assert sum(batch["input_ids"].size for batch in first) != sum(batch["input_ids"].size for batch in second)
    stopped.set_epoch(1)
    list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    for batch, expected in zip(resumed, second[2:], strict=True):
        assert_same(batch, expected)


def test_the_callers_rows_stay_as_they_are(processor):
    def draw(chat, rng):
        ImageDraw.Draw(chat["messages"][0]["content"][0]["image"]).point((0, 0), "red")
        return chat

    image = Image.new("RGB", (56, 56))
    assert (
        ChatDataset([text_row(0) | {"image": image}], processor, transform=draw)[0]["pixel_values"].max() > 1
    )
    assert image.getbbox() is None
    with pytest.raises(UsageError, match="The transform returned None"):
        ChatDataset([text_row(0)], processor, transform=lambda chat, rng: None)[0]


def test_a_random_transform_of_datasets_resumes_and_never_overfills(processor):
    def at_random(batch):
        side = random.choice([56, 112, 224])
        return batch | {"image": [image.resize((side, side)) for image in batch["image"]]}

    rows = datasets.Dataset.from_list([text_row(n) | {"image": {"bytes": picture(n)}} for n in range(30)])
    rows = rows.cast_column("image", datasets.Image()).with_transform(at_random)
    random.seed(0)
    dataset = ChatDataset(rows, processor)
    assert dataset.fingerprint == ChatDataset(rows, processor).fingerprint
    with pytest.raises(MismatchError, match="transform="):
        list(PackedDataset(dataset, max_length=200))
    with pytest.raises(UsageError, match="transform="):
        dataset.split(0.5)


def test_a_picture_that_is_replaced_never_overfills_a_row(processor, tmp_path):
    path = write_image(tmp_path / "a.png", (56, 56))
    packed = PackedDataset(ChatDataset([text_row(0) | {"image": str(path)}], processor), max_length=64)
    write_image(path, (512, 512))
    with pytest.raises(MismatchError, match=r"Row 0 has \d+ tokens, and had"):
        next(iter(Loader(packed, batch_size=1)))


def test_spawned_workers_count_the_passes_of_a_dataloader(tmp_path, processor):
    dataset = ChatDataset(write_shards(tmp_path, [4]), processor, keep=["id"], transform=vary)
    options = {"collate_fn": processor.collator(keep=["id"]), "multiprocessing_context": "spawn"}
    theirs, ours = (
        torch.utils.data.DataLoader(dataset, 2, num_workers=1, **options),
        Loader(dataset, batch_size=4),
    )
    assert [lengths(theirs), lengths(theirs)] == [lengths(ours), lengths(ours)]
