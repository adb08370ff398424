"""Casting, dequantizing and statistics, in CPU time, from file to synced file. torch has one thread."""

import json
import os
import time
from functools import partial

import torch
from bitsandbytes import functional
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import loadstone
from benchmarks.harness import Row, race
from loadstone.checkpoints.summary import summarize

ROWS, WIDTH, LAYERS = 2048, 2048, 8
FP8 = torch.float8_e4m3fn
cpu_race = partial(race, rounds=3, clock=time.process_time)


def casts():
    values = torch.randn(ROWS, WIDTH)
    for source, target in (
        ("float32", "float16"),
        ("float32", "bfloat16"),
        ("bfloat16", "float16"),
        ("bfloat16", "float32"),
    ):
        stored = {"weight": values.to(getattr(torch, source))}
        yield (
            f"cast {source} to {target}",
            "torch",
            stored,
            None,
            target,
            partial(cast, dtype=getattr(torch, target)),
        )


def cast(parts, dtype):
    return parts["weight"].to(dtype)


def bitsandbytes():
    def dequantize(parts):
        state = {key.removeprefix("weight."): part for key, part in parts.items() if key != "weight"}
        return functional.dequantize_4bit(parts["weight"], functional.QuantState.from_dict(state, "cpu"))

    for kind, nested in (("nf4", True), ("fp4", False)):
        values = torch.randn(ROWS, WIDTH).bfloat16()
        packed, state = functional.quantize_4bit(values, quant_type=kind, compress_statistics=nested)
        stored = {"weight": packed} | {
            f"weight.{key}": part for key, part in state.as_dict(packed=True).items()
        }
        yield (
            f"dequantize {kind.upper()}",
            "bitsandbytes",
            stored,
            {"quant_method": "bitsandbytes"},
            "bfloat16",
            dequantize,
        )


def compressed_tensors():
    for preset, form, group in (
        ("W4A16", "pack-quantized", 128),
        ("W8A8", "int-quantized", WIDTH),
        ("NVFP4", "nvfp4-pack-quantized", 16),
        ("MXFP4", "mxfp4-pack-quantized", 32),
        ("MXFP8", "mxfp8-quantized", 32),
    ):
        scheme, compressor = (
            preset_name_to_scheme(preset, ["Linear"]),
            BaseCompressor.get_value_from_registry(form),
        )
        scales = (2.0 ** torch.randint(-4, 0, (ROWS, WIDTH // group))).bfloat16()
        state = {"weight": torch.randn(ROWS, WIDTH).bfloat16(), "weight_scale": scales}
        state |= {"weight_global_scale": torch.tensor([2.0])} if preset == "NVFP4" else {}
        config = {
            "quant_method": "compressed-tensors",
            "format": form,
            "config_groups": {"0": scheme.model_dump(mode="json")},
        }

        def dequantize(parts, compressor=compressor, scheme=scheme):
            return compressor.decompress(parts, scheme)["weight"]

        yield (
            f"dequantize {preset}",
            "compressed-tensors",
            compressor.compress(state, scheme),
            config,
            "bfloat16",
            dequantize,
        )


def fp8_and_gpt_oss():
    stored = {
        "weight": torch.randn(ROWS, WIDTH).to(FP8),
        "weight_scale_inv": torch.rand(ROWS // 128, WIDTH // 128),
    }
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    in_blocks = Fp8Dequantize(None)._dequantize_one
    yield (
        "dequantize FP8 in blocks",
        "transformers",
        stored,
        config,
        "bfloat16",
        lambda parts: in_blocks(parts["weight"], parts["weight_scale_inv"]).bfloat16(),
    )
    stored = {"weight": stored["weight"], "scale_weight": torch.tensor(0.5)}
    yield (
        "dequantize ComfyUI's FP8",
        "torch",
        stored,
        None,
        "float16",
        lambda parts: parts["weight"].half() * parts["scale_weight"].half(),
    )
    stored = {
        "weight_blocks": torch.randint(256, (4, ROWS // 4, WIDTH // 32, 16), dtype=torch.uint8),
        "weight_scales": torch.randint(115, 130, (4, ROWS // 4, WIDTH // 32), dtype=torch.uint8),
    }
    yield (
        "dequantize gpt-oss MXFP4",
        "transformers",
        stored,
        {"quant_method": "mxfp4"},
        "bfloat16",
        lambda parts: convert_moe_packed_tensors(parts["weight_blocks"], parts["weight_scales"]),
    )


def conversion_row(folder, work, peer_name, stored, config, dtype, dequantize):
    source, ours, theirs = (
        folder / "model.safetensors",
        folder / "ours.safetensors",
        folder / "theirs.safetensors",
    )
    save_file(
        {f"{n}.{key}": part.contiguous().clone() for n in range(LAYERS) for key, part in stored.items()},
        source,
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config} if config else {}))

    def with_peer():
        parts = load_file(source)
        layers = ({key: parts[f"{n}.{key}"] for key in stored} for n in range(LAYERS))
        save_file({f"{n}.weight": dequantize(layer).contiguous() for n, layer in enumerate(layers)}, theirs)
        with theirs.open("rb") as file:
            os.fsync(file.fileno())

    seconds, peer = cpu_race(partial(loadstone.convert, source, ours, dtype=dtype, force=True), with_peer)
    if not loadstone.diff(ours, theirs).equal:
        raise SystemExit(f"{work}: the values are not those of {peer_name}.")
    return Row(f"{work}, 34 million values", seconds, "s", peer_name, peer, speedup_target=1)


def statistics_rows(path, dtype):
    save_file({str(n): torch.randn(ROWS, WIDTH).to(dtype) for n in range(2 * LAYERS)}, path)

    def tensors():
        return (tensor.half() if dtype is FP8 else tensor for tensor in load_file(path).values())

    def with_loadstone():
        with loadstone.open(path) as checkpoint:
            return summarize(checkpoint, with_statistics=True)

    ours, same, ranges = cpu_race(
        with_loadstone,
        lambda: [(t.isnan().sum(), t.isinf().sum(), t.aminmax()) for t in tensors()],
        lambda: [t.aminmax() for t in tensors()],
    )
    work = f"inspect --stats, 67 million {str(dtype).removeprefix('torch.')} values"
    yield Row(work, ours, "s", "torch: counts and ranges", same, speedup_target=1)
    yield Row("the same", ours, "s", "torch: ranges alone, on a mapped file", ranges)


def rows(scratch):
    torch.set_num_threads(1)
    for cases in (casts, bitsandbytes, compressed_tensors, fp8_and_gpt_oss):
        for case in cases():
            yield conversion_row(scratch, *case)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, FP8):
        yield from statistics_rows(scratch / "values.safetensors", dtype)
