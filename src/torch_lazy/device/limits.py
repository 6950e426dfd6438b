"""Errors for what the lazy device cannot do, in place of PyTorch's lists of dispatch keys."""

import functools
from typing import Any, NoReturn

import torch

from torch_lazy._torch import dispatch, storages

_move = dispatch.aten._to_copy.default

_ADVICE = {
    "SparseLazy": (
        "sparse tensors; keep them on the CPU or call to_dense(), and for an embedding's "
        "gradients pass sparse=False"
    ),
    "SparseCsrLazy": "sparse tensors; keep them on the CPU or call to_dense()",
    "NestedTensorLazy": "strided nested tensors; use layout=torch.jagged, or pad them",
    "QuantizedLazy": "quantized tensors; keep them on the CPU or call dequantize()",
}


def _refuse(advice: str, op: dispatch.Op, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{op.name()}: the lazy device has no {advice}")


def _refuse_dlpack(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise BufferError("a lazy tensor has no memory to export through DLPack; export tensor.cpu()")


def install() -> None:
    for key, advice in _ADVICE.items():
        dispatch.register_fallback(key, functools.partial(_refuse, advice))
        # Its composite definition would win over the fallback.
        dispatch.register_kernel(_move.name(), key, functools.partial(_refuse, advice, _move))
    for name in ("__dlpack__", "__dlpack_device__"):
        storages.override(torch.Tensor, name, _refuse_dlpack)
