"""Pictures as vectors, CLIP, SigLIP and timm's ResNet, against transformers' own models."""

import base64
import io
import json

import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import InferenceClient
from PIL import Image

from ortserve.app.export import export_model
from tests import serving
from tests.export.originals import CASED, LAYERS, seeded
from tests.images.files import picture, saved

FILES = [saved(picture(51, 40)), saved(picture(33, 70, seed=1))]
IMAGES = [Image.open(io.BytesIO(file)) for file in FILES]
URLS = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in FILES]
TEXTS, LABELS = ["Hi", "Two cows eat hay in São Paulo. " * 9], ["cat", "red boat", "Zoë"]
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
CROP = {"size": {"shortest_edge": 36}, "crop_size": 32}
SQUARE = {"size": {"height": 32, "width": 32}}
TIMM = [("theater curtain, theatre curtain", 0.11754), ("hair spray", 0.05721)]


@pytest.fixture(scope="module")
def originals():
    """By name: the network, its image processor, and any tokenizer."""
    words = hf.AutoTokenizer.from_pretrained(CASED, pad_token="[MASK]")
    text = LAYERS | {"vocab_size": len(words), "max_position_embeddings": 24, "eos_token_id": 102}
    both = {"text_config": text | {"bos_token_id": 101}, "vision_config": VISION}
    found = {
        "dino": (hf.Dinov2Model(hf.Dinov2Config(**VISION)), hf.BitImageProcessorPil(**CROP)),
        "vit": (
            hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False),
            hf.ViTImageProcessorPil(**SQUARE),
        ),
        "clip": (
            hf.CLIPModel(hf.CLIPConfig(**both, projection_dim=6)),
            hf.CLIPImageProcessorPil(**CROP),
            words,
        ),
        "siglip": (
            hf.SiglipModel(hf.SiglipConfig(**both)),
            hf.SiglipImageProcessorPil(**SQUARE),
            words,
        ),
    }
    for network, *_ in found.values():
        seeded(network)
    return found


@pytest.fixture(scope="module")
def exports(originals, tmp_path_factory):
    exports = tmp_path_factory.mktemp("exports")
    for name, parts in originals.items():
        folder = tmp_path_factory.mktemp(name)
        for part in parts:
            part.save_pretrained(folder)
        export_model(str(folder), exports / name, None, print)
    export_model("timm/resnet18.a1_in1k", exports / "resnet", None, print)
    return exports


@pytest.fixture(scope="module")
def server(exports):
    with serving.serving(exports, "--deadline-ms", 150_000) as server:
        yield server


@torch.no_grad()
def run(original, texts=TEXTS):
    network, processor, *words = original
    inputs = dict(processor(images=IMAGES, return_tensors="pt"))
    if words:
        options = {"padding": "max_length", "truncation": True, "max_length": 24}
        inputs["input_ids"] = words[0](texts, return_tensors="pt", **options)["input_ids"]
    return network(**inputs)


def embed(server, name, inputs, **more):
    reply = server.http.post("/v1/embeddings", json={"model": name, "input": inputs, **more})
    assert reply.status_code == 200, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


@pytest.mark.parametrize("name", ["dino", "vit"])
def test_a_picture_has_the_originals_vector_on_every_route(server, originals, name):
    expected = run(originals[name]).last_hidden_state[:, 0].numpy()
    rows = server.http.post(f"/v1/models/{name}:predict", json={"instances": URLS}).json()
    for got in (
        embed(server, name, URLS),
        [row["embedding"] for row in rows["predictions"]],
        [server.http.post(f"/models/{name}", content=file).json() for file in FILES],
    ):
        np.testing.assert_allclose(got, expected, atol=1e-4)
    short = expected[:, :3] / np.linalg.norm(expected[:, :3], axis=1, keepdims=True)
    got = embed(server, name, URLS, dimensions=3, normalize=True)
    np.testing.assert_allclose(got, short, atol=1e-4)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_texts_and_pictures_share_one_space_and_one_request(server, originals, name):
    result = run(originals[name])
    expected = np.vstack([result.text_embeds, result.image_embeds])[[0, 2, 1, 3]]
    got = embed(server, name, [TEXTS[0], URLS[0], TEXTS[1], URLS[1]])
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_long_text_with_no_spaces_is_not_taken_for_base64(server):
    text = "猫がソファで寝ている" * 7
    reply = server.http.post("/v1/models/clip:predict", json={"instances": [{"text": text}]})
    expected = reply.json()["predictions"][0]["embedding"]
    np.testing.assert_allclose(embed(server, "clip", text), [expected], atol=1e-5)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_picture_is_scored_against_any_labels(server, originals, name):
    logits = run(originals[name], [f"This is a photo of {n}." for n in LABELS]).logits_per_image[0]
    shares = logits.softmax(0) if name == "clip" else logits.sigmoid()
    expected = sorted(zip(shares.tolist(), LABELS, strict=True), reverse=True)
    client = InferenceClient(model=f"{server.url}/models/{name}", token="none")
    got = client.zero_shot_image_classification(FILES[0], LABELS)
    assert [(each.score, each.label) for each in got] == [
        (pytest.approx(score, abs=1e-4), label) for score, label in expected
    ]


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("dino", {"inputs": "A cat."}, "not base64"),
        ("clip", {"inputs": "https://example.com/cat.png"}, "fetches no URL"),
        ("clip", {"inputs": {"image": URLS[0], "text": "cat"}}, "both an image and a text"),
        ("clip", {"inputs": "cat", "parameters": {"candidate_labels": LABELS}}, "for an image"),
        ("clip", {"inputs": URLS[0], "parameters": {"hypothesis_template": "A"}}, "needs {}"),
        ("clip", {"inputs": "cat", "parameters": {"dimensions": 7}}, "gives 6"),
    ],
)
def test_a_wrong_input_is_explained(server, name, body, words):
    reply = server.http.post(f"/models/{name}", json=body)
    assert reply.status_code == 400 and words in reply.text


def test_every_graph_merges_and_the_examples_work(server):
    for model in server.http.get("/status").json()["models"]:
        answers = {line["question"]: line["answer"] for line in model["findings"]}
        assert answers["Are rows independent?"] == "yes", model["name"]
    paths = server.http.get("/openapi.json").json()["paths"]
    for path in ("/v1/embeddings", "/models/clip", "/v1/models/clip:predict", "/models/dino"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert server.http.post(path, json=example).status_code == 200, path


def test_predict_reads_a_folder_of_pictures_and_a_column_of_texts(server, exports, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(FILES[0])
    (tmp_path / "in.csv").write_text("text\nHi\n")
    for model, source, asked in (
        ([exports / "clip", "--workers", 1], "in", URLS[0]),
        (["clip", "--url", server.url], "in.csv", "Hi"),
    ):
        output = tmp_path / f"{source}.jsonl"
        done = serving.ortserve("predict", *model, "--input", tmp_path / source, "--output", output)
        assert done.returncode == 0, done.stderr
        got = json.loads(output.read_text())["embedding"]
        np.testing.assert_allclose([got], embed(server, "clip", asked), atol=1e-5)


def test_timms_resnet_answers_as_timm_does(server):
    # From timm 1.0.32, with its own transform. The picture's margins are odd.
    got = server.http.post("/models/resnet", content=saved(picture(331, 250))).json()
    assert [(each["label"], each["score"]) for each in got[:2]] == [
        (label, pytest.approx(score, abs=1e-4)) for label, score in TIMM
    ]
