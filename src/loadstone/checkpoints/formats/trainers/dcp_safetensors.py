"""What torch's HuggingFaceStorageWriter saves on each rank: safetensors files of pieces, with no index."""

import json
import re
from collections import defaultdict
from typing import Any

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.folders import config_in
from loadstone.checkpoints.formats.opener import Folder, Opener
from loadstone.checkpoints.formats.trainers.merged import (
    Merged,
    are_copies,
    missing_files,
    mixed_steps,
    require_ranks,
)
from loadstone.errors import FormatError, MissingFileError, UsageError
from loadstone.io.locations import Location
from loadstone.pickles.context import Context
from loadstone.tensors.boxes import Box
from loadstone.tensors.pieces import Piece, assemble
from loadstone.tensors.tensor import checked_shape

FILE = re.compile(r"shard-(\d{5})-model-(\d{5}-of-\d{5})\.safetensors")
SHARDING_INFO = "DCP_SHARDING_INFO"
_TOKEN_EMBEDDING = re.compile(r"(tok|word)\w*emb|emb\w*(tok|_in)|\bwte\.")


def open_folder(folder: Folder, opener: Opener) -> Container | None:
    found = [match for name in folder.names if (match := FILE.fullmatch(name))]
    if not found:
        return None
    ranks = {int(match[1]) for match in found}
    name_of = f"shard-{{:05d}}-model-{found[0][2]}.safetensors".format
    require_ranks(folder.location, ranks, range(1, max(ranks) + 1), name_of)
    return DcpSafetensors(folder, opener, [match[0] for match in found])


def offsets_in(header: dict[str, str]) -> dict[str, tuple[int, ...]]:
    info = json.loads(header[SHARDING_INFO])
    return {key: checked_shape(entry["saved_offsets"]) for key, entry in info.items()}


class DcpSafetensors(Merged):
    """No file has the full shapes or the number of ranks, so without the last rank tensors are just short."""

    format = "torch-dcp-safetensors"

    def __init__(self, folder: Folder, opener: Opener, names: list[str]) -> None:
        super().__init__(folder, opener, names)
        self._folder = folder.location
        self._ranks = len({name.partition("-model-")[0] for name in names})
        self._pieces: dict[str, dict[Box, Piece]] = defaultdict(dict)

    def merge(self, context: Context) -> Any:
        ranks_of: dict[str, set[str]] = defaultdict(set)
        with_matrices = set()
        for name, file in self.files.items():
            tensors, offsets = self.read_file(context, name), offsets_in(file.header)
            rank, _, part = name.partition("-model-")
            for key, tensor in tensors.items():
                piece = Piece(offsets[key], tensor)
                first = self._pieces[key].setdefault(piece.box, piece)
                if first is not piece and not are_copies(first.tensor, tensor):
                    raise mixed_steps(self.name, f"{name} and an earlier rank hold different copies of {key}")
                if len(tensor.shape) > 1:
                    with_matrices.add(part)
            ranks_of[part].add(rank)
        self._check_files(ranks_of, with_matrices)
        self.notes.append(f"Joined the files of {self._ranks} rank{'s' * (self._ranks != 1)}.")
        return {key: self._joined(key, list(found.values())) for key, found in self._pieces.items()}

    def _check_files(self, ranks_of: dict[str, set[str]], with_matrices: set[str]) -> None:
        """The keys may be spread over numbered files. Every rank then writes each that has sharded keys."""
        if len({part.partition("-of-")[2] for part in ranks_of}) > 1:
            raise FormatError(f"{self.name}: its files are numbered for different saves. Keep those of one.")
        count = int(next(iter(ranks_of)).partition("-of-")[2][:5])
        numbers = {int(part.partition("-of-")[0]) for part in ranks_of}
        name_of = f"shard-*-model-{{:05d}}-of-{count:05d}.safetensors".format
        require_ranks(self.name, numbers, range(1, count + 1), name_of)
        groups = {
            frozenset(holders) for holders in ranks_of.values()
        }  # pipeline stages have files of their own
        for part in sorted(with_matrices):
            if absent := next((group - ranks_of[part] for group in groups if group > ranks_of[part]), None):
                raise missing_files(
                    self.name, (f"{rank}-model-{part}" for rank in sorted(absent)), len(absent)
                )

    def _joined(self, key: str, pieces: list[Piece]) -> Any:
        return assemble(f"{self.name}: {key}", _extent(pieces), pieces)

    def check_world_size(self, given: int | None) -> None:
        if given is not None:
            name_of = "shard-{:05d}-model-*.safetensors".format
            require_ranks(self.name, range(1, self._ranks + 1), range(1, given + 1), name_of)
        if not (self._config_shows_all_ranks() or given or self._cuts_show_all_ranks()):
            raise UsageError(
                f"{self.name}: its files are of {self._ranks} rank{'s' * (self._ranks != 1)}, and nothing "
                "shows that the job had no more. Without the last rank's, tensors would be cut short. "
                "Pass the job's number of ranks as world_size= (--world-size)."
            )

    def _cuts_show_all_ranks(self) -> bool:
        """torch gives each rank ceil(length / ranks) rows, so a short last piece can rule out one more."""
        for found in self._pieces.values():
            pieces = list(found.values())
            for axis, length in enumerate(_extent(pieces)):
                cuts = sorted({(piece.offsets[axis], piece.tensor.shape[axis]) for piece in pieces})
                is_cut_short = len(cuts) == self._ranks and cuts[-1][1] < cuts[0][1]
                if is_cut_short and -(-length // (self._ranks + 1)) < cuts[0][1]:
                    return True
        return False

    def _config_shows_all_ranks(self) -> bool:
        """The token embedding has the config's shape. If it is short of that, a rank is missing."""
        wanted = _embedding_shape(self._folder) or _embedding_shape(self._folder.parent)
        shapes = {
            key: shape
            for key, found in self._pieces.items()
            if wanted and _TOKEN_EMBEDDING.search(key) and (len(found) > 1 or self._ranks == 1)
            if len(shape := _extent(list(found.values()))) == 2 and shape[1] == wanted[1]
        }
        if wanted and shapes and all(shape[0] < wanted[0] for shape in shapes.values()):
            key, shape = next(iter(shapes.items()))
            raise MissingFileError(
                f"{self.name}: {key} has {shape[0]:,} rows, and config.json says {wanted[0]:,}. The files of "
                f"rank {self._ranks + 1} and later are missing: copy those of every machine into this folder."
            )
        return wanted in shapes.values()


def _extent(pieces: list[Piece]) -> tuple[int, ...]:
    """An empty piece still has its offset, which shows how far the tensor reaches."""
    ends = zip(*([indices.stop for indices in piece.box] for piece in pieces), strict=True)
    return checked_shape([max(along) for along in ends])


def _embedding_shape(folder: Location) -> tuple[int, int] | None:
    config = config_in(folder)
    for each in (config.get("text_config"), config):
        match each:
            case {"vocab_size": int(rows), "hidden_size": int(width)} | {
                "vocab_size": int(rows),
                "n_embd": int(width),
            }:
                return rows, width
    return None
