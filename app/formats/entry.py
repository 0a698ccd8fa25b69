"""A model as its files describe it, and as it is served once a worker has studied it."""

import time
from typing import Any

from msgspec import Struct, field

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import Finding, ModelTraits, Timing


class QueuePolicy(Struct, frozen=True, kw_only=True):
    """What a config.pbtxt asks of the queue. Times are in seconds."""

    delay: float = 0.0
    max_requests: int | None = None
    timeout: float | None = None
    allow_timeout_override: bool = True
    # A request with no priority, or one beyond the levels, gets the default. 0 is no limit.
    priority_levels: int = 0
    default_priority: int = 10


class Port(Struct, frozen=True, kw_only=True):
    """An input or output as clients see it."""

    name: str
    datatype: str
    # -1 is a free dimension; None, an unknown rank.
    shape: tuple[int, ...] | None
    # What the graph sees instead, batch dimension included, where the two differ.
    graph_shape: tuple[int, ...] | None = None
    optional: bool = False
    # Its BYTES need not be text.
    any_bytes: bool = False
    labels: tuple[str, ...] = ()
    classes: tuple[int | str, ...] | None = None


class LabelFile(Struct, frozen=True):
    name: str
    # Blank lines and comments included: only the model can say whether they name classes.
    lines: tuple[str, ...]


# By path: what tells one state of a file from another. Empty for a file that is not there.
Stamps = dict[str, tuple[int, ...]]


class Files(Struct, frozen=True, kw_only=True):
    """A model's files as they were before it was loaded, by the process that reads them."""

    worker: Stamps = {}
    ingress: Stamps = {}
    every: Stamps = {}

    @property
    def worker_bytes(self) -> int:
        return sum(stamp[1] for stamp in self.worker.values() if stamp)


class ModelEntry(Struct, frozen=True, kw_only=True):
    """One loadable version of a model."""

    name: str
    version: str = "1"
    task: str = "tensors"
    # By model.yaml, rather than recognised from the files.
    task_stated: bool = False
    # Where the files beside the model are: tokenizer, pipeline.py and the like.
    folder: str
    # None for a pipeline, a Python model or an ensemble, which no worker loads.
    load_spec: LoadSpec | None
    files: Files = field(default_factory=Files)
    # The pipeline that a folder's own model belongs to. Such a model is named "pipeline/stem",
    # and no route reaches it.
    owner: str | None = None
    # Devices that it is confined to, as "cpu", "cuda" or "cuda:N". Empty means every worker.
    devices: tuple[str, ...] = ()
    queue: QueuePolicy = QueuePolicy()
    # Its share of the requests that name no version. None leaves them all to the highest.
    traffic: float | None = None
    # What its task's handler needs to know, from model.yaml and the files beside the model.
    task_options: dict[str, Any] = {}
    # The settings among those that decide its answers, each with where it comes from.
    task_report: tuple[Finding, ...] = ()
    # By output name.
    labels: dict[str, LabelFile] = {}
    # Where there is no graph: the tensors that model.yaml or config.pbtxt declares.
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    # Its config.pbtxt as JSON, defaults filled in. None outside a Triton repository.
    triton: dict[str, Any] | None = None
    # For the operator: settings that were ignored, and the like.
    warnings: tuple[str, ...] = ()


class Signature(Struct, frozen=True, kw_only=True):
    inputs: dict[str, Port] = {}
    outputs: dict[str, Port] = {}
    # Axis 0 of the outputs and the unshared inputs counts rows.
    batched: bool = False
    # Outputs whose first axis is never a row's, even where an answer happens to give it size 1.
    whole_outputs: tuple[str, ...] = ()
    # The most rows that one request may hold: Triton's max_batch_size.
    max_rows: int | None = None
    # The reply of the configuration route.
    config: dict[str, Any] = {}


class ServedModel(Struct, frozen=True, kw_only=True):
    # Never reused, so a request that outlives a reload cannot reach the wrong weights.
    load_id: int
    entry: ModelEntry
    # Empty for a pipeline.
    traits: ModelTraits
    signature: Signature
    timings: tuple[Timing, ...] = ()
    # How many workers may hold it.
    workers: int = 1
    # By the wall clock. It names the load once its files have changed.
    loaded_at: float = field(default_factory=time.time)


class Listing(Struct, frozen=True):
    """All that an ingress knows under one name. With nothing but the name, it knows none."""

    name: str
    task: str = ""
    # Each version; or a pipeline's models, then the pipeline.
    served: list[ServedModel] = []
    # Nothing is served yet, and a request has the model loaded.
    on_demand: bool = False
    # Why requests get 503.
    problem: str = ""
