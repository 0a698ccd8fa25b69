import base64
import difflib
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from unittest.mock import Mock

import av
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families

from ortserve.app.audio.decoding import samples
from ortserve.app.errors import Expired
from ortserve.app.formats.manifest import Manifest
from ortserve.app.tasks import transcription
from ortserve.app.tasks.transcription.reading import read_whisper
from tests.models.layouts import entry
from tests.serving import serving, wait_until
from tests.speech import (
    RATE,
    RECORDINGS,
    REFERENCES,
    VOICE,
    WHISPER,
    decode,
    encode,
    placed,
    recording,
    samples_of,
    whisper_folder,
    words,
)

PLAIN = REFERENCES["plain"]


def steady_voice(folder):
    """Without its random noise, so that it says a text the same way every time."""
    graph = Path(entry(VOICE).load_spec.path)
    settings = json.loads(graph.with_suffix(".onnx.json").read_text())
    settings["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (folder / "voice.onnx.json").write_text(json.dumps(settings))
    return shutil.copy(graph, folder / "voice.onnx")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    voice = steady_voice(tmp_path_factory.mktemp("voice"))
    with serving(WHISPER, voice, "--deadline-ms", 170_000) as server:
        yield server


@pytest.fixture(scope="module")
def transcribe(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http) as client:

        def transcribe(file, model="whisper-tiny", **fields):
            return client.audio.transcriptions.create(file=file, model=model, **fields)

        yield transcribe


def batches_and_rows(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    names = "ortserve_batch_rows_count", "ortserve_batch_rows_sum"
    return np.array([sum(each.value for each in samples if each.name == name) for name in names])


@pytest.mark.parametrize("name", PLAIN)
def test_a_recording_alone_gets_the_references_words(transcribe, name):
    assert transcribe(recording(name)).text == PLAIN[name]


def test_requests_that_come_together_share_batches_and_keep_their_words(server, transcribe):
    before = batches_and_rows(server)
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda name: transcribe(recording(name)).text, PLAIN))
    assert texts == list(PLAIN.values())
    wait_until(lambda: (batches_and_rows(server) - before)[1] >= 8)
    batches, rows = batches_and_rows(server) - before
    assert batches < rows


def test_a_stereo_mp3_is_answered_as_plain_text(transcribe):
    stereo = samples_of("austen-930", 44100)[:, None].repeat(2, axis=1)
    file = ("speech.mp3", encode(stereo, 44100, "mp3", "libmp3lame", "stereo"))
    text = transcribe(file, "Xenova/whisper-tiny", response_format="text", temperature=0)
    assert text == PLAIN["austen-930"] + "\n"


def test_a_given_language_is_obeyed(transcribe):
    text = transcribe(recording("austen-880"), language="de-AT").text
    assert text == REFERENCES["german"]["austen-880"]


def test_a_prompt_steers_the_spelling(transcribe):
    text = transcribe(recording("cards-5"), prompt=REFERENCES["prompt"]).text
    assert text == REFERENCES["prompted"]["cards-5"] != PLAIN["cards-5"]


def test_a_prompt_is_only_text_and_its_end_counts():
    entry = read_whisper("whisper", whisper_folder(), Manifest(), "fp32")
    whisper = transcription.Transcriber(Mock(entry=entry)).whisper
    tokens = whisper.prompt("Yes. " * 200 + "<|endoftext|> <|0.00|> Größe")
    assert len(tokens) == 223
    assert tokens.max() < whisper.model.end
    text = whisper.text(tokens.tolist())
    assert "Yes. <|endoftext|>" in text
    assert text.endswith("Größe")


def test_decoding_stops_once_its_request_has_ended():
    ended = Event()
    pieces = samples(recording("austen-870"), RATE, ended)
    next(pieces)
    ended.set()
    with pytest.raises(Expired):
        list(pieces)


def timed_cases():
    pause = np.zeros(RATE, np.float32)
    joined = [part for name in REFERENCES["joined"] for part in (samples_of(name), pause)]
    return {"cards-1": recording("cards-1"), "joined": encode(np.concatenate(joined))}


@pytest.mark.parametrize("name", ["cards-1", "joined"])
def test_segments_have_the_references_words_and_times(transcribe, name):
    reply = transcribe(timed_cases()[name], response_format="verbose_json")
    starts, ends, texts = zip(*REFERENCES["timed"][name], strict=True)
    assert [segment.text for segment in reply.segments] == list(texts)
    assert [segment.start for segment in reply.segments] == pytest.approx(starts, abs=0.5)
    assert [segment.end for segment in reply.segments] == pytest.approx(ends, abs=0.5)
    assert (reply.language, reply.text) == ("en", "".join(texts).strip())


@pytest.mark.parametrize(("format", "demuxer"), [("srt", "srt"), ("vtt", "webvtt")])
def test_ffmpeg_reads_the_subtitles(transcribe, format, demuxer):
    text = transcribe(timed_cases()["joined"], response_format=format)
    with av.open(io.BytesIO(text.encode())) as container:
        assert container.format.name == demuxer
        cues = [(p.pts / 1e3, bytes(p).decode()) for p in container.demux() if p.size]
    starts, _, texts = zip(*REFERENCES["timed"]["joined"], strict=True)
    assert [words for _, words in cues] == [each.strip() for each in texts]
    assert [start for start, _ in cues] == pytest.approx(starts, abs=0.5)


def test_a_streamed_transcript_comes_in_pieces_that_make_the_whole(transcribe):
    *deltas, done = transcribe(recording("austen-870"), stream=True)
    assert "".join(each.delta for each in deltas) == done.text == PLAIN["austen-870"]
    assert len(deltas) > 1


def test_a_translation_is_the_references(server):
    form = {"data": {"language": "de"}, "files": {"file": recording("cards-5")}}
    reply = server.http.post("/v1/audio/translations", **form)
    assert reply.json() == {"text": REFERENCES["translated"]}


def test_a_window_that_repeats_itself_is_tried_hotter_and_always_alike(transcribe):
    file = encode(np.tile(samples_of("cards-1"), 12))
    first, again = (transcribe(file, response_format="verbose_json") for _ in range(2))
    assert first.segments[0].temperature > 0
    assert (first.text, first.segments[0].tokens) == (again.text, again.segments[0].tokens)


def test_noise_gives_no_cue_and_each_cue_starts_and_ends_with_its_speech(transcribe):
    starts = {"austen-870": 12, "austen-880": 55, "austen-930": 61}
    reply = transcribe(encode(placed(starts, 80, 10 ** (-55 / 20))), response_format="verbose_json")
    for name, start in starts.items():
        end = start + len(samples_of(name)) / RATE
        cues = [cue for cue in reply.segments if start - 1 < cue.start < end]
        assert (cues[0].start, cues[-1].end) == pytest.approx((start, end), abs=0.5)
        assert words(cues[-1].text)[-1] == words(PLAIN[name])[-1]
        reply.segments = reply.segments[len(cues) :]
    assert (reply.segments, reply.duration) == ([], 80)


def test_times_follow_the_files_clock(transcribe):
    twice = np.tile(samples_of("austen-880"), 2)
    file = encode(twice, container="matroska", stamps=(5, 20))
    reply = transcribe(file, response_format="verbose_json", language="en")
    assert [cue.start for cue in reply.segments] == pytest.approx([5, 20], abs=0.5)
    assert reply.duration == pytest.approx(20 + len(twice) / 2 / RATE, abs=0.1)


def test_the_language_is_detected_once_for_a_recording(transcribe):
    german = (RECORDINGS / "german.opus").read_bytes()
    assert transcribe(german, response_format="verbose_json").language == "de"
    english = [placed({"austen-870": 0, "austen-880": 8, "austen-930": 12}, 20)] * 2
    file = encode(np.concatenate([*english, decode(german, RATE)]))
    detected, told = (
        transcribe(file, response_format="verbose_json", **fields)
        for fields in ({}, {"language": "en"})
    )
    assert (detected.language, detected.text) == ("en", told.text)


def test_words_have_the_references_times(transcribe):
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    reply = transcribe(recording("austen-870"), **fields)
    texts, *times = zip(*REFERENCES["words"]["austen-870"], strict=True)
    assert [word.word for word in reply.words] == [text.strip() for text in texts]
    assert [word.start for word in reply.words] == pytest.approx(times[0], abs=0.2)
    assert [word.end for word in reply.words] == pytest.approx(times[1], abs=0.2)


def test_recordings_are_rows_too(server):
    files = [base64.b64encode(recording(name)).decode() for name in ("cards-1", "go-forward")]
    body = {"instances": [files[0], {"audio": files[1]}]}
    reply = server.http.post("/v1/models/whisper-tiny:predict", json=body).json()
    assert reply == {"predictions": [{"text": PLAIN["cards-1"]}, {"text": PLAIN["go-forward"]}]}
    client = InferenceClient(f"{server.url}/models/whisper-tiny")
    assert client.automatic_speech_recognition(recording("cards-1")).text == PLAIN["cards-1"]
    timed = client.automatic_speech_recognition(
        recording("cards-1"), extra_body={"return_timestamps": True}
    )
    assert [chunk.text for chunk in timed.chunks] == [REFERENCES["timed"]["cards-1"][0][2]]
    body = {"instances": [files[0], "AAAA"]}
    reply = server.http.post("/v1/models/whisper-tiny:predict", json=body)
    assert reply.status_code == 400 and "input 1: " in reply.json()["error"]


def test_predict_transcribes_a_folder_in_order_and_reports_a_damaged_file(server, tmp_path):
    files = {"b/2.ogg": recording("go-forward"), "a.OGG": recording("cards-1"), "c.wav": b"RIFF"}
    for name, content in (files | {"cover.jpg": b""}).items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    output = tmp_path / "out.jsonl"
    command = ["predict", "whisper-tiny", "--url", server.url, "--on-error", "record"]
    command += ["--input", tmp_path / "in", "--output", output]
    subprocess.run([sys.executable, "-m", "ortserve", *command], check=True)
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["path"], row.get("text")) for row in rows] == [
        ("a.OGG", PLAIN["cards-1"]),
        ("b/2.ogg", PLAIN["go-forward"]),
        ("c.wav", None),
    ]
    assert "damaged" in rows[2]["error"]


def test_whisper_reads_back_what_a_piper_voice_says(server, transcribe):
    text = "The morning train left the station. Was the farmer feeding his cows, or his horses?"
    sound = server.http.post("/v1/audio/speech", json={"input": text}).raise_for_status().content
    said, heard = words(text), words(transcribe(sound).text)
    assert difflib.SequenceMatcher(None, said, heard).ratio() > 0.8


def test_a_long_recording_loses_no_word_at_a_cut(transcribe):
    # The second sentence runs from 26 s to 33 s, across the end of the first 30 s.
    samples = np.zeros(100 * RATE, np.float32)
    starts = {"austen-930": 0, "austen-870": 26, "go-forward": 96}
    for name, start in starts.items():
        speech = samples_of(name)
        samples[start * RATE : start * RATE + len(speech)] = speech
    text = transcribe(encode(samples)).text
    assert words(text) == words(" ".join(PLAIN[name] for name in starts))


@pytest.mark.parametrize("seconds", [0, 0.001, 5, 65])
def test_silence_gets_an_empty_text(transcribe, seconds):
    assert transcribe(encode(np.zeros(int(seconds * RATE)))).text == ""


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        (b"", {}, "'file' is empty"),
        (b"RIFF and then nothing", {}, "damaged"),
        (recording("cards-1"), {"language": "English"}, "this model knows af, am"),
        (recording("cards-1"), {"response_format": "ass"}, "one of json"),
    ],
    ids=["empty", "broken", "language", "format"],
)
def test_a_bad_request_gets_a_400_with_its_cause(transcribe, file, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(file, **fields)
    assert cause in caught.value.body["message"]


def test_an_unknown_model_is_a_404_that_names_the_served_one(transcribe):
    with pytest.raises(openai.NotFoundError, match="whisper-tiny"):
        transcribe(recording("cards-1"), "whisper-1")


def test_the_route_is_in_the_openapi_document(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/v1/audio/transcriptions"]["post"]
    form = operation["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert "whisper-tiny" in form["properties"]["model"]["description"]


def test_a_stated_deadline_holds_however_long_the_recording(server):
    file = encode(np.tile(samples_of("austen-870"), 10))
    reply = server.http.post(
        "/v1/audio/transcriptions", files={"file": file}, headers={"X-Deadline-Ms": "300"}
    )
    assert reply.status_code in (429, 504) and "300 ms" in reply.json()["error"]["message"]


def test_importing_the_handler_loads_no_heavy_library():
    code = "import sys, ortserve.app.tasks.transcription; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "tokenizers", "onnxruntime", "onnx"} & set(modules)
