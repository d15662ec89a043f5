"""`install`: the modules that stand in for Transformer Engine's, and their package metadata."""

import functools
import importlib
import importlib.abc
import importlib.metadata
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ..dtypes import refuse
from .paths import EXTENSION, LACKING, PATHS, ROOT, SERVED

__all__ = ["install"]

#: Has the package metadata, and modules that install the alias in a child process.
SITE = Path(__file__).with_name("site")


class _Lacking(type):
    """Of a name that may be imported, subclassed and tested for, but not used."""

    def __call__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise refuse(f"{cls.__module__}.{cls.__name__}")


@functools.cache
def _lacking(path: str, name: str) -> type:
    return _Lacking(name, (), {"__module__": path})


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        path, names = module.__name__, vars(module)
        names.update({name: _lacking(path, name) for name in LACKING.get(path, ())})
        if path in SERVED:
            # The objects keep their own `__module__`, so no pickle names the alias.
            ours = sys.modules["blockscale.te"]
            names.update({name: getattr(ours, name) for name in ours.__all__})
        if path == ROOT:
            (metadata,) = importlib.metadata.distributions(path=[str(SITE)])
            names["__version__"] = metadata.version
        for child in sorted(PATHS):  # programs reach them as attributes
            if child.rpartition(".")[0] == path:
                importlib.import_module(child)


_IMPORTER = _Importer()


def install() -> None:
    """Make `transformer_engine`, its submodules and its package metadata resolve to blockscale.

    That holds for this process and for those that `multiprocessing` starts from it. Call it before
    you import a library that looks for Transformer Engine. A second call does nothing.

    Raises:
        RuntimeError: if Transformer Engine itself is already imported.
    """
    for name in (ROOT, EXTENSION):
        module = sys.modules.get(name)
        if module is not None and getattr(module, "__loader__", None) is not _IMPORTER:
            raise RuntimeError(
                f"{name} is already imported, as {module!r}; call blockscale.te.install() first"
            )
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    if str(SITE) not in sys.path:
        sys.path.insert(1, str(SITE))  # programs expect their own folder to come first
    for name in (ROOT, EXTENSION):
        importlib.import_module(name)
