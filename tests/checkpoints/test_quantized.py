"""A cast of a quantized model gives its real values, or is refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import loadstone
from loadstone.errors import UsageError
from tests.checkpoints.helpers import bytes_of

FP8 = torch.randn(200, 300, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)


@pytest.fixture
def converted(tmp_path):
    def convert(tensors, save=save_file, **options):
        save(tensors, tmp_path / "in")
        convert.result = loadstone.convert(
            tmp_path / "in", tmp_path / "out.safetensors", force=True, **options
        )
        return load_file(tmp_path / "out.safetensors")

    return convert


def per_block(scale):
    return scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :200, :300]


@pytest.mark.parametrize(
    ("name", "shape", "spread"),
    [
        ("weight_scale", (), lambda scale: scale),
        ("weight_scale", (1,), lambda scale: scale),
        ("weight_scale", (200, 1), lambda scale: scale),
        ("weight_scale", (200,), lambda scale: scale[:, None]),
        ("weight_scale_inv", (2, 3), per_block),
        ("scale_weight", (), lambda scale: scale),
    ],
)
def test_a_cast_of_fp8_applies_its_scale(converted, name, shape, spread):
    scale = torch.rand(shape) + 0.1
    stored = {
        "fc.weight": FP8,
        f"fc.{name}": scale,
        "fc.input_scale": torch.ones(1),
        "fc.bias": torch.ones(2),
    }
    real = FP8.float() * spread(scale)
    found = converted(stored, dtype="bfloat16")
    assert found.keys() == {"fc.weight", "fc.bias"} and torch.equal(found["fc.weight"], real.bfloat16())
    assert list(converted.result.left_out) == ["fc.input_scale"]
    for narrowed in ({"select": "fc.weight"}, {"include": ["fc.weight"]}):
        assert torch.equal(converted(stored, dtype="float32", **narrowed)["fc.weight"], real)
    assert {k: bytes_of(t) for k, t in converted(stored).items()} == {
        k: bytes_of(t) for k, t in stored.items()
    }


def test_stacked_experts_have_a_grid_each(converted):
    weight, scale = torch.stack([FP8, FP8]), torch.rand(2, 2, 3)
    found = converted({"moe.up_proj": weight, "moe.up_proj_scale_inv": scale}, dtype="float32")
    assert torch.equal(found["moe.up_proj"], weight.float() * per_block(scale))


def test_fp8_without_scales_casts_as_it_is(converted):
    assert torch.equal(converted({"fc.weight": FP8}, dtype="float32")["fc.weight"], FP8.float())


BYTES, SCALE = torch.ones(4, 4, dtype=torch.uint8), torch.ones(4, 1)


@pytest.mark.parametrize(
    "stored",
    [
        {"weight": FP8, "weight_scale": torch.ones(3)},
        {"weight": FP8, "weight_scale": torch.ones(200, 1, dtype=torch.uint8)},
        # One for each part of a fused layer, whose lengths only the model knows.
        {"weight": FP8, "weight_scale": torch.ones(2)},
        {"weight": FP8, "weight_scale": torch.ones(2, 1)},
        {"weight": torch.stack([FP8, FP8]), "weight_scale": torch.ones(2, 2)},
        {"weight": BYTES.char(), "scale": SCALE},
        {"weight": FP8, "w_scales": torch.ones(1)},
        {"_weight_qdata": FP8, "_weight_scale": torch.ones(1)},
        {"_weight_qdata": BYTES.char(), "_weight_scale": SCALE},
        {"weight": BYTES.to(torch.uint32), "scales": SCALE, "biases": SCALE.clone()},
        {"weight": FP8, "other.weight": FP8.clone(), "other.weight_scale": torch.ones(1)},
        {"weight": BYTES.char(), "weight_scale": SCALE},
        {"weight": BYTES, "weight_scale": SCALE.to(torch.float8_e4m3fn), "weight_scale_2": torch.ones(())},
        {"weight": BYTES, "weight.absmax": SCALE},
        {"qweight": BYTES.int(), "scales": SCALE},
        {"weight_packed": BYTES.int(), "weight_scale": SCALE},
        {"up_proj_blocks": BYTES, "up_proj_scales": BYTES.clone()},
    ],
)
def test_other_schemes_are_not_cast_but_are_copied(converted, stored):
    stored = {f"fc.{key}": tensor for key, tensor in stored.items()}
    with pytest.raises(UsageError, match=r"fc\.\S+ is quantized.*Leave out --dtype"):
        converted(stored, dtype="bfloat16")
    assert converted(stored).keys() == stored.keys()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchao_weights_become_their_real_values(converted):
    from torchao import quantization

    torch.manual_seed(0)
    configs = [
        quantization.Int8WeightOnlyConfig(version=2),
        quantization.IntxWeightOnlyConfig(
            torch.int4, quantization.PerGroup(16), mapping_type=quantization.MappingType.ASYMMETRIC
        ),
        quantization.Float8WeightOnlyConfig(),
    ]
    net = nn.Sequential(*(nn.Linear(64, 32) for _ in configs))
    for layer, config in zip(net, configs, strict=True):
        quantization.quantize_(layer, config)
    state = net.state_dict()
    real = {key: tensor.dequantize() for key, tensor in state.items()}
    for layer in net:
        vars(layer).pop("extra_repr", None)  # torchao adds this, and pickle cannot save it
    for value in (state, net):
        found = converted(value, torch.save, dtype="float32")
        assert found.keys() == real.keys() and all(torch.equal(found[key], real[key]) for key in real)
        assert not converted.result.left_out
    with pytest.raises(UsageError, match=r"0\.weight is quantized \(torchao.*Pass --dtype"):
        converted(state, torch.save)
    assert "1.weight.qdata" in converted(state, torch.save, all_tensors=True)
    state["0.weight"].act_pre_scale = torch.full((64,), 2.0)
    with pytest.raises(UsageError, match="cannot compute its real values"):
        converted(state, torch.save, dtype="float32")
