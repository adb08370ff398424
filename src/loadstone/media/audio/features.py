"""Log-mel features in float32."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loadstone.media import kernel
from loadstone.tensors.frameworks import Array

_BLOCK = 192
_LOG_STEP = np.log(6.4) / 27


@dataclass(frozen=True, kw_only=True)
class MelSpectrogram:
    """Frames under a periodic Hann window, through triangular filters."""

    rate: int
    window: int
    hop: int
    fft: int
    bins: int
    low: float = 0.0
    high: float = 8000.0
    scale: Literal["slaney", "htk"]
    """Slaney's filters have equal areas, and take the power. HTK's have equal heights, and the magnitude."""

    def __call__(self, padded: Array, mel: Array) -> None:
        """Fill (frames, bins), which may be transposed, with a frame for each hop of `padded`."""
        is_htk = self.scale == "htk"
        if kernel.has_mel(self.fft):
            kernel.mel(padded, self._hann, self.hop, self.fft, self._narrow_filters, is_htk, mel)
            return
        windows = sliding_window_view(padded, self.window)[:: self.hop][: len(mel)]
        for at in range(0, len(mel), _BLOCK):
            levels = np.abs(np.fft.rfft(windows[at : at + _BLOCK] * self._hann, self.fft))
            mel[at : at + _BLOCK] = (levels if is_htk else levels**2) @ self._filters.T

    @cached_property
    def _hann(self) -> Array:
        return np.hanning(self.window + 1)[:-1].astype(np.float32)

    @cached_property
    def _filters(self) -> Array:
        """(bins, frequencies)."""
        edges = self._hertz(np.linspace(self._mels(self.low), self._mels(self.high), self.bins + 2))
        offsets = np.linspace(0, self.rate // 2, self.fft // 2 + 1)[:, None] - edges
        widths = np.diff(edges)
        filters = np.minimum(offsets[:, :-2] / widths[:-1], -offsets[:, 2:] / widths[1:]).clip(0)
        if self.scale == "slaney":
            filters *= 2 / (edges[2:] - edges[:-2])
        return np.ascontiguousarray(filters.T, np.float32)

    @cached_property
    def _narrow_filters(self) -> tuple[Array, Array]:
        """Where each filter starts, and its weights from there, as far as the widest reaches."""
        is_used = self._filters > 0
        taps = max(is_used.sum(1).max(), 1)
        starts = np.minimum(is_used.argmax(1), is_used.shape[1] - taps)
        return starts.astype(np.int32), np.take_along_axis(
            self._filters, starts[:, None] + np.arange(taps), 1
        )

    def _mels(self, hertz: float) -> float:
        if self.scale == "htk":
            return float(2595 * np.log10(1 + hertz / 700))
        return float(hertz * 0.015 if hertz < 1000 else 15 + np.log(hertz / 1000) / _LOG_STEP)

    def _hertz(self, mels: Array) -> Array:
        if self.scale == "htk":
            return np.asarray(700 * (10 ** (mels / 2595) - 1))
        return np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * _LOG_STEP))


def centred_log_mel(spectrogram: MelSpectrogram, samples: Array, padded_to: int, out: Array) -> None:
    """Whisper's features of a clip with zeros after it up to `padded_to` samples, into (bins, frames).

    Frames that hold only zeros are not computed.
    """
    hop, half = spectrogram.hop, spectrogram.window // 2
    length = min(padded_to, len(samples) + 2 * half + hop)
    padded = np.zeros(length + 2 * half, np.float32)
    padded[half : half + len(samples)] = samples
    padded[:half], padded[-half:] = padded[2 * half : half : -1], padded[-half - 2 : -2 * half - 2 : -1]
    real = min(length // hop, out.shape[1])
    mel, later = out[:, :real], np.empty((length // hop - real, spectrogram.bins), np.float32)
    spectrogram(padded, mel.T)
    if len(later):  # They still hold some of the clip, and count for its maximum.
        spectrogram(padded[real * hop :], later)
    floor = np.float32(max(max(mel.max(), later.max(initial=0)) * 1e-8, 1e-10))
    # NumPy's natural logarithm is three times as fast as its log10.
    np.log(np.maximum(mel, floor, out=mel), out=mel)
    mel *= np.float32(0.25 / np.log(10))
    mel += np.float32(1)
    out[:, real:] = np.log10(floor) / 4 + 1
