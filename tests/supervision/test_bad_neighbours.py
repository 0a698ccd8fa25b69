"""Real MiniLM, with every tenth request bad."""

import asyncio

import numpy as np
import onnxruntime

from ortserve.app.catalogue import Catalogue
from tests.serving import MINILM, infer_body, outputs_of, serving
from tests.traps import metric, until

NAME = "all-MiniLM-L6-v2"
VOCABULARY = 30522


def feed(number, rng):
    length = 600 if number % 20 == 9 else rng.integers(3, 24)
    ids = rng.integers(1000, VOCABULARY, (1, length))
    if number % 20 == 19:
        ids[0, 1] = VOCABULARY
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


async def test_bad_requests_get_400_and_all_others_equal_plain_onnx_runtime():
    rng = np.random.default_rng(4)
    feeds = [feed(number, rng) for number in range(60)]
    with serving(MINILM, "--deadline-ms", 600_000) as server:
        async with server.async_client() as client:
            path = f"/v2/models/{NAME}/infer"
            # So that they meet in the queue, however slowly they come.
            (worker,) = server.children("workers")
            worker.suspend()
            asking = asyncio.gather(*(client.post(path, json=infer_body(**each)) for each in feeds))
            await until(lambda: metric(server, "ortserve_queue_depth") >= 20)
            worker.resume()
            responses = await asking
        assert metric(server, "ortserve_requests_total", outcome="ok") == 54
        assert metric(server, "ortserve_requests_total", outcome="invalid") == 6
        assert metric(server, "ortserve_batch_rows_count") < 54
        assert metric(server, "ortserve_worker_restarts_total") == 0

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (entry,) = Catalogue([MINILM]).read(NAME)
    plain = onnxruntime.InferenceSession(entry.load_spec.path, options, ["CPUExecutionProvider"])
    for number, (each, response) in enumerate(zip(feeds, responses, strict=True)):
        if number % 10 == 9:
            came = 600 if number % 20 == 9 else VOCABULARY
            assert response.status_code == 400
            assert response.json()["error"].startswith("input 'input_ids': expected")
            assert response.json()["error"].endswith(f"got {came}")
        else:
            (expected,) = plain.run(["last_hidden_state"], each)
            got = outputs_of(response)["last_hidden_state"]
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)
