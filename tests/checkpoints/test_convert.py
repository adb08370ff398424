import argparse
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import loadstone
from loadstone.errors import FormatError, LimitError, LoadstoneError, UsageError
from loadstone.tensors import storage, tensor
from loadstone.tensors.dtypes import BY_SAFETENSORS
from tests.checkpoints.helpers import bytes_of, saved


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.safetensors"


def assert_written(path, expected):
    found = load_file(path)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape)
        assert bytes_of(found[key]) == bytes_of(value)


@pytest.mark.parametrize("piece", [16, 1 << 22])
def test_strided_and_tied_weights(piece, out, monkeypatch):
    monkeypatch.setattr(storage, "STREAM_CHUNK", piece)
    monkeypatch.setattr(tensor, "STREAM_CHUNK", piece)
    base = torch.randn(3, 4, 5)
    weights = {"a": base, "tied": base, "t": base.permute(2, 0, 1), "row": base[1], "one": base[0, 0, 1]}
    weights |= {"wide": base[0, 0].expand(2, 5), "none": base[:0], "c": torch.tensor([1j]).conj()}
    value = {"state_dict": weights, "optimizer": {"m": torch.ones(2)}, "args": argparse.Namespace(lr=0.1)}
    result = loadstone.convert(saved(value), out)
    assert_written(out, weights)
    assert (result.selected, result.tied) == ("state_dict", {"tied": "a"})
    assert result.left_out == {"optimizer.m": "not selected"}
    assert loadstone.open(out).metadata() == {"args": {"lr": 0.1}}
    with safe_open(out, "pt") as file:
        assert file.metadata()["format"] == "pt"


def test_every_dtype_that_safetensors_has(out):
    raw = torch.ones(2, 8, dtype=torch.uint8)
    weights = {d.name: raw.clone().view(getattr(torch, d.name)) for d in BY_SAFETENSORS.values()}
    loadstone.convert(saved(weights), out)
    for found in (load_file(out), loadstone.load(out, framework="torch")):
        assert {k: (v.dtype, v.shape) for k, v in found.items()} == {
            k: (v.dtype, v.shape) for k, v in weights.items()
        }


def test_a_bare_tensor(out):
    loadstone.convert(saved(torch.ones(2)), out)
    assert_written(out, {"tensor": torch.ones(2)})


@pytest.mark.parametrize("dtype", ["bf16", "float16", torch.float32, np.float64])
def test_dtype_rounds_like_torch_and_spares_integers(dtype, out):
    weights = {"f": torch.randn(999), "d": torch.randn(999).double(), "b": torch.randn(9).bfloat16()}
    loadstone.convert(saved(weights | {"i": torch.arange(3)}), out, dtype=dtype)
    target = load_file(out)["f"].dtype
    assert str(target)[-2:] == str(getattr(dtype, "__name__", dtype))[-2:]
    assert_written(out, {key: value.to(target) for key, value in weights.items()} | {"i": torch.arange(3)})


def test_overflow_is_refused(out):
    source = saved({"w": torch.tensor([7e4, float("inf")]), "mask": torch.tensor([float("-inf")])})
    with pytest.raises(UsageError, match="w holds 70000, which is too large for float16"):
        loadstone.convert(source, out, dtype="float16")
    assert not out.exists()
    loadstone.convert(source, out, dtype="float16", keep_dtype="w")
    assert (load_file(out)["w"].dtype, load_file(out)["mask"].dtype) == (torch.float32, torch.float16)


def test_strip_prefix(out):
    one = torch.ones(1)
    loadstone.convert(saved({"module.a": one, "modules.b": one}), out, strip_prefix="module")
    assert_written(out, {"a": one, "modules.b": one})
    for weights, problem in (({"module.a": one, "a": one}, "two tensors"), ({"a": one}, "No key starts")):
        with pytest.raises(UsageError, match=problem):
            loadstone.convert(saved(weights), out, strip_prefix="module.", force=True)


@pytest.mark.filterwarnings("ignore:.*quantiz.*:UserWarning")
def test_what_safetensors_lacks_is_split_or_refused(out):
    weights = {
        "q": torch.quantize_per_tensor(torch.tensor([1.0]), 0.1, 3, torch.qint8),
        "s": torch.eye(2).to_sparse(),
        "m": torch.empty(2, device="meta"),
        "z": torch.ones(1, dtype=torch.complex128),
    }
    for exclude, problem in (("m", "z is complex128"), ("z", "meta device")):
        with pytest.raises(LoadstoneError, match=problem):
            loadstone.convert(saved(weights), out, exclude=exclude)
    result = loadstone.convert(saved(weights), out, dtype="float16", exclude=["m", "z"])
    found = load_file(out)
    assert (found["q"].tolist(), found["q.q_scale"].item(), found["q.q_zero_point"].item()) == ([13], 0.1, 3)
    assert found["s.indices"].tolist() == [[0, 1], [0, 1]]
    assert result.left_out.keys() == {"m", "z"}


def test_transformers_loads_the_shards(tmp_path, out):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)).eval()
    model.config.save_pretrained(tmp_path)
    out.write_bytes(b"an older model, which transformers would prefer to the shards")
    result = loadstone.convert(saved(model), out, max_shard_size="3KB", force=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(result.files) > 3
    assert index["metadata"]["total_size"] == result.nbytes
    ids = torch.arange(5)[None]
    assert torch.equal(GPT2LMHeadModel.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    assert list(loadstone.load(tmp_path)) == list(model.state_dict())


def test_nothing_is_overwritten_by_accident(out):
    loadstone.convert(saved({"a": torch.ones(1)}), out)
    before = out.read_bytes()
    with pytest.raises(UsageError, match="--force"):
        loadstone.convert(saved({"b": torch.ones(1)}), out)
    with pytest.raises(UsageError, match="this is the source"):
        loadstone.convert(out, out, force=True)
    sevens = {"a": torch.ones(4), "b": torch.full((64,), 7, dtype=torch.uint8)}
    with pytest.raises(FormatError, match="CRC"):
        loadstone.convert(saved(sevens).replace(b"\7" * 64, b"\6" * 64), out, force=True, max_shard_size=16)
    assert (out.read_bytes(), list(out.parent.iterdir())) == (before, [out])


def test_views_cannot_fill_the_disk(out):
    wide = torch.ones(1).expand(50_000_000)
    with pytest.raises(LimitError, match="max_tensor_bytes"):
        loadstone.convert(saved([wide] * 100), out)


def test_the_scale_of_a_quantized_layer_is_never_cast(out):
    scale = torch.tensor(1e-9)
    weights = {"fc.scale": scale, "fc.zero_point": torch.tensor(3), "norm.scale": torch.ones(1)}
    loadstone.convert(saved(weights), out, dtype="float16")
    assert_written(out, weights | {"norm.scale": torch.ones(1).half()})
