"""Acting when Dynamo is imported, without importing it: that takes seconds."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch._subclasses.meta_utils import MetaConverter

_DYNAMO = "torch._dynamo"


class _Watcher(MetaPathFinder):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _DYNAMO else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            sys.meta_path = [each for each in sys.meta_path if each is not self]
            self._action()

        loader.exec_module = execute_then_act
        return spec


def when_dynamo_is_imported(action: Callable[[], None]) -> None:
    """Call `action` once: now if Dynamo has been imported, or else as soon as it is."""
    if _DYNAMO in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(action))


def allow_fake_lazy_tensors() -> None:
    """Tracers refuse a tensor whose device is called "lazy", so that test gets another name."""
    convert = MetaConverter.__call__
    constants = convert.__code__.co_consts
    convert.__code__ = convert.__code__.replace(
        co_consts=tuple("no device" if each == "lazy" else each for each in constants)
    )


def divert_inductor(compile_instead: Callable[[Any], Any]) -> None:
    """Offer the default backend's graphs to a function, which gives None for those it leaves."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    original = wrapper.__call__

    def call(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return compile_instead(module) or original(self, module, *args, **kwargs)

    wrapper.__call__ = call
