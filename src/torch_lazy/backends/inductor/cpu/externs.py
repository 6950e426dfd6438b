"""The library calls in Inductor's code: matmuls, attention and convolutions."""

from typing import Any

import torch

from torch_lazy.backends.inductor.kernels import ops


class Kernels:
    gemm = staticmethod(ops.gemm)
    attention = staticmethod(ops.attention)
    winograd = staticmethod(ops.winograd)
    linear = staticmethod(ops.linear)
    narrowed = staticmethod(ops.narrowed)
    prepared = staticmethod(ops.prepared)
    mm = staticmethod(torch.mm)
    bmm = staticmethod(torch.bmm)
    addmm = staticmethod(torch.addmm)
    baddbmm = staticmethod(torch.baddbmm)
    convolution = staticmethod(torch.convolution)

    def __getattr__(self, name: str) -> Any:
        from torch_lazy._torch.inductor import codegen

        return codegen.extern_kernel(name)
