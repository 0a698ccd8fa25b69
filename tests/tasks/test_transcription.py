import asyncio
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from unittest.mock import AsyncMock, Mock

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families

from app.errors import Expired, Refused
from app.protocol.exchange import Request
from app.tasks import transcription
from app.tasks.shared import text_routes
from app.tasks.transcription.audio import decode
from app.tasks.transcription.form import Form
from tests.serving import serving, wait_until
from tests.speech import RATE, REFERENCES, WHISPER, encode, recording, samples_of, words

PLAIN = REFERENCES["plain"]


@pytest.fixture(scope="module")
def server():
    with serving(WHISPER, "--deadline-ms", 170_000) as server:
        yield server


@pytest.fixture(scope="module")
def transcribe(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http) as client:

        def transcribe(file, model="whisper-tiny", **fields):
            return client.audio.transcriptions.create(file=file, model=model, **fields)

        yield transcribe


@pytest.fixture(scope="module")
def transcriber():
    for name in ("config", "generation_config", "preprocessor_config", "tokenizer"):
        folder = Path(hf_hub_download(WHISPER.removeprefix("hf://"), f"{name}.json")).parent
    entry = Mock(folder=folder, task_options={}, load_spec=Mock(companions={"folder": folder}))
    return transcription.Transcriber(Mock(entry=entry))


def batches_and_rows(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return np.array([values.get(f"ortserve_batch_rows_{part}", 0) for part in ("count", "sum")])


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


def test_a_prompt_is_only_text_and_its_end_counts(transcriber):
    prompt = "Yes. " * 200 + "<|endoftext|> <|0.00|> Größe"
    [feed] = transcriber.feeds(Form(recording("cards-1"), "", "", prompt, "json"), Event())
    assert len(feed["prompt"]) == 223
    assert feed["prompt"].max() < transcriber.vocabulary.end
    text = transcriber.text([{"tokens": feed["prompt"][None]}])
    assert "Yes. <|endoftext|>" in text
    assert text.endswith("Größe")


async def test_decoding_stops_when_its_request_is_cancelled(transcriber, monkeypatch):
    loop, outcome, cancelled = asyncio.get_running_loop(), Future(), Event()

    def decode_once_cancelled(*arguments):
        loop.call_soon_threadsafe(task.cancel)
        cancelled.wait(60)
        try:
            outcome.set_result(decode(*arguments))
        except Expired as error:
            outcome.set_exception(error)

    form = Form(recording("cards-1"), "", "", "", "json")
    monkeypatch.setattr(transcription, "read_form", lambda *_: form)
    monkeypatch.setattr(text_routes, "choose_model", lambda *_: Mock(task=transcriber))
    monkeypatch.setattr("app.tasks.transcription.audio.decode", decode_once_cancelled)
    task = asyncio.create_task(transcription.transcribe(Mock()))
    await asyncio.wait([task])
    cancelled.set()
    with pytest.raises(Expired):
        await asyncio.wrap_future(outcome)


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
        (recording("cards-1"), {"response_format": "srt"}, "json or text"),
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


async def test_a_long_recording_that_is_refused_is_told_how_to_get_more_time(transcriber):
    model = Mock(task=transcriber, entry=Mock(task="transcription"))
    model.name = "whisper"
    call = Mock(infer_all=AsyncMock(side_effect=Refused("too late", 7)))
    call.inference.models.return_value, call.model.return_value = [model], model
    file = encode(np.tile(samples_of("austen-870"), 5))
    sent = httpx.Request("POST", "http://127.0.0.1", files={"file": file})
    headers = {b"content-type": sent.headers["content-type"].encode()}
    with pytest.raises(Refused, match=r"too late.*set the header X-Deadline-Ms") as caught:
        await transcription.transcribe(Request("", None, headers, sent.read(), call))
    assert caught.value.retry_after == 7


def test_importing_the_handler_loads_no_heavy_library():
    code = "import sys, app.tasks.transcription; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "tokenizers", "onnxruntime", "onnx"} & set(modules)
