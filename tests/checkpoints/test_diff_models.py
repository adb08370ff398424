"""`diff` says that two models are equal only when they are."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save

import loadstone
from loadstone.errors import UsageError
from tests.checkpoints.helpers import saved, write_files
from tests.checkpoints.test_quantized_schemes import config_of, integers
from tests.support import run_cli

ONE, TWO = {"fc.weight": torch.ones(2, 2)}, {"fc.weight": torch.full((2, 2), 2.0)}
FP8 = torch.full((2, 2), 448.0).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("more", "key"),
    [
        (lambda weights: {"ema": weights}, "ema.fc.weight"),
        (lambda weights: {"head": weights["fc.weight"]}, "head"),
        (
            lambda weights: {"callbacks": {"Average": {"copies": [weights["fc.weight"]]}}},
            "callbacks.Average.copies.0",
        ),
    ],
)
def test_every_set_that_both_hold_is_compared(more, key):
    def checkpoint(weights, step):
        optimizer = {"state": {0: {"exp_avg": torch.full((2,), step)}}, "param_groups": []}
        state = {"model": {"a.weight": torch.ones(2)}, "opt": optimizer, "loss": torch.tensor(step)}
        return saved(state | more(weights))

    assert list(loadstone.diff(checkpoint(ONE, 1.0), checkpoint(TWO, 2.0)).changed) == [key]
    assert loadstone.diff(checkpoint(ONE, 1.0), checkpoint(ONE, 2.0)).equal
    assert loadstone.diff(checkpoint(ONE, 1.0), checkpoint(TWO, 1.0), select="model").equal
    assert loadstone.diff(checkpoint(ONE, 1.0), save({"a.weight": torch.ones(2)})).equal


def adapter(weights=ONE, alpha=8):
    return {
        "adapter_model.safetensors": save(weights),
        "adapter_config.json": json.dumps({"lora_alpha": alpha}),
    }


def modules(weights=ONE, mode="cls"):
    listed = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}])
    pooling = json.dumps({"pooling_mode": mode})
    return {
        "modules.json": listed,
        "1_Pooling/config.json": pooling,
        "2_Dense/model.safetensors": save(weights),
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        (adapter(), adapter(TWO), "adapter_model/fc.weight"),
        (adapter(), adapter(alpha=64), "adapter_config.json"),
        (adapter(), {}, "adapter_model/fc.weight"),
        (modules(), modules(TWO), "2_Dense/fc.weight"),
        (modules(), modules(mode="mean"), "1_Pooling/config.json"),
        (modules(), {}, "2_Dense/fc.weight"),
        ({"model_1.safetensors": save(ONE)}, {"model_1.safetensors": save(TWO)}, "model_1/fc.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_is_more_than_its_main_weights(ours, theirs, named, tmp_path):
    a, same, b = (
        write_files(tmp_path / name, {"model.safetensors": save(ONE)} | files)
        for name, files in (("a", ours), ("same", ours), ("b", theirs))
    )
    assert loadstone.diff(a, same).equal
    for result in (loadstone.diff(a, b), loadstone.diff(b, a)):
        assert not result.equal
        assert named in (*result.changed, *result.only_in_a, *result.only_in_b, *result.changed_settings)


def test_the_command_names_a_setting_that_differs(tmp_path):
    done = run_cli(
        "diff", write_files(tmp_path / "a", adapter()), write_files(tmp_path / "b", adapter(alpha=1))
    )
    assert (done.returncode, "Settings that differ:\n  adapter_config.json" in done.stdout) == (1, True)


def test_quantized_weights_are_compared_by_their_real_values():
    def quantized(scale, name="fc.weight_scale"):
        return save({"fc.weight": FP8, name: torch.tensor(scale)})

    change = loadstone.diff(quantized(1e-4), quantized(9e-4), atol=1e-3).changed["fc.weight"]
    assert change.max_difference == pytest.approx(448 * 8e-4)
    assert loadstone.diff(quantized(0.5), save({"fc.weight": FP8.float() / 2})).equal
    assert not loadstone.diff(quantized(0.5), save({"fc.weight": FP8.float()}), ignore_dtype=True).equal
    unknown = [quantized(scale, "fc.weight_scale_of_its_own") for scale in (1e-4, 9e-4)]
    assert not loadstone.diff(*unknown, atol=1e-3).equal


def test_a_quantized_folder_equals_its_weights_without_their_config(tmp_path):
    stored, real, entry = integers("pack-quantized", 4, "group", True)
    content = save({f"fc.{key}": part.contiguous() for key, part in stored.items()})
    write_files(
        tmp_path,
        {"model.safetensors": content, "config.json": json.dumps({"quantization_config": config_of(entry)})},
    )
    assert loadstone.diff(tmp_path, content).equal
    assert loadstone.diff(tmp_path, save({"fc.weight": real})).equal


@pytest.mark.filterwarnings("ignore:.*torch.distributed.*")
@pytest.mark.parametrize("kind", ["llava", "mixtral"])
def test_one_model_in_its_two_layouts(kind, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 16, "num_key_value_heads": 2, "tie_word_embeddings": True}
    if kind == "llava":
        vision = sizes | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
        config = transformers.LlavaConfig(vision_config=vision, text_config=text | {"model_type": "llama"})
        model = transformers.LlavaForConditionalGeneration(config)
    else:
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=3, **text))
    model.save_pretrained(tmp_path / "published")
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "shards")
    for pair in (("published", "shards"), ("shards", "published")):
        assert loadstone.diff(*(tmp_path / name for name in pair)).equal
    for key in ("lm_head.weight", [key for key in model.state_dict() if "down_proj" in key][-1]):
        changed = saved(dict(model.state_dict()) | {key: model.state_dict()[key] + 1})
        result = loadstone.diff(tmp_path / "published", changed)
        assert result.changed and not (result.only_in_a or result.only_in_b)


@pytest.mark.parametrize("valueless", [torch.empty(0), torch.empty(2, device="meta")], ids=["empty", "meta"])
def test_weights_that_both_lack_are_not_equal(valueless):
    content = saved(ONE | {"b.weight": valueless})
    with pytest.raises(UsageError, match="--all"):
        loadstone.diff(content, content)
    assert loadstone.diff(content, content, all_tensors=True).equal
