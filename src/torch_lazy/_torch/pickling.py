"""Pickling graphs and programs, whose ops PyTorch cannot pickle."""

import io
import pickle
import pkgutil
import types
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, op_named


def _read_only(items: dict[Any, Any]) -> Any:
    return types.MappingProxyType(items)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Op):
            return op_named, (value.name(),)
        if isinstance(value, torch.memory_format):
            # Its own way goes through the first module that has imported torch, maybe a script.
            return pkgutil.resolve_name, (str(value),)
        if isinstance(value, types.MappingProxyType):
            return _read_only, (dict(value),)
        return NotImplemented


def dumps(value: Any) -> bytes:
    """What `pickle.loads` reads, in a process that has the same ops."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
