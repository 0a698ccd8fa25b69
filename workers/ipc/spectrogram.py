"""The log-mel features of one window."""

from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortserve.workers.ipc.tensors import Array

# Samples a second, for every model that hears.
RATE = 16000
# The most memory that making features takes, themselves included.
WORKING_BYTES = 5 << 20
_FRAMES_AT_ONCE = 200
_POWER_FLOOR = 1e-10

_Size = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class Spectrogram(msgspec.Struct, frozen=True, dict=True):
    """The settings of preprocessor_config.json, under its names."""

    feature_size: _Size = 80
    hop_length: _Size = 160
    n_fft: _Size = 400
    chunk_length: _Size = 30

    @property
    def shape(self) -> tuple[int, int]:
        return self.feature_size, self.chunk_length * RATE // self.hop_length

    def features(self, window: Array) -> Array:
        """[mels, frames] for one window, which is lengthened with silence."""
        # Frames past the end of the recording are all zeros, and need no transform.
        size = min(self.chunk_length * RATE, len(window) + 2 * self.n_fft)
        signal = np.pad(np.pad(window, (0, size - len(window))), self.n_fft // 2, mode="reflect")
        frames = sliding_window_view(signal, self.n_fft)[: size : self.hop_length]
        levels, taper = np.zeros(self.shape, np.float32), np.hanning(self.n_fft + 1)[:-1]
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            spectrum = np.fft.rfft(frames[first : first + _FRAMES_AT_ONCE] * taper)
            power = spectrum.real**2 + spectrum.imag**2
            levels[:, first : first + len(power)] = self._filters @ power.T
        np.log10(np.maximum(levels, _POWER_FLOOR, out=levels), out=levels)
        scaled: Array = (np.maximum(levels, levels.max() - 8, out=levels) + 4) / 4
        return scaled

    @cached_property
    def _filters(self) -> Array:
        """Triangles of equal area, evenly spaced on Slaney's mel scale from 0 to 8 kHz."""
        # The scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / step, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
        low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
        hertz = np.fft.rfftfreq(self.n_fft, 1 / RATE)
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        filters: Array = np.maximum(triangles, 0) * 2 / (high - low)
        return filters
