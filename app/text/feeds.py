"""Makes a transformer's input tensors from rows of tokens, in groups of like length."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from ortserve.app.errors import UserError
from ortserve.app.formats import text_report
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.slots import Lease
from ortserve.app.text.plan import CACHE_SWITCH, TOKEN_INPUTS, is_cache_input
from ortserve.app.text.tokenizer import Row
from ortserve.workers.ipc.tensors import DTYPES, Tensors
from ortserve.workers.ipc.traits import TensorSpec

# A group's longest row is at most this much longer than its shortest. The scheduler may still
# merge groups where its cost model says that the padding pays.
_SPREAD = 1.1
_VIEWED_TOKENS = 512


class TokenisedTexts(Struct):
    feeds: list[Tensors]
    # For each row of the feeds, taken in turn, its place in the request.
    order: list[int]
    tokens: int
    # Of the feeds' memory, until they have run.
    lease: Lease | None = None


class Feeder:
    def __init__(self, served: ServedModel) -> None:
        entry, traits = served.entry, served.traits
        specs = {s.name: s for s in traits.inputs if s.name in TOKEN_INPUTS or not s.optional}
        caches = [specs.pop(name) for name in list(specs) if is_cache_input(name)]
        self._caches = [
            (spec.name, DTYPES[spec.datatype], _empty(spec, entry.name)) for spec in caches
        ]
        if "input_ids" not in specs or not specs.keys() <= set(TOKEN_INPUTS):
            raise UserError(
                f"{entry.name} takes {', '.join(specs)}, but a model for {entry.task} takes "
                f"input_ids, and at most {', '.join(TOKEN_INPUTS[1:])} beside it"
            )
        self._dtypes = {name: DTYPES[spec.datatype] for name, spec in specs.items()}
        self._fixed_width = text_report.fixed_width(traits)
        self._merges = traits.independent_rows
        self._spread = _SPREAD if traits.padding else 1
        changes = entry.task_options.get("tokenizer", {})
        self._has_types = "token_type_ids" in specs and not changes.get("no_token_types")
        self._first_position: int = changes.get("first_position", 0)
        self._whole_row: Tensors | None = None

    def size(self, rows: list[Row]) -> int:
        """At most so many bytes of feeds."""
        tokens = sum(self._fixed_width or len(ids) for ids, _ in rows)
        return int(tokens * self._spread * 8 * len(self._dtypes))

    def group(self, rows: list[Row]) -> TokenisedTexts:
        if len(rows) == 1:
            return TokenisedTexts([self._feed_one(rows[0])], [0], len(rows[0][0]))
        order = sorted(range(len(rows)), key=lambda index: len(rows[index][0]))
        feeds = [self._feed(group) for group in self._split([rows[index] for index in order])]
        return TokenisedTexts(feeds, order, sum(len(ids) for ids, _ in rows))

    def _split(self, shortest_first: list[Row]) -> Iterator[list[Row]]:
        group: list[Row] = []
        for row in shortest_first:
            if group and not (self._merges and len(row[0]) <= len(group[0][0]) * self._spread):
                yield group
                group = []
            group.append(row)
        yield group

    def _feed_one(self, row: Row) -> Tensors:
        """All but its ids are views of one long row, which are cheaper than new arrays."""
        ids, types = row
        if self._fixed_width or len(ids) > _VIEWED_TOKENS or (types and any(types)):
            return self._feed([row])
        if self._whole_row is None:
            self._whole_row = self._feed([([0] * _VIEWED_TOKENS, None)])
        feed = self._whole_row.copy()
        for name in self._dtypes:
            feed[name] = feed[name][:, : len(ids)]
        feed["input_ids"] = np.array([ids], self._dtypes["input_ids"])
        return feed

    def _feed(self, group: list[Row]) -> Tensors:
        shape = (len(group), self._fixed_width or len(group[-1][0]))
        feed = {}
        for name, dtype in self._dtypes.items():
            feed[name] = np.zeros(shape, dtype)
        for index, (ids, types) in enumerate(group):
            used = (index, slice(len(ids)))
            feed["input_ids"][used] = ids
            if "attention_mask" in feed:
                feed["attention_mask"][used] = 1
            if self._has_types and types and any(types):
                feed["token_type_ids"][used] = types
            if "position_ids" in feed:
                feed["position_ids"][used] = np.arange(len(ids)) + self._first_position
        for name, dtype, row in self._caches:
            feed[name] = np.zeros((len(group), *row) if row else 1, dtype)
        return feed


def _empty(spec: TensorSpec, model: str) -> tuple[int, ...]:
    """A row of a key-value cache that holds no tokens yet. Its switch has no rows."""
    row = (spec.shape or ())[1:]
    if spec.name != CACHE_SWITCH and sum(not isinstance(size, int) for size in row) != 1:
        raise UserError(f"{model}: {spec.name!r} must leave free its batch and its length alone")
    return tuple(size if isinstance(size, int) else 0 for size in row)
