"""What a worker needs to be told in order to load a model."""

from typing import Literal

from msgspec import Struct

from ortserve.workers.ipc.sequence import TokenRules
from ortserve.workers.ipc.speech_model import SpeechModel

PIXELS = "pixels"
# In a file of samples, the array of [rows, 1 or 2] texts.
TEXTS = "texts"

Precision = Literal["fp32", "fp16", "int8"]


class Declared(Struct, frozen=True, kw_only=True):
    """Facts that the operator states. Each overrides a finding; None leaves it to the study."""

    independent_rows: bool | None = None
    harmless_padding: bool | None = None
    # An .npz file of inputs that the model accepts, for one that random inputs cannot run.
    sample: str | None = None
    max_rows: int | None = None
    # Shapes of one row that requests will have, by input. Entry i of each list is one request's.
    shapes: dict[str, tuple[tuple[int, ...], ...]] = {}


class Reduction(Struct, frozen=True, kw_only=True):
    """An output added to the graph, so that the large one it comes from stays on the device."""

    name: str
    source: str
    kind: Literal["max", "argmax", "mean", "top_k", "first_token", "last_token"]
    axes: tuple[int, ...] = (-1,)
    k: int = 1
    # A [rows, length] input whose zeros mark the positions along axis 1 to leave out.
    mask: str | None = None
    # With this, the positions to keep are those at which `mask` has this value.
    marked_by: int | None = None
    # Scale each vector of the result to length 1.
    normalize: bool = False
    keep_source: bool = False
    # Kept from clients' view of the model: only a task's handler asks for it.
    internal: bool = False


class PixelInput(Struct, frozen=True, kw_only=True):
    """An input of floats that the graph is to make from the bytes of RGB images, named PIXELS."""

    source: str
    # For each channel: a value is its byte times the scale, plus the shift.
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    # Height and width, where all images have the same.
    size: tuple[int, int] | None = None


class LanguageModel(Struct, frozen=True, kw_only=True):
    """What generating text takes of a model's settings."""

    vocabulary: int
    # The most tokens in a sequence, and in an encoder's source.
    context: int
    # Memory is planned for sequences of so many. On a CPU, a longer one takes others' room.
    usual_context: int
    # The path of tokenizer.json, for grammars.
    tokenizer: str
    rules: TokenRules
    # Tokens that never come.
    banned: list[int]
    # With an encoder: its output's width, and the tokens that the decoder starts from.
    source_width: int | None
    opening: list[int]
    # Otherwise a decoder that cannot be stepped still serves its tensors.
    required: bool


class LoadSpec(Struct, frozen=True, kw_only=True):
    name: str
    path: str
    runner: Literal["graph", "transcription"] = "graph"
    # Further files that the runner needs, by role.
    companions: dict[str, str] = {}
    language_model: LanguageModel | None = None
    speech_model: SpeechModel | None = None
    declared: Declared = Declared()
    # Triton's `dynamic_batching`, which is a wish and no fact: the proof still decides.
    asks_to_merge: bool = False
    reductions: tuple[Reduction, ...] = ()
    pixels: PixelInput | None = None
    precision: Precision = "fp32"
    # What forms are judged on: an .npz file of real rows, else prose through this tokenizer.json.
    samples: str | None = None
    tokenizer: str | None = None
    tf32: bool = True
    # Which faster forms to try: "auto" is all of them on a GPU, and none on a CPU.
    forms: Literal["auto", "all", "none"] = "auto"
    # Whether a GPU takes batches through fixed buffers and CUDA graphs, where the model allows it.
    binding: bool = True
    # An image's (channels, height, width) by preprocessor_config.json. It may fit no input.
    image_shape: tuple[int, int, int] | None = None
    graph_level: Literal["all", "extended", "basic", "none"] = "all"
    # ONNX Runtime settings, under the names that Triton's `parameters` give them.
    parameters: dict[str, str] = {}
