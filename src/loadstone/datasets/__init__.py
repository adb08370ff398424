"""IDX files, and the MNIST family from verified files."""

from loadstone.datasets.idx import read_idx, write_idx

__all__ = ["read_idx", "write_idx"]
