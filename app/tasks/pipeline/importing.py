"""Runs a folder's pipeline.py, as a package that belongs to one load alone.

The folder never joins sys.path. Its modules import each other by their plain names, yet two
pipelines may each have a `labels.py`, an `app.py` shadows nothing, and a reload starts afresh.
"""

import builtins
import importlib
import itertools
import sys
import traceback
import weakref
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ortserve.app.errors import UserError
from ortserve.app.formats.folder import code_files

_PREFIX = "ortserve_pipeline_"
_NUMBERS = itertools.count(1)


def import_pipeline(folder: Path, holder: object) -> ModuleType:
    """The folder's `pipeline` module. Its package is forgotten once `holder` is."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    name = f"{_PREFIX}{next(_NUMBERS)}"
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    package = sys.modules[name] = module_from_spec(spec)
    vars(package)["__builtins__"] = {**vars(builtins), "__import__": _importer(name, folder)}
    # An import inside a function may come days later, and at another time in each ingress.
    vars(package)["__sources__"] = {
        str(p): p.read_bytes() for p in code_files(folder) if p.is_file()
    }
    weakref.finalize(holder, _forget, name)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(f"{name}.pipeline")
    except BaseException as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise UserError(f"{_place(error, folder)}: {type(error).__name__}: {reason}") from None


def _place(error: BaseException, folder: Path) -> str:
    """The last line of the folder's own code that an error passed through."""
    lines = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    own = [f"{file}, line {line}" for file, line in lines if Path(file).is_relative_to(folder)]
    return own[-1] if own else str(folder / "pipeline.py")


def _importer(package: str, folder: Path) -> Any:
    siblings = {file.stem for file in folder.glob("*.py")}
    siblings |= {file.parent.name for file in folder.glob("*/__init__.py")}
    # As in Python's own search, a mere folder such as onnx/ yields to an installed package.
    folders = {file.parent.name for file in folder.glob("*/*.py")}
    siblings |= {name for name in folders if not PathFinder.find_spec(name)}

    def import_sibling_first(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in siblings:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{package}.{top}"]

    return import_sibling_first


def _forget(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            sys.modules.pop(name, None)


class _SourceLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        package = sys.modules[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = vars(package)["__builtins__"]
        # No cached bytecode: it would hide an edit of the same size within the same second.
        source = vars(package)["__sources__"].get(self.path)
        source = self.get_data(self.path) if source is None else source
        exec(self.source_to_code(source, self.path), vars(module))


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.loader.path)
        return spec
