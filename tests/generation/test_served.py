"""Language models and a streaming pipeline, through a real server and OpenAI's client."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import openai
import pytest

from tests.generation import REFERENCES, unpack
from tests.serving import serving, wait_until
from tests.traps import metric

COUNTER = """
from collections.abc import AsyncIterator
from pathlib import Path

async def predict(models, count: int, fail: bool = False, width: int = 0) -> AsyncIterator[str]:
    number = 0
    try:
        for number in range(count):
            yield str(number).ljust(width)
    finally:
        Path(__file__).with_name(f"ended-{count}").write_text(str(number))
    if fail:
        raise ValueError("no more numbers")
"""
# With no end token, it writes them all.
LONG = {"model": "endless", "prompt": "a", "max_tokens": 4000, "temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("language")
    endless = unpack("llama", root).rename(root / "endless")
    for file in ("config.json", "generation_config.json"):
        changes = {"eos_token_id": [], "max_position_embeddings": 8192}
        (endless / file).write_text(json.dumps(json.loads((endless / file).read_text()) | changes))
    for name in REFERENCES:
        unpack(name, root)
    (root / "counter").mkdir()
    (root / "counter/pipeline.py").write_text(COUNTER)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(*sorted(root.iterdir()), "--workers", 2, "--deadline-ms", 60_000) as server:
        yield server
        assert "Traceback" not in server.log()


def client_of(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def streamed(client, **fields):
    if "messages" in fields:
        chunks = client.chat.completions.create(stream=True, **fields)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return "".join(c.choices[0].text for c in client.completions.create(stream=True, **fields))


def asked(name, case):
    given = {key: case[key] for key in ("prompt", "messages") if key in case}
    return {"model": name, "max_tokens": 40, "temperature": 0, **given}


def tokens_written(server):
    return metric(server, "ortserve_generated_tokens_total", model="endless")


@pytest.mark.parametrize("name", REFERENCES)
def test_greedy_text_is_transformers_alone_and_among_streams(client, name):
    for case in REFERENCES[name]:
        create = client.chat.completions.create if "messages" in case else client.completions.create
        reply = create(**asked(name, case))
        (choice,) = reply.choices
        assert (choice.message.content if "messages" in case else choice.text) == case["text"]
        counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
        assert counts == (len(case["prompt_tokens"]), len(case["tokens"]))
        assert choice.finish_reason == ("stop" if case["tokens"][-1] == 1 else "length")
    cases = REFERENCES[name] * 10
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = list(pool.map(lambda case: streamed(client, **asked(name, case)), cases))
    assert texts == [case["text"] for case in cases]


def test_a_stop_ends_the_text_before_it_and_a_stream_tells_its_usage(client):
    fields = LONG | {"max_tokens": 300}
    whole = client.completions.create(**fields).choices[0].text
    stop = next(whole[n : n + 2] for n in range(20, 200) if whole[n : n + 2].isascii())
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**fields, stop=[stop, "never said"], **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole[: whole.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert 0 < last.usage.completion_tokens < 300


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("completions", {"prompt": "a" * 512}, "512 tokens, and the model's context is 512"),
        ("completions", {"prompt": "a" * 200_000}, "200000 characters"),
        ("completions", {"prompt": ""}, "prompt is empty"),
        ("completions", {"prompt": [258]}, "from 0 to 257"),
        ("completions", {"prompt": [55] * 1_500_000}, "too long: the body has"),
        ("completions", {"prompt": ["a", 5]}, "or a list of either"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "over 128 choices"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of is not supported"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "a", "typical_p": 0.5}, "typical_p"),
        ("completions", {"prompt": "a", "max_tokens": 0}, "unless echo"),
        ("completions", {"prompt": "a", "logit_bias": {"258": 1}}, "logit_bias's token ids"),
        ("completions", {"prompt": "a", "temperature": -1}, "temperature"),
        ("chat/completions", {"messages": [{"role": "robot", "content": "a"}]}, "role"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(server, path, fields, cause):
    reply = server.http.post(f"/v1/{path}", json={"model": "gpt2", "stream": True, **fields})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_language_models_tensors_stay_on_v2(server, root):
    session = onnxruntime.InferenceSession(root / "gpt2/model.onnx")
    feed = {port.name: np.zeros((1, 2, 0, 16), np.float32) for port in session.get_inputs()}
    ids = np.array([[5, 6, 7]])
    feed |= {"input_ids": ids, "attention_mask": ids**0, "position_ids": ids - 5}
    expected = session.run(["logits"], feed)[0]
    np.testing.assert_allclose(server.infer("gpt2", **feed)["logits"], expected, atol=1e-4)


def test_a_hang_up_ends_the_work_and_frees_the_memory(server, client):
    def bytes_held():
        return sum(each["bytes_held"] for each in server.http.get("/status").json()["ingresses"])

    def hang_ups():
        return metric(server, "ortserve_requests_total", model="endless", outcome="cancelled")

    wait_until(lambda: not bytes_held())
    earlier = hang_ups()
    before, workers = tokens_written(server), server.children("workers")
    try:
        with client.completions.create(**LONG, stream=True) as stream:
            next(stream)
            # Or the whole text might be written before the hang-up.
            for worker in workers:
                worker.suspend()
            wait_until(bytes_held)
        wait_until(lambda: hang_ups() > earlier)
    finally:
        for worker in workers:
            worker.resume()
    # A sequence keeps its slot for as long as a worker may write to it.
    wait_until(lambda: not bytes_held())
    assert 0 < tokens_written(server) - before < LONG["max_tokens"]
    assert metric(server, "ortserve_first_token_seconds_count", model="endless")
    assert metric(server, "ortserve_between_tokens_seconds_count", model="endless")


def test_a_chat_goes_on_at_the_worker_that_has_its_prefix(client):
    def cached(prompt):
        usage = client.completions.create(model="endless", prompt=prompt, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    prompts = [f"{number}" * 1300 for number in range(6)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        # Together, so that both workers take some.
        assert not any(pool.map(cached, prompts))
    assert [cached(prompt + "?") for prompt in prompts] == [1300] * len(prompts)


def test_a_stream_outlives_its_workers_with_no_token_repeated_or_lost(server, client):
    whole, pieces = streamed(client, **LONG), []
    for chunk in client.completions.create(**LONG, stream=True):
        if not pieces:
            for worker in server.children("workers"):
                worker.kill()
        pieces.append(chunk.choices[0].text)
    assert "".join(pieces) == whole
    wait_until(lambda: server.log().count("is ready again") == 2)


def test_a_deadline_that_passes_in_a_stream_is_its_last_event(client):
    with pytest.raises(openai.APIError, match="deadline of 150 ms"):
        streamed(client, **LONG, extra_headers={"X-Deadline-Ms": "150"})


def test_long_work_gets_a_longer_default_deadline_and_is_finished_at_a_shutdown(root):
    with serving(root / "endless", "--deadline-ms", 1000) as server, client_of(server) as client:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = client.completions.create(**LONG, **options)
        next(chunks)
        # By now the default, once over, has passed.
        (worker,) = server.children("workers")
        worker.suspend()
        time.sleep(1.1)
        worker.resume()
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 4000
        assert server.process.wait(30) == 0


def events(server, **row):
    reply = server.http.post("/v1/models/counter:predict", json={"instances": [row]})
    assert reply.headers["content-type"].startswith("text/event-stream")
    return [event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1]]


def test_a_pipeline_that_yields_is_streamed(server):
    assert events(server, count=2) == ['"0"', '"1"', "[DONE]"]
    assert events(server, count=1, fail=True) == ['"0"', '{"error":"no more numbers"}']
    rows = {"instances": [{"count": 1}, {"count": 2}]}
    assert server.http.post("/v1/models/counter:predict", json=rows).status_code == 400
    whole = {"Accept": "application/json"}
    reply = server.http.post("/v1/models/counter:predict", json=rows, headers=whole)
    assert reply.json() == {"predictions": [["0"], ["0", "1"]]}


def test_a_client_that_does_not_read_holds_the_pipeline_back(server, root):
    body = json.dumps({"instances": [{"count": 9999, "width": 100_000}]}).encode()
    head = b"POST /v1/models/counter:predict HTTP/1.0\r\ncontent-length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(head + body)
        assert b'connection: close\r\n\r\ndata: "0 ' in connection.recv(1000)
        for _ in range(300):
            assert server.is_ready()
    ended = root / "counter/ended-9999"
    assert int(wait_until(lambda: ended.exists() and ended.read_text())) < 200
