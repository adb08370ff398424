"""The bounds that every part holds its input to."""

import re
from dataclasses import dataclass, fields

from loadstone.errors import LimitError, UsageError

MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on the work that an input can cause. None scales the bound with the input's size."""

    max_depth: int = 1000
    """Nesting of objects in a pickle."""
    max_objects: int | None = None
    """Opcodes, copied items and references in a pickle. By default 2,000,000 plus 8 a byte of the file."""
    max_tensor_bytes: int | None = None
    """One tensor with its strides expanded, and all the copies that tied tensors make in a conversion.

    By default 256 MiB plus 16 times the file for one tensor, once something expands it, and 1 GiB plus 256
    times the file for the copies. `load` keeps an expanded tensor a view, unless you set this limit.
    """
    max_int_bits: int = 65_536
    """One integer in a pickle."""
    max_decompressed_bytes: int | None = None
    """All that one file unpacks to. By default 256 MiB plus 200 times the file, or 2 GiB more of arrays."""
    max_image_pixels: int = 256_000_000
    """One image or video frame, judged from its header."""
    max_fetch_bytes: int = 256 * MIB
    """One image, video or recording fetched from a URL."""
    max_fetch_seconds: float = 60.0
    """The whole transfer of one such URL."""
    max_video_seconds: float = 120.0
    """The time spent reading one video."""
    max_audio_seconds: float = 43_200.0
    """The length of one clip, or of the span that is read of a longer file."""
    max_row_bytes: int = 256 * MIB
    """One row of a chat dataset."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
                raise UsageError(f"Limits: {field.name} must be a positive number, not {value!r}.")

    def objects_for(self, input_bytes: int) -> int:
        return self.max_objects or 2_000_000 + 8 * input_bytes

    def tensor_bytes_for(self, input_bytes: int) -> int:
        return self.max_tensor_bytes or 256 * MIB + 16 * input_bytes

    def copied_bytes_for(self, input_bytes: int) -> int:
        return self.max_tensor_bytes or 1024 * MIB + 256 * input_bytes

    def array_bytes_for(self, input_bytes: int) -> int:
        """For unpacked arrays. A mask is mostly zeros, so only its size tells it from a bomb."""
        return self.max_decompressed_bytes or 2048 * MIB + self.decompressed_bytes_for(input_bytes)

    def decompressed_bytes_for(self, input_bytes: int) -> int:
        return self.max_decompressed_bytes or 256 * MIB + 200 * input_bytes


def past_limit(where: object, what: str, field: str, limit: float) -> LimitError:
    """The one wording for an input that goes past the `Limits` field named `field`."""
    prefix = f"{where}: " if where else ""
    return LimitError(
        f"{prefix}{what}, past the limit of {limit:,}. "
        f"If you trust the input, raise it with limits=loadstone.Limits({field}=N), or --limit {field}=N."
    )


def parse_size(size: int | str) -> int:
    """A count such as 5000, "500MB" or "2GiB". As in transformers, GB is 10^9 and GiB is 2^30."""
    found = re.fullmatch(r"(\d{1,30}(?:\.\d{1,30})?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    count = 0
    if found:
        number, prefix, binary = found.groups()
        count = int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
    if count <= 0:
        raise UsageError(f"{size!r} is not a size. Write it like 5000, 500MB or 2GiB.")
    return count
