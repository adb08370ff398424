"""Renames, trust and strict loading."""

import collections
import dataclasses
import enum
import functools
import json
import pickle
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

import loadstone
from loadstone import Stub, describe
from loadstone.checkpoints.security.presets import TORCH_NN as PRESET_NAMES
from loadstone.errors import LoadstoneWarning, MismatchError, UntrustedError, UsageError
from tests.checkpoints.helpers import call, literal, saved, stream

BUILT = []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.GELU(), nn.Dropout())
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")
        self.rnn = nn.LSTM(4, 4)

    def forward(self, x):
        return self.rnn(self.encoder(self.body(x)))[0]


class Node:
    secret = "kept"

    def method(self):
        return "bound"


class Counted:
    def __reduce__(self):
        return make_counted, (1,), {"n": 2}, iter([3]), iter([("k", 4)])


class Sink:
    def __init__(self):
        self.log = []

    def __setstate__(self, state):
        self.log.append(state)

    def append(self, item):
        self.log.append(item)

    def __setitem__(self, key, value):
        self.log.append((key, value))


def make_counted(argument):
    BUILT.append(argument)
    return Sink()


def give_print():
    return print


@dataclasses.dataclass
class Config:
    lr: float
    depth: int = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int


class Slotted:
    __slots__ = ("a", "b")


class Color(enum.Enum):
    RED = 1


class Table(dict):
    pass


class Tagged(np.ndarray):
    pass


class Marked(torch.Tensor):
    pass


Point = collections.namedtuple("Point", "x y")


def name_after(stored, rename):
    module, _, name = stored.partition(":")
    return describe(loadstone.load(stream(literal(module), literal(name), b"\x93"), rename=rename)).name


@pytest.mark.parametrize(
    ("stored", "rename", "expected"),
    [
        ("teng-ml.rnn:RNN", {"teng-ml": "teng_ml"}, "teng_ml.rnn.RNN"),
        ("__main__:Net", {"__main__": "pkg.models"}, "pkg.models.Net"),
        ("old.mod:Net", {"old.mod.Net": "new.Model"}, "new.Model"),
        ("old:Outer.Inner", {"old.Outer": "new.Shell"}, "new.Shell.Inner"),
    ],
)
def test_renames(stored, rename, expected):
    assert name_after(stored, rename) == expected


def test_rules_match_whole_components_longest_first_and_warn_when_idle():
    with pytest.warns(LoadstoneWarning) as caught:
        assert name_after("old.mod:Net", {"old": "a", "old.mod": "b", "ol": "c", "old.mod.N": "d"}) == "b.Net"
    assert [re.search("rule '(.*?)'", str(w.message))[1] for w in caught] == ["old.mod.N", "old", "ol"]


def test_renames_apply_before_trust():
    content = stream(b"cgone-pkg\nOld\n)\x81")
    rename = {"gone-pkg.Old": f"{__name__}.Node"}
    assert type(loadstone.load(content, rename=rename, trust=[Node], strict=True)) is Node
    assert type(loadstone.load(content, rename=rename, trust=["gone-pkg.Old"])) is Stub


@pytest.mark.parametrize("protocol", range(6))
def test_trusted_names_get_full_pickle_semantics(protocol):
    node = Node()
    node.me, node.other = node, Config(0.1)
    value = [node, Counted(), Color.RED, Table(a=1), Point(1, 2), np.arange(2).view(Tagged), Frozen(3)]
    trust = [Node, f"{__name__}.make_counted", Color, Table, Point, Tagged, Frozen, "builtins.getattr"]
    node, sink, *rest, tagged, frozen = loadstone.load(pickle.dumps(value, protocol), trust=trust)
    assert (type(node), node.me, type(node.other)) == (Node, node, Stub)
    assert sink.log == [3, ("k", 4), {"n": 2}]
    assert (rest, list(map(type, rest))) == (value[2:5], [Color, Table, Point])
    assert (type(tagged), tagged.tolist(), frozen) == (Tagged, [0, 1], Frozen(3))


def test_resolve_is_asked_once_for_each_unknown_name():
    asked = []

    def resolve(module, name):
        asked.append((module, name))
        return Node if name == "Node" else None

    found = loadstone.load(saved([Node(), Node(), Config(1), torch.ones(1)]), resolve=resolve)
    assert list(map(type, found)) == [Node, Node, Stub, np.ndarray]
    assert asked == [(__name__, "Node"), (__name__, "Config")]


@pytest.mark.parametrize(
    "write", [saved, pickle.dumps, lambda v: saved(v, _use_new_zipfile_serialization=False)]
)
def test_a_whole_model_runs_again(write):
    net, x = Net().eval(), torch.randn(2, 3, 4)
    found = loadstone.load(write(net), framework="torch", trust=["torch.nn", Net], strict=True)
    assert torch.equal(found(x), net(x))
    found(x).sum().backward()
    assert found.body[0].weight.grad is not None


def test_the_preset_lists_every_stock_layer():
    layers = [c for c in vars(nn).values() if isinstance(c, type) and issubclass(c, nn.Module)]
    assert {f"{c.__module__}.{c.__name__}" for c in layers} <= PRESET_NAMES


def test_the_preset_constructs_nothing():
    content = stream(call("torch.nn.modules.linear.Linear", literal(10**6), literal(10**6)))
    with pytest.raises(UntrustedError, match="does not allow"):
        loadstone.load(content, framework="torch", trust=["torch.nn"])
    assert loadstone.scan(content, trust=["torch.nn"]).verdict == "custom"


@pytest.mark.parametrize("trust", [["torch.nn"], [Net]])
def test_torch_objects_need_the_torch_framework(trust):
    with pytest.raises(UsageError, match='framework="torch"'):
        loadstone.load(saved(Net()), trust=trust)


def test_tensor_subclasses():
    value = torch.ones(2).as_subclass(Marked)
    value.unit = "m"
    for trust, cls in (([], torch.Tensor), ([Marked], Marked)):
        found = loadstone.load(saved(value), framework="torch", trust=trust)
        assert (type(found), found.unit, found.tolist()) == (cls, "m", [1, 1])


def test_strict_lists_everything_before_building_anything():
    BUILT.clear()
    content = pickle.dumps([Counted(), Node(), Config(1)])
    with pytest.raises(UntrustedError) as caught:
        loadstone.load(content, trust=[make_counted], strict=True)
    assert BUILT == []
    line = re.search(r"trust=(\[.*\])", str(caught.value))[1]
    assert line == f'["{__name__}.Config", "{__name__}.Node"]'


@pytest.mark.parametrize("name", ["os.system", "builtins.eval", "builtins.getattr", "anything.system"])
def test_strict_never_suggests_a_dangerous_name(name):
    with pytest.raises(UntrustedError) as caught:
        loadstone.load(stream(call("pkg.Net", call(name, literal("x")))), strict=True)
    assert name in str(caught.value)
    assert re.findall(r"trust=(\[.*\])", str(caught.value)) == ['["pkg.Net"]']


@pytest.mark.parametrize("content", [b"Pid\n.", b"\x80\x02\x82\x05.", b"c_codecs\nencode\n(Va\nVrot13\ntR."])
def test_strict_refuses_every_stand_in(content):
    assert type(loadstone.load(content)) is Stub
    with pytest.raises(UntrustedError):
        loadstone.load(content, strict=True)


def test_trust_gives_no_attribute_walks():
    node = b"c%s\nNode\n" % __name__.encode()
    walk = stream(literal(__name__), literal("Node.method.__globals__"), b"\x93")
    assert type(loadstone.load(walk, trust=[Node])) is Stub
    assert (
        type(loadstone.load(stream(call("builtins.getattr", node, literal("method"))), trust=[Node])) is Stub
    )
    assert loadstone.load(pickle.dumps(Node().method), trust=[Node, getattr])() == "bound"
    for attribute in ("__init__", "secret", "mro"):
        with pytest.raises(UntrustedError):
            loadstone.load(stream(call("builtins.getattr", node, literal(attribute))), trust=[Node, getattr])
    with pytest.raises(UntrustedError, match="named objects only"):
        loadstone.load(stream(call(f"{__name__}.give_print"), b")R"), trust=[give_print])


@pytest.mark.parametrize("target", ["Node", "make_counted", "BUILT", "Color"])
@pytest.mark.parametrize("change", [literal((None, {"secret": 1})) + b"b", b"Vsecret\nK\x01s", b"K\x01a"])
def test_no_state_is_set_on_trusted_names(target, change):
    BUILT.clear()
    content = stream(f"c{__name__}\n{target}\n".encode(), change)
    with pytest.raises(UntrustedError, match="set state"):
        loadstone.load(content, trust=[Node, make_counted, Color, f"{__name__}.BUILT"])
    assert (Node.secret, vars(make_counted), BUILT) == ("kept", {}, [])


def test_no_state_is_set_on_shared_results():
    content = stream(call(f"{__name__}.Color", literal(1)), literal({"_value_": 2}), b"b")
    with pytest.raises(loadstone.LoadstoneError):
        loadstone.load(content, trust=[Color])
    assert Color.RED.value == 1


def test_nested_payloads_always_go_through_our_reader(monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    content = pickle.dumps(torch.ones(1))
    trust = ["torch.storage._load_from_bytes"]
    assert loadstone.load(content, framework="torch", trust=trust, resolve=lambda *name: print).tolist() == [
        1
    ]
    for unpickler in (pickle.loads, torch.storage._load_from_bytes):
        with pytest.raises(UntrustedError, match="trust everything"):
            loadstone.load(stream(call("pkg.alias", literal(b"N."))), resolve=lambda *_, f=unpickler: f)


@pytest.mark.parametrize("trust", [True, ["*"], ["torch.*"], ["torch"], [functools.partial(print)]])
def test_there_is_no_switch_that_trusts_everything(trust):
    with pytest.raises(UsageError):
        loadstone.load(b"N.", trust=trust)


def test_a_trusted_name_that_is_gone_or_fails():
    with pytest.raises(UsageError, match=r"absent_pkg\.Net cannot be imported.*rename="):
        loadstone.load(stream(call("absent_pkg.Net")), trust=["absent_pkg.Net"])
    with pytest.raises(MismatchError, match="Color failed"):
        loadstone.load(stream(call(f"{__name__}.Color", literal(9))), trust=[Color])
    assert loadstone.load(b"N.", trust=["this.s"]) is None
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("cls", "state", "message"),
    [
        (Config, {"lr": 1}, r"does not store \(depth\)"),
        (Config, {"lr": 1, "depth": 1, "gone": 1}, "stored fields gone"),
        (Slotted, (None, {"a": 1, "c": 2}), r"\(b\).*stored fields c"),
        (Frozen, [1, 2], "has 1 fields"),
    ],
)
def test_drift_warns(cls, state, message):
    content = stream(f"c{__name__}\n{cls.__name__}\n)\x81".encode("latin-1"), literal(state), b"b")
    with pytest.warns(LoadstoneWarning, match=message):
        assert type(loadstone.load(content, trust=[cls])) is cls


class Wrapper(torch.Tensor):
    """Made as DTensor is."""

    __slots__ = ("inner",)
    bits = 16

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner, self.bits = inner, 4

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


def test_a_trusted_subclass_gets_slots_and_attributes_with_defaults():
    loaded = loadstone.load(saved(Wrapper(torch.ones(2))), framework="torch", trust=[Wrapper])
    assert (loaded.inner.tolist(), loaded.bits) == ([1, 1], 4)


class Restored:
    @classmethod
    def from_state(cls, value):
        made = cls()
        made.value = value
        return made

    def __reduce__(self):
        return self.from_state, (self.value,)


def suggested(content, **options):
    with pytest.raises(UntrustedError, match="nothing was built") as caught:
        loadstone.load(content, strict=True, **options)
    return json.loads((re.findall(r"trust=(\[.*\])", str(caught.value)) or ["[]"])[0])


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_suggested_line_works_for_methods(protocol):
    content = pickle.dumps([Node().method, Restored.from_state(3)], protocol)
    trust = suggested(content)
    method, restored = loadstone.load(content, trust=trust, strict=True)
    assert (method(), restored.value) == ("bound", 3)
    assert loadstone.scan(content, trust=trust).verdict == "data"
    assert suggested(content, trust=trust[:-1]) == [f"{__name__}.Restored.from_state"]
    with pytest.raises(UntrustedError, match="named objects only"):
        loadstone.load(content, trust=trust[:-1])


@pytest.mark.parametrize("attribute", ["__subclasses__", "system"])
def test_strict_never_suggests_a_harmful_method(attribute):
    content = stream(call("builtins.getattr", b"cpkg\nNet\n", literal(attribute)), b")R")
    assert suggested(content) == ["pkg.Net"]


def test_a_file_never_holds_the_real_getattr():
    held = loadstone.load(pickle.dumps(getattr), trust=[getattr])
    with pytest.raises(UntrustedError):
        held(Node, "__dict__")


def test_torch_classes_as_values():
    classes = [torch.Tensor, torch.FloatTensor, nn.Parameter, torch.Size, torch.device]
    assert loadstone.load(saved(classes), framework="torch", strict=True) == classes
