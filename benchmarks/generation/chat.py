"""Constrained decoding and the prefix cache, with a chat model.

python -m benchmarks.generation.chat FOLDER [schemas | rate | prefix]... [--count N]

schemas  Of --count (200) replies that end by themselves, how many fit their schemas.
rate     Tokens a second at 16 streams, constrained beside free, in --count (3) rounds.
prefix   The time to the first token of a chat's next turn, beside that under another API key, in
         --count (3) rounds. Then its text, after evictions and with its worker killed.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema

from benchmarks.generation.text import STREAMS, TEXTS
from benchmarks.hardware import describe
from tests.serving import serving

CHAT, PROMPT_TOKENS, TOKENS = "/v1/chat/completions", 1276, 48


def closed(**properties):
    whole = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **whole}


WORDS = {"type": "string", "minLength": 1, "maxLength": 24}
PLACE = closed(
    city={"enum": ["São Paulo", "北京", "Zürich", "Αθήνα"]},
    floor={"type": "integer", "minimum": -3, "maximum": 40},
)
SCHEMAS = (
    closed(name=WORDS, home=PLACE),
    closed(visits={"type": "array", "items": PLACE, "minItems": 1, "maxItems": 2}),
    closed(mood={"enum": ["😀", "😞"]}, score={"type": "number", "minimum": 0.5, "maximum": 9.5}),
    closed(größe={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/p"}]}) | {"$defs": {"p": PLACE}},
    closed(day={"type": "string", "format": "date"}, word=WORDS | {"pattern": "^[а-я]{2,5}$"}),
)
# No reply of TOKENS tokens can end it, and most of its tokens are free text, which costs most.
LONG = closed(
    notes={"type": "array", "items": closed(text={"type": "string"}, at=PLACE), "minItems": 9}
)


def user(text):
    return {"role": "user", "content": text}


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def headers(key):
    return {"Authorization": f"Bearer {key}", "X-Deadline-Ms": "600000"}


def ask(server, messages, key="a", **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": TOKENS} | fields
    reply = server.http.post(CHAT, json=body, headers=headers(key), timeout=600)
    return reply.raise_for_status().json()


def content(reply):
    return reply["choices"][0]["message"]["content"]


def schemas(server, count=200):
    def fits(seed):
        schema, asked = SCHEMAS[seed % len(SCHEMAS)], [user("Describe Zoë in 北京, as JSON.")]
        reply = ask(server, asked, temperature=1, seed=seed, max_tokens=120, **fitting(schema))
        if reply["choices"][0]["finish_reason"] != "stop":
            return None
        checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        if not (valid := checker.is_valid(json.loads(content(reply)))):
            print(f"  seed {seed}: {content(reply)}")
        return valid

    seeds, verdicts, cut = itertools.count(), [], 0
    with ThreadPoolExecutor(STREAMS) as pool:
        while len(verdicts) < count and cut <= count:
            found = list(pool.map(fits, itertools.islice(seeds, count - len(verdicts))))
            cut += found.count(None)
            verdicts += [each for each in found if each is not None]
    print(f"{sum(verdicts)} of {len(verdicts)} replies fit their schemas; {cut} more were cut off")
    return sum(verdicts) == count


def rate(server, count=3):
    def measured(**fields):
        """Of plain completions, which seldom end early, and need no processor to prevent it."""

        def tokens(text):
            body = {"prompt": text, "temperature": 0, "max_tokens": TOKENS, **fields}
            reply = server.http.post("/v1/completions", json=body, headers=headers("a"))
            return reply.raise_for_status().json()["usage"]["completion_tokens"]

        began = time.perf_counter()
        with ThreadPoolExecutor(STREAMS) as pool:
            written = sum(pool.map(tokens, TEXTS))
        return written / (time.perf_counter() - began), written

    measured(**fitting(LONG))
    rounds = [(*measured(), *measured(**fitting(LONG))) for _ in range(count)]
    free, written, bound, constrained = map(statistics.median, zip(*rounds, strict=True))
    print(f"tokens/s: {free:.1f} free ({written} tokens), {bound:.1f} constrained ({constrained})")
    print(f"  {bound / free:.2f}x (target 0.85)")
    return bound >= 0.85 * free


def first_token(server, messages, key, then=lambda: None):
    """Its seconds, the whole text, and the tokens that were cached."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 24, "stream": True}
    body["stream_options"] = {"include_usage": True}
    began, seconds, chunks = time.perf_counter(), None, []
    with server.http.stream("POST", CHAT, json=body, headers=headers(key), timeout=600) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                if seconds is None:
                    seconds = time.perf_counter() - began
                    then()
                chunks.append(json.loads(line[6:]))
    text = "".join(c["delta"].get("content", "") for chunk in chunks for c in chunk["choices"])
    return seconds, text, chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def next_turn(server, number):
    """A chat whose first prompt, of PROMPT_TOKENS, has been answered under the key "a"."""
    story = f"Story {number}. " + " ".join(TEXTS)
    tokens = ask(server, [user(story)], "c", max_tokens=1)["usage"]["prompt_tokens"]
    messages = [user(story + " and" * (PROMPT_TOKENS - tokens))]
    reply = ask(server, messages, max_tokens=16)
    assert reply["usage"]["prompt_tokens"] == PROMPT_TOKENS, reply["usage"]
    return [*messages, reply["choices"][0]["message"], user("Who kept the lighthouse?")]


def prefix(server, count=3):
    rounds, equal = [], {}
    for number in range(count):
        messages = next_turn(server, number)
        warm, text, cached = first_token(server, messages, "a")
        cold, expected, _ = first_token(server, messages, "b")
        equal[f"round {number}, with {cached} tokens cached"] = text == expected
        rounds.append((cold, warm))
    cold, warm = map(statistics.median, zip(*rounds, strict=True))
    print(f"first token: {cold:.2f} s uncached, {warm:.3f} s cached")
    print(f"  {cold / warm:.1f}x as soon (target 10)")

    def kill():
        for worker in server.children("workers"):
            worker.kill()

    equal["with its worker killed"] = first_token(server, messages, "a", kill)[1] == expected
    # Each is saved whole, and all but its end comes from the one before.
    for number in itertools.count():
        ask(server, [*messages[:-1], user(f"{number}?")], "b", max_tokens=1)
        if number % 16 == 15:
            _, text, cached = first_token(server, messages, "a")
            if cached < PROMPT_TOKENS:
                break
    equal[f"evicted by {number + 1} others"] = text == expected
    for case, same in equal.items():
        print(f"  {case}: the text is {'the same' if same else 'DIFFERENT'}")
    return all(equal.values()) and cold >= 10 * warm


def main():
    checks = {check.__name__: check for check in (schemas, rate, prefix)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--count", type=int)
    options = parser.parse_args()
    print(describe())
    count = [options.count] if options.count else []
    with serving(options.folder, *(f"--api-key={key}" for key in "abc")) as server:
        met = [checks[name](server, *count) for name in options.checks]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
