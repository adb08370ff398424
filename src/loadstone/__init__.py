"""Checkpoints, runs, datasets and chats as tensors, without running code from the files."""

from importlib import import_module
from typing import TYPE_CHECKING

from loadstone.errors import LoadstoneError, LoadstoneWarning
from loadstone.limits import Limits

if TYPE_CHECKING:
    from loadstone import datasets, media
    from loadstone.chat.data import ChatDataset, ChatStream, PreparedDataset
    from loadstone.chat.processor import Processor
    from loadstone.checkpoints.checkpoint import Checkpoint, open
    from loadstone.checkpoints.compare.diff import diff
    from loadstone.checkpoints.convert.conversion import average, convert
    from loadstone.checkpoints.load import load
    from loadstone.checkpoints.modules.load_into import load_into
    from loadstone.checkpoints.security.scan import scan
    from loadstone.datasets import read_idx, write_idx
    from loadstone.interop.guard import guard
    from loadstone.loading import Loader
    from loadstone.pickles.stub import Stub, describe
    from loadstone.runs import Run
    from loadstone.tensors.tensor import Tensor

__version__ = "0.3.0"

__all__ = [
    "ChatDataset",
    "ChatStream",
    "Checkpoint",
    "Limits",
    "Loader",
    "LoadstoneError",
    "LoadstoneWarning",
    "PreparedDataset",
    "Processor",
    "Run",
    "Stub",
    "Tensor",
    "average",
    "convert",
    "datasets",
    "describe",
    "diff",
    "guard",
    "load",
    "load_into",
    "media",
    "open",
    "read_idx",
    "scan",
    "write_idx",
]

# Each part is imported on first use, so that a user of one never pays for the others.
_HOMES = {
    "ChatDataset": "chat.data",
    "ChatStream": "chat.data",
    "Checkpoint": "checkpoints.checkpoint",
    "Loader": "loading",
    "PreparedDataset": "chat.data",
    "Processor": "chat.processor",
    "Run": "runs",
    "Stub": "pickles.stub",
    "Tensor": "tensors.tensor",
    "average": "checkpoints.convert.conversion",
    "convert": "checkpoints.convert.conversion",
    "describe": "pickles.stub",
    "diff": "checkpoints.compare.diff",
    "guard": "interop.guard",
    "load": "checkpoints.load",
    "load_into": "checkpoints.modules.load_into",
    "open": "checkpoints.checkpoint",
    "read_idx": "datasets",
    "scan": "checkpoints.security.scan",
    "write_idx": "datasets",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("datasets", "media"):
            return import_module(f"loadstone.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'loadstone' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"loadstone.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
