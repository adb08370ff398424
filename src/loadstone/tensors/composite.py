"""Sparse and nested tensors, which are stored as several dense ones."""

from dataclasses import dataclass
from typing import Any

PART_NAMES = {
    "sparse_coo": ("indices", "values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
    "nested": ("buffer", "sizes", "strides", "offsets"),
}


@dataclass(frozen=True, eq=False)
class Composite:
    """A sparse or nested tensor outside torch. Its parts are also its attributes."""

    layout: str
    shape: tuple[int, ...] | None
    parts: dict[str, Any]
    is_coalesced: bool | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["parts"][name]
        except KeyError:
            raise AttributeError(name) from None
