"""Which of a file's names the caller trusts. Deciding that imports nothing."""

import copy
import json
from collections.abc import Callable, Iterable
from typing import Any

from loadstone.checkpoints.security.danger import (
    ATTRIBUTE_GETTERS,
    harm_of,
    harm_of_attribute,
    harm_of_getter,
)
from loadstone.checkpoints.security.presets import PRESETS, Preset, preset_with
from loadstone.errors import UntrustedError, UsageError, lines
from loadstone.pickles.stub import describe
from loadstone.pickles.uses import INDIRECT_CALL, Uses

Trust = Iterable[Any]
Resolver = Callable[[str, str], Any]

_MAX_LISTED = 1000


def qualified_name(value: Any) -> str | None:
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return f"{module}.{name}" if isinstance(module, str) and isinstance(name, str) else None


class Policy:
    def __init__(self, trust: Trust = ()) -> None:
        self.given: dict[str, Any] = {}
        """Each trusted name with its object, or with None where it has yet to be imported."""
        self._presets: list[Preset] = []
        if isinstance(trust, str) or callable(trust):
            trust = [trust]
        if not isinstance(trust, Iterable):
            raise UsageError("trust takes a list of dotted names, classes or functions. Nothing trusts all.")
        for entry in trust:
            name = entry if isinstance(entry, str) else qualified_name(entry)
            if isinstance(entry, str) and entry in PRESETS:
                self._presets.append(PRESETS[entry])
            elif name is None or "*" in name or "." not in name:
                raise UsageError(
                    f"Cannot trust {entry!r}. Give an exact dotted name such as 'my_package.models.Net', "
                    f"the class or function itself, or one of the presets {', '.join(PRESETS)}."
                )
            else:
                self.given[name] = self.given.get(name) if isinstance(entry, str) else entry

    def covers(self, name: str) -> bool:
        return name in self.given or self.covers_by_preset(name)

    def covers_by_preset(self, name: str) -> bool:
        return name not in self.given and any(name in preset for preset in self._presets)

    def covers_module(self, dotted: str) -> bool:
        """Whether the caller trusts this Python file, or a name in it. Its outer folders may be left out."""
        parts = dotted.split(".")
        endings = [".".join(parts[start:]) for start in range(len(parts))]
        modules = {*self.given, *(name.rpartition(".")[0] for name in self.given)}
        modules.update(script for preset in self._presets for script in preset.scripts)
        return not modules.isdisjoint(endings) or f"{parts[-1]}.py" in self.given

    def forbids_calling(self, name: str) -> bool:
        return self.covers_by_preset(name) and not any(name in preset.called for preset in self._presets)

    def covers_member(self, dotted: str | None) -> bool:
        """Whether a preset has this nested class or enum member, which pickles spell as a `getattr`."""
        owner, _, member = (dotted or "").rpartition(".")
        return any(
            dotted in preset.restored or (owner in preset.called and member.isupper())
            for preset in self._presets
        )

    def adding(self, objects: dict[str, Any]) -> "Policy":
        wider = copy.copy(self)
        wider.given = objects | self.given
        return wider


def _only_reads_methods(name: str, uses: Uses) -> bool:
    """Whether this is getattr, used as pickle uses it. Trusting it then gives only such methods."""
    calls = [stub for stub, _ in uses.calls if describe(stub).name == name == "builtins.getattr"]
    return bool(calls) and all(len(describe(call).args) == 2 and not harm_of_getter(call) for call in calls)


def refuse_untrusted(where: str, uses: Uses, is_trusted: Callable[[str], bool]) -> None:
    """Raise one error that lists everything which would come back as a stand-in."""
    pasteable, remarks = [], []
    for name, mention in sorted(uses.mentions.items()):
        if is_trusted(name):
            continue
        if harm := harm_of(mention.module, mention.name) or harm_of(*mention.as_stored):
            remarks.append(f"{name}: dangerous, it {harm}. Do not trust this file.")
        elif name in ATTRIBUTE_GETTERS and not _only_reads_methods(name, uses):
            remarks.append(f"{name}: reads attributes. See what it reads with `loadstone scan` first.")
        elif name.startswith(("__torch__.", "<")):
            remarks.append(f"{name}: cannot be imported.")
        else:
            pasteable.append(name)
    offered = set(pasteable)
    for method in sorted(uses.methods_called(), key=str):
        if method is None:
            remarks.append(f"{INDIRECT_CALL}: it calls the result of another call, which no trust allows.")
        elif not is_trusted(method):
            owner, _, attribute = method.rpartition(".")
            is_offered = owner in offered or is_trusted(owner)
            if is_offered and not (harm_of_attribute(attribute) or harm_of(owner, attribute)):
                pasteable.append(method)
            else:
                remarks.append(f"{method}: is called. Do not trust this file.")
    remarks += [f"{name}: used in a way that loadstone does not build." for name in uses.declined]
    remarks += [f"{name}: the file would alter it. Do not trust this file." for name in uses.changed]
    remarks += [f"{name}: cannot be built." for name in sorted(uses.nameless())]
    if not pasteable and not remarks:
        return
    said = [f"{where}: the file names code that is not trusted, so nothing was built."]
    said += [f"  {line}" for line in (*pasteable, *remarks)[:_MAX_LISTED]]
    if pasteable:
        said.append("If you trust these names, add them:")
        said.append(f"  trust={json.dumps(pasteable)}")
    for preset in sorted({preset for name in pasteable if (preset := preset_with(name))}):
        said.append(f'The entry "{preset}" stands for all of its stock classes.')
    said.append("Or pass strict=False to get inert stand-ins.")
    raise UntrustedError(lines(*said))
