"""Real recordings, what the reference implementation hears in them, and files made from them."""

import io
import json
import re
from pathlib import Path

import av
import numpy as np

from ortserve.app.audio import decoding as audio

WHISPER = "hf://Xenova/whisper-tiny"
RECORDINGS = Path(__file__).with_name("recordings")
REFERENCES = json.loads((RECORDINGS / "references.json").read_text())
RATE = 16000


def recording(name):
    return (RECORDINGS / f"{name}.ogg").read_bytes()


def decode(upload, rate):
    audio.measure(upload)
    return np.concatenate([np.zeros(0, np.float32), *audio.samples(upload, rate)])


def samples_of(name, rate=RATE):
    return decode(recording(name), rate)


def words(text):
    return re.findall(r"\w+", text.lower())


def encode(samples, rate=RATE, container="wav", codec="pcm_s16le", layout="mono"):
    """A file of `samples`, which are [frames] or [frames, channels]."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        output.start_encoding()
        if len(samples):
            packed = np.asarray(samples, np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
            frame.rate, frame.pts = rate, 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
