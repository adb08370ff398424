"""Judges what a parse recorded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from loadstone.checkpoints.formats.base import Code
from loadstone.checkpoints.security.danger import ATTRIBUTE_GETTERS, harm_of, harm_of_getter
from loadstone.checkpoints.security.policy import Policy
from loadstone.checkpoints.security.presets import preset_with
from loadstone.io.sniff import HEAD_BYTES, sniff
from loadstone.pickles.builders.arrays import MEMMAPS
from loadstone.pickles.graph import ATOMS, children, walk
from loadstone.pickles.preview import preview
from loadstone.pickles.stub import Stub, describe
from loadstone.pickles.uses import COMPUTED_NAME, INDIRECT_CALL, PERSISTENT_ID, Mention, Uses, member_name

Verdict = Literal["data", "custom", "dangerous", "unreadable"]
Use = Literal["called", "mentioned", "altered", "held", "unread"]

_MAX_PATH_LENGTH = 300


@dataclass(frozen=True)
class Finding:
    """One reason why a file is not plain data."""

    file: str
    """The file that it was found in."""
    verdict: Verdict
    """"dangerous", "custom" or "unreadable"."""
    name: str
    """The dotted name, or "" for a part that was not read."""
    use: Use
    """What the file does with the name, such as "called" or "mentioned". A Python file is "held"."""
    reason: str
    """Why that matters, in words."""
    where: str = ""
    """The member and byte offset of the first use."""
    arguments: str = ""
    """Of the first call, shortened."""
    count: int = 1
    """The number of calls."""
    path: str | None = None
    """Where the first result sits in the object graph, if it is kept there."""


Call = tuple[Stub, str]


class Judge:
    def __init__(self, file: str, uses: Uses, policy: Policy, tree: Any) -> None:
        self._file = file
        self._uses = uses
        self._policy = policy
        self._tree = tree
        self._paths: dict[int, str] | None = None
        self._calls: dict[str, list[Call]] = defaultdict(list)
        for stub, where in uses.calls:
            self._calls[describe(stub).name].append((stub, where))

    def findings(self) -> Iterator[Finding]:
        uses = self._uses
        for name, mention in uses.mentions.items():
            yield from self._judge_name(name, mention)
        for name, where in uses.declined.items():
            if name in MEMMAPS:  # harmless as the class of a pickled array, but a call opens a file
                yield self._finding("dangerous", name, "touches files", where)
            else:
                yield self._finding("custom", name, "is used in a way that loadstone does not build", where)
        for name, where in uses.changed.items():
            yield Finding(
                self._file, "dangerous", name, "altered", "would be changed for the whole process", where
            )
        if COMPUTED_NAME in self._calls:
            yield self._finding("dangerous", COMPUTED_NAME, "imports a name that the file computes")
        if PERSISTENT_ID in self._calls:
            yield self._finding("custom", PERSISTENT_ID, "refers to an object outside the file")
        yield from self._judge_indirect_calls()
        yield from self._nested_payloads()

    def _judge_name(self, name: str, mention: Mention) -> Iterator[Finding]:
        # Neither trust nor a rename changes what another unpickler would do with the file.
        if harm := harm_of(*mention.as_stored) or harm_of(mention.module, mention.name):
            yield self._finding("dangerous", name, harm, mention.where)
            return
        if ATTRIBUTE_GETTERS & {name, ".".join(mention.as_stored)}:
            harmful = [(call, harm) for call in self._calls[name] if (harm := harm_of_getter(call[0]))]
            if harmful:
                yield self._finding("dangerous", name, harmful[0][1], calls=[call for call, _ in harmful])
                return
            calls = self._calls[name]
            if calls and all(self._policy.covers_member(member_name(stub)) for stub, _ in calls):
                return
        if not self._policy.covers(name):
            preset = preset_with(name)
            reason = f'is stock code, in the preset "{preset}"' if preset else "is unknown code"
            yield self._finding("custom", name, reason, mention.where)
        elif self._policy.forbids_calling(name) and name in self._uses.invoked:
            yield self._finding("custom", name, "is called, which the preset does not cover", mention.where)

    def _judge_indirect_calls(self) -> Iterator[Finding]:
        for function, stub, where in self._uses.indirect:
            if _calls_a_computed_attribute(function):
                reason = "calls an attribute that the file reaches at load time"
                yield self._finding("dangerous", INDIRECT_CALL, reason, calls=[(stub, where)])
                return
        if not all(name and self._policy.covers(name) for name in self._uses.methods_called()):
            yield self._finding("custom", INDIRECT_CALL, "calls the result of another call")

    def _finding(
        self, verdict: Verdict, name: str, reason: str, where: str = "", calls: list[Call] | None = None
    ) -> Finding:
        calls = calls or self._calls[name]
        if not calls:
            use: Use = "called" if name in self._uses.declined else "mentioned"
            return Finding(self._file, verdict, name, use, reason, where)
        stub, where = calls[0]
        facts = describe(stub)
        shown = [*map(preview, facts.args[:8]), *["..."][: len(facts.args) > 8]]
        arguments = ", ".join([*shown, f"**{preview(facts.kwargs)}"] if facts.kwargs else shown)
        path = self._path_of(stub)
        return Finding(self._file, verdict, name, "called", reason, where, arguments, len(calls), path)

    def _path_of(self, value: object) -> str | None:
        if self._paths is None:
            self._paths = {id(self._tree): ""}
            pending = [self._tree]
            for parent in pending:
                prefix = self._paths[id(parent)]
                for name, child in children(parent):
                    if id(child) not in self._paths and (type(child) is bytes or type(child) not in ATOMS):
                        path = f"{prefix}.{name[:_MAX_PATH_LENGTH]}" if prefix else name
                        self._paths[id(child)] = path[:_MAX_PATH_LENGTH]
                        pending.append(child)
        return self._paths.get(id(value))

    def _nested_payloads(self) -> Iterator[Finding]:
        """Bytes that some class may unpack and load for itself."""
        found = (v for _, values in walk([self._tree]) for v in values if type(v) in (bytes, bytearray))
        payloads = {id(content): content for content in found if _is_payload(content)}
        if payloads:
            first = next(iter(payloads.values()))
            reason = f"a nested archive or pickle of {len(first):,} bytes"
            path = self._path_of(first)
            yield Finding(self._file, "custom", "", "unread", reason, count=len(payloads), path=path)


def judge_code(file: str, code: Iterable[Code], policy: Policy) -> Iterator[Finding]:
    for each in dict.fromkeys(code):
        module, _, name = each.name.rpartition(".")
        harm = each.what if each.is_harmful else harm_of(module, name) if module else None
        if harm or not policy.covers(each.name):
            use: Use = "mentioned" if each.name else "unread"
            yield Finding(
                file, "dangerous" if harm else "custom", each.name, use, harm or each.what, each.where
            )


def _is_payload(content: bytes | bytearray) -> bool:
    if len(content) < 16:
        return False
    head = bytes(content[:HEAD_BYTES])
    is_binary_pickle = head[0] == 0x80 and 2 <= head[1] <= 5
    is_text_pickle = head[:1] in b"c(" and content.endswith(b".") and b"\n" in head
    return is_binary_pickle or is_text_pickle or sniff(head) not in (None, "idx", "safetensors", "parquet")


def _calls_a_computed_attribute(function: object) -> bool:
    """`getattr(SomeClass, "from_state")(...)` is how a class method is pickled. Longer chains are not."""
    if type(function) is not Stub:
        return False
    facts = describe(function)
    if facts.name != "builtins.getattr":
        return facts.name in ATTRIBUTE_GETTERS or facts.name == INDIRECT_CALL
    owner = facts.args[0] if facts.args else None
    return type(owner) is Stub and describe(owner).name in (*ATTRIBUTE_GETTERS, INDIRECT_CALL)
