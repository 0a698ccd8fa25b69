"""What a token asks of the device, under the real CUDA provider. Every token there is 0."""

import os

import pytest

from tests.dry_gpu import lack
from tests.dry_gpu.test_exports import dry_server
from tests.generation import unpack
from tests.speech import WHISPER, recording

WAITS_TO_OPEN = 10
PROCESSED = {"top_k": 5, "repetition_penalty": 1.2, "no_repeat_ngram_size": 3}


@pytest.fixture(autouse=True)
def needs_a_dry_gpu(monkeypatch):
    monkeypatch.setenv("DRY_FORMS_WIN", "1")
    if problem := lack():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no dry GPU: {problem}")


def further(server, gpu, path, short, long):
    """What the long request asks beyond the short one."""
    counts = []
    for request in (short, short, long):
        assert (reply := server.http.post(path, **request)).status_code == 200, reply.text
        counts.append(gpu.counts())
    whole = {name: counts[2][name] - counts[1][name] for name in counts[0]}
    # A wait counts only if it blocks, so that two requests' counts cannot be subtracted.
    assert 0 < whole["waits"] <= whole["replays"] // 2 + WAITS_TO_OPEN, whole
    return {name: whole[name] - counts[1][name] + counts[0][name] for name in whole}


def assert_lean(asked, tokens):
    assert asked["replays"] == 2 * tokens, asked
    assert (asked["launches"], asked["pageable_copies"], asked["allocations"]) == (0, 0, 0), asked


def assert_serves_in(precision, server, models):
    """The only warnings say how far fp16 moved the answers."""
    warnings = [line for line in server.log().splitlines() if "WARNING" in line]
    assert len(warnings) == models * (precision == "fp16"), warnings
    assert all("Does a faster form agree? fp16:" in line for line in warnings), warnings


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_token_takes_two_replays_and_one_wait(tmp_path, precision):
    folders = [unpack(name, tmp_path) for name in ("gpt2", "llama", "t5", "bart")]
    with dry_server(tmp_path / "gpu", *folders, "--precision", precision) as (server, gpu):
        for folder in folders:
            for sampling in ({"temperature": 0}, {"top_p": 0.9}, PROCESSED):
                body = {"model": folder.name, "prompt": "Hello there", **sampling}
                short, long = ({"json": body | {"max_tokens": n}} for n in (10, 110))
                assert_lean(further(server, gpu, "/v1/completions", short, long), 100)
        assert_serves_in(precision, server, len(folders))


def test_so_does_whispers(tmp_path):
    with dry_server(tmp_path, WHISPER, "--precision", "fp16") as (server, gpu):
        # Each token of a prompt leaves room for one fewer.
        form = {"files": {"file": recording("cards-1")}}
        # A window that repeats itself is tried again, unless it is as hot as can be.
        fields = {"language": "en", "temperature": 1}
        short, long = (form | {"data": fields | {"prompt": "the " * n}} for n in (110, 10))
        assert_lean(further(server, gpu, "/v1/audio/transcriptions", short, long), 100)
        assert_serves_in("fp16", server, 1)
