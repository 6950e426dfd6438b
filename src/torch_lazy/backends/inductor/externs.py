"""The library calls in Inductor's code: matrix products and convolutions."""

from typing import Any

import torch

from torch_lazy.backends.inductor import products


class Kernels:
    mm = staticmethod(products.mm)
    bmm = staticmethod(products.bmm)
    addmm = staticmethod(products.addmm)
    baddbmm = staticmethod(torch.baddbmm)
    convolution = staticmethod(torch.convolution)

    def __getattr__(self, name: str) -> Any:
        from torch_lazy._torch import inductor

        return inductor.extern_kernel(name)
