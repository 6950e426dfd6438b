"""Backends by name. Each is imported and built only when chosen."""

import atexit
import contextlib
import functools
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Callable, Collection
from typing import Any

from torch_lazy._torch.dispatch import is_operator
from torch_lazy.backends.base import Backend
from torch_lazy.config import config, names_in, require_choice, set_check

ENTRY_POINT_GROUP = "torch_lazy.backends"
INTERPRETER = "interpreter"


def _build_from(path: str) -> Any:
    return pkgutil.resolve_name(path)()


def _factory_at(path: str) -> Callable[[], Backend]:
    """A factory that imports nothing until it is called, and can be sent to a worker."""
    return functools.partial(_build_from, path)


_factories: dict[str, Callable[[], Backend]] = {
    "inductor": _factory_at("torch_lazy.backends.inductor:InductorBackend"),
    "torchscript": _factory_at("torch_lazy.backends.torchscript:TorchScriptBackend"),
    "xla": _factory_at("torch_lazy.backends.xla:XlaBackend"),
}
_built: dict[str, Backend | None] = {INTERPRETER: None}
_to_close: list[Backend] = []


def register_backend(name: str, factory: Callable[[], Backend]) -> None:
    """Make `config.backend = name` compile with `factory()`, replacing any backend of that name."""
    if not isinstance(name, str) or name in ("", INTERPRETER):
        raise ValueError(f"{name!r} cannot be the name of a backend")
    if not callable(factory):
        raise TypeError(
            f"the factory of backend {name!r} must be callable, such as the backend's class; "
            f"got {factory!r}"
        )
    _factories[name] = factory
    _built.pop(name, None)


def backend_names() -> list[str]:
    """Every name that `config.backend` takes, with those of installed plug-ins."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        _factories.setdefault(entry.name, _factory_at(f"{entry.module}:{entry.attr}"))
    return sorted({INTERPRETER, *_factories})


def factory_named(name: str) -> Callable[[], Backend]:
    return _factories[name]


def backend_named(name: Any) -> Backend | None:
    """The backend of that name, or None for the interpreter."""
    if not isinstance(name, str) or (name not in _built and name not in _factories):
        require_choice("backend", name, backend_names())
    if name not in _built:
        _built[name] = _build(name)
    return _built[name]


def get_backend(name: str) -> Backend:
    """The one instance of a named backend, for instance to call its `text`."""
    backend = backend_named(name)
    if backend is None:
        raise ValueError("the interpreter is not a Backend: it runs the tape, and sees no graph")
    return backend


def current_backend() -> Backend | None:
    return backend_named(config.backend)


def _build(name: str) -> Backend:
    try:
        backend = _factories[name]()
    except ModuleNotFoundError as error:
        extra = "; install torch-lazy's extra for it: pip install 'torch-lazy[xla]'"
        raise ModuleNotFoundError(
            f"backend {name!r} needs {error.name}, which is not installed"
            + (extra if name == "xla" else ""),
            name=error.name,
        ) from error
    if not isinstance(backend, Backend):
        raise TypeError(
            f"the factory of backend {name!r} returned {backend!r}, not a torch_lazy.Backend"
        )
    _to_close.append(backend)
    if not type(backend).__module__.startswith("torch_lazy."):  # Ours build their tables late.
        _warn_of_non_ops(name, "supported_ops", backend.supported_ops())
        _warn_of_non_ops(name, "decompositions", backend.decompositions())
    return backend


def _warn_of_non_ops(name: str, method: str, items: Any) -> None:
    if wrong := [x for x in (items if isinstance(items, Collection) else ()) if not is_operator(x)]:
        warnings.warn(
            f"backend {name!r}: {method}() has {wrong[0]!r}, of type {type(wrong[0]).__name__}, "
            f"which no node's op can equal; name overloads, such as torch.ops.aten.add.Tensor",
            stacklevel=1,
        )


# Registered before any other exit handler of ours, so that it runs after them.
@atexit.register
def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for backend in _to_close:
            stack.callback(backend.close)


def _check_passes(value: Any) -> None:
    for name in names_in(value):
        known = pkgutil.resolve_name("torch_lazy.backends.inductor.backend:OPTIMISATIONS")
        require_choice("skip_passes", name, known)


set_check("backend", backend_named)
set_check("skip_passes", _check_passes)
_check_passes(config.skip_passes)
