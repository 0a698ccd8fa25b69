"""Turns tokens into text as they come, in pieces that a later token never takes back."""

from collections.abc import Callable, Sequence

_PARTIAL = "\N{REPLACEMENT CHARACTER}"
# One of these reaches back to the start of a character, which has four bytes at most.
_LENGTHS_KEPT = range(4, 8)


class Detokenizer:
    """A token may hold part of a character, and the one before it decides its leading space."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        before: Sequence[int] = (),
        stops: Sequence[str] = (),
    ) -> None:
        """The text goes on from the tokens `before`, and ends before the first of the `stops`."""
        self.stopped = False
        self._decode = decode
        self._stops = stops
        # With SentencePiece, part of a character spoils all the bytes that follow it.
        tails = [list(before[-length:]) for length in _LENGTHS_KEPT]
        self._tokens = next((t for t in tails if not decode(t).startswith(_PARTIAL)), tails[0])
        # How many of them have been turned into text, and that text.
        self._done = len(self._tokens)
        self._known = decode(self._tokens)
        # It may be the start of a stop.
        self._held = ""

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        if text.endswith(_PARTIAL) or len(text) <= len(self._known):
            # A stop may be whole though the character after it is not.
            pending = self._held + text[len(self._known) :].rstrip(_PARTIAL)
            return self._cut(pending) if any(stop in pending for stop in self._stops) else ""
        new = text[len(self._known) :]
        del self._tokens[: self._done]
        self._done, self._known = len(self._tokens), self._decode(self._tokens)
        return self._cut(self._held + new)

    def rest(self) -> str:
        """What was held back, now that no token follows."""
        return "" if self.stopped else self._held + self._decode(self._tokens)[len(self._known) :]

    def _cut(self, text: str) -> str:
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = start_of_unfinished(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def start_of_unfinished(text: str, words: Sequence[str]) -> int:
    """From where on the text could still become one of the words; else its length."""
    starts = range(len(text)) if words else ()
    return next((n for n in starts if any(w.startswith(text[n:]) for w in words)), len(text))
