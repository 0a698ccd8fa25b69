"""Timed stretches of a transcript, and the formats that show them."""

import html
from collections.abc import Iterator

from msgspec import Struct

TIMESTAMP_SECONDS = 0.02


class Segment(Struct, kw_only=True):
    """With the fields of OpenAI's verbose_json."""

    id: int = 0
    # The start of its window, in hundredths of a second.
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def split_timed(
    tokens: list[int], first_timestamp: int, seconds: float
) -> tuple[list[tuple[float, float, list[int]]], float]:
    """Each stretch's start, end and tokens; and up to which time they cover the window.

    A stretch that is opened and never closed did not fit, and is to be heard again.
    """
    stretches: list[tuple[float, float, list[int]]] = []
    start, opened = 0.0, 0
    for place, token in enumerate(tokens):
        if token >= first_timestamp:
            time = (token - first_timestamp) * TIMESTAMP_SECONDS
            if place and tokens[place - 1] < first_timestamp:
                stretches.append((start, time, tokens[opened : place + 1]))
                opened = place + 1
            start = time
    if opened < len(tokens) and stretches:
        return stretches, stretches[-1][1]
    if opened < len(tokens):
        stretches.append((start, max(start, seconds), tokens))
    return stretches, seconds


def put_in_order(segments: list[Segment]) -> None:
    """The model may end a window's last stretch beyond the window."""
    for number, (segment, following) in enumerate(
        zip(segments, [*segments[1:], None], strict=False)
    ):
        segment.id = number
        if following:
            segment.start = min(segment.start, following.start)
            segment.end = min(segment.end, following.start)


def srt(segments: list[Segment]) -> str:
    # SubRip has no escapes. A word joiner keeps text from being read as a tag or as times.
    return "".join(
        f"{number}\n{times.replace('.', ',')}\n{_without_markup(text)}\n\n"
        for number, (times, text) in enumerate(_cues(segments), 1)
    )


def vtt(segments: list[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: list[Segment]) -> Iterator[tuple[str, str]]:
    for segment in segments:
        yield f"{_clock(segment.start)} --> {_clock(segment.end)}", " ".join(segment.text.split())


def _without_markup(text: str) -> str:
    joiner = "\N{WORD JOINER}"
    return (
        text.replace("<", f"<{joiner}").replace("{", f"{{{joiner}").replace("-->", f"--{joiner}>")
    )


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
