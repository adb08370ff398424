"""A tiny random model of each family's real class takes the batches, padded and packed."""

import pytest
import torch

from loadstone.errors import UsageError
from tests.chat.families.conversations import each_row, exchanges, questions
from tests.chat.families.harness import (
    skip_if_transformers_is_too_old,
    small_processor,
    tiny_model,
    use_stand_in_flash_attention,
    use_stand_in_kernels,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*without an end-of-turn")


def batches_of(row, chats, **options):
    samples = [small_processor(row)(messages, **options) for messages in chats]
    return [samples] if row.mixes_media else [samples[:3], [samples[3], samples[1], samples[3]]]


def logits_of(row, batch):
    with torch.no_grad():
        return tiny_model(row)(**batch).logits


def assert_the_tower_learns(model):
    towers = [p for name, p in model.named_parameters() if "vis" in name and p.grad is not None]
    assert towers and all(parameter.grad.isfinite().all() for parameter in towers)


@each_row(variants=True)
def test_the_model_trains_and_generates(row):
    proc, model = small_processor(row), tiny_model(row)
    for samples in batches_of(row, exchanges(row), train=True):
        batch = proc.collate(samples, framework="torch")
        model.zero_grad()
        result = model(**batch)
        result.loss.backward()
        assert result.loss.isfinite() and model.get_input_embeddings().weight.grad.abs().sum() > 0
        if row.takes:
            assert_the_tower_learns(model)
        real = batch["attention_mask"].bool()
        placed = logits_of(row, proc.collate(samples, framework="torch", positions=True))
        assert torch.allclose(placed[real], result.logits[real], atol=1e-4)
    options = {
        "max_new_tokens": 2,
        "min_new_tokens": 2,
        "do_sample": False,
        "pad_token_id": proc.pad_token_id,
    }
    for samples in batches_of(row, questions(row)):
        prompts = proc.collate(samples, framework="torch")
        assert model.generate(**prompts, **options).shape == (len(samples), prompts["input_ids"].shape[1] + 2)


@each_row(lambda row: row.packs, variants=True)
def test_packed_logits_equal_unpacked_ones(row, monkeypatch):
    skip_if_transformers_is_too_old(small_processor(row))
    for samples in batches_of(row, exchanges(row), train=True):
        assert_packing_is_invisible(row, samples, monkeypatch)


def assert_packing_is_invisible(row, samples, monkeypatch):
    proc = small_processor(row)
    alone = torch.cat([logits_of(row, proc.collate([sample], framework="torch")) for sample in samples], 1)
    packed = proc.pack(samples, framework="torch")
    if row.packs == "kernels":
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            logits_of(row, packed)
        use_stand_in_kernels(tiny_model(row), monkeypatch)
        bare = {key: value for key, value in packed.items() if not key.startswith(("cu_seq", "seq_idx"))}
    else:
        bare = packed | {"attention_mask": torch.ones_like(packed["input_ids"])}
    assert (logits_of(row, packed) - alone).abs().max() < 1e-3
    assert (logits_of(row, bare) - alone).abs().max() > 1e-2  # so a leak would show
    padded, length = proc.pack(samples, framework="torch", pad_to_multiple_of=64), alone.shape[1]
    assert padded["input_ids"].shape[1] % 64 == 0 and (padded["labels"][0, length:] == -100).all()
    if row.packs != "kernels":  # which take only one row
        rows = logits_of(row, proc._pack_rows([samples[:2], samples[2:]], "torch", 8, False))
        first = sum(len(sample["input_ids"]) for sample in samples[:2])
        assert (torch.cat([rows[0, :first], rows[1, : length - first]]) - alone[0]).abs().max() < 1e-3
    with monkeypatch.context() as patches:
        use_stand_in_flash_attention(tiny_model(row), patches)
        assert (logits_of(row, padded)[:, :length] - alone).abs().max() < 1e-3


@each_row(lambda row: not row.packs, variants=True)
def test_packing_is_refused(row):
    with pytest.raises(UsageError, match="cannot be packed"):
        small_processor(row).pack(batches_of(row, questions(row))[0])


@each_row(lambda row: row.takes)
@pytest.mark.parametrize("join", ["collate", "pack"])
def test_a_dummy_image_runs_the_tower_and_changes_no_loss(row, join, monkeypatch):
    proc, model = small_processor(row), tiny_model(row)
    join = getattr(proc, join if row.packs else "collate")
    if join == proc.pack:
        use_stand_in_kernels(model, monkeypatch)
    samples = [proc(exchanges(row)[1], train=True)] * 2
    model.zero_grad()
    loss = model(**join(samples, framework="torch", dummy_image=True)).loss
    loss.backward()
    assert_the_tower_learns(model)
    assert loss.item() == pytest.approx(model(**join(samples, framework="torch")).loss.item(), abs=1e-4)
