"""IDX files, and the MNIST family from verified files."""

from loadstone.datasets.catalogue import File, register
from loadstone.datasets.dataset import Dataset
from loadstone.datasets.idx import read_idx, write_idx
from loadstone.datasets.splits import load, open_idx

__all__ = ["Dataset", "File", "load", "open_idx", "read_idx", "register", "write_idx"]
