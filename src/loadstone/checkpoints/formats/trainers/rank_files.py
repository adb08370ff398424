"""One torch.save of DTensors or ShardedTensors for each rank, under the names that verl gives them."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.opener import Folder, Opener
from loadstone.checkpoints.formats.trainers.distributed_tensors import (
    is_distributed,
    local_pieces,
    whole_shape,
)
from loadstone.checkpoints.formats.trainers.merged import (
    Merged,
    Path,
    are_copies,
    checked,
    listed,
    map_leaves,
    mixed_steps,
    number_in,
    require_one_step,
    require_ranks,
)
from loadstone.errors import FormatError
from loadstone.pickles.context import Context
from loadstone.pickles.graph import key_text, walk
from loadstone.tensors.boxes import Box
from loadstone.tensors.pieces import Piece, assemble
from loadstone.tensors.tensor import Tensor

FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d{0,8})_rank_(0|[1-9]\d{0,8})\.pt")
_STEP_KEY = re.compile(r"(global_)?steps?|iter(ation)?|epoch")


def open_folder(folder: Folder, opener: Opener) -> Container | None:
    found = [match for name in folder.names if (match := FILE.fullmatch(name))]
    models = [match for match in found if match[1] == "model"]
    if not models:
        return None
    if len(sizes := sorted({int(match[2]) for match in models})) > 1:
        raise FormatError(
            f"{folder.location}: it mixes saves of the world sizes {listed(sizes, len(sizes))}. "
            "Move each save's files into a folder of their own."
        )
    ranks = range(sizes[0])
    name_of = f"model_world_size_{len(ranks)}_rank_{{}}.pt".format
    require_ranks(folder.location, {int(match[3]) for match in models}, ranks, name_of)
    extra = [match[0] for match in found if match[1] == "extra_state" and int(match[2]) == len(ranks)]
    merged = RankFiles(folder, opener, [*map(name_of, ranks), *extra])
    if len(found) > len(models):
        merged.notes.append("The optim_* and extra_state_* files hold no weights, and are not merged.")
    return merged


class RankFiles(Merged):
    format = "torch-rank-files"

    def merge(self, context: Context) -> Any:
        trees = {name: checked(self.read_file(context, name), dict) for name in self.files}
        schedulers = {name: trees.pop(name).get("lr_scheduler") for name in self.files if "extra" in name}
        steps = {
            name: state.get("last_epoch") for name, state in schedulers.items() if isinstance(state, dict)
        }
        require_one_step(self.name, steps, "the scheduler's step")
        by_path: dict[Path, dict[str, Any]] = defaultdict(dict)
        for name, tree in trees.items():
            map_leaves(context, tree, partial(_collect, by_path, name))
        self._is_sharded = any(is_distributed(leaf) for held in by_path.values() for leaf in held.values())
        self._differing: list[str] = []
        joined = {path: self._join(context, path, held) for path, held in by_path.items()}
        if self._differing:
            names = listed(self._differing, len(self._differing))
            self.notes.append(f"The ranks hold different values for {names}. The first rank's are used.")
        # Under pipeline parallelism, each rank has keys of its own.
        first, *others = trees.values()
        for tree in others:
            _add_keys(context, first, tree)
        return map_leaves(context, first, lambda path, _: joined.pop(path)) if joined else first

    def _join(self, context: Context, path: Path, held: dict[str, Any]) -> Any:
        key = ".".join(key_text(part, 0)[:200] for part in path)
        first = next(iter(held.values()))
        if any(map(is_distributed, held.values())):
            return self._join_pieces(context, key, held)
        if path and type(path[-1]) is str and _STEP_KEY.fullmatch(path[-1]):
            require_one_step(self.name, {name: number_in(leaf) for name, leaf in held.items()}, key)
        if type(first) is not Tensor:
            _refuse_hidden_tensors(context, f"{self.name}: {key}", first)
        elif different := [n for n, t in held.items() if t is not first and not are_copies(first, t)]:
            is_matrix = sum(length > 1 for length in first.shape) > 1  # such as each rank's own experts
            if is_matrix or not self._is_sharded or any(each.shape != first.shape for each in held.values()):
                raise FormatError(
                    f"{self.name}: {key} is a plain tensor that differs in {different[0]}, and nothing says "
                    "how the ranks' parts join. Save with a sharded or a full state dict."
                )
            self._differing.append(key)  # buffers, such as the running means of each rank's batches
        return first

    def _join_pieces(self, context: Context, key: str, held: dict[str, Any]) -> Tensor:
        where = f"{self.name}: {key}"
        if (
            not all(map(is_distributed, held.values()))
            or len(shapes := set(map(whole_shape, held.values()))) > 1
        ):
            raise FormatError(
                f"{where} has different shapes or classes on different ranks. Use one save's files."
            )
        pieces: dict[Box, tuple[str, Piece]] = {}
        for name, stub in held.items():
            for piece in local_pieces(where, stub):
                context.spend(1)
                holder, first = pieces.setdefault(piece.box, (name, piece))
                if first is not piece and piece.tensor.size and not are_copies(first.tensor, piece.tensor):
                    raise mixed_steps(
                        self.name, f"{holder} and {name} hold different copies of a part of {key}"
                    )
        return assemble(where, shapes.pop(), (piece for _, piece in pieces.values()))


def _collect(by_path: dict[Path, dict[str, Any]], name: str, path: Path, leaf: Any) -> None:
    by_path[path][name] = leaf


def _add_keys(context: Context, target: dict[Any, Any], source: dict[Any, Any]) -> None:
    context.spend(len(source))
    for key, value in dict.items(source):
        if isinstance(own := dict.setdefault(target, key, value), dict) and own is not value:
            _add_keys(context, own, checked(value, dict))


def _refuse_hidden_tensors(context: Context, where: str, leaf: Any) -> None:
    for _, values in walk(leaf):
        context.spend(len(values))
        if any(type(value) is Tensor for value in values):
            raise FormatError(
                f"{where} is an object that holds tensors, which cannot be joined across ranks."
            )
