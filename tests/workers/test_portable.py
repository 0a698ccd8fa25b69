"""Files that are no plain ONNX, or that ask for what this machine lacks."""

import numpy as np
import onnxruntime as ort
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ortserve.workers.faults import LoadError
from ortserve.workers.portable import portable_path
from tests.graphs import save, scale
from tests.serving import serving

TEXTS = ["Good boat", "bad Sea", "fine école", "awful hay"]
CLASSIFIER = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, [1, 0, 1, 0])


def tf_idf(path, locale=None):
    options = {TfidfVectorizer: {"locale": locale}} if locale else None
    inputs = [("text", StringTensorType([None, 1]))]
    return save(to_onnx(CLASSIFIER, initial_types=inputs, options=options), path)


def test_an_ort_file_and_a_text_pipeline_are_served(tmp_path):
    options = ort.SessionOptions()
    (folder := tmp_path / "net").mkdir()
    options.optimized_model_filepath = str(folder / "net.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(scale(3).SerializeToString(), options, ["CPUExecutionProvider"])
    # No machine has this locale.
    with serving(folder, tf_idf(tmp_path / "words.onnx", "en_ZZ.UTF-8")) as server:
        assert server.infer("net", x=np.ones((2, 4), np.float32))["y"].tolist() == [[3] * 4] * 2
        assert server.http.get("/v2/models/net").json()["properties"]["independent_rows"] == "true"
        texts = ["GOOD BOAT", "bad hay"]
        reply = server.http.post("/v1/models/words:predict", json={"instances": texts}).json()
    got = [row["output_probability"]["1"] for row in reply["predictions"]]
    assert got == pytest.approx(CLASSIFIER.predict_proba(texts)[:, 1], abs=1e-5)


def test_another_languages_locale_and_a_damaged_ort_file_are_named(tmp_path):
    with pytest.raises(LoadError, match=r"needs the locale tr_ZZ\.UTF-8"):
        portable_path(str(tf_idf(tmp_path / "turkish.onnx", "tr_ZZ.UTF-8")))
    (tmp_path / "cut.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(40))
    with pytest.raises(LoadError, match=r"cut\.ort is in the ORT format, and cannot be loaded"):
        portable_path(str(tmp_path / "cut.ort"))
