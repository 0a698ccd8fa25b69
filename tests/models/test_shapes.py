"""Where the shapes to prepare come from, when a graph leaves them free."""

import json

import pytest

from ortserve.app.errors import UserError
from ortserve.app.formats.images import image_shape
from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import Declared
from tests.graphs import scale
from tests.models.layouts import entry, write
from tests.workers.models import loaded

FREE = scale(2, ("batch", "channels", "height", "width"))


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"size": 224}, (3, 224, 224)),
        ({"size": {"height": 384, "width": 512}}, (3, 384, 512)),
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 9, "width": 8}}, (3, 9, 8)),
        ({"size": 256, "crop_size": 224, "do_center_crop": False}, (3, 256, 256)),
        ({"size": 10**6}, None),
        ({"size": "large"}, None),
    ],
)
def test_an_images_size_comes_from_its_preprocessor(tmp_path, settings, shape):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert image_shape(tmp_path) == shape


def test_model_yaml_states_shapes_and_binding(tmp_path):
    text = "shapes: {x: [[3, 8, 8], [1, 4, 6]]}\nbinding: false\n"
    load_spec = entry(write(tmp_path / "m", {"model.onnx": FREE, "model.yaml": text})).load_spec
    assert (load_spec.declared.shapes, load_spec.binding) == ({"x": ((3, 8, 8), (1, 4, 6))}, False)


@pytest.mark.parametrize("shapes", ["{x: [3, 8, 8]}", "{x: [[0]]}", "{x: [[1]], y: [[1], [2]]}"])
def test_shapes_that_are_no_lists_of_sizes_are_refused(tmp_path, shapes):
    with pytest.raises(UserError, match="shapes"):
        entry(write(tmp_path / "m", {"model.onnx": FREE, "model.yaml": f"shapes: {shapes}\n"}))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [({"image": ((3, 8, 8),)}, "names 'image'"), ({"x": ((1, 3, 8, 8),)}, "first dimension")],
)
def test_shapes_that_the_model_cannot_take_stop_the_load(tmp_path, shapes, words):
    with pytest.raises(LoadError, match=words):
        loaded(tmp_path, FREE, declared=Declared(shapes=shapes))
