"""Patches for `torch.compile` that do not import Dynamo, which takes seconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.meta_utils import MetaConverter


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
