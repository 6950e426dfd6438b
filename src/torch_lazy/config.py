"""The settings object, `torch_lazy.config`."""

import os
from collections.abc import Collection
from typing import Literal


class Config:
    """Each setting is an attribute, and starts from the variable `TORCH_LAZY_<NAME>`."""

    backend: str
    """What runs repeating graphs: "inductor", "interpreter" or a registered name."""
    compile: Literal["background", "blocking"]
    """Compile a graph once it repeats, or every graph at first sight."""
    device_type: Literal["cpu"]
    """The hardware under the lazy device."""
    rng: Literal["eager"]
    """Random numbers are drawn when recorded, by the hardware's own generator."""

    def __init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = os.environ.get(f"TORCH_LAZY_{name.upper()}") or next(iter(choices))
            if name == "backend":
                # A script may register its backend after this import: check the name on use.
                object.__setattr__(self, name, value)
            else:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: str) -> None:
        if name not in _CHOICES:
            raise AttributeError(
                f"torch_lazy.config has no setting {name!r}; its settings are {_listed(_CHOICES)}"
            )
        check_setting(name, value)
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _CHOICES)})"


def check_setting(name: str, value: object) -> None:
    """Refuse a value that the setting does not take."""
    if value not in _CHOICES[name]:
        raise ValueError(
            f"{value!r} is not a valid {name} (torch_lazy.config.{name} or "
            f"TORCH_LAZY_{name.upper()}); choose from {_listed(_CHOICES[name])}"
        )


def allow_backend(name: str) -> None:
    """Make `name` a valid value of `config.backend`."""
    if name not in _CHOICES["backend"]:
        _CHOICES["backend"].append(name)


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


# The first choice is the default.
_CHOICES = {
    "backend": ["inductor", "interpreter"],
    "compile": ["background", "blocking"],
    "device_type": ["cpu"],
    "rng": ["eager"],
}

config = Config()
