"""Gives a plain ONNX file that loads on this machine, for a model file that is not one."""

import ctypes
import locale
import os
import sys
from pathlib import Path

from ortserve.workers.faults import LoadError, plain_words
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.weights import mentions, stamp

# What ONNX Runtime's StringNormalizer asks for where its node names none.
_DEFAULT_LOCALE = "en_US.UTF-8"
# Part of the C library itself. It changes letter case as English does.
_BUILT_IN_LOCALE = "C.UTF-8"


def portable_path(path: str) -> str:
    """The file itself, or a copy in the cache. Raises LoadError."""
    try:
        return _with_locales_at_hand(_from_ort_format(path))
    except OSError as error:
        raise LoadError(f"{Path(path).name} cannot be read: {error.strerror or error}") from error


def _from_ort_format(path: str) -> str:
    """ONNX Runtime's own format can be neither studied nor rewritten, but it converts back."""
    with open(path, "rb") as file:
        if file.read(8)[4:] != b"ORTM":
            return path
    import onnxruntime as ort

    def build(target: Path) -> None:
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(target)
        options.add_session_config_entry("session.load_model_format", "ORT")
        try:
            ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base.
            cause = f"is in the ORT format, and cannot be loaded: {plain_words(error)}"
            raise LoadError(f"{Path(path).name} {cause}") from error

    return str(cached(path, "from ORT", ort.__version__, build=build))


def _with_locales_at_hand(path: str) -> str:
    """scikit-learn's text pipelines ask for an English locale, which few containers have."""
    if sys.platform != "linux" or not mentions(Path(path), stamp(Path(path)), b"StringNormalizer"):
        return path
    import onnx

    from ortserve.workers.study.model_file import embed_all_weights, graphs_within, read_model

    model, replaced = read_model(path), []
    for node in (node for graph in graphs_within(model.graph) for node in graph.node):
        stated = [attribute for attribute in node.attribute if attribute.name == "locale"]
        name = (stated[0].s.decode(errors="replace") if stated else "") or _DEFAULT_LOCALE
        if node.op_type != "StringNormalizer" or _is_installed(name):
            continue
        # Some languages, such as Turkish, have letter cases of their own.
        if not name.startswith("en"):
            raise LoadError(f"it needs the locale {name}, which this machine lacks: see locale-gen")
        for attribute in stated:
            node.attribute.remove(attribute)
        node.attribute.append(onnx.helper.make_attribute("locale", _BUILT_IN_LOCALE))
        replaced.append(name)
    if not replaced:
        return path

    def build(target: Path) -> None:
        embed_all_weights(model, Path(path).parent, sys.maxsize)
        onnx.save(model, target)

    return str(cached(path, "locales", replaced, build=build))


def _is_installed(name: str) -> bool:
    """Asked without `setlocale`, which would change it for every thread."""
    library = ctypes.CDLL(None)
    library.newlocale.restype = ctypes.c_void_p
    if handle := library.newlocale(1 << locale.LC_CTYPE, name.encode(), None):
        library.freelocale(ctypes.c_void_p(handle))
    return bool(handle)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(os.fsencode(_from_ort_format(sys.argv[1])))
    except LoadError as problem:
        sys.exit(str(problem))
