"""Schemas, tools, several choices and saved settings, through a real server and real clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import huggingface_hub
import jsonschema
import numpy as np
import onnx
import openai
import pydantic
import pytest
from onnx import numpy_helper

from tests.generation import REFERENCES
from tests.generation.scripted import ANSWER, SAID, SUNNY, WEATHER, change, scripted, variant
from tests.generation.test_served import client_of
from tests.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
ASKED = [{"role": "user", "content": WEATHER}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "Rome"]}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
CITIES = {"hermes": ["Zürich", "Rome"], "llama3": ["Zürich"], "mistral": ["Zürich", "Rome"]}


class Place(pydantic.BaseModel):
    city: Literal["São Paulo", "北京"]
    floor: int = pydantic.Field(ge=-3, le=40)


class Visit(pydantic.BaseModel):
    note: str = pydantic.Field(max_length=6)
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    folders = [scripted(root, form) for form in SAID]
    folders += [variant(root, "plain"), variant(root, "greedy", top_k=1, max_new_tokens=40)]
    folders += [variant(root, "typical", typical_p=0.5), variant(root, "t5", "t5")]
    uses = {
        "summarization": {"prefix": "Hello ", "max_length": 41},
        "translation_en_to_de": {"prefix": "1 2 3 ", "max_length": 41},
    }
    change(root / "t5/config.json", task_specific_params=uses)
    folders += [unreadable := variant(root, "unreadable"), spoilt := variant(root, "spoilt")]
    change(unreadable / "tokenizer.json", decoder={"type": "Unheard"})
    spoil_token(spoilt / "model.onnx", 257)
    keys = ("--api-key", "-", "--api-key", "other")
    with serving(*folders, *keys, "--deadline-ms", 60_000) as server:
        server.http.headers["Authorization"] = "Bearer -"
        yield server
        assert "Traceback" not in server.log()


def spoil_token(path, token):
    model = onnx.load(path)
    table = next(each for each in model.graph.initializer if "embed_tokens" in each.name)
    values = numpy_helper.to_array(table).copy()
    values[token] = np.nan
    table.CopyFrom(numpy_helper.from_array(values, table.name))
    onnx.save(model, path)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def complete(server, model="plain", **fields):
    reply = server.http.post("/v1/completions", json={"model": model, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def test_constrained_replies_fit_their_schema_and_leave_free_ones_alone(server, client):
    case = REFERENCES["llama"][1]

    def ask(seed):
        if seed % 2:
            return texts(complete(server, prompt=case["prompt"], max_tokens=40, temperature=0))
        asked = {"model": "plain", "messages": HELLO, "seed": seed}
        return client.chat.completions.parse(**asked, response_format=Visit).choices[0].message

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, range(24)))
    assert replies[1::2] == [[case["text"]]] * 12
    for message in replies[::2]:
        jsonschema.validate(json.loads(message.content), Visit.model_json_schema())
    assert len({message.content for message in replies[::2]}) > 6
    # As a client's helper gave it, a reply can be sent back.
    client.chat.completions.create(model="plain", messages=[*HELLO, replies[0]], max_tokens=1)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", SAID)
def test_calls_are_read_whole_and_streamed_and_their_results_answered(client, form, strict):
    tools = [tool | {"function": tool["function"] | {"strict": strict}} for tool in TOOLS]
    asked = {"model": form, "tools": tools, "temperature": 0}
    with client.chat.completions.stream(**asked, messages=ASKED) as stream:
        streamed = stream.get_final_completion()
    for reply in (client.chat.completions.create(**asked, messages=ASKED), streamed):
        (choice,) = reply.choices
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == (
            "tool_calls",
            "Let me see." if form == "hermes" else None,
        )
        found = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        assert found == [("weather", {"city": city}) for city in CITIES[form]]
        result = {"role": "tool", "tool_call_id": "call_from_elsewhere", "content": SUNNY}
        last = client.chat.completions.create(**asked, messages=[*ASKED, choice.message, result])
        assert (last.choices[0].message.content, last.choices[0].finish_reason) == (ANSWER, "stop")
    one = client.chat.completions.create(**asked, messages=ASKED, parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("model", ["plain", *SAID])
def test_a_required_or_named_call_comes_from_any_chat_model(client, model):
    asked = {"model": model, "messages": HELLO, "tools": TOOLS, "seed": 0, "n": 6}
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, names in (("required", {"weather", "time"}), (named, {"weather"})):
        reply = client.chat.completions.create(**asked, tool_choice=choice)
        for each in reply.choices:
            assert each.finish_reason == "tool_calls" and each.message.content is None
            for call in each.message.tool_calls:
                allowed = [{"city": "Zürich"}, {"city": "Rome"}]
                allowed = allowed if call.function.name == "weather" else [{}]
                assert (
                    call.function.name in names and json.loads(call.function.arguments) in allowed
                )


@pytest.mark.parametrize("form", SAID)
def test_with_tools_and_a_schema_the_model_may_take_either(client, form):
    asked = {"model": form, "tools": TOOLS, "response_format": fitting(CITY), "temperature": 0}
    calling = client.chat.completions.create(**asked, messages=ASKED).choices[0]
    # The Hermes model's first words are no longer allowed, and it is off its script.
    assert form == "hermes" or len(calling.message.tool_calls) == len(CITIES[form])
    strict = asked | {"response_format": fitting(CITY | {"additionalProperties": False})}
    many = client.chat.completions.create(
        **strict | {"temperature": 2}, messages=HELLO, n=32, seed=0
    )
    answers = [json.loads(c.message.content) for c in many.choices if not c.message.tool_calls]
    assert answers and all(each in ({"city": "Zürich"}, {"city": "Rome"}) for each in answers)


def test_responses_are_a_chat_in_items(client):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    asked = {"model": "hermes", "tools": tools, "temperature": 0}
    with client.responses.stream(**asked, input=WEATHER) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == "Let me see."
    for reply in (client.responses.create(**asked, input=ASKED), streamed):
        said, *calls = reply.output
        assert (reply.status, said.content[0].text) == ("completed", "Let me see.")
        assert [json.loads(call.arguments)["city"] for call in calls] == CITIES["hermes"]
        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": SUNNY}
        last = client.responses.create(**asked, input=[*ASKED, *reply.output, result])
        assert (last.output_text, last.usage.output_tokens) == (ANSWER, len(ANSWER) + 1)
    parsed = client.responses.parse(model="plain", input="Hello", text_format=Visit, temperature=0)
    assert isinstance(parsed.output_parsed, Visit)
    case = REFERENCES["llama"][-1]
    cut = client.responses.create(
        model="plain", instructions="Be brief", input="Hi", temperature=0, max_output_tokens=40
    )
    assert (cut.output_text, cut.incomplete_details.reason) == (case["text"], "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        client.responses.create(model="plain", input="Hi", previous_response_id=cut.id)


def test_each_choice_of_each_prompt_is_what_it_would_be_alone(server, client):
    prompts, asked = ["Hello there " * 5, "a"], {"max_tokens": 12, "seed": 4, "echo": True}
    reply = complete(server, prompt=prompts, n=2, **asked)
    alone = [complete(server, prompt=p, **asked | {"seed": s}) for p in prompts for s in (4, 5)]
    assert texts(reply) == [texts(each)[0] for each in alone] and len(set(texts(reply))) == 4
    assert texts(reply)[0].startswith(prompts[0]) and reply["usage"]["prompt_tokens"] == 61
    written = sum(each["usage"]["completion_tokens"] for each in alone)
    assert reply["usage"]["completion_tokens"] == written
    streamed = [""] * 4
    for chunk in client.completions.create(
        model="plain", prompt=prompts, n=2, stream=True, **asked
    ):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts(reply)


def test_saved_settings_are_defaults_or_are_refused_by_name(server):
    case = REFERENCES["llama"][1]
    assert texts(complete(server, "greedy", prompt=case["prompt"], n=4)) == [case["text"]] * 4
    free = complete(server, "greedy", prompt=case["prompt"], n=4, top_k=0, seed=0)
    assert len(set(texts(free))) == 4
    assert "generation_config.json sets typical_p" in server.log()
    for model in ("typical", "unreadable"):
        reply = server.http.post("/v1/completions", json={"model": model, "prompt": "a"})
        assert reply.status_code == 400, reply.text


def test_a_stop_may_be_a_special_token(server):
    asked = {"prompt": f"user: {WEATHER};>", "max_tokens": 5, "temperature": 0}
    stopped = complete(server, "mistral", **asked, stop="[TOOL_CALLS]")["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    assert texts(complete(server, "mistral", **asked, stop="[TOOL_CALLS]x")) == ['[{"n']


def test_logits_that_are_not_finite_fail_their_own_request_alone(server):
    case = REFERENCES["llama"][1]
    body = {"model": "spoilt", "prompt": [*case["prompt_tokens"] * 4, 257], "max_tokens": 3}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 500 and "not finite" in reply.text
    asked = {"prompt": body["prompt"][:-1], "max_tokens": 3, "temperature": 0}
    assert texts(complete(server, "spoilt", **asked)) == texts(complete(server, **asked))


def test_a_prefix_is_cached_for_its_own_api_key_alone(server):
    body = {"model": "plain", "prompt": "Cache this. " * 10, "max_tokens": 20, "temperature": 0}
    replies = [
        server.http.post("/v1/completions", json=body, headers={"Authorization": key}).json()
        for key in ("Bearer -", "Bearer other", "bearer  -")
    ]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 0, 119]
    assert texts(replies[0]) == texts(replies[1]) == texts(replies[2])


def test_fields_that_change_nothing_are_accepted(server):
    case = REFERENCES["llama"][-1]
    idle = {
        **dict.fromkeys(("service_tier", "safety_identifier", "prompt_cache_key"), "auto"),
        **dict.fromkeys(("reasoning_effort", "tools", "logit_bias", "newer_than_this"), None),
        "parallel_tool_calls": True,
        "stream_options": {"include_obfuscation": False},
    }
    body = {"model": "plain", "messages": case["messages"], "max_tokens": 40, "temperature": 0}
    reply = server.http.post("/v1/chat/completions", json=body | idle)
    assert reply.json()["choices"][0]["message"]["content"] == case["text"], reply.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": fitting({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": fitting({"type": "string", "pattern": "(?=a)"})}, "pattern"),
        ({"response_format": fitting({"$ref": "#/$defs/x"})}, "$ref"),
        ({"response_format": fitting({"not": {}, "x-guidance": {"lenient": True}})}, '"not"'),
        ({"response_format": fitting({"enum": ["a" * 300_000]})}, "may have 262144 bytes"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"tools": TOOLS}, "knows no tools"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "two functions named"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "not in tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
    ],
)
def test_what_cannot_be_enforced_is_a_400_that_names_it(server, fields, cause):
    body = {"model": "plain", "messages": HELLO, **fields}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"], reply.text


def test_a_prompt_past_the_context_is_known_by_its_code_and_its_words(client):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as raised:
        client.chat.completions.create(
            model="plain", messages=[{"role": "user", "content": "a" * 9000}]
        )
    assert raised.value.code == "context_length_exceeded"


def test_an_encoder_decoder_summarises_and_translates_for_the_hubs_client(server):
    client = huggingface_hub.InferenceClient(f"{server.url}/models/t5", token="-")
    _, hello, _, digits = (case["text"] for case in REFERENCES["t5"])
    assert client.summarization("there").summary_text == hello
    translated = client.translation("4 5 6 7 8 9", src_lang="en", tgt_lang="de")
    assert translated.translation_text == digits
    assert client.translation("1 2 3 4 5 6 7 8 9").translation_text == digits
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="en to de"):
        client.translation("a", src_lang="en", tgt_lang="fr")
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="too long"):
        client.summarization("a" * 600)
    short = {"generate_parameters": {"max_new_tokens": 1}, "truncation": "only_first"}
    assert len(client.summarization("a" * 600, **short).summary_text) <= 1
