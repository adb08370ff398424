"""The only module that imports or calls what a file names, and only what the caller trusts."""

import dataclasses
import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from loadstone.checkpoints.security.danger import UNPICKLES, harm_of
from loadstone.checkpoints.security.policy import Policy, Resolver, qualified_name
from loadstone.errors import LoadstoneError, MismatchError, UntrustedError, UsageError
from loadstone.pickles.stub import Description, Stub, state_attributes
from loadstone.pickles.uses import Mention

_CHANGED_CLASS = "If it has changed since the file was saved, it may not behave as it did."


def ask_resolver(resolve: Resolver | None, policy: Policy, mentions: dict[str, Mention]) -> dict[str, Any]:
    """The objects that the caller's handler gives for the names that `policy` does not cover."""
    if resolve is None:
        return {}
    if not callable(resolve):
        raise UsageError("resolve must be a function that takes (module, name) and gives an object or None.")
    asked = {name: resolve(m.module, m.name) for name, m in mentions.items() if not policy.covers(name)}
    return {name: found for name, found in asked.items() if found is not None}


def _import(name: str, where: str) -> Any:
    """Found from the caller's own spelling, so that the file has no say in what is a module."""
    parts = name.split(".")
    problem: Exception = ImportError(name)
    for split in range(len(parts) - 1, 0, -1):
        module = ".".join(parts[:split])
        try:
            return functools.reduce(getattr, parts[split:], importlib.import_module(module))
        except ModuleNotFoundError as error:
            problem = error
            if not f"{module}.".startswith(f"{error.name}."):
                break
        except (ImportError, AttributeError) as error:
            problem = error
            break
    raise UsageError(
        f"{where}: the trusted name {name} cannot be imported ({problem}). Install its package, give its "
        "new place with rename=, or leave it untrusted to get a stand-in."
    ) from problem


def _is_from_torch(value: Any) -> bool:
    origins = value.__mro__ if isinstance(value, type) else (value,)
    return any(str(getattr(origin, "__module__", "")).split(".")[0] == "torch" for origin in origins)


class TrustedObjects:
    """Runs trusted names with pickle's own semantics, less the parts that let a file go further."""

    def __init__(
        self, where: str, policy: Policy, names: Iterable[str], resolved: dict[str, Any], framework: str
    ) -> None:
        self._where = where
        self._given = policy.given
        self._getattr = self._public_member
        self.objects = dict(resolved)
        self.warnings: dict[type, str] = {}
        self._instances: dict[int, Any] = {}
        self._never_called: set[int] = set()
        for name in names:
            if framework != "torch" and name.startswith("torch."):
                raise self._needs_torch(name)
            given = policy.given.get(name)
            self.objects[name] = _import(name, where) if given is None else given
            if policy.forbids_calling(name):
                self._never_called.add(id(self.objects[name]))
        for name, value in self.objects.items():
            module, _, own_name = (qualified_name(value) or name).rpartition(".")
            if UNPICKLES in (harm_of(module, own_name), harm_of(*name.rpartition(".")[::2])):
                raise UntrustedError(
                    f"{where}: {name} {UNPICKLES}, so trusting it would trust everything. Leave it out, and "
                    "give the bytes in its stand-in's arguments to loadstone.load."
                )
            if framework != "torch" and _is_from_torch(value):
                raise self._needs_torch(name)
            if value is getattr:  # never the real one, which a file could hand on to trusted code
                self.objects[name] = self._getattr
        self._names = {id(value): name for name, value in self.objects.items()}

    def _needs_torch(self, name: str) -> UsageError:
        return UsageError(f'{self._where}: {name} is a torch object, so building it needs framework="torch".')

    def _refuse(self, what: str) -> UntrustedError:
        return UntrustedError(f"{self._where}: the file {what}. Load it without trust to get stand-ins.")

    def is_name(self, value: object) -> bool:
        return id(value) in self._names

    def is_instance(self, value: object) -> bool:
        return id(value) in self._instances

    def _run(self, owner: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            cause = str(error) if isinstance(error, LoadstoneError) else f"{type(error).__name__}: {error}"
            raise MismatchError(
                f"{self._where}: the trusted {qualified_name(owner)} failed on the stored data ({cause}). "
                "Trust the names that it depends on too, or leave it untrusted to read its values."
            ) from error

    def _made(self, value: Any) -> Any:
        is_shared = isinstance(value, type | enum.Enum) or inspect.isroutine(value) or inspect.ismodule(value)
        if not (is_shared or value is None or self.is_name(value)):
            self._instances[id(value)] = value
        return value

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        if id(function) in self._never_called:
            raise self._refuse(f"calls {self._names[id(function)]}, which its preset does not allow")
        if function is self._getattr:
            return self._public_member(*args)
        return self._made(self._run(function, function, *args))

    def _public_member(self, owner: Any, name: Any) -> Any:
        """How a pickle spells a bound method or an enum member. Nothing else may be read."""
        if type(owner) is Stub:
            return Stub(Description("builtins.getattr", True, (owner, name)))
        if isinstance(name, str) and not name.startswith("__") and not inspect.ismodule(owner):
            if self.is_name(owner) and (dotted := f"{self._names[id(owner)]}.{name}") in self._given:
                # Trusted by its own name, so the file may call it.
                method = self.objects.setdefault(dotted, getattr(owner, name))
                self._names[id(method)] = dotted
                return method
            cls = owner if isinstance(owner, type) else type(owner)
            member = inspect.getattr_static(cls, name, None)
            is_member = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if self.is_name(cls) and (is_member or name in getattr(cls, "__members__", ())):
                return getattr(owner, name)
        raise self._refuse("uses getattr for something other than a method of a trusted class")

    def new(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(cls, type):
            raise self._refuse(f"uses {self._names[id(cls)]} as a class, which it is not")
        return self._made(self._run(cls, cls.__new__, cls, *args, **kwargs))

    def from_base(self, cls: Any, base: Any, args: tuple[Any, ...]) -> Any:
        made = self._run(cls, base.__new__, cls, *args)
        if base.__init__ is not object.__init__:
            self._run(cls, base.__init__, made, *args)
        return self._made(made)

    def wrapper_subclass(self, cls: Any, shape: Any, options: dict[str, Any]) -> Any:
        torch = importlib.import_module("torch")
        return self._made(self._run(cls, torch.Tensor._make_wrapper_subclass, cls, shape, **options))

    def as_subclass(self, tensor: Any, cls: Any, state: Any) -> Any:
        torch = importlib.import_module("torch")
        if not isinstance(tensor, torch.Tensor):
            raise ValueError("a tensor subclass holds no tensor")
        if type(tensor) is not cls:
            requires_grad = tensor.requires_grad
            tensor = self._run(cls, torch.Tensor._make_subclass, cls, tensor.detach(), requires_grad)
        if cls.__setstate__ is torch.Tensor.__setstate__:
            self._set_attributes(tensor, state_attributes(state) or {})
        else:
            self._run(cls, cls.__setstate__, tensor, state)
        return tensor

    def set_state(self, target: Any, state: Any) -> None:
        # Methods come from the class: an instance's own attributes are the file's to choose.
        cls = type(target)
        if cls not in self.warnings and (difference := _class_changes(target, state)):
            self.warnings[cls] = f"{self._where}: {qualified_name(cls)} {difference}"
        if hasattr(cls, "__setstate__"):
            self._run(cls, cls.__setstate__, target, state)
            return
        stored = state_attributes(state)
        if stored is None:
            raise MismatchError(
                f"{self._where}: {qualified_name(cls)} was saved with a custom state, and now has no "
                "__setstate__. Leave it untrusted, and read the state with loadstone.describe."
            )
        self._set_attributes(target, stored)

    def _set_attributes(self, target: Any, stored: dict[Any, Any]) -> None:
        cls = type(target)
        for name, value in stored.items():
            if inspect.ismemberdescriptor(inspect.getattr_static(cls, name, None)):
                self._run(cls, object.__setattr__, target, name, value)
            elif hasattr(target, "__dict__"):
                vars(target)[name] = value

    def insert(self, target: Any, method: str, items: Iterable[tuple[Any, ...]]) -> None:
        cls = type(target)
        if method == "append" and not hasattr(cls, "append"):
            method, items = "extend", [([item for (item,) in items],)]
        for item in items:
            self._run(cls, getattr(cls, method), target, *item)


def _slots(cls: type) -> set[str]:
    return {
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member).__name__ == "member_descriptor"
    }


def _class_changes(target: Any, state: Any) -> str | None:
    """How the class of `target` differs from `state`. Only dataclasses and slots declare their fields."""
    cls = type(target)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    restore = getattr(cls, "__setstate__", None)
    if restore is not None:
        # A frozen dataclass with slots stores a bare list. Any other __setstate__ may do its own upgrade.
        if (
            getattr(restore, "__module__", "") == "dataclasses"
            and isinstance(state, list)
            and len(state) != len(fields)
        ):
            return f"has {len(fields)} fields, and the file stores {len(state)}. {_CHANGED_CLASS}"
        return None
    stored = {name for name in state_attributes(state) or () if isinstance(name, str)}
    declared = {field.name for field in fields} or _slots(cls)
    if not declared:
        return None
    set_later = {field.name for field in fields if not field.init}
    chooses_its_state = any("__getstate__" in vars(base) for base in cls.__mro__[:-1])
    missing = set() if chooses_its_state else declared - stored - set_later
    may_add_its_own = hasattr(target, "__dict__") and (hasattr(cls, "__post_init__") or not fields)
    unknown = {name for name in stored - declared if not hasattr(cls, name)}
    differences = []
    if missing:
        differences.append(f"has fields that the file does not store ({', '.join(sorted(missing))})")
    if unknown and (missing or not may_add_its_own):
        differences.append(f"does not have the stored fields {', '.join(sorted(unknown))}")
    return f"{', and '.join(differences)}. {_CHANGED_CLASS}" if differences else None
