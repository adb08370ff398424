"""Tiny models of the families whose stored layout is not the one in memory, and ways to save them."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from safetensors.torch import load_file

TEXT = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 16}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"moe_intermediate_size": 12, "num_experts_per_tok": 2, "kv_lora_rank": 4, "q_lora_rank": 4}
DEEPSEEK |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}

FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 40, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "bert": ("BertForMaskedLM", TEXT),
    "mixtral": ("MixtralForCausalLM", TEXT | EXPERTS),
    "granite": ("GraniteMoeForCausalLM", TEXT | EXPERTS),
    "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | EXPERTS | {"moe_intermediate_size": 12, "head_dim": 8}),
    "gpt_oss": ("GptOssForCausalLM", TEXT | EXPERTS | {"head_dim": 8, "intermediate_size": 16}),
    "deepseek": ("DeepseekV3ForCausalLM", TEXT | DEEPSEEK),
    "vit": ("ViTForImageClassification", VISION),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 39},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT | {"head_dim": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "qwen_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": TEXT | {"rope_parameters": ROPE}, "vision_config": QWEN_VISION},
    ),
}


def tiny(family, seed=0, **changes):
    name, settings = FAMILIES[family]
    cls = getattr(tf, name)
    torch.manual_seed(seed)
    config = cls.config_class.from_dict(
        {k: dict(v) if isinstance(v, dict) else v for k, v in (settings | changes).items()}
    )
    config.architectures = [name]
    return cls(config).eval()


def shard(weights, folder, *configs):
    """As the Trainer saves under FSDP."""
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    for config in configs:
        config.save_pretrained(folder)
    return folder


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def assert_same(found, expected, **tolerances):
    torch.testing.assert_close(dict(found), dict(expected), **({"rtol": 0, "atol": 0} | tolerances))


def loaded(cls, folder, **options):
    model, report = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
