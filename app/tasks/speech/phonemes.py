"""Cuts a text into sentences, and has espeak-ng spell their sounds.

espeak-ng is under the GPL, so it runs as a program of its own and is never linked.
"""

import re
import subprocess
import unicodedata

from ortserve.app.errors import Failed, UserError

_INSTALL = "install it, as with `apt-get install espeak-ng` or `brew install espeak-ng`"
_SECONDS = 30
# A full stop ends no sentence after an initial or a title such as Dr., or before a small letter.
_CLAUSE_END = re.compile(
    r"""(\b[A-Z][b-df-hj-np-tv-xz]{0,3}\.\s)
    | (?<![.!?…,;:]) ([.!?…,;:]+) ["'”’»)]* (?:\s+|$)
    | ([。！？，；：।؟،]) | (\n\s*\n)""",
    re.VERBOSE,
)
_MARKS = str.maketrans("…。！？，；：।؟،", "..!?,;:.?,")
# Control characters are commands to espeak-ng, and double brackets hold phonemes.
_AS_TEXT = dict.fromkeys((*range(32), *range(127, 160)), " ") | str.maketrans("[]", "()")
# An abbreviation of some 30 letters with dots overruns a buffer of espeak-ng, so it gets fewer.
_PIECE = re.compile(r"(?:(?:[^.]|\.\d)*+\.){20}|.+", re.DOTALL)
_OTHER_LANGUAGE = re.compile(r"\([a-z0-9-]+\)")

# Its words, and the mark that ends it.
Clause = tuple[str, str]


def sentences(text: str) -> list[list[Clause]]:
    found: list[list[Clause]] = [[]]
    start = 0
    for end in _CLAUSE_END.finditer(text):
        mark = (end[2] or end[3] or ".")[-1].translate(_MARKS)
        if end[1] or (end[2] == "." and text[end.end() : end.end() + 1].islower()):
            continue
        if words := text[start : end.start()].strip():
            found[-1].append((words, mark))
        found += [[]] * (mark in ".!?")
        start = end.end()
    found[-1] += [(words, "")] if (words := text[start:].strip()) else []
    return [sentence for sentence in found if sentence]


def spell(sentence: list[Clause], voice: str | None) -> str:
    """With its punctuation, which the program drops. With no voice, letters stand for sounds."""
    spelled = [
        sounds + mark
        for words, mark in sentence
        if (sounds := _sounds(words, voice) if voice else words.casefold())
    ]
    return unicodedata.normalize("NFD", " ".join(spelled))


def check(voice: str) -> None:
    """Raises UserError."""
    try:
        _sounds("a", voice)
    except Failed as error:
        raise UserError(str(error)) from None


def _sounds(words: str, voice: str) -> str:
    return " ".join(filter(None, (_espeak(piece, voice) for piece in _PIECE.findall(words))))


def _espeak(words: str, voice: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-b", "1", "--stdin", "-v", voice]
    text = words.translate(_AS_TEXT).encode(errors="ignore") + b"\n"
    try:
        done = subprocess.run(command, input=text, capture_output=True, timeout=_SECONDS)
    except FileNotFoundError:
        raise Failed(f"this voice needs the program espeak-ng: {_INSTALL}") from None
    except subprocess.TimeoutExpired:
        raise Failed(f"espeak-ng gave no answer in {_SECONDS} s") from None
    if done.returncode:
        raise Failed(f"espeak-ng failed with the voice {voice!r}, with status {done.returncode}")
    return " ".join(_OTHER_LANGUAGE.sub("", done.stdout.decode(errors="ignore")).split())
