"""Whisper's control tokens, which the handler and the runner both read from the model's files."""

from pathlib import Path
from typing import TypeVar

import msgspec

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.sequence import COUNT, NO_SPEECH, Sampling, SequenceTensors

# In place of a language token: let the model tell.
DETECT = -1

# Whisper makes words up for noise. Where it expects no speech, its text is discarded if it was
# unsure of it (these are its authors' thresholds) or wrote one token: hiss gives a firm "you".
NO_SPEECH_PROBABILITY = 0.6
UNSURE_LOG_PROBABILITY = -1.0

Settings = TypeVar("Settings")


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    # How many tokens the decoder can see, the prompt included.
    positions: int
    # Text tokens lie below `end`, and control tokens above.
    end: int
    start: int
    no_timestamps: int
    # By ISO code. Empty for an English-only model, which is told neither language nor task.
    languages: dict[str, int]
    tasks: dict[str, int]
    # The latest timestamp that a window may open with.
    latest_opening: int
    suppressed: list[int]
    suppressed_at_first: list[int]

    # Every Whisper vocabulary ends its control tokens in this order.
    @property
    def start_of_prompt(self) -> int:
        return self.no_timestamps - 2

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def longest_prompt(self) -> int:
        return self.positions // 2 - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def instructions(self, language: int, sampling: Sampling) -> list[int]:
        """The tokens between the start and the text."""
        task = "translate" if sampling.translate else "transcribe"
        told = [language, self.tasks[task]] if self.languages else []
        return told if sampling.timestamps else [*told, self.no_timestamps]

    def most_written(self, prompt_length: int, sampling: Sampling) -> int:
        before = 1 + (prompt_length and prompt_length + 1) + len(self.instructions(0, sampling))
        return self.positions - before

    def written(self, window: SequenceTensors) -> list[int]:
        tokens: list[int] = window.tokens[: int(window.state[COUNT])].tolist()
        return tokens[:-1] if tokens[-1:] == [self.end] else tokens

    def confidence(self, window: SequenceTensors) -> float:
        """The mean log-probability of its tokens and their end."""
        return float(window.log_probabilities.sum()) / (len(self.written(window)) + 1)

    def is_noise(self, window: SequenceTensors) -> bool:
        words = sum(token < self.end for token in self.written(window))
        doubtful = words == 1 or self.confidence(window) < UNSURE_LOG_PROBABILITY
        return doubtful and bool(window.state[NO_SPEECH] > NO_SPEECH_PROBABILITY)


class _Config(msgspec.Struct):
    vocab_size: int
    max_target_positions: int


class _Generation(msgspec.Struct):
    eos_token_id: int
    decoder_start_token_id: int
    no_timestamps_token_id: int
    is_multilingual: bool = True
    max_initial_timestamp_index: int | None = None
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None


def read_vocabulary(folder: Path) -> Vocabulary:
    config = read_settings(folder / "config.json", _Config)
    generation = read_settings(folder / "generation_config.json", _Generation)
    languages = generation.lang_to_id if generation.is_multilingual else {}
    # Multilingual vocabularies have 51,865 tokens or more.
    if config.vocab_size >= 51865 and not (languages and "transcribe" in generation.task_to_id):
        raise LoadError("generation_config.json lacks the model's lang_to_id or task_to_id")
    return Vocabulary(
        size=config.vocab_size,
        positions=config.max_target_positions,
        end=generation.eos_token_id,
        start=generation.decoder_start_token_id,
        no_timestamps=generation.no_timestamps_token_id,
        languages={token.strip("<|>"): number for token, number in languages.items()},
        tasks=generation.task_to_id,
        latest_opening=generation.max_initial_timestamp_index or config.vocab_size,
        suppressed=generation.suppress_tokens or [],
        suppressed_at_first=generation.begin_suppress_tokens or [],
    )


def read_settings(path: Path, kind: type[Settings]) -> Settings:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except OSError as error:
        raise LoadError(f"a Whisper model needs {path.name}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LoadError(f"{path.name}: {error}") from None
