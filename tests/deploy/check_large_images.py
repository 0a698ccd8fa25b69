"""The images that hold PyTorch and CUDA, as far as they can be tried with no GPU."""

import pytest

from tests import graphs
from tests.deploy.containers import container_of, root_of
from tests.deploy.programs import run

TINY_BERT = """
import transformers as t
sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
t.BertModel(t.BertConfig(vocab_size=6, **sizes)).save_pretrained("/tmp/bert")
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "boat"]
t.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("/tmp/bert")
"""
LOAD_CUDA = """
import onnxruntime
onnxruntime.preload_dlls()
print(onnxruntime.get_available_providers(), open("/proc/self/maps").read())
"""


def test_the_export_image_exports_a_model():
    with container_of("localhost/ortserve:export") as container:
        inside = ("buildah", "run", container, "--")
        run(*inside, "python", "-c", TINY_BERT)
        run(*inside, "ortserve", "export", "/tmp/bert", "/tmp/exported")
        assert list(root_of(container).glob("tmp/exported/**/*.onnx"))
        assert run(*inside, "espeak-ng", "-q", "--ipa", "boat").strip().startswith("b")


def test_the_cuda_image_loads_its_libraries_and_does_not_serve_without_a_gpu():
    with container_of("localhost/ortserve:cuda") as container:
        inside = ("buildah", "run", container, "--")
        loaded = run(*inside, "python", "-c", LOAD_CUDA)
        assert all(part in loaded for part in ("CUDAExecutionProvider", "libcublas", "libcudnn"))
        graphs.save(graphs.scale(2), root_of(container) / "models/double.onnx")
        with pytest.raises(AssertionError, match="no NVIDIA driver"):
            run(
                *inside, "ortserve", "serve", "/models/double.onnx", "--host=127.0.0.1", timeout=120
            )
