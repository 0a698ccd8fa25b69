"""Fill-mask, zero-shot labels and SPLADE, against the libraries that they come from."""

import asyncio

import numpy as np
import pytest
import transformers as hf
from huggingface_hub import AsyncInferenceClient
from sentence_transformers import SparseEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling

from ortserve.app.export import export_model
from tests import serving
from tests.export.originals import BYTE_LEVEL, TEXTS, labelled, save_text, seeded
from tests.export.test_tasks import assert_same, client

MASKED = ["Cows eat [MASK].", "[MASK] flew to São Paulo, didn't she?", "The [MASK] ate the [MASK]."]
LABELS = ["travel", "politics", "São Paulo {news}"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    save_text(root / "masks", hf.BertForMaskedLM)
    # Like a trained model, it gives most tokens no weight: short texts under 1,024, long ones more.
    network = hf.BertForMaskedLM.from_pretrained(root / "masks")
    network.cls.predictions.bias.data -= 3.4
    network.save_pretrained(root / "masks")
    encoder = Transformer(str(root / "masks"), transformer_task="fill-mask", max_seq_length=48)
    sparse = SparseEncoder(modules=[encoder, SpladePooling()], prompts={"query": "Find: "})
    sparse.save(str(root / "splade"), create_model_card=False)
    tokenizer = hf.AutoTokenizer.from_pretrained(BYTE_LEVEL, model_max_length=64)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}coder_{key}": n for side in ("en", "de") for key, n in sizes.items()}
    sizes |= {"d_model": 8, "vocab_size": len(tokenizer), "max_position_embeddings": 64}
    config = hf.BartConfig(**sizes, **labelled("contradiction", "neutral", "entailment"))
    seeded(hf.BartForSequenceClassification(config)).save_pretrained(root / "bart")
    tokenizer.save_pretrained(root / "bart")
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    exports = tmp_path_factory.mktemp("exports")
    for folder in root.iterdir():
        export_model(str(folder), exports / folder.name, None, print)
    with serving.serving(exports, "--deadline-ms", 150_000) as server:
        yield server


def as_dense(vectors, width):
    dense = np.zeros((len(vectors), width))
    for row, vector in zip(dense, vectors, strict=True):
        row[[each["index"] for each in vector]] = [each["value"] for each in vector]
    return dense


def test_each_is_recognised_merged_and_padded(server):
    models = {model["name"]: model for model in server.http.get("/status").json()["models"]}
    tasks = {"bart": "zero-shot-classification", "masks": "fill-mask"}
    assert {n: m["task"] for n, m in models.items()} == tasks | {"splade": "sparse-embeddings"}
    for model in models.values():
        answers = {line["question"]: (line["answer"], line["reason"]) for line in model["findings"]}
        for question in ("Are rows independent?", "Is padding harmless?"):
            assert answers[question][0] == "yes", (model["name"], answers[question])


@pytest.mark.parametrize("asked", [{}, {"top_k": 2}, {"targets": ["hay", "grass", " Berlin"]}])
def test_fill_mask(server, root, asked):
    original = hf.pipeline("fill-mask", str(root / "masks"))
    assert_same(client(server, "masks").fill_mask(MASKED[0], **asked), original(MASKED[0], **asked))
    reply = server.http.post("/models/masks", json={"inputs": MASKED, "parameters": asked})
    assert_same(reply.json(), [original(text, **asked) for text in MASKED])


@pytest.mark.parametrize(
    ("labels", "asked"),
    [
        (LABELS, {}),
        (LABELS, {"multi_label": True, "hypothesis_template": "It is about {}"}),
        (LABELS[:1], {}),
    ],
)
def test_zero_shot_labels(server, root, labels, asked):
    original = hf.pipeline("zero-shot-classification", str(root / "bart"))
    for text in TEXTS:
        theirs = original(text, labels, **asked)
        pairs = zip(theirs["labels"], theirs["scores"], strict=True)
        got = client(server, "bart").zero_shot_classification(text, labels, **asked)
        assert_same(got, [{"label": label, "score": score} for label, score in pairs])


@pytest.mark.parametrize("prompt", [None, "query"])
def test_splade(server, root, prompt):
    original = SparseEncoder(str(root / "splade"))
    expected = original.encode(TEXTS, prompt_name=prompt, convert_to_sparse_tensor=False).numpy()
    counts = np.count_nonzero(expected, axis=1)
    assert 0 < counts.min() < 1024 < counts.max(), counts
    reply = server.http.post("/embed_sparse", json={"inputs": TEXTS, "prompt_name": prompt})
    np.testing.assert_allclose(as_dense(reply.json(), expected.shape[1]), expected, atol=1e-4)


async def test_answers_are_the_same_among_32_clients(server):
    calls = [("masks", "fill_mask", [text]) for text in MASKED[:2] * 8]
    calls += [("bart", "zero_shot_classification", [text, LABELS]) for text in TEXTS * 4]
    alone = [getattr(client(server, name), method)(*given) for name, method, given in calls]

    async def ask(name, method, given):
        async with client(server, name, AsyncInferenceClient) as each:
            return await getattr(each, method)(*given)

    expected = [[{k: v for k, v in vars(e).items() if v is not None} for e in a] for a in alone]
    assert_same(await asyncio.gather(*(ask(*call) for call in calls)), expected)
