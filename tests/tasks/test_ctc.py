"""A model that spells one fixed line every two seconds, whatever it hears."""

import json

import numpy as np
import pytest

from tests import graphs
from tests.graphs import constant, node, tensor
from tests.serving import serving
from tests.speech import RATE, encode, placed, samples_of

TOKENS = ["<pad>", "<unk>", "|", *"ALOS"]
# One for each 20 ms: a dot is the blank, and a question mark the unknown token.
LINE = "..AAL.LL||?.SSO.|".ljust(100, ".")


def spelling_model():
    numbers = [{".": 0, "?": 1}.get(mark) if mark in ".?" else TOKENS.index(mark) for mark in LINE]
    nodes = [
        node("Shape", ["input_values"], ["shape"]),
        node("Div", ["shape", "stride"], ["size"]),
        node("ConstantOfShape", ["size"], ["ones"], value=constant("", [1], np.int64)),
        node("CumSum", ["ones", "axis"], ["frames"], exclusive=1),
        node("Mod", ["frames", "period"], ["places"]),
        node("Gather", ["line", "places"], ["logits"]),
    ]
    whole = {"stride": [1, 320], "axis": 1, "period": len(LINE)}
    constants = [constant(name, value, np.int64) for name, value in whole.items()]
    constants.append(constant("line", 9 * np.eye(len(TOKENS))[numbers]))
    inputs = [tensor("input_values", "FP32", ["batch", "samples"])]
    outputs = [tensor("logits", "FP32", ["batch", "frames", len(TOKENS)])]
    return graphs.build(nodes, inputs, outputs, constants)


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    folder = graphs.save(spelling_model(), tmp_path_factory.mktemp("ctc") / "model.onnx").parent
    settings = {
        "config.json": {"architectures": ["Wav2Vec2ForCTC"], "conv_stride": [5, 64]},
        "vocab.json": {token: number for number, token in enumerate(TOKENS)},
        "tokenizer_config.json": {"do_lower_case": True},
    }
    for name, values in settings.items():
        (folder / name).write_text(json.dumps(values))
    with serving(folder, "--deadline-ms", 60_000) as server:
        yield lambda sound, route="transcriptions", **fields: server.http.post(
            f"/v1/audio/{route}", files={"file": encode(sound)}, data=fields
        )


def test_repeats_and_blanks_are_dropped_and_words_have_the_files_times(post):
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    reply = post(placed({"austen-880": 10}, 13), **fields).json()
    assert reply["text"] == "all so all so"
    assert [segment["text"] for segment in reply["segments"]] == [" all so"] * 2
    times = np.array([(word["start"], word["end"]) for word in reply["words"]])
    expected = np.array([(0.04, 0.16), (0.24, 0.3), (2.04, 2.16), (2.24, 2.3)])
    # Its window starts a little before the speech.
    start = times[0, 0] - 0.04
    assert 9.5 < start < 10
    np.testing.assert_allclose(times - start, expected, atol=0.011)


def test_a_long_recording_is_heard_to_its_end_in_order(post):
    sound = np.tile(samples_of("austen-870"), 9)
    segments = post(sound, response_format="verbose_json").json()["segments"]
    starts = [segment["start"] for segment in segments]
    assert len({segment["seek"] for segment in segments}) >= 4
    assert np.diff(starts).min() > 0 and np.diff([0, *starts, len(sound) / RATE]).max() < 2.1


def test_noise_gets_no_text(post):
    assert post(placed({}, 5, 0.01)).json() == {"text": ""}


@pytest.mark.parametrize(
    ("fields", "name"), [({"prompt": "Hi"}, "prompt"), ({"route": "translations"}, "translate")]
)
def test_what_only_whisper_can_do_is_refused(post, fields, name):
    reply = post(samples_of("cards-1"), **fields)
    assert reply.status_code == 400 and name in reply.json()["error"]["message"]
