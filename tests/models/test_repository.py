import json
import re

import pytest
from google.protobuf import text_format

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import QueuePolicy
from tests.graphs import scale
from tests.models.layouts import SCALE_TENSORS, entries, entry, triton_model, write


def configured(tmp_path, config):
    return entry(triton_model(tmp_path / "net", config))


@pytest.mark.parametrize(
    ("policy", "served", "left"),
    [
        ("", ["10"], ["0", "2", "9"]),
        ("version_policy { latest { num_versions: 2 } }", ["9", "10"], ["0", "2"]),
        ("version_policy: { all: {} }", ["0", "2", "9", "10"], []),
        ("version_policy { specific { versions: [9, 0, 7] } }", ["0", "9"], ["2", "10"]),
    ],
)
def test_the_policy_selects_versions_by_number(tmp_path, policy, served, left):
    folder = triton_model(tmp_path / "net", policy, versions=(0, 2, 9, 10))
    write(folder, {"011/model.onnx": scale(1), "v12/model.onnx": scale(1)})
    catalogue = Catalogue([str(tmp_path)], "fp32")
    assert catalogue.versions("net") == sorted([*served, *left], key=int)
    found = catalogue.read("net")
    assert [(e.version, e.load_spec.path) for e in found] == [
        (version, str(folder / version / "model.onnx")) for version in served
    ]
    warnings = " ".join(warning for e in found for warning in e.warnings)
    assert warnings.count("'011'") == warnings.count("'v12'") == 1
    assert ("version 7, which does not exist" in warnings) == ("7" in policy)


@pytest.mark.parametrize(
    ("config", "file"),
    [("", "1/model.onnx/model.onnx"), ('default_model_filename: "w.onnx"', "1/w.onnx")],
)
def test_the_model_file_may_be_named_or_be_a_directory(tmp_path, config, file):
    write(tmp_path / "net", {file: scale(1), "config.pbtxt": config})
    assert entry(tmp_path).load_spec.path == str(tmp_path / "net" / file)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"v1/model.onnx": scale(1)}, "has no version"),
        ({"config.pbtxt": "", "model.onnx": scale(1)}, "belongs in 1/model.onnx"),
        ({"1/model.plan": b""}, "has no model.onnx; it holds model.plan"),
        ({"1/model.onnx": scale(1), "2/net.onnx": scale(1)}, "2 has no model.onnx; it holds net"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, files, message):
    write(tmp_path / "net", files)
    with pytest.raises(UserError, match=message):
        entries(tmp_path)


@pytest.mark.parametrize(
    ("config", "asks", "independent", "max_rows"),
    [
        (SCALE_TENSORS + "max_batch_size: 8 dynamic_batching {}", True, None, 8),
        (SCALE_TENSORS + "max_batch_size: 8", False, False, 8),
        (SCALE_TENSORS + "max_batch_size: 0 dynamic_batching {}", False, False, None),
        ("max_batch_size: 8 dynamic_batching {}", True, None, 8),
        ("max_batch_size: 8", False, None, 8),
        ("dynamic_batching {}", False, None, None),
        (None, False, None, None),
    ],
)
def test_the_batching_block_may_forbid_merging_but_only_asks_for_it(
    tmp_path, config, asks, independent, max_rows
):
    load_spec = configured(tmp_path, config).load_spec
    declared = load_spec.declared
    assert load_spec.asks_to_merge == asks
    assert (declared.independent_rows, declared.max_rows) == (independent, max_rows)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("max_queue_size: 0", {}),
        ("max_queue_size: 5", {"max_requests": 5}),
        (
            "default_timeout_microseconds: 250000",
            {"timeout": 0.25, "allow_timeout_override": False},
        ),
        ("default_timeout_microseconds: 250000 allow_timeout_override: true", {"timeout": 0.25}),
        ("default_timeout_microseconds: 250000 timeout_action: DELAY", {}),
    ],
)
def test_the_queue_policy(tmp_path, policy, expected):
    block = f"max_queue_delay_microseconds: 2000 default_queue_policy {{ {policy} }}"
    found = configured(tmp_path, f"dynamic_batching {{ {block} }}")
    assert found.queue == QueuePolicy(delay=0.002, **expected)


@pytest.mark.parametrize(
    ("groups", "devices"),
    [
        ("{ kind: KIND_CPU }", ("cpu",)),
        ("{ kind: KIND_GPU }", ("cuda",)),
        ("{ kind: KIND_GPU gpus: [0, 2] }, { kind: KIND_CPU }", ("cuda:0", "cuda:2", "cpu")),
        ("{ gpus: 1 }", ("cuda:1", "cpu")),
        ("{ kind: KIND_CPU }, { count: 2 }", ()),
    ],
)
def test_instance_groups_name_devices(tmp_path, groups, devices):
    assert configured(tmp_path, f"instance_group [ {groups} ]").devices == devices


@pytest.mark.parametrize(
    ("level", "name"), [(0, "all"), (-1, "basic"), (1, "extended"), (2, "none")]
)
def test_onnx_runtime_settings(tmp_path, level, name):
    config = f"""optimization {{ graph {{ level: {level} }} }}
        parameters {{ key: "intra_op_thread_count" value: {{ string_value: "2" }} }}
        parameters {{ key: "enable_mem_arena" value: {{ string_value: "False" }} }}"""
    found = configured(tmp_path, config)
    assert (found.load_spec.graph_level, found.warnings) == (name, ())
    assert found.load_spec.parameters == {"intra_op_thread_count": "2", "enable_mem_arena": "0"}


IGNORED = {
    "preferred_batch_size": "dynamic_batching { preferred_batch_size: [4, 8] }",
    "preserve_ordering": "dynamic_batching { preserve_ordering: true }",
    "priority_queue_policy": "dynamic_batching { priority_queue_policy { key: 1 value {} } }",
    "timeout_action": "dynamic_batching { default_queue_policy { timeout_action: DELAY } }",
    "model_warmup": 'model_warmup { inputs { key: "x" value { dims: 4 zero_data: true } } }',
    "response_cache": "response_cache { enable: true }",
    "optimization.cuda": "optimization { cuda { graphs: true graph_spec { batch_size: 1 } } }",
    "optimization.priority": "optimization { priority: PRIORITY_MAX }",
    "input_pinned_memory": "optimization { input_pinned_memory { enable: false } }",
    "execution_accelerators": """optimization { execution_accelerators {
        gpu_execution_accelerator: [{ name: "tensorrt" parameters { key: "a" value: "b" } }] } }""",
    "instance_group.count": "instance_group { count: 4 }",
    "rate_limiter": 'instance_group { rate_limiter { resources { name: "r" global: true } } }',
    "metric_tags": 'metric_tags { key: "team" value: "search" }',
    "cc_model_filenames": 'cc_model_filenames { key: "7.5" value: "other.onnx" }',
    "runtime": 'runtime: "libtriton_onnxruntime.so"',
    "'owner'": 'parameters { key: "owner" value { string_value: "me" } }',
}


@pytest.mark.parametrize("field", IGNORED)
def test_an_ignored_field_is_warned_about(tmp_path, field):
    found = configured(tmp_path, IGNORED[field])
    (warning,) = found.warnings
    assert field in warning
    assert found.load_spec.parameters == {}


def test_defaults_that_are_spelt_out_cause_no_complaint(tmp_path):
    config = """model_transaction_policy { decoupled: false } response_cache { enable: false }
        input { name: "x" allow_ragged_batch: false optional: false format: FORMAT_NHWC }
        instance_group { passive: false } batch_input: [] model_operations {}"""
    assert configured(tmp_path, config).warnings == ()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('platform: "tensorrt_plan"', "the platform is 'tensorrt_plan'"),
        ('backend: "pytorch"', "the backend is 'pytorch'"),
        (
            "ensemble_scheduling { step [ { model_version: -1 } ] }",
            'platform: "ensemble" go together',
        ),
        ("sequence_batching {}", "sequence_batching is not supported"),
        (
            "sequence_batching { control_input [{ control [{ fp32_false_true: [0, 1] }] }] }",
            "sequence_batching is not supported",
        ),
        ("model_transaction_policy { decoupled: True }", "decoupled is not supported"),
        ("batch_input [ { kind: BATCH_ELEMENT_COUNT } ]", "batch_input is not supported"),
        ('batch_output { target_name: "y" }', "batch_output is not supported"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch is not supported"),
        ('input { name: "x" is_shape_tensor: true }', "is_shape_tensor is not supported"),
        ('output { name: "y" is_non_linear_format_io: true }', "format_io is not supported"),
        ('model_operations { op_library_filename: "a.so" }', "filename is not supported"),
        ('model_repository_agents { agents { name: "checksum" } }', "agents is not supported"),
        ("instance_group [ {}, { passive: true } ]", "passive is not supported"),
        ('name: "other"', "the name 'other' is not the folder's, 'net'"),
        (
            "\nmax_batch: 8",
            "line 2: unknown field 'max_batch'; the nearest valid one is 'max_batch_",
        ),
        ("dynamic_batching { max_queue_delay: 1 }", "valid one is 'max_queue_delay_microseconds'"),
        ('input { name: "x" data_type: FP32 }', "no value named FP32"),
        ("max_batch_size: 1 max_batch_size: 2", 'multiple "max_batch_size"'),
        ("max_batch_size: -1", "may not be negative"),
        ("input [ {", "line 1"),
        ('input { name: "x" } input { name: "x" }', "the input 'x' is listed twice"),
        ("version_policy { all {} latest {} }", "another member of oneof"),
        ("version_policy { specific { versions: 5 } }", "selects none of 1"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", "cannot have gpus"),
        (
            'parameters { key: "execution_mode" value { string_value: "fast" } }',
            "0 or 1, not 'fast'",
        ),
        ('output { name: "y" label_filename: "gone.txt" }', "'gone.txt', which is not a file"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=r"net/config\.pbtxt.*" + re.escape(message)):
        configured(tmp_path, config)


CLEAN = 'name: "café"\nmax_batch_size: 8' + SCALE_TENSORS + "dynamic_batching { }\n"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# modèle\r" + CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " # déjà vu\n\n\t"),
        CLEAN.replace('"', "'").replace("input [", "input: [").replace(" dims", ", dims"),
        CLEAN.replace("[ ", "").replace(" ]", ""),
    ],
)
def test_the_way_it_was_saved_does_not_matter(tmp_path, saved):
    clean = entry(triton_model(tmp_path / "café", CLEAN))
    assert clean.triton["input"][0]["dims"] == [4]
    assert entry(triton_model(tmp_path / "café", saved)) == clean


def test_an_override_replaces_the_file(tmp_path):
    triton_model(tmp_path / "net", "max_batch_size: 8 instance_group { count: 2 }", (1, 2))
    catalogue = Catalogue([str(tmp_path)], "fp32")
    override = {"max_batch_size": 3, "version_policy": {"specific": {"versions": ["1"]}}}
    (found,) = catalogue.read("net", json.dumps(override))
    assert (found.version, found.load_spec.declared.max_rows, found.warnings) == ("1", 3, ())


@pytest.mark.parametrize("config", IGNORED.values())
def test_the_json_form_reads_back_as_the_same_config(tmp_path, config):
    triton_model(tmp_path / "net", config)
    catalogue = Catalogue([str(tmp_path)], "fp32")
    (found,) = catalogue.read("net")
    assert catalogue.read("net", json.dumps(found.triton)) == [found]


@pytest.mark.parametrize(
    "override",
    ["", "[]", "null", "{", "[" * 100_000, '{"max_batch": 1}', '{"input": 3}', '{"name": 1}'],
    ids=lambda text: text[:20],
)
def test_a_broken_override_is_refused(tmp_path, override):
    triton_model(tmp_path / "net")
    with pytest.raises(UserError, match="the config given for 'net'"):
        Catalogue([str(tmp_path)], "fp32").read("net", override)


@pytest.mark.parametrize("path", ["../../../outside.onnx", "../../outside.onnx", "{0}", "a\0b"])
@pytest.mark.parametrize("field", ["default_model_filename", "label_filename"])
def test_no_path_leaves_the_models_folder(tmp_path, field, path):
    write(tmp_path, {"outside.onnx": scale(9)})
    folder = triton_model(tmp_path / "repo/net")
    path = path.format(tmp_path / "outside.onnx")
    as_json, as_text = {field: path}, f'{field}: "{text_format.text_encoding.CEscape(path, True)}"'
    if field == "label_filename":
        as_json, as_text = {"output": [as_json | {"name": "y"}]}, f'output {{name: "y" {as_text}}}'
    catalogue = Catalogue([str(folder.parent)], "fp32")
    write(folder, {"config.pbtxt": as_text})
    for override in (json.dumps(as_json), None):
        with pytest.raises(UserError, match=f"{field} must name a file inside"):
            catalogue.read("net", override)
