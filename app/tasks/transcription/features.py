"""Cuts a recording into the windows that Whisper hears, and makes their log-mel features."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortserve.workers.ipc.tensors import Array

# Whisper makes words up when it hears nothing. This is -70 dBFS, or ten steps of 16-bit audio.
_SILENT_AMPLITUDE = 3e-4
# Longer than the gap inside a word, and shorter than a pause for breath.
_PAUSE_SECONDS = 0.2
_POWER_FLOOR = 1e-10


class Spectrogram(msgspec.Struct, dict=True):
    """The settings of preprocessor_config.json, under its names."""

    feature_size: int = 80
    sampling_rate: int = 16000
    hop_length: int = 160
    n_fft: int = 400
    chunk_length: int = 30

    def windows(self, pieces: Iterable[Array]) -> Iterator[Array]:
        """Consecutive stretches that each fit the model, cut where the recording is quietest."""
        size = self.chunk_length * self.sampling_rate
        # A last window of a second or two would be too little to tell its language by.
        least_last, held = size // 6, np.zeros(0, np.float32)
        for piece in chain(pieces, [None]):
            held = held if piece is None else np.concatenate([held, piece])
            while len(held) > (size if piece is None else size + least_last):
                earliest, latest = size * 2 // 3, min(size, len(held) - least_last)
                cut = earliest + self._quietest(held[earliest:latest])
                yield held[:cut]
                held = held[cut:]
        yield held

    def features(self, window: Array) -> Array:
        """[mels, frames] for one window, which is lengthened with silence."""
        size = self.chunk_length * self.sampling_rate
        signal = np.pad(np.pad(window, (0, size - len(window))), self.n_fft // 2, mode="reflect")
        frames = sliding_window_view(signal, self.n_fft)[: size : self.hop_length]
        # Frames past the end of the recording are all zeros, and need no transform.
        heard = frames[: (len(window) + self.n_fft) // self.hop_length + 1]
        spectrum = np.fft.rfft(heard * np.hanning(self.n_fft + 1)[:-1])
        power = np.zeros((self.feature_size, len(frames)))
        power[:, : len(heard)] = self._filters @ (spectrum.real**2 + spectrum.imag**2).T
        levels = np.log10(np.maximum(power, _POWER_FLOOR))
        scaled: Array = (np.maximum(levels, levels.max() - 8) + 4) / 4
        return scaled.astype(np.float32)

    def _quietest(self, samples: Array) -> int:
        span = int(_PAUSE_SECONDS * self.sampling_rate)
        energy = np.cumsum(np.square(samples, dtype=np.float64))
        return int(np.argmin(energy[span:] - energy[:-span])) + span // 2

    @cached_property
    def _filters(self) -> Array:
        """Triangles of equal area, evenly spaced on Slaney's mel scale from 0 to 8 kHz."""
        # The scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / step, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
        low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
        hertz = np.fft.rfftfreq(self.n_fft, 1 / self.sampling_rate)
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        filters: Array = np.maximum(triangles, 0) * 2 / (high - low)
        return filters


def is_silent(window: Array) -> bool:
    return not len(window) or float(window.max()) - float(window.min()) < 2 * _SILENT_AMPLITUDE
