"""Which task a folder is for, by the architecture that its config.json names."""

import contextlib
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from ortserve.app.errors import UserError
from ortserve.app.formats.folder import PIPELINE, onnx_files
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import SavedSettings
from ortserve.app.formats.sentence_files import MODEL_CONFIG, MODULES
from ortserve.app.formats.tokenizer_files import TOKENIZER

# Keys of config.json that only models of pictures or sound have.
_NOT_TEXT = {"vision_config", "image_size", "num_channels", "num_mel_bins", "conv_dim"}
_NOT_TEXT |= {"sampling_rate", "audio_config"}
_TWO_ENCODERS = ("CLIPModel", "SiglipModel")
IMAGE_ENCODER, TEXT_ENCODER = "image_encoder.onnx", "text_encoder.onnx"
ENTAILMENT = "entail"
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")


def architecture(config: SavedSettings) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if listed and isinstance(listed, list) else ""


class Clues:
    """What a folder shows of its model. `network` holds config.json, where that lies deeper."""

    def __init__(self, folder: Path, manifest: Manifest, network: Path | None = None) -> None:
        self.folder, self.manifest = folder, manifest
        path = (network or folder) / "config.json"
        try:
            self.config = SavedSettings(path)
        except UserError:
            if self.has(TOKENIZER) and not self.has(PIPELINE):
                raise
            # It may belong to some other program.
            self.config = SavedSettings(path, {})
        self.architecture = architecture(self.config)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def has_one_label(self) -> bool:
        return (len(self.config.section("id2label").values) or self.config.get("num_labels")) == 1

    def judges_entailment(self) -> bool:
        labels = self.config.section("id2label").values.values()
        return self.takes_text() and any(str(n).lower().startswith(ENTAILMENT) for n in labels)

    def is_sparse(self) -> bool:
        named = SavedSettings(self.folder / MODEL_CONFIG).get("model_type") == "SparseEncoder"
        return named or self.has("1_SpladePooling")

    def lacks_head(self) -> bool:
        """Copies of MPNet, for one, keep the name of a class whose head their graph leaves out."""
        with contextlib.suppress(UserError, OSError):
            for graph in onnx_files(self.folder)[:1]:
                return (
                    "last_hidden_state" in (names := outline(graph).outputs)
                    and "logits" not in names
                )
        return False

    def takes_text(self) -> bool:
        return self.config.values.keys().isdisjoint(_NOT_TEXT)

    def is_pooled(self) -> bool:
        """An embedding model may keep the name of any class that it was trained from."""
        described = self.has(MODULES) or self.has("1_Pooling") or self.manifest.pooling is not None
        return described and self.takes_text()

    def is_text_encoder(self) -> bool:
        bare = "Head" not in self.architecture and not self.config.get("is_encoder_decoder")
        return bare and self.takes_text()

    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.config.values

    def is_timm_classifier(self) -> bool:
        return self.is_timm() and bool(self.config.get("num_classes"))

    def is_image_encoder(self) -> bool:
        keys = self.config.values.keys()
        others = {"vocab_size", "text_config", "num_frames", "num_mel_bins", "decoder_layers"}
        return not keys.isdisjoint({"image_size", "num_channels"}) and keys.isdisjoint(others)

    def has_two_encoders(self) -> bool:
        """Or no graph yet. Other exporters write one graph, which needs a picture for each text."""
        return self.has(TEXT_ENCODER) or not onnx_files(self.folder)

    def writes_text(self) -> bool:
        return "vocab_size" in self.config.values and self.takes_text()


class Rule(NamedTuple):
    task: str
    # How the architecture's name ends.
    endings: str | tuple[str, ...] = ""
    when: Callable[[Clues], bool] = lambda clues: True


# The first rule that holds decides.
RULES = (
    Rule("pipeline", when=lambda clues: clues.has(PIPELINE)),
    Rule("transcription", when=lambda clues: clues.config.get("model_type") == "whisper"),
    Rule("ctc-transcription", "ForCTC"),
    Rule("speech", when=lambda clues: any(clues.folder.glob("*.onnx.json"))),
    Rule("rerank", "ForSequenceClassification", Clues.has_one_label),
    Rule("zero-shot-classification", "ForSequenceClassification", Clues.judges_entailment),
    Rule("text-classification", "ForSequenceClassification", Clues.takes_text),
    Rule("sparse-embeddings", when=Clues.is_sparse),
    Rule("embeddings", when=Clues.is_pooled),
    Rule("embeddings", "ForMaskedLM", Clues.lacks_head),
    Rule("fill-mask", "ForMaskedLM", Clues.takes_text),
    Rule("generation", GENERATORS, Clues.writes_text),
    Rule("token-classification", "ForTokenClassification"),
    Rule("question-answering", "ForQuestionAnswering"),
    Rule("image-classification", ("ForImageClassification", "ForImageClassificationWithTeacher")),
    Rule("object-detection", "ForObjectDetection"),
    Rule("image-classification", when=Clues.is_timm_classifier),
    Rule("image-embeddings", when=Clues.is_timm),
    Rule("image-embeddings", "Model", Clues.is_image_encoder),
    Rule("image-text-embeddings", _TWO_ENCODERS, Clues.has_two_encoders),
    Rule("embeddings", "Model", Clues.is_text_encoder),
)


def recognise(clues: Clues, but: Collection[str] = ()) -> str | None:
    fitting = (rule for rule in RULES if clues.architecture.endswith(rule.endings))
    return next((rule.task for rule in fitting if rule.task not in but and rule.when(clues)), None)


def why_no_task(clues: Clues) -> str:
    """Of a folder that names an architecture, and that no task fits."""
    named = clues.architecture[:80]
    if named.endswith(_TWO_ENCODERS):
        return "it needs a graph for each encoder, as `ortserve export` writes from the original"
    purpose = named.partition("For")[2]
    if purpose := re.sub(r"(?<=[a-z])(?=[A-Z])", " ", purpose):
        words = (word if word.isupper() else word.lower() for word in purpose.split())
        return f"{named} is for {' '.join(words)}, which no task does"
    return f"no task fits its architecture, {named}"
