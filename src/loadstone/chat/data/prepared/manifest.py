"""The layout of a prepared folder, and its manifest. These classes are the stored schema."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from loadstone.chat.messages.rows import Task
from loadstone.chat.processor import Processor
from loadstone.errors import FormatError
from loadstone.io.locations import Location
from loadstone.io.stored_formats import Count, Positive, StoredFormat
from loadstone.io.text import parse_json

T = TypeVar("T")

MANIFEST = "manifest.json"
LENGTHS = "lengths.npy"
REJECTS = "rejects.jsonl"
MEDIA = "media"
SHARDS = "shards"
UNFINISHED = "unfinished"
"""The folder that holds a run's config and receipts, and its results while they replace older ones."""

RULES = 3
"""The revision of the rules that turn rows into samples. Raise it when a wrong result is corrected."""

REPAIR = "Copy the folder again, or run `loadstone prepare` with --force."
FORMAT = StoredFormat(
    "loadstone-prepared",
    3,
    refusal="this was not written by `loadstone prepare`. Check the path.",
    repair=REPAIR,
)
SHARD_NAME = re.compile(r"\d{6,}\.parquet")
MEDIUM_NAME = re.compile(r"[0-9a-f]{32}-\d{1,15}")

Store = Literal["pixels", "source"]


def shard_name(number: int) -> str:
    return f"{number:06}.parquet"


@dataclass(frozen=True)
class Config:
    """What decides the content of the shards, besides the rows."""

    fingerprint: str
    family: str
    options: dict[str, Any]
    """They say how another processor differs, and hold the few settings that the fingerprint lacks."""
    train: bool
    shard_rows: Positive
    task: Task = "sft"
    store: Store = "pixels"
    rules: Count = 0
    """Their revision, or 0 where the folder does not say."""

    @staticmethod
    def of(processor: Processor, train: bool, shard_rows: int, task: Task, store: Store) -> "Config":
        options = processor.options | processor.unhashed_settings
        return Config(processor.fingerprint, processor.family, options, train, shard_rows, task, store, RULES)

    def difference(self, processor: Processor) -> str | None:
        """How `processor` differs from the one that this was made with, if it does."""
        then = {"family": self.family, **self.options}
        now = {"family": processor.family, **processor.options, **processor.unhashed_settings}
        changes = {
            key: f"{key} was {then[key]!r} and is {now[key]!r}"
            for key in now
            if then.get(key, now[key]) != now[key]
        }
        if processor.fingerprint == self.fingerprint:
            return next((changes[key] for key in processor.unhashed_settings if key in changes), None)
        return "; ".join(changes.values()) or "its tokenizer, chat template or image settings differ"


@dataclass(frozen=True)
class Shard:
    name: str
    rows: Count
    bytes: Count
    index: Count = 0
    """Where its index starts, or 0 if it has none."""
    checksum: Count = 0
    """Of its rows' checksums. It ties the index to this manifest."""


class Manifest(msgspec.Struct, frozen=True, rename={"config": "recipe"}):
    config: Config
    source: str
    """A hash of the source rows, and of the sizes and times of their media files."""
    content: str
    """A hash of the stored rows."""
    rows: Count
    rejected: Count
    tokens: Count
    shards: list[Shard]
    media_bytes: Count = 0
    staged: bool = False
    """Whether some of its files may still lie under `UNFINISHED`, on their way to replace older ones."""


def write_stored(location: Location, value: Config | Manifest) -> None:
    location.write(json.dumps(FORMAT.stamped(msgspec.to_builtins(value)), indent=1).encode() + b"\n")


def read_stored(location: Location, kind: type[T]) -> T:
    return FORMAT.checked(parse_json(location.read(), location), kind, location)


def read_manifest(folder: Location) -> Manifest:
    manifest = read_stored(folder / MANIFEST, Manifest)
    # A name becomes a path, so it must not be able to lead anywhere else.
    if not all(SHARD_NAME.fullmatch(shard.name) for shard in manifest.shards):
        raise FORMAT.damaged(folder / MANIFEST, "a shard has a name that loadstone never gives")
    if sum(shard.rows for shard in manifest.shards) != manifest.rows:
        raise FORMAT.damaged(folder / MANIFEST, "the shards' rows do not add up")
    return manifest


def find(folder: Location, manifest: Manifest, path: str) -> Location:
    """Where a file of the result lies now."""
    staged = folder / UNFINISHED / path
    return staged if manifest.staged and staged.is_file() else folder / path


def shard_sizes(results: Location) -> dict[str, int]:
    return {name: stat.size for name, stat in (results / SHARDS).files().items()}


def check_shards(folder: Location, manifest: Manifest) -> None:
    """An incomplete copy should fail now, and not hours into training."""
    sizes = shard_sizes(folder) | (shard_sizes(folder / UNFINISHED) if manifest.staged else {})
    for shard in manifest.shards:
        if sizes.get(shard.name) != shard.bytes:
            found = f"has {sizes[shard.name]:,}" if shard.name in sizes else "is missing"
            raise FormatError(
                f"{folder / SHARDS / shard.name}: it should have {shard.bytes:,} bytes and {found}. " + REPAIR
            )
