"""Timed stretches of a transcript, and the formats that show them."""

import html
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

from msgspec import Struct


class Word(Struct):
    # With the space before it.
    word: str
    start: float
    end: float


class Segment(Struct, kw_only=True, omit_defaults=True):
    """With the fields of OpenAI's verbose_json."""

    id: int = -1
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
    words: list[Word] = []


class Transcript(Struct):
    segments: list[Segment]
    language: str
    duration: float

    @classmethod
    def of(cls, segments: list[Segment], language: str, duration: float) -> Self:
        """Numbers the segments, and has each end by the time that the next starts."""
        for number, segment in enumerate(segments):
            segment.id = number
        for segment, following in pairwise(segments):
            segment.start = min(segment.start, following.start)
            segment.end = min(segment.end, following.start)
        return cls(segments, language, duration)

    @property
    def text(self) -> str:
        # Segments bring their own spaces, in the scripts that use them.
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]


def compression_ratio(text: str) -> float:
    """Text that compresses well repeats itself."""
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))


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
