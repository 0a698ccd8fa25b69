"""Reading calls of tools out of a text, however it is cut into pieces."""

import json

import pytest

from ortserve.app.tasks.generation.template import ChatTemplate
from ortserve.app.tasks.generation.tool_calls import PLAIN, CallReader

CALL = '{"name": "f", "arguments": {"a": "</tool_call> é"}}'
READ = ("f", {"a": "</tool_call> é"})


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Well\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "Well\n", [READ] * 2),
        (f"\n<tool_call>{CALL}</tool_call> Done", "Done", [READ]),
        (f"<|python_tag|>{CALL}; {CALL}".replace("arguments", "parameters"), "", [READ] * 2),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", [READ] * 2),
        (
            '[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{"b":1}',
            "",
            [("f", {}), ("g", {"b": 1})],
        ),
        (f" {CALL}", "", [READ]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", {"a": 1})]),
        # None of these is a call, and all of each stays text.
        ('{"name": "Zoë"}', None, []),
        (f"As in {CALL}", None, []),
        (f"<tool_call>{CALL[:-1]}", None, []),
        ('<tool_call>{"name": "f", "arguments": {"a": NaN}}', None, []),
        ('<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}', None, []),
        (" a <tool", None, []),
    ],
)
def test_calls_are_read_and_no_other_text_is_lost(text, content, calls, size):
    reader = CallReader(["f"], PLAIN, several=True)
    said = "".join(reader.add(text[start : start + size]) for start in range(0, len(text), size))
    rest, found = reader.finish()
    assert said + rest == (text if content is None else content)
    assert [(c.function.name, json.loads(c.function.arguments)) for c in found] == calls


def test_a_template_that_writes_calls_in_another_form_leaves_the_model_no_choice():
    source = (
        "{{ tools }}{% for m in messages %}{% for c in m.tool_calls %}"
        "<tool_call><function={{ c.function.name }}>{% endfor %}{% endfor %}"
    )
    assert "not supported" in ChatTemplate(source, {}).why_no_auto
