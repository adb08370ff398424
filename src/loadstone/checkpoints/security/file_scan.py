"""What one checkpoint would do under its usual loader, told from our loader's own parse."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoints.formats.base import Code, Container, NotACheckpoint, Unread
from loadstone.checkpoints.formats.detect import FORMATS
from loadstone.checkpoints.formats.opener import Opener
from loadstone.checkpoints.formats.pickle_stream import PickleStream
from loadstone.checkpoints.reader import CheckpointReader, collector_paused
from loadstone.checkpoints.security.findings import Finding, Judge, Verdict, judge_code
from loadstone.checkpoints.security.policy import Policy
from loadstone.checkpoints.security.templates import code_in_templates
from loadstone.errors import FormatError, LimitError, LoadstoneError

BY_SEVERITY: tuple[Verdict, ...] = ("dangerous", "custom", "unreadable", "data")

_MAX_UNREAD_FINDINGS = 100
_COST_OF_A_PART = 200
# A zip file starts with a persistent id, and a Flax file often with an extension code that is not defined.
_STOPS_AN_UNPICKLER = (b"P", b"\x82", b"\x83", b"\x84")


@dataclass(frozen=True)
class Report:
    """What `loadstone.scan` gives."""

    path: str
    """What was scanned."""
    verdict: Verdict
    """The most severe among the findings: "dangerous", "custom" or "unreadable", or else "data"."""
    format: str | None
    """As `Checkpoint.format`, or None where there is no one format."""
    findings: tuple[Finding, ...]
    """Every reason why it is not plain data."""
    excluded: tuple[str, ...] = ()
    """The files and folders that `exclude` kept from being read."""


@dataclass(frozen=True)
class Outcome:
    report: Report
    failure: LoadstoneError | None = None

    @property
    def is_checkpoint(self) -> bool:
        """Whether the content is that of a checkpoint, whole or damaged."""
        return self.report.verdict == "dangerous" or not isinstance(self.failure, NotACheckpoint)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=BY_SEVERITY.index, default="data")


def report_on(name: str, format: str | None, findings: Iterable[Finding]) -> Report:
    ordered = tuple(sorted(findings, key=lambda finding: BY_SEVERITY.index(finding.verdict)))
    return Report(name, worst(finding.verdict for finding in ordered), format, ordered)


def unreadable(name: str, cause: object, findings: Iterable[Finding] = ()) -> Report:
    failure = Finding(name, "unreadable", "", "unread", str(cause).removeprefix(f"{name}: "))
    return report_on(name, None, [*findings, failure])


def scan_checkpoint(name: str, open_reader: Callable[[], CheckpointReader], policy: Policy) -> Outcome:
    failure: LoadstoneError | None = None
    tree = None
    code: list[Code] = []
    with collector_paused():
        try:
            reader = open_reader()
        except LoadstoneError as error:
            return Outcome(unreadable(name, error), error)
        with closing(reader.container) as container:
            try:
                tree = reader.describe()
                container.read_deferred(reader.context)
            except LoadstoneError as error:
                failure = error
            try:
                as_pickle = list(_also_a_pickle(reader))
                if as_pickle and isinstance(failure, NotACheckpoint):
                    failure = FormatError(
                        f"{name}: it starts as a {container.format} file, and reads as a pickle."
                    )
                unread = [*container.unread, *as_pickle]
                _look_inside(reader, unread, code)
                code += _code_in(container, tree)
            except LoadstoneError as error:
                failure = failure or error
        findings = [
            *Judge(name, reader.context.uses, policy, tree).findings(),
            *judge_code(name, code, policy),
        ]
    if failure:
        # A damaged pickle runs up to the damage, so dangerous names count. Others may be cut off.
        return Outcome(unreadable(name, failure, (f for f in findings if f.verdict == "dangerous")), failure)
    findings += [
        Finding(name, "custom", "", "unread", p.what, p.where) for p in unread[:_MAX_UNREAD_FINDINGS]
    ]
    return Outcome(report_on(name, container.format, findings))


def _code_in(container: Container, tree: Any) -> list[Code]:
    containers = [container]
    for each in containers:
        containers += each.parts.values()
    settings = [[each.header, each.metadata] for each in containers]
    return [*container.code(), *code_in_templates(settings if container.is_flat else [settings, tree])]


def _also_a_pickle(reader: CheckpointReader) -> Iterator[Unread]:
    """A file of another format can start with a pickle, which is all that `pickle.load` would see."""
    mentions = reader.context.uses.mentions
    containers = [reader.container]
    for container in containers:
        containers += container.parts.values()
    pickles = {blob for each in containers if isinstance(each, PickleStream) for blob in each.blobs}
    for blob in dict.fromkeys(blob for each in containers for blob in each.blobs):
        if blob not in pickles and not blob.head(1).startswith(_STOPS_AN_UNPICKLER):
            known = len(mentions)
            with suppress(LoadstoneError):
                reader.read(PickleStream(blob), reader.context)
            if len(mentions) > known:
                yield Unread("the file also reads as a pickle", "byte 0")


def _look_inside(reader: CheckpointReader, unread: list[Unread], code: list[Code]) -> None:
    """Parse what loading passes over, for the names in it. All of it shares the file's budgets."""
    context = reader.context
    opener = Opener(FORMATS, reader.limits)
    pending = deque(unread)
    while pending:
        part = pending.popleft()
        try:
            context.spend(_COST_OF_A_PART)
            if part.content is None:
                continue
            blob, start = part.content()
            inner = PickleStream(blob, start) if start else opener.member_within(blob, context)
        except LimitError:
            return
        except LoadstoneError:
            continue
        context.part = "" if start else part.where
        with suppress(LoadstoneError):
            code += _code_in(inner, reader.read(inner, context))
        pending += inner.unread
