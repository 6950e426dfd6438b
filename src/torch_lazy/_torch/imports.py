"""Patching modules that are too slow to import for programs that do not use them."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with the module as soon as its body has run, or now if it has."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(patch)


def rebind(old: Any, new: Any) -> None:
    """Replace a function or a class in its own module, and in those that imported it by name."""
    name = old.__name__
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(name) is old:
            setattr(module, name, new)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            run_body = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run_body(module)
                for patch in _waiting[name]:
                    patch(module)

            spec.loader.exec_module = run_and_patch
        return spec
