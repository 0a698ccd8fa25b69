"""The one reader of the settings that a model's library saved beside it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ortserve.app.errors import UserError
from ortserve.app.formats.files import read_json


class Unfit(Exception):
    """The task cannot be served with the answers that the original model gives."""


class SavedSettings:
    """One JSON file, or a section of one. A value of the wrong type is named with its file."""

    def __init__(self, path: Path, values: dict[str, Any] | None = None) -> None:
        self.path, self.name = path, path.name
        self.values: dict[str, Any] = read_json(path) if values is None else values

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """Gives these to the keys that are absent or null."""
        self.values = {**defaults} | {k: v for k, v in self.values.items() if v is not None}

    def section(self, key: str) -> "SavedSettings":
        return SavedSettings(self.path, self._typed(key, dict, "a JSON object") or {})

    def flag(self, key: str) -> bool | None:
        flag: bool | None = self._typed(key, bool, "true or false")
        return flag

    def text(self, key: str) -> str | None:
        text: str | None = self._typed(key, str, "a string")
        return text

    def number(self, key: str) -> float | None:
        number: float | None = self._typed(key, int | float, "a number")
        return number

    def others(self, known: Collection[str]) -> list[str]:
        """The keys that are set to something, and not known."""
        unset: tuple[object, ...] = (None, {}, [])
        return [
            key for key, value in self.values.items() if key not in known and value not in unset
        ]

    def check(
        self,
        applied: Collection[str] = (),
        harmless: Collection[str] = (),
        neutral: Mapping[str, Any] | None = None,
    ) -> None:
        """Raises Unfit for any other key that is set, so that none is dropped unseen.

        The caller applies `applied`, and `harmless` change no answer. Those in `neutral` cannot be
        applied, and pass only with the value given there, with which they do nothing.
        """
        for key in self.others({*applied, *harmless}):
            if self.get(key) != (neutral or {}).get(key):
                raise self.refusal(key)

    def refusal(self, key: str) -> Unfit:
        return Unfit(f"{self.name} sets {key} to {self.get(key)!r:.80}, which cannot be applied")

    def _typed(self, key: str, kind: Any, expected: str) -> Any:
        value = self.get(key)
        if value is not None and not isinstance(value, kind):
            raise UserError(f"{self.path}: {key} must be {expected}, but is {value!r:.40}")
        return value
