import numpy as np
import pytest

from ortserve.app.audio import voice
from ortserve.app.audio.clock import Clock
from ortserve.app.audio.decoding import samples
from tests.speech import RATE, encode, placed, samples_of


def windows(sound):
    return list(voice.windows(np.array_split(sound, len(sound) // RATE + 1), Clock(), 30))


@pytest.mark.parametrize("times", [1, 4, 5, 10])
def test_windows_fit_the_model_and_lose_no_speech(times):
    speech = np.tile(samples_of("austen-870"), times)
    found = windows(speech)
    np.testing.assert_array_equal(np.concatenate([each.samples for each in found]), speech)
    assert (len(found) == 1) == (times <= 4)
    assert all(4.9 <= each.seconds <= 30 for each in found)


def test_a_cut_falls_in_a_pause_and_not_in_a_shorter_deeper_gap():
    speech = np.tile(samples_of("austen-870")[RATE // 2 : -RATE // 2], 7)
    speech[int(23.0 * RATE) : int(23.4 * RATE)] *= 0.01
    speech[int(28.0 * RATE) : int(28.05 * RATE)] = 0
    assert 23.05 < windows(speech)[0].seconds < 23.35


@pytest.mark.parametrize("size", [0, 3e-5, 2e-3, 0.2])
def test_noise_of_any_loudness_is_no_speech(size):
    assert windows(placed({}, 10, size)) == []


@pytest.mark.parametrize("gain", [1, 1 / 300])
def test_speech_is_found_however_quiet_and_long_pauses_are_left_out(gain):
    [window] = windows(placed({"austen-880": 10, "go-forward": 50}, 60) * np.float32(gain))
    assert window.seconds < 10
    spans = [[*map(part.time, part.spoken(0, part.seconds))] for part in window.utterances()]
    np.testing.assert_allclose(spans, [[10, 13], [50.3, 52.4]], atol=0.3)


def test_a_stretch_does_not_start_in_the_last_sound_of_the_one_before():
    voiced = np.repeat([True, False, True, False], [100, 40, 50, 30])
    window = voice.SpeechWindow(np.zeros(220 * voice.FRAME), np.arange(220) * 0.032, voiced)
    assert window.spoken(3.1, 7) == pytest.approx((4.3, 6.25), abs=0.05)
    assert window.spoken(6.5, 7) is None


@pytest.mark.parametrize(
    ("container", "codec", "stamps", "expected"),
    [
        ("matroska", "pcm_s16le", (5, 7, 9), (5, 7, 9)),
        ("matroska", "pcm_s16le", (0, 12, 3600), (0, 12, 3600)),
        # Its clock runs slower than its samples.
        ("matroska", "pcm_s16le", (0, 1.8, 3.6), (0, 1.8, 3.6)),
        # A broadcast starts at any time.
        ("mpegts", "mp2", (900, 902, 904), (0, 2, 4)),
        ("mp3", "libmp3lame", (0, 2, 4), (0, 2, 4)),
    ],
)
def test_the_clock_is_the_files(container, codec, stamps, expected):
    file, clock = encode(np.zeros(6 * RATE), RATE, container, codec, stamps=stamps), Clock()
    list(samples(file, RATE, clock=clock))
    assert [clock.time(place + 1) - 1 for place in (0, 2, 4)] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("container", "codec"), [("mpegts", "mp2"), ("ogg", "libopus")])
def test_the_clock_goes_on_where_files_were_joined(container, codec):
    file, clock = encode(np.zeros(3 * RATE), RATE, container, codec), Clock()
    list(samples(file * 2, RATE, clock=clock))
    assert clock.time(4) == pytest.approx(4, abs=0.1)
    assert clock.duration == pytest.approx(6, abs=0.2)
