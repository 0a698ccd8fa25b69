"""Real speech, on which the forms of models that hear are judged.

speech.ogg is 11 seconds of LibriVox's reading of Sense and Sensibility, in the public domain.
"""

from pathlib import Path

import numpy as np

from ortserve.workers.ipc.spectrogram import RATE
from ortserve.workers.ipc.tensors import Array


def recordings() -> list[Array]:
    """A short one, and one that fills a window, with noise and at several loudnesses."""
    import av

    resampler = av.AudioResampler(format="flt", rate=RATE)
    with av.open(Path(__file__).with_suffix(".ogg")) as container:
        frames = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
    speech = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    short = speech[: int(5.3 * RATE)]
    long = np.concatenate([speech * 2, short * 0.3, speech])
    noise = np.random.default_rng(0).normal(0, 0.003, len(long)).astype(np.float32)
    return [short, long + noise]
