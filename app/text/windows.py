"""Cuts a long text's tokens into overlapping rows, each with the model's special tokens."""

from ortserve.app.text.tokenizer import Row, Tokenizer


class Template:
    """What a tokenizer puts around one text, or around two: [CLS] A [SEP] B [SEP]."""

    def __init__(self, tokenizer: Tokenizer, *, pair: bool) -> None:
        (whole,) = tokenizer.encode([("a", "b") if pair else "a"])
        ids, types = whole.ids, whole.type_ids
        # The special tokens before each text and after the last, and the type of each text.
        self._gaps: list[tuple[list[int], list[int]]] = []
        self._types: list[int] = []
        done = 0
        for bare in tokenizer.encode(["a", "b"][: 1 + pair], add_special=False):
            places = range(done, len(ids) if len(bare) else 0)
            start = next((n for n in places if ids[n : n + len(bare)] == bare.ids), done)
            self._gaps.append((ids[done:start], types[done:start]))
            self._types.append(types[start] if start < len(types) else 0)
            done = start + len(bare)
        self._gaps.append((ids[done:], types[done:]))
        self.opening, self.closing = self._gaps[0][0], self._gaps[-1][0]
        self.size = sum(len(gap) for gap, _ in self._gaps)

    def fill(self, *texts: list[int]) -> Row:
        ids, types = map(list, self._gaps[0])
        for text, kind, (gap, gap_types) in zip(texts, self._types, self._gaps[1:], strict=True):
            ids += text + gap
            types += [kind] * len(text) + gap_types
        return ids, types


def window_starts(tokens: int, room: int, overlap: int) -> range:
    """Each window holds `room` tokens, but for the last, which reaches the end."""
    return range(0, max(1, tokens - overlap), room - overlap) if tokens else range(0)
