"""A model that writes what it hears: its task reads this from the files, and its runner is told."""

from msgspec import Struct

from ortserve.workers.ipc.sequence import COUNT, NO_SPEECH, Sampling, SequenceTensors, TokenRules
from ortserve.workers.ipc.spectrogram import Spectrogram

# In place of a language token: let the model tell.
DETECT = -1
# The encoder gives one position, and the vocabulary has one timestamp, for each so much sound.
POSITION_SECONDS = 0.02


class SpeechModel(Struct, frozen=True, kw_only=True):
    spectrogram: Spectrogram
    # The shape of what the encoder makes of one window.
    source: tuple[int, int]
    encoder_heads: int
    vocabulary: int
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
    rules: TokenRules
    # The saved defaults, and the saved limit on the tokens that are written.
    sampling: Sampling
    most_tokens: int
    # Above the first it expects no speech, and below the second it is unsure of its text.
    no_speech_threshold: float
    logprob_threshold: float
    # The layers and heads whose attention follows the sound, and the width that smooths it.
    alignment_heads: list[tuple[int, int]]
    median_filter_width: int

    # Every such vocabulary ends its control tokens in this order.
    @property
    def start_of_prompt(self) -> int:
        return self.no_timestamps - 2

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def longest_prompt(self) -> int:
        return self.positions // 2 - 1

    def instructions(self, language: int, sampling: Sampling) -> list[int]:
        """The tokens between the start and the text."""
        task = "translate" if sampling.translate else "transcribe"
        told = [language, self.tasks[task]] if self.languages else []
        return told if sampling.timestamps else [*told, self.no_timestamps]

    def most_written(self, prompt_length: int, sampling: Sampling) -> int:
        before = 1 + (prompt_length and prompt_length + 1) + len(self.instructions(0, sampling))
        return min(self.positions - before, self.most_tokens)

    def written(self, window: SequenceTensors) -> list[int]:
        tokens: list[int] = window.tokens[: int(window.state[COUNT])].tolist()
        return tokens[:-1] if tokens[-1:] == [self.end] else tokens

    def confidence(self, window: SequenceTensors) -> float:
        """The mean log-probability of its tokens and their end."""
        return float(window.log_probabilities.sum()) / (len(self.written(window)) + 1)

    def is_unsure(self, window: SequenceTensors) -> bool:
        return self.confidence(window) < self.logprob_threshold

    def is_noise(self, window: SequenceTensors) -> bool:
        """One token counts as unsure, since hiss gives a firm "you"."""
        words = sum(token < self.end for token in self.written(window))
        expects_none = bool(window.state[NO_SPEECH] > self.no_speech_threshold)
        return expects_none and (words == 1 or self.is_unsure(window))
