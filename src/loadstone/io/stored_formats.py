"""The JSON that loadstone stores: stamped with a format and a version, and checked against a dataclass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from loadstone.errors import FormatError

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


class NewerVersionError(FormatError):
    """Not damage: falling back to older data would throw away good work."""


class _Stamp(msgspec.Struct):
    version: Positive


@dataclass(frozen=True)
class StoredFormat:
    name: str
    version: int
    """The newest that this release reads."""
    refusal: str
    """What to say of JSON in another format: the cause and the next step."""
    repair: str
    """The next step after damage."""

    def stamped(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def damaged(self, where: object, cause: object) -> FormatError:
        return FormatError(f"{where}: it is damaged ({cause}). {self.repair}")

    def checked(self, stored: object, kind: type[T], where: object) -> T:
        """`stored` as a `kind`, whose field names and types are the schema. Other keys are passed over."""
        if not isinstance(stored, Mapping) or stored.get("format") != self.name:
            raise FormatError(f"{where}: {self.refusal}")
        try:
            if (version := msgspec.convert(stored, _Stamp).version) > self.version:
                raise NewerVersionError(
                    f"{where}: it has format version {version}, and this loadstone reads up to "
                    f"version {self.version}. Upgrade loadstone."
                )
            return msgspec.convert(stored, kind)
        except msgspec.ValidationError as error:
            raise self.damaged(where, error) from error
