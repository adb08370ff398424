"""Paths, the choice of weights, and metadata."""

import argparse
import collections
import enum
import json
import pathlib
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

import loadstone
from loadstone.errors import UsageError
from tests.checkpoints.helpers import assert_same, saved

ONE = torch.ones(2)


def opened(value):
    return loadstone.open(saved(value))


def layer():
    return nn.Linear(2, 2).state_dict()


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Mode(enum.Enum):
    FAST = "fast"


def test_every_tensor_has_a_path():
    shared = {"w": ONE}
    value = {"list": [ONE, (ONE,)], 3: Holder(x=ONE), "a": shared, "b": shared, ONE: np.ones(1), "set": {ONE}}
    value["self"] = value
    expected = ["list.0", "list.1.0", "3.x", "a.w", "b.w", "#4", "#key4", "set.0"]
    assert list(opened(value).tensors) == expected


def test_colliding_paths_are_numbered():
    tensors = opened({"a.b": ONE, "a": {"b": ONE * 2}, "a.b#2": ONE * 3, 1: ONE, "1": ONE}).tensors
    assert {path: t.numpy()[0] for path, t in tensors.items()} == {
        "a.b": 1,
        "a.b#3": 2,
        "a.b#2": 3,
        "1": 1,
        "1#2": 1,
    }


@pytest.mark.parametrize(
    ("others", "key"),
    [
        (["model", "ema"], "state_dict"),
        (["ema", "optimizer"], "model"),
        (["model_ema"], "model_state_dict"),
        (["optimizer_state_dict", "hyper_parameters"], "my_own_name"),
        ([], "ema"),
    ],
)
def test_conventions(others, key):
    value = {name: layer() for name in [*others, key]} | {"epoch": 3, "best": torch.tensor(0.5)}
    assert_same(opened(value).state_dict(framework="torch"), value[key])


def test_an_empty_convention_is_passed_over_and_wrappers_nest():
    weights = layer()
    assert list(opened({"model": None, "ema": weights}).state_dict()) == list(weights)
    assert list(opened({"model": {"state_dict": weights, "ema": layer()}}).state_dict()) == list(weights)


def test_a_module_is_not_searched_for_conventions():
    net = nn.ModuleDict({"model": nn.Linear(1, 1), "head": nn.Linear(1, 1)})
    assert list(opened(net).state_dict()) == list(net.state_dict())


def test_without_a_convention_the_candidates_are_listed():
    value = {"G": layer(), "D": nn.Linear(2, 1)}
    with pytest.raises(UsageError, match=r"'G', 'D'.*select="):
        opened(value).state_dict()
    assert opened(value).state_dict("D")["weight"].shape == (1, 2)
    assert list(opened(value).state_dict("")) == ["G.weight", "G.bias", "D.weight", "D.bias"]
    with pytest.raises(UsageError, match=r"no tensors under 'E'.*'G', 'D'"):
        opened(value).state_dict("E")


def test_select_reaches_into_dotted_keys():
    checkpoint = opened({"state_dict": {"encoder.fc.weight": ONE, "decoder.weight": ONE}})
    assert list(checkpoint.state_dict("state_dict.encoder")) == ["fc.weight"]
    assert list(checkpoint.state_dict("state_dict.decoder.weight")) == ["state_dict.decoder.weight"]


def test_a_whole_module_gives_the_live_keys():
    block = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.BatchNorm2d(2))
    net = nn.ModuleDict({"a": block, "again": block, "rnn": nn.LSTM(2, 2), "list": nn.ParameterList([ONE])})
    net.register_buffer("kept", ONE)
    net.register_buffer("transient", ONE, persistent=False)
    net.register_module("absent", None)
    net.plain = torch.zeros(1)
    checkpoint = opened({"model": net})
    assert_same(checkpoint.state_dict(framework="torch"), dict(net.state_dict()))
    assert {"model.transient", "model.plain", "model.a.0.weight"} <= checkpoint.tensors.keys()
    assert checkpoint.tree["model"].rnn.weight_ih_l0.shape == (8, 2)
    weights = checkpoint.state_dict()
    assert np.shares_memory(weights["a.0.weight"], weights["again.0.weight"])


def test_metadata_is_plain_json():
    loop = []
    loop.append(loop)
    args = argparse.Namespace(
        lr=np.float32(0.5), out=pathlib.PurePosixPath("/a"), mode=Mode.FAST, tags={"b", "a"}
    )
    value = {"args": args, "model": layer(), 1: float("inf"), "h": Holder(n=(1, ONE)), "loop": loop}
    value |= {"dtype": torch.half, "counts": collections.Counter("aa"), "big": 2**20_000}
    metadata = opened(value).metadata()
    assert json.loads(json.dumps(metadata, allow_nan=False)) == metadata
    assert metadata == {
        "args": {"lr": 0.5, "out": "/a", "mode": "fast", "tags": ["a", "b"]},
        "1": "Infinity",
        "h": {"n": [1, None]},
        "loop": ["<cycle>"],
        "dtype": "torch.float16",
        "counts": {"a": 2},
        "big": hex(2**20_000),
    }


def test_a_file_without_weights():
    checkpoint = loadstone.open(pickle.dumps(["a"]))
    assert checkpoint.metadata() == {"value": ["a"]}
    with pytest.raises(UsageError, match="no weights"):
        checkpoint.state_dict()


def flat(state_dict):
    """A live state dict as ours spells it: tensors only, with tuples numbered."""
    entries = {}
    for key, value in state_dict.items():
        parts = {f"{key}.{n}": part for n, part in enumerate(value)} if type(value) is tuple else {key: value}
        entries |= {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}
    return entries


def quantized(net):
    net = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Conv2d(1, 2, 1), nn.Flatten(), net)
    net.qconfig = torch.ao.quantization.get_default_qconfig(torch.backends.quantized.engine)
    torch.ao.quantization.prepare(net, inplace=True)(torch.rand(4, 1, 1, 1))
    return torch.ao.quantization.convert(net)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        quantized,
        lambda net: torch.ao.quantization.quantize_dynamic(net),
        lambda net: torch.compile(net, backend="eager"),
        torch.fx.symbolic_trace,
    ],
)
def test_modules_that_pickle_in_their_own_way_give_the_live_keys(wrap):
    net = wrap(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    expected = flat(net.state_dict())
    for value in (net, {"student": net, "epoch": 1}):
        found = opened(value).state_dict(framework="torch")
        assert list(found) == list(expected)
        assert all(torch.equal(found[key], expected[key]) for key in expected)


def test_an_optimizer_is_known_by_its_content():
    net = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(net.parameters())
    net(ONE).sum().backward()
    optimizer.step()
    for other in (optimizer, optimizer.state_dict(), torch.optim.lr_scheduler.StepLR(optimizer, 1)):
        assert list(opened({"G": net.state_dict(), "adam": other}).state_dict()) == ["weight", "bias"]
    assert "state.1.exp_avg" in opened(optimizer.state_dict()).state_dict("")
    generators = {"python": (3, (1, 2)), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    state = optimizer.state_dict()
    for value in (state, [state, state], {"optimizer": state, "epoch": 1}, generators, {"a": generators}):
        with pytest.raises(UsageError, match="holds no weights"):
            opened(value).state_dict()
    beside = {"fc.weight": ONE, "optimizer": {"state.fc.weight.exp_avg": ONE}, "adam": state, "r": generators}
    assert list(opened(beside).state_dict()) == ["fc.weight"]


@pytest.mark.parametrize("key", ["params", "model", "dataset"])
@pytest.mark.parametrize("kind", [dict, argparse.Namespace, Holder])
def test_settings_with_an_array_are_not_the_weights(key, kind):
    value = {key: kind(name="net", depth=3, mean=np.ones(3)), "generator": layer()}
    assert list(opened(value).state_dict()) == ["weight", "bias"]


class EasyDict(dict):
    def __init__(self, **values):
        super().__init__(values)
        vars(self).update(values)


def test_a_value_that_is_both_attribute_and_item_has_one_path():
    assert list(opened(EasyDict(w=ONE)).tensors) == ["w"]


def test_metadata_shows_content_without_bookkeeping():
    pydantic_like = Holder()
    vars(pydantic_like).update({"__dict__": {"ids": {10, 2}}, "__pydantic_extra__": None})
    assert opened({"config": pydantic_like}).metadata() == {"config": {"ids": [2, 10]}}


def test_a_conventional_key_does_not_hide_the_weights_beside_it():
    inner = {"a.weight": ONE, "b.weight": ONE, "state_dict": {"x": ONE}}
    for value in (inner, {"model": inner}):
        assert list(opened(value).state_dict()) == ["a.weight", "b.weight", "state_dict.x"]
    scaler = {"loss_scale": torch.tensor(2.0)}
    assert list(opened({"model": layer(), "state_dict": scaler}).state_dict()) == ["weight", "bias"]
    assert list(opened({"state_dict": dict(layer()), "mean": ONE, "std": ONE}).state_dict()) == [
        "weight",
        "bias",
    ]
    for value in (
        {"model": layer(), "state_dict": {"loss_scale": ONE}},
        {"generator": dict(layer()), "state_dict": scaler},
        {"model": {"a": ONE, "b": ONE}, "state_dict": {"x": ONE}},
        {"a": ONE, "b": ONE, "state_dict": {"x": ONE}},
        {"head.weight": ONE, "state_dict": layer()},
        {"net": {"fc.weight": torch.ones(8, 8)}, "state_dict": {"ema.decay": ONE}},
    ):
        with pytest.raises(UsageError, match=r"several sets.*'state_dict'"):
            opened(value).state_dict()


def test_a_jax_tree_goes_by_its_full_paths():
    dense = {"kernel": np.ones((2, 2)), "bias": np.ones(2)}
    two = {"Dense_0": dense, "Dense_1": dense, "Dropout_0": {}}
    keys = ["Dense_0.kernel", "Dense_0.bias", "Dense_1.kernel", "Dense_1.bias"]
    cases = [
        (two, keys),
        ({"params": two, "batch_stats": {"BatchNorm_0": {"mean": np.ones(2)}}}, [*keys, "BatchNorm_0.mean"]),
        ({"params": two, "opt_state": {"mu": two}, "step": 3}, keys),
        ({"model": two, "ema": two}, keys),
        ({"enc": {"Dense_0": {"kernel": np.ones(2)}}}, ["enc.Dense_0.kernel"]),
        (
            {"params": {"model": {"kernel": np.ones(2)}, "head": dense}},
            ["model.kernel", "head.kernel", "head.bias"],
        ),
        (
            {"mlp/~/linear": {"w": np.ones(2)}, "mlp/~/out": {"w": np.ones(2)}},
            ["mlp/~/linear.w", "mlp/~/out.w"],
        ),
    ]
    for value, expected in cases:
        assert list(loadstone.open(pickle.dumps(value)).state_dict()) == expected


def test_paddle_pairs_go_by_their_keys():
    weights = {"fc.weight": ("linear_0.w_0", np.ones((2, 2))), "fc.bias": ("linear_0.b_0", np.zeros(2))}
    for value in (weights, {"model": weights}):
        assert_same(loadstone.open(pickle.dumps(value)).state_dict(), {k: v[1] for k, v in weights.items()})


def test_stylegan_modules_give_the_live_keys(monkeypatch):
    def _reconstruct_persistent_obj(meta):
        raise AssertionError("it was called")

    class Persistent(nn.ModuleDict):
        def __reduce__(self):
            meta = {"type": "class", "module_src": "x = 1", "class_name": "G", "state": vars(self)}
            return _reconstruct_persistent_obj, (meta,)

    _reconstruct_persistent_obj.__module__ = "torch_utils.persistence"
    _reconstruct_persistent_obj.__qualname__ = "_reconstruct_persistent_obj"
    for name in ("torch_utils", "torch_utils.persistence"):
        monkeypatch.setitem(
            sys.modules, name, Holder(_reconstruct_persistent_obj=_reconstruct_persistent_obj)
        )
    net = Persistent({"mapping": Persistent({"fc": nn.Linear(2, 2)})})
    net.register_buffer("w_avg", ONE)
    net.register_buffer("transient", ONE, persistent=False)
    assert_same(opened({"G_ema": net}).state_dict(framework="torch"), dict(net.state_dict()))
    assert list(opened({"G": net, "G_ema": net}).state_dict("G_ema.mapping")) == ["fc.weight", "fc.bias"]


def test_the_versions_of_layers_are_kept():
    net = nn.ModuleDict({"enc": nn.Sequential(nn.BatchNorm1d(2)), "encoder": nn.Linear(1, 1)})
    checkpoint = opened({"model": net.state_dict(), "epoch": 1})
    assert checkpoint.state_dict(framework="torch")._metadata == net.state_dict()._metadata
    assert checkpoint.state_dict("model.enc")._metadata == net["enc"].state_dict()._metadata
    assert checkpoint.state_dict("")._metadata["model.enc.0"] == {"version": 2}
