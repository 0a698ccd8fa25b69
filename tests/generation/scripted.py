"""Tiny chat models that know tools, and whose saved `sequence_bias` makes them say set things."""

import json

import tokenizers

from tests.generation import unpack

CALLS = {
    "hermes": "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}",
    "llama3": "{% for c in m.tool_calls %}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    "{% endfor %}",
    "mistral": "{% if m.tool_calls %}[TOOL_CALLS]"
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    "{% if m.tool_call_id and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('An id has nine characters') }}{% endif %}",
}
WEATHER, SUNNY, ANSWER = "Weather in Zürich and Rome?", "It is sunny", "Sunny in both."
_ZURICH = '{"name": "weather", "arguments": {"city": "Zürich"}}'
_ROME = _ZURICH.replace("Zürich", "Rome")
SAID = {
    "hermes": "Let me see."
    + "\n".join(f"<tool_call>\n{c}\n</tool_call>" for c in (_ZURICH, _ROME)),
    "llama3": _ZURICH.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{_ZURICH}, {_ROME}]",
}


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def variant(root, name, source="llama", **saved):
    folder = unpack(source, root / "unpacked").rename(root / name)
    change(folder / "generation_config.json", **saved)
    return folder


def scripted(root, form):
    """It calls `weather` when asked WEATHER, and says ANSWER when a tool has said SUNNY."""
    folder = variant(root, form)
    (folder / "chat_template.jinja").write_text(
        "{% if tools is not none %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}" + CALLS[form] + ";{% endfor %}>"
    )
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (folder / file).write_text((folder / file).read_text().replace("<pad>", "[TOOL_CALLS]"))
    words, biases = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for cue, said in {WEATHER: SAID[form], SUNNY: ANSWER}.items():
        start, whole = (words.encode(f"{cue};>{text}").ids for text in ("", f"{said}<end>"))
        biases += [[whole[: end + 1], 1000.0] for end in range(len(start), len(whole))]
    change(folder / "generation_config.json", sequence_bias=biases)
    return folder
