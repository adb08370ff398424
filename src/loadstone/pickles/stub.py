"""The inert stand-in for anything that loadstone does not build."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from loadstone.errors import StubError, UsageError, printable
from loadstone.pickles.preview import joined, preview, text_of

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_VALUES = (str, bytes, int, float, bool)


@dataclass(eq=False, repr=False, slots=True)
class Description:
    """What a file says about one stand-in."""

    name: str
    """The dotted name of the class or function, after renames."""
    called: bool = False
    """False for the class or function itself, True for the result of calling it."""
    args: tuple[Any, ...] = ()
    """The positional arguments of that call."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Its keyword arguments."""
    state: Any = None
    """As stored: usually a dict of attributes."""
    items: Any = ()
    """A list for a list-like object, a dict for a dict-like one."""

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={preview(getattr(self, key))}" for key in self.__slots__)
        return f"Description({fields})"


class _NoSuchAttribute(StubError, AttributeError):
    pass


class Stub:
    """Stands in for an object whose class was not built. Stored attributes and items read as its own.

    Calling it raises `StubError`, and so does comparing an enum's member with a value. `loadstone.describe`
    gives its name, arguments and raw state.
    """

    __slots__ = ("_loadstone_facts",)

    def __init__(self, facts: Description) -> None:
        self._loadstone_facts = facts

    def __getattr__(self, name: str) -> Any:
        # Copying and NumPy probe for special names, which must not come from the file's attributes.
        if name == "_loadstone_facts" or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        stored = attributes(self)
        for table in (stored, *map(stored.get, MODULE_TABLES), self._loadstone_facts.items):
            if isinstance(table, dict) and name in table:
                return table[name]
        raise _NoSuchAttribute(_advice(self, f"has no stored attribute {name!r}, and no methods"))

    def __dir__(self) -> list[str]:
        return [name for name in attributes(self) if isinstance(name, str)]

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise StubError(_advice(self, "cannot be called"))

    def __getitem__(self, key: Any) -> Any:
        return _items(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (item for item in _items(self))

    def __len__(self) -> int:
        return len(_items(self))

    def __bool__(self) -> bool:
        # The zero member of an IntEnum is false, and a plain Enum's is true. The file does not say which.
        facts = self._loadstone_facts
        if _is_member_by_name(facts) or (_has_one_value(facts) and not facts.args[0]):
            raise StubError(_advice(self, "cannot say whether it is true"))
        return True

    def __eq__(self, other: object) -> bool:
        facts = self._loadstone_facts
        is_value = _has_one_value(facts) or _is_member_by_name(facts)
        if (is_value and isinstance(other, _VALUES)) or (facts.items and isinstance(other, list | dict)):
            raise StubError(_advice(self, "cannot be compared with a value"))
        return self is other

    def __hash__(self) -> int:
        # It hashes as its value, so a lookup by value raises the error above instead of finding nothing.
        facts = self._loadstone_facts
        return hash(facts.args[0]) if _has_one_value(facts) else object.__hash__(self)

    def __copy__(self) -> "Stub":
        return Stub(self._loadstone_facts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stub":
        made = memo[id(self)] = Stub(self._loadstone_facts)
        made._loadstone_facts = copy.deepcopy(self._loadstone_facts, memo)
        return made

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        # The new file would name this class in place of the real one.
        raise StubError(_advice(self, "cannot be saved or pickled"))

    def _refuse(self, *args: object) -> NoReturn:
        raise StubError(_advice(self, "cannot be used as a number or a class"))

    __int__ = __float__ = __neg__ = __instancecheck__ = __subclasscheck__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def __repr__(self) -> str:
        facts = self._loadstone_facts
        return f"<Stub {'of' if facts.called else 'for the name'} {printable(facts.name[:200])}>"


def _has_one_value(facts: Description) -> bool:
    """As a member of an enum, or an instance of a subclass of str or int."""
    return len(facts.args) == 1 and type(facts.args[0]) in _VALUES


def _is_member_by_name(facts: Description) -> bool:
    """Some versions of Python store the name of an enum's member, and not its value."""
    owner = facts.args[0] if facts.name == "builtins.getattr" and len(facts.args) == 2 else None
    return type(owner) is Stub and not describe(owner).called


@text_of.register
def _text_of_stub(stub: Stub, depth: int, width: int) -> str:
    facts = describe(stub)
    return facts.name[:width] + (f"({joined(facts.args, depth, width)})" if facts.called else "")


def _advice(stub: Stub, problem: str) -> str:
    name = describe(stub).name
    return (
        f"This is a stand-in for {name}, so it {problem}. For the real object, load with "
        f"trust=[{name!r}], adding rename= if the class has moved. For the weights, use "
        "loadstone.open(...).state_dict(). loadstone.describe() shows what is stored."
    )


def _items(stub: Stub) -> Any:
    facts = describe(stub)
    if facts.items == ():
        raise StubError(_advice(stub, "has no stored items"))
    return facts.items


def describe(stub: Stub) -> Description:
    """Return the name, arguments, raw state and items of the stand-in `stub`."""
    if not isinstance(stub, Stub):
        raise UsageError(f"describe() takes a loadstone.Stub, not a {type(stub).__name__}.")
    return stub._loadstone_facts


def state_attributes(state: Any) -> dict[Any, Any] | None:
    """The attributes in a state of the standard form: a dict, or a dict and slots pair."""
    if isinstance(state, dict):
        return state
    if type(state) is tuple and len(state) == 2 and all(p is None or isinstance(p, dict) for p in state):
        return {**(state[0] or {}), **(state[1] or {})}
    return {} if state is None else None


def attributes(stub: Stub) -> dict[Any, Any]:
    return state_attributes(describe(stub).state) or {}


def is_module(value: object) -> bool:
    """Whether `value` stands in for a `torch.nn.Module`."""
    return isinstance(value, Stub) and has_module_tables(attributes(value))


def has_module_tables(stored: object) -> bool:
    return isinstance(stored, dict) and all(isinstance(stored.get(table), dict) for table in MODULE_TABLES)
