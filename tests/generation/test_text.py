"""Tokens to text, and messages to a prompt."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.audio.transcript import Segment, srt, vtt
from ortserve.app.errors import Failed, Invalid
from ortserve.app.tasks.generation import template
from ortserve.app.tasks.generation.template import ChatTemplate
from ortserve.app.tasks.transcription.whisper import split_timed
from ortserve.app.text.detokenizer import Detokenizer
from ortserve.app.text.tokenizer import Tokenizer

TEXTS = st.text("ab é北😀", max_size=30)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    TEXTS, st.lists(TEXTS.filter(bool).map(lambda text: text[:3]), max_size=2), st.integers(1, 3)
)
def test_pieces_split_no_character_and_end_before_the_first_stop(text, stops, size):
    data = text.encode()
    words = [data[start : start + size] for start in range(0, len(data), size)]
    stream = Detokenizer(
        lambda ids: b"".join(words[i] for i in ids).decode(errors="replace"), [], stops
    )
    pieces, seen = [], ""
    for token in range(len(words)):
        pieces.append(stream.add(token))
        seen = data[: (token + 1) * size].decode(errors="ignore")
        assert stream.stopped == any(stop in seen for stop in stops)
        if stream.stopped:
            break
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
    assert "".join(pieces) + stream.rest() == text[:end]


@pytest.mark.parametrize("prompt", ["北京", "a😀é", "😀北", "é"])
def test_text_goes_on_from_a_prompt_whose_last_characters_are_in_bytes(prompt):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    parts = {"version": "1.0", "added_tokens": [], "decoder": {"type": "ByteFallback"}}
    tokenizer = Tokenizer(json.dumps(parts | {"model": model}), ())
    stream = Detokenizer(tokenizer.decode, list(prompt.encode()))
    assert "".join(map(stream.add, "\n南".encode())) + stream.rest() == "\n南"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10 ** 9 }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
        "{{ dict.update(messages[0], a=1) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_a_template_reaches_nothing_and_ends(source, monkeypatch):
    monkeypatch.setattr(template, "MOST_SECONDS", 0.1)
    with pytest.raises(Failed, match="chat template failed"):
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hi"}])


def test_a_template_has_what_transformers_gives_it():
    source = "{% generation %}{{ messages[0] | tojson }}{% endgeneration %}{{ eos_token }}"
    text = ChatTemplate(source, {"eos_token": "<e>"}).render([{"content": "<é> {{ 7 * 7 }}"}])
    assert text == '{"content": "<é> {{ 7 * 7 }}"}<e>'
    unset = "{{ tools is none }} {{ documents is none }} {{ dict(a=namespace(b=think).b) }}"
    assert ChatTemplate(unset, {}).render([], {"think": 1}) == "True True {'a': 1}"
    with pytest.raises(Invalid, match="must alternate"):
        ChatTemplate("{{ raise_exception('Roles must alternate') }}", {}).render([])


@pytest.mark.parametrize(
    ("tokens", "times", "covered"),
    [
        ([100, 1, 150, 160, 2, 200], [(0, 1), (1.2, 2)], 9),
        ([100, 1, 150, 160, 2], [(0, 1)], 1),
        ([100, 1, 150, 150], [(0, 1)], 1),
        ([110, 1, 2], [(0.2, 9)], 9),
        ([], [], 9),
    ],
)
def test_a_stretch_that_is_left_open_is_heard_again(tokens, times, covered):
    stretches, until = split_timed(tokens, 100, seconds=9)
    assert ([(start, end) for start, end, _ in stretches], until) == (times, covered)


def test_spoken_markup_stays_text_in_subtitles():
    scores = dict.fromkeys(("temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), 0)
    said = [
        Segment(seek=0, start=3599.9996, end=3661.5, text="<b>\n\na --> b", tokens=[], **scores)
    ]
    assert vtt(said) == "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\n&lt;b&gt; a --&gt; b\n\n"
    assert srt(said) == "1\n01:00:00,000 --> 01:01:01,500\n<\u2060b> a --\u2060> b\n\n"
