"""Reads how a model's tokens become one vector, and adds that to its graph."""

from ortserve.app.errors import UserError
from ortserve.app.formats import text_report
from ortserve.app.formats.manifest import FILENAME
from ortserve.app.formats.outline import Outline
from ortserve.app.formats.provenance import NoOriginal, find_original
from ortserve.app.formats.saved import Unfit
from ortserve.app.formats.sentence_files import MODULES, POOLED, SentenceFiles
from ortserve.app.text.plan import TextPlanner
from ortserve.workers.ipc.load_spec import Reduction

EMBEDDING = "ortserve:embedding"


class VectorPlanner(TextPlanner):
    kind = ("SentenceTransformer", "feature-extraction", "last_hidden_state")
    # Why a copy's missing files could not be had.
    _lack: NoOriginal | None = None

    def _read_files(self) -> SentenceFiles:
        files = SentenceFiles(self._folder)
        described = files.modules and (files.pooling.values or "Pooling" not in files.modules)
        pools = POOLED in self._graph.outputs
        if described or self._manifest.pooling or (pools and self._manifest.max_length):
            return files
        try:
            files = SentenceFiles(self._folder, find_original(self._folder))
            # These files lie outside the model's folder, and decide its vectors all the same.
            self._options["borrowed"] = files.digest()
        except NoOriginal as lack:
            self._lack = lack.with_traceback(None)
        return files

    def _plan_outputs(self) -> None:
        files, manifest = self._files, self._manifest
        normalize, source = "Normalize" in files.modules, files.modules_name
        if manifest.normalize is not None:
            normalize, source = manifest.normalize, f"normalize in {FILENAME}"
        elif not files.modules:
            normalize, source = True, f"the default: there is no {MODULES}"
        self._options["normalize"] = normalize
        self._plan_pooling(normalize)
        self._say(text_report.NORMALIZE, "L2" if normalize else "none", source)
        if (width := files.model.number("truncate_dim")) is not None:
            if type(width) is not int or width < 1:
                raise UserError(f"{files.model.path}: truncate_dim must be a whole number above 0")
            self._options["truncate_dim"] = width
            self._say(
                text_report.WIDTH, f"the first {width}", f"truncate_dim in {files.model.name}"
            )

    def _plan_pooling(self, normalize: bool) -> None:
        files, manifest = self._files, self._manifest
        exported = POOLED in self._graph.outputs and not manifest.pooling
        if self._lack and self._lack.passing:
            # Or else a text's vector would depend on whether the Hub answered at the start.
            return self._refuse_texts()
        if exported and not files.pooling.values:
            return self._use_exported()
        try:
            source = files.origin.name if files.origin else "ORIGINAL"
            advice = f"; `ortserve export {source} FOLDER` writes the whole model"
            files.check_modules(["Transformer", "Pooling", "Normalize"], advice)
            tokens = _token_output(self._graph)
            kind = manifest.pooling or files.pooling_mode()
        except Unfit:
            if not exported or manifest.normalize is not None:
                raise
            return self._use_exported()
        if kind is None:
            return self._refuse_texts()
        pooling = Reduction(
            name=EMBEDDING,
            source=tokens,
            kind=kind,
            axes=(1,),
            mask="attention_mask",
            normalize=normalize,
            keep_source=True,
            internal=True,
        )
        self._options["output"], self._plan.reductions = EMBEDDING, (pooling,)
        source = f"pooling in {FILENAME}" if manifest.pooling else files.pooling.name
        return self._say(text_report.POOLING, kind, source)

    def _use_exported(self) -> None:
        if self._manifest.normalize is False:
            raise Unfit(f"{POOLED!r} may be normalised already; state `pooling` in {FILENAME} too")
        self._options["output"] = POOLED
        self._say(text_report.POOLING, "as exported", f"the graph's output {POOLED!r}")

    def _refuse_texts(self) -> None:
        """No pooling is guessed, since the wrong one gives vectors that look right."""
        lack = self._lack or f"its original lacks {self._files.pooling.name} too"
        line = "`pooling: mean` (or first_token, last_token or max, as it was trained)"
        if POOLED in self._graph.outputs:
            line = "`max_length: N`, with the number of tokens that its original reads,"
        # A failed download's cause may name a path or a host, which no reply does.
        why = "its original cannot be downloaded" if self._lack and self._lack.passing else lack
        refusal = (
            f"sentence-transformers' files are missing, and {why}. Write the line {line} in a "
            f"{FILENAME} in the model's folder. To get a folder: hf download NAME --local-dir DIR"
        )
        self._options["refusal"] = refusal
        self._plan.warnings += (f"texts are refused: {refusal}",)
        self._say(text_report.POOLING, "none", str(lack))


def _token_output(graph: Outline) -> str:
    usual = [name for name in ("last_hidden_state", "token_embeddings") if name in graph.outputs]
    shaped = [name for name, rank in graph.outputs.items() if rank == 3 and name != "logits"]
    if not (candidates := usual + shaped):
        raise Unfit("no output holds a vector for each token")
    return candidates[0]
