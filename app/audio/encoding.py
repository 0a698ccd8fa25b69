"""Turns samples into a file in one of OpenAI's audio formats, whole or piece by piece."""

import io
from typing import Literal, NamedTuple, TypeAlias

from ortserve.app.audio.cycles import collect_if_due
from ortserve.workers.ipc.tensors import Array

AudioFormat: TypeAlias = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

# OpenAI's. Its `pcm` has no header, so clients count on it.
_RATE = 24000
_BITS_PER_SECOND = 64000


class _Codec(NamedTuple):
    container: str
    name: str
    content_type: bytes


CODECS = {
    "mp3": _Codec("mp3", "libmp3lame", b"audio/mpeg"),
    "opus": _Codec("ogg", "libopus", b"audio/ogg"),
    "aac": _Codec("adts", "aac", b"audio/aac"),
    "flac": _Codec("flac", "flac", b"audio/flac"),
    "wav": _Codec("wav", "pcm_s16le", b"audio/wav"),
    "pcm": _Codec("s16le", "pcm_s16le", b"audio/pcm"),
}


class _Pipe(io.BytesIO):
    """FFmpeg does not go back to write the length into the header of this."""

    def seekable(self) -> bool:
        return False


class AudioWriter:
    def __init__(self, format: AudioFormat, rate: int, *, streams: bool) -> None:
        """`rate` is that of the samples. Unless it `streams`, all comes from `finish`."""
        import av

        collect_if_due()
        codec, self._rate, self._streams = CODECS[format], rate, streams
        self._file = _Pipe() if streams else io.BytesIO()
        options = {"flush_packets": "1", "page_duration": "100000", "fflags": "bitexact"}
        self._container = av.open(self._file, "w", codec.container, container_options=options)
        stream = self._container.add_stream(codec.name, _RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream, self._count = stream, 0
        stream.bit_rate = _BITS_PER_SECOND

    def add(self, samples: Array) -> bytes:
        import av

        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.rate, frame.pts = self._rate, self._count
        self._count += len(samples)
        self._container.mux(self._stream.encode(frame))
        return self._written() if self._streams else b""

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._written()

    def discard(self) -> None:
        """A container is part of a reference cycle, which must not keep a long file alive."""
        self._written()

    def _written(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
