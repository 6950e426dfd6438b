"""The `_foreach_*` ops that optimizers spend their time in, recorded tensor by tensor.

PyTorch's own loops give the same tape, but go through the dispatcher again for each tensor.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from torch_lazy._torch.dispatch import Kernel, composite_kernel, op_named
from torch_lazy.device.kernels import recorder_for

# Each op's overloads, and the overload of the plain op that each one loops over.
_ARITHMETIC = {"Scalar": "Scalar", "ScalarList": "Scalar", "List": "Tensor"}
_WITH_VALUE = {"Scalar": "default", "ScalarList": "default"}
_OVERLOADS = {
    "add": _ARITHMETIC,
    "addcdiv": _WITH_VALUE,
    "addcmul": _WITH_VALUE,
    "div": _ARITHMETIC,
    "lerp": {"Scalar": "Scalar"},
    "mul": _ARITHMETIC,
    "sqrt": {"default": "default"},
}
_device_of = attrgetter("device")
_is_inference = torch.Tensor.is_inference


def _looping(name: str, plain_name: str) -> tuple[str, Kernel]:
    op, record = op_named(name), recorder_for(op_named(plain_name))
    stock, in_place, takes_value = composite_kernel(op), "_." in plain_name, "addc" in name

    def kernel(*args: Any, **keywords: Any) -> Any:
        if not _is_regular([each for each in args if isinstance(each, list)]):
            return stock(*args, **keywords)
        if in_place:
            # What the dispatcher would have done for each tensor.
            if not torch.is_inference_mode_enabled() and any(map(_is_inference, args[0])):
                return stock(*args, **keywords)
            torch.autograd.graph.increment_version(args[0])
        columns = [each if isinstance(each, list) else [each] * len(args[0]) for each in args]
        rows = zip(*columns, strict=True)
        if takes_value and len(args) == 4:
            results = [record(x, a, b, value=value) for x, a, b, value in rows]
        else:
            results = [record(*row, **keywords) for row in rows]
        return None if in_place else results

    return op.name(), kernel


def _is_regular(lists: Sequence[list[Any]]) -> bool:
    """Whether the lists are equally long and not empty, and their tensors on one device."""
    tensors = chain.from_iterable(x for x in lists if x and isinstance(x[0], torch.Tensor))
    lengths = set(map(len, lists))
    return len(lengths) == 1 and 0 not in lengths and len(set(map(_device_of, tensors))) == 1


KERNELS: dict[str, Kernel] = dict(
    _looping(f"aten::_foreach_{name}{suffix}.{overload}", f"aten::{name}{suffix}.{plain}")
    for name, overloads in _OVERLOADS.items()
    for overload, plain in overloads.items()
    for suffix in ("", "_")
)
