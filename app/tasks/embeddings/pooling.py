"""Reads how a model's tokens become one vector, and adds that to its graph."""

from ortserve.app.errors import UserError
from ortserve.app.formats import text_report
from ortserve.app.formats.architectures import architecture
from ortserve.app.formats.manifest import FILENAME, Pooling
from ortserve.app.formats.outline import Outline
from ortserve.app.formats.saved import Unfit
from ortserve.app.formats.sentence_files import MODEL_CONFIG, MODULES, POOLED
from ortserve.app.text.plan import TextPlanner
from ortserve.workers.ipc.load_spec import Reduction

EMBEDDING = "ortserve:embedding"


class VectorPlanner(TextPlanner):
    kind = ("SentenceTransformer", "feature-extraction", "last_hidden_state")
    has_own_length = True

    def _plan_outputs(self) -> None:
        files, manifest = self._files, self._manifest
        normalize, source = "Normalize" in files.modules, MODULES
        if manifest.normalize is not None:
            normalize, source = manifest.normalize, f"normalize in {FILENAME}"
        elif not files.modules:
            normalize, source = True, f"assumed: there is no {MODULES}"
        self._options["normalize"] = normalize
        self._plan_pooling(normalize)
        self._say(text_report.NORMALIZE, "L2" if normalize else "none", source)
        if (width := files.model.number("truncate_dim")) is not None:
            if type(width) is not int or width < 1:
                raise UserError(f"{files.model.path}: truncate_dim must be a whole number above 0")
            self._options["truncate_dim"] = width
            self._say(text_report.WIDTH, f"the first {width}", f"truncate_dim in {MODEL_CONFIG}")

    def _plan_pooling(self, normalize: bool) -> None:
        files, manifest = self._files, self._manifest
        exported = POOLED in self._graph.outputs and not manifest.pooling
        if exported and not files.modules and not files.pooling.values:
            return self._use_exported()
        try:
            advice = f"; `ortserve export` writes the whole model, with the output {POOLED!r}"
            files.check_modules(["Transformer", "Pooling", "Normalize"], advice)
            tokens = _token_output(self._graph)
            kind, source = self._pooling()
        except Unfit:
            if not exported or manifest.normalize is not None:
                raise
            return self._use_exported()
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
        return self._say(text_report.POOLING, kind, source)

    def _use_exported(self) -> None:
        if self._manifest.normalize is False:
            raise Unfit(f"{POOLED!r} may be normalised already; state `pooling` in {FILENAME} too")
        self._options["output"] = POOLED
        self._say(text_report.POOLING, "as exported", f"the graph's output {POOLED!r}")

    def _pooling(self) -> tuple[Pooling, str]:
        if self._manifest.pooling:
            return self._manifest.pooling, f"pooling in {FILENAME}"
        if mode := self._files.pooling_mode():
            return mode, self._files.pooling.name
        causal = architecture(self._config).endswith("ForCausalLM")
        last = causal and self._config.get("is_causal") is not False
        return "last_token" if last else "mean", f"assumed: there is no {self._files.pooling.name}"


def _token_output(graph: Outline) -> str:
    usual = [name for name in ("last_hidden_state", "token_embeddings") if name in graph.outputs]
    shaped = [name for name, rank in graph.outputs.items() if rank == 3 and name != "logits"]
    if not (candidates := usual + shaped):
        raise Unfit("no output holds a vector for each token")
    return candidates[0]
