"""Recordings and sound tracks as mono samples, and the features that models take of them."""

from loadstone.media.audio.read import (
    Recording,
    as_wav,
    decode_audio,
    is_array,
    probe_audio,
    read_audio,
    stored_samples,
)
from loadstone.media.audio.resampling import as_float

__all__ = [
    "Recording",
    "as_float",
    "as_wav",
    "decode_audio",
    "is_array",
    "probe_audio",
    "read_audio",
    "stored_samples",
]
