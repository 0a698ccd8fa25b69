"""Each example's own export.py, pipeline.py and model.yaml, behind a real server."""

import base64
import io
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import ExifTags, Image

from ortserve.app.errors import UserError
from tests.models.layouts import entries
from tests.serving import serving

EXAMPLES = Path(__file__).parents[2] / "examples"
PHOTOGRAPHS = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
# The model is unsure of this one, so its scores move with any change to the pixels.
FLOWER = PHOTOGRAPHS / "flower.jpg"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    exported = shutil.ignore_patterns("*.onnx*")
    for name in ("image_labels", "volume_edges", "gpt2_score"):
        shutil.copytree(EXAMPLES / name, root / name, ignore=exported)
        subprocess.run([sys.executable, root / name / "export.py"], check=True)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(*root.iterdir(), "--deadline-ms", 150_000) as server:
        yield server


def post(server, name, *rows):
    return server.http.post(f"/v1/models/{name}:predict", json={"instances": rows})


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def classify(server, *files):
    reply = post(server, "image_labels", *({"image": base64.b64encode(f).decode()} for f in files))
    assert reply.status_code == 200, reply.text
    return [{best["label"]: best["score"] for best in row} for row in reply.json()["predictions"]]


def test_a_photograph_gets_its_label(server):
    (labels,) = classify(server, (PHOTOGRAPHS / "china.jpg").read_bytes())
    # The original, behind its own preprocessing, gives 0.9996.
    assert (len(labels), labels["palace"]) == (5, pytest.approx(0.9996, abs=1e-3))
    assert list(labels.values()) == sorted(labels.values(), reverse=True)


def test_exif_rotation_is_undone(server):
    sideways = Image.open(FLOWER).transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    tagged = saved(sideways, "JPEG", exif=exif)
    upright = saved(Image.open(io.BytesIO(tagged)).transpose(Image.Transpose.ROTATE_270), exif=b"")
    turned, expected, untagged = classify(server, tagged, upright, saved(sideways, "JPEG"))
    assert turned == pytest.approx(expected, rel=1e-3)
    assert untagged != pytest.approx(expected, rel=1e-3)


def test_grey_of_either_depth_is_read_as_its_colours(server):
    grey = Image.open(FLOWER).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    expected, *others = classify(server, saved(grey.convert("RGB")), saved(grey), saved(deep))
    assert others == [pytest.approx(expected, rel=1e-3)] * 2


def test_transparent_pixels_are_white_whatever_they_hide(server):
    holed, painted = Image.open(FLOWER).convert("RGBA"), Image.open(FLOWER).copy()
    holed.paste((0, 0, 255, 0), (0, 0, 300, 200))
    painted.paste("white", (0, 0, 300, 200))
    got, expected = classify(server, saved(holed), saved(painted))
    assert got == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "none of JPEG"),
        (FLOWER.read_bytes()[:50_000], "cannot be decoded"),
        (saved(Image.new("1", (8100, 8100))), "more than 64000000 pixels"),
    ],
    ids=["empty", "cut short", "huge"],
)
def test_a_bad_image_is_the_callers_mistake(server, file, words):
    reply = post(server, "image_labels", {"image": base64.b64encode(file).decode()})
    assert (reply.status_code, words in reply.text) == (400, True)


def edges_without_tiles(volume):
    def along(array, axis, weights):
        windows = np.lib.stride_tricks.sliding_window_view(array, 3, axis)
        return windows @ np.array(weights)

    def filtered(array, sloped=None):
        for axis in range(3):
            array = along(array, axis, [-0.5, 0, 0.5] if axis == sloped else [0.25, 0.5, 0.25])
        return array

    def at_scale(scale):
        smooth = np.pad(volume, scale + 1, mode="edge")
        for _ in range(scale):
            smooth = filtered(smooth)
        return scale**0.25 * np.sqrt(sum(filtered(smooth, axis) ** 2 for axis in range(3)))

    return np.max([at_scale(scale) for scale in (1, 2, 3, 4)], axis=0)


@pytest.mark.parametrize("shape", [(65, 130, 64), (1, 2, 3)])
def test_tiles_join_without_a_seam(server, shape):
    volume = np.random.default_rng(0).random(shape, np.float32)
    given = triton.InferInput("volume", shape, "FP32").set_data_from_numpy(volume)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        edges = client.infer("volume_edges", [given]).as_numpy("edges")
    np.testing.assert_allclose(edges, edges_without_tiles(volume), atol=1e-5)


def test_each_text_gets_the_originals_perplexity(server):
    # exp(loss) from transformers' distilbert/distilgpt2, for each text after <|endoftext|>.
    expected = {
        "Hello": 3331.676,
        "The cat sat on the mat.": 109.9581,
        "Mat the on sat cat the.": 6882.135,
        "A rather longer text, in which 狐 appears.": 401.9899,
    }
    reply = post(server, "gpt2_score", *({"text": text} for text in expected))
    assert reply.json()["predictions"] == pytest.approx(list(expected.values()), rel=1e-3)


@pytest.mark.parametrize(("text", "words"), [("", "has 0 tokens"), (" a" * 1024, "has 1024")])
def test_a_text_that_gpt2_cannot_score_is_refused(server, text, words):
    reply = post(server, "gpt2_score", {"text": text})
    assert (reply.status_code, words in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("name", "missing"),
    [("image_labels", "resnet"), ("volume_edges", "detector"), ("gpt2_score", "gpt2")],
)
def test_an_example_that_was_not_exported_names_the_missing_file(tmp_path, name, missing):
    shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns("*.onnx*"))
    with pytest.raises(UserError, match=rf"'{missing}\.onnx', which is not a file"):
        entries(tmp_path / name)
