"""What a request costs in plain ONNX Runtime, in fp32, on all cores, with its tensors ready."""

import functools
import math
import os

import numpy as np
from tokenizers import Tokenizer

from benchmarks.workloads import open_session
from ortserve.app.tasks.speech.phonemes import spell
from ortserve.app.tasks.speech.voice import read_voice

_DTYPES = {"tensor(float)": "f4", "tensor(int64)": "i8", "tensor(int32)": "i4", "tensor(bool)": "?"}


@functools.lru_cache(2)
def session_of(path):
    return open_session(path, threads=len(os.sched_getaffinity(0)))


def inputs_of(session):
    """By name, each one's dtype and shape, with -1 for a free size."""
    return {
        each.name: (_DTYPES[each.type], [n if isinstance(n, int) else -1 for n in each.shape])
        for each in session.get_inputs()
    }


def filled(dtype, shape, *sizes):
    """Ones, with the free sizes as given, in order."""
    free = iter(sizes)
    return np.ones([next(free) if size < 0 else size for size in shape], dtype)


def text_feed(folder, texts, inputs):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(row, fields[name]) for row in rows], dtype)
        for name, (dtype, _) in inputs.items()
    }


def one_run(feature, folder, rows, reply):
    session = session_of(folder / "model.onnx")
    feed = feature.feed(folder, rows, inputs_of(session))
    return lambda: session.run(None, feed)


def chat(feature, folder, rows, reply):
    usage, session = reply["usage"], session_of(folder / "model.onnx")
    return lambda: _decode(session, usage["prompt_tokens"], usage["completion_tokens"])


def transcription(feature, folder, rows, reply):
    encoder = session_of(folder / "onnx/encoder_model.onnx")
    decoder = session_of(folder / "onnx/decoder_model_merged.onnx")
    windows = math.ceil(reply["duration"] / 30)
    tokens = sum(len(segment["tokens"]) for segment in reply["segments"])

    def run():
        for _ in range(windows):
            states = encoder.run(None, {"input_features": np.zeros((1, 80, 3000), "f4")})[0]
            _decode(decoder, 3, tokens // windows + 1, encoder_hidden_states=states)

    return run


def phonemes(folder, rows, inputs):
    settings = read_voice(next(folder.glob("*.onnx.json")))
    return settings.feeds(spell([(rows[0], ".")], settings.espeak_voice), None, 1.0)[0]


def voice(feature, folder, rows, reply):
    session, feed = session_of(next(folder.glob("*.onnx"))), phonemes(folder, rows, None)
    return lambda: session.run(None, feed)


def _decode(session, prompt, count, **fixed):
    """A prefill and single steps. A graph with no KV cache sees each later token alone."""
    inputs, outputs = inputs_of(session), [each.name for each in session.get_outputs()]
    past = {name: filled(*inputs[name], 1, 0) for name in inputs if name.startswith("past")}
    for step in range(count):
        new, length = (1, prompt + step if past else 1) if step else (prompt, prompt)
        feed = {
            "input_ids": np.full((1, new), 100),
            "attention_mask": np.ones((1, length), "i8"),
            "position_ids": np.arange(length - new, length)[None],
            "use_cache_branch": np.array([step > 0]),
            **fixed,
            **past,
        }
        results = session.run(outputs, {name: feed[name] for name in inputs})
        for name, array in zip(outputs, results, strict=True):
            name = name.replace("present", "past_key_values")
            if name in past and not (step and ".encoder." in name):
                past[name] = array
