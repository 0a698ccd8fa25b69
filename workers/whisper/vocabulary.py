"""Whisper's control tokens, which the handler and the runner both read from the model's files."""

from pathlib import Path
from typing import TypeVar

import msgspec

from workers.faults import LoadError

# In place of a language token: let the model tell.
DETECT = -1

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
    transcribe: int | None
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


class _Config(msgspec.Struct):
    vocab_size: int
    max_target_positions: int


class _Generation(msgspec.Struct):
    eos_token_id: int
    decoder_start_token_id: int
    no_timestamps_token_id: int
    is_multilingual: bool = True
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
        transcribe=generation.task_to_id.get("transcribe"),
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
