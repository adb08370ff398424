"""Recordings and sound tracks as mono samples, and the features that models take of them."""

from loadstone.media.audio.read import (
    Recording,
    as_float,
    decode_audio,
    probe_audio,
    read_audio,
    stored_samples,
)

__all__ = ["Recording", "as_float", "decode_audio", "probe_audio", "read_audio", "stored_samples"]
