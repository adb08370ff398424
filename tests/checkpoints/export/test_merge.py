"""Adapters: taken out of a live model as PEFT saves them, and merged as PEFT merges them."""

import copy
import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import loadstone
from loadstone.errors import LoadstoneError, MismatchError, UsageError
from tests.checkpoints.export.models import (
    QWEN_VISION,
    ROPE,
    TEXT,
    VISION,
    assert_same,
    loaded,
    names_in,
    shard,
    stored,
    tiny,
)
from tests.io.stores import no_cloud, s3, s3_endpoint  # noqa: F401
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
EMBEDDING = {"target_modules": ["embed_tokens", "lm_head"]}
CASES = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", ATTENTION | {"use_rslora": True}),
    "patterns": ("llama", ATTENTION | {"rank_pattern": {r"0\..*q_proj": 4}, "alpha_pattern": {"v_proj": 3}}),
    "some layers": ("llama", ATTENTION | {"layers_to_transform": [1]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "embedding": ("llama", EMBEDDING),
    "convolution": ("resnet", {"target_modules": ["convolution"]}),
    "dora": ("llama", {"target_modules": ["up_proj", "embed_tokens"], "use_dora": True}),
    "dora turned": ("gpt2", {"target_modules": ["c_fc"], "use_dora": True, "fan_in_fan_out": True}),
    "dora convolution": ("vit", {"target_modules": ["projection"], "use_dora": True}),
    "lora_bias": ("vit", ATTENTION | {"lora_bias": True}),
    "all biases": ("vit", ATTENTION | {"bias": "all", "modules_to_save": ["classifier"]}),
    "own biases": ("vit", ATTENTION | {"bias": "lora_only"}),
    "saved modules": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tokens": ("llama", ATTENTION | {"trainable_token_indices": [7, 3]}),
    "renamed head": ("neox", {"target_modules": ["lm_head", "dense"]}),
    "mixtral": ("mixtral", EXPERTS | ATTENTION),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "one of the experts": ("granite", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "square experts": ("gpt_oss", EXPERTS),
    "router": ("deepseek", {"target_modules": ["o_proj"], "target_parameters": ["mlp.gate.weight"]}),
    "llava": ("llava", {"target_modules": "all-linear"}),
    "gemma3": ("gemma3", ATTENTION | {"modules_to_save": ["multi_modal_projector"]}),
    "qwen_vl": ("qwen_vl", {"target_modules": ["qkv", "q_proj", "patch_embed.proj"]}),
}


def trained(model, **options):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**({"r": 2, "lora_alpha": 8} | options)))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    return wrapped.eval()


@pytest.fixture
def prepared(tmp_path):
    """Saves a base, then its adapter as PEFT does and as a trainer's shards."""

    def prepare(model, change=lambda model: None, **options):
        model.save_pretrained(tmp_path / "base")
        change(model)
        wrapped = trained(model, **options)
        wrapped.save_pretrained(tmp_path / "adapter")
        shard(wrapped.state_dict(), tmp_path / "shards", wrapped.peft_config["default"])
        return wrapped

    return prepare


def merge(folder, source="adapter", **options):
    loadstone.convert(folder / source, folder / "out", **({"base": folder / "base", "force": True} | options))
    return folder / "out"


def logits(model):
    return model(torch.arange(8)[None]).logits


@pytest.mark.parametrize("case", CASES)
def test_a_merge_equals_peft(case, prepared, tmp_path):
    family, options = CASES[case]
    wrapped = prepared(tiny(family), **options)
    expected = wrapped.merge_and_unload()
    for source in ("adapter", "shards"):
        out = merge(tmp_path, source)
        assert stored(out).keys() == stored(tmp_path / "base").keys()
        assert names_in(out) == names_in(tmp_path / "base")
        assert_same(loaded(type(expected), out).state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-5)
    loadstone.convert(tmp_path / "shards", tmp_path / "alone")
    assert names_in(tmp_path / "alone") == ["adapter_config.json", "adapter_model.safetensors"]
    alone = {key: value for key, value in stored(tmp_path / "alone").items() if ".running_" not in key}
    twice = (".original_module.", ".modules_to_save.")
    assert_same(
        alone, {k: v for k, v in stored(tmp_path / "adapter").items() if not any(w in k for w in twice)}
    )


def test_half_precision_is_rounded_once(prepared, tmp_path):
    wrapped = prepared(tiny("llama").bfloat16(), target_modules="all-linear")
    exact = copy.deepcopy(wrapped).float().merge_and_unload().state_dict()
    assert_same(stored(merge(tmp_path)), wrapped.merge_and_unload().state_dict())
    assert_same(stored(merge(tmp_path, dtype="float32")), exact, atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        EMBEDDING,
        EMBEDDING | {"ensure_weight_tying": True},
        ATTENTION | {"modules_to_save": ["lm_head"]},
        ATTENTION | {"modules_to_save": ["embed_tokens"]},
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ATTENTION | {"trainable_token_indices": [1, 5]},
    ],
)
def test_tied_embeddings_give_the_trained_logits(options, prepared, tmp_path):
    wrapped = prepared(tiny("llama", tie_word_embeddings=True), **options)
    loadstone.convert(tmp_path / "shards", tmp_path / "alone")
    for source in ("adapter", "shards", "alone"):
        torch.testing.assert_close(
            logits(loaded(tf.LlamaForCausalLM, merge(tmp_path, source))), logits(wrapped)
        )


@pytest.mark.parametrize("tied", [False, True])
def test_a_grown_vocabulary(tied, prepared, tmp_path):
    model = tiny("llama", tie_word_embeddings=tied)
    model.config._name_or_path = model.name_or_path = str(tmp_path / "base")
    wrapped = prepared(model, lambda each: each.resize_token_embeddings(44, mean_resizing=False), **ATTENTION)
    (tmp_path / "adapter" / "tokenizer.json").write_text('"new"')
    (tmp_path / "base" / "vocab.json").write_text('"old"')
    for source in ("shards", "adapter"):
        torch.testing.assert_close(
            logits(loaded(tf.LlamaForCausalLM, merge(tmp_path, source))), logits(wrapped)
        )
    assert {"tokenizer.json", "vocab.json"} & {*names_in(tmp_path / "out")} == {"tokenizer.json"}


def test_a_classifier_on_a_language_model(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    model = tf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    wrapped = trained(model, task_type="SEQ_CLS", **ATTENTION)
    wrapped.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(
        logits(loaded(tf.AutoModelForSequenceClassification, merge(tmp_path))), logits(wrapped)
    )


def test_a_head_that_the_adapter_lacks_is_not_left_to_chance(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    model = tf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base")
    model.config.architectures = [type(model).__name__]
    wrapped = trained(model, **ATTENTION)
    shard(wrapped.state_dict(), tmp_path / "shards", wrapped.peft_config["default"], model.config)
    with pytest.raises(MismatchError, match=r"lacks score\.weight"):
        merge(tmp_path, "shards")


def test_a_config_that_names_code_though_transformers_own_class_was_trained(prepared, tmp_path):
    model = tiny("mixtral", auto_map={"AutoModelForCausalLM": "modeling_x.X"})
    loadstone.convert(shard(model.state_dict(), tmp_path / "whole", model.config), tmp_path / "export")
    wrapped = prepared(model, **EXPERTS)
    assert_same(stored(tmp_path / "export"), stored(tmp_path / "base"))
    torch.testing.assert_close(logits(loaded(type(model), merge(tmp_path))), logits(wrapped))


def test_what_training_changed_outside_the_adapter_is_kept(prepared, tmp_path):
    wrapped = prepared(tiny("resnet"), target_modules=["convolution"])
    images = torch.randn(2, 3, 16, 16)
    wrapped.train()(images)
    shard(wrapped.eval().state_dict(), tmp_path / "later", wrapped.peft_config["default"])
    loadstone.convert(tmp_path / "later", tmp_path / "alone")
    cls = tf.ResNetForImageClassification
    again = peft.PeftModel.from_pretrained(loaded(cls, tmp_path / "base"), tmp_path / "alone")
    for model in (again, loaded(cls, merge(tmp_path, "later"))):
        torch.testing.assert_close(model(images).logits, wrapped(images).logits)


def test_an_adapter_that_changed_its_base_needs_that_base(prepared, tmp_path):
    wrapped = prepared(tiny("llama"), init_lora_weights="pissa", **ATTENTION)
    with pytest.raises(UsageError, match="changed the base"):
        merge(tmp_path)
    torch.testing.assert_close(
        logits(loaded(tf.LlamaForCausalLM, merge(tmp_path, "shards"))), logits(wrapped)
    )


def test_shards_are_their_own_base_and_no_other(prepared, tmp_path):
    wrapped = prepared(tiny("mixtral"), **EXPERTS | ATTENTION)
    tiny("mixtral", seed=1).save_pretrained(tmp_path / "base")
    with pytest.raises(MismatchError, match="trained on other weights"):
        merge(tmp_path, "shards")
    wrapped.config.save_pretrained(tmp_path / "shards")
    out = merge(tmp_path, "shards", base=tmp_path / "shards")
    assert stored(out).keys() == stored(tmp_path / "base").keys()
    torch.testing.assert_close(logits(loaded(tf.MixtralForCausalLM, out)), logits(wrapped))


def test_a_quantized_base_is_merged_in_its_real_values(tmp_path):
    tiny("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "full")
    quantization = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = tf.LlamaForCausalLM.from_pretrained(tmp_path / "full", quantization_config=quantization)
    model.save_pretrained(tmp_path / "base")
    assert loadstone.convert(tmp_path / "base", tmp_path / "copy").checked_against
    wrapped = trained(model, **ATTENTION)
    wrapped.save_pretrained(tmp_path / "adapter")
    shard(wrapped.state_dict(), tmp_path / "shards", wrapped.peft_config["default"], model.config)
    with pytest.raises(UsageError, match="Pass --dtype"):
        merge(tmp_path)
    real = loaded(tf.LlamaForCausalLM, merge(tmp_path, dtype="float32"))
    # In eval mode, bitsandbytes computes in bfloat16 on a CPU that has the instructions.
    torch.testing.assert_close(logits(real), logits(wrapped.train()), atol=1e-4, rtol=0)
    full = peft.PeftModel.from_pretrained(
        loaded(tf.LlamaForCausalLM, tmp_path / "full"), tmp_path / "adapter"
    )
    expected = full.merge_and_unload().state_dict()
    for dtype in (None, "float32"):
        out = merge(tmp_path, "shards", base=tmp_path / "full", dtype=dtype)
        assert_same(loaded(tf.LlamaForCausalLM, out).state_dict(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"peft_type": "LOHA"}, "not LoRA"),
        ({"use_next_thing": True}, "use_next_thing"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "olora"}, "changed the base"),
        ({"r": 4}, "has the rank 2"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_alpha": "high"}, "not valid"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(change, problem, prepared, tmp_path):
    prepared(tiny("llama"), **ATTENTION)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(LoadstoneError, match=problem):
        merge(tmp_path)


def test_an_adapter_that_does_not_fit_is_refused(prepared, tmp_path):
    prepared(tiny("llama"), **ATTENTION)
    for other in ({"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}):
        tiny("llama", **other).save_pretrained(tmp_path / "base")
        with pytest.raises(MismatchError, match="does not fit its base"):
            merge(tmp_path)
    tiny("llama").save_pretrained(tmp_path / "base")
    save_file(
        stored(tmp_path / "adapter") | {"extra.w": torch.ones(1)},
        tmp_path / "adapter/adapter_model.safetensors",
    )
    with pytest.raises(MismatchError, match=r"no extra\.w"):
        merge(tmp_path)
    assert not (tmp_path / "out").exists()


def test_shards_need_the_adapters_config_wherever_it_lies(prepared, tmp_path):
    wrapped = prepared(tiny("llama"), **ATTENTION)
    source = tmp_path / "verl"
    wrapped.config.save_pretrained(source / "huggingface")
    torch.save(wrapped.state_dict(), source / "model_world_size_1_rank_0.pt")
    with pytest.raises(UsageError, match="adapter's config is missing"):
        loadstone.convert(source, tmp_path / "out")
    wrapped.save_pretrained(source / "lora_adapter")
    loadstone.convert(source, tmp_path / "out")
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "adapter"))
    with pytest.raises(UsageError, match="would load both"):
        merge(tmp_path)


def test_another_method_is_refused_with_a_way_that_works(tmp_path):
    wrapped = peft.get_peft_model(tiny("llama"), peft.IA3Config())
    wrapped.save_pretrained(tmp_path / "adapter")
    source = shard(wrapped.state_dict(), tmp_path / "shards", wrapped.config)
    with pytest.raises(UsageError, match="config is missing"):
        loadstone.convert(source, tmp_path / "out")
    wrapped.peft_config["default"].save_pretrained(source)
    with pytest.raises(UsageError, match=r"--include '\*\.default' --rename-key default="):
        loadstone.convert(source, tmp_path / "out")
    loadstone.convert(source, tmp_path / "out", include="*.default", rename_keys={"default": ""})
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "adapter"))


def test_an_adapter_beside_its_base_stays_or_is_merged(prepared, tmp_path):
    wrapped = prepared(tiny("llama"), **ATTENTION)
    wrapped.save_pretrained(tmp_path / "base")
    loadstone.convert(tmp_path / "base", tmp_path / "both")
    assert_same(stored(tmp_path / "both"), stored(tmp_path / "base"))
    out = merge(tmp_path, "base")
    assert "adapter_config.json" not in names_in(out)
    torch.testing.assert_close(logits(loaded(tf.LlamaForCausalLM, out)), logits(wrapped))


def test_a_plain_module_and_a_config_in_the_header(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Conv1d(4, 2, 3))
    torch.save(layers.state_dict(), tmp_path / "base.pt")
    wrapped = trained(layers, target_modules=["0", "1"])
    wrapped.save_pretrained(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    header = {"lora_adapter_metadata": json.dumps({f"unet.{key}": value for key, value in config.items()})}
    weights = {key.replace("base_model.model", "unet"): v for key, v in stored(tmp_path / "adapter").items()}
    save_file(weights, tmp_path / "lora.safetensors", header)
    expected, out = wrapped.merge_and_unload().state_dict(), tmp_path / "out.safetensors"
    for source in ("adapter", "adapter/adapter_model.safetensors", "lora.safetensors"):
        loadstone.convert(tmp_path / source, out, base=tmp_path / "base.pt", force=True)
        assert_same(load_file(out), expected, atol=1e-6)


@pytest.mark.usefixtures("no_cloud")
def test_a_merge_between_buckets_needs_no_torch(prepared, tmp_path, s3):  # noqa: F811
    expected = prepared(tiny("mixtral"), **EXPERTS | ATTENTION).merge_and_unload()
    for name in names_in(tmp_path):
        s3.put(name, (tmp_path / name).read_bytes())
    code = f"""if True:
        import sys, loadstone
        sys.modules["torch"] = sys.modules["transformers"] = None
        options = {{"storage_options": {s3.options!r}, "base": {s3.uri("base")!r}}}
        loadstone.average([{s3.uri("adapter")!r}, {s3.uri("shards")!r}], {s3.uri("out/")!r}, **options)
        loadstone.convert({s3.uri("out")!r}, {str(tmp_path / "out")!r}, **options)
    """
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr
    assert_same(loaded(type(expected), tmp_path / "out").state_dict(), expected.state_dict(), atol=1e-6)


def test_an_embedding_models_trained_modules_go_with_its_adapter(prepared, tmp_path):
    prepared(tf.BertModel(tiny("bert").config), target_modules=["query"])
    for value, name in enumerate(("base", "adapter")):
        (dense := tmp_path / name / "2_Dense").mkdir()
        (dense.parent / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
        save_file({"linear.weight": torch.full((2,), float(value))}, dense / "model.safetensors")
    loadstone.convert(tmp_path / "adapter", tmp_path / "alone")
    for folder in (merge(tmp_path), tmp_path / "alone"):
        assert stored(folder / "2_Dense")["linear.weight"].tolist() == [1, 1]
        assert "modules.json" in names_in(folder)


def test_a_classifier_with_more_labels_than_features(tmp_path):
    tf.RobertaForMaskedLM(tf.RobertaConfig(**TEXT)).save_pretrained(tmp_path / "base")
    cls = tf.RobertaForSequenceClassification
    model = cls.from_pretrained(tmp_path / "base", num_labels=30)
    wrapped = trained(model, target_modules=["query"], task_type="SEQ_CLS")
    wrapped.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(loaded(cls, merge(tmp_path))), logits(wrapped))


def test_an_adapter_of_the_language_model_alone_merges_into_its_multimodal_base(tmp_path):
    text = TEXT | {"head_dim": 8, "layer_types": ["full_attention"] * 2}
    text |= {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0}}
    whole = tf.Qwen3_5ForConditionalGeneration(tf.Qwen3_5Config(text_config=text, vision_config=QWEN_VISION))
    whole.save_pretrained(tmp_path / "base")
    wrapped = trained(tf.Qwen3_5ForCausalLM.from_pretrained(tmp_path / "base"), **ATTENTION)
    wrapped.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(loaded(type(whole), merge(tmp_path))), logits(wrapped))


def test_a_live_peft_model_takes_its_base_and_then_its_adapter(prepared, tmp_path):
    options = ATTENTION | {"use_dora": True, "modules_to_save": ["lm_head"]}
    wrapped, other = prepared(tiny("llama"), **options), trained(tiny("llama", 1), **options)
    for name in ("base", "adapter"):
        assert not loadstone.load_into(other, tmp_path / name, strict=False).unexpected_keys
    assert_same(other.state_dict(), wrapped.state_dict())


def test_an_adapter_that_lacks_what_its_config_names_is_refused(prepared, tmp_path):
    prepared(tiny("llama"), target_modules=r".*\.(q|v)_proj", modules_to_save=["lm_head"])
    whole = stored(tmp_path / "adapter")
    for part, problem in (("lm_head", "lm_head was trained"), (".1.", "no weights for them")):
        save_file(
            {k: v for k, v in whole.items() if part not in k}, tmp_path / "adapter/adapter_model.safetensors"
        )
        with pytest.raises(MismatchError, match=problem):
            merge(tmp_path)


def test_a_base_of_another_type_with_the_same_shapes_is_refused(prepared, tmp_path):
    prepared(tf.GemmaForCausalLM(tf.GemmaConfig(**TEXT, head_dim=8)), **ATTENTION)
    tiny("llama").save_pretrained(tmp_path / "base")
    with pytest.raises(MismatchError, match="trained on a GemmaForCausalLM"):
        merge(tmp_path)


def test_no_option_gives_an_adapter_that_peft_passes_over(prepared, tmp_path):
    prepared(tiny("llama"), **ATTENTION)
    loadstone.convert(
        tmp_path / "adapter", tmp_path / "out", strip_prefix="base_model.model", max_shard_size=200
    )
    assert_same(load_file(tmp_path / "out/adapter_model.safetensors"), stored(tmp_path / "adapter"))


def test_torchs_own_attention_layer(prepared, tmp_path):
    wrapped = prepared(
        tf.SiglipVisionModel(tf.SiglipVisionConfig(**VISION)), target_modules=["head.attention"]
    )
    found = loaded(tf.SiglipVisionModel, merge(tmp_path)).state_dict()
    assert_same(found, wrapped.merge_and_unload().state_dict(), atol=1e-6)
