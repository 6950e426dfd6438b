"""Calls of our own kernels in Inductor's code. Only a compile imports this."""

from collections.abc import Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.utils import convert_shape_to_inductor


class _Call(ir.ExternKernelOut):
    arguments: Sequence[Any]

    def codegen_args(self) -> list[str]:
        """In their order. Inductor would put all tensors first."""
        tensors = iter(super().codegen_args())
        return [next(tensors) if isinstance(x, ir.IRNode) else repr(x) for x in self.arguments]


def planned_call(name: str, arguments: Sequence[Any], like: Any) -> Any:
    """`extern_kernels.name(*arguments, out=buffer)`, where the tensors may have any strides."""
    sizes = map(convert_shape_to_inductor, (like.shape, like.stride()))
    layout = ir.FixedLayout(like.device, like.dtype, *sizes)  # type: ignore[arg-type]
    if name == "winograd":  # It would copy any other images.
        arguments = [_Call.require_channels_last(_Call.realize_input(arguments[0])), *arguments[1:]]
    inputs = [_Call.realize_input(x) for x in arguments if isinstance(x, ir.IRNode)]
    call = _Call(layout, inputs, python_kernel_name=f"extern_kernels.{name}")
    call.arguments = arguments
    return ir.TensorBox.create(call)
