"""Each scheme gives the values of its own library, and its scales and marks stay with their weights."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import loadstone
from loadstone.errors import UsageError
from loadstone.tensors import casts

FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["native", "numpy"])
def loops(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(casts, "LOOPS", None)


@pytest.fixture
def convert(tmp_path):
    torch.manual_seed(0)

    def convert(tensors, config=None, header=None, **options):
        (folder := tmp_path / "in").mkdir(exist_ok=True)
        save_file(
            {key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors", header
        )
        if config:
            (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        loadstone.convert(folder, tmp_path / "out.safetensors", force=True, **options)
        with safe_open(tmp_path / "out.safetensors", "pt") as file:
            convert.header = file.metadata()
        return load_file(tmp_path / "out.safetensors")

    return convert


@pytest.fixture
def assert_real(convert, tmp_path, loops):
    def check(parts, expected, config=None, key="weight"):
        stored = {f"fc.{name}": part for name, part in parts.items()}
        found = convert(stored, config, dtype=expected.dtype)
        torch.testing.assert_close(found, {f"fc.{key}": expected}, rtol=0, atol=0)
        with loadstone.open(tmp_path / "in") as opened:
            (real,) = opened._weights.dequantized(opened.tensors, casts=True, raw=False).weights.values()
            for index in ((..., slice(3, None, 2), slice(70, 75)), (..., 1, slice(1, None, 3))):
                assert torch.equal(real[index].torch().to(expected.dtype), expected[index])

    return check


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("kind", "nested", "dtype", "shape", "storage"),
    [
        ("nf4", False, torch.float32, (48, 128), torch.uint8),
        ("nf4", True, torch.bfloat16, (160, 128), torch.bfloat16),
        ("nf4", False, torch.float16, (9, 77), torch.uint8),
        ("fp4", False, torch.float32, (48, 128), torch.uint8),
        ("fp4", True, torch.float16, (160, 128), torch.uint8),
    ],
)
def test_bitsandbytes(assert_real, kind, nested, dtype, shape, storage):
    from bitsandbytes import functional

    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    packed, state = functional.quantize_4bit(torch.randn(shape, dtype=dtype), **options)
    parts = {"weight": packed} | {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    assert_real(parts, functional.dequantize_4bit(packed, state), {"quant_method": "bitsandbytes"})


def compressed(form, scheme, state):
    """What the library stores, what it makes of that, and its entry in the config."""
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    entry = scheme.model_dump(mode="json") | {"format": form}
    return stored, compressor.decompress(stored, scheme)["weight"], entry


def config_of(*entries):
    groups = {f"group_{number}": entry for number, entry in enumerate(entries)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def integers(form, bits, strategy, symmetric, dtype=torch.bfloat16, kind="int"):
    sizes = {"group": {"group_size": 32}, "block": {"block_structure": [16, 32]}}.get(strategy, {})
    grid = {"tensor": (1,), "channel": (42, 1), "group": (42, 3), "block": (3, 3)}[strategy]
    arguments = QuantizationArgs(num_bits=bits, type=kind, strategy=strategy, symmetric=symmetric, **sizes)
    state = {
        "weight": torch.randn(42, 96, dtype=dtype),
        "weight_scale": (torch.rand(grid) + 1).to(dtype) / 2**bits,
    }
    if not symmetric:
        state["weight_zero_point"] = torch.randint(-2, 2, grid, dtype=torch.int8)
    return compressed(form, QuantizationScheme(targets=["Linear"], weights=arguments), state)


@pytest.mark.parametrize(
    "case",
    [
        *(
            ("pack-quantized", bits, "group", symmetric)
            for bits in (2, 3, 4, 6, 8)
            for symmetric in (True, False)
        ),
        ("pack-quantized", 4, "channel", False, torch.float16),
        ("pack-quantized", 4, "tensor", False, torch.float32),
        ("int-quantized", 8, "channel", True),
        ("int-quantized", 8, "group", False),
        ("int-quantized", 8, "tensor", True, torch.float32),
        ("float-quantized", 8, "channel", True, torch.bfloat16, "float"),
        ("float-quantized", 8, "block", True, torch.float32, "float"),
    ],
    ids=str,
)
def test_compressed_tensors_integers_and_fp8(assert_real, case):
    stored, expected, entry = integers(*case)
    assert_real(stored, expected, config_of(entry))


@pytest.mark.parametrize(
    ("preset", "form", "group"),
    [
        ("NVFP4", "nvfp4-pack-quantized", 16),
        ("MXFP4", "mxfp4-pack-quantized", 32),
        ("MXFP8", "mxfp8-quantized", 32),
    ],
)
def test_compressed_tensors_small_floats(assert_real, preset, form, group):
    state = {
        "weight": torch.randn(40, 96).bfloat16(),
        "weight_scale": 2.0 ** torch.randint(-4, 0, (40, 96 // group)),
    }
    if preset == "NVFP4":
        state |= {"weight_scale": state["weight_scale"] * 13, "weight_global_scale": torch.tensor([11.3])}
    stored, expected, entry = compressed(form, preset_name_to_scheme(preset, ["Linear"]), state)
    assert_real(stored | {"input_global_scale": torch.ones(1)}, expected, config_of(entry))


def test_each_layer_of_a_mixed_model_has_its_own_scheme(convert):
    cases = [("pack-quantized", 4, "group"), ("pack-quantized", 8, "channel"), ("int-quantized", 8, "tensor")]
    layers = dict(enumerate(integers(*case, True) for case in cases))
    stored = {f"{n}.{name}": part for n, layer in layers.items() for name, part in layer[0].items()}
    config = config_of(*(layer[2] for layer in layers.values()))
    expected = {f"{n}.weight": layer[1] for n, layer in layers.items()}
    torch.testing.assert_close(convert(stored, config, dtype="bfloat16"), expected, rtol=0, atol=0)
    rotated = config | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}
    for more, other in (({}, rotated), ({"0.weight_g_idx": torch.zeros(96, dtype=torch.int32)}, config)):
        with pytest.raises(UsageError, match="cannot compute its real values"):
            convert(stored | more, other, dtype="bfloat16")


def test_gpt_oss(assert_real):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = random_bytes(2, 80, 3, 16), random_bytes(2, 80, 3) % 16 + 115
    expected = convert_moe_packed_tensors(blocks, scales)
    assert_real({"up_blocks": blocks, "up_scales": scales}, expected, {"quant_method": "mxfp4"}, key="up")


@pytest.mark.parametrize("scale_key", ["scale", "weight_scale_inv"])
@pytest.mark.parametrize("is_expert", [False, True])
def test_fp8_folders_with_fp4_experts(assert_real, scale_key, is_expert):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight = random_bytes(48, 48).view(torch.int8) if is_expert else torch.randn(48, 96).to(FP8)
    scale = (random_bytes(48 if is_expert else 2, 3) % 16 + 115).view(torch.float8_e8m0fnu)
    expected = Fp8Dequantize(None)._dequantize_one(weight, scale)
    config = {"quant_method": "fp8", "weight_block_size": [24, 32]}
    assert_real({"weight": weight, scale_key: scale}, expected, config)


def nvfp4():
    return {
        "weight": random_bytes(40, 48),
        "weight_scale": torch.rand(40, 6).to(FP8),
        "weight_scale_2": torch.tensor(0.37),
    }


def test_modelopt_multiplies_by_its_second_scale(assert_real):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    parts = nvfp4()
    scales = (parts["weight_scale"].float() * parts["weight_scale_2"]).repeat_interleave(16, 1)
    assert_real(parts, unpack_fp4_from_uint8(parts["weight"], 40, 96, torch.float32) * scales)


def test_another_layout_under_known_keys_is_refused(convert):
    with pytest.raises(UsageError, match="cannot compute"):
        convert(nvfp4() | {"comfy_quant": as_bytes({"format": "nvfp4"})}, dtype="float32")
    with pytest.raises(UsageError, match="by unheard_of"):
        convert(nvfp4(), {"quant_method": "unheard_of"}, dtype="float32")


W, S = torch.randn(4, 8).to(FP8), torch.tensor(0.5)
MARK = {"format": "float8_e4m3fn"}
HEADER = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {"b": MARK, "c": MARK}})}


def layers(names, **parts):
    return {f"{layer}.{name}": part.clone() for layer in names for name, part in parts.items()}


@pytest.mark.parametrize(
    ("stored", "header"),
    [
        (layers("b", weight=W, scale_weight=S, scale_input=S) | {"scaled_fp8": torch.zeros(2).to(FP8)}, None),
        (layers("b", weight=W, scale_weight=S) | {"scaled_fp8": torch.zeros(0).to(FP8)}, None),
        (layers("b", weight=W.half(), scale_weight=S) | {"scaled_fp8": torch.zeros(0).to(FP8)}, None),
        (layers("b", weight=W, weight_scale=S, comfy_quant=as_bytes(MARK)), None),
        (layers("b", weight=W, weight_scale=S), HEADER),
        (layers("b", weight=W, weight_scale=S) | layers(["attn"], k_scale=S, v_scale=S), None),
    ],
)
def test_marks_go_when_their_layers_are_dequantized(convert, stored, header):
    found = convert(stored | {"norm.q_scale": torch.ones(4)}, header=header, dtype="float32")
    assert found.keys() == {"b.weight", "norm.q_scale"}
    assert torch.equal(found["b.weight"], W.float() * S)
    assert "float8" not in str(convert.header)


@pytest.mark.parametrize(
    "parts",
    [
        {"weight": W, "scale_weight": S},
        {"weight": W, "weight_scale": S, "comfy_quant": as_bytes(MARK)},
        {
            "weight": random_bytes(4, 1),
            "weight.absmax": S,
            "weight.quant_state.bitsandbytes__nf4": as_bytes({}),
        },
        {
            "qweight": torch.ones(4, 4).int(),
            "scales": S,
            "qzeros": torch.ones(1, 4).int(),
            "g_idx": torch.ones(4).int(),
        },
        {"weight_packed": torch.ones(4, 4).int(), "weight_scale": S, "weight_shape": torch.tensor([4, 32])},
        {"weight": torch.ones(4, 4).char(), "SCB": torch.ones(4)},
        {"weight": torch.ones(4, 4).to(torch.uint32), "scales": S, "biases": S},
        {"up_blocks": random_bytes(4, 4), "up_scales": random_bytes(4)},
    ],
    ids=" ".join,
)
def test_no_filter_or_rename_parts_a_weight_from_what_describes_it(convert, parts):
    stored, (weight, *others) = layers("bc", **parts), parts
    lone = [{"exclude": f"*.{name}"} for name in others] + [{"select": f"b.{weight}"}]
    # A pattern also matches the keys under it.
    for options in lone + [{"include": f"b.{weight}"}] * ("weight.absmax" not in parts):
        with pytest.raises(UsageError, match="of a quantized weight"):
            convert(stored, **options)
    assert convert(stored, exclude=f"b.{weight}").keys() == layers("c", **parts).keys()
    for rule in ({"b": "x"}, {f"b.{weight}": f"x.{weight}"}):
        assert convert(stored, rename_keys=rule).keys() == layers("xc", **parts).keys()


def test_marks_of_a_whole_model_follow_its_layers(convert):
    stored = layers(["model.b", "model.c"], weight=W, scale_weight=S) | {
        "model.scaled_fp8": torch.zeros(0).to(FP8)
    }
    stored["vae.weight"] = torch.ones(2)
    assert "model.scaled_fp8" in convert(stored, include="model.b")
    assert convert(stored, select="model.b").keys() == {"weight", "scale_weight", "scaled_fp8"}
    assert convert(stored, exclude=["model.b", "model.c"]).keys() == {"vae.weight"}
    with pytest.raises(UsageError, match="scaled_fp8 is a mark"):
        convert(stored, exclude="*.scaled_fp8")
    convert(layers("bc", weight=W, weight_scale=S), header=HEADER, exclude="c", rename_keys={"b": "x"})
    assert json.loads(convert.header["_quantization_metadata"])["layers"] == {"x": MARK}
    assert '\\"c' not in convert.header["loadstone.metadata"]


@pytest.mark.parametrize("stored", [FP8, torch.float8_e5m2, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_code_of_fp8(convert, loops, stored, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(stored).reshape(8, 32)
    found = convert({"fc.weight": codes, "fc.weight_scale": torch.tensor(0.3)}, dtype=dtype)
    expected = (codes.float() * torch.tensor(0.3)).to(dtype)
    torch.testing.assert_close(found["fc.weight"], expected, rtol=0, atol=0, equal_nan=True)
