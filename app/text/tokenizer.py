"""One interface to both lines of the `tokenizers` library.

Release 1 is eight times as fast, and is what a plain install gets. transformers requires release
0, whose interface differs, so that is what an install beside it gets.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import msgspec

from ortserve.app.text.alignment import Aligner, Located, Saved, Vocabulary

Text: TypeAlias = str | tuple[str, str]


class Encoding(Protocol):
    @property
    def ids(self) -> list[int]: ...
    @property
    def type_ids(self) -> list[int]: ...
    def __len__(self) -> int: ...


class Tokenizer(Protocol):
    """Never changes, so threads may share it. Text that is not valid Unicode is a TypeError."""

    vocabulary: Vocabulary
    vocabulary_size: int

    def encode(
        self,
        texts: Sequence[Text],
        max_length: int | None = None,
        *,
        cut_left: bool = False,
        add_special: bool = True,
        split_special: bool = False,
    ) -> Sequence[Encoding]:
        """`split_special` reads a "[SEP]" in a text as ordinary characters."""

    def locate(self, text: str, *, split_special: bool = False) -> Located:
        """A whole text's tokens and their places in it, with no special tokens added."""

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str: ...

    def token(self, token_id: int) -> str: ...


def read_tokenizer(saved: str, added_tokens: Sequence[dict[str, Any]] = ()) -> Tokenizer:
    """From the text of a tokenizer.json, less its padding and truncation. Raises ValueError."""
    import tokenizers

    try:
        source = tokenizers.Tokenizer.from_str(saved)
    except Exception as error:  # Release 0 raises the base class.
        raise ValueError(str(error)) from None
    source.add_tokens([tokenizers.AddedToken(**token) for token in added_tokens])
    release = _Release1 if hasattr(source, "compile") else _Release0
    return release(source, msgspec.json.decode(saved, type=Saved))


class _Release1:
    def __init__(self, source: Any, saved: Saved) -> None:
        import tokenizers

        # More threads would take the workers' cores.
        tokenizers.set_max_threads(1)
        source.padding = source.truncation = None
        self._compiled = source.compile()
        self._truncation = functools.cache(tokenizers.Truncation)
        self._aligner = Aligner(saved, self._compiled.added_tokens, self.token)
        self.vocabulary = saved.model
        self.vocabulary_size: int = self._compiled.get_vocab_size()

    def encode(
        self,
        texts: Sequence[Text],
        max_length: int | None = None,
        *,
        cut_left: bool = False,
        add_special: bool = True,
        split_special: bool = False,
    ) -> Sequence[Encoding]:
        direction = "left" if cut_left else "right"
        encodings: list[Encoding] = self._compiled.encode_batch(
            texts,
            truncation=self._truncation(max_length, direction=direction) if max_length else None,
            add_special_tokens=add_special,
            encode_special_tokens=split_special,
        )
        return encodings

    def locate(self, text: str, *, split_special: bool = False) -> Located:
        (encoding,) = self.encode([text], add_special=False, split_special=split_special)
        return self._aligner.locate(text, encoding.ids)

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self._compiled.decode(ids, skip_special))

    def token(self, token_id: int) -> str:
        return str(self._compiled.id_to_token(token_id))


class _Release0:
    def __init__(self, source: Any, saved: Saved) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        source.no_padding()
        source.no_truncation()
        self._source = source
        self._configured = functools.cache(self._configure)
        self.vocabulary = saved.model
        self.vocabulary_size: int = source.get_vocab_size()

    def _configure(self, max_length: int | None, cut_left: bool, split_special: bool) -> Any:
        """Here settings are a tokenizer's state, so each combination has a copy of its own."""
        if not max_length and not split_special:
            return self._source
        copy = self._source.from_str(self._source.to_str())
        copy.encode_special_tokens = split_special
        if max_length:
            copy.enable_truncation(max_length, direction="left" if cut_left else "right")
        return copy

    def encode(
        self,
        texts: Sequence[Text],
        max_length: int | None = None,
        *,
        cut_left: bool = False,
        add_special: bool = True,
        split_special: bool = False,
    ) -> Sequence[Encoding]:
        tokenizer = self._configured(max_length, cut_left, split_special)
        encodings: list[Encoding] = tokenizer.encode_batch_fast(
            list(texts), add_special_tokens=add_special
        )
        return encodings

    def locate(self, text: str, *, split_special: bool = False) -> Located:
        tokenizer = self._configured(None, False, split_special)
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)
        return Located(encoding.ids, encoding.offsets, encoding.word_ids)

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self._source.decode(list(ids), skip_special))

    def token(self, token_id: int) -> str:
        return str(self._source.id_to_token(token_id))
