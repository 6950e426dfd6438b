"""A fixed place in one arena for each temporary of Inductor's `call`.

malloc leaves holes between aligned blocks, which can take more memory than the tensors do.
"""

import ast
from dataclasses import dataclass, field

import torch

from torch_lazy._torch.dispatch import op_named, schema_of
from torch_lazy.memory import allocator

MAX_BYTES = 512 << 20
OWN_MAPPING_BYTES = 32 << 20
"""malloc gives a block this large pages of its own, so it leaves no hole in the heap."""
_ALIGNMENT = 64

_KEEPS_NOTHING = ("cpp_fused", "extern_kernels.", "assert_size_stride", "assert_alignment")


@dataclass(eq=False)
class _Block:
    statement: ast.Assign
    arguments: list[ast.expr]
    dtype: torch.dtype
    nbytes: int
    first: int
    last: int
    """The statements that make it and that use it last, by any name."""
    escapes: bool = False
    offset: int = field(init=False)


def plan_memory(call: ast.FunctionDef) -> None:
    """Rewrite `call` to take its temporaries from `arena(nbytes)`."""
    placed = _placed([each for each in _blocks(call.body) if not each.escapes])
    if not placed:
        return
    for block in placed:
        shape, stride, _ = map(ast.unparse, block.arguments)
        place = (
            f"{_arena_of(block.dtype)}, {shape}, {stride}, {block.offset // block.dtype.itemsize}"
        )
        block.statement.value = ast.parse(f"reinterpret_tensor({place})", mode="eval").body
    start = [f"scratch = arena({max(each.offset + each.nbytes for each in placed)})"]
    start += sorted({f"{_arena_of(x.dtype)} = scratch.view({x.dtype})" for x in placed})
    call.body[:0] = ast.parse("\n".join(start)).body


def _arena_of(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "scratch_")


def _blocks(statements: list[ast.stmt]) -> list[_Block]:
    """A block escapes if it is returned, or given to anything that is not known to let go of it."""
    by_name: dict[str, _Block] = {}
    for time, statement in enumerate(statements):
        if isinstance(statement, ast.Delete):
            continue
        names = (each.id for each in ast.walk(statement) if isinstance(each, ast.Name))
        used = [by_name[name] for name in names if name in by_name]
        for block in used:
            block.last = time
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("empty_strided_cpu"), arguments)):
                if block_made := _block(statement, arguments, time):
                    by_name[name] = block_made
            case ast.Assign(
                [ast.Name(name)],
                ast.Name(base) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(base), *_]),
            ) if name not in by_name:
                if base in by_name:
                    by_name[name] = by_name[base]
            case ast.Assign(value=ast.Call() as call) | ast.Expr(ast.Call() as call) if (
                _keeps_nothing(call)
            ):
                pass
            case _:
                for block in used:
                    block.escapes = True
    return list(dict.fromkeys(by_name.values()))


def _block(statement: ast.Assign, arguments: list[ast.expr], time: int) -> _Block | None:
    """None if its size is symbolic or nil, or if malloc would give it pages of its own."""
    try:
        shape, stride = map(ast.literal_eval, arguments[:2])
    except ValueError:
        return None
    dtype = getattr(torch, ast.unparse(arguments[2]).removeprefix("torch."))
    nbytes = allocator.extent_of(shape, stride) * dtype.itemsize
    nbytes += -nbytes % _ALIGNMENT
    if 0 in shape or nbytes >= OWN_MAPPING_BYTES:
        return None
    return _Block(statement, arguments, dtype, nbytes, time, time)


def _keeps_nothing(call: ast.Call) -> bool:
    """Whether its results are new, and it reads no storage beyond its arguments' own elements."""
    function = ast.unparse(call.func)
    name = function.removeprefix("torch.ops.")
    if not name.startswith(("aten.", "torch_lazy.")):
        return function.startswith(_KEEPS_NOTHING)
    # `as_strided` and the scatters read the whole storage; `unsafe` views do not declare an alias.
    if name.count(".") != 2 or "as_strided" in name or "unsafe" in name or "scatter" in name:
        return False
    returns = schema_of(op_named(name.replace(".", "::", 1))).returns
    return not any(each.alias_info for each in returns)


def _placed(blocks: list[_Block]) -> list[_Block]:
    """Largest first, each in the lowest gap among those that are alive with it."""
    placed: list[_Block] = []
    for block in sorted(blocks, key=lambda each: -each.nbytes):
        others = (x for x in placed if x.first <= block.last and block.first <= x.last)
        block.offset = 0
        for other in sorted(others, key=lambda each: each.offset):
            if block.offset + block.nbytes <= other.offset:
                break
            block.offset = max(block.offset, other.offset + other.nbytes)
        if block.offset + block.nbytes <= MAX_BYTES:
            placed.append(block)
    return placed
