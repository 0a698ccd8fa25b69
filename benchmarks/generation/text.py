"""A language model's greedy text against transformers', and its tokens a second beside the peers.

python -m benchmarks.generation.text HUB_NAME FOLDER --reference-python PATH [--llama-server PATH]

FOLDER is optimum's export. The reference has optimum-onnx, FastAPI, python-multipart and gguf.
Each server has the first --cores cores, and takes its turn alone.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import time
from pathlib import Path

import httpx

from benchmarks.generation import peers
from benchmarks.hardware import describe
from tests.serving import serving

STREAMS, ROUNDS = 16, 3
OPENINGS = (
    "The old lighthouse keeper looked out over the harbour and",
    "Three things that every gardener should know about winter are",
    "In 1844 the engineers finished the bridge, and the town",
    "My favourite way to cook rice, which I learned from a neighbour in São Paulo, is to",
)
ENDINGS = ("", " then, slowly,", " - as it happens -", " not without some trouble")
TEXTS = [opening + ending for opening in OPENINGS for ending in ENDINGS]


async def write(http: httpx.AsyncClient, url: str, fields: dict[str, object]) -> tuple[str, int]:
    """The text and its number of tokens, from a stream if the server gives one."""
    reply = await http.post(url, json=fields)
    parts = [reply.raise_for_status().text]
    if "event-stream" in reply.headers["content-type"]:
        parts = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
    chunks = list(map(json.loads, parts))
    text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    return text, chunks[-1]["usage"]["completion_tokens"]


async def write_all(
    url: str, prompts: list[str], clients: int, apart: float = 0.0, **settings: object
) -> tuple[list[str], float]:
    """The texts, and the tokens a second. Each client starts `apart` seconds after the last."""
    waiting, written = enumerate(prompts), {}
    fields = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    patient = {"X-Deadline-Ms": "600000"}
    async with httpx.AsyncClient(timeout=600, trust_env=False, headers=patient) as http:

        async def client(number: int) -> None:
            await asyncio.sleep(number * apart)
            for index, prompt in waiting:
                written[index] = await write(http, url, fields | settings | {"prompt": prompt})

        began = time.perf_counter()
        await asyncio.gather(*map(client, range(clients)))
    rate = sum(count for _, count in written.values()) / (time.perf_counter() - began)
    return [written[index][0].strip() for index in range(len(prompts))], rate


async def rates(name: str, url: str, prompts: list[str], tokens: int) -> tuple[float, float]:
    """Of one stream and of many, as medians. The first burst also pays for memory that is new."""
    await write_all(url, prompts[:1], 1, max_tokens=2)
    alone, together = [], []
    for _ in range(ROUNDS):
        texts, rate = await write_all(url, prompts, STREAMS, max_tokens=tokens)
        together.append(rate)
        alone.append((await write_all(url, prompts[:2], 1, max_tokens=tokens))[1])
    one, many = statistics.median(alone), statistics.median(together)
    print(f"{name}, tokens/s: {one:.1f} for one stream, {many:.1f} for {STREAMS}")
    print(f"  its first burst: {together[0]:.1f}")
    print(f"  its first text: {texts[0][:60]!r}")
    return one, many


async def agrees(ours: str, theirs: str, prompts: list[str], tokens: int) -> bool:
    expected, _ = await write_all(theirs, prompts, 1, max_tokens=tokens)
    checks = {}
    for name, settings in (("greedy", {}), ("seeded", {"temperature": 1, "top_p": 0.9, "seed": 7})):
        alone, rate = await write_all(ours, prompts, 1, max_tokens=tokens, **settings)
        among, _ = await write_all(ours, prompts, STREAMS, 3 / rate, max_tokens=tokens, **settings)
        if not settings:
            checks["greedy alone, against transformers"] = alone, expected
        checks[f"{name} among streams that join one by one, against alone"] = among, alone
    for name, pair in checks.items():
        print(f"{name}: {sum(map(str.__eq__, *pair))} of {len(prompts)} texts are equal")
    return all(actual == wanted for actual, wanted in checks.values())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reference-python", type=Path, required=True)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--check", action="store_true", help="compare the texts, and time nothing")
    options = parser.parse_args()
    python, tokens = options.reference_python.absolute(), options.tokens
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    task = "translate English to German: " * (options.folder / "encoder_model.onnx").exists()
    prompts, confined = [task + text for text in TEXTS], peers.on_cores(cores)
    print(f"{options.original} on {len(cores)} of {describe()}")
    with (
        peers.reference(python, options.original, options.folder, confined) as reference,
        serving(options.folder, prefix=confined) as server,
    ):
        ours = f"{server.url}/v1/completions"
        if options.check:
            sys.exit(not await agrees(ours, f"{reference}/transformers", prompts, tokens))
        one, many = await rates("ortserve", ours, prompts, tokens)
        optimum = max(await rates("optimum", f"{reference}/optimum", prompts, tokens))
    print(f"{many / one:.2f}x one stream (target 3), {many / optimum:.2f}x optimum (target 2)")
    if options.llama_server:
        with peers.llama_cpp(options.llama_server, python, options.original, STREAMS, cores) as url:
            theirs = await rates("llama.cpp", f"{url}/v1/completions", prompts, tokens)
        print(f"of llama.cpp: {one / theirs[0]:.2f}x alone, {many / theirs[1]:.2f}x together")
    sys.exit(many < 3 * one or many < 2 * optimum)


if __name__ == "__main__":
    asyncio.run(main())
