"""The settings object, `torch_lazy.config`."""

import importlib.resources
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

from torch_lazy import system

VERSION = "0.1.0"
PACKAGE_DIR = Path(str(importlib.resources.files("torch_lazy")))

NATIVE_CHOICES = "auto", "off", "on"

_DEFAULTS: dict[str, Any] = {
    "backend": "inductor" if system.IS_LINUX else "interpreter",
    "compile": "background",
    "compile_timeout": 1800,
    "device_type": "cpu",
    "cache_dir": os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_lazy"),
    "cache_bytes": 2 << 30,
    "rng": "eager",
    "check": "first",
    "native": "auto" if system.IS_LINUX else "off",
    "print_passes": False,
    "skip_passes": (),
}


class Config:
    """Each setting is an attribute, and starts from the variable `TORCH_LAZY_<NAME>`."""

    backend: str
    """What compiles graphs: "inductor", "interpreter", "torchscript", "xla" or a plug-in's name."""
    compile: Literal["background", "blocking"]
    """Compile what is worth it while the interpreter serves, or every graph at first sight."""
    compile_timeout: float
    """The seconds after which a background compile is given up."""
    device_type: str
    """The hardware under the lazy device. Fixed once the first lazy tensor exists."""
    cache_dir: Path
    """Where compiled graphs are kept between processes. It accepts a string too."""
    cache_bytes: int
    """The most that the disk cache may hold."""
    rng: Literal["eager", "fused"]
    """Random numbers are drawn when recorded, by the hardware's generator, or in the graph."""
    check: Literal["first", "off", "on"]
    """Compare an executable's first run with the interpreter's, or none, or raise on any."""
    native: Literal["auto", "off", "on"]
    """Record and interpret in C++ where that can be built, or never, or raise where it cannot."""
    print_passes: bool
    """Print each graph that is compiled, after each of the backend's passes."""
    skip_passes: tuple[str, ...]
    """The passes to turn off, by name. It accepts one string too, with commas between them."""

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
        object.__setattr__(self, name, _CONVERSIONS[name](value) if name in _CONVERSIONS else value)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _DEFAULTS)})"


def require_choice(name: str, value: object, choices: Collection[Any], hint: str = "") -> None:
    """Refuse a value that the setting does not take."""
    if value not in list(choices):
        raise ValueError(
            f"{value!r} is not a valid {name} (torch_lazy.config.{name} or "
            f"TORCH_LAZY_{name.upper()}); choose from {_listed(choices)}{hint}"
        )


def set_check(name: str, check: Callable[[Any], object]) -> None:
    """Supply the check of a setting whose valid values this module cannot know."""
    _CHECKS[name] = check


def _listed(names: Collection[Any]) -> str:
    return ", ".join(map(repr, names))


def _check_folder(value: object) -> None:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ValueError(f"{value!r} is not a valid cache_dir; give the path of a folder")


def _check_amount(name: str, unit: str, value: Any) -> None:
    try:
        is_valid = not isinstance(value, bool) and 0 < float(value) < 1e18
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"{value!r} is not a valid {name}; give a positive number of {unit}")


def names_in(value: Any) -> tuple[str, ...]:
    is_list = isinstance(value, Collection) and not isinstance(value, str)
    names = value if is_list else str(value).split(",")
    return tuple(sorted({str(name).strip() for name in names} - {""}))


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "cache_dir": lambda value: Path(value).expanduser(),
    "cache_bytes": lambda value: int(float(value)),
    "compile_timeout": lambda value: min(float(value), 1e6),  # No longer wait can be asked for.
    "print_passes": lambda value: bool(int(value)),
    "skip_passes": names_in,
}

_CHECKS: dict[str, Callable[[Any], object]] = {
    "compile": lambda value: require_choice("compile", value, ["background", "blocking"]),
    "compile_timeout": lambda value: _check_amount("compile_timeout", "seconds", value),
    "cache_dir": _check_folder,
    "cache_bytes": lambda value: _check_amount("cache_bytes", "bytes", value),
    "check": lambda value: require_choice("check", value, ["first", "off", "on"]),
    "native": lambda value: require_choice("native", value, NATIVE_CHOICES),
    "print_passes": lambda value: require_choice("print_passes", value, [False, True, "0", "1"]),
    "rng": lambda value: require_choice("rng", value, ["eager", "fused"]),
}

chosen_settings: set[str] = set()
"""The settings that no longer have their default merely by omission."""

config = Config()
