"""Exports of each task, served by a plain install, against transformers' own pipelines."""

import asyncio
import io
import json
from pathlib import Path

import cohere
import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import AsyncInferenceClient, InferenceClient
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from ortserve.app.export import export_model
from tests import serving
from tests.export import originals
from tests.export.originals import QUESTIONS, RESNET, TEXTS, labelled, save_text, seeded
from tests.images.files import on_its_side, picture, saved

# It has neither PyTorch nor transformers.
PLAIN_INSTALL = Path(__file__).parents[2] / ".venv/bin/ortserve"
TAGS = labelled("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
ANIMALS = labelled("cat", "cow", "dog", "eel", "hen", "owl", "yak")
IMAGES = [
    saved(picture(), "JPEG"),
    on_its_side(picture(50, 81, seed=1), "JPEG"),
    saved(picture(seed=2).convert("CMYK"), "JPEG"),
    saved(Image.merge("RGBA", [*picture(seed=3).split(), picture(seed=4).convert("L")])),
    saved(picture(20, 30).convert("L"), "WEBP"),
]


def save_originals(root):
    classifier = hf.BertForSequenceClassification
    save_text(root / "mood", classifier, **labelled("sad", "calm", "glad"))
    several = {"problem_type": "multi_label_classification"} | ANIMALS
    save_text(root / "topics", hf.RobertaForSequenceClassification, originals.BYTE_LEVEL, **several)
    # Its padding token is [SEP], so it reads the token before that.
    save_text(root / "decoder", hf.GPT2ForSequenceClassification, pad_token_id=102)
    save_text(root / "ranker", classifier, num_labels=1)
    save_text(root / "names", hf.BertForTokenClassification, **TAGS)
    save_text(root / "bytes", hf.RobertaForTokenClassification, originals.BYTE_LEVEL, **TAGS)
    save_text(root / "reader", hf.BertForQuestionAnswering)
    encoder = modules.Transformer(str(save_text(root / "bare", hf.BertModel)), max_seq_length=48)
    steps = [encoder, modules.Pooling(8, "cls"), seeded(modules.Dense(8, 5)), modules.Normalize()]
    SentenceTransformer(modules=steps).save(str(root / "dense"), create_model_card=False)
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET, **ANIMALS))
    seeded(resnet, 0.1).save_pretrained(root / "resnet")
    hf.ConvNextImageProcessorPil(size=32).save_pretrained(root / "resnet")
    sizes = {
        f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("attention_heads", "ffn_dim")
    }
    sizes |= {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 9}
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(**RESNET), **sizes, **ANIMALS)
    seeded(hf.DetrForObjectDetection(config), 0.3).save_pretrained(root / "detr")
    edges = {"shortest_edge": 64, "longest_edge": 90}
    hf.DetrImageProcessorPil(size=edges).save_pretrained(root / "detr")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    save_originals(root := tmp_path_factory.mktemp("originals"))
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    exports = tmp_path_factory.mktemp("exports")
    for folder in root.iterdir():
        export_model(str(folder), exports / folder.name, None, print)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving, "ORTSERVE", str(PLAIN_INSTALL))
        with serving.serving(exports, "--deadline-ms", 150_000) as server:
            yield server


def client(server, name, kind=InferenceClient):
    return kind(model=f"{server.url}/models/{name}", token="none")


def assert_same(got, expected):
    """Scores within 1e-4, a box's sides within a pixel, and all else equal."""
    if isinstance(expected, list):
        assert len(got) == len(expected), (got, expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    got = got if type(got) is dict else {k: v for k, v in vars(got).items() if v is not None}
    got |= {"box": vars(got["box"])} if "box" in got else {}
    near = {"score": pytest.approx(expected["score"], abs=1e-4)}
    near |= {"box": pytest.approx(expected["box"], abs=1)} if "box" in expected else {}
    assert got == expected | near


def test_every_export_merges_and_those_of_text_are_padded(server):
    models = server.http.get("/status").json()["models"]
    assert len(models) == 11
    for model in models:
        answers = {line["question"]: (line["answer"], line["reason"]) for line in model["findings"]}
        assert answers["Are rows independent?"][0] == "yes", (model["name"], answers)
        if model["name"] in ("resnet", "detr"):
            assert answers["How do pixels reach the device?"][0] == "as bytes"
        else:
            assert answers["Is padding harmless?"][0] == "yes", (model["name"], answers)


@pytest.mark.parametrize("name", ["mood", "topics", "decoder", "ranker"])
def test_text_classification(server, root, name):
    original = hf.pipeline("text-classification", str(root / name))
    for text in TEXTS:
        for asked in ({}, {"top_k": 2}, {"top_k": 9, "function_to_apply": "none"}):
            got = client(server, name).text_classification(text, **asked)
            assert_same(got, original(text, truncation=True, **asked))
    pairs = [{"text": a, "text_pair": b} for a, b in zip(TEXTS, reversed(TEXTS), strict=True)]
    reply = server.http.post(
        f"/models/{name}", json={"inputs": pairs, "parameters": {"top_k": None}}
    )
    assert_same(reply.json(), original(pairs, top_k=None, truncation=True))


class ByWords(hf.TokenClassificationPipeline):
    """transformers guesses where words end. This asks the tokenizer."""

    def gather_pre_entities(self, sentence, *arguments, **options):
        whole = self.tokenizer(sentence, add_special_tokens=False, return_offsets_mapping=True)
        spans, words = whole["offset_mapping"], whole.word_ids()
        tokens = super().gather_pre_entities(sentence, *arguments, **options)
        first = spans.index((tokens[0]["start"], tokens[0]["end"]))
        for index, token in enumerate(tokens, first):
            token["is_subword"] = index > 0 and words[index] == words[index - 1]
        return tokens


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("name", ["names", "bytes"])
@pytest.mark.parametrize("strategy", [None, "simple", "first", "average", "max"])
def test_token_classification(server, root, name, strategy):
    original = hf.pipeline("token-classification", str(root / name), pipeline_class=ByWords)
    for text in TEXTS:
        # With no stride, transformers reads only the start of a long text.
        unstrided = [{}, {"ignore_labels": ["LOC", "B-LOC"]}] * (text != TEXTS[-1])
        for more in (*unstrided, *[{"stride": 9}] * bool(strategy)):
            got = client(server, name).token_classification(
                text, aggregation_strategy=strategy, **more
            )
            expected = original(text, aggregation_strategy=strategy, **more)
            # The pipeline decodes a byte-level word twice, which spoils any but plain letters.
            if name == "bytes" and strategy not in (None, "simple") and not text.isascii():
                expected = [
                    want | {"word": each.word} for want, each in zip(expected, got, strict=True)
                ]
            assert_same(got, expected)
    assert len(original(TEXTS[0], aggregation_strategy=strategy)) > 1


def test_a_long_text_is_labelled_whole_and_each_token_where_it_has_most_context(server, root):
    original, text = hf.pipeline("token-classification", str(root / "names")), TEXTS[-1]
    ids = original.tokenizer(text, add_special_tokens=False)["input_ids"]
    got = client(server, "names").token_classification(text, ignore_labels=[])
    assert len(got) == len(ids) == 135
    # Windows hold 62 tokens, and share 15.
    for first, (start, end) in {0: (0, 54), 47: (54, 101)}.items():
        row = torch.tensor([[101, *ids[first : first + 62], 102]])
        best = original.model(row).logits[0, 1:].softmax(1).max(1).values
        expected = best[start - first : end - first].tolist()
        assert [each.score for each in got[start:end]] == pytest.approx(expected, abs=1e-4)


def test_question_answering(server):
    answers = json.loads(Path(__file__).with_name("answers.json").read_text())
    for (question, context, asked), expected in zip(QUESTIONS, answers, strict=True):
        assert_same(
            client(server, "reader").question_answering(question, context, **asked), expected
        )


@pytest.mark.parametrize(
    ("name", "task", "asked"),
    [
        ("resnet", "image-classification", {}),
        ("resnet", "image-classification", {"top_k": 2, "function_to_apply": "sigmoid"}),
        ("detr", "object-detection", {"threshold": 0.1}),
    ],
)
def test_images(server, root, name, task, asked):
    original = hf.pipeline(task, str(root / name))
    for file in IMAGES:
        expected = original(Image.open(io.BytesIO(file)), **asked)
        assert expected
        assert_same(getattr(client(server, name), task.replace("-", "_"))(file, **asked), expected)


def test_embeddings_with_a_dense_module_and_with_none(server, root):
    for name in ("dense", "bare"):
        expected = SentenceTransformer(str(root / name)).encode(TEXTS, normalize_embeddings=True)
        ours = client(server, name)
        np.testing.assert_allclose(ours.feature_extraction(TEXTS), expected, atol=1e-5)
        np.testing.assert_allclose(
            ours.feature_extraction(TEXTS[0], normalize=True), expected[0], atol=1e-5
        )
        similar = ours.sentence_similarity(TEXTS[0], TEXTS[1:])
        np.testing.assert_allclose(similar, expected[1:] @ expected[0], atol=1e-5)


def test_coheres_clients_rerank(server, root):
    expected = CrossEncoder(str(root / "ranker")).predict([("Who left?", text) for text in TEXTS])
    for kind in (cohere.ClientV2, cohere.Client):
        ask = kind(api_key="none", base_url=server.url).rerank
        results = ask(model="ranker", query="Who left?", documents=TEXTS, top_n=3).results
        assert [each.index for each in results] == np.argsort(-expected)[:3].tolist()
        assert [r.relevance_score for r in results] == pytest.approx(
            sorted(expected)[:0:-1], abs=1e-5
        )


async def test_answers_are_the_same_at_32_connections(server):
    calls = [("mood", "text_classification", [text]) for text in TEXTS]
    calls += [("names", "token_classification", [text]) for text in TEXTS]
    calls += [("reader", "question_answering", asked[:2]) for asked in QUESTIONS[:3]]
    calls += [("resnet", "image_classification", [file]) for file in IMAGES]
    alone = [getattr(client(server, name), method)(*given) for name, method, given in calls]

    async def ask(name, method, given):
        async with client(server, name, AsyncInferenceClient) as each:
            return await getattr(each, method)(*given)

    def plain(answer):
        return (
            [*map(plain, answer)]
            if isinstance(answer, list)
            else {k: v for k, v in vars(answer).items() if v is not None}
        )

    assert_same(await asyncio.gather(*(ask(*call) for call in calls * 2)), plain(alone * 2))
