"""One load of one version, and what it counts for against --model-memory."""

from dataclasses import dataclass, field
from math import inf

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.signature import served_model
from ortserve.app.formats.tokenizer_files import TOKENIZER
from ortserve.app.settings import size_text
from ortserve.app.supervision.processes.worker import LoadFailed
from ortserve.workers.ipc.messages import Studied
from ortserve.workers.ipc.traits import ModelTraits, Timing

# A tokenizer takes up to this many times the size of its file, in each ingress.
_TOKENIZER_GROWTH = 20


@dataclass(eq=False)
class Resident:
    """One load of one version, on however many workers."""

    id: int
    entry: ModelEntry
    hosts: frozenset[int]
    # From its study.
    traits: ModelTraits | None = None
    timings: list[Timing] = field(default_factory=list)
    # The bytes of one copy, and of its tokenizers until they are told to go.
    size: int = 0
    tokenizers: int = 0
    # Why no further worker may load it. Those that hold it go on serving.
    problem: UserError | None = None
    crashes: int = 0
    # Until it has been loaded once, it counts as awaited since this time.
    new_since: float = inf
    # When it was handed over. From then on its problems are reported instead of raised.
    up_since: float = inf
    rate: float = 0.0
    work: float = 0.0
    counted: tuple[int, float] = (0, 0.0)

    @property
    def name(self) -> str:
        """That under which it is listed."""
        return self.entry.owner or self.entry.name

    @property
    def is_up(self) -> bool:
        return self.up_since < inf

    def served(self, entry: ModelEntry) -> ServedModel:
        assert self.traits
        return served_model(self.id, entry, self.traits, self.timings, len(self.hosts))

    def weigh(self, studied: Studied, limit: int, ingresses: int, on_cpu: bool) -> None:
        """Raises LoadFailed if it alone passes the limit."""
        files, generation = self.entry.files.ingress, studied.traits.generation
        on_disk = sum(s[1] for name, s in files.items() if s and name.endswith(TOKENIZER))
        self.tokenizers = on_disk * _TOKENIZER_GROWTH * ingresses
        parts = {
            "its KV cache": generation.cache_bytes if generation else 0,
            "its tokenizers": self.tokenizers * on_cpu,
        }
        self.size = studied.size + sum(parts.values())
        if self.size > limit:
            among = "".join(f", {size_text(n)} of it for {part}" for part, n in parts.items() if n)
            sizes = f"{size_text(self.size)}{among}, and --model-memory is {size_text(limit)}"
            raise LoadFailed(self.entry, f"it takes {sizes}")
