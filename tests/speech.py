"""Real recordings, what the reference implementation hears in them, and files made from them."""

import io
import json
import re
from pathlib import Path

import av
import numpy as np
from huggingface_hub import snapshot_download

from ortserve.app.audio import decoding as audio

WHISPER = "hf://Xenova/whisper-tiny"
VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RECORDINGS = Path(__file__).with_name("recordings")
REFERENCES = json.loads((RECORDINGS / "references.json").read_text())
RATE = 16000
# The least that a Whisper folder's settings must say.
WHISPER_SETTINGS = {
    "config.json": {"model_type": "whisper", "vocab_size": 2000, "d_model": 8, "num_mel_bins": 80}
    | {"max_source_positions": 1500, "max_target_positions": 448}
    | {"encoder_attention_heads": 2, "decoder_layers": 1, "decoder_attention_heads": 2},
    "generation_config.json": {
        "eos_token_id": 100,
        "decoder_start_token_id": 101,
        "no_timestamps_token_id": 110,
    },
    "preprocessor_config.json": {},
}


def whisper_folder(repository="Xenova/whisper-tiny"):
    names = ["config", "generation_config", "preprocessor_config", "tokenizer"]
    graphs = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]
    return Path(snapshot_download(repository, allow_patterns=[f"{n}.json" for n in names] + graphs))


def recording(name):
    return (RECORDINGS / f"{name}.ogg").read_bytes()


def decode(upload, rate):
    audio.measure(upload)
    return np.concatenate([np.zeros(0, np.float32), *audio.samples(upload, rate)])


def samples_of(name, rate=RATE):
    return decode(recording(name), rate)


def words(text):
    return re.findall(r"\w+", text.lower())


def placed(starts, seconds, noise=0.0):
    """The recordings at these seconds, over white noise of this size."""
    samples = np.random.default_rng(0).normal(0, noise, seconds * RATE).astype(np.float32)
    for name, start in starts.items():
        speech = samples_of(name)
        samples[round(start * RATE) :][: len(speech)] += speech
    return samples


def encode(samples, rate=RATE, container="wav", codec="pcm_s16le", layout="mono", stamps=(0,)):
    """A file of `samples`, which are [frames] or [frames, channels].

    They are cut into as many equal parts as there are `stamps`, the seconds at which each starts.
    """
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        output.start_encoding()
        for part, stamp in zip(np.array_split(samples, len(stamps)), stamps, strict=True):
            if len(part):
                packed = np.ascontiguousarray(part, np.float32).reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
                frame.rate, frame.pts = rate, round(stamp * rate)
                output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
