"""What makes "lazy" a PyTorch device: its kernels, transfers, and the `torch.lazy` module.

Imports `runtime` and the packages that it imports.
"""

from torch_lazy._torch import patches
from torch_lazy.device import (
    attention,
    autocast,
    cuda,
    foreach,
    hooks,
    kernels,
    limits,
    module,
    norms,
    optimizers,
    random_ops,
    recurrent,
    rewrites,
    saving,
    storage,
    storage_methods,
    transfers,
    views,
)


def install() -> None:
    """Register the device with PyTorch. Called once, by `import torch_lazy`."""
    patches.claim_lazy_key()
    kernels.install(
        each.KERNELS
        for each in (
            attention,
            random_ops,
            foreach,
            norms,
            optimizers,
            recurrent,
            rewrites,
            storage,
            transfers,
            views,
        )
    )
    for each in (autocast, cuda, hooks, limits, saving, storage_methods):
        each.install()
    patches.use_foreach_optimizers()
    patches.allow_fused_optimizers()
    patches.register_device_module(module)
