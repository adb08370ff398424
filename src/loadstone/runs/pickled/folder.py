"""A folder of pickled objects, read as a run without running them."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from loadstone.checkpoints.checkpoint import open as open_checkpoint
from loadstone.checkpoints.load import load
from loadstone.checkpoints.reader import CheckpointReader
from loadstone.errors import FormatError, LoadstoneError, MissingFileError, UsageError
from loadstone.io.locations import Location
from loadstone.io.sniff import HEAD_BYTES, explain_impostor
from loadstone.limits import Limits
from loadstone.pickles.renames import Renames
from loadstone.runs.layout import PICKLED_PARTS
from loadstone.runs.metrics.history import Series, series_of
from loadstone.runs.metrics.journal import Record
from loadstone.runs.pickled.plain import attributes_of, to_plain
from loadstone.runs.pickled.trackers import tracker_rows
from loadstone.tensors.frameworks import Framework

TRACKER_OF = {"train": "tracker_training", "validation": "tracker_validation"}

# torch's old format has protocol 2, and more after it.
_PLAIN_PICKLES = (b"\x80\x03", b"\x80\x04", b"\x80\x05")


class PickledFolder:
    """Each file is read when it is asked for, so a missing or damaged one costs only itself."""

    from_pickles = True

    def __init__(
        self,
        location: Location,
        names: Iterable[str],
        rename: Mapping[str, str] | None = None,
        trust: Iterable[Any] = (),
        limits: Limits = Limits(),
    ) -> None:
        self.location = location
        self._spelling = {name.lower(): name for name in sorted(names)}
        self._renames, self._has_rules = Renames(rename), bool(rename)
        self._trust = trust if isinstance(trust, str | type) else tuple(trust)
        self._limits = limits

    def _file(self, part: str) -> Location:
        return self.location / self._spelling.get(f"{part}.pkl", f"{part}.pkl")

    def size_of(self, part: str) -> int:
        """The bytes of a file, which must be there and not be empty."""
        file = self._file(part)
        if not (stat := file.stat()):
            raise MissingFileError(f"{file}: the file is missing. The run's other parts can be read.")
        if not stat.size:
            raise FormatError(
                f"{file}: the file is empty, as a failed save leaves it. The run's other parts can be read."
            )
        return stat.size

    def check_whole(self, part: str) -> None:
        """What can be told without parsing: a plain pickle ends with its STOP opcode."""
        size, file = self.size_of(part), self._file(part)
        head = file.read_range(0, HEAD_BYTES)
        is_cut_off = head.startswith(_PLAIN_PICKLES) and file.read_range(size - 1, 1) != b"."
        if cause := "the file is cut off. Copy it again." if is_cut_off else explain_impostor(head):
            raise FormatError(f"{file}: {cause}")

    def _inert(self, part: str) -> Any:
        self.size_of(part)
        return load(self._file(part), limits=self._limits)

    def settings(self) -> dict[Any, Any]:
        settings = to_plain(self._inert("settings"), self._file("settings"))
        if not isinstance(settings, dict):
            raise FormatError(
                f"{self._file('settings')}: it holds no object of settings. "
                "See what it holds with `loadstone inspect`."
            )
        settings.pop("__class__", None)
        return settings

    def _tracker(self, split: str) -> Mapping[Any, Any]:
        return attributes_of(self._inert(TRACKER_OF[split])) or {}

    def load(self, part: str) -> Any:
        if part not in PICKLED_PARTS:
            raise UsageError(
                f"{self.location}: load() takes one of {', '.join(PICKLED_PARTS)}, not {part!r}."
            )
        self.size_of(part)
        names = self._describe(part)
        # A rule is unused only if it matches nothing in any of the files.
        for other in set(PICKLED_PARTS) - {part} if self._has_rules else ():
            with suppress(LoadstoneError):
                self._describe(other)
        is_live = self._trust and any(name.startswith("torch.") for name in names)
        options: dict[str, Any] = {"rename": self._renames, "trust": self._trust, "limits": self._limits}
        return load(self._file(part), framework="torch" if is_live else "numpy", **options)

    def _describe(self, part: str) -> list[str]:
        """The names in a file. The rename rules learn which of them matched."""
        reader = CheckpointReader(self._file(part), self._renames, self._limits)
        with closing(reader.container):
            reader.describe()
        return [*reader.context.uses.mentions, *reader.context.names_built()]

    def records(self, split: str | None, *, labels: bool) -> list[Record]:
        if split not in TRACKER_OF:
            return []
        return tracker_rows(split, self._tracker(split), self._file(TRACKER_OF[split]), labels=labels)

    def series(self, split: str, *, labels: bool = False) -> Series:
        return series_of(self.records(split, labels=labels), split)

    def splits(self) -> list[str]:
        return list(TRACKER_OF)

    def times(self, split: str) -> list[float]:
        times = self._tracker(split).get("times")
        listed = times if isinstance(times, list) else []
        return [time for time in listed if isinstance(time, float) and math.isfinite(time)]

    def last_epoch(self) -> int:
        """The step of the model, or 0 if the training tracker cannot tell."""
        try:
            return max((row["step"] for row in self.records("train", labels=False)), default=0)
        except LoadstoneError:
            return 0

    def steps(self) -> list[int]:
        try:
            self.size_of("model")
        except LoadstoneError:
            return []
        return [self.last_epoch()]

    def state_dict(self, name: str, step: int | None, framework: Framework) -> dict[str, Any]:
        if name != "model":
            raise UsageError(f"{self.location}: a pickled folder holds only the model's state, not {name!r}.")
        if step is not None and step != self.last_epoch():
            raise UsageError(f"{self.location}: its one model is of step {self.last_epoch()}, not {step}.")
        self.size_of("model")
        with open_checkpoint(self._file("model"), limits=self._limits) as checkpoint:
            return checkpoint.state_dict(framework=framework)

    def model_attributes(self) -> dict[str, Any]:
        """The model's class, layers and sizes."""
        self.size_of("model")
        with open_checkpoint(self._file("model"), limits=self._limits) as checkpoint:
            return checkpoint.metadata()

    def digests(self) -> dict[str, str]:
        digests = {}
        for file in filter(Location.is_file, map(self._file, PICKLED_PARTS)):
            digest = hashlib.sha256()
            for chunk in file.chunks():
                digest.update(chunk)
            digests[file.base_name] = digest.hexdigest()
        return digests
