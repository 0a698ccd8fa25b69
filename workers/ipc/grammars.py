"""Compiles grammars for one model's tokens: an ingress to judge them, a worker to follow them."""

import functools
from time import thread_time
from typing import TYPE_CHECKING

from ortserve.workers.ipc.load_spec import LanguageModel

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_GRAMMARS_KEPT = 32
# A state takes up to 2 kB. The library's other limits bound the time of compiling and of a mask.
_MOST_LEXER_STATES = 50_000


class Grammars:
    """Its methods block, and raise ValueError. It costs nothing until a request uses it."""

    def __init__(self, saved_tokenizer: str, model: LanguageModel) -> None:
        self._saved = saved_tokenizer
        self._model = model
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)
        self._checked = functools.lru_cache(_GRAMMARS_KEPT)(self._check)

    @functools.cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(self._saved, self._model.vocabulary, self._model.rules.ends or [0])

    def matcher(self, grammar: str) -> "LLMatcher":
        """One of the caller's own, at the start of a text."""
        return self._compiled(grammar).deep_copy()

    def check(self, grammar: str, seconds: float) -> None:
        """It must compile within that much of a core's time."""
        self._checked(grammar, seconds)

    def _check(self, grammar: str, seconds: float) -> None:
        # Made now, since its time is not the grammar's.
        _ = self.tokenizer
        end = thread_time() + seconds
        self._compile(grammar)
        if thread_time() > end:
            raise ValueError(f"it takes over {seconds:g} s to compile")

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        if not self._model.rules.ends:
            raise ValueError("the model has no end token")
        limits = LLParserLimits(max_lexer_states=_MOST_LEXER_STATES, verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher
