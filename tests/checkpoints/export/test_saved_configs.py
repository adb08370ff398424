"""What a config says of the weights goes with them: into a module, through a run, and into a mean."""

import pytest
import torch
import transformers as tf
from peft import LoHaConfig, LoraConfig, PeftModel, get_peft_model

import loadstone
from loadstone import Run
from loadstone.errors import MismatchError
from tests.checkpoints.export.models import assert_same, tiny

IDS = torch.arange(3, 11)[None]


def adapted(name="default", **options):
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return get_peft_model(tiny("llama"), config, adapter_name=name).eval()


def assert_same_logits(found, expected):
    torch.testing.assert_close(found.eval()(IDS).logits, expected.eval()(IDS).logits)


@pytest.mark.parametrize("source", ["adapter", "adapter/adapter_model.safetensors"])
def test_an_adapter_loads_only_at_its_own_scale(tmp_path, source):
    (model := adapted(lora_alpha=32)).save_pretrained(tmp_path / "adapter")
    for options in ({}, {"lora_alpha": 32, "use_rslora": True}, {"alpha_pattern": {"q_proj": 32}}):
        other = torch.compile(adapted("mine", **options))
        before = {key: value.clone() for key, value in other.state_dict().items()}
        with pytest.raises(MismatchError, match=r"scales model\.layers\.0\.self_attn\.._proj by 8, and"):
            loadstone.load_into(other, tmp_path / source, strict=False)
        assert_same(other.state_dict(), before)
    for options in ({"lora_alpha": 16, "use_rslora": True}, {"alpha_pattern": {"._proj": 32}}):
        loadstone.load_into(other := adapted(**options), tmp_path / source, strict=False)
        assert_same_logits(other, model)
