"""Ensembles and Python models answer as the real Triton did. `record.py` asks it again."""

import numpy as np
import pytest

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.signature import describe
from ortserve.app.tasks import prepare
from ortserve.workers.ipc.traits import ModelTraits
from tests.serving import serving, wait_until
from tests.triton.cases import CASES, HERE, answers, recorded, write_repositories

REFUSALS = {
    "cycle": "the steps form a cycle: .*'LATER' \\(from 'add'\\)",
    "misnamed": "'add' has no output 'SUM', only Y",
    "mistyped": "'X' is TYPE_INT32 in 'mistyped', and TYPE_FP32 in 'add'",
    "recursive": "ensembles form a cycle: recursive -> recursive",
    "stepless": "its step 'nothing' is no model of this server",
    "unfed": "the input 'B' of the step 'add' is 'NOWHERE', which is no input",
    "uninitialized": "model.py, line \\d+: KeyError: 'weights'",
    "unmade": "no step gives the output 'Y'",
    "unmapped": "the step 'add' does not feed its input 'B'",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(*write_repositories(tmp_path_factory.mktemp("triton")), grpc=True) as started:
        yield started


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_tritons(server, name):
    ours = answers(f"127.0.0.1:{server.port}", server.grpc_address, name)
    assert ours == recorded()["answers"][name]
    wait_until(lambda: not server.http.get("/status").json()["ingresses"][0]["bytes_held"], 5)


def test_metadata_rows_and_statistics(server):
    metadata = server.http.get("/v2/models/classify").json()
    assert (metadata["platform"], metadata["inputs"][0]["shape"]) == ("ensemble", [-1, 1])
    assert server.http.get("/v2/models/halve/config").json()["max_batch_size"] == 3
    assert server.http.get("/openapi.json").is_success

    def rows(model):
        return server.http.get(f"/v2/models/{model}/stats").json()["model_stats"][0][
            "inference_count"
        ]

    before = np.array([rows(model) for model in ("classify", "decode", "network")])
    reply = server.http.post("/v1/models/classify:predict", json={"instances": [["abc"], ["cba"]]})
    assert [row["COLOUR"] for row in reply.json()["predictions"]] == [["blue"], ["red"]]
    assert [rows(model) for model in ("classify", "decode", "network")] == list(before + 2)


def test_triton_refused_the_same_models():
    assert recorded()["refused"] == sorted(REFUSALS)


@pytest.mark.parametrize("name", REFUSALS)
def test_a_mistake_is_refused_at_load_by_name(name):
    with pytest.raises(UserError, match=REFUSALS[name]):
        (entry,) = Catalogue([str(HERE / "broken")]).read(name)
        traits = ModelTraits(inputs=(), outputs=())
        prepare(
            ServedModel(load_id=1, entry=entry, traits=traits, signature=describe(entry, traits))
        )
