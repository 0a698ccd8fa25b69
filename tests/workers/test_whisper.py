from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from ortserve.app.formats.manifest import Manifest
from ortserve.app.tasks.transcription.reading import read_whisper
from ortserve.workers.faults import LoadError
from ortserve.workers.forms.trial import FailedTrial
from ortserve.workers.ipc.spectrogram import Spectrogram
from ortserve.workers.ipc.speech_model import DETECT
from ortserve.workers.runner import Device, run
from ortserve.workers.runners.generation.whisper import loading as whisper
from ortserve.workers.runners.generation.whisper.alignment import first_columns
from ortserve.workers.runners.generation.whisper.attention import write_lean_encoder
from ortserve.workers.sessions import open_session
from tests import graphs
from tests.speech import RATE, REFERENCES, samples_of, whisper_folder

CPU = Device("cpu", 1)
ENGLISH, GERMAN = 50259, 50261


def load_spec_of(repository):
    return read_whisper("whisper", whisper_folder(repository), Manifest(), "fp32").load_spec


def feed(*windows, language=DETECT):
    features = np.stack([Spectrogram().features(window) for window in windows])
    return {"features": features, "language": np.full(len(windows), language)}


def texts(load_spec, outputs):
    tokenizer = Tokenizer.from_file(str(Path(load_spec.path).parents[1] / "tokenizer.json"))
    return [tokenizer.decode(row).strip() for each in outputs for row in each["tokens"].tolist()]


@pytest.fixture(scope="module")
def load_spec():
    return load_spec_of("Xenova/whisper-tiny")


@pytest.fixture(scope="module")
def loaded(load_spec):
    return whisper.load(load_spec, None, CPU)


def test_a_batch_of_eight_gives_each_row_the_references_words(load_spec, loaded):
    names = ["cards-1", "austen-870", "cards-2", "go-forward", "cards-5"]
    noise = np.random.default_rng(0).normal(size=5 * RATE)
    feeds = [
        feed(*map(samples_of, names[:3])),
        feed(samples_of(names[3]), language=ENGLISH),
        feed(samples_of(names[4])),
        feed(samples_of("austen-880"), language=GERMAN),
        # Left to itself, the model writes "you" for the first and "Bon appetit!" for the second.
        feed(noise * 0.001, noise * 0.02),
    ]
    outputs = run(loaded[0], feeds, ["tokens", "spoken_language"])
    expected = [REFERENCES["plain"][name] for name in names]
    assert texts(load_spec, outputs) == [*expected, REFERENCES["german"]["austen-880"], "", ""]
    languages = [each["spoken_language"].tolist() for each in outputs[:4]]
    assert languages == [[ENGLISH] * 3, [ENGLISH], [ENGLISH], [GERMAN]]
    assert feeds[0]["language"].tolist() == [DETECT] * 3


def test_decoding_stops_where_the_decoder_can_see_no_further(load_spec, loaded):
    model = load_spec.speech_model
    endless = replace(load_spec, speech_model=replace(model, suppressed=[model.end]))
    runner, _, _ = whisper.load(endless, loaded[1], CPU)
    inputs = feed(samples_of("cards-1")) | {"prompt": np.full(223, 257)}
    [output] = run(runner, [inputs], ["tokens"])
    assert (output["tokens"] != model.end).sum() == 448 - 1 - 223 - 4


def test_the_scheduler_is_told_of_batches_and_of_long_decodes(loaded):
    _, traits, (alone, full) = loaded
    assert traits.measure({"features": (3, 80, 3000), "language": (3,), "prompt": (9,)}) == (3, 1)
    assert (alone.rows, full.rows, traits.max_units) == (1, 8, 8)
    assert traits.overrun_seconds > 0


def test_tensors_that_are_no_language_or_too_long_a_prompt_are_rejected(loaded):
    with pytest.raises(ValueError, match="language tokens"):
        run(loaded[0], [feed(np.zeros(1), language=5)], ["tokens"])
    with pytest.raises(ValueError, match="may hold 223 tokens, and has 224"):
        run(loaded[0], [feed(np.zeros(1)) | {"prompt": np.zeros(224, int)}], ["tokens"])


def test_an_english_only_model_is_told_no_language():
    load_spec = load_spec_of("Xenova/whisper-tiny.en")
    runner, _, _ = whisper.load(load_spec, None, CPU)
    outputs = run(runner, [feed(samples_of("austen-870"))], ["tokens"])
    assert texts(load_spec, outputs) == [REFERENCES["english-only"]["austen-870"]]


def test_the_lean_encoder_agrees_with_the_export(load_spec, tmp_path):
    write_lean_encoder(load_spec, CPU, tmp_path / "lean.onnx")
    operators = [node.op_type for node in onnx.load(tmp_path / "lean.onnx").graph.node]
    assert (operators.count("MultiHeadAttention"), operators.count("Softmax")) == (4, 0)
    inputs = {"input_features": feed(samples_of("cards-5"))["features"]}
    [lean] = open_session(str(tmp_path / "lean.onnx"), load_spec, CPU).run(None, inputs)
    [plain] = open_session(load_spec.path, load_spec, CPU).run(["last_hidden_state"], inputs)
    np.testing.assert_allclose(lean, plain, atol=1e-3 * np.abs(plain).max())


def test_a_lean_encoder_that_differs_is_refused(load_spec, tmp_path):
    wrong = replace(load_spec, speech_model=replace(load_spec.speech_model, encoder_heads=3))
    with pytest.raises(FailedTrial, match="its answers differ"):
        write_lean_encoder(wrong, CPU, tmp_path / "lean.onnx")


def test_a_wrong_file_is_named(load_spec, tmp_path):
    other = str(graphs.save(graphs.scale(2), tmp_path / "decoder.onnx"))
    with pytest.raises(LoadError, match="must have the outputs logits and present"):
        whisper.load(
            replace(load_spec, companions=load_spec.companions | {"decoder": other}), None, CPU
        )


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (3, 6), (6, 3), (5, 5)])
def test_time_warping_finds_the_cheapest_of_all_paths(shape):
    costs = np.random.default_rng(shape).normal(size=shape)

    def paths(row, column):
        if (row, column) == (0, 0):
            return [[(0, 0)]]
        before = [(row - 1, column), (row, column - 1), (row - 1, column - 1)]
        return [[*path, (row, column)] for at in before if min(at) >= 0 for path in paths(*at)]

    best = min(paths(shape[0] - 1, shape[1] - 1), key=lambda path: sum(costs[at] for at in path))
    firsts = [min(column for at, column in best if at == row) for row in range(shape[0])]
    assert first_columns(costs).tolist() == firsts


@pytest.mark.gpu
def test_a_gpu_gives_the_references_words(load_spec):
    runner, _, _ = whisper.load(replace(load_spec, tf32=False), None, Device("cuda", 1))
    outputs = run(runner, [feed(samples_of(name)) for name in REFERENCES["plain"]], ["tokens"])
    assert texts(load_spec, outputs) == list(REFERENCES["plain"].values())
