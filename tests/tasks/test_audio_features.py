import numpy as np
import pytest

from ortserve.workers.ipc.spectrogram import Spectrogram
from tests.speech import RATE, RECORDINGS


def test_features_match_the_reference_with_80_and_128_mels():
    sweep = np.sin(np.pi * 8000 * (np.arange(RATE) / RATE) ** 2).astype(np.float32)
    features = np.concatenate([Spectrogram(mels).features(sweep) for mels in (80, 128)])
    assert features.shape == (208, 3000)
    assert features.dtype == np.float32
    expected = np.load(RECORDINGS / "features.npy")
    np.testing.assert_allclose(features[:, :120:10], expected, atol=1e-3)


@pytest.mark.parametrize("length", [1, 161, 12345, 30 * RATE - 1])
def test_skipping_the_frames_past_the_end_changes_nothing(length):
    noise = np.random.default_rng(0).normal(size=length).astype(np.float32)
    whole = np.pad(noise, (0, 30 * RATE - length))
    np.testing.assert_allclose(
        Spectrogram().features(noise), Spectrogram().features(whole), atol=1e-6
    )
