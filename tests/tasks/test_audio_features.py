import numpy as np
import pytest

from ortserve.app.tasks.transcription.features import Spectrogram, is_silent
from tests.speech import RATE, RECORDINGS, samples_of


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


@pytest.mark.parametrize("length", [0, 1, 30 * RATE, 30 * RATE + 1, 60 * RATE, 200 * RATE])
def test_windows_fit_the_model_and_lose_nothing(length):
    noise = np.random.default_rng(0).normal(size=length).astype(np.float32)
    windows = list(Spectrogram().windows(np.array_split(noise, 37)))
    np.testing.assert_array_equal(np.concatenate(windows), noise)
    assert (len(windows) == 1) == (length <= 30 * RATE)
    assert all(min(length, 5 * RATE) <= len(window) <= 30 * RATE for window in windows)


def test_a_cut_falls_in_a_pause_and_not_in_a_shorter_deeper_gap():
    noise = np.random.default_rng(0).normal(size=45 * RATE).astype(np.float32)
    noise[int(23.0 * RATE) : int(23.4 * RATE)] *= 0.05
    noise[int(28.0 * RATE) : int(28.05 * RATE)] = 0
    first, _ = Spectrogram().windows([noise])
    assert 23.05 < len(first) / RATE < 23.35


def test_silence_is_told_from_very_quiet_speech():
    assert is_silent(np.zeros(0))
    assert is_silent(np.full(RATE, 0.01))
    assert is_silent(np.random.default_rng(0).integers(-2, 3, RATE) / 32768)
    assert not is_silent(samples_of("austen-870") / 300)
