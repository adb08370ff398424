"""Order, shards and resumable batches, for any indexable dataset."""

from loadstone.loading.loader import Loader
from loadstone.loading.order import permutation
from loadstone.loading.sampler import Sampler

__all__ = ["Loader", "Sampler", "permutation"]
