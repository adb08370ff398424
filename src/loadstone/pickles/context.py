"""What names, calls and states mean during one pass over a file.

Nothing here imports or calls what a file names. A name becomes one of our builders, a stand-in, or an
object that the caller trusted, and the last kind is only ever handed back to `trusted`.
"""

from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from loadstone.errors import LimitError, UntrustedError
from loadstone.limits import Limits
from loadstone.pickles.budget import Budget
from loadstone.pickles.items import put_elements, put_pairs
from loadstone.pickles.machine import Machine
from loadstone.pickles.nesting import FragileValues
from loadstone.pickles.renames import Renames, modern_name
from loadstone.pickles.stub import Description, Stub, attributes, describe, state_attributes
from loadstone.pickles.uses import COMPUTED_NAME, INDIRECT_CALL, PERSISTENT_ID, Mention, Uses
from loadstone.tensors.factory import TensorFactory, add_attributes
from loadstone.tensors.tensor import Tensor

_MAX_NAME_LENGTH = 1000
_MAX_NESTED_PICKLES = 16


class Declined(Exception):
    """A builder does not know these arguments, so the value becomes a stand-in."""


@dataclass(frozen=True)
class Builder:
    """Our own version of a well-known name."""

    call: Callable[..., Any] | None = None
    """Takes the context and the arguments."""
    value: Callable[["Context"], Any] | None = None
    """What the bare name gives. By default a stand-in."""
    yields_to_trust: bool = False
    """The result only approximates the real class, which a caller may therefore trust."""


def constant(value: Any, call: Callable[..., Any] | None = None) -> Builder:
    return Builder(call, lambda context: value)


class Trusted(Protocol):
    """The objects that the caller trusts, and the only code that runs them."""

    objects: dict[str, Any]

    def is_name(self, value: object) -> bool: ...
    def is_instance(self, value: object) -> bool: ...
    def call(self, function: Any, args: tuple[Any, ...]) -> Any: ...
    def new(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def from_base(self, cls: Any, base: type, args: tuple[Any, ...]) -> Any: ...
    def as_subclass(self, tensor: Any, cls: Any, state: Any) -> Any: ...
    def wrapper_subclass(self, cls: Any, shape: Any, options: dict[str, Any]) -> Any: ...
    def set_state(self, target: Any, state: Any) -> None: ...
    def insert(self, target: Any, method: str, items: Iterable[tuple[Any, ...]]) -> None: ...


class Context(Budget):
    """The machine's `Host`, and what builders work with."""

    machine: Machine

    def __init__(
        self,
        builders: Mapping[str, Builder],
        *,
        name: str,
        input_bytes: int,
        limits: Limits,
        renames: Renames,
        factory: TensorFactory,
        trusted: Trusted | None = None,
        python2_encoding: str = "utf-8",
    ) -> None:
        super().__init__(name, input_bytes, limits)
        self.factory = factory
        self.trusted = trusted
        self.python2_encoding = python2_encoding
        self.part = ""
        self.uses = Uses()
        self.fragile = FragileValues()
        self.replaced: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.only_describes = type(factory) is TensorFactory
        """Whether this is the pass that leaves each tensor as its description."""
        self._builders = builders
        self._renames = renames
        self._depth = 0
        self._values: dict[tuple[str, str], Any] = {}
        self._known: dict[int, tuple[str, Builder]] = {}
        self._unknown_names: dict[int, str] = {}
        # These keep their objects alive, so that an id is never reused.
        self._finishers: dict[int, tuple[Any, str, Callable[[Any], Any] | None]] = {}
        self._origins: dict[int, tuple[Any, Tensor]] = {}

    @contextmanager
    def reading(self, machine: Machine) -> Iterator[None]:
        if self._depth >= (limit := min(_MAX_NESTED_PICKLES, self.limits.max_depth)):
            raise LimitError(f"{self.name}: pickles are nested in more than {limit} others. Do not use it.")
        outer = self.machine if self._depth else machine
        self.machine = machine
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.machine = outer
            if not self._depth:
                del self.machine  # it refers back to us, and the cycle would keep the file mapped

    # Python 2 has one type for text and bytes.

    def python2_string(self, content: bytes) -> str | bytes:
        try:
            return content.decode(self.python2_encoding)
        except UnicodeDecodeError:
            return content

    def raw_bytes(self, value: object) -> bytes:
        """The bytes behind a value that may have been a Python 2 string."""
        if not isinstance(value, str | bytes | bytearray):
            raise Declined
        self.spend_bytes(len(value))
        return value.encode(self.python2_encoding) if isinstance(value, str) else bytes(value)

    # Tensors

    def make_tensor(self, tensor: Tensor, requires_grad: bool = False) -> Any:
        made = tensor if self.only_describes else self.factory.dense(tensor, requires_grad, len(self.tensors))
        self.tensors.append(tensor)
        if made is not tensor:
            self._origins[id(made)] = (made, tensor)
        return made

    def make_storage(self, flat: Tensor) -> Any:
        made = flat if self.only_describes else self.factory.storage(flat)
        if made is not flat:
            self._origins[id(made)] = (made, flat)
        return made

    def with_attributes(self, value: Any, stored: dict[str, Any]) -> Any:
        made = self.factory.with_attributes(value, stored)
        if id(value) in self._origins:
            self._origins[id(made)] = (made, self.described(value))
        return made

    def described(self, value: object) -> Tensor:
        """The description that `make_tensor` made `value` from."""
        if type(value) is Tensor:
            return value
        if id(value) not in self._origins:
            raise ValueError("a tensor or storage was expected")
        return self._origins[id(value)][1]

    # Names

    def lookup(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            return self._stand_in(COMPUTED_NAME, (module, name))
        if (module, name) not in self._values:
            if len(module) + len(name) > _MAX_NAME_LENGTH:
                raise ValueError(f"a name is longer than {_MAX_NAME_LENGTH} characters")
            self._values[module, name] = self._first_lookup(module, name)
        return self._values[module, name]

    def _first_lookup(self, stored_module: str, stored_name: str) -> Any:
        module, name = modern_name(*self._renames.apply(stored_module, stored_name))
        dotted = f"{module}.{name}"
        builder = self._builders.get(dotted) if "." not in name else None
        if self.trusted and dotted in self.trusted.objects and (not builder or builder.yields_to_trust):
            return self.trusted.objects[dotted]
        as_stored = modern_name(stored_module, stored_name)
        if builder is None:
            self.uses.mentions.setdefault(dotted, Mention(module, name, as_stored, self.machine.where))
            stub = Stub(Description(dotted))
            self._unknown_names[id(stub)] = dotted
            return stub
        value = builder.value(self) if builder.value else Stub(Description(dotted))
        self._known[id(value)] = (dotted, builder)
        return value

    def name_of(self, value: object) -> str | None:
        """The dotted name, if `value` came from a name that we build or stand in for."""
        if id(value) in self._known:
            return self._known[id(value)][0]
        if type(value) is Stub and not describe(value).called:
            return describe(value).name
        return None

    def names_built(self) -> set[str]:
        return {name for name, _ in self._known.values()}

    def is_trusted(self, value: object) -> bool:
        return self.trusted is not None and self.trusted.is_name(value)

    def unknown_persistent_id(self, identifier: object) -> Stub:
        return self._stand_in(PERSISTENT_ID, (identifier,))

    # Calls

    def call(self, function: Any, args: Any) -> Any:
        if type(args) is not tuple:
            if not isinstance(args, tuple | list | Stub):
                raise ValueError("the arguments of a call are not a tuple")
            args = (args,) if isinstance(args, Stub) else tuple(args)
            self.spend(len(args))
        if function is OrderedDict and not args:  # each tensor brings one, for its hooks
            return OrderedDict()
        known = self._known.get(id(function))
        if known and (build := known[1].call):
            try:
                return build(self, *args)
            except Declined:
                pass
        elif self.trusted and self.trusted.is_name(function):
            return self.trusted.call(function, args)
        elif name := self.name_of(function):
            self.uses.invoked.add(name)
        return self.stand_in_for_call(function, args)

    def new(self, cls: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(args, tuple) or not isinstance(kwargs, dict):
            raise ValueError("the arguments of a constructor are not a tuple and a dict")
        if name := self._unknown_names.get(id(cls)):
            return self._stand_in(name, args, kwargs)
        if self.trusted and self.trusted.is_name(cls):
            return self.trusted.new(cls, args, kwargs)
        is_built = id(cls) in self._known and not kwargs
        return self.call(cls, args) if is_built else self.stand_in_for_call(cls, args, kwargs)

    def stand_in_for_call(self, function: Any, args: tuple[Any, ...], kwargs: Any = None) -> Stub:
        name = self.name_of(function)
        if name is not None:
            # If an argument is a stand-in, it caused the failure and has been reported already.
            if id(function) in self._known and not any(type(arg) is Stub for arg in args):
                self.uses.declined.setdefault(name, self.machine.where)
            return self._stand_in(name, args, kwargs)
        if type(function) is not Stub and self.trusted and callable(function):
            raise UntrustedError(
                f"{self.name}: at {self.machine.where} the file calls an object that a trusted call "
                "returned. Trust covers the named objects only. Load without trust for stand-ins."
            )
        stub = self._stand_in(INDIRECT_CALL, (function, *args), kwargs)
        self.uses.indirect.append((function, stub, self.machine.where))
        return stub

    def _stand_in(self, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Stub:
        self.spend(len(args) + 2)
        stub = Stub(Description(name, True, args, kwargs or {}))
        self.uses.calls.append((stub, self.machine.where))
        return stub

    # Items

    def set_items(self, target: Any, items: list[Any]) -> None:
        """`items` alternates keys and values."""
        if len(items) % 2:
            raise ValueError("a key has no value")
        keys = items[::2]
        self.check_keys(keys)
        pairs = zip(keys, items[1::2], strict=True)
        if trusted := self._trusted_owner(target):
            trusted.insert(target, "__setitem__", pairs)
        else:
            put_pairs(target, pairs)

    def add_items(self, target: Any, items: list[Any], method: str) -> None:
        """`method` is "append", or "add" for a set."""
        self._note_shadowed(target, ("add",) if method == "add" else ("extend", "append"), items)
        if trusted := self._trusted_owner(target):
            trusted.insert(target, method, zip(items))
        else:
            put_elements(target, items, method)

    # State

    def on_state(self, value: Any, name: str, finish: Callable[[Any], Any]) -> Any:
        """Have the one BUILD of `value` go to `finish`, which may give another value in its place."""
        self._finishers[id(value)] = (value, name, finish)
        return value

    def set_state(self, target: Any, state: Any) -> Any:
        if id(target) in self._finishers:
            return self._finish(target, state)
        if type(target) is Stub and (facts := describe(target)).called and facts.state is None:
            facts.state = state  # as below, for the commonest case by far
            return target
        self._note_shadowed(target, ("__setstate__",), state)
        if trusted := self._trusted_owner(target):
            trusted.set_state(target, state)
        elif type(target) is Stub:
            describe(target).state = state
        elif type(target) in (OrderedDict, Counter, Namespace, SimpleNamespace):
            stored = self.attributes_in(state)
            add_attributes(target, stored)
        elif state is not None:
            raise ValueError(f"it sets state on a {type(target).__name__}")
        return target

    def _note_shadowed(self, target: Any, methods: tuple[str, ...], argument: Any) -> None:
        """pickle looks these methods up on the instance, so it calls what an earlier state put there."""
        stored = attributes(target) if type(target) is Stub else getattr(target, "__dict__", {})
        for function in (stored[method] for method in methods if method in stored):
            if name := self.name_of(function):
                self.uses.invoked.add(name)
            if type(function) is Stub:
                self.stand_in_for_call(function, (argument,))

    def attributes_in(self, state: Any) -> dict[str, Any]:
        stored = state_attributes(state)
        if stored is None or not all(type(key) is str for key in stored):
            raise ValueError("a state is not a dict of attributes")
        self.spend(len(stored))
        return stored

    def _finish(self, target: Any, state: Any) -> Any:
        _, name, finish = self._finishers[id(target)]
        if finish is None:
            raise ValueError(f"it sets the state of a {name} twice")
        self._finishers[id(target)] = (target, name, None)
        try:
            finished = finish(state)
        except Declined:
            if not (isinstance(state, tuple) and any(type(part) is Stub for part in state)):
                self.uses.declined.setdefault(name, self.machine.where)
            finished = self._stand_in(name, ())
            describe(finished).state = state
        if finished is not target:
            self.replaced[id(target)] = finished
        return finished

    def _trusted_owner(self, target: object) -> Trusted | None:
        """The trusted code that made `target`, if any. Refuses to alter anything that came from a name."""
        name = self.name_of(target)
        if name is not None or self.is_trusted(target):
            self.uses.changed.setdefault(name or "a trusted name", self.machine.where)
            if type(target) is not Stub or id(target) in self._known:
                raise UntrustedError(
                    f"{self.name}: at {self.machine.where} the file would set state on "
                    f"{name or 'a trusted class or function'} itself, which ordinary files never do. "
                    "Do not open it with another tool."
                )
        return self.trusted if self.trusted and self.trusted.is_instance(target) else None
