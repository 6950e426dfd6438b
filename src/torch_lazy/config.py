"""The settings object, `torch_lazy.config`."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

VERSION = "0.1.0"

_DEFAULTS = {
    "backend": "inductor",
    "compile": "background",
    "device_type": "cpu",
    "cache_dir": os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_lazy"),
    "rng": "eager",
    "check": "off",
}


class Config:
    """Each setting is an attribute, and starts from the variable `TORCH_LAZY_<NAME>`."""

    backend: str
    """What compiles graphs: "inductor", "interpreter", "torchscript", "xla" or a plug-in's name."""
    compile: Literal["background", "blocking"]
    """Compile a graph once it repeats, or every graph at first sight."""
    device_type: str
    """The hardware under the lazy device. Fixed once the first lazy tensor exists."""
    cache_dir: Path
    """Where compiled graphs are kept between processes. It accepts a string too."""
    rng: Literal["eager"]
    """Random numbers are drawn when recorded, by the CPU's own generator."""

    check: Literal["off", "on"]
    """Compare each compiled run with the interpreter's, and raise on a difference."""

    def __init__(self) -> None:
        for name, default in _DEFAULTS.items():
            given = os.environ.get(f"TORCH_LAZY_{name.upper()}")
            if given:
                chosen_settings.add(name)
            # A script may register its backend after this import, so some checks must wait.
            if given and name in _CHECKS:
                _CHECKS[name](given)
            self._store(name, given or default)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _DEFAULTS:
            raise AttributeError(
                f"torch_lazy.config has no setting {name!r}; its settings are {_listed(_DEFAULTS)}"
            )
        _CHECKS[name](value)
        self._store(name, value)
        chosen_settings.add(name)

    def _store(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, Path(value).expanduser() if name == "cache_dir" else value)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _DEFAULTS)})"


def require_choice(name: str, value: object, choices: Collection[str], hint: str = "") -> None:
    """Refuse a value that the setting does not take."""
    if value not in list(choices):
        raise ValueError(
            f"{value!r} is not a valid {name} (torch_lazy.config.{name} or "
            f"TORCH_LAZY_{name.upper()}); choose from {_listed(choices)}{hint}"
        )


def set_check(name: str, check: Callable[[Any], None]) -> None:
    """Supply the check of a setting whose valid values this module cannot know."""
    _CHECKS[name] = check


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


def _check_folder(value: object) -> None:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ValueError(f"{value!r} is not a valid cache_dir; give the path of a folder")


_CHECKS: dict[str, Callable[[Any], None]] = {
    "compile": lambda value: require_choice("compile", value, ["background", "blocking"]),
    "cache_dir": _check_folder,
    "check": lambda value: require_choice("check", value, ["off", "on"]),
    "rng": lambda value: require_choice("rng", value, ["eager"]),
}

chosen_settings: set[str] = set()
"""The settings that no longer have their default merely by omission."""

config = Config()
