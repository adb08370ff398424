"""What is left of a file's limits. A few bytes can ask for one large value to be copied without end."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from loadstone.errors import LimitError
from loadstone.limits import Limits, past_limit
from loadstone.pickles.graph import ATOMS
from loadstone.pickles.nesting import key_members
from loadstone.tensors.tensor import Tensor


class Budget:
    def __init__(self, name: str, input_bytes: int, limits: Limits) -> None:
        self.name = name
        self.input_bytes = input_bytes
        self.limits = limits
        self.objects_left = limits.objects_for(input_bytes)
        self._bytes_left = limits.decompressed_bytes_for(input_bytes)
        self.tensors_as_keys: set[Tensor] = set()

    def too_many_objects(self) -> LimitError:
        limit = self.limits.objects_for(self.input_bytes)
        return past_limit(self.name, "it makes too many objects", "max_objects", limit)

    def spend(self, objects: int) -> None:
        self.objects_left -= objects
        if self.objects_left < 0:
            raise self.too_many_objects()

    def spend_bytes(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            limit = self.limits.decompressed_bytes_for(self.input_bytes)
            raise past_limit(self.name, "it unpacks to too many bytes", "max_decompressed_bytes", limit)

    def remaining_limits(self) -> Limits:
        return replace(self.limits, max_decompressed_bytes=max(1, self._bytes_left))

    def check_keys(self, keys: Collection[Any]) -> None:
        """Pay for hashing `keys`, before anything hashes them."""
        if ATOMS.issuperset(map(type, keys)):
            return
        for key in keys:
            if type(key) not in ATOMS:
                for member in key_members(key, self.limits.max_depth, self.name):
                    self.spend(1)
                    if type(member) is Tensor:
                        self.tensors_as_keys.add(member)
