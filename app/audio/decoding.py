"""Turns an uploaded recording into mono samples at the model's rate.

FFmpeg sees the upload's bytes and nothing else: it may open no file and no URL.
"""

import contextlib
import io
from collections.abc import Iterator
from itertools import groupby
from threading import Event

import av
import numpy as np
from av.container import InputContainer

from ortserve.app.audio.clock import Clock
from ortserve.app.audio.cycles import collect_if_due
from ortserve.app.errors import Expired, Invalid, TooLarge
from ortserve.workers.ipc.tensors import Array

MAX_SECONDS = 4 * 3600
FORMATS = "WAV, MP3, FLAC, Ogg, Opus, M4A, MP4, AAC, WebM, AIFF, CAF, AU, AMR, WMA or MPEG"

_CONFINED = {
    # Self-contained formats only: playlists and concat scripts name other files.
    "format_whitelist": "wav,w64,mp3,flac,ogg,mov,aac,matroska,aiff,caf,au,amr,asf,mpeg,mpegts,avi",
    "protocol_whitelist": "none",
}
# Healthy files hold a few undecodable packets: a tag, or the seam between two joined files.
_MAX_BAD_PACKETS = 4
# Beyond these lies no speech, and resampling a tiny file could take gigabytes.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 1_536_000


def measure(upload: bytes) -> float:
    """Adds up the packets' seconds without decoding them. A header's may be a guess, or absent."""
    with _opened(upload) as container:
        stream = container.streams.audio[0]
        tick, ticks = float(stream.time_base or 0), 0
        for packet in container.demux(stream):
            ticks += packet.duration or 0
            # Codecs pad the last packet, and the exact length is checked while decoding.
            _check_duration(ticks * tick - 1)
    return ticks * tick


def samples(
    upload: bytes, rate: int, ended: Event | None = None, clock: Clock | None = None
) -> Iterator[Array]:
    """The first audio track as float32 samples, a second at a time, its channels averaged.

    A small file can take a minute, so decoding stops once its request has `ended`.
    The `clock` knows the times of all samples that have been given.
    """
    count = 0
    with _opened(upload) as container:
        frames = _timed(_frames(container, ended), _origin(container), clock or Clock())
        for frame in _resampled(frames, rate):
            count += frame.samples
            _check_duration(count / rate)
            piece = frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)
            if not np.isfinite(piece).all():
                raise Invalid("'file' holds samples that are NaN or infinite")
            yield piece


@contextlib.contextmanager
def _opened(upload: bytes) -> Iterator[InputContainer]:
    if not upload:
        raise Invalid("'file' is empty")
    try:
        # A container is part of a reference cycle. Once closed, its file lets go of the upload.
        with (
            io.BytesIO(upload) as file,
            av.open(file, "r", container_options=_CONFINED, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise Invalid("'file' has no audio track")
            yield container
    except (av.FFmpegError, OSError, ValueError):
        raise Invalid(f"'file' is damaged, or is not a recording in {FORMATS} format") from None


def _check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise TooLarge(f"'file' lasts over {MAX_SECONDS // 3600} hours: send it in parts")


def _frames(container: InputContainer, ended: Event | None) -> Iterator[av.AudioFrame]:
    bad_packets = 0
    heard = False
    for packet in container.demux(container.streams.audio[0]):
        if ended and ended.is_set():
            raise Expired("the request has already ended")
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise
            continue
        heard = heard or bool(frames)
        yield from frames
    if bad_packets and not heard:
        raise ValueError("no packet could be decoded")


def _origin(container: InputContainer) -> float:
    """The timestamp at which a player starts. Broadcasts and live streams begin at any."""
    starts_at_zero = container.format.name.startswith(("matroska", "mov"))
    return 0.0 if starts_at_zero else (container.start_time or 0) / av.time_base


def _timed(frames: Iterator[av.AudioFrame], origin: float, clock: Clock) -> Iterator[av.AudioFrame]:
    for frame in frames:
        stamp = None if frame.time is None else frame.time - origin
        clock.advance(stamp, frame.samples / max(frame.rate, 1))
        yield frame


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    # A resampler takes one kind of frame, and a stream may change kind midway.
    kinds = groupby(frames, lambda frame: (frame.rate, frame.format.name, frame.layout.name))
    for (source_rate, _, _), alike in kinds:
        if not _LOWEST_RATE <= source_rate <= _HIGHEST_RATE:
            raise Invalid(
                f"'file' has a sample rate of {source_rate} Hz; "
                f"it must be from {_LOWEST_RATE} to {_HIGHEST_RATE}"
            )
        collect_if_due()
        resampler = av.AudioResampler(format="flt", rate=rate, frame_size=rate)
        for frame in alike:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
