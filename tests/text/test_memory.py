"""Tokenising counts against --memory while it lasts, and no longer."""

import pytest

from tests.serving import serving
from tests.tasks import hub_models


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    hub_models.names(root / "names")
    hub_models.counter(root / "mood", "sad", "glad", good=[0, 1])
    with serving(root, "--memory", "32MiB", "--deadline-ms", 150_000) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/models/names", {"inputs": "met " * 100_000}),
        ("/models/mood", {"inputs": " " * 400_000 + "good"}),
        ("/tokenize", {"model": "mood", "inputs": "北" * 100_000}),
    ],
)
def test_a_small_body_whose_tokens_would_not_fit_is_refused(server, path, body):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, "--memory" in reply.text) == (413, True), reply.text


def test_the_tokens_of_rows_that_are_done_make_room_for_the_next(server):
    # Kept to the end, their tokens would take more than 32 MiB.
    reply = server.http.post("/v1/models/names:predict", json={"instances": ["met " * 400] * 400})
    assert reply.json() == {"predictions": [[]] * 400}
