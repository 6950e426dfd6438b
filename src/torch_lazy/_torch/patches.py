"""Small changes to PyTorch that make it treat "lazy" as a full device. None affects another."""

import ctypes
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import _get_capturable_supported_devices as _stock_capturable

from torch_lazy._torch.dispatch import names_with_kernel
from torch_lazy._torch.imports import rebind, when_imported
from torch_lazy._torch.tensors import names_lazy

_C: Any = torch._C

_KEY_TAKEN = (
    "torch_lazy and PyTorch's own torch._lazy backend both put their kernels on the Lazy dispatch "
    "key, so one process cannot use both; import torch_lazy.compat before "
    "torch._lazy.ts_backend.init() is called, or remove that call"
)


def claim_lazy_key() -> None:
    """Refuse to share the Lazy key with Lazy Tensor Core, whichever comes first."""
    if names_with_kernel("Lazy"):
        raise RuntimeError(_KEY_TAKEN)

    def refuse() -> None:
        raise RuntimeError(_KEY_TAKEN)

    _C._lazy_ts_backend._init = refuse


def allow_foreach_and_fused_optimizers() -> None:
    """On a device that is not listed, optimizers loop in Python and refuse `fused=True`."""
    modules = ["torch.utils._foreach_utils", "torch.optim.optimizer"]
    _list_lazy("_get_foreach_kernels_supported_devices", [*modules, "torch.optim.swa_utils"])
    _list_lazy("_get_fused_kernels_supported_devices", modules)


def allow_capturable_optimizers() -> None:
    rebind(_stock_capturable, _capturable_devices)


def _capturable_devices(supports_xla: bool = True) -> list[str]:
    return _stock_capturable(supports_xla) + ["lazy"]  # noqa: RUF005  TorchScript compiles this.


def allow_flex_attention() -> None:
    def patch(module: Any) -> None:
        validate = module._validate_device

        def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
            if query.device.type != "lazy":
                validate(query, key, value)

        module._validate_device = validate_others

    when_imported("torch.nn.attention.flex_attention", patch)


def allow_generators(hardware_for: Callable[[torch.device], torch.device]) -> None:
    """Have `torch.Generator("lazy")` give one for another device.

    The class is immutable, and PyTorch's code compares it by identity. So it stays, and gets a
    metaclass in the way that PyTorch's C++ gives it one.
    """
    stock: Any = type(torch.Generator)

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if len(args) + len(kwargs) == 1 and names_lazy(device):
            return stock.__call__(cls, hardware_for(torch.device(str(device))))
        return stock.__call__(cls, *args, **kwargs)

    metaclass: Any = ctypes.py_object(type("GeneratorMeta", (stock,), {"__call__": construct}))
    ctypes.pythonapi.Py_IncRef(metaclass)
    type_field = id(torch.Generator) + object.__basicsize__ - ctypes.sizeof(metaclass)
    ctypes.py_object.from_address(type_field).value = metaclass.value


def _list_lazy(function: str, module_names: list[str]) -> None:
    """Add "lazy" to a list of devices, in its own module and in those that imported it by name."""
    modules = [importlib.import_module(name) for name in module_names]
    original = getattr(modules[0], function)
    for module in modules:
        setattr(module, function, lambda: [*original(), "lazy"])


def register_device_module(module: ModuleType) -> None:
    """Make the module `torch.lazy`, where checkpointing and `fork_rng` look for it."""
    torch._register_device_module("lazy", module)


def declare_own_generator(module: ModuleType) -> None:
    """Checkpointing restores the CPU's generator, and a device's only if its module has this."""
    vars(module)["_initialized"] = True


def on_manual_seed(listener: Callable[[int], None]) -> None:
    """`torch.manual_seed` and `torch.seed` reach a device outside core only through this."""
    random: Any = torch.random
    original = random._seed_custom_device

    def seed_devices(seed: int) -> None:
        original(seed)
        listener(int(seed))

    random._seed_custom_device = seed_devices
