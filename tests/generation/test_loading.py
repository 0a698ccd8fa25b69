"""Which way a decoder is opened, and what it may take."""

import ctypes
import json

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import helper, numpy_helper

from ortserve.app.catalogue import Catalogue
from ortserve.workers import dropped
from ortserve.workers.faults import LoadError
from ortserve.workers.forms import agreement, table
from ortserve.workers.forms.rewrites import graphs, int8, rounding
from ortserve.workers.ipc.sequence import Sampling
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.generation import checks
from ortserve.workers.runners.generation.attention import STARTS
from ortserve.workers.runners.generation.buffers import Buffers
from ortserve.workers.runners.generation.text import open_generator
from ortserve.workers.runners.gpu.buckets import NO_GRAPH
from tests.generation import REFERENCES, unpack
from tests.generation.test_generator import in_company, sequence, spec_of, written
from tests.host_gpu.api import HostApi
from tests.host_gpu.faults import SPOILERS, spoiling

CPU = Device("cpu", 1)
BY_GRAPHS, ON_THE_GPU = "fp32 decoding by CUDA graphs", "fp32 decoding on the GPU"


@pytest.fixture
def host_gpu(monkeypatch):
    monkeypatch.setenv("ORTSERVE_REHEARSE_GPU", "1")
    monkeypatch.setattr(dropped, "untold", {})


def paths_dropped_for_right_texts(name, folder, known=None):
    load_spec = spec_of(folder)
    generator, _, _ = open_generator(load_spec, known, CPU)
    sequences = [sequence(load_spec, case["prompt_tokens"], 12) for case in REFERENCES[name]]
    texts = in_company(generator, sequences, Sampling(), np.random.default_rng(0))
    generator.close()
    assert texts == [case["tokens"][:12] for case in REFERENCES[name]]
    return [line.answer for line in dropped.untold.get("m", [])]


@pytest.mark.parametrize("fault", SPOILERS)
def test_graphs_that_spoil_one_bucket_are_dropped(tmp_path, monkeypatch, host_gpu, fault):
    def when(graph, binding, rows):
        return graph != NO_GRAPH and rows == 2 and len(binding.get_outputs()) > 2

    monkeypatch.setattr(HostApi, "launch", spoiling(SPOILERS[fault], when))
    assert paths_dropped_for_right_texts("llama", unpack("llama", tmp_path)) == [BY_GRAPHS]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_gpu_that_is_wrong_at_late_positions_gives_way_to_the_cpu(
    tmp_path, monkeypatch, host_gpu, name
):
    folder, upload = unpack(name, tmp_path), Buffers.upload
    generator, known, _ = open_generator(spec_of(folder), None, CPU)
    generator.close()
    assert not dropped.untold

    def rounded(buffers):
        if isinstance(buffers._memory, HostApi):
            starts = buffers.host[STARTS]
            starts[starts > 128] &= ~3
        upload(buffers)

    monkeypatch.setattr(Buffers, "upload", rounded)
    # A later worker has a card of its own, so it checks again.
    assert paths_dropped_for_right_texts(name, folder, known) == [BY_GRAPHS, ON_THE_GPU]


def test_a_load_that_fails_gives_its_device_memory_back(tmp_path, monkeypatch, host_gpu):
    def fail(*_):
        raise RuntimeError("CUDA failure 2: out of memory")

    monkeypatch.setattr(checks, "hold_to_reference", fail)
    api = gpu.card_of(CPU).api
    before = set(api.allocations)
    with pytest.raises(LoadError, match="out of memory"):
        open_generator(spec_of(unpack("llama", tmp_path)), None, CPU)
    assert set(api.allocations) == before


@pytest.mark.parametrize("limit", ["memory", "model_memory"])
def test_the_kv_cache_stays_within_the_workers_memory(tmp_path, limit):
    load_spec = spec_of(unpack("llama", tmp_path), "max_length: 2048\n")
    generator, traits, _ = open_generator(load_spec, None, Device("cpu", 1, **{limit: 8 << 20}))
    generator.close()
    # Two layers of keys and values, each with two heads of eight floats.
    row = 2048 * 2 * 2 * 2 * 8 * 4
    assert 2 * row <= traits.rows * row <= traits.cache_bytes <= 4 << 20


@pytest.mark.parametrize("name", ["llama", "bart"])
@pytest.mark.parametrize(("allowed", "form"), [(1.0, "int8"), (0.0, "plain")])
def test_int8_serves_only_if_next_tokens_stay_near(tmp_path, monkeypatch, name, allowed, form):
    monkeypatch.setattr(int8, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(table, "LEAST_SPEEDUP", 1e-9)
    monkeypatch.setattr(table, "MOST_DIVERGENCE", allowed)
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    load_spec = replace(spec_of(unpack(name, tmp_path)), precision="int8")
    generator, traits, report = open_generator(load_spec, None, CPU)
    decoder, case = generator.decoder, REFERENCES[name][1]
    assert traits.form == form and "nats a token" in report[0].reason
    for session in (decoder.session, *([decoder.encoder.session] if decoder.encoder else [])):
        parts = session.get_provider_graph_assignment_info()
        operators = {node.op_type for part in parts for node in part.get_nodes()}
        assert ("MatMulIntegerToFloat" in operators) == (form == "int8")
    plain = open_generator(replace(load_spec, precision="fp32"), None, CPU)[0]
    logits = []
    for each in (generator, plain):
        tensors = sequence(load_spec, case["prompt_tokens"], 1)
        in_company(each, [tensors], Sampling(), np.random.default_rng(0))
        logits.append({"logits": each.decoder.logits(1)})
    error = agreement.logit_error(*logits)
    assert 0 < error < 0.2 if form == "int8" else error == 0


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_int8_is_made_and_judged_on_the_operators_samples(tmp_path, monkeypatch, name):
    monkeypatch.setattr(int8, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(table, "LEAST_SPEEDUP", 1e-9)
    monkeypatch.setattr(table, "MOST_DIVERGENCE", 1.0)
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    folder, files = unpack(name, tmp_path), set()
    for count in (2, 3):
        (folder / "own.csv").write_text("id,text\n0,a\n" + "1,Hello there\n" * (count - 1))
        load_spec = spec_of(folder, "max_length: 256\nprecision: int8\nsamples: own.csv")
        generator, _, report = open_generator(load_spec, None, CPU)
        assert f"of {count} samples, int8: " in report[0].reason
        files.add(generator.decoder.session._model_path)
    assert len(files) == 2


def test_a_file_whose_every_product_is_matmulnbits_generates(tmp_path):
    folder = unpack("llama", tmp_path)
    model = onnx.load(folder / "model.onnx")
    constants = graphs.constants(model.graph)
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in constants:
            weights, name = numpy_helper.to_array(constants[node.input[1]]), node.output[0]
            values, scales = rounding.by_block(weights.T, 16)
            stored = {f"{name}.q": values.view(np.uint8) ^ 128, f"{name}.s": scales.ravel()}
            model.graph.initializer.extend(map(numpy_helper.from_array, stored.values(), stored))
            sizes = dict(zip("KN", weights.shape, strict=True), bits=8, block_size=16)
            inputs = [node.input[0], *stored]
            node.CopyFrom(
                helper.make_node("MatMulNBits", inputs, [name], domain=graphs.CONTRIB, **sizes)
            )
    graphs.import_contrib(model)
    onnx.save(model, folder / "model.onnx")
    load_spec, case = spec_of(folder), REFERENCES["llama"][1]
    generator, _, _ = open_generator(load_spec, None, CPU)
    tensors = sequence(load_spec, case["prompt_tokens"], 3)
    assert in_company(generator, [tensors], Sampling(), np.random.default_rng(0)) == [
        case["tokens"][:3]
    ]


def test_a_catalogue_knows_before_any_load_whether_it_has_a_language_model(tmp_path):
    folder = unpack("t5", tmp_path)
    assert Catalogue([str(tmp_path)]).has_language_models()
    (folder / "model.yaml").write_text("task: tensors\n")
    assert not Catalogue([str(folder)]).has_language_models()


@pytest.mark.parametrize("tenant", [None, b"one"])
def test_sequences_that_outgrow_the_kv_cache_wait_and_write_the_same(tmp_path, tenant):
    load_spec, cases = spec_of(unpack("llama", tmp_path)), REFERENCES["llama"]
    model = replace(load_spec.language_model, usual_context=80)
    generator, traits, _ = open_generator(replace(load_spec, language_model=model), None, CPU)
    assert traits.context == 3 * 80
    # The longest ends with over 200 tokens, so that it has to be alone by then.
    chosen = [cases[1], cases[2], cases[3]]
    sequences = [sequence(load_spec, case["prompt_tokens"]) for case in chosen]
    for key, tensors in enumerate(sequences):
        generator.open(key, tensors, Sampling(tenant=tenant))
    waited = False
    while generator.sequences:
        generator.advance(0)
        held = [each.position for each in generator.sequences.values()]
        assert sum(held) <= 240
        waited |= 0 in held
        generator.release_all_but(
            [k for k, each in generator.sequences.items() if not each.finished]
        )
    assert waited and list(map(written, sequences)) == [case["tokens"] for case in chosen]


def test_a_long_sequences_memory_is_given_back_when_another_needs_it(tmp_path):
    load_spec = spec_of(unpack("llama", tmp_path), "max_rows: 2\nmax_length: 2048\n")
    model = replace(load_spec.language_model, usual_context=1024)
    decoder = open_generator(replace(load_spec, language_model=model), None, CPU)[0].decoder

    def resident():
        """Of one head in the second row: the keys that are still there."""
        keys = decoder._buffers._tensors["cache.0.keys"]
        memory = (ctypes.c_float * (2048 * 8)).from_address(keys.address + keys.row_bytes)
        return int(np.ctypeslib.as_array(memory).reshape(2048, 8).any(axis=1).sum())

    decoder.make_room([1, 1536])
    for start in range(0, 1536, 128):
        decoder.feed(1, [5] * 128, start)
    decoder.make_room([500])
    assert resident() == 1536
    decoder.make_room([600])
    assert resident() == 0


def test_a_cpu_serves_the_models_own_context_as_far_as_the_kv_cache_reaches(tmp_path):
    folder = unpack("llama", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40_000}))
    for rows, context in ((16, 40_000), (2, 2 * 4096)):
        generator, traits, _ = open_generator(spec_of(folder, f"max_rows: {rows}\n"), None, CPU)
        generator.close()
        assert traits.context == context
