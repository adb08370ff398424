import collections
import copy
import dataclasses
import enum
import pickle

import numpy as np
import pytest

import loadstone
from loadstone import Stub, describe
from loadstone.errors import StubError
from tests.checkpoints.helpers import call, literal, stream


@dataclasses.dataclass
class Settings:
    name: str = "run"
    args: int = 1
    state: object = None


class Slotted:
    __slots__ = ("x",)


class Table(dict):
    pass


class Row(list):
    pass


class Tagged(np.ndarray):
    pass


class Keyword:
    def __getnewargs_ex__(self):
        return (1,), {"flag": True}


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("protocol", range(6))
def test_a_stand_in_keeps_everything(protocol):
    settings = Settings()
    settings.state = settings
    table, row, tagged = Table(a=1), Row([2]), np.arange(2).view(Tagged)
    table.note = "kept"
    found = loadstone.load(pickle.dumps([settings, table, row, Settings, {Point(1, 2): 3}, tagged], protocol))
    settings, table, row, cls, keyed, tagged = found
    assert (settings.name, settings.args, settings.state) == ("run", 1, settings)
    assert describe(settings).name == describe(cls).name == f"{__name__}.Settings"
    assert (describe(settings).called, describe(cls).called) == (True, False)
    assert (table["a"], table.a, table.note, describe(table).items) == (1, 1, "kept", {"a": 1})
    assert (list(row), len(row), describe(row).items) == ([2], 1, [2])
    assert describe(next(iter(keyed))).args in [(1, 2), ((1, 2),)]
    assert describe(tagged).args[0].tolist() == [0, 1]


def test_slots_and_keyword_arguments():
    slotted = Slotted()
    slotted.x = 5
    assert loadstone.load(pickle.dumps(slotted)).x == 5
    facts = describe(loadstone.load(pickle.dumps(Keyword())))
    assert (facts.args, facts.kwargs) == ((1,), {"flag": True})


@pytest.mark.parametrize(
    "use", [lambda s: s(), lambda s: s.eval(), lambda s: s[0], len, float, lambda s: 2 * s]
)
def test_using_a_stand_in_says_what_to_do(use):
    with pytest.raises(StubError, match=rf"trust=\['{__name__}.Settings'\]"):
        use(loadstone.load(pickle.dumps(Settings())))


def test_a_stand_in_is_an_ordinary_object():
    stub = loadstone.load(pickle.dumps(Settings()))
    assert isinstance(stub, Stub)
    assert not hasattr(stub, "missing")
    assert copy.deepcopy(stub).name == "run"
    assert "Settings" in repr(stub)
    assert "'name': 'run'" in repr(describe(stub))


def test_a_file_cannot_answer_for_special_methods():
    stub = loadstone.load(b"cm\nC\n)R}V__array_interface__\n}s" + b"V_loadstone_facts\nNsb.")
    assert not hasattr(stub, "__array_interface__")
    assert describe(stub).name == "m.C"


def test_a_stand_in_is_never_saved_in_place_of_its_class():
    stub = loadstone.load(pickle.dumps(Settings()))
    with pytest.raises(loadstone.errors.StubError, match=r"Settings, so it cannot be saved"):
        pickle.dumps({"args": stub})
    describe(stub).state["itself"] = stub
    twin = copy.deepcopy(stub)
    assert twin.itself is twin is not stub
    assert copy.copy(stub).name == "run"


class Speed(enum.StrEnum):
    FAST = "fast"


class Level(enum.IntEnum):
    OFF = 0
    ON = 1


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_member_of_an_enum_never_gives_a_wrong_answer(protocol):
    fast, off, on = loadstone.load(pickle.dumps([Speed.FAST, Level.OFF, Level.ON], protocol))
    for question in (lambda: fast == "fast", lambda: off != 0, lambda: bool(off), lambda: on in (1, 2)):
        with pytest.raises(StubError, match="trust="):
            question()
    assert fast == fast
    assert fast not in (None, off)


def test_a_member_of_an_enum_is_not_missed_in_a_table():
    fast = loadstone.load(stream(call("lost.Speed", literal("fast"))))
    assert fast
    with pytest.raises(StubError, match="compared with a value"):
        {"fast": 1}.get(fast)
