"""Scans files, and searches folders for checkpoints and for the code in the files beside them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from loadstone.checkpoints.formats.base import CHECKPOINT_NAME, Container, OtherFormat
from loadstone.checkpoints.formats.detect import checkpoint_of_many_files
from loadstone.checkpoints.formats.opener import Folder
from loadstone.checkpoints.formats.sharded import has_only_some_shards
from loadstone.checkpoints.reader import CheckpointReader
from loadstone.checkpoints.security.configs import code_in_config, code_in_text, is_named_as_config
from loadstone.checkpoints.security.file_scan import Report, report_on, scan_checkpoint, unreadable, worst
from loadstone.checkpoints.security.findings import Finding, judge_code
from loadstone.checkpoints.security.policy import Policy, Trust
from loadstone.checkpoints.security.templates import is_named_as_template
from loadstone.errors import LoadstoneError, UsageError
from loadstone.io.locations import Location
from loadstone.io.sniff import HEAD_BYTES, sniff
from loadstone.io.sources import Source, as_source, name_of, open_source
from loadstone.io.urls import scheme_of
from loadstone.limits import Limits
from loadstone.pickles.renames import Renames
from loadstone.progress import progress

_PYTHON_FILE = re.compile(r".+\.(py|so|pyd)", re.IGNORECASE)
_MAX_PACKAGE_DEPTH = 8
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]")


def scan(
    source: Source,
    *,
    rename: Mapping[str, str] | None = None,
    trust: Trust = (),
    exclude: str | Iterable[str] = (),
    limits: Limits = Limits(),
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Report on the code that a checkpoint names, or on every checkpoint in a folder. Nothing is run.

    Args:
        source: A file, a folder, a URI, bytes, or a binary file.
        rename: As in `open`.
        trust: The dotted names and presets that count as data, after `rename`. A Python file is trusted by
            its name, such as "modeling_x.py", or by a name in it.
        exclude: Patterns of files and folders to leave unread, such as "*.onnx" or "onnx/".
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        The verdict and its findings. A source that cannot be read, or a folder with nothing to scan, has the
        verdict "unreadable".

    Raises:
        UsageError: An argument is wrong. No content of a file raises.
    """
    source = as_source(source, storage_options)
    scanner = Scanner(rename, trust, limits, exclude)
    reports = scanner.scan([source])
    if len(reports) == 1 and reports[0].path == name_of(source):
        return replace(reports[0], excluded=tuple(scanner.excluded))
    findings = tuple(finding for report in reports for finding in report.findings)
    verdict = worst(report.verdict for report in reports)
    return Report(name_of(source), verdict, None, findings, tuple(scanner.excluded))


class Scanner:
    def __init__(
        self,
        rename: Mapping[str, str] | None,
        trust: Trust,
        limits: Limits,
        exclude: str | Iterable[str] = (),
    ) -> None:
        self._patterns = (
            list(exclude) if isinstance(exclude, Iterable) and type(exclude) is not str else [exclude]
        )
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise UsageError(f"exclude takes patterns such as '*.onnx', not {exclude!r}.")
        self.excluded: list[str] = []
        self.skipped: list[str] = []
        """The files in folders that are neither checkpoints nor configs that name code."""
        self._renames = Renames(rename)
        self._policy = Policy(trust)
        self._limits = limits
        self._is_model: dict[object, bool] = {}
        """For each file that has been scanned."""

    def scan(self, sources: list[Any]) -> list[Report]:
        reports = [report for source in sources for report in self._scan_source(source)]
        self._renames.warn_of_unused(", ".join(map(name_of, sources)))
        self.excluded.sort()
        return reports

    def _scan_source(self, source: Source) -> list[Report]:
        if not isinstance(source, Location):
            return [scan_checkpoint(name_of(source), partial(self._reader, source), self._policy).report]
        try:
            if not source.is_folder():
                return [] if self._excludes(source, None) else self._scan_file(source, is_expected=True)
        except LoadstoneError as error:
            return [unreadable(source.name, error)]
        reports: list[Report] = []
        files: list[Location] = []
        for folder in _folders_under(source, reports, partial(self._excludes, root=source)):
            reports += self._scan_as_one(folder)
            files += [file for file in _files_in(folder) if not self._excludes(file, source)]
        with progress("Scanning", len(files)) as advance:
            for file in files:
                reports += self._scan_file(file, is_expected=_is_named_as_checkpoint(file))
                advance(1)
        if not reports and not any(self._is_model[_identity(file)] for file in files):
            return [unreadable(source.name, "this folder holds no checkpoint to scan. Check the path.")]
        return sorted(reports, key=lambda report: report.format == "python")

    def _excludes(self, place: Location, root: Location | None) -> bool:
        """A pattern matches the path below `root`, the path as it was given, or the name alone."""
        if not self._patterns:
            return False
        below = place.path.removeprefix(root.path).lstrip("/") if root else place.base_name
        names = (below, place.name, place.base_name)
        patterns = (str(pattern).removeprefix("./").rstrip("/") for pattern in self._patterns)
        if is_excluded := any(fnmatchcase(name, pattern) for pattern in patterns for name in names):
            self.excluded.append(place.name)
        return is_excluded

    def _reader(self, source: Source, container: Container | None = None) -> CheckpointReader:
        return CheckpointReader(source, self._renames, self._limits, container=container)

    def _scan_as_one(self, folder: Folder) -> list[Report]:
        """For checkpoints whose files cannot be read alone. After a failure, each is still tried."""
        name = folder.location.name or "."
        try:
            container = checkpoint_of_many_files(folder, self._limits)
        except LoadstoneError as error:
            return [unreadable(name, error)]
        if container is None:
            return []
        if container.locations and all(_identity(file) in self._is_model for file in container.locations):
            container.close()  # already visited from a parent folder
            return []
        outcome = scan_checkpoint(name, partial(self._reader, folder.location, container), self._policy)
        if not outcome.failure:
            self._is_model |= dict.fromkeys(map(_identity, container.locations), True)
        return [outcome.report]

    def _scan_file(self, file: Location, *, is_expected: bool) -> list[Report]:
        identity = _identity(file)
        # A file that was skipped under one name may have to be scanned under a link's name.
        counts_by_name = is_expected or _may_hold_code(file.base_name)
        if self._is_model.get(identity) or (identity in self._is_model and not counts_by_name):
            return []
        report = self._report_on(file, is_expected)
        self._is_model[identity] = report is not None
        if report is None:
            self.skipped.append(file.name)
        return [report] if report else []

    def _report_on(self, file: Location, is_expected: bool) -> Report | None:
        is_python = False
        # An error here comes again, and is reported, when the file is opened as a checkpoint.
        with suppress(LoadstoneError), closing(open_source(file)) as blob:
            head = blob.head(HEAD_BYTES)
            is_json = _JSON_START.match(head) and sniff(head) is None
            if is_json and (code := code_in_config(blob, file.base_name)):
                return report_on(file.name, "json", judge_code(file.name, code, self._policy))
            if sniff(head) is None and (code := code_in_text(blob, file.base_name)):
                return report_on(file.name, "text", judge_code(file.name, code, self._policy))
            is_python = bool(blob.size and _PYTHON_FILE.fullmatch(file.base_name))
            if is_json and not (is_python or is_expected or has_only_some_shards(blob, file)):
                return None  # no pickle starts like this, and the shards of an index are found anyway
        outcome = scan_checkpoint(file.name, partial(self._reader, file), self._policy)
        if outcome.is_checkpoint or isinstance(outcome.failure, OtherFormat):
            return outcome.report
        if is_python:
            return self._report_on_python(file)
        if is_expected and is_named_as_template(file.base_name) and not _is_named_as_checkpoint(file):
            return report_on(file.name, "text", [])
        return outcome.report if is_expected else None

    def _report_on_python(self, file: Location) -> Report:
        """transformers imports some that no config names, such as custom_generate/generate.py."""
        *folders, name = PurePath(file.path).parts
        packages = takewhile(str.isidentifier, reversed(folders[-_MAX_PACKAGE_DEPTH:]))
        module = ".".join([*reversed(list(packages)), name.partition(".")[0]])
        reason = "is Python code, which trust_remote_code=True can import"
        finding = Finding(file.name, "custom", f"{name.partition('.')[0]}.py", "held", reason)
        return report_on(file.name, "python", [] if self._policy.covers_module(module) else [finding])


def _may_hold_code(name: str) -> bool:
    return is_named_as_config(name) or is_named_as_template(name) or bool(_PYTHON_FILE.fullmatch(name))


def _identity(file: Location) -> object:
    """Equal for the links to one file, as in a Hugging Face cache."""
    return file.resolved()


def _is_named_as_checkpoint(file: Location) -> bool:
    """A Hugging Face cache keeps an empty file in `.no_exist` for each name that a repository lacks."""
    return bool(CHECKPOINT_NAME.search(file.base_name)) and ".no_exist" not in file.path


def _folders_under(
    root: Location, failures: list[Report], excludes: Callable[[Location], bool]
) -> Iterator[Folder]:
    entered = set()
    name = root.name if scheme_of(root.name) else os.path.normpath(root.name)
    pending = [replace(root, name="" if name == "." else name)]
    while pending:
        location = pending.pop()
        if (identity := _identity(location)) in entered:
            continue
        entered.add(identity)
        try:
            folder = Folder(location)
            # A Hugging Face cache names its files in `snapshots`, and keeps them by hash in `blobs`.
            inner = sorted(set(folder.subfolders) - {".git"}, key=lambda name: (name == "blobs", name))
        except LoadstoneError as error:
            failures.append(unreadable(location.name, error))
            continue
        yield folder
        pending += reversed([location / name for name in inner if not excludes(location / name)])


def _files_in(folder: Folder) -> list[Location]:
    """A pipe would block, so it is left out. A broken link is worth reporting."""
    files = [folder.location / name for name in sorted(set(folder.names) - set(folder.subfolders))]
    return [file for file in files if not file.is_pipe_or_device()]
