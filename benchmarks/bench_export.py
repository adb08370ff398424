"""Merging a LoRA adapter and averaging checkpoints. Each contender is a whole process."""

import json
import os
import shutil
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness import Row, peak_memory, race

WIDTH, INNER, VOCABULARY, RANK = 1536, 4096, 32000, 16
SHAPES = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
SHAPES |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}

PEFT = """
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
TORCH = """
import sys, torch
from safetensors.torch import load_file, save_file
*sources, out = sys.argv[1:]
total = {}
for source in sources:
    for key, value in load_file(source).items():
        total[key] = total[key].add_(value) if key in total else value.to(torch.float32, copy=True)
save_file({key: (summed / len(sources)).to(value.dtype) for key, summed in total.items()}, out)
"""


def write_llama(folder, layers):
    """A bfloat16 Llama in `folder`/base, a shard for each layer, and an adapter on every linear layer.

    With 14 layers it has 1 GB.
    """
    base, adapter = folder / "base", folder / "adapter"
    base.mkdir(parents=True)
    adapter.mkdir()
    layer = {f"{name}.weight": (torch.randn(shape) / 50).bfloat16() for name, shape in SHAPES.items()}
    layer |= {
        f"{name}_layernorm.weight": torch.ones(WIDTH).bfloat16() for name in ("input", "post_attention")
    }
    ends = {
        f"{name}.weight": torch.randn(VOCABULARY, WIDTH).bfloat16()
        for name in ("model.embed_tokens", "lm_head")
    }
    shards = [ends | {"model.norm.weight": torch.ones(WIDTH).bfloat16()}]
    shards += [{f"model.layers.{n}.{key}": value for key, value in layer.items()} for n in range(layers)]
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(shard, base / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": layers}
    (base / "config.json").write_text(
        json.dumps(config | {"vocab_size": VOCABULARY, "num_attention_heads": 12})
    )
    matrices = {}
    for number in range(layers):
        for name, (rows, columns) in SHAPES.items():
            start = f"base_model.model.model.layers.{number}.{name}"
            matrices[f"{start}.lora_A.weight"] = torch.randn(RANK, columns) / 50
            matrices[f"{start}.lora_B.weight"] = torch.randn(rows, RANK) / 50
    save_file(matrices, adapter / "adapter_model.safetensors")
    lora = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": list(SHAPES)}
    (adapter / "adapter_config.json").write_text(json.dumps(lora))
    return base, adapter


def python(*words):
    return lambda: subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def clearing(*paths):
    def clear():
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        os.sync()

    return clear


def require_close(ours, theirs):
    """A sum of products in another order may round to the next bfloat16."""
    theirs = load_file(theirs)
    for key, value in load_file(ours).items():
        torch.testing.assert_close(value, theirs[key], rtol=2**-7, atol=1e-6)


def merges(scratch):
    base, adapter = write_llama(scratch / "1", 14)
    ours, theirs = scratch / "ours", scratch / "theirs"
    merge = python("-m", "loadstone", "convert", adapter, ours, "--base", base)
    with_peft = python("-c", PEFT, base, adapter, theirs)
    seconds = race(merge, with_peft, rounds=2, before=clearing(ours, theirs))
    merge()
    require_close(ours / "model.safetensors", theirs / "model.safetensors")
    work = "merge r=16 into 1 GB of bfloat16"
    yield Row(f"{work}, synced to disk", seconds[0], "s", "PEFT, no fsync", seconds[1], speedup_target=4)
    for name, layers in ((work, None), ("the same into 10 GB", 172)):
        if layers:
            clearing(ours, theirs, scratch / "1")()
            base, adapter = write_llama(scratch / "1", layers)
        code = f"import loadstone; loadstone.convert({str(adapter)!r}, {str(ours)!r}, base={str(base)!r})"
        clearing(ours)()
        yield Row(f"{name}, peak memory", peak_memory(code), "bytes", at_most=200e6)
    clearing(ours, scratch / "1")()


def averages(scratch, dtype):
    sources = [scratch / f"{number}.safetensors" for number in range(4)]
    ours, theirs = scratch / "ours.safetensors", scratch / "theirs.safetensors"
    for source in sources:
        block = torch.randn(4096, 4096 // dtype.itemsize).to(dtype)
        save_file({f"layers.{number}.weight": block.roll(number) for number in range(64)}, source)
    average = python("-m", "loadstone", "average", *sources, "-o", ours)
    seconds = race(average, python("-c", TORCH, *sources, theirs), rounds=2, before=clearing(ours, theirs))
    peak = peak_memory(f"import loadstone; loadstone.average({list(map(str, sources))}, {str(ours)!r})")
    require_close(ours, theirs)
    work = f"average four of 1 GiB in {str(dtype).removeprefix('torch.')}"
    yield Row(
        f"{work}, synced to disk", seconds[0], "s", "a torch script, no fsync", seconds[1], speedup_target=2
    )
    yield Row(f"{work}, peak memory", peak, "bytes", at_most=200e6)
    clearing(ours, theirs, *sources)()


def rows(scratch):
    yield from merges(scratch)
    for dtype in (torch.bfloat16, torch.float32):
        yield from averages(scratch, dtype)
