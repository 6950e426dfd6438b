"""Hugging Face's libraries keep lists of devices. These patches add ours, when each is imported."""

import abc
import functools
from typing import Any

import torch

from torch_lazy._torch.imports import rebind, when_imported
from torch_lazy._torch.tensors import names_lazy
from torch_lazy.integrations import trainer


def install() -> None:
    when_imported("safetensors", _let_safetensors_load)
    when_imported("transformers.integrations.hub_kernels", _skip_hub_kernels)
    trainer.install()


class _Moving:
    """An open file, or a slice of one, whose tensors are moved to a device."""

    def __init__(self, source: Any, device: Any) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_Moving":
        self._source.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._source[index].to(self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name), self._device)


def _let_safetensors_load(module: Any) -> None:
    stock = module.safe_open

    def open_file(_: type, filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if not names_lazy(device) or framework not in ("pt", "torch", "pytorch"):
            return stock(filename, framework, *args, **kwargs)
        kwargs.pop("device", None)
        return _Moving(stock(filename, framework, "cpu", *args[1:], **kwargs), device)

    # A class, as the stock one is, which cannot be changed or derived from.
    members = {"__new__": open_file, "__doc__": stock.__doc__, "__module__": module.__name__}
    replacement = abc.ABCMeta(stock.__name__, (), members)
    replacement.register(stock)
    rebind(stock, replacement)


def _skip_hub_kernels(module: Any) -> None:
    """None is written for the lazy device, where the layer's own ops are fused."""
    if (stock := getattr(module, "_kernels_kernelize", None)) is None:
        return

    @functools.wraps(stock)
    def kernelize(model: Any, **options: Any) -> Any:
        return model if names_lazy(options.get("device")) else stock(model, **options)

    module._kernels_kernelize = kernelize
