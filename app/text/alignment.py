"""Finds where in a text each of its tokens lies, which release 1 of `tokenizers` does not tell.

The text and the tokens are both folded (case, accents and compatibility forms taken apart), which
undoes whatever a normaliser changed. Tokens are then matched in order, passing over only what a
normaliser may drop. A token that does not match is an error, never a guess.
"""

import codecs
import functools
import re
import string
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

Span = tuple[int, int]
Json = dict[str, Any]

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies spell the other bytes with the characters from 256 on.
_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# GPT-2's words, in a text whose letters, digits and spaces have all been made ASCII.
_BYTE_LEVEL_WORD = re.compile(
    r"'(?:[stmd]|re|ve|ll)| ?[A-Za-z]+| ?[0-9]+| ?[^\sA-Za-z0-9]+|\s+(?!\S)|\s+", re.ASCII
)
_IDEOGRAPHS = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


class Located(NamedTuple):
    ids: list[int]
    # In characters of the text.
    spans: list[Span]
    # Equal for the tokens of one word.
    words: list[int]


class Unaligned(Exception):
    """The tokenizer changed the text in a way that cannot be followed."""


class Vocabulary(msgspec.Struct):
    unk_token: str | None = None
    unk_id: int | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False

    def is_unknown(self, token: str, token_id: int) -> bool:
        return token == self.unk_token or token_id == self.unk_id


class Saved(msgspec.Struct):
    """Of a tokenizer.json, all that bears on where tokens lie."""

    model: Vocabulary
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    post_processor: Json | None = None


class Aligner:
    def __init__(self, parts: Saved, added: Collection[int], token: Callable[[int], str]) -> None:
        self._model, self._added, self._token = parts.model, added, token
        splitters = {step.get("type") for step in _steps(parts.pre_tokenizer, "pretokenizers")}
        self._byte_level = "ByteLevel" in splitters
        self._strips_accents = any(map(_strips_accents, _steps(parts.normalizer, "normalizers")))
        self._keeps_spaces = not splitters & {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}
        processors = list(_steps(parts.post_processor, "processors"))
        self._trims = any(step.get("trim_offsets") for step in processors)
        self._keeps_first_space = any(step.get("add_prefix_space") for step in processors)
        self._piece = functools.lru_cache(1 << 16)(self._read_piece)

    def locate(self, text: str, ids: list[int]) -> Located:
        """Raises Unaligned."""
        cursor = _Cursor(text, exact_spaces=self._byte_level)
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        pieces = [self._piece(token_id) for token_id in ids]
        spans: list[Span] = []
        for index, piece in enumerate(pieces):
            if piece is not None:
                characters = decoder.decode(piece)
                keeps = self._keeps_spaces and ids[index] not in self._added
                spans.append(cursor.take(characters, keeps, bool(decoder.getstate()[0])))
            elif self._model.continuing_subword_prefix:
                spans.append(cursor.take_word(self._token(ids[index]), self._strips_accents))
            else:
                following = pieces[index + 1] if index + 1 < len(ids) else b" "
                spans.append(cursor.take_until(following, self._token(ids[index])))
        cursor.finish()
        words = list(self._words(text, ids, spans))
        return Located(ids, self._trimmed(spans, pieces) if self._trims else spans, words)

    def _read_piece(self, token_id: int) -> bytes | None:
        """The token's share of the normalised text, in UTF-8. None for the unknown token."""
        token, model = self._token(token_id), self._model
        if model.is_unknown(token, token_id):
            return None
        if token_id in self._added:
            return token.encode()
        if self._byte_level:
            return token.translate(_BYTES).encode("latin-1", "ignore")
        if model.byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        bare = token.removeprefix(model.continuing_subword_prefix or "") or token
        return bare.removesuffix(model.end_of_word_suffix or "").replace("▁", " ").encode()

    def _words(self, text: str, ids: list[int], spans: list[Span]) -> Iterator[int]:
        prefix, starts = self._model.continuing_subword_prefix, set()
        if self._byte_level:
            plain = text if text.isascii() else "".join(map(_ascii_kind, text))
            starts = {match.start() for match in _BYTE_LEVEL_WORD.finditer(plain)}
        word, after_added = -1, True
        for token_id, (start, _) in zip(ids, spans, strict=True):
            token = self._token(token_id)
            added = token_id in self._added and self._piece(token_id) is not None
            if self._byte_level:
                begins = start in starts
                starts.discard(start)
            else:
                begins = not token.startswith(prefix) if prefix else token.startswith("▁")
            word += begins or added or after_added
            after_added = added
            yield word

    def _trimmed(self, spans: list[Span], pieces: Sequence[bytes | None]) -> list[Span]:
        trimmed = []
        for (start, end), piece in zip(spans, (piece or b"" for piece in pieces), strict=True):
            leading = len(piece) - len(piece.lstrip(b" "))
            trailing = len(piece) - len(piece.rstrip(b" "))
            if not (start == 0 and leading == 1 and self._keeps_first_space):
                start = min(start + leading, end)
            trimmed.append((start, max(start, end - trailing)))
        return trimmed


class _Cursor:
    """A place in the folded text."""

    def __init__(self, text: str, exact_spaces: bool) -> None:
        self._text, self._exact_spaces, self._at = text, exact_spaces, 0
        self._folded = _fold(text)
        # For each character of the folded text, the one that it came from; and then the end.
        self._origins: Sequence[int] = range(len(text) + 1)
        if not text.isascii():
            places = (n for n, character in enumerate(text) for _ in _fold_one(character))
            self._origins = [*places, len(text)]

    def take(self, piece: str, spaces: bool, unfinished: bool) -> Span:
        """`spaces` says that a piece's spaces are the text's own. An unfinished piece also holds
        the first bytes of the next character.
        """
        wanted, first = _fold(piece), None
        if self._folded.startswith(wanted, self._at) and wanted and (spaces or wanted[0] != " "):
            first, self._at = self._at, self._at + len(wanted)
        else:
            for character in wanted:
                is_space = spaces and character.isspace()
                found = self._space(character) if is_space else self._find(character)
                first = found if first is None else first
        if first is None and not (unfinished or self._exact_spaces):
            # A space that the tokenizer made up counts as the character that it comes before.
            self._pass(_is_blank)
        start = self._origins[self._at if first is None else first]
        last = self._at if first is None or unfinished else self._at - 1
        return start, min(self._origins[last] + 1, len(self._text))

    def take_word(self, unknown: str, strips_accents: bool) -> Span:
        """WordPiece gives up on a whole word, as BERT's pre-tokenizer splits them."""

        def dropped(character: str) -> bool:
            accent = strips_accents and unicodedata.category(character) == "Mn"
            return accent or _is_blank(character)

        self._pass(dropped)
        if self._text.startswith(unknown, start := self._origins[self._at]):
            return self.take(unknown, False, False)
        end = start + 1
        for at in range(start, len(self._text)):
            if _stands_alone(self._text[at]) or self._text[at].isspace():
                break
            end = end if dropped(self._text[at]) else at + 1
        while self._at < len(self._folded) and self._origins[self._at] < end:
            self._at += 1
        return start, min(end, len(self._text))

    def take_until(self, following: bytes | None, unknown: str) -> Span:
        """Other models give up on a run of characters, which ends where the next piece starts."""
        self._pass(_is_blank)
        if self._text.startswith(unknown, start := self._origins[self._at]):
            return self.take(unknown, False, False)
        wanted = _fold((following or b"").decode(errors="ignore"))
        self._at = min(self._at + 1, len(self._folded))
        while self._at < len(self._folded) and not self._folded.startswith(wanted, self._at):
            if _is_blank(self._text[self._origins[self._at]]):
                break
            self._at += 1
        return start, self._origins[self._at - 1] + 1

    def finish(self) -> None:
        self._pass(_may_vanish)
        if self._at < len(self._folded):
            raise Unaligned(f"no token holds character {self._origins[self._at]}")

    def _space(self, character: str) -> int | None:
        """A run of spaces that a normaliser made one counts as its last."""
        before = self._at
        if self._exact_spaces:
            self._at += self._folded.startswith(character, before)
        else:
            self._pass(_is_blank)
        return self._at - 1 if self._at > before else None

    def _find(self, character: str) -> int | None:
        if character.isspace():
            return None
        before = self._at
        self._pass(lambda other: other != character and _may_vanish(other))
        if self._folded.startswith(character, self._at):
            self._at += 1
            return self._at - 1
        # Normalising may put a letter's marks in another order.
        if _may_vanish(character):
            self._at = before
            return None
        raise Unaligned(f"no token matches character {self._origins[self._at]}")

    def _pass(self, over: Callable[[str], bool]) -> None:
        while self._at < len(self._folded) and over(self._folded[self._at]):
            self._at += 1


def _steps(step: Json | None, nested: str) -> Iterator[Json]:
    if step:
        yield step
        for inner in step.get(nested, ()):
            yield from _steps(inner, nested)


def _strips_accents(step: Json) -> bool:
    stated = step.get("strip_accents")
    return bool(
        step.get("type") == "StripAccents" or (step.get("lowercase") if stated is None else stated)
    )


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else "".join(map(_fold_one, text))


@functools.lru_cache(1 << 14)
def _fold_one(character: str) -> str:
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())


def _is_blank(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] == "Z" or category in ("Cc", "Cf", "Co") or character in "\ufffd▁"


def _may_vanish(character: str) -> bool:
    return _is_blank(character) or unicodedata.category(character) in ("Mn", "Mc", "Me", "Cn")


def _stands_alone(character: str) -> bool:
    punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return punctuation or bool(_IDEOGRAPHS.match(character))


def _ascii_kind(character: str) -> str:
    if character.isascii():
        return character
    kind = unicodedata.category(character)[0]
    return "\t" if character.isspace() else {"L": "a", "N": "0"}.get(kind, "!")
