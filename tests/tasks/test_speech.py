"""A voice that holds each phoneme's number as its sound, so that a file shows what it was given."""

import base64
import io
import json
import wave
from itertools import groupby

import av
import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from onnx import TensorProto

from ortserve.app.errors import UserError
from ortserve.app.tasks.speech import phonemes
from tests import graphs
from tests.graphs import constant, node, tensor
from tests.serving import serving
from tests.speech import decode

RATE, HELD = 24000, 480
SYMBOLS = "_^$ .,?abcdefghijklmnopqrstuvwxyz"
# The start has the largest number, by which the sound is scaled.
NUMBERS = {symbol: 100 if symbol == "^" else 1 + n for n, symbol in enumerate(SYMBOLS)}


def holding_voice():
    """Speaker 1 turns its sound upside down."""
    nodes = [
        node("Cast", ["input"], ["numbers"], to=TensorProto.FLOAT),
        node("Gather", ["signs", "sid"], ["sign"]),
        node("Mul", ["numbers", "sign"], ["signed"]),
        node("Unsqueeze", ["signed", "last"], ["column"]),
        node("Gather", ["scales", "second"], ["length"]),
        node("Mul", ["length", "held"], ["times"]),
        node("Clip", ["times", "one"], ["some"]),
        node("Cast", ["some"], ["count"], to=TensorProto.INT64),
        node("Expand", ["column", "count"], ["spread"]),
        node("Reshape", ["spread", "flat"], ["output"]),
    ]
    whole = {"last": [-1], "second": [1], "flat": [0, 1, 1, -1]}
    constants = [constant(name, value, np.int64) for name, value in whole.items()]
    constants += [constant("signs", [[1], [-1]]), constant("held", HELD), constant("one", 1)]
    inputs = [tensor("input", "INT64", ["batch", "phonemes"]), tensor("scales", "FP32", [3])]
    inputs += [tensor(name, "INT64", ["batch"]) for name in ("input_lengths", "sid")]
    return graphs.build(nodes, inputs, [tensor("output", "FP32", ["batch", 1, 1, "n"])], constants)


def write_voice(folder):
    path = graphs.save(holding_voice(), folder / "held.onnx")
    settings = {
        "audio": {"sample_rate": RATE},
        "phoneme_type": "text",
        "phoneme_id_map": {symbol: [number] for symbol, number in NUMBERS.items()},
        "num_speakers": 2,
        "speaker_id_map": {"up": 0, "down": 1},
    }
    path.with_name("held.onnx.json").write_text(json.dumps(settings))
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_voice(tmp_path_factory.mktemp("voices")), "--deadline-ms", 60_000) as server:
        yield server


@pytest.fixture(scope="module")
def speak(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=http) as client:

        def speak(text, voice="alloy", **fields):
            return client.audio.speech.create(model="held", input=text, voice=voice, **fields)

        yield speak


def symbols(pcm):
    """A bar stands for a pause."""
    known = {number: symbol for symbol, number in NUMBERS.items()} | {0: "|"}
    numbers = np.round(np.frombuffer(pcm, "<i2") / 327.68)
    return "".join(known[number] for number, _ in groupby(numbers))


def test_each_sentence_is_spoken_in_order_as_piper_frames_it(speak):
    pcm = speak("Hi, 2 be? Go.\n\nSo", response_format="pcm").content
    assert symbols(pcm) == "^_h_i_,_ _ _b_e_?_$|^_g_o_._$|^_s_o_$|"


def test_a_very_long_sentence_is_spoken_whole_in_parts(speak):
    said = symbols(speak("ab " * 300, response_format="pcm", speed=4).content)
    assert (said.count("a_b"), said.count("^")) == (300, 3)


def test_the_voice_and_the_speed_reach_the_graph(speak):
    usual, down, fast = (
        np.frombuffer(speak("a", response_format="pcm", **fields).content, "<i2")
        for fields in ({}, {"voice": "down"}, {"speed": 2})
    )
    np.testing.assert_allclose(down, -usual.astype(int), atol=1)
    assert (len(usual), len(fast)) == (5 * HELD + RATE // 5, len(usual) // 2)


@pytest.mark.parametrize("text", ["One.", "One. Two. Three."])
@pytest.mark.parametrize(
    ("format", "codec", "content_type"),
    [
        (openai.omit, "mp3", "audio/mpeg"),
        ("opus", "opus", "audio/ogg"),
        ("aac", "aac", "audio/aac"),
        ("flac", "flac", "audio/flac"),
        ("wav", "pcm_s16le", "audio/wav"),
    ],
)
def test_each_format_holds_the_whole_sound(speak, text, format, codec, content_type):
    reply = speak(text, response_format=format)
    assert reply.response.headers["content-type"] == content_type
    with av.open(io.BytesIO(reply.content)) as container:
        assert container.streams.audio[0].codec.canonical_name == codec
    samples = len(speak(text, response_format="pcm").content) / 2
    assert len(decode(reply.content, RATE)) == pytest.approx(samples, abs=RATE / 10)


def test_each_sentence_is_sent_by_itself(speak):
    text = speak("Go. So. Do.", response_format="pcm", stream_format="sse").text
    *deltas, done = (json.loads(line[6:]) for line in text.split("\n\n")[:-2])
    said = [symbols(base64.b64decode(delta["audio"])) for delta in deltas]
    assert said == ["^_g_o_._$|", "^_s_o_._$|", "^_d_o_._$|"]
    assert done == {"type": "speech.audio.done"}


def test_a_file_that_an_error_cuts_short_does_not_pass_for_whole(server):
    body = {"input": "Go. " * 1000, "response_format": "pcm"}
    (worker,), hurried = server.children("workers"), {"X-Deadline-Ms": "3000"}
    with server.http.stream("POST", "/v1/audio/speech", json=body, headers=hurried) as reply:
        worker.suspend()
        try:
            assert reply.status_code == 200
            with pytest.raises(httpx.TransportError):
                reply.read()
        finally:
            worker.resume()


def test_texts_are_rows_too(server):
    reply = server.http.post("/v1/models/held:predict", json={"instances": ["a", {"text": "b"}]})
    files = [base64.b64decode(row["audio"]) for row in reply.json()["predictions"]]
    files.append(InferenceClient(f"{server.url}/models/held").text_to_speech("c"))
    for letter, file in zip("abc", files, strict=True):
        with wave.open(io.BytesIO(file)) as sound:
            assert sound.getnframes() == 5 * HELD + RATE // 5
            assert symbols(sound.readframes(RATE)) == f"^_{letter}_$|"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": " "}, "1 to 4096 characters"),
        ({"input": "a" * 4097}, "1 to 4096 characters"),
        ({"voice": "sideways"}, "no voice 'sideways'; it has 'up'"),
        ({"speed": 5}, "speed"),
        ({"response_format": "mid"}, "response_format"),
        ({"instructions": "Whisper it."}, "'instructions' cannot apply"),
        ({"pitch": 2}, "pitch"),
    ],
)
def test_a_bad_request_gets_a_400_with_its_cause(server, fields, cause):
    reply = server.http.post("/v1/audio/speech", json={"input": "a"} | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_the_route_is_in_the_openapi_document(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/v1/audio/speech"]["post"]
    assert "audio/mpeg" in operation["responses"]["200"]["content"]
    assert operation["requestBody"]["content"]["application/json"]["schema"]["required"] == [
        "input"
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Li paid 3.50, e.g. in cash. Why?!", ["Dr. Li paid 3.50,|e.g. in cash.", "Why!"]),
        ('"Stop!" He did\nnot.\n\nTitle\n\nEnd', ['"Stop!', "He did\nnot.", "Title.", "End"]),
        ("你好，世界。再见", ["你好,|世界.", "再见"]),
        ("...", []),
    ],
)
def test_sentences_end_where_a_reader_would_stop(text, expected):
    assert ["|".join(map("".join, each)) for each in phonemes.sentences(text)] == expected


def spelled(text):
    return phonemes.spell([(text, "")], "en-us")


def test_espeak_takes_text_as_text_and_its_punctuation_is_put_back():
    assert phonemes.spell([("Yes", ","), ("we go", "?")], "en-us") == "jˈɛs, wiː ɡˈoʊ?"
    assert spelled("--help") == spelled("help")
    assert spelled("[[h@loU]]") == spelled("((h@loU))") != spelled("hello")
    assert spelled("\x0150S go") == spelled("50S go")
    assert spelled("break") in spelled('<break time="9s"/>')


@pytest.mark.parametrize("letter", ["b.", "B. ", "é.", "\U0001d400."])
def test_an_endless_abbreviation_is_spelt(letter):
    assert len(spelled(letter * 200)) >= 200
    assert spelled("3.5 " * 20).count("pɔɪnt") == 20


def test_a_missing_espeak_is_named_with_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt-get install espeak-ng"):
        phonemes.check("en")
