"""What makes "lazy" a PyTorch device: its kernels, transfers, and the `torch.lazy` module.

Imports `runtime` and the packages that it imports.
"""

from torch_lazy._torch import patches
from torch_lazy.device import (  # noqa: F401  Importing a module enters its kernels.
    attention,
    autocast,
    cuda,
    gpu_attention,
    gpu_recurrent,
    hooks,
    kernels,
    limits,
    masks,
    module,
    native_path,
    norms,
    optimizers,
    peak_memory,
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
    kernels.install()
    for each in (autocast, cuda, hooks, limits, native_path, peak_memory, saving, storage_methods):
        each.install()
    patches.allow_foreach_and_fused_optimizers()
    patches.allow_capturable_optimizers()
    patches.allow_flex_attention()
    patches.allow_generators(random_ops.generator_device)
    patches.register_device_module(module)
