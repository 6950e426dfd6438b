"""The library calls in Inductor's code: matmuls and convolutions."""

from typing import Any

import torch

from torch_lazy.backends.inductor.cpu import matmul


class Kernels:
    mm = staticmethod(matmul.mm)
    bmm = staticmethod(torch.bmm)
    addmm = staticmethod(matmul.addmm)
    baddbmm = staticmethod(torch.baddbmm)
    convolution = staticmethod(torch.convolution)

    def __getattr__(self, name: str) -> Any:
        from torch_lazy._torch.inductor import codegen

        return codegen.extern_kernel(name)
