import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import loadstone
from loadstone.cli.main import build_app
from loadstone.errors import MismatchError, UsageError
from tests.checkpoints.export.models import assert_same, loaded, shard, stored, tiny
from tests.checkpoints.export.test_merge import ATTENTION, trained
from tests.checkpoints.helpers import saved


@pytest.fixture
def out(tmp_path):
    return tmp_path / "mean.safetensors"


def mean(models, shares=None):
    shares = shares or [1] * len(models)
    return {
        k: sum(s * m[k].double() for s, m in zip(shares, models, strict=True)) / sum(shares)
        for k in models[0]
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shares", [None, [1, 0.25, 3], [0, 2, 0]])
def test_the_mean_is_rounded_once(dtype, shares, out):
    torch.manual_seed(0)
    same = {
        "frozen": torch.randn(999).to(dtype),
        "large": torch.full((3,), torch.finfo(dtype).max, dtype=dtype),
    }
    same |= {"ids": torch.tensor([2**60 + 1, 3]), "mask": torch.tensor([True, False])}
    models = [{"w": torch.randn(50, 40).to(dtype).T, "one": torch.randn(()).to(dtype)} for _ in range(3)]
    sources = [saved(model | same | {"count": torch.tensor(n)}) for n, model in enumerate(models)]
    loadstone.average(sources, out, weights=shares)
    found = load_file(out)
    assert_same({key: found[key] for key in same}, same)
    assert found["count"].item() == 2
    for key, exact in mean(models, shares).items():
        assert found[key].dtype == dtype
        assert ((found[key] - exact).abs() <= 0.501 * torch.finfo(dtype).eps * exact.abs() + 1e-7).all()


def test_formats_and_layouts_mix(tmp_path):
    models = [tiny("mixtral", seed, tie_word_embeddings=True) for seed in range(4)]
    states = [model.state_dict() for model in models]
    torch.save({f"module.{key}": value for key, value in states[0].items()}, tmp_path / "a.pt")
    models[1].save_pretrained(tmp_path / "b")
    shard(states[2], tmp_path / "c")
    run = loadstone.Run.create(tmp_path, name="run")
    run.save(1, model=models[3])
    run.close()
    sources = [tmp_path / "a.pt", tmp_path / "b", tmp_path / "c", *(tmp_path / "run" / "saves").glob("0*")]
    words = ["average", *map(str, sources), "-o", str(tmp_path / "out"), "--weights", "1,2,3,4"]
    result = CliRunner().invoke(build_app(["average", "convert"]), words, catch_exceptions=False)
    assert "Checked against MixtralForCausalLM" in result.output
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "b").keys()
    found = loaded(tf.MixtralForCausalLM, tmp_path / "out").state_dict()
    assert_same(found, {key: value.float() for key, value in mean(states, [1, 2, 3, 4]).items()}, atol=1e-7)


def test_dtypes_that_differ_give_float32(out):
    sources = [saved({"w": torch.tensor([1.0]).bfloat16()}), saved({"w": torch.tensor([1.001]).half()})]
    loadstone.average(sources, out)
    assert_same(load_file(out), {"w": (torch.tensor([1.001]).half().float() + 1) / 2})


def test_quantized_weights_are_averaged_in_their_real_values(tmp_path, out):
    sources = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for file, value, scale in zip(sources, (1.0, 8.0), (4.0, 1.0), strict=True):
        weight = torch.full((2, 2), value).to(torch.float8_e4m3fn)
        save_file({"fc.weight": weight, "fc.weight_scale": torch.tensor(scale)}, file)
    with pytest.raises(UsageError, match="Pass --dtype"):
        loadstone.average(sources, out)
    loadstone.average(sources, out, dtype="float16")
    assert_same(load_file(out), {"fc.weight": torch.full((2, 2), 6.0).half()})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_are_merged_first(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    sources, merged = [tmp_path / "1", tmp_path / "2"], []
    for rank, folder in enumerate(sources, 1):
        (wrapped := trained(tiny("llama"), r=rank, **ATTENTION)).save_pretrained(folder)
        merged.append(wrapped.merge_and_unload().state_dict())
    for destination in ("out", "out.safetensors"):
        with pytest.raises(UsageError, match="Pass --base"):
            loadstone.average(sources, tmp_path / destination)
    loadstone.average(sources, tmp_path / "out", base=tmp_path / "base")
    assert_same(
        stored(tmp_path / "out"), {key: value.float() for key, value in mean(merged).items()}, atol=1e-6
    )


def test_what_has_no_mean_is_refused(tmp_path, out):
    first = {"w": torch.ones(2), "ids": torch.arange(2)}
    for other, problem in (
        ({"w": torch.ones(2)}, "differ in their keys"),
        (first | {"w": torch.ones(1, 2)}, r"shape=\(1, 2\)"),
        (first | {"w": torch.arange(2)}, "int64"),
        (first | {"ids": torch.arange(2) + 1}, "have no mean"),
    ):
        with pytest.raises(MismatchError, match=problem):
            loadstone.average([saved(first), saved(other)], out)
    for shares in ([1], [1, -1], [0, 0], [1, np.nan], "12", 3):
        with pytest.raises(UsageError, match="weights must be 2 numbers"):
            loadstone.average([saved(first)] * 2, out, weights=shares)
    for sources in ("a.pt", [saved(first)]):
        with pytest.raises(UsageError, match="two or more"):
            loadstone.average(sources, out)
    save_file(first, out)
    with pytest.raises(UsageError, match="this is the source"):
        loadstone.average([saved(first), out], out, force=True)


def test_configs_that_differ_are_named_and_the_dtype_is_the_means(tmp_path):
    tiny("llama").half().save_pretrained(a := tmp_path / "a")
    tiny("llama", 1, attention_dropout=0.1).save_pretrained(b := tmp_path / "b")
    assert "differ in attention_dropout" in loadstone.average([a, b], tmp_path / "mean").notes[-1]
    assert_same(loaded(tf.LlamaForCausalLM, tmp_path / "mean").state_dict(), stored(tmp_path / "mean"))
    assert "differs in attention_dropout." in loadstone.diff(a, b).notes[0]
