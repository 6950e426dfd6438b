"""Inductor's `call` as a list of steps, which `native/wrapper.h` runs without Python.

A step is a tuple that starts with its kind and the register that it sets. Sizes are positions in a
table of integers, so a list serves every shape. What has no kind of its own is left to a lambda.
"""

import ast
import contextlib
import marshal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy._torch.dispatch import op_named, schema_of

_EXTERNS = frozenset({"addmm", "baddbmm", "bmm", "convolution", "mm"})
_PREPARED = ast.parse("extern_kernels.prepared", mode="eval").body
_NARROWED = ast.parse("extern_kernels.narrowed", mode="eval").body
_NOWHERE = 0
"""The register for a result that nothing reads. Between statements it holds no tensor."""


@dataclass(frozen=True, slots=True)
class Steps:
    steps: list[tuple[Any, ...]]
    registers: int
    outputs: list[int]
    bytecode: bytes
    """It defines `integers`, from the symbols to the table, and `lambdas`."""


class _Unknown(Exception):
    """A statement or an argument that the translation does not cover."""


def steps_of(call: ast.FunctionDef, symbols: int, kinds: Mapping[str, str]) -> Steps | None:
    """`kinds` has a letter for each argument of each kernel. None if only Python can run it."""
    translation = _Translation(symbols, kinds)
    try:
        for statement in call.body:
            translation.add(statement)
    except _Unknown:
        return None
    return translation.finished()


class _Translation:
    def __init__(self, symbol_count: int, kinds: Mapping[str, str]) -> None:
        self._symbol_count, self._kinds = symbol_count, kinds
        self._steps: list[tuple[Any, ...]] = []
        self._registers = {"": _NOWHERE}
        self._temporaries: list[int] = []
        self._outputs: list[int] = []
        self._symbols: list[str] = []
        self._derived: dict[str, str] = {}
        """The integers that have names, each with its expression."""
        self._integers: dict[str, int] = {}
        self._lambdas: list[str] = []

    def finished(self) -> Steps:
        lines = [f"def integers({', '.join(self._symbols)}):"]
        lines += [f"    {name} = {value}" for name, value in self._derived.items()]
        lines.append(f"    return [{', '.join(self._integers)}]")
        lines.append(f"lambdas = [{', '.join(self._lambdas)}]")
        bytecode = marshal.dumps(compile("\n".join(lines), "<inductor>", "exec"))
        return Steps(self._steps, len(self._registers), self._outputs, bytecode)

    def add(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Name("args")):
                names = [ast.unparse(each) for each in targets]
                count = len(names) - self._symbol_count
                self._symbols = names[count:]
                self._steps += [("input", self._register(names[i]), i) for i in range(count)]
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("args"), "clear"))):
                pass
            case ast.Assign([ast.Name(name)], value) if name.startswith(("buf", "scratch")):
                self._evaluate(value, name)
            case ast.Assign([ast.Name(name)], value) if name not in self._derived:
                self._derived[name] = self._integer_text(value)
            case ast.Expr(value):
                self._evaluate(value, "")
                if self._steps[-1][0] in ("lambda", "op"):
                    self._temporaries.append(_NOWHERE)
            case ast.Delete(targets):
                names = [ast.unparse(each) for each in targets]
                self._steps += [("free", self._registers[x]) for x in names if x in self._registers]
            case ast.Return(ast.Tuple(values)):
                self._outputs = [self._operand(each) for each in values]
                return
            case _:
                raise _Unknown
        self._steps += [("free", each) for each in self._temporaries]
        self._temporaries.clear()

    def _register(self, name: str) -> int:
        return self._registers.setdefault(name, len(self._registers))

    def _operand(self, value: ast.expr) -> int:
        if isinstance(value, ast.Name) and value.id in self._registers:
            return self._registers[value.id]
        self._temporaries.append(self._register(name := f"#{len(self._temporaries)}"))
        self._evaluate(value, name)
        return self._registers[name]

    def _integer_text(self, value: ast.expr) -> str:
        if not self._registers.keys().isdisjoint(_names_in(value)):
            raise _Unknown
        return ast.unparse(value)

    def _integer(self, value: ast.expr) -> int:
        return self._integers.setdefault(self._integer_text(value), len(self._integers))

    def _geometry(self, *tuples: ast.Tuple) -> list[list[int]]:
        return [[*map(self._integer, each.elts)] for each in tuples]

    def _evaluate(self, value: ast.expr, target: str) -> None:
        kind, *details = self._known_step(value) or self._lambda_step(value)
        self._steps.append((kind, self._register(target), *details))

    def _known_step(self, value: ast.expr) -> tuple[Any, ...] | None:
        match value:
            case ast.Name(name) if name in self._registers:
                return "copy", self._registers[name]
            case ast.Subscript(ast.Name() as results, ast.Constant(int(position))):
                return "item", self._operand(results), position
            case ast.Call(function, arguments):
                return self._call_step(ast.unparse(function), arguments, value)
        return None

    def _call_step(self, function: str, arguments: Any, call: ast.Call) -> tuple[Any, ...] | None:
        match function, arguments:
            case "reinterpret_tensor", [base, ast.Tuple() as shape, ast.Tuple() as stride, offset]:
                geometry = self._geometry(shape, stride)
                return "view", self._operand(base), *geometry, self._integer(offset)
            case "empty_strided_cpu", [ast.Tuple() as shape, ast.Tuple() as stride, dtype]:
                return "empty", *self._geometry(shape, stride), _dtype(dtype)
            case "scratch.view", [dtype]:
                return "retype", self._registers["scratch"], _dtype(dtype)
            case "assert_size_stride", [base, ast.Tuple() as shape, ast.Tuple() as stride, *_]:
                return "check", self._operand(base), *self._geometry(shape, stride)
            case "assert_alignment", [base, ast.Constant(int(alignment)), *_]:
                return "check alignment", self._operand(base), alignment
            case "extern_kernels.gemm", [a, b, bias, weight, *form]:
                preparing = ast.Call(_PREPARED, [weight, *form], [])
                prepared = weight if isinstance(weight, ast.Constant) else preparing
                return self._own_step("gemm", call, [a, b, bias, prepared], [])
            case "extern_kernels.linear", [x, weight, bias, is_bfloat]:
                narrowed = ast.Call(_NARROWED, [weight, is_bfloat], [])
                return self._own_step("linear", call, [x, narrowed, bias], [])
            case "extern_kernels.attention", [*tensors, scale, is_causal]:
                return self._own_step("attention", call, tensors, [scale, is_causal])
        if (kinds := self._kinds.get(function)) and "f" not in kinds:
            pairs = zip(kinds, arguments, strict=True)
            words = [self._operand(x) if kind == "p" else ~self._integer(x) for kind, x in pairs]
            return "kernel", function, words
        with contextlib.suppress(_Unknown):
            return self._op_step(function, call)
        return None

    def _own_step(self, name: str, call: ast.Call, tensors: Any, numbers: Any) -> tuple[Any, ...]:
        given = call.keywords[0].value, *tensors
        operands = [_NOWHERE if isinstance(x, ast.Constant) else self._operand(x) for x in given]
        return "own", name, operands, [float(_literal(each)) for each in numbers]

    def _op_step(self, function: str, call: ast.Call) -> tuple[Any, ...]:
        given = {each.arg: each.value for each in call.keywords}
        match function.split("."):
            case "extern_kernels", base if base in _EXTERNS:
                name = f"aten::{base}" + ".out" * ("out" in given)
            case "torch", "ops", "aten", base, overload:
                name = f"aten::{base}.{overload}".removesuffix(".default")
            case _:
                raise _Unknown
        schema = schema_of(op_named(name))
        given.update(zip((x.name for x in schema.arguments), call.args, strict=False))
        known = {each.name for each in schema.arguments}
        if given.keys() - known or any(str(x.type) != "Tensor" for x in schema.returns):
            raise _Unknown
        constants, tensors = {}, {}
        for position, parameter in enumerate(schema.arguments):
            value = given.get(parameter.name)
            if value is None and not parameter.has_default_value():
                raise _Unknown
            if value is not None and self._is_tensor(value):
                tensors[position] = value
            elif value is not None:
                constants[position] = _literal(value)
                if "Tensor" in str(parameter.type) and constants[position] is not None:
                    raise _Unknown
        operands = [self._operand(each) for each in tensors.values()]
        return "op", name, constants, [*tensors], operands

    def _is_tensor(self, value: ast.expr) -> bool:
        text = ast.unparse(value)
        return text in self._registers or text.startswith("reinterpret_tensor(")

    def _lambda_step(self, value: ast.expr) -> tuple[Any, ...]:
        names = dict.fromkeys(_names_in(value))
        tensors = [x for x in names if x in self._registers]
        integers = [x for x in names if x in self._derived or x in self._symbols]
        self._lambdas.append(f"lambda {', '.join(tensors + integers)}: {ast.unparse(value)}")
        words = [self._registers[x] for x in tensors]
        words += [~self._integer(ast.Name(x)) for x in integers]
        return "lambda", len(self._lambdas) - 1, words


def _names_in(value: ast.expr) -> list[str]:
    return [each.id for each in ast.walk(value) if isinstance(each, ast.Name)]


def _dtype(value: ast.expr) -> torch.dtype:
    return getattr(torch, ast.unparse(value).removeprefix("torch."))


def _literal(value: ast.expr) -> Any:
    try:
        return ast.literal_eval(value)
    except ValueError:
        raise _Unknown from None
