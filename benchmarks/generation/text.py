"""A language model's tokens a second and its perplexity, at each precision and beside llama.cpp.

python -m benchmarks.generation.text FOLDER [--llama-cpp PROGRAMS --gguf FILE]
python -m benchmarks.generation.text FOLDER --check HUB_NAME --reference-python PATH

PROGRAMS is build/bin of a llama.cpp built with -DGGML_NATIVE=ON, and FILE is what its
convert_hf_to_gguf.py writes with --outtype q8_0. Each server has the first --cores cores, and takes
its turn alone. --check compares greedy texts with those of transformers, and times nothing; that
Python needs FastAPI and python-multipart too.
"""

import argparse
import asyncio
import itertools
import json
import math
import operator
import os
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import httpx
from tokenizers import Tokenizer

from benchmarks.generation import peers
from benchmarks.hardware import describe
from tests.serving import Server, serving

STREAMS, CHUNK = 16, 256
PATIENT = {"X-Deadline-Ms": "600000"}
# Python's own reference manual, which no form has been judged on.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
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
    url: str, prompts: Sequence[object], clients: int, apart: float = 0.0, **settings: object
) -> tuple[list[str], float]:
    """The texts, and the tokens a second. Each client starts `apart` seconds after the last."""
    waiting, written = enumerate(prompts), {}
    fields = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    async with httpx.AsyncClient(timeout=600, trust_env=False, headers=PATIENT) as http:

        async def client(number: int) -> None:
            await asyncio.sleep(number * apart)
            for index, prompt in waiting:
                written[index] = await write(http, url, fields | settings | {"prompt": prompt})

        began = time.perf_counter()
        await asyncio.gather(*map(client, range(clients)))
    rate = sum(count for _, count in written.values()) / (time.perf_counter() - began)
    return [written[index][0].strip() for index in range(len(prompts))], rate


class Figures(NamedTuple):
    """Tokens a second, as medians."""

    alone: float
    together: float
    prompt: float

    def __str__(self) -> str:
        return (
            f"{self.alone:.4g} for one stream, {self.together:.4g} for {STREAMS}, "
            f"{self.prompt:.4g} on a long prompt"
        )


async def rates(url: str, prompts: list[str], long: list[int], tokens: int, rounds: int) -> Figures:
    """No prompt starts as an earlier one did, so that no server's prefix cache helps it."""
    numbers = itertools.count(100)

    async def rate(count: int) -> float:
        fresh = [f"{next(numbers)}. {prompt}" for prompt in prompts[: max(2, count)]]
        return (await write_all(url, fresh, count, max_tokens=tokens))[1]

    async def reading() -> float:
        began = time.perf_counter()
        await write_all(url, [[next(numbers), *long[1:]]], 1, max_tokens=1)
        return len(long) / (time.perf_counter() - began)

    await write_all(url, prompts, STREAMS, max_tokens=2)
    runs = [(await rate(1), await rate(STREAMS), await reading()) for _ in range(rounds)]
    return Figures(*map(statistics.median, zip(*runs, strict=True)))


def perplexity(server: Server, ids: list[int], chunks: int) -> float:
    """On the tokens that llama-perplexity scores: the second half of each chunk."""
    prompts = [ids[start : start + CHUNK] for start in range(0, chunks * CHUNK, CHUNK)]
    fields = {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = server.http.post("/v1/completions", json=fields, headers=PATIENT, timeout=600)
    choices = reply.raise_for_status().json()["choices"]
    scores = [choice["logprobs"]["token_logprobs"][CHUNK // 2 + 1 :] for choice in choices]
    return math.exp(-statistics.fmean(itertools.chain(*scores)))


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


async def measure(options: argparse.Namespace, prompts: list[str], cores: list[int]) -> None:
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    tokenizer.no_truncation()
    ids, figures = tokenizer.encode(PROSE, add_special_tokens=False).ids, {}
    work = prompts, ids[: options.prompt], options.tokens, options.rounds
    # The layout of the workers is the server's own.
    prefix = "env", "-u", "ORTSERVE_WORKERS", *peers.on_cores(cores)
    for precision in options.precisions:
        started = time.perf_counter()
        with serving(options.folder, "--precision", precision, prefix=prefix) as server:
            ready = time.perf_counter() - started
            memory = max(each.memory_info().rss for each in server.children("workers")) >> 20
            print(f"ortserve {precision}: ready in {ready:.1f} s, {memory} MiB in a worker")
            figures[precision] = await rates(f"{server.url}/v1/completions", *work)
            print(f"  tokens/s: {figures[precision]}")
            if not (options.folder / "encoder_model.onnx").exists():
                print(f"  perplexity: {perplexity(server, ids, options.chunks):.3f}")
    if options.llama_cpp:
        peer = options.llama_cpp, options.gguf
        with peers.llama_cpp(*peer, STREAMS, options.prompt + CHUNK, cores) as url:
            theirs = await rates(f"{url}/v1/completions", *work)
        print(f"llama.cpp, {options.gguf.name}\n  tokens/s: {theirs}")
        print(
            f"  perplexity: {peers.llama_cpp_perplexity(*peer, PROSE, CHUNK, options.chunks):.3f}"
        )
        for precision, ours in figures.items():
            print(f"{precision}, times llama.cpp: {Figures(*map(operator.truediv, ours, theirs))}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--llama-cpp", type=Path, metavar="PROGRAMS")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--tokens", type=int, default=48, help="in each reply")
    parser.add_argument("--prompt", type=int, default=1276, help="tokens in the long prompt")
    parser.add_argument("--chunks", type=int, default=12, help="of prose, for the perplexity")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--check", metavar="HUB_NAME")
    parser.add_argument("--reference-python", type=Path, default=Path(sys.executable))
    options = parser.parse_args()
    if bool(options.llama_cpp) != bool(options.gguf):
        parser.error("--llama-cpp and --gguf go together")
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    task = "translate English to German: " * (options.folder / "encoder_model.onnx").exists()
    prompts = [task + text for text in TEXTS]
    print(f"{options.folder.name} on {len(cores)} of {describe()}")
    if not options.check:
        await measure(options, prompts, cores)
        return
    python, confined = options.reference_python.absolute(), peers.on_cores(cores)
    with (
        peers.reference(python, options.check, options.folder, confined) as reference,
        serving(options.folder, prefix=confined) as server,
    ):
        ours, theirs = f"{server.url}/v1/completions", f"{reference}/transformers"
        sys.exit(not await agrees(ours, theirs, prompts, options.tokens))


if __name__ == "__main__":
    asyncio.run(main())
