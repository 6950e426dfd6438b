"""Recording ops that have no meta kernel."""

from collections.abc import Callable
from typing import Any

from torch_lazy._torch import dispatch, library
from torch_lazy._torch.tensors import map_tensors
from torch_lazy.device.kernels import recorder_for
from torch_lazy.trace.ops.operator import operator_for
from torch_lazy.trace.storage.layout import Layout


def register_shape_function(op: Any, fn: Callable[..., Any]) -> None:
    """Record `op` from now on, instead of cutting the graph to run it.

    `op` is an overload, a `torch.library.custom_op`, or a name such as "mylib::scale". It must
    have no side effects. `fn` takes its arguments, as tensors without data, and returns empty
    tensors like its results. It also becomes the op's fake kernel, which compilers need.
    """
    op = library.overload_of(op)
    operator = operator_for(op)
    if not callable(fn):
        raise TypeError(f"the shape function of {op} must be callable, but is {fn!r}")
    if op.namespace == "aten" and operator.has_meta_kernel:
        raise ValueError(f"{op} has a meta kernel already, so it takes no shape function")
    is_pure = operator.returned and not (operator.written or operator.is_random or op.is_view)
    if not is_pure or not operator.returns_tensors:
        raise ValueError(
            f"{op} cannot be recorded: it must return new tensors, write to no argument and draw "
            f"no random numbers, but its schema is {dispatch.schema_of(op)}"
        )

    def on_hardware(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(lambda result: Layout.of(result).empty(), fn(*args, **kwargs))

    library.set_fake_kernel(op, on_hardware)
    operator.has_shape_function = True
    if op.namespace != "aten":
        library.set_kernel(op, "Lazy", recorder_for(op))
