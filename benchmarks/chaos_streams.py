"""The chaos's clients of streams: generated text over HTTP, and both kinds of stream over gRPC."""

import json
import shutil
from pathlib import Path

import aiohttp
import grpc
import numpy as np

from benchmarks.answers import are_right
from tests import rpc
from tests.generation import REFERENCES, unpack

LANGUAGE_MODELS = ("llama", "t5")
COUNTER = Path(rpc.__file__).with_name("triton") / "repositories/decoupled/count_up"
# Of requests on one stream.
MOST_AT_ONCE = 6


def write_models(root):
    counter = shutil.copytree(COUNTER, root / COUNTER.name)
    return [counter, *(unpack(name, root) for name in LANGUAGE_MODELS)]


async def ask_for_text(session, url, rng, report):
    """Greedy, so it must be what transformers wrote, whatever happens to its worker."""
    model = rng.choice(LANGUAGE_MODELS)
    case = rng.choice(REFERENCES[model])
    chat = "messages" in case
    body = {key: case[key] for key in ("prompt", "messages") if key in case}
    body |= {"model": model, "max_tokens": 40, "temperature": 0, "stream": True}
    try:
        async with session.post(f"{url}/v1/{'chat/' * chat}completions", json=body) as response:
            events = [line[6:] async for line in response.content if line.startswith(b"data: ")]
    except (TimeoutError, aiohttp.ClientError) as error:
        report.faults.append(f"{model}: a stream broke off: {error!r}")
        return
    if events[-1:] != [b"[DONE]\n"]:
        report.faults.append(f"{model}: {response.status}, ending in {events[-1:]}")
        return
    choices = [json.loads(event)["choices"][0] for event in events[:-1]]
    pieces = (each["delta"].get("content") or "" if chat else each["text"] for each in choices)
    report.judge("".join(pieces) == case["text"], "texts in a stream", model)


async def ask_in_a_stream(stub, cases, seconds, rng, report):
    """Good and bad requests for several models, all sent before any reply is read."""
    asked = dict(enumerate(rng.sample(cases, rng.randint(1, MOST_AT_ONCE))))
    messages = [rpc.pb.ModelInferRequest(id=str(id)) for id in asked]
    for message, case in zip(messages, asked.values(), strict=True):
        message.MergeFrom(case.message)
    replies = await _exchange(stub, messages, seconds, report)
    for reply in replies or ():
        case = asked.pop(int(reply.infer_response.id))
        if reply.error_message and case.expected is None:
            report.counts["bad requests refused"] += 1
        elif reply.error_message:
            report.faults.append(f"{case.model} in a stream: {reply.error_message}")
        else:
            right = case.expected and are_right(rpc.arrays(reply.infer_response), case.expected)
            report.judge(right, "answers in a stream", case.model)
    if asked and replies is not None:
        report.faults.append(f"a stream ended with {len(asked)} requests unanswered")


async def ask_to_count(stub, seconds, rng, report):
    """A decoupled Python model, which gives many responses to one request."""
    count = rng.randint(1, 30)
    message = rpc.request(COUNTER.name, N=np.array([count], "i4"))
    if (replies := await _exchange(stub, [message], seconds, report)) is None:
        return
    if errors := [reply.error_message for reply in replies if reply.error_message]:
        report.faults.append(f"{COUNTER.name}: {errors[0]}")
        return
    counted = [rpc.arrays(reply.infer_response)["I"].item() for reply in replies]
    report.judge(counted == list(range(count)), "decoupled streams", COUNTER.name)


async def _exchange(stub, messages, seconds, report):
    call = stub.ModelStreamInfer(iter(messages), timeout=seconds)
    try:
        return [reply async for reply in call]
    except grpc.RpcError as error:
        report.faults.append(f"a gRPC stream: {error.code()} {error.details()}")
        return None
    finally:
        call.cancel()
