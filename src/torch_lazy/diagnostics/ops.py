"""How each ATen op is treated: by the device, by shape inference and by each backend."""

import fnmatch
from collections.abc import Iterator, Sequence

from torch_lazy._torch import dispatch
from torch_lazy.backends.base import Backend
from torch_lazy.device import kernels
from torch_lazy.trace.ops.operator import Operator, operator_for


def rows(patterns: Sequence[str], backends: dict[str, Backend | None]) -> Iterator[list[str]]:
    """A header, then a row for each overload whose name or family matches a pattern."""
    yield ["op", "recorded", "shapes", *backends]
    keys = "CPU", *dispatch.COMPOSITE_KEYS
    for name in sorted(set().union(*map(dispatch.names_with_kernel, keys))):
        short = name.removeprefix("aten::")
        spellings = (short, short.partition(".")[0])
        if patterns and not any(fnmatch.filter(spellings, each) for each in patterns):
            continue
        operator = operator_for(dispatch.op_named(name))
        recorded, shapes = _on_device(name, operator)
        reaches = recorded == "yes"
        yield [
            short,
            recorded,
            shapes,
            *(_in(b, operator) if reaches else "-" for b in backends.values()),
        ]


def _on_device(name: str, operator: Operator) -> tuple[str, str]:
    is_generated = name in kernels.generated
    if not is_generated and operator.op.is_view:
        return "view", "-"
    if operator.is_random and (is_generated or name in kernels.hand_written):
        return "draw", "-"
    if is_generated and not operator.recordable and not operator.has_shape_function:
        return "fallback", "running it"
    if is_generated or (name in kernels.hand_written and operator.recordable):
        if operator.has_shape_function:
            return "yes", "shape function"
        return "yes", "meta kernel" if operator.has_meta_kernel else "real kernel"
    return "device kernel" if name in kernels.hand_written else "as other ops", "-"


def _in(backend: Backend | None, operator: Operator) -> str:
    if backend is None:
        return "interpreted"
    op = (operator.functional or operator).op
    if op in backend.decompositions():
        return "decomposed"
    supported = backend.supported_ops()
    return "compiled" if supported is None or op in supported else "fallback"
