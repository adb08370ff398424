"""A folder that `convert` writes is the model that was trained, or there is a refusal."""

import argparse
import json
import random
import sys

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import loadstone
from loadstone.errors import MismatchError, UsageError
from tests.checkpoints.export import sweep
from tests.checkpoints.export.models import (
    FAMILIES,
    QWEN_VISION,
    ROPE,
    TEXT,
    assert_same,
    loaded,
    names_in,
    shard,
    stored,
    tiny,
)
from tests.checkpoints.helpers import saved


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_come_out_as_save_pretrained_writes(family, tmp_path, out, monkeypatch):
    model = tiny(family)
    model.save_pretrained(tmp_path / "base")
    expected = stored(tmp_path / "base")
    source = shard({f"module._orig_mod.{k}": v for k, v in model.state_dict().items()}, tmp_path / "ck")
    assert loadstone.convert(source, tmp_path / "like", base=tmp_path / "base").checked_against.endswith(
        "base"
    )
    assert_same(stored(tmp_path / "like"), expected)
    model.config.save_pretrained(source)
    assert loadstone.convert(source, out).checked_against.startswith(
        f"{type(model).__name__} of transformers"
    )
    assert_same(stored(out), expected)
    assert_same(loaded(type(model), out).state_dict(), model.state_dict())
    loadstone.convert(tmp_path / "base", tmp_path / "again")
    assert_same(stored(tmp_path / "again"), expected)
    without_transformers(monkeypatch)
    assert "outermost" in loadstone.convert(source, tmp_path / "alone").checked_against
    assert all((tmp_path / "alone" / n).read_bytes() == (out / n).read_bytes() for n in names_in(out))


def test_the_table_equals_transformers_on_a_sample_of_its_types():
    types = random.Random(0).sample(sorted(tf.CONFIG_MAPPING.keys()), 8)
    found = dict(sweep.outcomes([*types, "qwen3_vl_moe", "minimax", "paligemma", "internvl", "mistral3"]))
    assert {name: text for name, text in found.items() if text not in ("equal", "not built")} == {}
    assert list(found.values()).count("equal") > 15


@pytest.mark.parametrize("prefix", ["model.", "net.backbone.", "_forward_module.model."])
def test_any_wrapper_goes(prefix, tmp_path, out):
    model = tiny("llama")
    loadstone.convert(
        shard({prefix + k: v for k, v in model.state_dict().items()}, tmp_path, model.config), out
    )
    assert_same(stored(out), model.state_dict())


def test_a_wrappers_own_counter_goes_with_it(tmp_path, out):
    model = tiny("llama")
    shard(torch.optim.swa_utils.AveragedModel(model).state_dict(), tmp_path)
    config = json.dumps(model.config.to_dict(), indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_text(config, encoding="utf-8-sig")
    assert loadstone.convert(tmp_path, out).left_out == {"n_averaged": "not in the model"}
    assert_same(loaded(type(model), out).state_dict(), model.state_dict())


def test_a_quantized_base_lends_no_quantization(tmp_path, out):
    (model := tiny("llama")).save_pretrained(base := tmp_path / "base")
    (base / "config.json").write_text(
        json.dumps(config_of(base) | {"quantization_config": {"quant_method": "fp8"}})
    )
    loadstone.convert(saved(model.state_dict()), out, base=base)
    assert "quantization_config" not in config_of(out)


LAYER = "model.layers.1.mlp.up_proj"
FAULTS = {
    "lacks lm_head.weight": lambda w: {k: v for k, v in w.items() if k != "lm_head.weight"},
    f"lacks {LAYER}.weight": lambda w: {k: v for k, v in w.items() if LAYER not in k},
    r"\(12, 16\) and should have \(24, 16\)": lambda w: w | {f"{LAYER}.weight": torch.ones(12, 16)},
    "int64 and should be": lambda w: w | {f"{LAYER}.weight": torch.ones(24, 16, dtype=torch.int64)},
    "layers.2.*no place": lambda w: w | {k.replace(".1.", ".2."): v for k, v in w.items()},
    "up_proj.bias.*no place": lambda w: w | {f"{LAYER}.bias": torch.ones(24)},
    "start with|lacks": lambda w: {f"{side}.{k}": v for side in ("student", "teacher") for k, v in w.items()},
}


@pytest.mark.parametrize("problem", FAULTS)
def test_weights_that_are_not_the_configs_are_refused(problem, tmp_path, out):
    model = tiny("llama")
    model.save_pretrained(tmp_path / "base")
    source = shard(FAULTS[problem](model.state_dict()), tmp_path / "ck", model.config)
    for base in (None, tmp_path / "base"):
        with pytest.raises(MismatchError, match=problem):
            loadstone.convert(source, out, base=base, select="model")
    assert not out.exists()
    loadstone.convert(source, tmp_path / "raw.safetensors", select="model")


def test_the_plain_faults_need_no_transformers(tmp_path, out, monkeypatch):
    model = tiny("llama")
    weights = model.state_dict()
    sources = {
        "1 of 2 layers": {k: v for k, v in weights.items() if ".1." not in k},
        "lacks norm": {k: v for k, v in weights.items() if k != "model.norm.weight"},
        "lacks lm_head": FAULTS["lacks lm_head.weight"](weights),
        "should start with lm_head, model": {
            k.replace("model.", "a.").replace("lm_", ""): v for k, v in weights.items()
        },
    }
    folders = {text: shard(each, tmp_path / text, model.config) for text, each in sources.items()}
    without_transformers(monkeypatch)
    for problem, folder in folders.items():
        with pytest.raises(MismatchError, match=problem):
            loadstone.convert(folder, out)


def test_a_config_cannot_ask_for_a_huge_model(tmp_path, out):
    tiny("vit").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config_of(tmp_path) | {"num_hidden_layers": 10**9}))
    with pytest.raises(MismatchError, match="num_hidden_layers=1000000000"):
        loadstone.convert(tmp_path, out)


def test_published_files_with_more_or_fewer_keys_pass(tmp_path):
    config = tiny("bert").config
    models = {
        "no pooler": tf.BertModel(config, add_pooling_layer=False),
        "two heads": tf.BertForPreTraining(config),
        "no head": tf.BertModel(config),
    }
    for name, model in models.items():
        model.save_pretrained(folder := tmp_path / name)
        old = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in stored(folder).items()}
        save_file(old, folder / "model.safetensors")
        named = config_of(folder) | ({"architectures": ["BertForMaskedLM"]} if "head" in name else {})
        (folder / "config.json").write_text(json.dumps(named))
        assert "transformers" in loadstone.convert(folder, tmp_path / f"{name} out").checked_against
        assert_same(stored(tmp_path / f"{name} out"), old)


def test_a_type_of_unknown_layout_is_refused(tmp_path, out):
    model = tiny("mixtral")
    source = shard(model.state_dict(), tmp_path)
    (source / "config.json").write_text(json.dumps({"model_type": "next_moe", "architectures": ["NextMoe"]}))
    with pytest.raises(UsageError, match="published layout of next_moe"):
        loadstone.convert(source, out)


def test_an_output_layer_that_was_trained_apart_is_untied(tmp_path, out):
    model = tiny("llama", tie_word_embeddings=True)
    weights = model.state_dict() | {"lm_head.weight": torch.randn(40, 16)}
    loadstone.convert(shard(weights, tmp_path, model.config), out)
    assert config_of(out)["tie_word_embeddings"] is False
    assert_same(loaded(type(model), out).state_dict(), weights)


def test_what_a_model_holds_in_float32_stays_so(tmp_path, out):
    model, key = tiny("deepseek"), "model.layers.1.mlp.gate.e_score_correction_bias"
    model.state_dict()[key].copy_(bias := torch.tensor([5.001, 5.004, 5.008, 5.012]))
    model.save_pretrained(source := tmp_path / "source")
    loadstone.convert(source, out, dtype="bfloat16")
    expected = type(model).from_pretrained(source, dtype=torch.bfloat16).state_dict()
    assert_same(loaded(type(model), out).state_dict(), expected)
    assert {k for k, v in stored(out).items() if v.dtype == torch.float32} == {key, f"{key[:24]}weight"}
    file = tmp_path / "one.safetensors"
    loadstone.convert(source / "model.safetensors", file, dtype="bfloat16", keep_dtype="*.norm")
    assert (
        torch.equal(load_file(file)[key], bias)
        and load_file(file)["model.norm.weight"].dtype == torch.float32
    )


def test_an_embedding_models_subfolders_come_along(tmp_path, out):
    source = tmp_path / "source"
    tf.BertModel(tiny("bert").config).save_pretrained(source)
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    files = {"modules.json": modules, "1_Pooling/config.json": {"cls": True}, "2_Dense/config.json": {}}
    files |= {"sentence_bert_config.json": {"max_seq_length": 8}, "hf_quant_config.json": {}}
    files |= {"second_tokenizer/tokenizer_config.json": {}, "second_tokenizer/tokenizer.json": {}}
    files |= {"tokenizer_config.json": {"words_file": "words.tsv"}, "words.tsv": 1, "head_config.json": {}}
    private = {
        "onnx/config.json": config_of(source),
        "rows.json": [],
        "job_config.json": {"password": "hunter2"},
    }
    for name, content in (files | private).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps(content))
    torch.save(dense := {"linear.weight": torch.randn(4, 16)}, source / "2_Dense" / "pytorch_model.bin")
    tiny("bert").save_pretrained(source / "checkpoint-1")
    result = loadstone.convert(source, out)
    assert names_in(out) == sorted([*files, "config.json", "model.safetensors", "2_Dense/model.safetensors"])
    assert sorted(result.not_copied) == ["checkpoint-1/", "job_config.json", "onnx/", "rows.json"]
    assert_same(stored(out / "2_Dense"), dense)


@pytest.mark.parametrize(
    "name", ["back.pt", "back.CKPT", "pytorch_model.bin", "back.gguf", "a.onnx", "a.mlx"]
)
def test_a_suffix_tells_the_truth(name, tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    for source in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(UsageError, match="names another format"):
            loadstone.convert(source, tmp_path / name)
    assert names_in(tmp_path) == ["model.safetensors"]


def test_secrets_stay_behind(tmp_path, out):
    token = "hf_" + "aB3dE" * 7
    args = argparse.Namespace(
        hub_token="hf_DUMMY", db="postgres://me:hunter2@db/x", data="/home/ada/x", max_tokens=9
    )
    first, second = tmp_path / "model.safetensors", tmp_path / "b.safetensors"
    result = loadstone.convert(saved({"model": {"w": torch.ones(1)}, "args": args}), first)
    assert "args.hub_token" in result.notes[0]
    assert loadstone.open(first).metadata()["args"]["max_tokens"] == 9
    save_file({"w": torch.ones(1)}, second, {"api_key": "hunter2", "dirs": '["/home/ada/x"]'})
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"token": token, "name_or_path": "/home/ada/m"})
    )
    loadstone.convert(second, tmp_path / "c.safetensors")
    loadstone.convert(tmp_path, out)
    for file in (first, tmp_path / "c.safetensors", *out.iterdir()):
        assert not any(word.encode() in file.read_bytes() for word in ("hf_", "hunter2", "/home/ada"))


def test_the_destinations_own_files_never_describe_other_weights(tmp_path, out):
    tiny("llama").save_pretrained(source := tmp_path / "source")
    tiny("llama", rms_norm_eps=0.1).config.save_pretrained(out)
    with pytest.raises(UsageError, match=r"config\.json: the file already exists"):
        loadstone.convert(source, out)
    tiny("llama", num_hidden_layers=3).config.save_pretrained(out)
    for destination in (out, out / "model.safetensors"):
        with pytest.raises(MismatchError, match="2 of 3 layers"):
            loadstone.convert((source / "model.safetensors").read_bytes(), destination)
    assert names_in(out) == ["config.json"]
    loadstone.convert(source, out, force=True)
    assert config_of(out) == config_of(source)


def test_a_models_file_does_not_go_beside_another_models_config(tmp_path, out):
    tiny("llama").save_pretrained(source := tmp_path / "source")
    file = source / "model.safetensors"
    tiny("llama", rms_norm_eps=0.1).config.save_pretrained(out)
    for destination in (out, out / "model.safetensors"):
        with pytest.raises(UsageError, match="in rms_norm_eps"):
            loadstone.convert(file, destination, force=True)
        with pytest.raises(UsageError, match="in rms_norm_eps"):
            loadstone.average([file, file], destination)
    assert names_in(out) == ["config.json"]
    tiny("llama").config.save_pretrained(out)
    loadstone.convert(file, out)
    (source / "config.json").write_text("{")
    loadstone.convert(file, out, force=True)
    assert loadstone.diff(file, out).equal


def test_no_input_is_overwritten(tmp_path):
    model = tiny("llama")
    model.save_pretrained(base := tmp_path / "base")
    source = shard(tiny("llama", 1).state_dict(), tmp_path / "ck", model.config)
    before = stored(base)
    for destination in (base, base / "model.safetensors"):
        with pytest.raises(UsageError, match="this is the base"):
            loadstone.convert(source, destination, base=base, force=True)
    assert_same(stored(base), before)
    loadstone.convert(source, source, dtype="float16")
    assert_same(
        loaded(type(model), source, dtype=torch.float16).state_dict(), tiny("llama", 1).half().state_dict()
    )


def test_a_trainers_config_gets_the_class_and_dtype_of_its_weights(tmp_path):
    model = tiny("llama")
    for number, names in enumerate((None, ["FSDPLlamaForCausalLM"])):
        model.config.architectures, model.config.dtype = names, torch.float16
        loadstone.convert(
            shard(model.state_dict(), tmp_path / "ck", model.config), out := tmp_path / str(number)
        )
        assert config_of(out)["architectures"] == ["LlamaForCausalLM"]
        assert_same(loaded(type(model), out).state_dict(), model.state_dict())


def test_a_new_head_is_not_exported_under_the_old_class(tmp_path, out):
    config = tiny("llama", tie_word_embeddings=True).config
    source = shard(tf.LlamaForSequenceClassification(config).state_dict(), tmp_path / "a", config)
    with pytest.raises(MismatchError, match=r"has no score.*LlamaForSequenceClassification or"):
        loadstone.convert(source, out)
    reader = tf.LlamaForQuestionAnswering(config)
    loadstone.convert(shard(reader.state_dict(), tmp_path / "b", config), out)
    assert config_of(out)["architectures"] == ["LlamaForQuestionAnswering"]
    assert_same(loaded(type(reader), out).state_dict(), reader.state_dict())


@pytest.mark.parametrize("size", [36, 44])
@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_vocabulary_fits_its_base_if_it_brings_its_tokenizer(size, tied, tmp_path, out):
    (model := tiny("llama", tie_word_embeddings=tied)).save_pretrained(base := tmp_path / "base")
    model.resize_token_embeddings(size, mean_resizing=False)
    source = shard(model.state_dict(), tmp_path / "ck")
    with pytest.raises(MismatchError, match=r"should have \(40, 16\)"):
        loadstone.convert(source, out, base=base)
    (source / "tokenizer.json").write_text("{}")
    loadstone.convert(source, out, base=base)
    assert_same(loaded(type(model), out).state_dict(), model.state_dict())


def test_a_model_with_its_own_code_is_checked_as_far_as_it_can_be(tmp_path, out):
    model = tiny("llama", auto_map={"AutoModel": "code.LlamaModel"})
    short = shard(FAULTS[f"lacks {LAYER}.weight"](model.state_dict()), tmp_path / "short", model.config)
    with pytest.raises(MismatchError, match=f"lacks {LAYER}"):
        loadstone.convert(short, out)
    source = shard({f"net.{key}": value for key, value in model.state_dict().items()}, tmp_path / "ck")
    (source / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}))
    with pytest.raises(UsageError, match="--strip-prefix net"):
        loadstone.convert(source, out)
    assert "not checked" in loadstone.convert(source, out, strip_prefix="net").notes[-1]
    assert_same(stored(out), model.state_dict())


def test_experts_that_are_published_with_swapped_axes(tmp_path):
    text = TEXT | {"head_dim": 8, "num_experts": 3, "moe_intermediate_size": 12, "rope_parameters": ROPE}
    config = tf.Qwen3VLMoeConfig(text_config=text, vision_config=QWEN_VISION)
    model, other = (tf.Qwen3VLMoeForConditionalGeneration(config) for _ in range(2))
    model.save_pretrained(base := tmp_path / "base")
    swapped = {k: v.mT.contiguous() if ".experts." in k else v for k, v in stored(base).items()}
    save_file(swapped, base / "model.safetensors")
    source = shard(model.state_dict(), tmp_path / "ck")
    assert loadstone.diff(source, base).equal
    loadstone.convert(source, tmp_path / "out", base=base)
    assert_same(stored(tmp_path / "out"), swapped)
    loadstone.load_into(other, base)
    assert_same(other.state_dict(), model.state_dict())


def test_random_states_are_not_offered_as_weights(tmp_path):
    weights = tiny("llama").state_dict()
    state = {
        "model": weights,
        "ema": tiny("llama", 1).state_dict(),
        "loop": {"began": {"generator": torch.get_rng_state()}},
    }
    assert loadstone.convert(saved(state), tmp_path / "a.safetensors").other_candidates == ("ema",)


def test_trained_values_that_the_loader_would_skip_are_refused(tmp_path, out):
    model = tiny("llama")
    for key in ("model.bridge.weight", "model.layers.0.self_attn.sinks"):
        source = shard(model.state_dict() | {key: torch.ones(2)}, tmp_path / key, model.config)
        with pytest.raises(MismatchError, match=f"{key}, which that model has no place for"):
            loadstone.convert(source, out)
    source = shard(model.state_dict() | {"v_head.weight": torch.ones(2)}, tmp_path / "head", model.config)
    assert "does not use v_head.weight" in loadstone.convert(source, out).notes[-1]


def test_a_base_does_not_excuse_a_config_of_other_tensors(tmp_path, out):
    (model := tiny("llama")).save_pretrained(tmp_path / "base")
    model.config.attention_bias = True
    with pytest.raises(MismatchError, match="lacks"):
        loadstone.convert(
            shard(model.state_dict(), tmp_path / "ck", model.config), out, base=tmp_path / "base"
        )


def test_a_config_never_stores_or_loads_the_weights_in_another_way(tmp_path, out):
    model = tiny("llama", quantization_config={"quant_method": "fp8"}, dtype="float16").half()
    loadstone.convert(source := shard(model.state_dict(), tmp_path / "ck", model.config), out)
    assert_same(loaded(type(model), out).state_dict(), model.state_dict())
    with pytest.raises(UsageError, match="does not describe the result"):
        loadstone.convert(source, out / "model.safetensors", dtype="bfloat16", force=True)
