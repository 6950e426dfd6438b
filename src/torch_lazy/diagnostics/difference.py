"""How a new graph differs from the nearest one that was known before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.trace.ops.signature import Number
from torch_lazy.trace.program import Instruction
from torch_lazy.trace.storage.layout import Layout

# Without a graph of the very same ops, only this many of the latest are searched.
_CANDIDATES = 32

_SIZES = (
    "Nothing on Inductor, which compiles one graph for all sizes. Otherwise pad or bucket this "
    "size, so that a few shapes repeat."
)
_STRIDES = "Give this tensor the same layout in every step, for instance with .contiguous()."
_TYPES = "Keep the dtype, and each number's Python type, the same in every step."
_ARGUMENTS = "This argument is part of the graph. Keep it fixed, or limit it to a few values."
_OTHER_OPS = (
    "Nothing, if this happens only in the first steps. Otherwise keep Python's branches and reads "
    "the same from step to step, for instance with torch.where."
)


@dataclass(frozen=True, slots=True)
class Difference:
    site: str
    text: str
    fix: str


def describe_new(entry: Entry, earlier: Sequence[Entry]) -> Difference:
    ops = _ops(entry)
    alike = [
        x for x in earlier if len(x.lines) == len(ops) and x.op_names_hash == entry.op_names_hash
    ]
    candidates = (alike or earlier)[-_CANDIDATES:]
    nearest = max(reversed(candidates), key=lambda x: _closeness(entry, x), default=None)
    if nearest is None:
        site = entry.lines[0] if ops else entry.cut_site
        return Difference(site, "it is the first graph", "Nothing, if it repeats or is set-up.")

    against = f"against graph {nearest.number}"
    new, old = entry.program.instructions, nearest.program.instructions
    for mine, theirs, line in zip(new, old, entry.lines, strict=False):
        if found := _compare(theirs, mine):
            return Difference(line, f"{against}, {found[0]}", found[1])
    if len(new) > len(old):
        text = f"{against}, it goes on with {_name(new[len(old)])} where that was cut"
        return Difference(entry.lines[len(old)], text, _OTHER_OPS)
    if len(new) < len(old):
        text = f"{against}, it is cut where that went on with {_name(old[len(new)])}"
        return Difference(entry.cut_site, text, _OTHER_OPS)
    for mine, line in zip(new, entry.lines, strict=True):
        for slot in (x for x in mine.slots if x is not None):
            bases = nearest.program.layouts[slot], entry.program.layouts[slot]
            if found := _compare_layouts(*bases):
                text = f"{against}, in the base of a view that {_name(mine)} takes, {found[0]}"
                return Difference(line, text, found[1])
    return Difference(
        entry.cut_site, f"{against}, its device or the executor's key differs", "Nothing."
    )


def _ops(entry: Entry) -> list[object]:
    return [each.signature.operator for each in entry.program.instructions]


def _closeness(entry: Entry, other: Entry) -> tuple[int, int]:
    """How many leading ops are the same, and how many of those are the same call."""
    same_ops = same_calls = 0
    for a, b in zip(entry.program.instructions, other.program.instructions, strict=False):
        if a.signature.operator is not b.signature.operator:
            break
        same_ops += 1
        same_calls += a.signature is b.signature
    return same_ops, same_calls


def _name(instruction: Instruction) -> str:
    return f"aten::{instruction.signature.operator.name}"


def _compare(old: Instruction, new: Instruction) -> tuple[str, str] | None:
    a, b, name = old.signature, new.signature, _name(new)
    if a is b:
        return None if old.slots == new.slots else (f"{name} reads other tensors", _OTHER_OPS)
    if a.operator is not b.operator:
        return f"the op was {a.operator.op.name()}, is now {b.operator.op.name()}", _OTHER_OPS
    for (position, before), (_, after) in zip(a.places, b.places, strict=True):
        where = f"in {name}'s argument '{b.operator.parameters[position].name}'"
        olds, news = a.operands[before], b.operands[after]
        olds, news = (olds, news) if isinstance(after, slice) else ([olds], [news])
        if len(olds) != len(news):
            return f"{where}, the number of tensors was {len(olds)}, is now {len(news)}", _SIZES
        for x, y in zip(olds, news, strict=True):
            if isinstance(x, Layout) and isinstance(y, Layout):
                if found := _compare_layouts(x, y):
                    return f"{where}, {found[0]}", found[1]
            elif _kind(x) != _kind(y):
                return f"{where}, the value was {_kind(x)}, is now {_kind(y)}", _TYPES
    for parameter, x, y in zip(b.operator.parameters, a.arguments, b.arguments, strict=True):
        where = f"in {name}'s argument '{parameter.name}'"
        are_lists = isinstance(x, list | tuple) and isinstance(y, list | tuple)
        if parameter.name in ("size", "output_size") and are_lists and list(x) != list(y):
            return f"{where}, {_compare_shapes(x, y)}", _SIZES
        if repr(x) != repr(y):
            return f"{where}, the value was {x!r}, is now {y!r}", _ARGUMENTS
    if a.default_dtype is not b.default_dtype:
        return f"the default dtype was {a.default_dtype}, is now {b.default_dtype}", _TYPES
    for flag, now in b.flags.values.items():
        if (was := a.flags.values.get(flag)) != now:
            return f"PyTorch's flag {flag} was {was}, is now {now}", _ARGUMENTS
    return None


def _kind(operand: object) -> str:
    if isinstance(operand, Number):
        return f"a Python {operand.kind.__name__}"
    return "None" if operand is None else "a tensor"


def _compare_layouts(old: Layout, new: Layout) -> tuple[str, str] | None:
    if old.dtype is not new.dtype:
        return f"the dtype was {old.dtype}, is now {new.dtype}", _TYPES
    if old.shape != new.shape:
        return _compare_shapes(old.shape, new.shape), _SIZES
    if old.stride != new.stride:
        return f"the strides were {old.stride}, are now {new.stride}", _STRIDES
    return None if old is new else ("the conjugate or negative bit changed", _STRIDES)


def _compare_shapes(old: Sequence[int], new: Sequence[int]) -> str:
    if len(old) != len(new):
        return f"the shape was {list(old)}, is now {list(new)}"
    sizes = enumerate(zip(old, new, strict=True))
    return " and ".join(f"dimension {d} was {a}, is now {b}" for d, (a, b) in sizes if a != b)
