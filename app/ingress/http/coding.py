"""gzip and deflate, in both directions."""

import zlib
from collections.abc import Iterator, Sequence

from ortserve.app.errors import Invalid, TooLarge, Unsupported
from ortserve.app.settings import MIB, size_text

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}


def check_coding(coding: bytes) -> None:
    if coding not in _WINDOW_BITS:
        came = coding[:40].decode("latin-1")
        raise Unsupported(f"Content-Encoding: expected gzip or deflate, got '{came}'")


def inflated_size(body: bytes | memoryview, coding: bytes, limit: int, whose: str) -> int:
    """Inflates without keeping anything, so that a bomb costs no memory."""
    size = 0
    for chunk in inflate(body, coding):
        size += len(chunk)
        if size > limit:
            raise TooLarge(f"the body decompresses to more than {whose}, {size_text(limit)}")
    return size


def inflate(body: bytes | memoryview, coding: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj(_WINDOW_BITS[coding])
    view, step = memoryview(body), 64 * 1024
    try:
        for start in range(0, len(view), step):
            rest: bytes | memoryview = view[start : start + step]
            while rest:
                if inflater.eof:  # A gzip stream may have several members.
                    inflater = zlib.decompressobj(_WINDOW_BITS[coding])
                yield inflater.decompress(rest, MIB // 4)
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise Invalid(f"the body is not valid {coding.decode()}: {error}") from None
    if not inflater.eof:
        raise Invalid(f"the body is not valid {coding.decode()}: it ends too early")


def chosen_coding(accepted: bytes) -> bytes | None:
    """Only a coding that is named alone is a wish; a list is an HTTP library's default."""
    coding = accepted.strip().lower()
    return coding if coding in (b"gzip", b"deflate") else None


def deflate(chunks: Sequence[bytes | memoryview], coding: bytes) -> list[bytes]:
    deflater = zlib.compressobj(1, wbits=_WINDOW_BITS[coding])
    return [*(deflater.compress(chunk) for chunk in chunks), deflater.flush()]
