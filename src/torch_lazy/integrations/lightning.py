"""Lightning on the lazy device: `Trainer(strategy=LazyStrategy())`."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from torch_lazy import metrics
from torch_lazy.device.module import current_device, mark_step

__all__ = ["LazyStrategy"]


class _LazyAccelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        pass

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        """torch_lazy's counters, for `DeviceStatsMonitor`."""
        return {name: metrics.counter_value(name) for name in metrics.counter_names()}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices not in (1, "1"):
            raise ValueError(
                f"LazyStrategy trains on one device, but got Trainer(devices={devices!r}); leave "
                "that out, and choose the device with LazyStrategy('lazy:N')"
            )
        return 1

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("lazy")]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "lazy"


class LazyStrategy(SingleDeviceStrategy):
    """Fits, validates, tests and predicts on one lazy device, with one step for each batch."""

    strategy_name = "lazy"

    def __init__(self, device: torch.device | str = "lazy") -> None:
        device = torch.device(device)
        if device.type != "lazy":
            raise ValueError(f"LazyStrategy needs a lazy device, but got {str(device)!r}")
        ordinal = current_device() if device.index is None else device.index
        super().__init__(torch.device("lazy", ordinal), accelerator=_LazyAccelerator())

    def setup(self, trainer: Trainer) -> None:
        # Lightning aims mixed precision at CUDA for every accelerator that it does not know.
        plugin = self.precision_plugin
        if isinstance(plugin, MixedPrecision) and plugin.device != "lazy":
            plugin.device = "lazy"
            if plugin.scaler is not None:
                plugin.scaler = torch.amp.GradScaler("lazy")
        super().setup(trainer)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        # Every loop calls this first, so the step before includes its logging and callbacks.
        mark_step(self.root_device)
        return super().batch_to_device(batch, *args, **kwargs)

    def teardown(self) -> None:
        mark_step(self.root_device)
        super().teardown()
