"""Packing is offered only where something keeps the samples apart."""

import json
import sys

import pytest
import torch
import transformers

from loadstone import ChatDataset, Loader, Processor
from loadstone.chat.data import PackedDataset
from loadstone.chat.families.packing import LANGUAGE_MODELS
from loadstone.errors import UsageError
from tests.chat import folders
from tests.chat.families.generated import Generated
from tests.chat.families.harness import (
    TEXT_MODEL,
    all_rows,
    skip_if_transformers_is_too_old,
    use_stand_in_flash_attention,
    use_stand_in_kernels,
)
from tests.chat.families.rows.kimi_k25 import LATENT_ATTENTION
from tests.chat.families.rows.qwen import EXPERTS, LINEAR_LAYERS
from tests.chat.support import assistant, user

CHATS = [[user("Why is it there?" * count), assistant("It is parked.")] for count in (2, 1, 3)]
_LINEAR = {key: value for key, value in LINEAR_LAYERS.items() if key != "rope_parameters"}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_ROUTED = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 1}
TINY = {
    **{kind: {"num_local_experts": 2, "num_experts_per_tok": 1} for kind in ("mixtral", "gpt_oss")},
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), EXPERTS),
    "glm4_moe": _ROUTED,
    "gemma4_text": {
        "vocab_size_per_layer_input": 300,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 16,
    },
    "deepseek_v3": LATENT_ATTENTION,
    "qwen3_5_text": LINEAR_LAYERS,
    "qwen3_5_moe_text": LINEAR_LAYERS | EXPERTS,
    "qwen3_next": _LINEAR | EXPERTS,
    "lfm2": _CONVOLUTION,
    "lfm2_moe": _CONVOLUTION,
}


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_each_listed_language_model_keeps_packed_samples_apart(kind, tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(kind, **TEXT_MODEL | {"vocab_size": 300} | TINY.get(kind, {}))
    folder = folders.write(Generated(kind).write(tmp_path), config=json.loads(config.to_json_string()))
    proc = Processor.from_pretrained(folder)
    assert proc.family == "text"
    skip_if_transformers_is_too_old(proc)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    samples = [proc(chat, train=True) for chat in CHATS]
    alone = torch.cat([model(**proc.collate([sample], framework="torch")).logits for sample in samples], 1)
    packed = proc.pack(samples, framework="torch")
    if LANGUAGE_MODELS[kind].needs_kernels:
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            model(**packed)
        use_stand_in_kernels(model, monkeypatch)
    assert (model(**packed).logits - alone).abs().max() < 1e-3
    assert (model(input_ids=packed["input_ids"], use_cache=False).logits - alone).abs().max() > 1e-2
    if use_stand_in_flash_attention(model, monkeypatch):
        assert (model(**packed).logits - alone).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("config", "refused", "oldest"),
    [
        ({"model_type": "llama"}, "4.57.6", "5.20.2"),
        ({"model_type": "llama"}, "6.0.0.dev0", "5.20.2"),
        ({"model_type": "lfm2"}, "5.5.4", "5.25"),
        ({"model_type": "ministral3"}, "5.20.2", "5.24"),
        ({"model_type": "gpt_oss"}, "5.27.0", "5.27.1"),
        ({"model_type": "gemma3"}, "5.20.2", "5.24"),
        (
            {"model_type": "gemma4"},
            "5.23.0",
            "5.24",
        ),
        ({"model_type": "llava", "text_config": {"model_type": "gpt_oss"}}, "5.20.2", "5.27.1"),
    ],
)
def test_packing_is_refused_under_a_transformers_that_leaks(config, refused, oldest, tmp_path, monkeypatch):
    kind = config["model_type"]
    generated = next((row.generated for row in all_rows() if row.family == kind), None) or Generated(kind)
    folder = folders.write_llava(tmp_path) if kind == "llava" else generated.write(tmp_path)
    folders.edit(folder, "config", **config)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", refused)
    with pytest.raises(UsageError, match=f"transformers {refused[:5]}.*not known.*>={oldest},"):
        Processor.from_pretrained(folder).check_packable()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", oldest)
    assert Processor.from_pretrained(folder).packable


@pytest.mark.parametrize(
    ("config", "family", "reason"),
    [
        ({"model_type": "qwen3_5"}, "qwen3-vl", "borrowed for a model of the type 'qwen3_5'"),
        ({"model_type": "my_own_vl"}, "qwen2-vl", "borrowed for a model of the type 'my_own_vl'"),
        ({"model_type": "qwen3_5"}, "text", "of the type 'qwen3_5'"),
        ({"model_type": "qwen3_vl", "text_config": {"layer_types": ["mamba"]}}, None, "'mamba' layers"),
        ({"model_type": "qwen3_vl", "text_config": {"model_type": "bloom"}}, None, "of the type 'bloom'"),
        ({}, "qwen3-vl", "no config.json"),
    ],
)
def test_packing_is_refused_where_nothing_is_known_to_keep_samples_apart(config, family, reason, tmp_path):
    proc = Processor.from_pretrained(
        folders.write(folders.write_qwen(tmp_path), config=config), family=family
    )
    assert not proc.packable
    with pytest.raises(UsageError, match=f"cannot be packed: .*{reason}"):
        PackedDataset(dataset_of(proc, tmp_path), max_length=500)


def test_a_family_may_be_borrowed_for_a_model_with_the_same_positions(tmp_path):
    assert Processor.from_pretrained(folders.write_qwen(tmp_path, "qwen2_5_vl"), family="qwen2-vl").packable


def test_the_language_model_inside_decides_which_fields_a_row_needs(tmp_path):
    folder = folders.write_llava(tmp_path, folders.LLAVA_WITH_EOS)
    folders.edit(folder, "config", text_config={"model_type": "lfm2"})
    proc = Processor.from_pretrained(folder)
    packed = proc.pack(proc(chat) for chat in CHATS)
    lengths = [proc.plan(chat).length for chat in CHATS]
    assert packed["seq_idx"].tolist() == [[at for at, length in enumerate(lengths) for _ in range(length)]]
    assert (
        packed["cu_seq_lens_q"].tolist() == packed["cu_seq_lens_k"].tolist() == packed["boundaries"].tolist()
    )
    assert {packed[key].dtype.name for key in ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")} == {"int32"}


def test_a_packed_dataset_adds_the_dummy_image_on_every_way_to_a_batch(small, tmp_path):
    dataset = dataset_of(small, tmp_path)
    plain, packed = (PackedDataset(dataset, max_length=500, dummy_image=flag) for flag in (False, True))
    assert "pixel_values" not in plain.collator()([plain[0]])
    loaded = next(iter(Loader(packed, batch_size=1, framework="torch")))
    for batch in (loaded, packed.collator()([packed[0]]), plain.collator(dummy_image=True)([plain[0]])):
        assert batch["image_grid_thw"].tolist() == [[1, 4, 4]]
        assert batch["boundaries"].tolist()[-2:] == [sum(dataset.lengths), sum(dataset.lengths) + 6]
        assert batch["labels"][0, -6:].tolist() == [-100] * 6


def dataset_of(proc, folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in CHATS))
    return ChatDataset(folder / "rows.jsonl", proc)
