"""A model's tokenizer, which never changes once it is read, so that threads may share it.

The library keeps truncation as a tokenizer's state. A copy for each way of cutting would take up
to hundreds of megabytes, so texts are encoded whole and cut here.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgspec

Text: TypeAlias = str | tuple[str, str]
# The token ids of one row, and which text of a pair each belongs to.
Row: TypeAlias = tuple[list[int], list[int] | None]


class Encoding(Protocol):
    @property
    def ids(self) -> list[int]: ...
    @property
    def type_ids(self) -> list[int]: ...
    @property
    def sequence_ids(self) -> list[int | None]: ...
    def __len__(self) -> int: ...


class Located(NamedTuple):
    ids: list[int]
    # In characters of the text.
    spans: list[tuple[int, int]]
    # The number of each token's word, rising.
    words: list[int]


class _TokenizerModel(msgspec.Struct):
    unk_token: str | None = None
    unk_id: int | None = None


class _Saved(msgspec.Struct):
    model: _TokenizerModel


class Tokenizer:
    """Text that is not valid Unicode is a TypeError."""

    def __init__(self, saved: str, added_tokens: Sequence[dict[str, Any]] = ()) -> None:
        """From the text of a tokenizer.json, less its padding and truncation. Raises ValueError."""
        import tokenizers

        # More threads would take the workers' cores.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            self._source = source = tokenizers.Tokenizer.from_str(saved)
        except Exception as error:  # The library raises the base class.
            raise ValueError(str(error)) from None
        source.add_tokens([tokenizers.AddedToken(**token) for token in added_tokens])
        source.no_padding()
        source.no_truncation()
        if source.post_processor is None:
            # Without any, the library's fast way gives both texts of a pair the same type.
            source.post_processor = tokenizers.processors.Sequence([])
        model = msgspec.json.decode(saved, type=_Saved).model
        self.unknown_id = self.token_id(model.unk_token) if model.unk_token else model.unk_id
        self.vocabulary_size: int = source.get_vocab_size()

    def encode(
        self, texts: Sequence[Text], *, add_special: bool = True, split_special: bool = False
    ) -> Sequence[Encoding]:
        """`split_special` reads a "[SEP]" in a text as ordinary characters."""
        source = self._splitting if split_special else self._source
        encodings: list[Encoding] = source.encode_batch_fast(
            list(texts), add_special_tokens=add_special
        )
        return encodings

    def locate(self, text: str, *, split_special: bool = False) -> Located:
        """A whole text's tokens and their places in it, with no special tokens added."""
        source = self._splitting if split_special else self._source
        # Unlike the library's `encode`, this lets other threads run meanwhile.
        (encoding,) = source.encode_batch([text], add_special_tokens=False)
        located = Located(encoding.ids, encoding.offsets, encoding.word_ids)
        return located if self._splits_words else self._with_words(text, located)

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self._source.decode(list(ids), skip_special))

    def token(self, token_id: int) -> str:
        return str(self._source.id_to_token(token_id))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._source.token_to_id(token)
        return found

    @functools.cached_property
    def _splitting(self) -> Any:
        copy = self._source.from_str(self._source.to_str())
        copy.encode_special_tokens = True
        return copy

    @functools.cached_property
    def _splits_words(self) -> bool:
        """Llama's, for one, takes a whole text for one word."""
        return len(set(self._source.encode("a b\nc", add_special_tokens=False).word_ids)) >= 3

    def _with_words(self, text: str, located: Located) -> Located:
        """White space ends a word too. A lone ▁ belongs to the word that it comes before."""
        words, word, done, said = [], 0, 0, None
        for token_id, (start, end), theirs in zip(*located, strict=True):
            word += theirs != said or any(map(str.isspace, text[done : start + 1]))
            words.append(word)
            done, said = end if self.token(token_id) == "▁" else max(end - 1, 0), theirs
        return located._replace(words=words)


def cut(encoding: Encoding, length: int, *, left: bool = False) -> Row:
    """At most so many tokens, the special ones among them. Of two texts, the longer gives way."""
    ids, types = encoding.ids, encoding.type_ids
    if len(ids) <= length:
        return ids, types
    owners = encoding.sequence_ids
    sizes = owners.count(0), owners.count(1)
    room = max(0, length - (len(ids) - sum(sizes)))
    # The library leaves an odd token to the longer text, or else to the second.
    shorter = min(*sizes, room // 2)
    kept = (room - shorter, shorter) if sizes[0] > sizes[1] else (shorter, room - shorter)
    for text in (1, 0):
        if spare := sizes[text] - kept[text]:
            start = owners.index(text) + (0 if left else kept[text])
            del ids[start : start + spare], types[start : start + spare]
    return ids, types


def working_bytes(text: Text) -> int:
    """The most memory that encoding it takes, as measured for English and for Chinese."""
    if isinstance(text, tuple):
        return sum(map(working_bytes, text))
    # Curly quotes do not make a text Chinese, so its size in UTF-8 counts.
    beyond_ascii = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return 200 * len(text) + 350 * beyond_ascii
