"""A script that shows a backend's fault, with its data inside it."""

import base64
import io
import os
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

import torch

from torch_lazy.lowering.subprogram import Subprogram
from torch_lazy.runtime.compile.build import Compiler
from torch_lazy.trace.storage.layout import Layout

_TEMPLATE = """\
# {description!r}
import base64
import importlib
import io
import sys
import tempfile
from cmath import inf, infj, nan, nanj

import torch

import torch_lazy


{set_up}
torch_lazy.config.backend = {backend!r}
torch_lazy.config.compile = "blocking"
torch_lazy.config.check = "off"
# The usual cache may hold this graph with the op left to PyTorch.
torch_lazy.config.cache_dir = (empty_cache := tempfile.TemporaryDirectory()).name


def view(base, dtype, size, stride, offset, conj, neg):
    view = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, size, stride)
    view = torch.ops.aten._neg_view(view) if neg else view
    return view.conj() if conj else view


def program(device, inputs):
{body}


DATA = {data!r}


def run(device):
    inputs = torch.load(io.BytesIO(base64.b64decode(DATA)), weights_only=True)
    return [each.cpu() for each in program(device, [each.to(device) for each in inputs])]


for got, wanted, (rtol, atol) in zip(run("lazy"), run("cpu"), {tolerances!r}):
    if wanted.is_floating_point() and wanted.itemsize == 1:
        got, wanted = got.float(), wanted.float()
    torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
print("The backend agrees with eager.")
"""


def write(
    subprogram: Subprogram,
    inputs: list[torch.Tensor],
    allowed: Iterable[tuple[float, float]],
    description: str,
    compiler: Compiler,
) -> str:
    """Gives the path of a new file in the temporary folder."""
    saved = io.BytesIO()
    torch.save(inputs, saved)
    script = _TEMPLATE.format(
        description=description,
        set_up=_set_up(compiler),
        backend=compiler.name,
        body="\n".join(f"    {line}" for line in _statements(subprogram)),
        data=base64.b64encode(saved.getvalue()).decode(),
        tolerances=list(allowed),
    )
    descriptor, path = tempfile.mkstemp(prefix="torch_lazy_mismatch_", suffix=".py")
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(script)
    return path


def _set_up(compiler: Compiler) -> str:
    """Registers the backend, if it is not built in and its class can be imported."""
    kind = type(compiler.backend)
    module = sys.modules[kind.__module__]
    if kind.__module__.startswith("torch_lazy."):
        return ""
    if kind.__module__ == "__main__" or not hasattr(module, kind.__qualname__):
        return (
            f"# Its class cannot be imported, so register the backend here: {kind.__qualname__!r}"
        )
    folder = os.path.abspath(module.__file__ or "")
    for _ in range(kind.__module__.count(".") + 1 + hasattr(module, "__path__")):
        folder = os.path.dirname(folder)
    return (
        f"sys.path.append({folder!r})\n"
        f"backend = getattr(importlib.import_module({kind.__module__!r}), {kind.__qualname__!r})\n"
        f"torch_lazy.register_backend({compiler.name!r}, backend)"
    )


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _statements(subprogram: Subprogram) -> list[str]:
    program = subprogram.program
    lines = [f"[{', '.join(f't{slot}' for slot in program.inputs)}] = inputs"]
    for each in program.instructions:
        signature = each.signature
        operands = [
            number if slot is None else _tensor(slot, operand, number, program.layouts[slot])
            for operand, slot, number in zip(
                signature.operands, each.slots, each.numbers_in(subprogram.numbers), strict=True
            )
        ]
        arguments = [
            _Code("device") if isinstance(x, torch.device) else x for x in signature.bind(operands)
        ]
        args, kwargs = signature.operator.split(arguments)
        listed = [*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())]
        targets = _targets(signature.returns, iter(each.results))
        lines.append(f"{targets} = torch.ops.{signature.operator.op}({', '.join(listed)})")
    return [*lines, f"return [{', '.join(f't{slot}' for slot in subprogram.own_outputs)}]"]


def _tensor(slot: int, view: Layout, offset: int, whole: Layout) -> _Code:
    geometry = view.dtype, view.shape, view.stride, offset, view.conj, view.neg
    return _Code(f"t{slot}" if view is whole else f"view(t{slot}, {str(geometry)[1:]}")


def _targets(returns: Any, slots: Any) -> str:
    if isinstance(returns, tuple):
        return f"[{', '.join(_targets(each, slots) for each in returns)}]"
    return f"t{next(slots)}" if isinstance(returns, Layout) else "_"
