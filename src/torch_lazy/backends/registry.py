"""Backends by name. Each is imported and built only when chosen."""

import warnings
from collections.abc import Callable

from torch_lazy.backends.base import Backend, BackendUnavailable
from torch_lazy.config import allow_backend, check_setting


def _inductor() -> Backend:
    from torch_lazy.backends.inductor import InductorBackend

    return InductorBackend()


_factories: dict[str, Callable[[], Backend]] = {"inductor": _inductor}
_built: dict[str, Backend | None] = {"interpreter": None}


def register_backend(name: str, factory: Callable[[], Backend]) -> None:
    """Make `config.backend = name` compile with `factory()`, replacing any backend of that name."""
    if not isinstance(name, str) or name in ("", "interpreter"):
        raise ValueError(f"{name!r} cannot be the name of a backend")
    if not callable(factory):
        raise TypeError(
            f"the factory of backend {name!r} must be callable, such as the backend's class; "
            f"got {factory!r}"
        )
    _factories[name] = factory
    _built.pop(name, None)
    allow_backend(name)


def backend_named(name: str) -> Backend | None:
    """The backend of that name, or None if graphs are to be interpreted."""
    if name not in _built:
        check_setting("backend", name)
        try:
            _built[name] = _factories[name]()
        except BackendUnavailable as reason:
            _built[name] = None
            warnings.warn(f"torch_lazy will interpret every graph: {reason}", stacklevel=2)
    return _built[name]
