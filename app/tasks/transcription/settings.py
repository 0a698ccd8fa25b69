"""Reads Whisper's saved settings. Each that changes a transcript is applied, or refused by name."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ortserve.app.formats.generation_config import Count, Share, read_generation_config
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.tasks.transcription.languages import code_of_saved
from ortserve.workers.ipc.spectrogram import RATE, Spectrogram
from ortserve.workers.ipc.speech_model import SpeechModel

T = TypeVar("T")

# Vocabularies of this size or more are multilingual.
_MULTILINGUAL_TOKENS = 51865
# They describe the extractor, follow from its other settings, or are made again from them.
_HARMLESS_FEATURES = (
    *("feature_extractor_type", "processor_class", "return_attention_mask", "mel_filters"),
    *("n_samples", "nb_max_frames"),
)
_NEUTRAL_FEATURES = {
    "sampling_rate": RATE,
    "padding_side": "right",
    **dict.fromkeys(("padding_value", "dither", "do_normalize"), 0),
}


class Defaults(Struct, frozen=True, kw_only=True):
    """What the task applies where a request says nothing."""

    language: str
    translate: bool
    timestamps: bool
    # A window that fails is tried at each in turn.
    temperatures: list[float]
    compression_ratio_threshold: float


class _Network(Struct):
    vocab_size: int
    d_model: int
    num_mel_bins: int
    max_source_positions: int
    max_target_positions: int
    encoder_attention_heads: int
    decoder_layers: int
    decoder_attention_heads: int
    median_filter_width: Annotated[int, Meta(ge=1, le=99)] = 7


class _Own(Struct):
    """The keys of generation_config.json that only Whisper has. Defaults are its authors'."""

    no_timestamps_token_id: int
    is_multilingual: bool = True
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    language: str = ""
    task: Literal["transcribe", "translate", ""] = ""
    forced_decoder_ids: list[tuple[int, int | None]] = []
    return_timestamps: bool = False
    max_initial_timestamp_index: Count | None = None
    temperature: float | Annotated[list[Share], Meta(min_length=1, max_length=16)] = 0.0
    compression_ratio_threshold: float = 2.4
    logprob_threshold: float = -1.0
    no_speech_threshold: float = 0.6
    alignment_heads: list[tuple[Count, Count]] = []


def hotter_from(temperature: float) -> list[float]:
    steps = [round(temperature + 0.2 * step, 6) for step in range(1, 6)]
    return [temperature, *(each for each in steps if each <= 1)]


def read_settings(folder: Path) -> tuple[SpeechModel, Defaults]:
    """Raises Unfit."""
    network = _typed(_needed(folder, "config.json"), _Network)
    saved = _needed(folder, "generation_config.json")
    own = _typed(saved, _Own)
    languages = own.lang_to_id if own.is_multilingual else {}
    multilingual = network.vocab_size >= _MULTILINGUAL_TOKENS
    if multilingual and not (languages and "transcribe" in own.task_to_id):
        raise Unfit(f"{saved.name} lacks the model's lang_to_id or task_to_id")
    model = _speech_model(saved, own, network, languages)
    language, translate = _instructions(saved, own, model)
    temperatures = own.temperature
    if not isinstance(temperatures, list):
        # As in transformers, one temperature does nothing by itself.
        temperatures = hotter_from(temperatures if saved.get("do_sample") else 0.0)
    return model, Defaults(
        language=language,
        translate=translate,
        timestamps=own.return_timestamps,
        temperatures=temperatures,
        compression_ratio_threshold=own.compression_ratio_threshold,
    )


def _speech_model(
    saved: SavedSettings, own: _Own, network: _Network, languages: dict[str, int]
) -> SpeechModel:
    # Windows are heard side by side, so none can be told the text of the one before.
    for key in ("condition_on_prev_tokens", "stop_strings", "forced_bos_token_id", "prompt_ids"):
        if saved.get(key):
            raise saved.refusal(key)
    common = {
        key: value for key, value in saved.values.items() if key not in _Own.__struct_fields__
    }
    size, positions = network.vocab_size, network.max_target_positions
    decoding, named = read_generation_config(SavedSettings(saved.path, common), size)
    rules = named.rules()
    if len(rules.ends) != 1 or named.decoder_start_token_id is None:
        raise Unfit(f"{saved.name} needs one eos_token_id and a decoder_start_token_id")
    layers, heads = network.decoder_layers, network.decoder_attention_heads
    # A distilled model may keep the heads of its teacher, which it does not have.
    aligns = all(layer < layers and head < heads for layer, head in own.alignment_heads)
    latest = own.max_initial_timestamp_index
    return SpeechModel(
        spectrogram=_spectrogram(saved.path.parent, network),
        source=(network.max_source_positions, network.d_model),
        encoder_heads=network.encoder_attention_heads,
        vocabulary=size,
        positions=positions,
        end=rules.ends[0],
        start=named.decoder_start_token_id,
        no_timestamps=own.no_timestamps_token_id,
        languages={token.strip("<|>"): number for token, number in languages.items()},
        tasks=own.task_to_id,
        latest_opening=size if latest is None else latest,
        suppressed=named.banned(),
        rules=rules,
        sampling=replace(decoding.sampling(size, 0), temperature=0.0),
        most_tokens=decoding.most_tokens(0) or positions,
        no_speech_threshold=own.no_speech_threshold,
        logprob_threshold=own.logprob_threshold,
        alignment_heads=own.alignment_heads if aligns else [],
        median_filter_width=network.median_filter_width | 1,
    )


def _instructions(saved: SavedSettings, own: _Own, model: SpeechModel) -> tuple[str, bool]:
    """The language, and whether to translate. As in transformers, the newer keys decide."""
    language, task = code_of_saved(own.language), own.task
    if language and language not in (model.languages or ["en"]):
        raise saved.refusal("language")
    if not (language or task):
        forced = {token for _, token in own.forced_decoder_ids} - {None, model.no_timestamps}
        if forced - {*model.languages.values(), *model.tasks.values()}:
            raise saved.refusal("forced_decoder_ids")
        language = next((code for code, token in model.languages.items() if token in forced), "")
        task = "translate" if model.tasks.get("translate") in forced else ""
    return language, task == "translate"


def _spectrogram(folder: Path, network: _Network) -> Spectrogram:
    saved = _needed(folder, "preprocessor_config.json")
    saved.check(Spectrogram.__struct_fields__, _HARMLESS_FEATURES, _NEUTRAL_FEATURES)
    spectrogram = _typed(saved, Spectrogram)
    if spectrogram.shape != (shape := (network.num_mel_bins, 2 * network.max_source_positions)):
        raise Unfit(f"{saved.name} makes features of {spectrogram.shape}, and it takes {shape}")
    return spectrogram


def _needed(folder: Path, name: str) -> SavedSettings:
    if not (folder / name).is_file():
        raise Unfit(f"a Whisper model needs {name}")
    return SavedSettings(folder / name)


def _typed(saved: SavedSettings, kind: type[T]) -> T:
    try:
        return msgspec.convert({k: v for k, v in saved.values.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise Unfit(f"{saved.name}: {error}") from None
