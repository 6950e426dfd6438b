"""The settings under which a graph was recorded, for the process that compiles it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from torch_lazy._torch import flags
from torch_lazy.config import config
from torch_lazy.memory import hardware


@dataclass(frozen=True, slots=True)
class Settings:
    threads: int
    default_dtype: torch.dtype
    flags: flags.Flags
    skip_passes: tuple[str, ...] = field(default_factory=lambda: config.skip_passes)
    device: torch.device = field(default_factory=lambda: hardware.device)

    def apply(self) -> None:
        """Only in a worker."""
        if self.device != hardware.device:
            hardware.use_gpu(self.device.index)
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        self.flags.apply()
        config.skip_passes = self.skip_passes


_local = threading.local()


@contextlib.contextmanager
def compiling_under(settings: Settings) -> Iterator[None]:
    """By the time of a compile in the background, the user's thread may have set others."""
    _local.settings = settings
    try:
        yield
    finally:
        _local.settings = None


def of_this_compile() -> Settings:
    own: Settings | None = getattr(_local, "settings", None)
    return own or Settings(torch.get_num_threads(), torch.get_default_dtype(), flags.current)
