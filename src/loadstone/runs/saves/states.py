"""This rank's share of the states in a save, checked and held against the caller's objects."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoints.saves.manifest import RANDOM_STATE
from loadstone.checkpoints.saves.tree import Unread, joined, leaves, replace_leaves
from loadstone.distributed import ALONE, Ranks
from loadstone.errors import FileError, FormatError, MismatchError, OutageError, UsageError, warn
from loadstone.runs.objects.given import Objects, is_generator, is_module, is_optimizer
from loadstone.runs.objects.matching import fit
from loadstone.runs.objects.modules import loads_plainly
from loadstone.runs.objects.nested import is_stateful
from loadstone.runs.saves.checksums import checked_contents, contents_of
from loadstone.runs.saves.save import Save
from loadstone.runs.sharding.shards import Part, Share, share_like
from loadstone.tensors.boxes import as_slice
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.factory import NumpyFactory
from loadstone.tensors.frameworks import to_torch
from loadstone.tensors.memory import Memory
from loadstone.tensors.storage import Span, Storage
from loadstone.tensors.tensor import Tensor, storage_of

States = dict[str, Any]

_READERS = 8
"""They mostly wait for a disk or a server."""


@dataclass
class _UnreadShare:
    whole: Unread
    share: Share

    def __post_init__(self) -> None:
        stored = {piece.box: piece.tensor for piece in self.whole.pieces}
        self.tensors: list[Tensor] = [
            stored[box] if box in stored else self.whole.tensor[tuple(map(as_slice, box))]
            for box in self.share.boxes
        ]


def read_state(save: Save, name: str, framework: str, rank: int | None, ranks: Ranks) -> Any:
    """One object's state, with whole tensors."""
    save.require([name])
    with checked_contents(save, name) as contents:
        trees = contents.trees(name)
        if rank is not None and len(trees) > 1 and rank >= len(trees):
            raise UsageError(
                f"{save.location}: {name} was saved by ranks 0 to {len(trees) - 1}, and not by {rank}."
            )
        tree = _tree_for(ranks, save, name, trees) if rank is None else trees[rank % len(trees)]
        return _read(contents.state(name, tree, framework))


def team_for(objects: Objects, save: Save, ranks: Ranks) -> Ranks:
    """The ranks that restore together. One alone may restore what is the same on all."""
    save.require(objects.by_name)
    has_shares = any(save.manifest.objects[name].weights for name in objects.by_name)
    return ranks if ranks.world_size > 1 and (has_shares or objects.are_sharded()) else ALONE


def read_for(objects: Objects, save: Save, ranks: Ranks, team: Ranks) -> dict[str, Any]:
    """This rank's states, held against the objects, and its random state if the save has one.

    Each rank of the `team` checks a share of the files, and a fault on one is raised on all.
    """
    if len(seen := set(team.on_each(lambda: save.name))) > 1:
        raise UsageError(
            f"The ranks would restore different saves: {', '.join(sorted(seen))}. Give all one step."
        )
    read: list[Any] = []

    def find_damage() -> None:
        """Damage that one rank finds can show as any error on another, and all must go back alike."""
        try:
            read.append(_read_for(objects, save, ranks, team))
        except (FormatError, FileError, OutageError):
            raise
        except Exception as error:
            read.append(error)

    def outcome() -> dict[str, Any]:
        if isinstance(result := read.pop(), Exception):
            raise result
        return result  # type: ignore[no-any-return]

    team.on_each(find_damage)
    return team.together(outcome)


def _read_for(objects: Objects, save: Save, ranks: Ranks, team: Ranks) -> dict[str, Any]:
    saved = save.manifest.objects
    with checked_contents(save, None, team) as contents:
        trees = {name: contents.trees(name) for name in (*objects.by_name, RANDOM_STATE) if name in saved}
        saved_ranks = max(map(len, trees.values()), default=1)
        if saved_ranks not in (1, ranks.world_size) and ranks.world_size > 1:
            warn(
                f"{save.location}: saved by {saved_ranks} ranks and restored by {ranks.world_size}, "
                "so the job will not repeat the uninterrupted one exactly."
            )
        if ranks.rank >= saved_ranks:  # a rank that did not exist at the save keeps its random state
            trees.pop(RANDOM_STATE, None)
        states = {
            name: contents.state(name, _tree_for(ranks, save, name, each), None)
            for name, each in trees.items()
        }
        return fitted(objects, states, {name: saved[name].class_name for name in states}, save.location)


def _tree_for(ranks: Ranks, save: Save, name: str, trees: list[Any]) -> Any:
    if len(trees) not in (1, ranks.world_size) and save.manifest.objects[name].weights:
        if (whole := joined(trees)) is not None:
            return whole
        warn(
            f"{save.location}: {name} differed between the {len(trees)} ranks that saved it, and this is "
            f"that of rank {ranks.rank % len(trees)}. "
            f"Read any other with run.state_dict({name!r}, rank=)."
        )
    return trees[ranks.rank % len(trees)]


def fitted(
    objects: Objects, states: dict[str, Any], classes: Mapping[str, str], where: object
) -> dict[str, Any]:
    """The values of the states that this rank needs, once they are known to fit the objects."""
    fit(objects, states, classes, where)
    shares = {name: _share(objects, objects.by_name.get(name), state) for name, state in states.items()}
    # A plain model copies its values, so they need no memory of their own meanwhile.
    copied = {name for name, obj in objects.by_name.items() if is_module(obj) and loads_plainly(obj)}
    kept = _read({name: share for name, share in shares.items() if name not in copied})
    return dict(kept | _read({name: shares[name] for name in copied}, mmap=True))


def check_nothing_left(objects: Objects, save: Save, ranks: Ranks, taken: Collection[str]) -> None:
    """A resume goes on with the whole job. The caller has `taken` what it needs of some objects itself."""
    saved = save.manifest.objects
    left = [name for name in save.names if name not in objects.by_name]
    for name in (name for name in objects.by_name if name in saved):
        if any(path.startswith(f"{name}.") for path in objects.by_path):  # an empty dict takes every state
            left += [path for path in saved[name].holds if path not in objects.by_path]
    if left:
        raise MismatchError(
            f"{save.location}: the save also holds {', '.join(left)}, which the job would go on without. "
            "Pass that to resume() too, or call restore() to take only a part."
        )
    for name, count in ranks_left_out(objects, save, ranks).items():
        if name not in taken:
            raise MismatchError(
                f"{save.location}: {name} differed between the {count} ranks that saved it, and this job has "
                f"{ranks.world_size}. Resume on {count}. Or call restore(), which gives each rank one of the "
                f"states, and read the others with run.state_dict({name!r}, rank=)."
            )


def ranks_left_out(objects: Objects, save: Save, ranks: Ranks) -> dict[str, int]:
    """The objects that some rank saved and none would get, with the number of ranks that saved them.

    Random generators and a model's batch statistics do not count: any rank's will do.
    """
    left = {}
    with closing(contents_of(save)) as contents:
        for name, saved in save.manifest.objects.items():
            live = objects.by_name.get(name)
            if (
                not saved.per_rank
                or live is None
                or is_generator(live)
                or (is_module(live) and not saved.weights)
            ):
                continue
            trees = contents.trees(name)
            if len(trees) > ranks.world_size and not (saved.weights and joined(trees) is not None):
                left[name] = len(trees)
    return left


def _share(objects: Objects, live: Any, saved: Any) -> Any:
    """Narrow a saved state to what the live object keeps on this rank."""
    if is_optimizer(live):
        view = objects.view(live)
        for number, slot in view.numbered(saved) if view.is_sharded else ():
            if not slot.is_here:
                saved["state"].pop(number, None)
            for key, value in (entry := saved["state"].get(number, {})).items():
                if isinstance(value, Unread) and (share := view.share(slot, key, value.shape)):
                    entry[key] = _UnreadShare(value, share)
        return saved
    if is_stateful(live):
        return _share(objects, objects.state_of(live), saved)
    if isinstance(saved, Unread):
        share = share_like(live, saved.shape)
        return _UnreadShare(saved, share) if share else saved
    if isinstance(live, Mapping) and isinstance(saved, dict):
        for key in saved.keys() & live.keys():
            saved[key] = _share(objects, live[key], saved[key])
    elif isinstance(live, list | tuple) and type(saved) in (list, tuple) and len(live) == len(saved):
        return type(saved)(_share(objects, *pair) for pair in zip(live, saved, strict=True))
    return saved


def _place(storage: Storage) -> tuple[str, int]:
    """In this order, each file is read from its start to its end."""
    if not isinstance(storage, Span):
        return "", 0
    source, offset = storage.locate()
    return source.name, offset


def _read(state: Any, *, mmap: bool = False) -> Any:
    wanted = [leaf.tensor for leaf in leaves(state) if isinstance(leaf, Unread)]
    wanted += [tensor for leaf in leaves(state) if isinstance(leaf, _UnreadShare) for tensor in leaf.tensors]
    memory = Memory(mmap=mmap, readers=_READERS)
    memory.preload(sorted(map(storage_of, wanted), key=_place))
    array_of = NumpyFactory(memory).array
    made: dict[object, Any] = {}  # tied weights come back as one object

    def make(leaf: Unread | _UnreadShare) -> Any:
        if isinstance(leaf, _UnreadShare):
            pairs = zip(leaf.share.boxes, leaf.tensors, strict=True)
            parts = [Part(tuple(axis.start for axis in box), to_torch(array_of(each))) for box, each in pairs]
            return leaf.share.build(parts, BY_NAME[leaf.whole.tensor.dtype_name])
        if (key := (leaf.tensor, leaf.as_torch)) not in made:
            made[key] = to_torch(array_of(leaf.tensor)) if leaf.as_torch else array_of(leaf.tensor)
        return made[key]

    return replace_leaves(state, Unread | _UnreadShare, make)
