"""The texts that a schema's grammar allows."""

import json

import pytest

from ortserve.app.errors import Invalid
from ortserve.app.tasks.generation.constraints import Calls, grammar_for
from ortserve.app.tasks.generation.settings import read_language_model
from ortserve.app.tasks.generation.tool_calls import PLAIN
from ortserve.workers.ipc.grammars import Grammars
from tests.generation import unpack


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    folder = unpack("llama", tmp_path_factory.mktemp("grammars"))
    model, *_ = read_language_model(folder, None, required=True)
    return Grammars((folder / "tokenizer.json").read_text(), model)


@pytest.mark.parametrize(
    ("form", "real", "unreal"),
    [
        ("date", ["0001-01-01", "2023-02-28", "2023-12-31"], ["0000-01-01", "2023-04-31"]),
        ("date", ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-02-30"]),
        ("time", ["23:59:59Z"], ["12:00:60Z"]),
        ("date-time", ["2024-02-29T23:59:59Z"], ["2023-02-29T00:00:00Z", "2024-01-01T12:00:60Z"]),
    ],
)
def test_only_dates_and_times_that_exist_can_be_written(grammars, form, real, unreal):
    value = {"anyOf": [{"type": "null"}, {"type": "string", "format": form}]}
    schema = {"properties": {"format": {"items": {"$ref": "#/$defs/a"}}}, "$defs": {"a": value}}

    def allows(text):
        matcher = grammars.matcher(grammar_for(grammars, schema))
        tokens = grammars.tokenizer.tokenize_str(json.dumps({"format": [text]}))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert list(filter(allows, [*real, *unreal])) == real


def test_one_key_does_not_find_the_grammar_that_another_has_compiled(grammars):
    before = grammars._checked.cache_info().misses
    for tenant in (b"one", b"other", b"one"):
        grammar_for(grammars, {"const": "a secret"}, tenant=tenant)
    assert grammars._checked.cache_info().misses == before + 2


def test_a_schema_that_could_give_no_answer_or_no_call_is_refused(grammars):
    with pytest.raises(Invalid, match="no text fits it"):
        grammar_for(grammars, {"$ref": "#"})
    with pytest.raises(Invalid, match='must be "object"'):
        grammar_for(grammars, None, Calls({"f": {"type": "string"}}, PLAIN, True, False))


@pytest.mark.parametrize(("kind", "most"), [("integer", 2**63 - 1), ("number", 1.7e308)])
def test_a_field_may_have_the_whole_range_of_its_type(grammars, kind, most):
    schema = {"items": {"type": kind, "minimum": -most, "maximum": most}}
    matcher = grammars.matcher(grammar_for(grammars, schema))
    assert matcher.consume_tokens(grammars.tokenizer.tokenize_str("[-1234567890123, 0, 42]"))
    assert matcher.is_accepting()
    with pytest.raises(Invalid, match="minimum"):
        grammar_for(grammars, {"type": kind, "minimum": most})
