"""Converting to a folder: its keys, the model's other files, and never a mix of two results."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save, save_file

import loadstone
from loadstone.checkpoints.convert import shard_writer
from loadstone.cli.options import key_renames_from
from loadstone.errors import FileError, FormatError, UsageError
from loadstone.io import commit
from tests.checkpoints.helpers import saved

ONE = np.ones(1, np.float32)
KEYS = ["enc._orig_mod.w", "enc.layers.1.w", "enc.layers.10.w", "dec.enc.gamma", "head.w"]


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def model_folder(path, value, count=4, **files):
    path.mkdir(exist_ok=True)
    save_file(
        {f"w{key}": np.full(256, value, np.float32) for key in range(count)}, path / "model.safetensors"
    )
    for name, content in {"config.json": {"value": value}, **files}.items():
        (path / name).write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "enc"}, KEYS[:3]),
        ({"include": ["enc.layers.1", "*.gamma"]}, [KEYS[1], KEYS[3]]),
        ({"include": ["enc.*"], "exclude": ["*.layers.1?.*"]}, KEYS[:2]),
        ({"include": KEYS[0], "strip_prefix": "_orig_mod."}, ["enc.w"]),
        ({"include": KEYS[0], "rename_keys": {"_orig_mod.": ""}}, ["enc.w"]),
        ({"include": "*layers*", "rename_keys": {"layers.1": "first"}}, ["enc.first.w", KEYS[2]]),
        ({"include": KEYS[3], "rename_keys": {"enc": "dec", "dec": "enc", "gamma": "w"}}, ["enc.dec.w"]),
        ({"include": KEYS[2:4], "rename_keys": {"^enc.": "e."}}, ["e.layers.10.w", KEYS[3]]),
        ({"include": "head", "rename_keys": {"^": "model"}}, ["model.head.w"]),
    ],
)
def test_keys(tmp_path, options, expected):
    result = loadstone.convert(
        saved(dict.fromkeys(KEYS, torch.ones(1))), tmp_path / "model.safetensors", **options
    )
    assert list(loadstone.load(tmp_path)) == expected
    assert list(result.left_out.values()) == ["excluded"] * (len(KEYS) - len(expected))
    assert bool(result.notes) == (KEYS[0] in expected)


def test_key_options_that_do_not_fit(tmp_path):
    source = save(dict.fromkeys(KEYS, ONE))
    for options, problem in (
        ({"include": ["head", "en"]}, "No key matches --include 'en'"),
        ({"exclude": "lm_head"}, "No key matches --exclude 'lm_head'"),
        ({"exclude": "*"}, "leaves no tensor"),
        ({"rename_keys": {"layer": "x"}}, "No key has 'layer'"),
        ({"rename_keys": {"10": "1"}}, "two tensors would be named 'enc.layers.1.w'"),
        ({"rename_keys": {"head.w": ""}}, "leaves nothing"),
        ({"rename_keys": ["a=b"]}, "must map"),
    ):
        with pytest.raises(UsageError, match=problem):
            loadstone.convert(source, tmp_path, **options)
    with pytest.raises(UsageError, match="two new ones"):
        key_renames_from(["0=5", "0=6"])
    scaled = saved({"fc.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "fc.weight_scale": torch.ones(1)})
    with pytest.raises(UsageError, match="scale of a quantized weight"):
        loadstone.convert(scaled, tmp_path, include="*.weight")
    assert not names_in(tmp_path)


def test_from_pretrained_loads_the_folder(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        GPT2Config,
        GPT2LMHeadModel,
        TokenizersBackend,
    )

    source, export = tmp_path / "checkpoint-500", tmp_path / "export"
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)).eval()
    model.save_pretrained(source)
    (source / "model.safetensors").unlink()
    torch.save({f"_orig_mod.{k}": v for k, v in model.state_dict().items()}, source / "pytorch_model.bin")
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
    tokenizer.chat_template = {"default": "b", "tool_use": "a"}
    tokenizer.save_pretrained(source)
    for name in ("optimizer.pt", "trainer_state.json", "train.py"):
        (source / name).write_bytes(b"{}")
    result = loadstone.convert(source, export, dtype="bf16", strip_prefix="_orig_mod", max_shard_size="2KB")
    assert result.not_copied == ("optimizer.pt", "train.py", "trainer_state.json") and not result.notes
    assert sorted(Path(file).relative_to(export).as_posix() for file in result.files) == names_in(export)
    loaded, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert loaded.dtype == torch.bfloat16 and not any(report.values())
    assert all(torch.equal(v, model.state_dict()[k].bfloat16()) for k, v in loaded.state_dict().items())
    again = AutoTokenizer.from_pretrained(export)
    assert again("b")["input_ids"] == [1] and again.chat_template == tokenizer.chat_template


def test_what_counts_as_a_folder(tmp_path):
    source = model_folder(tmp_path / "source", 1)
    loadstone.convert(source / "model.safetensors", f"{tmp_path}/a/")
    loadstone.convert(source / "model.safetensors", tmp_path / "b")
    loadstone.convert(source, tmp_path / "c-v1.5")
    loadstone.convert(source, tmp_path / "d.safetensors")
    made = [name for name in names_in(tmp_path) if not name.startswith("source")]
    assert made == [
        "a/model.safetensors",
        "b",
        "c-v1.5/config.json",
        "c-v1.5/model.safetensors",
        "d.safetensors",
    ]
    with pytest.raises(UsageError, match="a file, not a folder"):
        loadstone.convert(source, f"{tmp_path}/b/", force=True)


def test_the_models_other_files(tmp_path):
    code = model_folder(tmp_path / "code", 1, **{"config.json": {"auto_map": {}}, "modeling_x.py": 1})
    assert "modeling_x.py" in loadstone.convert(code, tmp_path / "a").notes[0]
    assert names_in(tmp_path / "a") == ["config.json", "model.safetensors", "modeling_x.py"]

    adapter = model_folder(tmp_path / "adapter", 1)
    (adapter / "config.json").rename(adapter / "adapter_config.json")
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    loadstone.convert(adapter, tmp_path / "b")
    assert names_in(tmp_path / "b") == ["adapter_config.json", "adapter_model.safetensors"]

    verl = model_folder(tmp_path / "verl", 1)
    (verl / "huggingface").mkdir()
    (verl / "config.json").rename(verl / "huggingface" / "config.json")
    loadstone.convert(verl, tmp_path / "c")
    assert names_in(tmp_path / "c") == ["config.json", "model.safetensors"]

    (verl / "huggingface" / "config.json").unlink()
    assert "no config.json" in loadstone.convert(verl, tmp_path / "d").notes[0]
    (code / "tokenizer.json").symlink_to(tmp_path / "c" / "config.json")
    with pytest.raises(FormatError, match="outside its folder"):
        loadstone.convert(code, tmp_path / "e")


def test_a_dequantized_model_loses_its_quantization_config(tmp_path):
    config = {"quantization_config": {"quant_method": "fp8"}, "text_config": {"dtype": "bfloat16"}}
    source = model_folder(
        tmp_path / "source", 1, **{"config.json": config, "fsdp_config.json": {}, "LICENSE": 1}
    )
    weights = {
        "fc.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "fc.weight_scale": torch.full((1,), 3.0),
    }
    (source / "model.safetensors").write_bytes(saved(weights))
    result = loadstone.convert(source, tmp_path / "real", dtype="float32")
    assert (result.left_out, result.not_copied) == ({}, ("fsdp_config.json",))
    assert {key: v.tolist() for key, v in loadstone.load(tmp_path / "real").items()} == {
        "fc.weight": [[3, 3]] * 2
    }
    assert json.loads((tmp_path / "real" / "config.json").read_text()) == {
        "text_config": {"dtype": "float32"}
    }
    loadstone.convert(source, tmp_path / "same")
    assert json.loads((tmp_path / "same" / "config.json").read_text()) == config
    assert names_in(tmp_path / "same") == ["LICENSE", "config.json", "model.safetensors"]


def test_a_pipeline_stays_a_pipeline(tmp_path):
    source, export = tmp_path / "pipeline", tmp_path / "export"
    index = {"unet": ["diffusers", "UNet"], "text": ["transformers", "CLIP"], "safety": [None, None]}
    index["scheduler"] = ["diffusers", "DDIMScheduler"]
    (source / "scheduler").mkdir(parents=True)
    (source / "scheduler" / "scheduler_config.json").write_text("{}")
    (source / "model_index.json").write_text(json.dumps(index))
    model_folder(source / "text", 1)
    unet = model_folder(source / "unet", 2, **{"config.json": {"_diffusers_version": "0"}})
    (unet / "model.safetensors").rename(unet / "diffusion_pytorch_model.safetensors")
    for size in ("1KB", "1KB", None):
        loadstone.convert(source, export, dtype="float16", max_shard_size=size, force=True)
        assert loadstone.diff(source, export, ignore_dtype=True).equal
    assert names_in(export) == names_in(source)


def visible(folder):
    """The values that a reader like transformers finds, and its config."""
    if (folder / "model.safetensors").exists():
        weights = load_file(folder / "model.safetensors")
    else:
        index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        weights = {key: load_file(folder / name)[key] for key, name in index.items()}
    return {float(each[0]) for each in weights.values()}, json.loads((folder / "config.json").read_text())[
        "value"
    ]


STEPS = [(os, name) for name in ("replace", "rename", "unlink", "link")] + [(commit, "_exchange")]
SIZES = [("1KB", "1KB"), (None, "1KB"), ("1KB", None), ("1KB", "2KiB"), (None, None)]


def at_each_step(monkeypatch, act):
    def watched(real):
        def step(*arguments, **options):
            act()
            return real(*arguments, **options)

        return step

    for module, name in STEPS:
        monkeypatch.setattr(module, name, watched(getattr(module, name)))


@pytest.fixture
def without_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("with_config", [False, True])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(
    tmp_path, monkeypatch, without_fsync, sizes, with_config
):
    old = model_folder(tmp_path / "old", 0, **{"vocab.json": {}})
    new, out = model_folder(tmp_path / "new", 1), tmp_path / "out"
    probes = [tmp_path / "old", tmp_path / "new"]
    if with_config and not all(commit._exchange(*probes) for _ in "ab"):
        pytest.skip("this file system cannot swap two folders")
    loadstone.convert(old, out, max_shard_size=sizes[0])
    (out / "notes.txt").write_text("mine")
    seen = []
    at_each_step(monkeypatch, lambda: seen.append(visible(out)))
    source = new if with_config else (new / "model.safetensors").rename(new / "alone.safetensors")
    result = loadstone.convert(source, out, max_shard_size=sizes[1], force=True)
    assert [state for state, _ in itertools.groupby(seen)] == [({0}, 0), ({1}, int(with_config))]
    left = ["notes.txt"] if with_config else ["notes.txt", "config.json", "vocab.json"]
    assert names_in(out) == sorted([*(Path(file).name for file in result.files), *left])
    assert sizes[1] is None or Path(result.files[0]).name.startswith("model-00001-of-")
    assert sorted(os.listdir(tmp_path)) == ["new", "old", "out"]


@pytest.mark.parametrize("can_swap", [False, True])
def test_an_interrupt_at_any_step_leaves_the_old_or_the_new(tmp_path, monkeypatch, without_fsync, can_swap):
    old, new, out = (
        model_folder(tmp_path / "old", 0, 2),
        model_folder(tmp_path / "new", 1, 2),
        tmp_path / "out",
    )
    if not can_swap:
        monkeypatch.setattr(commit, "_exchange", lambda *paths: False)
    left = [-1]

    def interrupt():
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    at_each_step(monkeypatch, interrupt)
    outcomes = []
    for step in itertools.count(1):
        left[0] = -1
        loadstone.convert(old, out, max_shard_size="1KB", force=True)
        assert len(names_in(out)) == 4 and len(os.listdir(tmp_path)) == 3
        left[0] = step
        try:
            loadstone.convert(new, out, max_shard_size="1KB", force=True)
        except KeyboardInterrupt:
            outcomes.append(visible(out))
        else:
            break
    assert [state for state, _ in itertools.groupby(outcomes)] == [({0}, 0), ({1}, 1)]


def test_a_second_conversion_is_refused(tmp_path, monkeypatch):
    real, refusals = shard_writer._write, []

    def second():
        with pytest.raises(FileError, match="another process is writing") as caught:
            loadstone.convert(save({"b": ONE}), tmp_path, force=True)
        refusals.append(caught.value)

    def write(*arguments, **options):
        monkeypatch.setattr(shard_writer, "_write", real)
        (thread := threading.Thread(target=second)).start()
        thread.join()
        loadstone.convert(save({"c": ONE}), tmp_path / "other.safetensors")
        real(*arguments, **options)

    monkeypatch.setattr(shard_writer, "_write", write)
    loadstone.convert(save({"a": ONE}), tmp_path)
    assert refusals and list(loadstone.load(tmp_path)) == ["a"]
    assert names_in(tmp_path) == ["model.safetensors", "other.safetensors"]


def test_what_a_killed_conversion_left_is_cleared(tmp_path):
    (tmp_path / ".model.safetensors.0123456789ab.partial" / "new").mkdir(parents=True)
    for name in (".model.safetensors.ba9876543210.partial", ".other.0123456789ab.partial"):
        (tmp_path / name).touch()
    loadstone.convert(save({"a": ONE}), tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".other.0123456789ab.partial", "model.safetensors"]


def test_many_tied_layers_are_honest_and_need_room(tmp_path, monkeypatch):
    tied = saved(dict.fromkeys(map(str, range(48)), torch.ones(2048, 2048)))
    assert loadstone.diff(tied, tied).compared == 48
    usage = shutil.disk_usage(tmp_path)._replace(free=800_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(FileError, match="needs 805,306,368 bytes"):
        loadstone.convert(tied, f"{tmp_path}/export/")
    assert not os.listdir(tmp_path)
