import io
import socket
import wave

import numpy as np
import pytest
from PIL import Image

from ortserve.app.audio import decoding as audio
from ortserve.app.errors import Invalid, TooLarge
from tests.speech import RATE, decode, encode, recording


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def assert_is_the_tone(samples, seconds=1.0, amplitude=0.5):
    # Lossy codecs add a little silence at each end.
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    middle = samples[RATE // 4 : RATE * 3 // 4]
    spectrum = np.abs(np.fft.rfft(middle)) * 2 / len(middle)
    assert spectrum.argmax() * 2 == 440
    assert spectrum.max() == pytest.approx(amplitude, rel=0.1)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 16000),
        ("wav", "pcm_u8", 11025),
        ("wav", "pcm_s24le", 96000),
        ("wav", "pcm_f32le", 44100),
        ("wav", "pcm_mulaw", 8000),
        ("mp3", "libmp3lame", 44100),
        ("flac", "flac", 22050),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
        ("ipod", "aac", 44100),
        ("mp4", "aac", 48000),
        ("adts", "aac", 32000),
        ("aiff", "pcm_s16be", 44100),
        ("caf", "alac", 44100),
        ("au", "pcm_s16be", 8000),
        ("mpeg", "mp2", 44100),
    ],
)
def test_common_formats_give_the_same_sound(container, codec, rate):
    assert_is_the_tone(decode(encode(tone(rate), rate, container, codec), RATE))


@pytest.mark.parametrize("channels", [2, 3, 6, 8, 9, 32])
def test_channels_are_averaged(channels):
    frames = np.zeros((44100, channels), "<i2")
    frames[:, -1] = tone(44100) * 32767
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, 44100, 0, "NONE", ""))
        writer.writeframes(frames.tobytes())
    assert_is_the_tone(decode(file.getvalue(), RATE), amplitude=0.5 / channels)


def test_samples_at_the_models_rate_are_untouched():
    samples = tone(RATE, 2.3).astype(np.float32)
    np.testing.assert_array_equal(decode(encode(samples, codec="pcm_f32le"), RATE), samples)


def test_a_wav_written_to_a_pipe_has_no_length_in_its_header():
    file = bytearray(encode(tone(RATE)))
    data = file.index(b"data")
    file[4:8] = file[data + 4 : data + 8] = b"\xff" * 4
    assert_is_the_tone(decode(bytes(file), RATE))


def test_joined_files_of_two_rates_are_heard_whole():
    joined = b"".join(encode(tone(r), r, "mp3", "libmp3lame") for r in (44100, 32000))
    assert len(decode(joined, RATE)) / RATE == pytest.approx(2, abs=0.15)


def test_a_header_with_no_samples_is_silence():
    assert len(decode(encode([]), RATE)) == 0


def picture():
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG")
    return file.getvalue()


def scrambled():
    file = bytearray(encode(tone(44100, 5), 44100, "ipod", "aac"))
    file[2000:20000] = np.random.default_rng(0).bytes(18000)
    return bytes(file)


@pytest.mark.parametrize(
    ("upload", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "not a recording in WAV"),
        (np.random.default_rng(0).bytes(50_000), "not a recording"),
        (picture(), "not a recording"),
        (recording("cards-1")[:60], "damaged"),
        (encode(tone(RATE))[:30], "damaged"),
        (scrambled(), "damaged"),
        (encode(np.full(100, np.nan), codec="pcm_f32le"), "NaN"),
        (encode(np.zeros(1000), rate=1), "sample rate of 1 Hz"),
        (encode(np.zeros(1000), rate=2**29), "sample rate of 536870912 Hz"),
    ],
    ids=[
        "empty",
        "text",
        "noise",
        "picture",
        "cut ogg",
        "cut wav",
        "scrambled",
        "nan",
        "slow",
        "fast",
    ],
)
def test_what_is_no_recording_is_refused_with_its_cause(upload, cause):
    with pytest.raises(Invalid, match=cause):
        decode(upload, RATE)


def test_a_recording_past_the_limit_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(audio, "_frames", None)
    with pytest.raises(TooLarge, match="over 4 hours"):
        decode(encode(np.zeros(100 * 241 * 60), rate=100), RATE)


def test_the_limit_holds_to_the_sample(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    assert len(decode(encode(np.zeros(2 * RATE)), RATE)) == 2 * RATE
    with pytest.raises(TooLarge):
        decode(encode(np.zeros(2 * RATE + 1)), RATE)


def test_a_playlist_opens_no_file_and_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(encode(tone(RATE), RATE, "mp3", "libmp3lame"))
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for upload in (
            "ffconcat version 1.0\nfile private.mp3\n",
            playlist.format(tmp_path / "private.mp3"),
            playlist.format(f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"),
        ):
            with pytest.raises(Invalid, match="not a recording"):
                decode(upload.encode(), RATE)
        with pytest.raises(BlockingIOError):
            listener.accept()
