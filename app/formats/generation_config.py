"""How a model's saved settings say that its tokens are chosen, with transformers' meanings."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.workers.ipc.sequence import MOST_TOP_K, Sampling, TokenRules

Count = Annotated[int, Meta(ge=0, le=1 << 30)]
Share = Annotated[float, Meta(ge=0, le=1)]
Factor = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
NGram = Annotated[int, Meta(ge=0, le=64)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=16)]
_Phrase = Annotated[tuple[int, ...], Meta(min_length=1)]

T = TypeVar("T")

# A bias this low stands for minus infinity, which sums could turn into NaN.
_LOWEST_BIAS = -1e30
# They choose how transformers computes, and what else it returns.
_HARMLESS = (
    *("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "low_memory"),
    *("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "use_mtp"),
    *("compile_config", "disable_compile", "continuous_batching_config", "return_legacy_cache"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values", "pad_token_id"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # These only steer a search with beams.
    *("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
)
_NEUTRAL = {
    **dict.fromkeys(("typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
}


class Decoding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The numbers, which a request may overrule. None is unstated."""

    do_sample: bool | None = None
    num_beams: Count | None = None
    num_return_sequences: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    # -1, as vLLM has it, keeps all tokens like 0.
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Factor | None = None
    encoder_repetition_penalty: Factor | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    no_repeat_ngram_size: NGram | None = None
    encoder_no_repeat_ngram_size: NGram | None = None
    # The first of each pair counts the decoder's prompt too, and gives way to the second.
    min_length: Count | None = None
    min_new_tokens: Count | None = None
    max_length: Count | None = None
    max_new_tokens: Count | None = None
    stop_strings: Stops | None = None

    def under(self, stated: object) -> "Decoding":
        """With whatever attributes of these names `stated` has."""
        changes: dict[str, Any] = {
            name: value
            for name in Decoding.__struct_fields__
            if (value := getattr(stated, name, None)) is not None
        }
        # What is stated later decides, though it is the weaker of a pair.
        unset: dict[str, Any] = {
            stronger: None
            for weaker, stronger in (
                ("temperature", "do_sample"),
                ("temperature", "num_beams"),
                ("min_length", "min_new_tokens"),
                ("max_length", "max_new_tokens"),
            )
            if weaker in changes
        }
        return msgspec.structs.replace(self, **unset | changes)

    def sampling(self, vocabulary: int, prompt_length: int) -> Sampling:
        """Raises ValueError. The nearest thing to a search with beams is the likeliest token."""
        top_k = self.top_k if self.top_k and 0 < self.top_k < vocabulary else 0
        if top_k > MOST_TOP_K:
            raise ValueError(f"top_k is {top_k}, and can be {MOST_TOP_K} at most")
        samples = (self.num_beams or 1) == 1 if self.do_sample is None else self.do_sample
        least = max(0, (self.min_length or 0) - prompt_length)
        return Sampling(
            temperature=_either(self.temperature, 1.0) * samples,
            top_p=_either(self.top_p, 1.0),
            top_k=top_k,
            min_p=self.min_p or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            encoder_repetition_penalty=self.encoder_repetition_penalty or 1.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            no_repeat_ngram_size=self.no_repeat_ngram_size or 0,
            encoder_no_repeat_ngram_size=self.encoder_no_repeat_ngram_size or 0,
            min_tokens=_either(self.min_new_tokens, least),
        )

    def most_tokens(self, prompt_length: int) -> int | None:
        """A `max_length` that the prompt alone reaches says nothing."""
        left = max(0, (self.max_length or 0) - prompt_length)
        return _either(self.max_new_tokens, left or None)


class NamedTokens(Struct, frozen=True, kw_only=True):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] = []
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Phrase] = []
    sequence_bias: list[tuple[_Phrase, float]] = []

    def banned(self) -> list[int]:
        """The tokens that never come. As in transformers, an end token is no bad word."""
        words = [word[0] for word in self.bad_words_ids if len(word) == 1]
        return self.suppress_tokens + [w for w in words if w not in _listed(self.eos_token_id)]

    def rules(self) -> TokenRules:
        """All but `banned`."""
        return TokenRules(
            ends=_listed(self.eos_token_id),
            bad_words=[word for word in self.bad_words_ids if len(word) > 1],
            sequence_bias=[(each, max(bias, _LOWEST_BIAS)) for each, bias in self.sequence_bias],
            suppressed_at_first=self.begin_suppress_tokens,
            forced_first=_listed(self.forced_bos_token_id),
            forced_last=_listed(self.forced_eos_token_id),
        )


KEYS = (*Decoding.__struct_fields__, *NamedTokens.__struct_fields__)
# Known to transformers, and beyond the logits processors here.
UNSUPPORTED = (
    *_NEUTRAL,
    *("exponential_decay_length_penalty", "forced_decoder_ids", "force_words_ids", "constraints"),
    *("top_h", "max_time", "watermarking_config", "dola_layers"),
)


def foreign_keys(saved: SavedSettings) -> list[str]:
    """Those that mean nothing to transformers, and so change none of its answers."""
    return saved.others({*KEYS, *_HARMLESS, *UNSUPPORTED})


def read_generation_config(saved: SavedSettings, vocabulary: int) -> tuple[Decoding, NamedTokens]:
    """Raises Unfit, which names the key."""
    saved.check(KEYS, (*_HARMLESS, *foreign_keys(saved)), _NEUTRAL)
    values = {key: value for key, value in saved.values.items() if value is not None}
    try:
        decoding, named = msgspec.convert(values, Decoding), msgspec.convert(values, NamedTokens)
        decoding.sampling(vocabulary, 0)
    except ValueError as error:
        raise Unfit(f"{saved.name}: {str(error).replace('`$.', '`')}") from None
    phrases = [*named.bad_words_ids, *(phrase for phrase, _ in named.sequence_bias)]
    indices = {
        "decoder_start_token_id": _listed(named.decoder_start_token_id),
        "forced_bos_token_id": _listed(named.forced_bos_token_id),
        "forced_eos_token_id": _listed(named.forced_eos_token_id),
        "suppress_tokens": named.suppress_tokens,
        "begin_suppress_tokens": named.begin_suppress_tokens,
        "bad_words_ids or sequence_bias": [token for phrase in phrases for token in phrase],
    }
    for key, tokens in indices.items():
        if not all(0 <= token < vocabulary for token in tokens):
            raise Unfit(f"{saved.name}: {key} names a token that is not in the vocabulary")
    # An end token beyond the vocabulary never comes.
    ends = [token for token in _listed(named.eos_token_id) if 0 <= token < vocabulary]
    return decoding, msgspec.structs.replace(named, eos_token_id=ends)


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _either(stated: T | None, otherwise: T) -> T:
    return otherwise if stated is None else stated
