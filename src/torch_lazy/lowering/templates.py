"""A program as a shape template and integers. Only the integers change with its sizes.

Sizes of 0 and 1 belong to the template, since broadcasting and layouts treat them specially.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch_lazy._torch.dispatch import size_arguments
from torch_lazy.trace.ops.operator import Operator
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage.layout import Layout

_SIZE = "#"
_AT_MOST_TWO = functools.partial(min, 2)


def split(program: Program) -> tuple[tuple[Any, ...], list[tuple[int, ...]]]:
    """The template, whose repr is the same in every process; each input's and op's integers."""
    instructions = program.instructions
    parts = [_of_layout(program.layouts[slot]) for slot in program.inputs]
    parts += [_of_signature(each.signature) for each in instructions]
    templates, integers = zip(*parts, strict=True) if parts else ((), ())
    wiring = tuple(itertools.chain.from_iterable([each.slots for each in instructions]))
    return (templates, tuple(program.inputs), wiring), list(integers)


def with_integers(program: Program, integers: Sequence[Sequence[Any]]) -> Program:
    """The program of the same template that has these integers, which may be symbolic."""
    result = copy.copy(program)
    result.layouts, result.instructions = list(program.layouts), []
    for slot, own in zip(program.inputs, integers, strict=False):
        result.layouts[slot] = _resized(program.layouts[slot], iter(own))
    for each, own in zip(program.instructions, integers[len(program.inputs) :], strict=True):
        signature = _resized_signature(each.signature, iter(own))
        for slot, layout in zip(each.results, signature.results, strict=True):
            result.layouts[slot] = layout
        result.instructions.append(dataclasses.replace(each, signature=signature))
    return result


def _of_layout(layout: Layout) -> tuple[Any, tuple[int, ...]]:
    if layout.parts is None:
        template = layout.dtype, tuple(map(_AT_MOST_TWO, layout.shape)), layout.conj, layout.neg
        layout.parts = _text(template), layout.shape + layout.stride
    return layout.parts


_text = functools.lru_cache(maxsize=4096)(repr)


def _of_signature(signature: Signature) -> tuple[Any, tuple[int, ...]]:
    if signature.parts is not None:
        return signature.parts
    integers: list[int] = []

    def template_of(item: Any) -> Any:
        if item.__class__ is Layout:
            template, own = _of_layout(item)
            integers.extend(own)
            return template
        return [template_of(each) for each in item] if isinstance(item, (tuple, list)) else item

    def masked(item: Any) -> Any:
        if item.__class__ is int:
            integers.append(item)
            return _SIZE
        return [masked(each) for each in item] if isinstance(item, (tuple, list)) else item

    operator, arguments = signature.operator, list(signature.arguments)
    layouts = template_of(signature.operands), template_of(signature.returns)
    for position in _size_positions(operator):
        arguments[position] = masked(arguments[position])
    template = (
        operator.op.name(),
        signature.default_dtype,
        signature.flags.digest,
        layouts,
        arguments,
    )
    signature.parts = repr(template), tuple(integers)
    return signature.parts


@functools.cache
def _size_positions(operator: Operator) -> list[int]:
    names = {"start", "end"} if operator.family == "arange" else size_arguments(operator.op)
    return [i for i, each in enumerate(operator.parameters) if each.name in names]


def _resized(layout: Layout, integers: Iterator[Any]) -> Layout:
    shape, stride = (tuple(itertools.islice(integers, len(layout.shape))) for _ in range(2))
    return Layout(layout.dtype, shape, stride, layout.conj, layout.neg)


def _resized_signature(signature: Signature, integers: Iterator[Any]) -> Signature:
    made: list[Layout] = []

    def layouts_in(item: Any) -> Any:
        if item.__class__ is Layout:
            made.append(_resized(item, integers))
            return made[-1]
        return type(item)(map(layouts_in, item)) if isinstance(item, (tuple, list)) else item

    def sizes_in(item: Any) -> Any:
        if item.__class__ is int:
            return next(integers)
        return [sizes_in(each) for each in item] if isinstance(item, (tuple, list)) else item

    result = copy.copy(signature)
    result.operands, result.arguments = layouts_in(signature.operands), list(signature.arguments)
    made.clear()
    result.returns = layouts_in(signature.returns)
    result.results, result.result, result.parts = tuple(made), None, None
    for position in _size_positions(signature.operator):
        result.arguments[position] = sizes_in(result.arguments[position])
    return result
