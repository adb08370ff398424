"""Whether the data files that a folder or a pattern gives are one whole dataset."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from urllib.parse import unquote

from loadstone.errors import FormatError, MissingFileError, UsageError
from loadstone.io.locations import Location
from loadstone.io.text import parse_json

DELTA_LOG = "_delta_log/"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(r"(train|test|val|dev|eval|h[eo]ldout)(?:ing|id|idation|uation)?(?:s|set|data|mini)?")
_COUNTED = re.compile(r"(.*?)(\d{1,9})([-_]of[-_](\d{1,9}))(.*)", re.DOTALL)
_NUMBERED = re.compile(r"((?:.*/)?[^/.]*?)(\d{1,9})(\.[^/]*)", re.DOTALL)


def splits_named(path: str) -> frozenset[str]:
    words = (_SPLIT.fullmatch(word.lower()) for word in _WORD.findall(re.sub("[-_ ]out", "out", path)))
    return frozenset("val" if word[1] in ("dev", "eval") else word[1] for word in words if word)


def refuse_several_splits(where: object, paths: Collection[str], *, is_chosen: bool) -> None:
    """Where one file is named for a split, all must be. Other names could mean anything."""
    examples = {splits_named(path): path for path in sorted(paths, reverse=True)}
    if len(examples) > 1 and not (is_chosen and all(names <= {"train"} for names in examples)):
        raise UsageError(
            f"{where}: it holds several splits ({', '.join(sorted(examples.values())[:4])}). Name the folder "
            "of one, or its files with a pattern such as **/train*. Files that you list are read as they are."
        )


def refuse_compressed_copies(folder: Location, paths: Collection[str]) -> None:
    """Unpacking a file often leaves the packed one beside it."""
    names = set(paths)
    if packed := next((path for path in paths if path.rpartition(".")[0] in names), None):
        raise UsageError(
            f"{folder}: it holds both {packed} and {packed.rpartition('.')[0]}, so each row would count "
            "twice. Remove one, or name the files with a pattern."
        )


def _missing(paths: Collection[str], has_gaps: bool) -> Iterator[str]:
    sets: dict[tuple[str, str, int], dict[int, int]] = defaultdict(dict)
    for path in paths:
        if found := _COUNTED.fullmatch(path):
            # datasets once ended each name with a hash of its own.
            ending = re.sub(r"^-[0-9a-f]{16}\b", "-*", found[5])
            sets[found[1], found[3] + ending, int(found[4])][int(found[2])] = len(found[2])
        elif not has_gaps and (found := _NUMBERED.fullmatch(path)):
            sets[found[1], found[3], 0][int(found[2])] = len(found[2])
    for (before, after, count), numbers in sets.items():
        width, low, high = min(numbers.values()), min(numbers), max(numbers)
        if count:
            low = int(low > 0 and (high == count or width < 5))
            high = low + count - 1 if count > len(numbers) else -1
        # Years, months and sizes are numbers too. Shards count from the start, and most are there.
        elif low > (width >= 3) or high - low >= 2 * len(numbers):
            continue
        yield from (f"{before}{n:0{width}}{after}" for n in range(low, high + 1) if n not in numbers)


def refuse_missing_shards(
    folder: Location, paths: Collection[str], is_meant: Callable[[str], bool], *, has_gaps: bool
) -> None:
    """`has_gaps` is for a writer that leaves out empty shards, as Spark does."""
    if missing := next(filter(is_meant, _missing(paths, has_gaps)), None):
        raise MissingFileError(
            f"{folder / missing}: this shard is missing from its numbered set. Download or copy it. "
            "To read only some shards, list them, or name them with a pattern such as *{000..003}*."
        )


def stale_in_delta_table(table: Location, names: Collection[str]) -> set[str]:
    """The files that a Delta table's log does not count. `names` are all under the table."""
    logs = sorted(name for name in names if re.fullmatch(rf"{DELTA_LOG}\d+\.json", name))
    is_whole = [int(name[len(DELTA_LOG) : -5]) for name in logs] == list(range(len(logs)))
    live: dict[str, bool] = {}
    for name in logs:
        for line in filter(bytes.strip, (table / name).read().splitlines()):
            entry = parse_json(line, table / name)
            for action in ("remove", "add") if isinstance(entry, dict) else ():
                if isinstance(file := entry.get(action), dict):
                    live[unquote(str(file.get("path")))] = action == "add"
                    is_whole = is_whole and not file.get("deletionVector")
    if not is_whole:
        raise FormatError(
            f"{table}: the log of this Delta table does not say in plain files which rows are current. "
            "Read it with the deltalake package, and give its to_pyarrow_table() as the data."
        )
    return {name for name in names if not live.get(name)} if live else set()
