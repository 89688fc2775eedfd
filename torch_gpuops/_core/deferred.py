"""Joins a part of PyTorch when the program imports it. Importing DTensor takes most of a second."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def _join(theirs: str, ours: str) -> None:
    try:
        importlib.import_module(ours, __name__.partition(".")[0])
    except Exception as error:
        # torch.compile imports these parts too, and must outlive a change in their internals.
        warnings.warn(f"torch_gpuops cannot register with {theirs}: {error!r}", stacklevel=2)


class _Watcher:
    """Lets the other finders find one module, and has its loader go on to load ours."""

    def __init__(self, theirs: str, ours: str) -> None:
        self._theirs, self._ours = theirs, ours
        self._is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another hook of this kind may ask us in turn.
        if name != self._theirs or self._is_asking:
            return None
        self._is_asking = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._is_asking = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_join(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # an archive has one loader for all its modules
                _join(name, self._ours)

        spec.loader.exec_module = execute_and_join  # type: ignore[method-assign]
        return spec


def import_after(theirs: str, ours: str) -> None:
    """Imports our module as soon as theirs has been imported, which may be now."""
    if theirs in sys.modules:
        _join(theirs, ours)
    else:
        sys.meta_path.insert(0, _Watcher(theirs, ours))
