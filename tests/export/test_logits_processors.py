"""Penalties, saved settings and log-probabilities, beside transformers' on the same weights."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

from ortserve.app.export import export_model
from tests.export.originals import seeded
from tests.generation import unpack
from tests.serving import serving

PROMPT, TOKENS = "abcabc abd, abd", 40
IDS = {"vocab_size": 258, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
CONFIGS = {
    "gpt2": hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=64, **IDS),
    "t5": hf.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0, **IDS),
}
# Each makes its settings from what the model writes without any, so that they bite.
SAVED = {
    "repetition": lambda _: {"repetition_penalty": 1.7},
    "source": lambda _: {"encoder_repetition_penalty": 9.0, "encoder_no_repeat_ngram_size": 2},
    "ngrams": lambda _: {"no_repeat_ngram_size": 2},
    "words": lambda t: {"bad_words_ids": [t[:2], [t[5]]], "begin_suppress_tokens": [t[3]]},
    "bias": lambda t: {
        "sequence_bias": [[[70], 1.5], [[t[0], 71], 30.0]],
        "repetition_penalty": 1.2,
    },
    "least": lambda t: {"eos_token_id": t[1], "min_new_tokens": 7, "suppress_tokens": [t[0]]},
    "lengths": lambda t: {"eos_token_id": t[0], "min_length": 22, "forced_eos_token_id": 1},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root, models, saved = tmp_path_factory.mktemp("processors"), {}, {}
    words = hf.AutoTokenizer.from_pretrained(unpack("gpt2", root / "words"))
    ids = words(PROMPT, return_tensors="pt").input_ids
    for name, config in CONFIGS.items():
        kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        model = models[name] = seeded(kind.from_config(config))
        for part in (model, words):
            part.save_pretrained(root / "originals" / name)
        export_model(str(root / "originals" / name), root / name, None, print)
        for case, settings in SAVED.items():
            own = saved[name, case] = settings(written(model, ids)) | {"max_length": 50}
            path = shutil.copytree(root / name, root / f"{name}-{case}") / "generation_config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | own | {"do_sample": False}))
    with serving(root / "gpt2", *root.glob("*-*")) as server:

        def complete(model, **fields):
            reply = server.http.post("/v1/completions", json={"model": model, **fields})
            assert reply.status_code == 200, reply.text
            return reply.json()

        yield complete, models, words, ids, saved


def written(model, ids, **settings):
    tokens = model.generate(ids, do_sample=False, **settings or {"max_new_tokens": TOKENS})
    return tokens[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


@pytest.mark.parametrize("case", SAVED)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_setting_gives_transformers_text(served, name, case):
    complete, models, words, ids, saved = served
    tokens, plain = written(models[name], ids, **saved[name, case]), written(models[name], ids)
    assert tokens[:TOKENS] != plain[: len(tokens)]
    reply = complete(f"{name}-{case}", prompt=PROMPT)
    assert reply["usage"]["completion_tokens"] == len(tokens)
    said = tokens[:-1] if tokens[-1] == saved[name, case].get("eos_token_id") else tokens
    text = words.decode(said, True, clean_up_tokenization_spaces=False)
    assert reply["choices"][0]["text"] == text


def test_a_requests_penalties_and_log_probabilities_are_those_of_the_original(served):
    complete, models, words, ids, _ = served
    model, start = models["gpt2"], ids.shape[1]

    def as_openai(tokens, scores):
        counts = torch.bincount(tokens[0, start:], minlength=258)
        return scores - 0.3 * counts - 0.5 * (counts > 0)

    tokens = written(
        model,
        ids,
        max_new_tokens=TOKENS,
        repetition_penalty=1.1,
        sequence_bias=[[[70], 3.0], [[1], -100.0]],
        logits_processor=[as_openai],
    )
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.5}
    asked = {"prompt": PROMPT, "temperature": 0, "logprobs": 3, "logit_bias": {70: 3, 1: -100}}
    (choice,) = complete("gpt2", **asked, **penalties, max_tokens=TOKENS, echo=True)["choices"]
    whole = [*ids[0].tolist(), *tokens]
    assert choice["text"] == words.decode(whole, True, clean_up_tokenization_spaces=False)
    with torch.no_grad():
        expected = model(torch.tensor([whole])).logits[0, :-1].log_softmax(-1)
    own, found = expected[range(len(expected)), whole[1:]], choice["logprobs"]
    assert found["token_logprobs"][0] is None and found["tokens"][:start] == list(PROMPT)
    np.testing.assert_allclose(found["token_logprobs"][1:], own, atol=1e-4)
    likeliest = [sorted(each.values(), reverse=True)[:3] for each in found["top_logprobs"][1:]]
    np.testing.assert_allclose(likeliest, expected.topk(3).values, atol=1e-4)
    (only,) = complete("gpt2", **asked, max_tokens=0, echo=True)["choices"]
    np.testing.assert_allclose(only["logprobs"]["token_logprobs"][1:], own[: start - 1], atol=1e-4)
