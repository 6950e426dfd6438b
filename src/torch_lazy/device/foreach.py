"""The `_foreach_*` ops that optimizers spend their time in, each recorded in one go.

PyTorch's own loops record the same ops, but go through the dispatcher again for each tensor.
"""

from typing import Any

import torch

from torch_lazy._torch.dispatch import Kernel, composite_kernel, op_named
from torch_lazy.device.kernels import hand_written, recorder_for
from torch_lazy.trace.foreach import Batcher
from torch_lazy.trace.ops.operator import Kind, operator_for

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
_is_inference = torch.Tensor.is_inference


def _batched(name: str, plain_name: str) -> tuple[str, Kernel]:
    op, plain = op_named(name), op_named(plain_name)
    stock, in_place = composite_kernel(op), "_." in plain_name
    batcher = Batcher(recorder_for(plain))

    def kernel(*args: Any, **keywords: Any) -> Any:
        operator = operator_for(plain)
        arguments = operator.flatten(args, keywords)
        count = sum(each.kind is Kind.TENSOR for each in operator.parameters)
        length = len(args[0])
        columns = [each if isinstance(each, list) else [each] * length for each in arguments]
        is_regular = length and set(map(len, columns)) == {length}
        # Only the dispatcher raises for this.
        if in_place and not torch.is_inference_mode_enabled() and any(map(_is_inference, args[0])):
            is_regular = False
        results = batcher.record(columns[:count], columns[count:]) if is_regular else None
        if results is None:
            return stock(*args, **keywords)
        if not in_place:
            return results
        torch.autograd.graph.increment_version(args[0])
        return None

    return op.name(), kernel


BATCHED = dict(
    _batched(f"aten::_foreach_{name}{suffix}.{overload}", f"aten::{name}{suffix}.{plain}")
    for name, overloads in _OVERLOADS.items()
    for overload, plain in overloads.items()
    for suffix in ("", "_")
)
hand_written |= BATCHED
