"""A worker's side of generation, on a CPU and on the GPU's path."""

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace

from ortserve.app.catalogue.reading import read_folder
from ortserve.workers.faults import LoadError
from ortserve.workers.forms import table
from ortserve.workers.forms.rewrites import int8
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.forms.table import Form
from ortserve.workers.ipc.sequence import CACHED, COUNT, Sampling, SequenceTensors, new_tensors
from ortserve.workers.process.loading import load
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.generation.encoder import Encoder
from ortserve.workers.runners.generation.sampler_graph import SamplingRule
from tests.generation import REFERENCES, unpack


@pytest.fixture(params=["cpu", "host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("ORTSERVE_REHEARSE_GPU", str(int(request.param == "host")))
    if request.param == "cuda":
        gpu.prepare()
    return Device("cuda" if request.param == "cuda" else "cpu", 1)


def spec_of(folder, manifest="task: generation\nmax_rows: 3\nmax_length: 256\ntf32: false\n"):
    (folder / "model.yaml").write_text(manifest)
    return read_folder("m", folder, "fp32")[0].load_spec


def sequence(load_spec, prompt, limit=40):
    model = load_spec.language_model
    source, opening = (prompt, model.opening) if model.source_width else ([], prompt)
    return SequenceTensors(**new_tensors(np.array(opening), np.array(source, np.int64), limit))


def written(tensors):
    return tensors.tokens[: int(tensors.state[COUNT])].tolist()


def in_company(generator, sequences, sampling, rng):
    """They join at random times, and now and then one loses its row and waits again."""
    waiting = list(enumerate(sequences))
    while waiting or generator.sequences:
        if waiting and len(generator.sequences) < 3 and rng.random() < 0.3:
            generator.open(*waiting.pop(0), sampling)
        generator.advance(0)
        staying = {key: each for key, each in generator.sequences.items() if not each.finished}
        if staying and rng.random() < 0.05:
            key = rng.choice(list(staying))
            waiting.append((key, staying.pop(key).tensors))
        generator.release_all_but(staying)
    return list(map(written, sequences))


@pytest.mark.parametrize("name", REFERENCES)
def test_text_is_the_same_however_sequences_join_leave_and_resume(tmp_path, device, name):
    load_spec, rng = spec_of(unpack(name, tmp_path)), np.random.default_rng(0)
    runner, _, _ = load(load_spec, None, device)
    prompts = [case["prompt_tokens"] for case in REFERENCES[name]]

    def texts(prompts, sampling):
        return in_company(
            runner.generator, [sequence(load_spec, p) for p in prompts], sampling, rng
        )

    assert texts(prompts * 2, Sampling()) == [case["tokens"] for case in REFERENCES[name]] * 2
    seeded = Sampling(temperature=1.5, top_p=0.7, seed=5)
    alone = [texts([prompt], seeded)[0] for prompt in prompts]
    assert texts(prompts, seeded) == alone != texts(prompts, replace(seeded, seed=6))
    runner.close()


@pytest.mark.parametrize(
    ("name", "precision", "mixing"),
    [("t5", "fp32", False), ("t5", "int8", False), ("bart", "fp32", False), ("t5", "fp32", True)],
)
def test_sources_share_the_encoders_run_on_proof_and_are_answered_as_alone(
    tmp_path, monkeypatch, name, precision, mixing
):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(int8, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(table, "LEAST_SPEEDUP", 1e-9)
    monkeypatch.setattr(table, "MOST_DIVERGENCE", 9)
    folder = unpack(name, tmp_path)
    if mixing:
        model, node = onnx.load(folder / "encoder_model.onnx"), Builder("mixing")
        output, model.graph.node[-1].output[0] = model.graph.output[0].name, "own"
        node("Add", "own", node("CumSum", "own", 0), into=output)
        model.graph.node.extend(node.take())
        onnx.save(model, folder / "encoder_model.onnx")
    load_spec = replace(spec_of(folder), precision=precision)
    runner, traits, _ = load(load_spec, None, Device("cpu", 1))
    assert Form.named(traits.generation.form).precision == precision
    generator, rows, encode = runner.generator, [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda e, *s: rows.append(len(s)) or encode(e, *s))

    def first_logits(*prompts):
        generator.release_all_but(())
        sequences = [sequence(load_spec, prompt) for prompt in prompts]
        generator.open_all([(key, each, Sampling()) for key, each in enumerate(sequences)])
        generator.advance(0)
        return generator.decoder.logits(len(prompts))

    prompts = range(3, 12), range(20, 27), range(40, 49)
    together = first_logits(*prompts)
    assert rows == ([1, 1, 1] if mixing else [2, 1])
    alone = np.concatenate([first_logits(prompt) for prompt in prompts])
    np.testing.assert_allclose(together, alone, atol=1e-4)
    assert np.abs(alone[0] - alone[2]).max() > 1e-2
    runner.close()


def test_a_prefill_gives_the_first_token_and_starves_no_running_sequence(tmp_path, monkeypatch):
    load_spec, case = spec_of(unpack("llama", tmp_path)), REFERENCES["llama"][1]
    runner, _, _ = load(load_spec, None, Device("cpu", 1))
    generator, running = runner.generator, sequence(load_spec, case["prompt_tokens"])
    generator.open(0, running, Sampling())
    with monkeypatch.context() as patched:
        patched.setattr(generator.decoder, "step", None)
        generator.advance(0)
    for key in range(1, 6):
        assert written(running) == case["tokens"][:key]
        generator.open(key, brief := sequence(load_spec, case["prompt_tokens"], 1), Sampling())
        generator.advance(0)
        assert written(brief) == case["tokens"][:1]
        generator.release_all_but([0])
    runner.close()


@pytest.mark.parametrize("by_moving", [False, True])
def test_a_row_that_held_nan_spoils_no_later_sequence(tmp_path, device, by_moving):
    runner, traits, _ = load(spec_of(unpack("t5", tmp_path)), None, device)
    decoder, ids = runner.generator.decoder, np.arange(3, 23)
    long, short = (runner.generator.encode(ids[:length]) for length in (20, 4))
    spoiled = onnxruntime.OrtValue.ortvalue_from_numpy(long.numpy() * np.nan, device.kind)

    def logits_after(earlier):
        """A long neighbour makes the step read far past the end of the row."""
        decoder.resize(traits.generation.rows)
        for row, source in enumerate((long, earlier)):
            decoder.open(row, source)
            decoder.feed(row, ids.tolist(), 0)
        decoder.open(1 + by_moving, short)
        if by_moving:
            decoder.move(2, 1)
        decoder.step([5, 5], [len(ids), 0], [SamplingRule()] * 2, None)
        return decoder.logits(2)

    expected = logits_after(long)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(logits_after(spoiled), expected)
    runner.close()


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_fp16_halves_the_cache_and_agrees(tmp_path, monkeypatch, device, name):
    monkeypatch.setattr(table, "LEAST_SPEEDUP", 1e-9)
    load_spec = replace(spec_of(unpack(name, tmp_path)), precision="fp16")
    runner, traits, _ = load(load_spec, None, device)
    assert traits.generation.form == ("fp16" if gpu.binds(device) else "plain"), traits.report
    assert runner.generator.decoder.layout.half == gpu.binds(device)
    case = REFERENCES[name][1]
    tensors = sequence(load_spec, case["prompt_tokens"], limit=3)
    found = in_company(runner.generator, [tensors], Sampling(), np.random.default_rng(0))
    assert found == [case["tokens"][:3]]
    runner.close()


def test_a_decoder_that_cannot_be_stepped_serves_its_tensors_unless_the_task_is_stated(tmp_path):
    folder = unpack("gpt2", tmp_path)
    model = onnx.load(folder / "model.onnx")
    # No cache can give attention over the queries in place of the keys.
    next(n for n in model.graph.node if n.op_type == "Softmax").attribute[0].i = 1
    onnx.save(model, folder / "model.onnx")
    _, traits, _ = load(spec_of(folder, ""), None, Device("cpu", 1))
    assert traits.generation is None and "differ from the export's" in traits.report[-1].reason
    with pytest.raises(LoadError, match="differ from the export's"):
        load(spec_of(folder, "task: generation\n"), None, Device("cpu", 1))


def test_text_is_the_same_with_the_prefix_cache_as_without_while_it_evicts(tmp_path, device):
    load_spec, rng = spec_of(unpack("llama", tmp_path)), np.random.default_rng(0)
    runner, _, _ = load(load_spec, None, device)
    stems = rng.integers(2, 258, (3, 100)).tolist()
    prompts = [
        stems[stem][: rng.integers(40, 100)] + rng.integers(2, 258, rng.integers(9)).tolist()
        for stem in np.repeat(rng.integers(3, size=12), 3)
    ]

    def run(tenant):
        sequences = [sequence(load_spec, prompt, limit=8) for prompt in prompts]
        # Penalties and a seed, since those too must go on from a cached prompt.
        sampling = Sampling(0.8, 0.9, 1, top_k=20, repetition_penalty=1.3, tenant=tenant)
        texts = in_company(runner.generator, sequences, sampling, rng)
        return texts, [int(each.state[CACHED]) for each in sequences]

    (expected, none), (texts, cached) = run(None), run(b"one")
    assert texts == expected and not any(none)
    # Three misses would be those of the stems' first uses.
    assert 3 < cached.count(0) < len(prompts) // 2
    prompts = prompts[-1:]
    run(b"one")
    assert (run(b"one")[1], run(b"other")[1]) == ([len(prompts[0]) - 1], [0])
    runner.close()
