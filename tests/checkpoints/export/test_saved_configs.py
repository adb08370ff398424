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


def test_a_run_gives_the_scale_of_an_adapter_of_any_method(tmp_path):
    def loha(alpha):
        return get_peft_model(tiny("llama"), LoHaConfig(target_modules=["q_proj"], alpha=alpha))

    for name, build in {"lora": lambda alpha: adapted("mine", lora_alpha=alpha), "loha": loha}.items():
        Run.start(tmp_path / name).save(1, model=build(32))
        loadstone.load_into(build(32), tmp_path / name)
        with pytest.raises(MismatchError, match="other outputs"):
            loadstone.load_into(build(8), tmp_path / name)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, torch.nn.DataParallel])
def test_a_plain_save_of_a_peft_model_is_exported(tmp_path, wrap):
    tiny("llama").save_pretrained(base := tmp_path / "base")
    Run.start(tmp_path / "run").save(1, net=wrap(model := adapted(lora_alpha=32)))
    (tmp_path / "run/tokenizer.json").write_text("{}")
    loadstone.convert(tmp_path / "run", tmp_path / "merged", base=base)
    assert (tmp_path / "merged/tokenizer.json").is_file()
    assert_same_logits(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), model)
    loadstone.convert(tmp_path / "run", tmp_path / "adapter")
    assert_same_logits(PeftModel.from_pretrained(tiny("llama"), tmp_path / "adapter"), model)


def test_each_plain_save_is_exported_with_the_config_that_it_had(tmp_path):
    def exported(source, **options):
        loadstone.convert(source, tmp_path / "export", base=tmp_path / "base", force=True, **options)
        return tf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")

    (teacher := tiny("llama", 1)).save_pretrained(tmp_path / "base")
    model = tiny("llama", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    (run := Run.start(tmp_path / "run")).save(1, model=model, teacher=teacher)
    written = (run.path / "files/config.json").stat().st_mtime_ns
    run.save(2, model=model, teacher=teacher)
    assert (run.path / "files/config.json").stat().st_mtime_ns == written
    assert_same_logits(exported(run.path), model)
    assert exported(run.path, select="teacher").config.rope_parameters == teacher.config.rope_parameters
    run.restore(1, model=model)
    model.config.rope_parameters["rope_theta"] = 7.0
    run.save(2, model=model)
    saves = sorted(run.path.glob("saves/0*"))
    assert [exported(save).config.rope_parameters["rope_theta"] for save in saves] == [5, 5, 7]


def test_runs_differ_in_the_scale_of_their_adapters(tmp_path):
    for alpha in (8, 32):
        Run.start(tmp_path / str(alpha)).save(1, model=adapted(lora_alpha=alpha))
    assert loadstone.diff(tmp_path / "8", tmp_path / "32").changed_settings == ("adapter_config.json",)


def test_a_config_that_cannot_be_stored_costs_no_save(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path / "base")
    model.config.hook = object()
    with pytest.warns(loadstone.LoadstoneWarning, match="cannot be stored") as warned:
        (run := Run.start(tmp_path / "run")).save(1, model=model)
        run.save(2, model=model)
    assert run.steps == [1, 2] and len(warned) == 1
    notes = loadstone.convert(run.path, tmp_path / "export", base=tmp_path / "base").notes
    assert f"that of {tmp_path / 'base'} was taken" in notes[-1]


@pytest.mark.parametrize(
    "change",
    [{"id2label": {0: "pos", 1: "neg"}}, {"hidden_act": "relu"}, {"num_attention_heads": 4}],
    ids=lambda change: next(iter(change)),
)
def test_configs_that_give_tensors_another_meaning_have_no_mean(tmp_path, change):
    named = {"id2label": {0: "neg", 1: "pos"}}
    harmless = {"hidden_dropout_prob": 0.3, "initializer_range": 0.1, "problem_type": "regression"}
    for name, options in {"a": named, "unnamed": harmless, "b": named | change}.items():
        tiny("vit", **options).save_pretrained(tmp_path / name)
    loadstone.average([tmp_path / "a", tmp_path / "unnamed"], tmp_path / "mean")
    for out in ("other", "other.safetensors"):
        with pytest.raises(MismatchError, match=f"differ in {next(iter(change))}"):
            loadstone.average([tmp_path / name for name in ("unnamed", "a", "b")], tmp_path / out)


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("base", [None, "a"])
def test_the_mean_of_a_tied_and_an_untied_model_is_untied(tmp_path, order, base):
    a, b = tiny("llama", 1, tie_word_embeddings=True), tiny("llama", 2)
    a.save_pretrained(tmp_path / "a")
    b.save_pretrained(tmp_path / "b")
    loadstone.average([tmp_path / name for name in order], tmp_path / "mean", base=base and tmp_path / base)
    mean = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "mean")
    assert not mean.config.tie_word_embeddings
    assert_same(mean.state_dict(), {k: (a.state_dict()[k] + v) / 2 for k, v in b.state_dict().items()})


def test_adapters_that_were_compared_are_not_said_to_be_passed_over(tmp_path):
    for name in "ab":
        tiny("llama").save_pretrained(tmp_path / name)
        adapted().save_pretrained(tmp_path / name)
    difference = loadstone.diff(tmp_path / "a", tmp_path / "b")
    assert difference.equal and difference.notes == ()
