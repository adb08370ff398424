"""What differs between two checkpoints."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from loadstone.checkpoints import checkpoint
from loadstone.checkpoints.checkpoint import Checkpoint
from loadstone.checkpoints.compare.distance import Buffers, distance
from loadstone.checkpoints.compare.folders import changed_settings, further_weights
from loadstone.checkpoints.compare.renames import likely_renames
from loadstone.checkpoints.compare.sides import Pair, Side, sides_of
from loadstone.checkpoints.convert.model_files import folder_with_config
from loadstone.checkpoints.formats.folders import config_in
from loadstone.checkpoints.transforms.configs import changed_fields
from loadstone.checkpoints.transforms.keys import listed
from loadstone.errors import UsageError
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.sources import Source, as_source
from loadstone.limits import Limits
from loadstone.progress import Advance, progress
from loadstone.tensors.memory import in_threads
from loadstone.tensors.tensor import identity


@dataclass(frozen=True)
class Change:
    """How the tensors under one key differ."""

    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """In A and in B."""
    dtypes: tuple[str, str]
    """In A and in B, by torch's names."""
    max_difference: float | None
    """The largest absolute difference: infinite where one side alone is NaN, None without a measure."""
    differing: int | None
    """How many values lie outside the tolerance. None if the shapes differ, or one side has no values."""


@dataclass(frozen=True)
class Difference:
    """What `loadstone.diff` found."""

    only_in_a: tuple[str, ...]
    """The keys that B lacks, renamed ones included."""
    only_in_b: tuple[str, ...]
    """The keys that A lacks."""
    changed: dict[str, Change]
    """By key, the largest difference first."""
    renamed: dict[str, str]
    """For a key of `only_in_a`, the one of `only_in_b` that is likely the same tensor."""
    renamed_and_changed: dict[str, Change]
    """Those of `renamed` whose tensors differ too."""
    compared: int
    """How many keys both sides have."""
    max_difference: float
    """The largest over those keys, also if it is within the tolerance."""
    notes: tuple[str, ...]
    """What was not compared, and what else to know about the two."""
    changed_settings: tuple[str, ...] = ()
    """Files of two folders that make equal tensors another model: an adapter's scale, a module's config."""

    @property
    def equal(self) -> bool:
        """Whether both sides have the same keys, and nothing has changed."""
        return not (self.only_in_a or self.only_in_b or self.changed or self.changed_settings)


def diff(
    a: Source,
    b: Source,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    select: str | tuple[str | None, str | None] | None = None,
    all_tensors: bool = False,
    world_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> Difference:
    """Compare the weights of two checkpoints of any formats, streaming.

    Values are equal if |a - b| <= atol + rtol * |b|, or if both are NaN. Every set of weights that both
    hold is compared, and quantized weights by their real values.

    Args:
        a: Anything that `open` takes.
        b: The same.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        ignore_dtype: Another dtype is no difference, if the values agree.
        select: The path of the weights, or a pair with one for each side. Only those are then compared.
        all_tensors: Compare every tensor, under its full path.
        world_size: As in `open`.
        rename: As in `open`.
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        The keys that are missing, changed or likely renamed. Its `equal` says whether there are none.

    Raises:
        UsageError: A side holds no tensors, or has no such path.
        LoadstoneError: Whatever `open` raises.
    """
    for name, value in (("atol", atol), ("rtol", rtol)):
        if not isinstance(value, int | float) or not value >= 0:
            raise UsageError(f"{name} must be a number of at least 0, not {value!r}.")
    selects = tuple(select) if isinstance(select, tuple | list) else (select, select)
    if len(selects) != 2:
        raise UsageError("select must be one path for both sides, or a pair.")
    if all_tensors and selects != (None, None):
        raise UsageError("Give either select (--select) or all_tensors (--all), not both.")
    with ExitStack() as stack:
        opened: list[Checkpoint] = []

        def open_one(source: Source) -> Checkpoint:
            each = checkpoint.open(source, world_size=world_size, rename=rename, limits=limits)
            opened.append(stack.enter_context(each))
            return each

        sources = [as_source(each, storage_options) for each in (a, b)]
        pair = open_one(sources[0]), open_one(sources[1])
        folders = [each for each in sources if isinstance(each, Location) and each.is_folder()]
        configs = [config_in(folder_with_config(folder)) for folder in folders]
        config = next(filter(None, configs), None)
        notes: list[str] = []
        if len(configs) == 2 and (fields := changed_fields(configs[0], configs[1])):
            notes.append(f"Their config.json differs in {listed(fields)}. Only tensors are compared.")
        left, right = sides = sides_of(pair, None if all_tensors else selects, config, notes)
        settings = []
        if len(folders) == 2 and selects == (None, None):
            _add_further_weights(sides, pair, folders, open_one, notes)
            settings = changed_settings(*folders)
        for each, side in zip(pair, sides, strict=True):
            stack.enter_context(each._reader.checksums_deferred())
            stack.enter_context(each._reader.read_ahead(side.tensors.values()))
        threads = next(filter(None, (each._reader.parallel_reads for each in opened)), None)
        result = _Comparison(left, right, atol, rtol, ignore_dtype, threads).result()
    return replace(result, notes=tuple(notes), changed_settings=tuple(settings))


def _add_further_weights(
    sides: list[Side],
    pair: Pair,
    folders: list[Location],
    open_one: Callable[[Source], Checkpoint],
    notes: list[str],
) -> None:
    held = [further_weights(folder, opened) for folder, opened in zip(folders, pair, strict=True)]
    for label, opened, own in zip("AB", pair, held, strict=True):
        # Opening a folder passes over these files, with a note. Here each is compared, or gets its own note.
        files = [further.location.base_name for further in own.values() if further.location.is_file()]
        for note in opened._reader.container.notes:
            if any(f" holds {file}" in note for file in files):
                notes.remove(f"{label}: {note}")
    for name, further in (held[0] | held[1]).items():
        if name in held[0] and name in held[1]:
            inner = open_one(held[0][name].location), open_one(held[1][name].location)
            for side, more in zip(sides, sides_of(inner, (None, None), None, notes), strict=True):
                side.add(f"{name}/", more)
        elif further.is_loaded:
            sides[name in held[1]].add(f"{name}/", Side(dict(open_one(further.location).tensors)))
        else:
            notes.append(f"{'AB'[name in held[1]]}: only it holds {name}, which was not compared.")


@dataclass
class _Comparison:
    a: Side
    b: Side
    atol: float
    rtol: float
    ignore_dtype: bool
    threads: int | None
    buffers: Buffers = field(default_factory=Buffers)

    def result(self) -> Difference:
        a, b = self.a.tensors, self.b.tensors
        only_a, only_b = ({k: t for k, t in one.items() if k not in other} for one, other in ((a, b), (b, a)))
        common = dict(self._changes({key: key for key in a if key in b}))
        renamed = likely_renames(only_a, only_b)
        return Difference(
            only_in_a=tuple(only_a),
            only_in_b=tuple(only_b),
            changed=self._beyond_tolerance(common),
            renamed=renamed,
            renamed_and_changed=self._beyond_tolerance(dict(self._changes(renamed))),
            compared=len(common),
            max_difference=max((change.max_difference or 0.0 for change in common.values()), default=0.0),
            notes=(),
        )

    def _beyond_tolerance(self, changes: dict[str, Change]) -> dict[str, Change]:
        found = {
            key: change
            for key, change in changes.items()
            if change.differing != 0 or (change.dtypes[0] != change.dtypes[1] and self._dtype_counts(key))
        }
        return dict(sorted(found.items(), key=lambda item: -_rank(item[1])))

    def _dtype_counts(self, key: str) -> bool:
        return not (self.ignore_dtype or key in self.a.any_dtype or key in self.b.any_dtype)

    def _changes(self, pairs: dict[str, str]) -> Iterator[tuple[str, Change]]:
        """Tensors that are tied on both sides are read once."""
        same = {key: (identity(self.a.tensors[key]), identity(self.b.tensors[pairs[key]])) for key in pairs}
        first = {same[key]: key for key in reversed(pairs)}
        distinct = [key for key in pairs if first[same[key]] == key]
        sizes = {key: self.a.tensors[key].nbytes for key in distinct}
        with progress("Comparing", sum(sizes.values()), unit="bytes") as advance:
            found = in_threads(lambda key: self._change(key, pairs[key], advance), sizes, self.threads)
        return ((key, found[first[same[key]]]) for key in pairs)

    def _change(self, key_a: str, key_b: str, advance: Advance) -> Change:
        a, b = self.a.tensors[key_a], self.b.tensors[key_b]
        change = Change((a.shape, b.shape), (self.a.dtype(key_a), self.b.dtype(key_b)), None, None)
        layouts = self.a.layouts.get(key_a), self.b.layouts.get(key_b)
        if all(layouts) and layouts[0] != layouts[1]:
            return change  # as for sparse tensors of two sizes, whose parts may well be equal
        if a.shape != b.shape or a.is_meta != b.is_meta:
            return change
        if a.is_meta:
            return replace(change, differing=0)
        is_exact = key_a in self.a.exact or key_b in self.b.exact
        atol, rtol = (0.0, 0.0) if is_exact else (self.atol, self.rtol)
        found = distance(a, b, atol, rtol, self.buffers, advance)
        return replace(change, max_difference=found.largest, differing=found.differing)


def _rank(change: Change) -> float:
    return float("inf") if change.max_difference is None else change.max_difference
